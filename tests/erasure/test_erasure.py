"""Erasure and retention, judged by a dump of the database."""

import asyncio
import base64
import json
import subprocess

import pytest

from bench.history import fill
from daemon.audit.replay.folding import replay_projections
from daemon.erasure.emails import erase_emails
from daemon.erasure.finding import find_address
from daemon.erasure.on_request import erase_all
from daemon.sandbox.faults import Fault
from projections import events as ev
from tests.support.past import append, as_role, finished, ledger_as_daemon, unwatched
from tests.support.rig import until

ZOE = "Zoe.Quill@Example.test"


@pytest.fixture
async def ledger(rig):
    async with ledger_as_daemon(rig) as ready:
        yield ready


async def traces_in_dump(rig, *words):
    command = [rig.cluster.binary("pg_dump"), "--data-only", rig.url]
    dump = (await asyncio.to_thread(subprocess.check_output, command)).decode().lower()
    return [
        word
        for word in words
        if word.lower() in dump
        or any(form.encode().hex() in dump for form in (word, word.lower(), word.upper()))
    ]


def attached(text):
    return json.dumps([{"filename": "list.txt", "content": base64.b64encode(text.encode()).decode()}])


async def test_an_address_leaves_no_trace_wherever_it_stood(rig):
    rig.settings["channels"]["checked"] = {"account": "shop", "approval": True}
    await rig.migrate()
    await rig.start()
    rig.faults.rule = lambda message: Fault.REFUSE_PERMANENTLY if message.subject == "bounce" else None
    secret = {"text_body": "Marzipan for you"}
    for column in ("recipients", "cc", "bcc", "reply_to", "sender"):
        await rig.insert(column, **{column: f"Zoe Quill <{ZOE}>"}, **secret)
    await rig.insert("bounce", recipients=ZOE.upper(), **secret)
    await rig.insert(f"welcome-{ZOE}")
    await rig.insert("body", text_body=f"New customer:\n{ZOE}.")
    await rig.insert(
        "link", headers=json.dumps({"X-Leave": "https://shop.test/?who=zoe.quill%40example.test"})
    )
    await rig.insert("file", attachments=attached(f"name,address\nZ,{ZOE}\n"))
    await rig.insert("conflict")
    assert (await rig.insert("conflict", reply_to=ZOE, **secret))["outcome"] == "conflict"
    await rig.insert("repeat")
    await rig.insert("repeat", source=f"signup-{ZOE}")
    for key in ("revised", "reason", "label"):
        await rig.insert(key, channel="checked")
    assert (await rig.request("revised", "revise", cc=ZOE))["verdict"] == "granted"
    await rig.request("revised", "cancel")
    await rig.request("reason", "cancel", reason=f"{ZOE} asked")
    await rig.request("label", "cancel", request_key=f"for-{ZOE}")
    await rig.insert("bystander", recipients="mary.zoe.quill@example.test.org", text_body="Nougat")
    await rig.settled()
    assert (await rig.request(f"welcome-{ZOE}", "resend"))["verdict"] == "granted"
    await rig.insert("refused", recipients=ZOE, send_at="soon", **secret)
    await rig.insert("escaped", recipients='["zoe.quill\\u0040example.test"]', send_at="soon")
    await rig.insert("cc", recipients="other@example.test", **secret)
    await rig.request("nothing", "cancel", reason=f"first line\n{ZOE}")
    await rig.insert_into("suppressions", {"address": ZOE, "reason": "Wants no marzipan"})
    await rig.db.execute("SELECT sendledger.set_pause('channel:checked', true, $1)", f"until {ZOE} replies")
    await rig.settled()
    assert await traces_in_dump(rig, "quill@", "marzipan") == ["quill@", "marzipan"]
    sent = len(rig.inbox)

    done = await rig.cli("erase", "--address", "zoe.QUILL@example.test", env=await as_role(rig, "daemon"))

    assert done.code == 0, done
    assert [row[0] for row in await rig.db.fetch("SELECT key FROM sendledger.keys WHERE NOT erased")] == [
        "bystander"
    ]
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.refused_inputs") == 0
    await until(lambda: rig.db.fetchval("SELECT count(*) = 0 FROM sendledger.unsealed"))
    check, export = await asyncio.gather(rig.cli("replay", "--check"), rig.cli("export"))
    assert check.code == 0, check
    (rig.folder / "log.jsonl").write_text(export.out)
    assert '"traces_erased"' in export.out
    assert (verified := await rig.cli("verify", "log.jsonl")).code == 0, verified
    assert (await rig.cli("erase", "bystander")).code == 0
    again = await rig.insert("recipients", recipients=ZOE, source=ZOE, **secret)
    assert again["outcome"] == "duplicate"
    await rig.request("recipients", "resend", reason=ZOE)
    assert await traces_in_dump(rig, ZOE, "quill", "marzipan", "nougat") == []
    await rig.insert("suppressed", recipients=ZOE)
    await rig.wait_state("suppressed", "rejected")
    assert len(rig.inbox) == sent


async def test_only_that_address_is_matched(rig, ledger):
    others = (
        "diana@x.test",
        "mary.ana@x.test",
        "mary-ana@x.test",
        "ana@x.test.org",
        "ana@x.testing",
        "éana@x.test",
    )
    for other in others:
        await finished(rig, ledger, f"hi-{other}", f"550 <{other}>", recipients=other, source=f"form-{other}")
    mine = [
        await finished(rig, ledger, f"mine/{n}", recipients="boss@x.test", text_body=text)
        for n, text in enumerate(
            ("ANA@X.TEST", "Ask 'ana@x.test'.", "mailto:ana@x.test?subject=a", "请联系ana@x.test谢谢")
        )
    ]
    mine.append(await finished(rig, ledger, "ana@x.test-welcome", recipients="boss@x.test", subject="Hi"))
    assert (await find_address(ledger.db, "ana@x.test", unwatched)).emails == {email.id for email in mine}


async def test_an_address_beyond_ascii_is_found_in_any_case_and_encoding(rig, ledger):
    spellings = (
        {"recipients": "JÖRG+a@bücher.test"},
        {"text_body": "jo\u0308rg+a@bu\u0308cher.test"},
        {"text_body": "?to=j%C3%B6rg%2Ba%40b%C3%BCcher.test"},
        {"text_body": json.dumps("jörg+a@bücher.test")},
        {"attachments": attached("Jörg+a@BÜCHER.test")},
    )
    ids = {(await finished(rig, ledger, f"mail/{n}", **columns)).id for n, columns in enumerate(spellings)}
    await finished(rig, ledger, "other", recipients="jorg+a@bucher.test")
    assert (await find_address(ledger.db, "jörg+a@bücher.test", unwatched)).emails == ids


async def test_open_emails_are_left_and_named(rig, ledger):
    await finished(rig, ledger, "done", recipients=ZOE)
    await rig.insert("open/1", recipients=ZOE, text_body="Still needed")
    dry = await erase_all(ledger.db, [], [ZOE], dry_run=True, progress=unwatched)
    assert len(dry.erased) == 1 and await rig.email("done")

    done = await rig.cli("erase", "--address", ZOE)

    assert done.code == 1 and "Erased 1 email" in done.out and "open/1  prepared" in done.out
    assert await rig.db.fetchval("SELECT array_agg(text_body) FROM sendledger.drafts") == ["Still needed"]


async def test_a_key_takes_its_resends_and_refusals_along(rig):
    await rig.start()
    await rig.insert("order/secret7", text_body="Marzipan")
    await rig.insert("kept", recipients="bo@example.test")
    await rig.settled()
    await rig.request("order/secret7", "resend", request_key="a")
    await rig.settled()
    await rig.request("order/secret7/resend/a", "resend", request_key="b")
    await rig.insert(" order/secret7 ", recipients="other@example.test", text_body="Marzipan")
    await rig.request("order/secret7", "frobnicate")
    await rig.insert("never/secret7", send_at="soon")
    await rig.settled()

    done = await rig.cli("erase", "order/secret7", "never/secret7", "--json")

    assert json.loads(done.out) == {"erased": [1, 3, 4], "already_erased": 0, "other_rows": 3, "left": []}
    assert await traces_in_dump(rig, "secret7", "marzipan", "ana@example", "bo@example") == ["bo@example"]


async def test_mistakes_erase_nothing(rig, ledger):
    await finished(rig, ledger, "kept", sender="shop@example.test")
    results = await asyncio.gather(
        rig.cli("erase", "kept", "ana@example.test"),
        rig.cli("erase", "--address", "example.test"),
        rig.cli("erase", "--address", "Shop@example.test"),
        rig.cli("erase", "kept", env=await as_role(rig, "auditor")),
    )
    hints = ("use --address", "not one bare address", "--own-address", "sendledger_daemon")
    for result, hint in zip(results, hints, strict=True):
        assert result.code == 1 and hint in result.err
    assert await rig.email("kept")


async def test_a_producer_is_not_waited_for_and_its_draft_goes_later(rig, ledger):
    busy, free = await finished(rig, ledger, "busy"), await finished(rig, ledger, "free")
    async with rig.db.acquire() as producer, producer.transaction():
        assert (await rig.insert("busy", producer, text_body="Marzipan"))["outcome"] == "conflict"
        assert await erase_emails(ledger, [busy, free], "retention") == {free.id}
    assert await erase_emails(ledger, [busy, free], "retention") == {busy.id, free.id}
    assert await traces_in_dump(rig, "marzipan") == []
    assert (await rig.history("free")).count("erased") == 1


async def test_inserts_that_meet_an_erasure_halfway_leave_nothing(rig, ledger):
    email = await finished(rig, ledger, "raced")

    async def waiting(count):
        return await rig.lock_waiters() == count

    async with rig.db.acquire() as blocker, blocker.transaction():
        await blocker.execute("SELECT FROM sendledger.email_states FOR UPDATE")
        erasure = asyncio.create_task(erase_emails(ledger, [email], "request"))
        await until(lambda: waiting(1))
        racers = asyncio.gather(
            rig.insert("raced", text_body="Marzipan"),
            rig.insert_into("requests", {"key": "raced", "action": "revise", "text_body": "Marzipan"}),
            rig.insert_into("requests", {"key": "raced", "action": "cancel", "reason": "Marzipan"}),
        )
        await until(lambda: waiting(4))
    assert await erasure == {email.id}
    await racers
    assert await traces_in_dump(rig, "marzipan") == []


async def test_an_email_that_reopened_since_it_was_read_keeps_its_content(rig, ledger):
    email_id = (await rig.insert("reopened"))["id"]
    await append(ledger, email_id, ev.Claimed("test", 1))
    stale = await append(ledger, email_id, ev.Rejected("refused"))
    await append(ledger, email_id, ev.Revised(stale.content_id, stale.digest, stale.size))
    assert await erase_emails(ledger, [stale], "request") == set()
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.contents") == 1


async def test_retention_takes_what_is_finished_and_old(rig, ledger):
    await fill(rig.url, 900)
    await rig.insert("young refusal", send_at="soon")
    await append(ledger, 24, ev.Cancelled())  # recorded long ago, and finished just now
    old = "state IN ('accepted', 'rejected') AND updated_at < now() - interval '10 days 10 minutes'"
    async with rig.db.acquire() as producer, producer.transaction():
        await rig.insert("order-1/confirmation", producer, recipients="customer0@example.test")
        due = {row[0] for row in await rig.db.fetch(f"SELECT id FROM sendledger.emails WHERE {old}")} - {1}
        daemon = await rig.start(retention_days=10 + 1 / 144, database_url=ledger.db.url)
        await until(lambda: "retention erased" in daemon.log)
    assert len(due) > 500
    assert {row[0] for row in await rig.db.fetch("SELECT email_id FROM sendledger.keys WHERE erased")} == due
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.refused_inputs") == 1
    assert (await replay_projections(ledger.db, unwatched, repair=False)).differences == []


async def test_retention_comes_back_for_what_it_had_to_leave(rig):
    await rig.insert("later", send_at="2999-01-01T00:00Z", text_body="Nougat")
    await rig.insert("sent", text_body="Marzipan")
    await rig.insert("refused", send_at="soon", text_body="Marzipan")
    await rig.start(retention_days=0.3 / 86400)
    left = "SELECT (SELECT count(*) FROM sendledger.contents) + count(*) = $1 FROM sendledger.refused_inputs"
    await until(lambda: rig.db.fetchval(left, 1))
    assert await traces_in_dump(rig, "marzipan", "nougat") == ["nougat"]
    await rig.request("later", "cancel")
    await until(lambda: rig.db.fetchval(left, 0))
    assert await traces_in_dump(rig, "nougat", "ana@example") == []
    assert rig.inbox.by_subject == {"sent": 1}


async def test_either_spelling_of_a_domain_finds_it_and_a_signature_needs_a_flag(rig):
    await rig.insert("puny", recipients="eva@xn--bcher-kva.example")
    await rig.db.execute(
        """INSERT INTO sendledger.intents (key, recipients, text_body)
           SELECT 'order-' || n, 'user' || n || '@example.test', 'Ask desk@example.test'
           FROM generate_series(1, 101) n"""
    )
    await rig.start()
    await rig.settled()
    assert "Erased 1 email " in (await rig.cli("erase", "--address", "eva@bücher.example")).out
    assert "101 emails to other people" in (await rig.cli("erase", "--address", "desk@example.test")).err
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.contents") == 101


async def test_a_refused_request_about_a_continuation_goes_with_its_email(rig, ledger):
    first = (await rig.insert("quill/1", recipients=f"ana@example.test, {ZOE}"))["id"]
    handover = json.dumps({"mark": "ab" * 16, "places": [1]})
    await rig.db.execute("SELECT sendledger.create_continuation($1, $2, 'test')", first, handover)
    for (email_id,) in await rig.db.fetch("SELECT id FROM sendledger.email_states"):
        await append(ledger, email_id, ev.Cancelled())
    await rig.db.execute(  # refused, since it has no request_key
        "INSERT INTO sendledger.requests (key, action, reason) VALUES ('quill/1/continued/1', 'retry', 'Zoe rang')"
    )
    await erase_all(ledger.db, ["quill/1"], [], dry_run=False, progress=unwatched)
    assert await traces_in_dump(rig, "Zoe rang", "quill/1") == []
