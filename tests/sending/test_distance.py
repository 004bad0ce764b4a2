"""With the database at a distance and a slow disk, commits overlap. The promise must not change."""

import asyncio
import random
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

from daemon.db.database import open_database
from daemon.ledger import witness
from daemon.ledger.witness import (
    COMMITS_AT_ONCE,
    Entry,
    Witness,
    WitnessedAttempt,
    last_entries,
    witness_files,
)
from daemon.sending.commit_queue import Append, CommitQueue
from tests.production.support import pgbouncer, pgbouncer_for
from tests.support.proxies import Switch

CONNECTIONS = 8
# The most attempts that were ever started and not yet answered, in the order of the log.
MOST_OPEN = """SELECT max(open) FROM (
    SELECT sum(CASE type WHEN 'attempt_started' THEN 1 ELSE -1 END) OVER (ORDER BY id) AS open
    FROM sendledger.events WHERE type IN ('attempt_started', 'attempt_accepted')) running"""


def result(number):
    return Append(SimpleNamespace(id=number), 1, None, None)


def start(number, *after):
    return Append(SimpleNamespace(id=number), 1, None, None, started=object(), after=after)


def test_a_start_waits_only_for_its_own_connections_last_result():
    queue = CommitQueue()
    queue.add(result(1))
    first = queue.take()
    same_connection, other_connection = start(2, 1, 5), start(4, 3)
    queue.add(same_connection)
    queue.add(other_connection)
    assert queue.take() == [other_connection]
    assert queue.take() == []

    queue.end(first, again=first, seconds=0.01)  # it failed, so the two now share a commit, in order
    assert queue.take() == [*first, same_connection]


async def test_a_kill_leaves_one_unknown_at_most_for_each_connection(rig):
    rig.account["connections"] = CONNECTIONS
    rig.smtp.round_trip_seconds = 0.005
    chance = random.Random(1)
    async with Switch(rig.cluster.port, lambda: chance.uniform(0.002, 0.03)) as distant:
        keys = await rig.insert_many(400)
        daemon = await rig.start(database_url=rig.url.replace(f":{rig.cluster.port}/", f":{distant.port}/"))
        await rig.inbox.wait_for(250, timeout=90)
        await daemon.kill()
    assert 1 < await rig.db.fetchval(MOST_OPEN) <= CONNECTIONS

    await rig.start()
    states = await rig.settled()
    assert set(rig.inbox.by_subject.values()) == {1}
    assert states["accepted"] == len(rig.inbox) >= len(keys) - CONNECTIONS


async def test_jit_is_off_in_our_own_sessions_and_left_alone_in_a_poolers(rig):
    await rig.db.execute(f"ALTER DATABASE {rig.database} SET jit = on")
    async with open_database(rig.url) as db:
        assert await db.pool.fetchval("SHOW jit") == "off"
    async with pgbouncer(rig) as url, open_database(url) as db:
        assert {await db.pool.fetchval("SHOW jit") for _ in range(6)} == {"on"}


async def test_a_repeated_statement_takes_one_round_trip_through_a_pooler(rig):
    async with pgbouncer_for(rig.cluster) as port, Switch(port) as counting:
        url = rig.url.replace(f":{rig.cluster.port}/", f":{counting.port}/")
        async with open_database(url, connections=1) as db:
            assert db.behind_pooler
            await db.pool.fetchval("SELECT $1::integer[]", [1])
            before = counting.requests
            assert [await db.pool.fetchval("SELECT $1::integer[]", [n]) for n in range(5)] == [
                [n] for n in range(5)
            ]
            assert counting.requests - before == 5


async def test_a_slow_sync_leaves_the_loop_free_and_still_comes_before_the_answer(tmp_path, monkeypatch):
    now = datetime.now(UTC)
    records = Witness(tmp_path / "witness", "test", now)
    records._sync_seconds = 1
    synced = threading.Event()
    monkeypatch.setattr(witness, "_sync", lambda fd: synced.wait(30))
    entries = [
        Entry(now, "test", [WitnessedAttempt(number, 2, "mark", "default", "shop")])
        for number in range(COMMITS_AT_ONCE)
    ]
    writes = [asyncio.create_task(records.record_without_blocking(entry)) for entry in entries]
    await asyncio.sleep(0)
    assert not any(write.done() for write in writes)
    synced.set()
    assert await asyncio.gather(*writes) == [True] * COMMITS_AT_ONCE

    # Any of them may have been the last to commit, so a restore is checked against them all.
    [path] = witness_files(tmp_path / "witness", "attempts")
    assert last_entries(path) == entries[::-1]
