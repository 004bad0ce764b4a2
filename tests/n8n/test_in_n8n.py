"""The shipped workflows in a real n8n. scripts/test-n8n installs it and runs these."""

import asyncio
import base64
import json
import os
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import aiohttp
import pytest
from aiohttp import web
from standardwebhooks import Webhook as Signer

from daemon.sandbox.faults import Fault
from tests.n8n.server import N8n
from tests.n8n.stand_ins import Crm, ScriptedModel
from tests.n8n.workflows import NAMES, Workflow
from tests.support.rig import until

pytestmark = [
    pytest.mark.skipif("SENDLEDGER_TEST_N8N" not in os.environ, reason="run scripts/test-n8n"),
    pytest.mark.timeout(400),
]
KEY_TEXT = "0123456789abcdef" * 3
SECRET = "whsec_" + base64.b64encode(KEY_TEXT.encode()).decode()
# Commas, an empty value, an apostrophe and $1 are what n8n's query parameters can mangle.
AWKWARD = {"email": "noor@example.test", "cc": "", "subject": "Hello, Noor", "body": "It's $1, really"}
TICKET = AWKWARD | {"ticket": "5,5'31$1", "question": "Where is my order?"}


@pytest.fixture(scope="module")
def n8n(tmp_path_factory):
    with N8n(tmp_path_factory.mktemp("n8n")) as server:
        asyncio.run(server.sign_in())
        yield server


@pytest.fixture
async def model():
    async with ScriptedModel() as server:
        yield server


@pytest.fixture
async def crm():
    async with Crm() as server:
        yield server


@pytest.fixture
async def save(n8n, rig, model):
    credentials = {
        "OpenAI": {"apiKey": "scripted", "url": model.url},
        "n8n API": {"apiKey": n8n.api_key, "baseUrl": f"{n8n.url}/api/v1"},
        "sendledger approvers": {"user": "approver", "password": "let me in"},
        "sendledger webhook key": {"hmacSecret": KEY_TEXT},
    }
    for role in ("producer", "operator"):
        url = urlsplit(await rig.login(role))
        login = {"host": url.hostname, "port": url.port, "user": url.username, "password": "unused"}
        credentials[f"sendledger {role}"] = login | {"database": rig.database, "ssl": "disable"}
    return lambda workflow: n8n.save(workflow, credentials)


def signups(count):
    return [AWKWARD | {"signup": n, "subject": f"Welcome {n}"} for n in range(count)]


def outcomes(execution, node="Send"):
    assert execution.error is None
    return [item["outcome"] for item in execution.items(node)]


def assert_unchanged(message):
    parsed = message.parsed()
    assert (parsed["Subject"], parsed["Cc"]) == (AWKWARD["subject"], None)
    assert list(message.recipients) == [AWKWARD["email"]]
    assert parsed.get_body(["plain"]).get_content().rstrip("\r\n") == AWKWARD["body"]


async def fail_inserts(rig, key, times):
    await rig.db.execute(f"""
        CREATE SEQUENCE public.tries;
        CREATE FUNCTION public.fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.tries') <= {times} THEN RAISE 'the database failed'; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER fail BEFORE INSERT ON sendledger.keys FOR EACH ROW WHEN (NEW.key = '{key}')
            EXECUTE FUNCTION public.fail()""")


async def test_every_file_imports(n8n):
    found = {workflow["id"] for workflow in await n8n.call("GET", "api/v1/workflows")}
    assert found >= {f"sendledger-{name}" for name in NAMES}


async def test_100_items_arrive_once_despite_retries_lost_replies_and_a_rerun(n8n, rig, save):
    rig.faults.add(*[*[None] * 9, Fault.DROP_AFTER] * 10)
    await fail_inserts(rig, "signup-50/welcome", 1)  # so that Retry On Fail starts over from the first item
    await rig.start()
    workflow = await save(Workflow("send").with_items(*signups(100)))
    assert outcomes(await n8n.run(workflow)) == ["duplicate"] * 50 + ["created"] * 50
    assert await rig.settled() == {"accepted": 100}
    assert outcomes(await n8n.run(workflow)) == ["duplicate"] * 100
    assert await rig.settled() == {"accepted": 100}
    assert rig.inbox.by_subject == {f"Welcome {n}": 1 for n in range(100)}
    assert (rig.faults.submissions, rig.faults.dealt) == (100, {Fault.DROP_AFTER: 10})


async def test_a_refusal_stops_the_workflow_and_harms_no_other_item(n8n, rig, save):
    await rig.start()
    execution = await n8n.run(await save(Workflow("send").with_items(AWKWARD, AWKWARD | {"signup": 1})))
    assert re.search("refused 1 email.*signup-/welcome.*unfilled template", execution.error)
    assert [item["key"] for item in execution.items("Recorded")] == ["signup-1/welcome"]
    assert await rig.settled() == {"accepted": 1}
    assert_unchanged(*rig.inbox.messages)


async def test_a_file_arrives_intact(n8n, rig, save):
    await rig.start()
    workflow = Workflow("send-attachment").with_items(AWKWARD | {"invoice": 7, "content": "Total: 12 €"})
    assert outcomes(await n8n.run(await save(workflow))) == ["created"]
    await rig.inbox.wait_for(1)
    assert_unchanged(*rig.inbox.messages)
    [file] = rig.inbox.messages[0].parsed().iter_attachments()
    assert (file.get_filename(), file.get_payload(decode=True)) == ("invoice.txt", "Total: 12 €".encode())


async def test_a_draft_is_generated_only_for_a_new_key(n8n, rig, save, model):
    await rig.start()
    model.replies = [AWKWARD["body"], "For the second ticket"]
    assert outcomes(await n8n.run(await save(Workflow("ai-draft").with_items(TICKET)))) == ["created"]
    await rig.inbox.wait_for(1)
    second = TICKET | {"ticket": 2, "email": "second@example.test"}
    rerun = await n8n.run(await save(Workflow("ai-draft").with_items(TICKET, second)))
    assert (outcomes(rerun), len(model.asked)) == (["created"], 2)
    assert await rig.settled() == {"accepted": 2}
    assert_unchanged(rig.inbox.messages[0])
    assert list(rig.inbox.messages[1].recipients) == ["second@example.test"]


async def test_an_agent_sends_once_and_chooses_neither_key_nor_recipient(n8n, rig, save, model):
    await rig.start()
    astray = {"key": "another", "recipients": "else@example.test", "email": "else@example.test", "ticket": 9}
    first = {"subject": AWKWARD["subject"], "body": AWKWARD["body"]}
    model.replies = [first | astray, {"subject": "Again", "body": "Reworded"}, "Done"]
    execution = await n8n.run(await save(Workflow("agent-tool").with_items(TICKET)))
    assert execution.error is None
    [tool] = model.asked[0]["tools"]
    assert set(tool["function"]["parameters"]["properties"]) == {"subject", "body"}
    told = [message["content"] for message in model.asked[-1]["messages"] if message["role"] == "tool"]
    assert sorted(json.loads(text)[0]["outcome"] for text in told) == ["conflict", "created"]
    assert await rig.settled() == {"accepted": 1}
    assert_unchanged(*rig.inbox.messages)


async def test_an_agent_answers_each_item_under_its_own_key_and_may_not_skip_one(n8n, rig, save, model):
    await rig.start()
    tickets = [TICKET | {"ticket": n, "email": f"user{n}@example.test"} for n in (1, 2)]
    model.replies = [{"subject": "Hi", "body": "Hello", "email": "else@example.test"}, "Done"] * 2
    assert (await n8n.run(await save(Workflow("agent-tool").with_items(*tickets)))).error is None
    assert dict(
        await rig.db.fetch(
            "SELECT key, recipients FROM sendledger.emails JOIN sendledger.drafts USING (digest)"
        )
    ) == {f"ticket-{n}/agent-reply": f"user{n}@example.test" for n in (1, 2)}
    model.replies = ["I have sent it"]
    execution = await n8n.run(await save(Workflow("agent-tool").with_items(TICKET)))
    assert "recorded no email" in execution.error


async def test_an_approval_counts_only_for_the_draft_that_was_shown(n8n, rig, save):
    rig.settings["channels"]["checked"] = rig.channel | {"approval": True}
    await rig.start()
    sender = Workflow("send").with_items(AWKWARD | {"signup": 1, "body": "The first draft"})
    sender.nodes["Send"]["parameters"]["columns"]["value"]["channel"] = "checked"
    assert outcomes(await n8n.run(await save(sender))) == ["created"]
    form = "form/sendledger-approval"
    workflow = Workflow("approval").with_settings(approver="boss@example.test", form_url=f"{n8n.url}/{form}")
    approval = await save(workflow)

    async def ask(number):
        assert outcomes(await n8n.run(approval, "Every minute"), "Ask the approver") == ["created"]
        await rig.inbox.wait_for(number)
        return rig.inbox.messages[-1].parsed().get_content()

    async def approve(asked, password="let me in"):
        link = parse_qs(urlsplit(asked.split()[2]).query)
        # As a browser posts it. n8n takes a part that has a content type for a file.
        body = "".join(
            f'--b\r\nContent-Disposition: form-data; name="field-{n}"\r\n\r\n{value}\r\n'
            for n, value in enumerate([*link["email"], *link["digest"], "approve", "Sam"])
        )
        headers = {
            "Authorization": "Basic " + base64.b64encode(f"approver:{password}".encode()).decode(),
            "Content-Type": "multipart/form-data; boundary=b",
        }
        async with aiohttp.request("GET", asked.split()[2], headers=headers) as page:
            assert not page.ok or link["digest"][0] in await page.text()
        return await n8n.post(form, data=body + "--b--\r\n", headers=headers)

    stale = await ask(1)
    assert outcomes(await n8n.run(approval, "Every minute"), "Ask the approver") == []
    await rig.request("signup-1/welcome", "revise", text_body=AWKWARD["body"])
    fresh = await ask(2)
    assert "The first draft" in stale
    assert AWKWARD["body"] in fresh
    async with n8n.published(approval):
        assert await approve(fresh, "wrong") in (401, 403)
        assert await approve(stale) == 500
        verdict = await rig.db.fetchval("SELECT detail FROM sendledger.requests WHERE actor = 'Sam'")
        assert "not the digest" in verdict
        assert await approve(fresh) == 200
    assert await rig.settled() == {"accepted": 3}
    assert_unchanged(rig.inbox.messages[2])


@pytest.mark.parametrize(("failures", "last"), [(3, "Hello, Noor"), (6, "Failed: sendledger: send")])
async def test_the_error_workflow_retries_under_the_same_keys_or_tells_a_person(
    n8n, rig, save, failures, last
):
    await rig.start()
    await fail_inserts(rig, "signup-9/welcome", failures)  # one execution makes three tries
    handler = Workflow("error-workflow").with_settings(n8n_url=n8n.url, operator="ops@example.test")
    handler.nodes["Wait"]["parameters"]["amount"] = 1
    saved_handler = await save(handler)
    sender = Workflow("send").with_items(*signups(2), AWKWARD | {"signup": 9}).started_by_webhook("failing")
    sender.document["settings"]["errorWorkflow"] = saved_handler["id"]
    async with n8n.published(saved_handler), n8n.published(await save(sender)):
        assert await n8n.post("webhook/failing") == 500
        await rig.inbox.wait_for(3, 90)
    assert await rig.settled() == {"accepted": 3}
    assert rig.inbox.messages[2].subject.startswith(last)
    if failures == 3:
        assert_unchanged(rig.inbox.messages[2])


async def test_a_failed_crm_step_is_retried_without_touching_the_email(n8n, rig, save, crm):
    await rig.start()
    rig.faults.add(None, Fault.DROP_BEFORE, Fault.REFUSE_PERMANENTLY)
    for key, state in {"sent": "accepted", "lost": "review", "bad": "rejected"}.items():
        await rig.insert(key)
        await rig.wait_state(key, state)
    await until(lambda: rig.db.fetchval("SELECT count(*) = 3 FROM sendledger.outcomes"))
    workflow = Workflow("outcomes").started_by_webhook("poll", "Every minute")
    steps = {"sent": "Your CRM step", "bad": "Your follow-up", "lost": "Your alert to a person"}
    for path, step in steps.items():
        workflow.with_step(step, f"{crm.url}/{path}")
    crm.script("take", web.Response(status=503))
    saved = await save(workflow)

    async def poll(runs):
        await n8n.post("webhook/poll")
        listing = f"api/v1/executions?workflowId={saved['id']}"

        async def statuses():
            ended = [run["status"] for run in await n8n.call("GET", listing) if run["stoppedAt"]]
            return len(ended) == runs and ended

        return (await until(statuses))[0]

    async with n8n.published(saved):
        assert [await poll(runs) for runs in (1, 2, 3)] == ["error", "success", "success"]
    assert {path: [item["key"] for item in items] for path, items in crm.taken.items()} == {
        key: [key] for key in steps
    }
    assert crm.taken["lost"][0]["recipients"] == "ana@example.test"
    assert len(rig.inbox) == 1


async def test_only_freshly_signed_webhooks_get_through(n8n, rig, save, crm):
    (rig.folder / "n8n.secret").write_text(SECRET)
    rig.settings["webhooks"] = {"n8n": {"url": f"{n8n.url}/webhook/sendledger", "secret_file": "n8n.secret"}}
    crm.script("take", web.Response(status=503))
    async with n8n.published(
        await save(Workflow("receive-webhooks").with_step("Your step", f"{crm.url}/news"))
    ):
        await rig.start()
        key = "Zoë's $1, $& really"
        await rig.insert(key)
        [event] = await until(lambda: crm.taken["news"], 60)
        assert (event["type"], event["data"]["key"], crm.requests["take"]) == ("email.accepted", key, 2)
        for age_seconds, body, status in [(0, "{}", 204), (0, "{ }", 401), (400, "{}", 401)]:
            at = datetime.now(UTC) - timedelta(seconds=age_seconds)
            headers = {
                "Content-Type": "application/json",
                "webhook-id": "msg_1",
                "webhook-timestamp": str(int(at.timestamp())),
                "webhook-signature": Signer(SECRET).sign("msg_1", at, "{}"),
            }
            assert await n8n.post("webhook/sendledger", data=body, headers=headers) == status
        assert await n8n.post("webhook/sendledger", json={"type": "email.accepted"}) == 401
    assert len(crm.taken["news"]) == 2
