"""Seals committed events, off the send path."""

from daemon.store.seals import read_head, seal_batch
from daemon.workers.runtime import Runtime

POLL_SECONDS = 0.25


async def seal(runtime: Runtime) -> None:
    passed_over = None

    async def step() -> float | None:
        nonlocal passed_over
        head, waiting = await read_head(runtime.db)
        if waiting is None or (waiting != passed_over and not await runtime.on_duty("seal")):
            passed_over = waiting
            return None
        more = await seal_batch(runtime.db, head)
        runtime.ring("sealed")
        return 0 if more else None

    await runtime.work("sealer", step, poll_seconds=POLL_SECONDS)


async def seal_pending(runtime: Runtime) -> None:
    while await seal_batch(runtime.db, (await read_head(runtime.db))[0]):
        pass
