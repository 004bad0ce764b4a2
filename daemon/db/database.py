"""Connections to Postgres, and the database's clock."""

import errno
import ssl
import time
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import asyncpg

from daemon.config import Config
from daemon.db.private_postgres import private_postgres
from daemon.db.urls import CONNECT_SECONDS as CONNECT_SECONDS
from daemon.db.urls import read_url
from daemon.errors import UserError

if TYPE_CHECKING:
    PooledConnection: TypeAlias = asyncpg.pool.PoolConnectionProxy[Any]
    Connection: TypeAlias = asyncpg.Connection[Any] | PooledConnection
    Pool: TypeAlias = asyncpg.Pool[Any]
else:
    PooledConnection, Connection, Pool = asyncpg.pool.PoolConnectionProxy, asyncpg.Connection, asyncpg.Pool

Source: TypeAlias = "Connection | Pool"  # for statements that need no transaction of their own
# All that a statement can raise. Most of it is no outage: `is_lost_connection` tells.
DATABASE_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
STATEMENTS_KEPT = 200
_POSTGRES_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

# Unlike time.monotonic, it runs on while the machine is suspended.
monotonic = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def describe(error: BaseException) -> str:
    """For logs: Postgres's own message may quote a row."""
    return f"{type(error).__name__} {getattr(error, 'sqlstate', None) or ''}".strip()


def is_lost_connection(error: BaseException) -> bool:
    """Whether the database could not be reached, went away or fell silent, as opposed to refusing something."""
    match error:
        case BaseExceptionGroup():
            return all(map(is_lost_connection, error.exceptions))
        case asyncpg.PostgresError():  # class 08 is the connection, and 57P0x a shutdown or a start
            return str(getattr(error, "sqlstate", "")).startswith(("08", "57P01", "57P02", "57P03"))
        case asyncpg.InterfaceError():  # it has no class of its own for a connection that is gone
            return any(words in str(error) for words in ("is closed", "released back to the pool"))
        case TimeoutError() | asyncpg.InternalClientError():
            return True
        case PermissionError() | ssl.SSLCertVerificationError() | OSError(errno=errno.EMFILE | errno.ENFILE):
            return False
        case OSError():  # files and mail servers raise these too
            frames = traceback.walk_tb(error.__traceback__)
            return any(frame.f_globals.get("__name__", "").startswith("asyncpg") for frame, _ in frames)
    return False


class Clock:
    """The database's time: a reading, plus what has passed since. The local date plays no part."""

    def __init__(self, reading: datetime) -> None:
        self._offset = reading.timestamp() - monotonic()

    def correct(self, reading: datetime, asked_at: float) -> None:
        """Only if the reading proves it wrong. One that waited for a slow commit would set it back."""
        least, most = reading.timestamp() - monotonic(), reading.timestamp() - asked_at
        if not least <= self._offset <= most:
            self._offset = least

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._offset + monotonic(), UTC)


class Database:
    """`pool` runs single statements. It keeps no session state, so a pooler may sit in between."""

    def __init__(self, url: str, pool: Pool, clock: Clock, *, pooled: bool, lease_seconds: float) -> None:
        self.url = url
        self.pool = pool
        self.clock = clock
        self.behind_pooler = pooled
        self._idle_milliseconds = int(lease_seconds * 1000)

    @asynccontextmanager
    async def transaction(self, *, snapshot: bool = False) -> AsyncIterator[Connection]:
        """Postgres ends it if we freeze, so its locks never outlast a lease.

        With `snapshot` it only reads, and sees one moment.
        """
        isolation: Any = "repeatable_read" if snapshot else "read_committed"
        async with (
            self.pool.acquire() as connection,
            connection.transaction(isolation=isolation, readonly=snapshot),
        ):
            await connection.execute(
                f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_milliseconds}"
            )
            yield connection

    async def leave_read_only_server(self) -> None:
        """For after a write was refused. New connections may reach a server that takes writes again."""
        await self.pool.expire_connections()
        if self.behind_pooler:  # which would hand the same session to the new connection
            with suppress(*DATABASE_ERRORS), anyio.move_on_after(CONNECT_SECONDS):
                await self.pool.execute(
                    """SELECT pg_terminate_backend(pg_backend_pid())
                       WHERE current_setting('transaction_read_only')::boolean"""
                )


@contextmanager
def database_url(config: Config, *, for_daemon: bool = False) -> Iterator[str]:
    """Holds the private Postgres open, if that is what the configuration means. A daemon makes it listen."""
    if url := config.external_database_url():
        yield url
    else:
        with private_postgres(config.state_dir, config.private_postgres if for_daemon else None) as url:
            yield url


@asynccontextmanager
async def open_database(
    url: str,
    *,
    lease_seconds: float = 30,
    connections: int = 4,
    statement_seconds: float | None = None,
    writable: bool = False,
) -> AsyncIterator[Database]:
    """With `writable` the pool keeps no connection to a read-only server, so such a spell ends by itself."""
    address = read_url(url)

    async def connect(*, pooled: bool) -> Pool:
        return await asyncpg.create_pool(
            **address.for_asyncpg("sendledger"),
            min_size=0,  # with more, asyncpg logs a traceback for each failed reconnect
            max_size=connections,
            command_timeout=statement_seconds,
            statement_cache_size=0 if pooled else STATEMENTS_KEPT,
            connection_class=_BehindPooler if pooled else asyncpg.Connection,
            max_cached_statement_lifetime=0,
            init=_encode_times_quickly if pooled or address.names_pooler else _set_up_session,
            reset=_keep_if_writable if writable else _keep_session,
        )

    try:
        pool = await connect(pooled=False)
        async with pool.acquire() as connection, connection.transaction():
            # A pooler invents the process id that it greets with. Unnamed, so that it leaves nothing behind.
            probe = await connection.prepare("SELECT pg_backend_pid(), clock_timestamp()", name="")
            [(backend, now)] = await probe.fetch()
            pooled = address.names_pooler or backend != connection.get_server_pid()
        if pooled:  # where a named statement may end up on another client's session
            await pool.close()
            pool = await connect(pooled=True)
    except ssl.SSLCertVerificationError as error:
        raise Unreachable(
            f"cannot connect to the database: its certificate is not trusted ({error.verify_message}). "
            "sslmode=verify-full and channel_binding=require both check it: name its authority with sslrootcert=FILE"
        ) from None
    except (*DATABASE_ERRORS, ValueError, OverflowError) as error:
        raise Unreachable(f"cannot connect to the database: {str(error) or 'timed out'}") from None
    try:
        yield Database(url, pool, Clock(now), pooled=pooled, lease_seconds=lease_seconds)
    finally:
        with anyio.move_on_after(2, shield=True):
            await pool.close()
        pool.terminate()


async def connect_alone(url: str, application_name: str) -> "asyncpg.Connection[Any]":
    """A connection outside any pool, as LISTEN needs."""
    connection: asyncpg.Connection[Any] = await asyncpg.connect(
        **read_url(url).for_asyncpg(application_name), statement_cache_size=0
    )
    return connection


def is_read_only(connection: Connection) -> bool:
    """It costs no round trip, since Postgres reports both settings whenever they change."""
    settings = connection.get_settings()
    return any(
        getattr(settings, name, "off") == "on" for name in ("default_transaction_read_only", "in_hot_standby")
    )


class Unreachable(UserError):
    """The database did not answer, or did not let us in."""


class _BehindPooler(asyncpg.Connection):
    """Remembers the types of each unnamed statement, so that running it again takes one round trip and not two.

    It overrides private methods, so asyncpg's version is bounded, and a test counts the round trips.
    """

    @cached_property
    def _described(self) -> dict[str, Any]:
        return {}

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        reusable = options.get("use_cache", True) and not any(options.values())
        if reusable and query in self._described:
            return self._described[query]
        statement = await super()._get_statement(query, timeout, **options)  # type: ignore[misc]
        if reusable and len(self._described) < STATEMENTS_KEPT:
            self._described[query] = statement
        return statement

    async def _introspect_types(self, *arguments: Any) -> Any:
        async with self.transaction():  # asyncpg first turns JIT off, which must reach the same session
            return await super()._introspect_types(*arguments)  # type: ignore[misc]


async def _set_up_session(connection: Connection) -> None:
    """Turns JIT off, unless the session turns out to be a pooler's.

    Our statements are small. But Postgres overrates them on tables with no statistics, as after a restore, and then
    compiles each for a hundred times longer than it runs.
    """
    await connection.execute(
        f"SELECT set_config('jit', 'off', false) WHERE pg_backend_pid() = {connection.get_server_pid()}"
    )
    await _encode_times_quickly(connection)


async def _encode_times_quickly(connection: Connection) -> None:
    """asyncpg's own encoder of times is slow, and an append's rows share most of theirs."""
    await connection.set_type_codec(
        "timestamptz", schema="pg_catalog", format="tuple", encoder=_stored_time, decoder=_read_time
    )


@lru_cache(maxsize=64)
def _stored_time(moment: datetime) -> tuple[int]:
    return ((moment - _POSTGRES_EPOCH) // _MICROSECOND,)


def _read_time(stored: tuple[int]) -> datetime:
    return _POSTGRES_EPOCH + timedelta(0, 0, stored[0])


async def _keep_session(connection: Connection) -> None:
    """asyncpg's reset costs a round trip for each statement, and we leave nothing to reset."""


async def _keep_if_writable(connection: Connection) -> None:
    if is_read_only(connection):
        connection.terminate()
