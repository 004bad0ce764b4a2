"""Group commit: appends that wait together share one statement, one commit and one sync of the witness."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import anyio
from asyncpg import InterfaceError
from msgspec.json import decode

from daemon.db.database import PooledConnection, describe, monotonic
from daemon.ledger.ledger import Change, ResultOvertaken, make_change
from daemon.ledger.witness import COMMITS_AT_ONCE, Entry, WitnessedAttempt
from daemon.runtime.runtime import Runtime, Wakeup, log, where
from daemon.sending.admission import Admission, EncodingRoom
from daemon.sending.commit_queue import NEARBY_SECONDS, Append, CommitQueue
from projections.decide import Decision
from projections.email import Attempt, Email
from projections.events import Continued

IDLE_SECONDS = 10
LEAST_PATIENCE_SECONDS = 10
DEAD_REASON = "the server refused it for email #{}: the address is unknown or disabled"


class _Writer:
    """Makes one commit at a time."""

    def __init__(self) -> None:
        self.wakeup = Wakeup()
        self.busy = False
        # Kept between commits, since taking one from the pool each time slows them.
        self.connection: PooledConnection | None = None

    def drop_connection(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(InterfaceError):  # the pool has already taken back one that the server closed
                connection.terminate()


class Committer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.admission = Admission(partial(runtime.wake, "send"))
        self.encoding_room = EncodingRoom()
        self._queue = CommitQueue()
        self._writers = [_Writer() for _ in range(COMMITS_AT_ONCE)]
        self._committing = asyncio.Event()
        self._drained = asyncio.Event()
        self._drained.set()

    @property
    def usual_seconds(self) -> float:
        """How long a commit takes."""
        return self._queue.usual_seconds

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for writer in self._writers:
                tasks.start_soon(self._write, writer)

    def start(
        self, email: Email, decision: Decision, note: str | None, needs: Sequence[str], after: Sequence[int]
    ) -> asyncio.Future[Email | None]:
        """Tries once to start an attempt, and not ahead of the results of the emails whose ids are in `after`.

        The result is the email once attempt_started is committed, acknowledged and witnessed, and otherwise None.
        """
        started: asyncio.Future[Email | None] = asyncio.get_running_loop().create_future()
        self._add(Append(email, email.claim, decision, note, needs, started, after))
        return started

    def finish(
        self, email: Email, decision: Decision, note: str | None = None, dead: tuple[str, ...] = ()
    ) -> None:
        """Records a decision that ends our claim. It is tried, and decided again, until the database has it.

        The addresses in `dead` do not exist, and are suppressed just before.
        """
        self._add(Append(email, email.claim, decision, note, dead=dead))

    def expect_start(self) -> None:
        """Has the next commit wait a moment for a lane whose server is near, and which will soon start again."""
        self._queue.expect_start()

    async def wait_for_commit(self) -> None:
        """Waits a moment for a commit to be under way, since the lanes then leave the event loop free."""
        if not self._committing.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(NEARBY_SECONDS):
                    await self._committing.wait()

    async def drained(self) -> None:
        await self._drained.wait()

    def _add(self, append: Append) -> None:
        self._drained.clear()
        if self._queue.add(append):
            for writer in self._writers:
                if not writer.busy:
                    return writer.wakeup.wake()

    async def _write(self, writer: _Writer) -> None:
        try:
            step = partial(self._step, writer)
            await self._runtime.work("committer", step, wakeup=writer.wakeup, poll_seconds=IDLE_SECONDS)
        finally:
            writer.drop_connection()

    async def _step(self, writer: _Writer) -> float | None:
        queue = self._queue
        if not queue.waiting:
            connection, writer.connection = writer.connection, None
            if connection is not None:  # a firewall may forget an idle one without a word
                await self._runtime.db.pool.release(connection)
            return None
        if (wait := queue.seconds_until_due()) is None or wait > 0:
            return wait
        if not (batch := queue.take()):
            return None  # they wait for a commit, whose writer then takes them
        await self._commit_or_put_back(writer, batch)
        if queue.waiting:
            await asyncio.sleep(0)  # the connections just cleared go first, and may join the next commit
            return 0
        if not queue.under_way:
            self._drained.set()
        return None

    async def _commit_or_put_back(self, writer: _Writer, batch: list[Append]) -> None:
        left, began, writer.busy = batch, monotonic(), True
        starts_go_again = False
        try:
            async with asyncio.timeout(max(LEAST_PATIENCE_SECONDS, self._runtime.config.lease_seconds)):
                writer.connection = writer.connection or await self._runtime.db.pool.acquire()
                left = await self._commit(writer.connection, batch)
        except ResultOvertaken:
            # A result lost to another writer, so the results go again, ahead of the starts. If the batch has no
            # result, the loser was a start that had turned into an expiry, and it is simply given up.
            starts_go_again = any(item.started is None for item in batch)
            self._queue.put_results_first()
        except BaseException:
            writer.drop_connection()
            raise
        finally:
            # With no acknowledged commit there is no send, but a result waits for the database to return.
            again = []
            for item in left:
                if item.started is None or starts_go_again:
                    again.append(item)
                elif not item.started.done():
                    item.started.set_result(None)
            self._queue.end(batch, again, monotonic() - began)
            writer.busy = False

    async def _commit(self, connection: PooledConnection, batch: list[Append]) -> list[Append]:
        """Appends the batch, witnesses its attempts, and returns the items that did not go in."""
        runtime = self._runtime
        if dead := sorted((address, item.email.id) for item in batch for address in item.dead):
            await connection.executemany(
                "SELECT sendledger.set_suppression(sendledger.address_mark($1), true, 'bounce', $1, $2, $3)",
                [(address, DEAD_REASON.format(email_id), runtime.ledger.actor) for address, email_id in dead],
            )
        now = runtime.db.clock.now()
        decided: list[tuple[Append, Change]] = []
        left: list[Append] = []
        for item in batch:
            try:
                change = make_change(item.email, item.decision, now, item.note, item.needs)
            except Exception as error:  # the others go on, and the timekeeper ends this email's claim
                log.error("decision failed", email=item.email.id, error=describe(error), where=where(error))
                change = None
            if change is not None:
                decided.append((item, change))
            elif item.started is not None:
                left.append(item)
            else:
                runtime.in_hand.discard((item.email.id, item.claim))
        self._committing.set()
        try:
            won = await runtime.ledger.append(
                [change for _, change in decided], connection, runtime.witness.last
            )
        finally:
            self._committing.clear()

        starts: list[tuple[asyncio.Future[Email | None], Email]] = []
        attempts = []
        stale = []
        for (item, change), ok in zip(decided, won, strict=True):
            email = change.after
            if item.started is None:
                if ok:
                    runtime.in_hand.discard((email.id, item.claim))
                else:
                    stale.append(item)
            elif ok and email.current is not None:
                starts.append((item.started, email))
                attempts.append(_witnessed(change, email.current))
            else:
                left.append(item)
        witnessed = bool(attempts) and await runtime.witness.record_without_blocking(
            Entry(now, runtime.name, attempts)
        )
        for started, email in starts:
            if not started.done():
                started.set_result(email if witnessed else None)

        fresh = await runtime.ledger.reload([item.email for item in stale])
        for item in stale:
            if item.email.id in fresh:
                item.email = fresh[item.email.id]
                left.append(item)
            else:
                runtime.in_hand.discard((item.email.id, item.claim))
        return left


def _witnessed(change: Change, attempt: Attempt) -> WitnessedAttempt:
    email = change.after
    handed_on: tuple[int, ...] = ()
    if email.continued != change.before.continued:
        handed_on = decode(change.events[0][2], type=Continued).places
    return WitnessedAttempt(
        email.id, email.version, email.mark, email.channel, attempt.account,
        email.only, attempt.refused, attempt.suppressed, handed_on, email.recipient_marks,
    )  # fmt: skip
