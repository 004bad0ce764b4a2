"""The daemon: one task group, from start to a drained stop."""

import secrets
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio

from daemon.config import Config
from daemon.store import coordination
from daemon.store.database import DATABASE_ERRORS, open_database
from daemon.store.ledger import Ledger
from daemon.store.migrate import check_schema, publish, read_installation
from daemon.store.witness import Witness, witness_folder
from daemon.workers.answerer import answer_requests
from daemon.workers.committer import Committer
from daemon.workers.crew import Crew
from daemon.workers.heartbeat import Heartbeat
from daemon.workers.listener import listen
from daemon.workers.runtime import Runtime, log
from daemon.workers.sealer import seal
from daemon.workers.timekeeper import Timekeeper

LAST_WRITES_SECONDS = 5
STATEMENT_SECONDS = 120


async def serve(
    config: Config,
    url: str,
    read_config: Callable[[], Config],
    web: Callable[[Runtime], Coroutine[Any, Any, None]] | None,
) -> None:
    """Runs until SIGTERM or SIGINT."""
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_database(
            url, lease_seconds=config.lease_seconds, connections=12, statement_seconds=STATEMENT_SECONDS
        ) as db:
            await check_schema(db)
            name = f"daemon:{socket.gethostname()}:{secrets.token_hex(4)}"
            installation = await read_installation(db)
            witness = Witness(witness_folder(config.state_dir, installation.id), name, db.clock.now())
            runtime = Runtime(config, db, Ledger(db, name), installation, witness)
            committer, heartbeat = Committer(runtime), Heartbeat(runtime)
            crew = Crew(runtime, config, committer)
            await coordination.end_leases(db, witness.departed_actors())
            async with db.pool.acquire() as connection:
                await publish(connection, config, name)
            await heartbeat.beat()
            async with anyio.create_task_group() as tasks:
                for worker in (heartbeat.run, committer.run, Timekeeper(runtime).run):
                    tasks.start_soon(worker)
                tasks.start_soon(listen, runtime)
                tasks.start_soon(seal, runtime)
                if web is not None:
                    tasks.start_soon(web, runtime)
                tasks.start_soon(answer_requests, runtime)
                async with anyio.create_task_group() as crews:
                    crews.start_soon(crew.run)
                    log.info("ready", daemon=name)
                    await anext(signals)
                    log.info("stopping")
                    crew.stop()
                    crews.cancel_scope.deadline = stop_by = anyio.current_time() + config.stop_seconds
                with anyio.move_on_after(max(LAST_WRITES_SECONDS, stop_by - anyio.current_time())):
                    await committer.drained()
                tasks.cancel_scope.cancel()
            with anyio.move_on_after(LAST_WRITES_SECONDS), suppress(*DATABASE_ERRORS):
                await coordination.end_leases(db, [name])
            witness.close()
            log.info("stopped")
