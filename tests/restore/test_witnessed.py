"""A restored backup resends nothing."""

import asyncio
import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from daemon.app.tokens import caller_of_token
from daemon.db.database import open_database
from daemon.ledger.witness import (
    Entry,
    Witness,
    WitnessedAttempt,
    last_entries,
    prune,
    read_entries,
    witness_files,
)
from daemon.sandbox.faults import Fault
from tests.production.support import dump, held, recover, restore, stays_unsent
from tests.support.proxies import Switch
from tests.support.rig import until

LATER = "2999-01-01T00:00Z"


@pytest.fixture(autouse=True)
def short_lease(request):
    for name in {"rig", "own_rig"} & set(request.fixturenames):
        request.getfixturevalue(name).settings["lease_seconds"] = 1.5


async def state_of(rig, key):
    return await rig.db.fetchval("SELECT state FROM sendledger.lookup($1)", key)


async def suppress(rig, address, action="add"):
    await rig.insert_into("suppressions", {"address": address, "action": action, "reason": "asked"})


def witnessed_orders(rig):
    files = rig.folder.glob("state/witness/*/*.orders.jsonl")
    return Counter(order.type for path in files for entry in read_entries(path) for order in entry.orders)


async def audits_pass(rig):
    replayed, exported = await asyncio.gather(rig.cli("replay", "--check"), rig.cli("export"))
    verified = await rig.cli("verify", "-", "--restores", "2", stdin=exported.out.encode())
    for finished in (replayed, exported, verified):
        assert finished.code == 0, finished.out + finished.err


@pytest.mark.slow
async def test_a_dump_restored_twice_under_a_running_daemon(rig):
    await rig.insert("in-backup")
    backup = await dump(rig)
    daemon = await rig.start(database_url=await rig.login("daemon"))
    await rig.insert("forgotten")
    await rig.insert("replayed-early")
    await rig.settled()

    await restore(rig, backup)
    await rig.insert("new")  # takes the id that `forgotten` had
    assert (await rig.insert("replayed-early"))["outcome"] == "created"
    await until(lambda: held(rig))
    await rig.migrate()
    await rig.db.execute("SELECT sendledger.set_pause('restore', false)")  # resuming is no recovery
    await until(lambda: held(rig))
    await stays_unsent(rig, "in-backup", "new")
    assert "gone back in time" in daemon.log

    report = await recover(rig)
    assert (report["attempts"], report["forgotten_keys"], report["lifted"]) == (3, 1, True)
    assert (await rig.insert("forgotten"))["outcome"] == "duplicate"
    assert await rig.settled() == {"accepted": 4}
    assert "@example.test" in (await rig.cli("show", "forgotten")).out.partition("Message-ID")[0]
    assert "lacks nothing" in (await rig.cli("recover")).out

    await restore(rig, backup)
    await until(lambda: held(rig))
    both = await asyncio.gather(recover(rig), recover(rig))
    assert sum(report["attempts"] for report in both) == 4
    await rig.insert("last")
    assert await rig.settled() == {"accepted": 5}
    assert rig.inbox.by_subject == dict.fromkeys(
        ["in-backup", "forgotten", "replayed-early", "new", "last"], 1
    )
    await audits_pass(rig)


@pytest.mark.slow
async def test_a_copied_cluster_is_held_until_every_machine_is_merged(own_rig):
    rig, cluster = own_rig, own_rig.cluster
    keys = await rig.insert_many(3)
    await asyncio.to_thread(cluster.stop)
    copy = cluster.folder / "copy"
    await asyncio.to_thread(shutil.copytree, cluster.data_dir, copy)
    await asyncio.to_thread(cluster.start)
    await rig.db.expire_connections()
    sender = await rig.start(state_dir="other")
    await rig.settled()
    await sender.stop()

    await asyncio.to_thread(cluster.stop)
    owner = cluster.data_dir.stat()
    shutil.rmtree(cluster.data_dir)
    for path in (copy, *copy.rglob("*")):
        shutil.chown(path, owner.st_uid, owner.st_gid)
    copy.rename(cluster.data_dir)
    await asyncio.to_thread(cluster.start)
    await rig.db.expire_connections()
    await (await rig.start(state_dir="other")).stop()  # another run than the one that sent
    bystander = await rig.start()
    await until(lambda: "gone back in time" in bystander.log)

    [place] = (await recover(rig, code=5))["waiting_for"]
    assert place.endswith("/other")
    await stays_unsent(rig, *keys)
    assert "no state_dir of this database" in (await rig.cli("recover", "mistyped")).err
    assert (await recover(rig, "other"))["attempts"] == 3
    await rig.insert("new")
    assert await rig.settled() == {"accepted": 4}
    assert rig.inbox.by_subject == dict.fromkeys([*keys, "new"], 1)


@pytest.mark.slow
async def test_a_restore_that_lost_only_orders(rig):
    for key in ("cancelled", "revised", "erased"):
        await rig.insert(key, send_at=LATER)
    await suppress(rig, "lifted@example.test")
    backup = await dump(rig)
    await suppress(rig, "while-down@example.test")
    daemon = await rig.start()
    await rig.insert("forgotten", send_at=LATER)
    for key in ("cancelled", "erased", "forgotten"):
        await rig.request(key, "cancel")
    await rig.request("revised", "revise", subject="Better")
    assert (await rig.cli("erase", "erased")).code == 0
    for action in ("add", "lift"):
        await suppress(rig, "changed-since@example.test", action)
    await suppress(rig, "lifted@example.test", "lift")
    await rig.db.execute("SELECT sendledger.set_pause('channel:default', true)")
    await until(lambda: witnessed_orders(rig)["paused"])
    await daemon.kill()
    assert not any(b"example" in path.read_bytes() for path in rig.folder.glob("state/witness/*/*"))

    await restore(rig, backup)
    await suppress(rig, "changed-since@example.test")
    await rig.start()
    assert await held(rig)
    report = await recover(rig)

    assert report["lost_revisions"] == [(await rig.email("revised"))["id"]]
    states = {key: await state_of(rig, key) for key in ("cancelled", "forgotten", "erased", "revised")}
    assert states == dict.fromkeys(["cancelled", "forgotten", "erased"], "cancelled") | {"revised": "review"}
    assert not await rig.db.fetchval("SELECT count(*) FROM sendledger.contents WHERE subject = 'erased'")
    assert await rig.db.fetchval(
        """SELECT array_agg(name ORDER BY name) FROM unnest('{lifted,while-down,changed-since}'::text[]) name
           JOIN sendledger.suppressed ON address_mark = sendledger.address_mark(name || '@example.test')"""
    ) == ["changed-since", "while-down"]
    assert await rig.db.fetchval("SELECT array_agg(scope) FROM sendledger.paused") == ["channel:default"]
    assert (await recover(rig))["orders"] == {}
    await audits_pass(rig)


async def test_a_restore_does_not_bring_a_revoked_token_back(rig):
    async def create(name):
        return (await rig.cli("token", name, "--role", "operator")).out.strip()

    leaked, kept = await create("ana"), await create("bo")
    backup = await dump(rig)
    rig.settings["database_url"] = await rig.login("daemon")
    daemon = await rig.start()
    assert (await rig.cli("token", "revoke", "ana")).code == 0
    await until(lambda: witnessed_orders(rig)["token_revoked"])
    await daemon.kill()

    await restore(rig, backup)
    daemon = await rig.start()
    assert await held(rig)
    async with open_database(rig.url) as db:
        assert await caller_of_token(db, leaked) is None
        assert (await caller_of_token(db, kept)).name == "bo"
        await daemon.stop()
        await restore(rig, backup)  # and with no daemon to notice
        assert (await recover(rig))["orders"] == {"token_revoked": 1}
        assert await caller_of_token(db, leaked) is None


async def test_a_backup_that_caught_emails_sending_and_claimed(rig):
    rig.account["connections"] = 1
    rig.faults.add(Fault.STALL_AFTER)
    keys = await rig.insert_many(3)
    daemon = await rig.start(lease_seconds=30)
    await rig.faults.wait_for_stalls()
    await until(lambda: rig.db.fetchval("SELECT true FROM sendledger.emails WHERE state = 'claimed'"))
    backup = await dump(rig)
    rig.faults.release()
    await rig.settled()
    await daemon.stop()

    await restore(rig, backup)
    assert {"sending", "claimed"} <= (await rig.states()).keys()
    assert (await recover(rig))["attempts"] == 2  # before any daemon has looked
    await rig.start()
    assert await rig.settled() == {"accepted": 3}
    assert rig.inbox.by_subject == dict.fromkeys(keys, 1)


@pytest.mark.parametrize("continuation_went", [True, False])
async def test_a_forgotten_attempt_comes_back_with_whom_it_left_out(rig, continuation_went):
    rig.channel["recipient_wait_seconds"] = 0
    rig.smtp.recipient_replies = {
        "late@example.test": "451 4.7.1 Greylisted",
        "gone@example.test": "550 5.1.1 No",
    }
    await rig.insert("one", recipients="late@example.test, gone@example.test", cc="cc@example.test")
    rig.channel["retry_after_seconds"] = [0.3] * 100
    backup = await dump(rig)
    daemon = await rig.start()
    await rig.wait_state("one", "partial")
    if continuation_went:
        del rig.smtp.recipient_replies["late@example.test"]
        await rig.settled()
    await daemon.stop()
    rig.smtp.recipient_replies.pop("late@example.test", None)

    await restore(rig, backup)
    assert (await recover(rig))["forgotten_keys"] == 0
    await rig.start()
    assert await rig.settled() == {"partial": 1, "accepted": 1}
    reached = Counter(address for message in rig.inbox.messages for address in message.recipients)
    assert reached == {"late@example.test": 1, "cc@example.test": 1}
    statuses = await rig.db.fetch("SELECT status FROM sendledger.recipients ORDER BY place")
    assert [status for (status,) in statuses] == ["sent", "refused", "sent"]


@pytest.mark.slow
async def test_the_procedure_for_a_machine_that_was_restored_too(rig):
    await rig.insert("sent")
    await rig.insert("next-year", send_at=LATER)
    backup, taken_at = await dump(rig), datetime.now(UTC).isoformat()
    daemon = await rig.start()
    await rig.insert("forgotten")
    await until(lambda: len(rig.inbox) == 2)
    await daemon.stop()
    await restore(rig, backup)
    shutil.rmtree(rig.folder / "state" / "witness")

    assert (await rig.cli("recover", "--hold")).code == 0
    assert "there is no witness" in (await rig.cli("recover")).err
    assert "with its offset" in (await rig.cli("recover", "--assume-sent-since", "2020-01-01")).err
    await rig.start()
    for key in ("forgotten", "never-sent"):
        await rig.insert(key)
    assert (await recover(rig, "--assume-sent-since", taken_at))["assumed"] == 3

    for key, state in {"sent": "accepted", "forgotten": "accepted", "never-sent": "review"}.items():
        await rig.wait_state(key, state)
    assert await state_of(rig, "next-year") == "prepared"
    await rig.request("never-sent", "retry", version=str((await rig.email("never-sent"))["version"]))
    await rig.wait_state("never-sent", "accepted")
    assert rig.inbox.by_subject == {"sent": 1, "forgotten": 1, "never-sent": 1}


@pytest.mark.slow
async def test_the_files_of_many_earlier_runs_are_checked_together(rig):
    daemon = await rig.start()
    await rig.insert_many(1)
    await rig.settled()
    await daemon.stop()
    [attempts] = rig.folder.glob("state/witness/*/*.attempts.jsonl")
    for run in range(500):
        shutil.copy(attempts, attempts.with_name(f"{run}-{attempts.name}"))
    async with Switch(rig.cluster.port) as counting:
        await rig.start(database_url=rig.url.replace(f":{rig.cluster.port}/", f":{counting.port}/"))
        assert counting.requests < 1000  # a transaction for each file would take 3,000


@pytest.mark.slow
async def test_a_backup_older_than_the_witness_is_noticed_and_needs_a_person(rig):
    keys = await rig.insert_many(2)
    backup, taken_at = await dump(rig), datetime.now(UTC).isoformat()
    daemon = await rig.start()
    await rig.settled()
    await daemon.stop()
    [folder] = rig.folder.glob("state/witness/*")
    prune(folder, datetime.now(UTC) + timedelta(days=1))

    await restore(rig, backup)
    await rig.start()
    assert await held(rig)
    assert (await recover(rig, code=5))["older_than_witness"]
    assert (await recover(rig, "--assume-sent-since", taken_at))["lifted"]
    await rig.insert("new")
    assert await rig.settled() == {"accepted": 3}
    assert rig.inbox.by_subject == dict.fromkeys([*keys, "new"], 1)


@pytest.mark.parametrize(("action", "state"), [("cancel", "accepted"), ("abandon", "cancelled")])
async def test_a_lost_order_about_an_email_that_the_backup_has_as_sending(rig, action, state):
    rig.channel |= {"on_unknown": "at_least_once", "sweep_after_seconds": [3600]}
    rig.faults.add(Fault.STALL_AFTER)
    await rig.insert("one")
    daemon = await rig.start(stop_seconds=0.01, lease_seconds=30)
    await rig.faults.wait_for_stalls()
    backup = await dump(rig)
    await daemon.stop()
    daemon = await rig.start()
    await rig.request("one", action)
    await daemon.stop()

    await restore(rig, backup)
    assert sum((await recover(rig))["orders"].values()) == 1
    await rig.start()
    if action == "cancel":  # it came too late, so the count still settles the email
        await rig.wait_state("one", "unknown")
        assert "stop_noted" in await rig.history("one")
        await rig.request("one", "reconcile")
    await rig.wait_state("one", state)
    assert len(rig.inbox) == 1


async def test_a_retry_that_the_backup_has_as_waiting_is_not_granted_twice(rig):
    del rig.account["mailbox"]
    rig.faults.add(Fault.DROP_BEFORE)
    await rig.insert("one")
    daemon = await rig.start()
    await rig.wait_state("one", "review")
    await daemon.stop()
    await rig.insert_into(
        "requests", {"key": "one", "action": "retry", "reason": "lost", "request_key": "once"}
    )
    backup = await dump(rig)
    daemon = await rig.start()
    await rig.wait_state("one", "accepted")
    await daemon.stop()

    await restore(rig, backup)
    await recover(rig)
    assert await rig.db.fetchval("SELECT verdict FROM sendledger.requests") == "refused"
    assert await state_of(rig, "one") == "review"


def test_pruning_keeps_open_files_recent_files_and_the_newest_old_line(tmp_path):
    def write(day):
        at = datetime(2027, 1, day, tzinfo=UTC)
        witness = Witness(tmp_path / "witness" / "id", f"daemon-{day}", at)
        for version in range(3):  # lines longer than the first window from the end
            witness.record(
                Entry(at, witness.actor, [WitnessedAttempt(day, version, "0" * 32, "c", "a")] * 9000)
            )
        return witness

    still_open = write(1)
    for day in (2, 3, 9):
        write(day).close()
    for _ in range(2):
        prune(still_open.folder, datetime(2027, 1, 5, tzinfo=UTC))
        files = witness_files(still_open.folder, "attempts")
        assert [(last_entries(path)[0].at.day, path.suffix) for path in files] == [
            (1, ".jsonl"), (3, ".pruned"), (9, ".jsonl"),
        ]  # fmt: skip
    assert {last_entries(path)[0].attempts[0].version for path in files} == {2}
    still_open.close()
