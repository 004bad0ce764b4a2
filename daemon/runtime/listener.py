"""Wakes workers when Postgres sends a NOTIFY. Polling covers whatever it misses."""

import asyncio

import asyncpg

from daemon.db.database import CONNECT_SECONDS, connect_alone, is_read_only
from daemon.runtime.runtime import Runtime, Wakeup, log

PING_SECONDS = 10


async def listen(runtime: Runtime) -> None:
    url = runtime.config.listener_url
    if url is None and runtime.db.behind_pooler:
        log.info("polling only: the database is behind a pooler, and there is no listener_url")
        return
    connection: asyncpg.Connection[asyncpg.Record] | None = None
    wakeup = Wakeup()

    def wake(_: object) -> None:
        wakeup.wake()

    async def step() -> None:
        nonlocal connection
        try:
            if connection is not None and not connection.is_closed():
                await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)
                if not is_read_only(connection):
                    return
                connection.remove_termination_listener(wake)
                connection.terminate()  # notifications come from the server that takes the writes
            connection = await connect_alone(url or runtime.db.url, "sendledger listener")
            connection.add_termination_listener(wake)
            async with asyncio.timeout(CONNECT_SECONDS):
                await connection.add_listener(
                    "sendledger_work", lambda _c, _p, _n, topic: runtime.wake(str(topic))
                )
                await connection.add_listener("sendledger_outcomes", lambda *_: runtime.wake("sealed"))
        except BaseException:
            if connection is not None:
                connection.terminate()
            raise
        for topic in runtime.wakeups:  # any notice may have been missed
            runtime.wake(topic)

    try:
        await runtime.work("listener", step, wakeup=wakeup, poll_seconds=PING_SECONDS)
    finally:
        if connection is not None:
            connection.terminate()
