"""Each item opens with its cause, and clears when that is gone."""

import json
import signal

from daemon.sandbox.faults import Fault
from tests.attention.support import open_items, wait_items
from tests.delivery.support import bounce, marked, wait_delivery
from tests.support.rig import until
from tests.support.web import serving


async def test_failed_mail_and_refused_inserts_clear_when_put_right_or_old(rig):
    rig.account["mailbox"]["bounce_poll_seconds"] = 0.1
    rig.smtp.recipient_replies = {"gone@example.test": "550 5.2.2 Mailbox full"}
    auditor = await rig.login("auditor")
    await rig.start()
    await rig.insert_into("suppressions", {"address": "left@example.test", "reason": "asked"})
    await rig.insert("on-purpose", recipients="left@example.test")
    await rig.insert("typo/1", recipients="gone@example.test")
    await rig.insert("typo/2", recipients="gone@example.test")
    await rig.insert("some", cc="gone@example.test")
    await rig.insert("some/on-purpose", cc="left@example.test")
    await rig.insert("late", expires_at="2001-01-01T00:00Z")
    await rig.insert("bad", recipients="nobody")
    for key, reply in (("dead", "550 5.1.1 No such user"), ("blocked", "550 5.7.1 Your server is listed")):
        await rig.insert(key, recipients=f"{key}@example.test")
        sent = await rig.wait_state(key, "accepted")
        rig.imap.incoming.plant(bounce(marked(sent), f"{key}@example.test", reply))
        await wait_delivery(rig, key, "bounced")
    await rig.wait_state("on-purpose", "rejected")
    await wait_items(rig, {"rejected": 2, "expired": 1, "partial": 1, "dropped": 1, "refused": 1}, auditor)

    rig.smtp.recipient_replies.clear()
    await rig.request("typo/1", "revise", recipients="ana@example.test")
    await rig.request("some", "resend", only_refused="true")
    await rig.request("late", "resend")
    await rig.request("blocked", "resend")
    await rig.insert("bad")
    await wait_items(rig, {"rejected": 1}, auditor)
    assert not await rig.db.fetch("SELECT * FROM sendledger.recent_failures(now(), 100)")


async def test_mail_in_any_queue_that_no_daemon_serves_is_stranded(rig):
    rig.channel["sweep_after_seconds"] = [3600]
    rig.settings["channels"]["news"] = dict(rig.channel)
    rig.faults.add(Fault.DROP_AFTER)
    daemon = await rig.start()
    await rig.insert("doubt")
    await rig.wait_state("doubt", "unknown")
    await rig.insert("later", channel="news", send_at="2999-01-01T00:00Z")
    await wait_items(rig, {})

    before = dict(rig.settings)
    rig.settings |= {"accounts": {"store": rig.account}, "channels": {"default": {"account": "store"}}}
    rig.write_config()
    daemon.signal(signal.SIGHUP)
    stranded = {"stranded channel:news": 1, "stranded sweep:shop": 1}
    await wait_items(rig, stranded)
    await until(lambda: 'event="needs attention" item="stranded channel:news"' in daemon.log)
    doctor = await rig.cli("doctor")
    assert doctor.code == 1 and "channel news, which no running daemon has" in doctor.out

    await daemon.stop()
    await wait_items(rig, stranded | {"daemon": 0})
    rig.settings = before
    await wait_items(rig, {"daemon": 0})


async def test_every_face_shows_the_same_items_and_only_a_failing_worker_is_unhealthy(rig):
    rig.imap.logins.passwords = {"shop": "another"}
    rig.account["mailbox"]["bounce_poll_seconds"] = 0
    rig.settings["alerts"] = {"approval_wait_seconds": 1}
    rig.channel["on_unknown"] = "review"
    rig.settings["accounts"]["plain"] = {k: v for k, v in rig.account.items() if k != "mailbox"}
    rig.settings["channels"]["plain"] = rig.channel | {"account": "plain"}
    async with serving(rig) as web:
        rig.faults.add(Fault.DROP_AFTER)
        await rig.insert("doubt", channel="plain")
        await rig.insert("draft", channel="checked")
        items = await wait_items(rig, {"mailbox shop": 0, "review": 1, "approval": 1})
        assert "refused the login" in items["mailbox shop"].cause
        rig.write_config(database_url=await rig.login("auditor"))
        status = json.loads((await rig.cli("status", "--json")).out)
        assert status["warnings"] == [f"{item.problem}. Tell an operator." for item in items.values()]
        assert "evidence: failing" in (await rig.cli("status")).out
        page, metrics = (await web.get("/"))[1], await web.metrics()
        for item in items.values():
            assert item.what[1:] in page and metrics[f"attention {item.kind}"] == 1
        assert "Tell an operator." in (await web.get("/", "auditor"))[1]
        assert ">failing<" in page and "Became unknown<b>1</b>" in page
        assert (await web.get("/healthz", None))[0] == 200

        await rig.db.execute("REVOKE INSERT ON sendledger.daemons FROM sendledger_daemon")

        async def lapsed_and_explained():
            return {"daemon", "worker heartbeat"} <= set(await open_items(rig))

        await until(lapsed_and_explained)
        assert (await web.get("/healthz", None))[0] == 503


async def test_status_shows_a_pause_though_the_configuration_is_faulty(rig):
    await rig.db.execute("SELECT sendledger.set_pause('account:shop', true)")
    rig.config_file.write_text(rig.config_file.read_text() + "\nacount = 1\n")
    status = json.loads((await rig.cli("status", "--json")).out)
    assert [item["kind"] for item in status["attention"]] == ["daemon", "config", "pause"]


async def test_bounces_that_cannot_be_read_need_attention_until_they_can(rig):
    rig.account["mailbox"] |= {"bounce_poll_seconds": 0.1, "bounce_folder": "Returned"}
    daemon = await rig.start()
    items = await wait_items(rig, {"mailbox shop": 0})
    assert "Bounces and complaints go unread" in items["mailbox shop"].advice
    del rig.account["mailbox"]["bounce_folder"]
    rig.write_config()
    daemon.signal(signal.SIGHUP)
    await wait_items(rig, {})


async def test_a_hold_says_why_and_what_to_do(rig):
    await rig.db.execute("SELECT sendledger.set_pause('restore', true, 'a backup was loaded')")
    for url, words in ((rig.url, "a backup was loaded"), (await rig.login("auditor"), "gone back in time")):
        text = (await open_items(rig, url))["hold"].text
        assert words in text and "sendledger recover" in text


async def test_a_lifted_hold_is_over_before_the_daemon_has_noticed(rig):
    await rig.db.execute("SELECT sendledger.set_pause('restore', true, 'a backup was loaded')")
    daemon = await rig.start(lease_seconds=600)
    await until(lambda: "item=hold" in daemon.log)
    daemon.signal(signal.SIGSTOP)
    await rig.db.execute("SELECT sendledger.set_pause('restore', false, NULL)")
    assert "hold" not in await open_items(rig)
