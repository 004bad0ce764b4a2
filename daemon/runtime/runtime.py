"""What a daemon's workers share, and the loop that each of them runs."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

import asyncpg
import structlog

from daemon.config import Config
from daemon.db.database import Database, describe, is_lost_connection, monotonic
from daemon.db.migrate import Installation
from daemon.ledger.coordination import reason_to_hold, take_duty
from daemon.ledger.ledger import Ledger
from daemon.ledger.witness import Witness

log = structlog.get_logger()

# One turn of a worker. It returns the seconds until it is needed again, or None for the usual poll.
Step = Callable[[], Awaitable[float | None]]
LASTING_SECONDS = 5  # errors that keep coming for this long make a worker sick
# Each reason for which nothing may be sent, in words.
HOLDS = {
    "starting": "the daemon is starting",
    "forgotten": "the database has gone back in time: run `sendledger recover`",
    "restore": "the database has gone back in time, or may have: run `sendledger recover`",
    "restarted": "the database restarted, and the daemons are checking their records",
    "quiet": "the daemons are checking their records and the evidence, in case the database was restored",
    "fsync": "the database runs with fsync off, so it could forget an attempt",
    "all": "an operator paused all sending",
}
_RESTORE_HOLDS = ("starting", "forgotten", "restore", "restarted", "quiet")
# The restore guard: while the database may have gone back in time, what looks unsent may have been sent. Then only
# these workers run, known by the first word of their names. Every other worker, also a new one, is kept waiting.
_RUN_DURING_RESTORE = frozenset(
    {"heartbeat", "witness", "look-back", "sweeper", "sealer"}  # they find out what happened
    | {"dispatcher", "sender", "committer"}  # they record replies; the database lets them start no attempt
    | {"listener", "reloader", "progress", "attention", "webhook"}  # they change no email
)


class Wakeup:
    """Lets one task sleep until it is woken. Waking it while it is awake ends its next sleep at once."""

    def __init__(self) -> None:
        self._woken = False
        self._sleeper: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self._woken = True
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def sleep(self, seconds: float | None) -> bool:
        """Returns whether it was woken before the time was up."""
        if not self._woken:
            loop = asyncio.get_running_loop()
            sleeper = self._sleeper = loop.create_future()
            timer = None if seconds is None else loop.call_later(seconds, _wake, sleeper)
            try:
                await sleeper
            finally:
                if timer is not None:
                    timer.cancel()
        woken, self._woken = self._woken, False
        return woken


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


@dataclass
class WorkerHealth:
    """How one worker is doing. Times are on the monotonic clock."""

    name: str
    overdue_at: float
    error: str | None = None  # of its last turn
    lost_connection: bool = False  # whether that error was one
    failing_since: float = 0  # the first and the last error of the latest run of errors
    failed_at: float = 0

    @property
    def stuck(self) -> bool:
        return monotonic() > self.overdue_at

    @property
    def in_run_of_errors(self) -> bool:
        """A good turn does not end the run at once, since a failing worker may have idle turns in between."""
        return self.error is not None or monotonic() < self.failed_at + LASTING_SECONDS / 2

    @property
    def sick(self) -> bool:
        return self.stuck or (
            self.in_run_of_errors and self.failed_at - self.failing_since >= LASTING_SECONDS
        )


@dataclass
class Runtime:
    config: Config  # replaced on reload; workers that keep a part of it are restarted
    db: Database
    ledger: Ledger
    installation: Installation
    witness: Witness
    lease_ends: float = 0  # on the monotonic clock
    hold: str | None = "starting"  # why nothing may be sent, as of the last heartbeat
    incarnation: str | None = None  # of the database, when the witness was last held against it
    in_hand: set[tuple[int, int | None]] = field(default_factory=set)  # our claims: email id and claim
    health: dict[int, WorkerHealth] = field(default_factory=dict)
    stalled_accounts: list[str] = field(default_factory=list)  # whose due mail is not moving
    # Why a mailbox last failed, by its account and by what was tried: "count" or "bounces".
    mailbox_failures: dict[tuple[str, str], str] = field(default_factory=dict)
    wakeups: defaultdict[str, set[Wakeup]] = field(default_factory=lambda: defaultdict(set))

    @property
    def name(self) -> str:
        return self.ledger.actor

    @property
    def may_be_restored(self) -> bool:
        """The database may have gone back in time, or other daemons have yet to reconnect to it."""
        return self.hold in _RESTORE_HOLDS

    async def check_for_restore(self) -> bool:
        """Like `may_be_restored`, but asks the database. For just before a decision that takes an email for unsent."""
        return self.may_be_restored or await reason_to_hold(self.db, self.witness.last) in _RESTORE_HOLDS

    def wake(self, topic: str) -> None:
        """Wakes the workers of a topic, such as send, request, sealed, reload, or the name of a queue."""
        for wakeup in self.wakeups.get(topic, ()):
            wakeup.wake()

    async def on_duty(self, duty: str) -> bool:
        return await take_duty(self.db, duty, self.name)

    def sick_workers(self) -> list[str]:
        """Those that are stuck, or keep failing for any reason but an outage of the database."""
        return [health.name for health in self.health.values() if health.sick]

    async def work(
        self,
        name: str,
        step: Step,
        *,
        topics: Collection[str] = (),
        wakeup: Wakeup | None = None,
        poll_seconds: float | None = None,
        longest_step_seconds: float = 300,
    ) -> None:
        """Repeats `step` until cancelled: when a topic or `wakeup` wakes it, when it asks, and at each poll."""
        guarded = name.split()[0] not in _RUN_DURING_RESTORE
        wakeup = wakeup or Wakeup()
        health = self.health[id(wakeup)] = WorkerHealth(name, monotonic() + longest_step_seconds)
        for topic in topics:
            self.wakeups[topic].add(wakeup)
        try:
            while True:
                poll = poll_seconds or self.config.poll_seconds
                health.overdue_at = monotonic() + longest_step_seconds + poll
                try:
                    wanted = self.config.poll_seconds if guarded and self.may_be_restored else await step()
                    health.error = None
                except Exception as error:
                    await self._note_failure(health, error)
                    await asyncio.sleep(min(poll, 0.25 if health.lost_connection else 1))
                    continue
                await wakeup.sleep(poll if wanted is None else max(0, min(wanted, poll)))
        finally:
            del self.health[id(wakeup)]
            for topic in topics:
                self.wakeups[topic].discard(wakeup)

    async def _note_failure(self, health: WorkerHealth, error: Exception) -> None:
        """Logs each kind of failure once in a row, and without its message, which may quote the mail."""
        described, continues = describe(error), health.in_run_of_errors
        lost_connection = is_lost_connection(error)
        if described != health.error:
            if lost_connection:
                log.warning("database error", worker=health.name, error=described)
            else:
                log.error("worker failed", worker=health.name, error=described, where=where(error))
        health.error, health.lost_connection, health.failed_at = described, lost_connection, monotonic()
        # A worker that times out while the heartbeat gets through has a trouble of its own.
        outage = lost_connection and any(
            other.name == "heartbeat" and other.error and other.lost_connection
            for other in self.health.values()
        )
        if outage or not continues:
            health.failing_since = health.failed_at
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            await self.db.leave_read_only_server()


def where(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "asyncpg" not in f.filename][-4:]
    return " ".join(f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames)
