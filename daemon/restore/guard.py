"""The restore guard: witnesses orders, and finds out whether the database has gone back in time."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import anyio.to_thread

from daemon.db.database import Database, monotonic
from daemon.db.stamp import is_copy, renew_stamp, renew_unless_copy
from daemon.ledger.ledger import NOTHING_WITNESSED
from daemon.ledger.witness import Entry, Order, Witness, last_entries, orders_in, prune, reach, witness_files
from daemon.restore import continuity, merging
from daemon.restore.lookback import LookBack
from daemon.runtime.runtime import Runtime, log

BATCH = 5000
POLL_SECONDS = 5  # only a fallback: each seal wakes this worker
PRUNE_EVERY_SECONDS = 3600
LEAST_GAP_SECONDS = 0.2  # between looks for orders, since a busy sealer wakes this worker all the time


class Guard:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._folder = runtime.witness.folder
        self._witness = Witness(self._folder, runtime.name, runtime.db.clock.now(), "orders")
        self._seal: int | None = None  # None: catch up on all the orders that are not in the files
        self._known: set[Order] = set()
        self._look_at = self._prune_at = 0.0
        self._lock = anyio.Lock()
        self._ahead: list[Path] = []  # the files that hold what the database lacks
        self._said: str | None = None

    async def check(self, *, afresh: bool, forgotten: bool) -> bool:
        """Whether the database has all that any daemon witnessed here. If not, every daemon is put on hold.

        `afresh` says that the database has restarted, and `forgotten` that it lacks our last attempt.
        """
        witness = self._runtime.witness
        async with self._lock:
            if not afresh and await self._hold_if_ahead(self._ahead):
                return False  # as before, so the other files need not be read again
            self._seal, last = None, witness.last
            files = witness_files(self._folder, "attempts") + witness_files(self._folder, "orders")
            # The newest files first: they are likeliest to reveal a restore, and other daemons resume after one lease.
            files.sort(reverse=True)
            self._ahead = await self._hold_if_ahead(files)
            if forgotten and not self._ahead and witness.last == last:
                # `recover` recorded our last attempt anew. Forget the original, or sending stays blocked.
                witness.last = NOTHING_WITNESSED
            return not self._ahead

    async def _hold_if_ahead(self, files: list[Path]) -> list[Path]:
        """Starts the restore hold if any of these files holds what the database lacks, and returns those files."""
        runtime = self._runtime
        place = f"{socket.gethostname()}:{runtime.config.state_dir}"
        lacking = []
        unread = iter(files)
        # Each run of a daemon leaves files, so there may be thousands. They share a query unless one is ahead.
        while group := await anyio.to_thread.run_sync(_read_group, unread):
            async with merging.turn(runtime.db) as connection:
                all_seen = [one for _, seen, _ in group for one in seen]
                all_orders = [one for _, _, orders in group for one in orders]
                if not await merging.lacks_any(connection, all_seen, all_orders):
                    continue
                for path, seen, orders in group:
                    if await merging.lacks_any(connection, seen, orders):
                        lacking.append(path)
                        await merging.add_objection(connection, path.stem, place)
                        await merging.hold(connection, "the database has gone back in time", runtime.name)
                        await merging.revoke_tokens(connection, orders)  # which cannot wait for `recover`
        return lacking

    async def run(self) -> None:
        async with anyio.create_task_group() as workers:
            workers.start_soon(LookBack(self._runtime).run)
            await self._runtime.work("witness", self._step, topics=["sealed"], poll_seconds=POLL_SECONDS)

    def mend(self) -> None:
        """Gives the witness new files if its own are lost or cannot be written. Nothing is sent meanwhile."""
        runtime, witnesses = self._runtime, (self._runtime.witness, self._witness)
        broken = [witness for witness in witnesses if witness.is_lost() or witness.failure]
        if not broken:
            return
        cause = broken[0].failure
        if cause != self._said:
            self._said = cause
            log.error("sending is on hold: the witness cannot be written", cause=cause)
        if all(witness.mend(runtime.db.clock.now()) for witness in broken):
            log.warning(
                "the witness has new files; if state_dir was lost, so are its older files and the signing key"
            )
            self._said = self._seal = None
            runtime.wake("send")
        runtime.wake("sealed")

    async def witness_orders(self) -> None:
        runtime = self._runtime
        async with self._lock:
            if self._seal is None:
                self._known = await anyio.to_thread.run_sync(_orders_in, self._folder)
            orders, seal = await merging.new_orders(runtime.db, self._seal, self._horizon())
            new = [order for order in orders if order not in self._known]
            for start in range(0, len(new), BATCH):
                entry = Entry(runtime.db.clock.now(), runtime.name, orders=new[start : start + BATCH])
                if not self._witness.record(entry):
                    raise UnwrittenOrders
            self._seal, self._known = seal, set(orders)

    def close(self) -> None:
        with suppress(OSError):  # so that a copy taken during this run has an older stamp
            renew_unless_copy(self._runtime.config.state_dir)
        self._witness.close()

    async def _step(self) -> float | None:
        if self._runtime.witness.failure:
            raise UnwrittenOrders  # which makes this worker unhealthy, so that a person is told
        if (wait := self._look_at - monotonic()) > 0:
            return wait
        self._look_at = monotonic() + LEAST_GAP_SECONDS
        await self.witness_orders()
        if monotonic() > self._prune_at and not self._runtime.may_be_restored:
            self._prune_at = monotonic() + PRUNE_EVERY_SECONDS
            await anyio.to_thread.run_sync(prune, self._folder, self._horizon())
        return None

    def _horizon(self) -> datetime:
        return self._runtime.db.clock.now() - timedelta(days=min(self._runtime.config.witness_days, 36500))


class UnwrittenOrders(Exception):
    """The witness could not be written. The orders are read again at the next turn."""


async def note_restart(
    db: Database, state_dir: Path, folders: Sequence[Path], backup_at: datetime | None = None
) -> None:
    """Tells the ledger what state_dir and the witnesses in these folders say about its past."""
    copied = await anyio.to_thread.run_sync(is_copy, state_dir)
    reaches = [await anyio.to_thread.run_sync(reach, folder) for folder in folders]
    async with merging.turn(db) as connection:
        await continuity.note_restart(connection, copied=copied)
        for began_at, has_attempts in filter(None, reaches):
            await continuity.vouch(connection, began_at, has_attempts, backup_at)
    with suppress(OSError):  # `recover` may have no state_dir, and a daemon reports its own trouble with one
        await anyio.to_thread.run_sync(renew_stamp, state_dir)


def warn_of_other_installations(folder: Path) -> None:
    """Warns if an empty database has replaced the old one. It has new marks, so no witness can speak for it."""
    if not folder.exists() and any(folder.parent.glob("*/*.jsonl")):
        log.warning("state_dir has served another database, whose keys this one does not know")


def _read_group(unread: Iterator[Path]) -> list[tuple[Path, list[merging.Sighting], list[Order]]]:
    """The next files that hold anything to check, until they fill a batch."""
    group, count = [], 0
    for path in unread:
        seen, orders = _records_to_check(path)
        if seen or orders:
            group.append((path, seen, orders))
        if (count := count + len(seen) + len(orders)) >= BATCH:
            break
    return group


def _records_to_check(path: Path) -> tuple[list[merging.Sighting], list[Order]]:
    """All of a file's orders, or its last attempts: a database that has those has the earlier ones too."""
    if ".orders." in path.name:
        return [], list(orders_in([path]))
    return [seen for entry in last_entries(path) for seen in merging.sightings(entry)], []


def _orders_in(folder: Path) -> set[Order]:
    return set(orders_in(witness_files(folder, "orders")))
