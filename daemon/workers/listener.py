"""Turns NOTIFY into rings of the workers' bells. Polling covers whatever it misses."""

import asyncio

import asyncpg

from daemon.store.database import CONNECT_SECONDS
from daemon.workers.runtime import Bell, Runtime, log

PING_SECONDS = 10


async def listen(runtime: Runtime) -> None:
    url = runtime.config.listener_url
    if url is None and runtime.db.behind_pooler:
        log.info("polling only: the database is behind a pooler, and there is no listener_url")
        return
    connection: asyncpg.Connection[asyncpg.Record] | None = None
    bell = Bell()

    async def step() -> None:
        nonlocal connection
        try:
            if connection is not None and not connection.is_closed():
                await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)
                return
            connection = await asyncpg.connect(
                url or runtime.db.url,
                timeout=CONNECT_SECONDS,
                server_settings={"application_name": "sendledger listener"},
            )
            connection.add_termination_listener(lambda _: bell.ring())
            async with asyncio.timeout(CONNECT_SECONDS):
                await connection.add_listener(
                    "sendledger_work", lambda _c, _p, _n, topic: runtime.ring(str(topic))
                )
                await connection.add_listener("sendledger_outcomes", lambda *_: runtime.ring("sealed"))
        except BaseException:
            if connection is not None:
                connection.terminate()
            raise
        for topic in ("send", "sweep", "request", "sealed"):
            runtime.ring(topic)

    try:
        await runtime.work("listener", step, bell=bell, poll_seconds=PING_SECONDS)
    finally:
        if connection is not None:
            connection.terminate()
