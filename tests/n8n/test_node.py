"""The packed node in a real n8n. scripts/test-n8n installs it and runs these."""

import base64
import os
import random
import re
from datetime import UTC, datetime

import asyncpg
import pytest

from daemon.sandbox.faults import Fault
from tests.n8n.stand_ins import AWKWARD, TICKET, LossyProxy, assert_unchanged
from tests.n8n.workflows import Workflow
from tests.support.ports import free_port
from tests.support.private import on_private_postgres
from tests.support.rig import until
from tests.support.web import chromium

pytestmark = pytest.mark.timeout(900)
TOKEN = "sendledger producer token"
GONE = "gone@example.test"
PDFS = {n: b"%PDF-1.7\n" + random.Random(n).randbytes(60_000) for n in range(100)}
INVOICES = [
    AWKWARD | {"invoice": n, "subject": f"Invoice {n}", "pdf": base64.b64encode(pdf).decode()}
    for n, pdf in PDFS.items()
]


def sending(*numbers, **fields):
    items = [AWKWARD | ({"signup": n} if isinstance(n, int) else n) for n in numbers]
    return Workflow("send").with_items(*items).with_fields(**fields)


def acting(operation, *numbers, role="producer", **fields):
    workflow = sending(*numbers)
    node = workflow.nodes["Send"]
    node["parameters"] = {"operation": operation, "key": node["parameters"]["key"]} | fields
    node["credentials"]["sendledgerApi"]["name"] = f"sendledger {role} token"
    return workflow


def results(execution, field):
    assert execution.error is None
    return [item["sendledger"][field] for item in execution.items("Send")]


async def as_printed(rig):
    """The fields of each way, as a person reads them off `sendledger connect n8n`."""
    paragraphs = (await rig.cli("connect", "n8n", "--host", "127.0.0.1")).out.split("\n\n")[1:]
    return {text.partition(":")[0]: dict(re.findall(r"(?m)^  (\S.*?)  +(\S.*)", text)) for text in paragraphs}


@pytest.mark.parametrize("folder", ["", "postgres/"])
async def test_100_pdfs_arrive_once_with_only_what_connect_printed(n8n, rig, folder):
    rig.faults.add(*[*[None] * 9, Fault.DROP_AFTER] * 10)
    rig.settings["web"] = {"listen": f"127.0.0.1:{free_port()}"}
    async with on_private_postgres(rig, listen=f"0.0.0.0:{free_port()}"):
        printed = await as_printed(rig)
        http, sql = printed["HTTP"], printed["Postgres"]
        login = {name.lower(): sql[name] for name in ("Host", "Database", "User", "Password")}
        login |= {
            "port": int(sql["Port"]),
            "allowUnauthorizedCerts": sql["Ignore SSL Issues"].startswith("on"),
        }
        async with LossyProxy(http["URL"], losses=1) as proxy:
            credentials = {TOKEN: {"url": proxy.url, "token": http["Token"]}, "sendledger producer": login}
            workflow = await n8n.save(Workflow(f"{folder}send-attachment").with_pdfs(*INVOICES), credentials)
            assert len((await n8n.run(workflow)).outcomes()) == 100

            async def all_accepted():
                states = await rig.cli(
                    "psql", "-Atc", "SELECT state, count(*) FROM sendledger.emails GROUP BY 1"
                )
                return states.out.strip() == "accepted|100"

            await until(all_accepted, 120)
            assert (await n8n.run(workflow)).outcomes() == ["duplicate"] * 100
            assert await all_accepted() and proxy.losses == bool(folder)
    assert (rig.faults.submissions, rig.faults.dealt) == (100, {Fault.DROP_AFTER: 10})
    assert rig.inbox.by_subject == {f"Invoice {n}": 1 for n in PDFS}
    for message in rig.inbox.messages:
        [file], number = message.parsed().iter_attachments(), int(message.subject.split()[1])
        assert (file.get_filename(), file.get_content()) == (f"Rechnung {number} ü.pdf", PDFS[number])


async def test_the_credential_is_tested_and_takes_a_url_as_people_paste_it(n8n, rig, credentials, save):
    await rig.start()
    given = credentials[TOKEN]
    given |= {"url": f" {given['url']}/v1/ ", "token": f"{given['token']} "}
    assert (await n8n.run(await save(sending(1)))).outcomes() == ["created"]
    for data, status in ((given, "OK"), (given | {"token": "slt_wrong"}, "Error")):
        made = await n8n.call(
            "POST", "rest/credentials", {"name": status, "type": "sendledgerApi", "data": data}
        )
        assert (await n8n.call("POST", "rest/credentials/test", {"credentials": made | {"data": data}}))[
            "status"
        ] == status


async def test_an_item_keeps_its_fields_and_a_bad_one_fails_alone(n8n, rig, save):
    await rig.start()
    items = [
        1,
        {},
        {"signup": 2, "email": "nobody"},
        {"signup": 3, "email": ["a@example.test", "b@example.test"]},
    ]
    assert (
        "{{ $json.signup }}, which this item does not have"
        in (await n8n.run(await save(sending(*items)))).error
    )
    assert await rig.settled() == {"accepted": 2}
    assert_unchanged(next(message for message in rig.inbox.messages if len(message.recipients) == 1))

    workflow = sending(*items)
    workflow.nodes["Send"]["onError"] = "continueErrorOutput"
    execution = await n8n.run(await save(workflow))
    assert [(item["signup"], item["body"]) for item in execution.items("Send")] == [
        (n, AWKWARD["body"]) for n in (1, 3)
    ]
    [_, refused] = execution.items("Send", 1)
    assert refused["email"] == "nobody" and "refused signup-2/welcome" in refused["error"]


async def test_a_missing_file_sends_nothing_and_one_that_the_html_shows_is_inline(n8n, rig, save):
    await rig.start()
    workflow = Workflow("send-attachment").with_pdfs(INVOICES[1]).with_fields(attachments="data, logo")
    assert "logo" in (await n8n.run(await save(workflow))).error
    workflow.with_fields(attachments="={{ $json.files }}")
    assert "did not give the names" in (await n8n.run(await save(workflow))).error
    workflow.with_fields(attachments="data", emailFormat="html", html='<p>See <img src="cid:data"></p>')
    execution = await n8n.run(await save(workflow))
    assert execution.outcomes() == ["created"] and "data" in execution.items("Send", part="binary")[0]
    await rig.inbox.wait_for(1)
    assert "<data>" in [part["Content-ID"] for part in rig.inbox.messages[0].parsed().walk()]


async def test_it_objects_to_a_key_that_changes_with_each_run(n8n, rig, save):
    await rig.start()
    for code, cause in {
        "$execution.id": "execution ID",
        "$now": "present time",
        "Date.now()": "present time",
    }.items():
        assert cause in (await n8n.run(await save(sending(1, key=f"=a/{{{{ {code} }}}}")))).error
    indirect = Workflow("agent-tool").with_items(TICKET)
    indirect.nodes["Name the email"]["parameters"]["assignments"]["assignments"][0]["value"] = (
        "=a/{{ $execution.id }}"
    )
    indirect.nodes["Send"] = sending(1, key="={{ $json.key }}").nodes["Send"]
    indirect.document["nodes"].append(indirect.nodes["Send"])
    indirect.document["connections"]["Name the email"]["main"][0][0]["node"] = "Send"
    assert "execution ID" in (await n8n.run(await save(indirect))).error
    assert await rig.states() == {}
    allowed = sending(1, key="=a/{{ $execution.id }}", options={"allowChangingKey": True})
    assert (await n8n.run(await save(allowed))).outcomes() == ["created"]


@pytest.mark.parametrize("reachable", ["={{ $fromAI('to') }}", "={{ $json.email }}"])
async def test_a_tool_whose_recipient_the_model_could_choose_sends_nothing(n8n, rig, save, model, reachable):
    await rig.start()
    model.replies = [
        {"subject": "Hi", "body": "Hello", "to": "x@example.test", "email": "x@example.test"},
        "Done",
    ]
    workflow = Workflow("agent-tool").with_items(TICKET).with_fields("send_reply", toEmail=reachable)
    assert (await n8n.run(await save(workflow))).error
    assert "could choose 'toEmail'" in model.asked[-1]["messages"][-1]["content"]
    assert await rig.states() == {}


async def test_it_waits_for_the_outcome_looks_up_cancels_and_decides(n8n, rig, save):
    async def run(workflow):
        return await n8n.run(await save(workflow))

    await rig.start()
    rig.smtp.recipient_replies |= {
        GONE: "550 5.1.1 No such user",
        "cc@example.test": ["450 4.2.0 Greylisted", "250 Ok"],
    }
    rig.faults.add(None, Fault.DROP_BEFORE)
    wait = {"waitSeconds": 60, "ccEmail": "={{ $json.cc }}"}
    assert results(await run(sending(1, options=wait)), "state") == ["accepted"]
    assert (
        "signup-2/welcome was not sent"
        in (await run(sending({"signup": 2, "email": GONE}, options=wait))).error
    )
    assert results(await run(sending(3, options=wait)), "state") == ["review"]
    assert results(await run(sending({"signup": 9, "cc": "cc@example.test"}, options=wait)), "state") == [
        "accepted"
    ]
    later = sending(4, options={"sendAt": "2040-07-01T09:00:00"})
    later.document["settings"]["timezone"] = "Europe/Berlin"
    await run(later)
    assert await rig.db.fetchval(
        "SELECT due_at FROM sendledger.email_states ORDER BY id DESC LIMIT 1"
    ) == datetime(2040, 7, 1, 7, tzinfo=UTC)

    assert results(await run(acting("cancel", 4)), "verdict") == ["granted"]
    assert (await run(acting("cancel", 1))).error
    assert results(await run(acting("lookUp", 1, 4, 5)), "state") == ["accepted", "cancelled", None]
    [version] = results(
        await run(acting("lookUp", 3, role="operator", options={"includeContent": True})), "version"
    )
    retry = {"decision": "retry", "version": str(version), "reason": "It is not in the provider's log"}
    assert (await run(acting("decide", 3, **retry))).error
    for _ in range(2):
        assert results(await run(acting("decide", 3, role="operator", **retry)), "verdict") == ["granted"]
        await rig.wait_state("signup-3/welcome", "accepted")
    assert len(rig.inbox) == 4


async def test_the_trigger_misses_nothing_while_n8n_or_the_daemon_is_down(n8n, rig, credentials, save):
    producer = credentials["sendledger producer"]
    login = await asyncpg.connect(rig.url, user=producer["user"], password=producer["password"])
    in_feed = "SELECT true FROM sendledger.outcomes WHERE key = $1"

    async def happen(key, fault=None, on=login, **columns):
        rig.faults.rule = lambda message: fault
        await rig.insert(key, on, **columns)
        await until(lambda: rig.db.fetchval(in_feed, key))

    async def seen(count):
        async def enough():
            items = [
                item for run in await n8n.executions(saved) if not run.error for item in run.items("Outcome")
            ]
            return len(items) >= count and [(item["key"], item["event"]) for item in items]

        return await until(enough, 240)

    rig.smtp.recipient_replies[GONE] = "550 5.1.1 No such user"
    daemon = await rig.start()
    await happen("before")
    saved = await save(Workflow("outcomes"))
    async with n8n.published(saved):
        await until(lambda: n8n.remembers(saved))
        n8n.kill()  # before the trigger has ever fired
        await happen("sent")
        await happen("another producer's", on=None)
        await happen("lost", Fault.DROP_BEFORE)
        await daemon.stop()
        n8n.start()
        await n8n.ready()
        await rig.start()
        assert await seen(2) == [("sent", "accepted"), ("lost", "review")]
        n8n.kill()
        await happen("bad", recipients=GONE)
        n8n.start()
        await n8n.ready()
        assert await seen(3) == [("sent", "accepted"), ("lost", "review"), ("bad", "rejected")]
    await login.close()
    last = (await n8n.executions(saved))[-1]
    assert [item["key"] for item in last.items("Your follow-up")] == ["bad"]
    assert [item["key"] for item in (await n8n.run(saved, "Outcome")).items("Outcome")] == [
        "sent",
        "lost",
        "bad",
    ]


async def test_the_trigger_keeps_its_place_until_n8n_has_saved_the_execution(n8n, rig, credentials, save):
    credentials["sendledger producer token"] = credentials["sendledger operator token"]  # which sees all mail
    await rig.start()
    saved = await save(Workflow("outcomes"))
    async with n8n.published(saved):
        await until(lambda: n8n.remembers(saved), 120)
        # As a crash would, this stops n8n between the poll and the execution.
        n8n.sql(
            "CREATE TRIGGER crash BEFORE INSERT ON execution_entity BEGIN SELECT RAISE(ABORT, 'no execution'); END"
        )
        try:
            await rig.insert("sent")
            await until(lambda: "no execution" in n8n.log_file.read_text(), 120)
        finally:
            n8n.sql("DROP TRIGGER crash")
        [run] = await until(lambda: n8n.executions(saved), 120)
    assert [item["key"] for item in run.items("Outcome")] == ["sent"]


async def test_the_editor_shows_the_node_and_runs_it(n8n, rig, save):
    """With SENDLEDGER_PICTURE=docs/images/n8n-node.png, it takes the manual's picture."""
    await rig.start()
    orders = [{"invoice": 2041, "email": "ana@example.com"}, {"invoice": 2042, "email": "noor@example.com"}]
    workflow = Workflow("send-attachment")
    workflow.with_fields(
        "Your data",
        jsCode=f"""return {orders}.map((json) => ({{ json, binary: {{ data:
        {{ data: 'JVBERi0xLjc=', mimeType: 'application/pdf', fileName: `${{json.invoice}}.pdf` }} }} }}));""",
    )
    workflow.document["connections"]["Your data"] = workflow.document["connections"].pop("Your file")
    workflow.document["nodes"].remove(workflow.nodes["Your file"])
    workflow.with_fields(
        key="=invoice-{{ $json.invoice }}/copy", toEmail="={{ $json.email }}", subject="Your invoice",
        text="It is attached.", options={},
    )  # fmt: skip
    saved = await save(workflow)
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1400, "height": 1060})
        await page.context.add_cookies([{"name": "n8n-auth", "value": n8n.session, "url": n8n.url}])
        page.set_default_timeout(120_000)
        await page.goto(f"{n8n.url}/workflow/{saved['id']}")
        await page.locator('[data-test-id="canvas-node"][data-node-name="Send"]').dblclick()
        await page.locator('[data-test-id="node-execute-button"]').first.click()
        output = page.locator('[data-test-id="output-panel"]')
        await output.get_by_text("2042.pdf").wait_for()
        await output.get_by_text("JSON", exact=True).click()
        await output.get_by_text("invoice-2042/copy").wait_for()
        if picture := os.environ.get("SENDLEDGER_PICTURE"):
            await page.locator(".el-notification").first.wait_for(state="hidden")
            await page.screenshot(path=picture)
    await rig.inbox.wait_for(2)
