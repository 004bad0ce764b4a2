"""What `doctor` asks of the database. Any login may ask."""

import asyncio
import secrets

import anyio
import asyncpg
from msgspec import Struct

from daemon.store.database import CONNECT_SECONDS, Database

ROLES = tuple(f"sendledger_{name}" for name in ("producer", "auditor", "operator", "daemon"))
NOTIFY_SECONDS = 3


class Server(Struct, frozen=True):
    version: str
    login: str
    fsync: bool
    full_page_writes: bool
    synchronous_commit: str
    standby: bool
    superuser: bool
    missing_roles: list[str]  # those that do not exist, or have no rights here
    may_run_daemon: bool


async def read_server(db: Database) -> Server:
    [row] = await db.pool.fetch(
        """SELECT split_part(current_setting('server_version'), ' ', 1), session_user::text,
                  current_setting('fsync')::boolean, current_setting('full_page_writes')::boolean,
                  current_setting('synchronous_commit'), pg_is_in_recovery(),
                  current_setting('is_superuser')::boolean,
                  ARRAY(SELECT name FROM unnest($1::text[]) name
                        WHERE has_schema_privilege(to_regrole(name)::oid, 'sendledger', 'USAGE') IS NOT TRUE),
                  has_table_privilege('sendledger.events', 'INSERT')""",
        ROLES,
    )
    return Server(*row)


async def notification_arrives(db: Database, listener_url: str) -> bool:
    """From one connection to another, as a producer's does to the daemon."""
    channel = f"sendledger_doctor_{secrets.token_hex(4)}"
    heard = asyncio.Event()
    listener = await asyncpg.connect(listener_url, timeout=CONNECT_SECONDS, statement_cache_size=0)
    try:
        await listener.add_listener(channel, lambda *_: heard.set())
        await db.pool.execute(f"NOTIFY {channel}")
        with anyio.move_on_after(NOTIFY_SECONDS):
            await heard.wait()
    finally:
        listener.terminate()
    return heard.is_set()
