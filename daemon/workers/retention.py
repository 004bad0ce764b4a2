"""Erases content past its retention period."""

from daemon.workers.runtime import Runtime


async def enforce_retention(runtime: Runtime) -> None:
    pass
