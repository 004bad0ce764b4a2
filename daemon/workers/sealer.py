"""Seals committed events."""

from daemon.workers.runtime import Runtime


async def seal(runtime: Runtime) -> None:
    pass
