"""Serves the page and the API."""

from daemon.workers.runtime import Runtime


async def serve_web(runtime: Runtime) -> None:
    pass
