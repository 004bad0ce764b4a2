"""The daemon, or its way to the database, fails at an exact step."""

import shutil
import signal

import pytest

from daemon.sandbox.faults import Fault
from daemon.sandbox.smtp import HANG
from tests.sending.helpers import count_events, events, review_of
from tests.support.accounts import resend_account
from tests.support.ports import free_port
from tests.support.rig import until
from tests.support.wiretap import CLAIM, RESULT, START, Wiretap


@pytest.fixture
async def tap(rig):
    async with Wiretap(rig.cluster.port) as tap:
        yield tap


async def test_a_kill_after_the_claim_costs_nothing_and_one_after_the_dot_needs_a_person(rig, tap):
    del rig.account["mailbox"]
    daemon = await rig.start(database_url=tap.url(rig.url))
    rig.faults.add(Fault.STALL_AFTER)
    await rig.insert("dotted")
    await rig.faults.wait_for_stalls()
    killed = tap.arm(CLAIM, committed=True, strike=daemon.process.kill)
    await rig.insert("claimed")
    await killed
    await daemon.process.wait()
    assert await rig.states() == {"claimed": 1, "sending": 1}
    await rig.start()
    assert await rig.settled() == {"accepted": 1, "review": 1}
    assert (await review_of(rig, "dotted"))["reason"] == "no_mailbox"
    assert rig.inbox.by_subject == {"dotted": 1, "claimed": 1}


async def test_a_crash_before_the_result_is_stored_is_settled_by_count(rig, tap):
    daemon = await rig.start(database_url=tap.url(rig.url))
    killed = tap.arm(RESULT, committed=False, strike=daemon.process.kill)
    await rig.insert("invoice/2041")
    await killed
    await daemon.process.wait()
    await rig.start()
    await rig.wait_state("invoice/2041", "accepted")
    assert (await events(rig, "invoice/2041", "settled"))[0]["by"] == "count"
    assert len(rig.inbox) == 1


async def test_a_database_connection_lost_at_any_commit_costs_no_unknown_and_no_second_send(rig, tap):
    await rig.start(database_url=tap.url(rig.url))
    for name, marker in {"claim": CLAIM, "start": START, "result": RESULT}.items():
        for committed in (False, True):
            cut = tap.arm(marker, committed=committed)
            await rig.insert(key := f"{name}/{committed}")
            await cut
            await rig.wait_state(key, "accepted")
            assert rig.inbox.by_subject[key] == len(await events(rig, key, "attempt_accepted")) == 1
    assert await count_events(rig, "sweep_scheduled") == 0


async def test_frozen_past_its_lease_a_daemon_holds_back_the_dot_and_its_late_replies_count(rig, tap):
    del rig.account["mailbox"]
    frozen = await rig.start(database_url=tap.url(rig.url))
    rig.faults.add(Fault.STALL_AFTER)
    await rig.insert("answered-late")
    await rig.faults.wait_for_stalls()
    stopped = tap.arm(START, committed=True, strike=lambda: frozen.signal(signal.SIGSTOP), cut=False)
    await rig.insert("held-back")
    await stopped
    await rig.start(state_dir="second")
    assert await rig.settled() == {"review": 2}

    rig.faults.release()
    frozen.signal(signal.SIGCONT)
    for key in ("answered-late", "held-back"):
        await rig.wait_state(key, "accepted")
    assert [event["fault"] for event in await events(rig, "held-back", "not_accepted")] == ["withdrawn"]
    assert rig.inbox.by_subject == {"answered-late": 1, "held-back": 1}


async def test_a_stop_waits_for_a_reply_but_no_longer_than_stop_seconds(rig):
    daemon = await rig.start(stop_seconds=3)
    rig.smtp.script("final", HANG)
    await rig.insert("unanswered")
    await until(lambda: not rig.smtp.scripts["final"])
    rig.faults.add(Fault.STALL_AFTER)
    await rig.insert("answered")
    await rig.faults.wait_for_stalls()
    daemon.signal(signal.SIGTERM)
    await until(lambda: "stopping" in daemon.log)
    rig.faults.release()
    assert await daemon.process.wait() == 0
    assert [(await rig.email(key))["state"] for key in ("answered", "unanswered")] == ["accepted", "unknown"]


async def test_a_cut_listener_reconnects_and_catches_up(rig, tap):
    await rig.start(poll_seconds=600, listener_url=tap.url(rig.url))
    rig.faults.add(Fault.STALL_AFTER)
    await rig.insert("receipt/77")
    await rig.faults.wait_for_stalls()
    tap.upstream_port = free_port()  # so the listener stays away, and misses the notice of the unknown
    for end in list(tap.ends):
        end.cut()
    await rig.smtp.down()
    await rig.wait_state("receipt/77", "unknown")
    await rig.smtp.up()
    tap.upstream_port = rig.cluster.port
    await rig.wait_state("receipt/77", "accepted", timeout=15)  # sooner than the sweeper's own poll
    await rig.insert("receipt/78")
    await rig.wait_state("receipt/78", "accepted")
    assert rig.inbox.by_subject == {"receipt/77": 1, "receipt/78": 1}


async def test_polling_alone_finds_new_mail_and_unknowns(rig):
    await rig.start(listener_url=rig.cluster.url("postgres"))  # where no notice of ours is ever heard
    rig.faults.add(Fault.DROP_AFTER)
    await rig.insert("receipt/77")
    await rig.wait_state("receipt/77", "accepted")
    assert len(rig.inbox) == 1


async def test_after_an_outage_longer_than_resends_window_nothing_is_repeated(rig):
    async with resend_account(rig, "resend") as resend:
        resend.faults.add(Fault.STALL_AFTER)
        daemon = await rig.start()
        await rig.insert("yesterday", channel="resend")
        await resend.faults.wait_for_stalls()
        await daemon.kill()
        # The database's clock cannot be moved on, so the attempt is moved back.
        await rig.db.execute(
            """BEGIN; SET LOCAL session_replication_role = replica;
               UPDATE sendledger.events SET at = at - interval '25 hours';
               UPDATE sendledger.email_states SET updated_at = updated_at - interval '25 hours'; COMMIT"""
        )
        shutil.rmtree(rig.folder / "state" / "witness")  # it would notice that the times were changed
        resend.key_window_seconds = 0
        await rig.start()
        assert (await review_of(rig, "yesterday"))["attempts"] == 1
        assert len(resend.inbox) == 1


async def test_a_request_that_cannot_be_judged_holds_up_no_other(rig):
    for key in ("damaged", "sound"):
        await rig.insert(key, send_at="2999-01-01T00:00:00Z")
    await rig.db.execute(
        "UPDATE sendledger.email_states SET folded = '{}' WHERE id = (sendledger.lookup('damaged')).id"
    )
    await rig.insert_into("requests", {"key": "damaged", "action": "cancel"})
    await rig.start()
    assert (await rig.request("sound", "cancel"))["verdict"] == "granted"
