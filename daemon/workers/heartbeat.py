"""Renews the daemon's lease, and finds out whether it may send."""

import anyio.to_thread

from daemon.store import coordination
from daemon.store.database import monotonic
from daemon.store.private_postgres import ensure_running
from daemon.store.witness import Entry
from daemon.workers.runtime import Runtime, log

HOLDS = {
    "forgotten": "the database has gone back in time: run `sendledger recover`",
    "restore": "the database has gone back in time: run `sendledger recover`",
    "restarted": "the database restarted, and the daemons are checking their records",
    "quiet": "the database restarted, and the daemons are checking their records",
    "fsync": "the database runs with fsync off, so it could forget an attempt",
    "all": "an operator paused all sending",
}


class Heartbeat:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._private = runtime.config.external_database_url() is None

    async def run(self) -> None:
        config = self._runtime.config
        await self._runtime.work("heartbeat", self.beat, poll_seconds=min(1, config.lease_seconds / 4))

    async def beat(self) -> float | None:
        runtime, config = self._runtime, self._runtime.config
        asked_at = monotonic()  # the database's lease starts later than this, so ours ends first
        try:
            async with runtime.db.pool.acquire() as connection:
                beat = await coordination.renew_lease(
                    runtime.db,
                    connection,
                    runtime.name,
                    config.lease_seconds,
                    list(config.channels),
                    runtime.witness.last,
                )
        except (ConnectionRefusedError, FileNotFoundError):
            if self._private:
                await anyio.to_thread.run_sync(ensure_running, config.state_dir)
            raise
        runtime.lease_ends = asked_at + config.lease_seconds
        if runtime.witness.failure and not runtime.witness.record(
            Entry(runtime.db.clock.now(), runtime.name)
        ):
            log.error("sending is on hold: the witness cannot be written", cause=runtime.witness.failure)
        if beat.hold == "restarted":
            # Whoever uses a private Postgres shares its state_dir, so there is nobody else to wait for.
            await coordination.begin_quiet(runtime.db, 0 if self._private else config.lease_seconds)
            return await self.beat()
        if beat.hold != runtime.hold:
            if beat.hold:
                log.warning("sending is on hold", cause=HOLDS[beat.hold])
            runtime.hold = beat.hold
            runtime.ring("send")
        return None
