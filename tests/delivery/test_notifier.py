"""Outgoing webhooks, as their receiver sees them."""

import asyncio
from contextlib import aclosing
from ipaddress import IPv4Address

import pytest
from aiohttp import web
from standardwebhooks import Webhook as Verifier

from daemon.config import Webhook
from daemon.delivery.notifier import check_webhook
from daemon.errors import UserError
from daemon.http import Http, NoReply
from daemon.sandbox.faults import Fault
from daemon.sandbox.http import HttpServer
from tests.delivery.support import SECRET
from tests.production.support import dump, restore
from tests.support.rig import until
from tests.support.web import serving


class Receiver(HttpServer):
    """Answers with `statuses` in turn, and then with 204, for as long as `awake` is set."""

    def __init__(self):
        super().__init__()
        self.statuses = []
        self.tries = []
        self.taken = []
        self.awake = asyncio.Event()
        self.awake.set()

    def routes(self):
        return [web.post("/hook", self._hook), web.route("*", "/elsewhere", self._elsewhere)]

    async def _hook(self, request):
        event = Verifier(SECRET).verify(await request.read(), dict(request.headers))
        self.tries.append(request.headers["webhook-id"])
        await self.awake.wait()
        if self.statuses:
            return web.Response(status=self.statuses.pop(0), headers={"Location": "/elsewhere"})
        self.taken.append(event)
        return web.Response(status=204)

    async def _elsewhere(self, _):
        return web.Response()

    async def wait_for(self, count):
        await until(lambda: len(self.taken) >= count)
        return [(event["type"], event["data"].get("key")) for event in self.taken]


@pytest.fixture
async def receiver(rig):
    async with Receiver() as server:
        (rig.folder / "hook.secret").write_text(SECRET)
        rig.settings["webhooks"] = {"crm": {"url": f"{server.url}/hook", "secret_file": "hook.secret"}}
        yield server


async def caught_up(rig, name="crm"):
    query = "SELECT value::bigint = (SELECT max(position) FROM sendledger.notices) FROM sendledger.cursors"
    await until(lambda: rig.db.fetchval(query + " WHERE name = $1", f"webhook:{name}"))


async def test_each_kind_of_news_arrives_signed_and_once_from_two_daemons(rig, receiver):
    url = await rig.login("daemon")
    daemons = [await rig.start(database_url=url), await rig.start(database_url=url)]
    rig.faults.rule = lambda message: {"lost": Fault.DROP_BEFORE, "later": Fault.QUOTA}.get(message.subject)
    await rig.insert("one")
    await receiver.wait_for(1)
    await rig.insert("one", text_body="Reworded")
    await rig.insert("invoice-")
    await rig.insert_into("suppressions", {"address": "gone@example.test", "reason": "asked"})
    await rig.insert("lost")
    await receiver.wait_for(5)
    await rig.insert("later")
    await until(lambda: any(event["type"] == "account.waiting" for event in receiver.taken))
    assert (await receiver.wait_for(6))[:6] == [
        ("email.accepted", "one"), ("intent.conflict", "one"), ("intent.refused", "invoice-"),
        ("suppression.added", None), ("email.review", "lost"), ("account.waiting", None),
    ]  # fmt: skip
    _, _, refusal, suppression, review, waiting = (event["data"] for event in receiver.taken[:6])
    assert (refusal["cause"], suppression["address"]) == ("template_key", "gone@example.test")
    assert (review["channel"], waiting["account"]) == ("default", "shop")
    assert len(set(receiver.tries)) == len(receiver.tries)
    assert not any(SECRET in daemon.log or "gone@" in daemon.log for daemon in daemons)


async def test_a_failing_receiver_delays_no_mail_and_misses_nothing(rig, receiver):
    receiver.awake.clear()
    daemon = await rig.start()
    keys = await rig.insert_many(30)
    assert await rig.settled() == {"accepted": 30}
    await until(lambda: receiver.tries)
    await daemon.kill()
    receiver.statuses = [500, 307]
    receiver.awake.set()
    await rig.start()
    assert sorted(await receiver.wait_for(30)) == sorted(("email.accepted", key) for key in keys)
    positions = [event["data"]["position"] for event in receiver.taken]
    assert positions == sorted(positions)
    assert len(set(receiver.tries[:3])) == 1
    assert len(set(receiver.tries)) == 30
    assert receiver.requests["elsewhere"] == 0


async def test_a_renamed_webhook_keeps_its_backlog(rig, receiver):
    daemon = await rig.start()
    await rig.insert("before")
    await receiver.wait_for(1)
    await caught_up(rig)
    receiver.statuses = [503] * 100
    await rig.insert("waiting")
    await until(lambda: len(receiver.tries) > 1)
    await daemon.stop()
    receiver.statuses = []
    rig.settings["webhooks"] = {"sales": rig.settings["webhooks"]["crm"]}
    await rig.start()
    assert await receiver.wait_for(2) == [("email.accepted", "before"), ("email.accepted", "waiting")]


async def leave_a_backlog(rig, receiver):
    """The webhook crm is owed one event. Returns the running daemon."""
    receiver.statuses = [503] * 100
    daemon = await rig.start()
    await rig.insert("waiting")
    await until(lambda: receiver.tries)
    return daemon


async def first_event_after_a_start(rig, receiver):
    receiver.statuses = []
    await rig.start()
    await rig.insert("later")
    return (await receiver.wait_for(1))[0]


async def test_a_renamed_webhook_is_not_taken_for_another_with_its_url(rig, receiver):
    crm = rig.settings["webhooks"]["crm"]
    daemon = await leave_a_backlog(rig, receiver)
    await daemon.stop()
    bounces = crm | {"events": ["email.bounced"]}
    daemon = await rig.start(webhooks={"bounces": bounces})
    await caught_up(rig, "bounces")
    await daemon.stop()
    rig.settings["webhooks"] = {"sales": crm, "bounces": bounces}
    assert await first_event_after_a_start(rig, receiver) == ("email.accepted", "waiting")


async def test_a_webhook_keeps_its_backlog_under_a_name_that_another_had(rig, receiver):
    crm = rig.settings["webhooks"]["crm"]
    rig.settings["webhooks"]["sales"] = crm | {"url": f"{receiver.url}/elsewhere"}
    daemon = await leave_a_backlog(rig, receiver)
    await caught_up(rig, "sales")
    await daemon.stop()
    rig.settings["webhooks"] = {"sales": crm}
    assert await first_event_after_a_start(rig, receiver) == ("email.accepted", "waiting")


@pytest.mark.slow
async def test_a_backup_from_before_a_rename_keeps_the_backlog(rig, receiver):
    daemon = await leave_a_backlog(rig, receiver)
    await daemon.stop()
    backup, tries = await dump(rig), len(receiver.tries)
    await rig.start(webhooks={"sales": rig.settings["webhooks"]["crm"]})
    await until(lambda: len(receiver.tries) > tries)
    await restore(rig, backup)
    await until(lambda: rig.db.fetchval("SELECT true FROM sendledger.cursors WHERE name = 'webhook:sales'"))
    receiver.statuses = []
    await rig.insert("later")
    assert (await receiver.wait_for(1))[0] == ("email.accepted", "waiting")


async def test_a_receiver_that_refuses_an_event_shows_in_the_metrics(rig, receiver):
    async def seconds_behind():
        return (await site.metrics())["oldest_webhook_seconds crm"]

    async def level():
        return await seconds_behind() == 0

    receiver.statuses = [422] * 100
    async with serving(rig) as site:
        assert await level()
        await rig.insert("one")
        await until(lambda: receiver.tries)
        assert 0 < await seconds_behind() < await seconds_behind()
        receiver.statuses = []
        await until(level)
    assert await receiver.wait_for(1) == [("email.accepted", "one")]


async def test_a_new_webhook_starts_from_now_and_a_cursor_past_the_end_does_not_stall(rig, receiver):
    rig.settings["webhooks"]["crm"]["events"] = ["email.*"]
    daemon = await rig.start(webhooks={})
    await rig.insert("before")
    await until(lambda: rig.db.fetchval("SELECT count(*) FROM sendledger.outcomes"))
    await daemon.stop()
    await rig.start()
    await rig.insert("unwanted-")
    await rig.insert("after")
    assert await receiver.wait_for(1) == [("email.accepted", "after")]
    await caught_up(rig)
    await rig.db.execute("UPDATE sendledger.cursors SET value = '999999' WHERE name = 'webhook:crm'")
    await until(lambda: rig.db.fetchval("SELECT bool_and(value <> '999999') FROM sendledger.cursors"))
    await rig.insert("last")
    assert (await receiver.wait_for(2))[1:] == [("email.accepted", "last")]


async def test_ids_differ_when_a_restored_database_gives_out_positions_again(rig, receiver):
    rig.db.terminate()
    backup = await asyncio.to_thread(rig.cluster.create_database, template=rig.database)
    try:
        for url in (rig.url, rig.cluster.url(backup)):
            daemon = await rig.start(database_url=url, state_dir=f"state-{len(receiver.taken)}")
            database = url.rpartition("/")[2].partition("?")[0]
            expected = len(receiver.taken) + 1
            await asyncio.to_thread(rig.cluster.sql, "SELECT sendledger.set_pause('all', true)", database)
            await receiver.wait_for(expected)
            await daemon.kill()
    finally:
        await asyncio.to_thread(rig.cluster.drop_database, backup)
    first, second = receiver.taken
    assert first["data"] == second["data"]
    assert len(set(receiver.tries)) == 2


@pytest.mark.parametrize(
    ("settings", "secret", "cause"),
    [
        ({"url": "http://crm.example.test/hook"}, SECRET, "url must be"),
        ({"url": "https://"}, SECRET, "url must be"),
        ({"url": "https://crm.example.test:port/"}, SECRET, "url must be"),
        ({}, "correct horse battery staple, and then some more", "base64"),
        ({}, "whsec_c2hvcnQ=", "at least 24 bytes"),
        ({"secret_file": None}, SECRET, "set exactly one of secret_file"),
        ({"events": ("email.sent",)}, SECRET, "no event 'email.sent' .known: email.held"),
        ({"events": ()}, SECRET, "is empty"),
    ],
)
def test_a_webhook_that_cannot_work_is_named_with_the_cause(tmp_path, settings, secret, cause):
    (tmp_path / "secret").write_text(secret)
    webhook = Webhook(**{"url": "https://crm.example.test/", "secret_file": tmp_path / "secret"} | settings)
    with pytest.raises(UserError, match=rf"webhooks\.crm.*{cause}"):
        check_webhook("crm", webhook)


async def test_plain_http_on_a_private_network_reaches_no_public_address(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(SECRET)
    check_webhook(
        "n8n", Webhook(url="http://n8n:5678/hook", secret_file=tmp_path / "secret", private_network=True)
    )
    async with Receiver() as server, aclosing(Http(10, private_only=True)) as http:
        assert (await http.request("POST", f"{server.url}/elsewhere", {})).status == 200
        monkeypatch.setattr(IPv4Address, "is_global", True)  # so that our own server passes for a public one
        with pytest.raises(NoReply, match="not on a private network") as refusal:
            await http.request("POST", f"{server.url}/elsewhere", {})
        assert not refusal.value.left
