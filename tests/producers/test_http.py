import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.producers.support import FROM_HR, add_tokens, configure
from tests.support.rig import until
from tests.support.web import serving

LETTER = {"from": FROM_HR, "to": "ana@example.test", "subject": "Offer", "text": "Hello"}


async def test_a_token_is_held_to_its_limits_and_its_own_emails(rig):
    await configure(rig)
    async with serving(rig) as web:
        await add_tokens(rig, web)
        made = await rig.cli("token", "create", "hr-2", "--role", "producer", "--producer", "hr")
        misspelt = await rig.cli("token", "create", "hr-3", "--role", "producer", "--producer", "hrr")
        assert misspelt.code == 1 and "known: hr, alarms" in misspelt.err
        web.tokens["hr"] = made.out.strip()
        assert (await web.get("/v1/whoami", "hr"))[1] == {
            "name": "hr-2",
            "role": "producer",
            "producer": "hr",
        }

        async def post(path, body, who="hr", **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return await web.call("POST", path, who, headers, json=body)

        for change, cause in [
            ({"channel": "default"}, "channel_not_allowed"),
            ({"key": "shop/1"}, "key_not_allowed"),
            ({"from": "ceo@example.test"}, "sender_not_allowed"),
            ({"from": None}, "sender_not_allowed"),
        ]:
            for text in ("small", "spooled " * 100_000):
                status, answer = await post("/v1/emails", LETTER | {"key": "hr/1", "text": text} | change)
                assert (status, answer["error"]["cause"]) == (422, cause)
        for change, headers in [
            ({"from": "ceo@example.test"}, {}),
            ({}, {"X_Sendledger_Channel": "default"}),
            ({}, {"X_Sendledger_Key": "shop/1"}),
            ({"headers": {"X-Sendledger-Channel": "default"}}, {}),
        ]:
            assert (await post("/resend/emails", LETTER | change, **headers))[0] == 403
            assert (await post("/resend/emails/batch", [LETTER, LETTER | change], **headers))[0] == 403
        assert await rig.states() == {}

        answers = [await post("/v1/emails?wait=30", LETTER, Idempotency_Key="hr/é") for _ in range(2)]
        assert [(s, a["key"], a["state"]) for s, a in answers] == [
            (201, "hr/é", "accepted"),
            (200, "hr/é", "accepted"),
        ]
        _, listed = await post(
            "/v1/emails", [LETTER | {"subject": "Alarm"}] * 2, "alarms", Idempotency_Key="a"
        )
        assert [result["key"] for result in listed] == ["a/item-1", "a/item-2"]
        _, taken = await post("/v1/emails", LETTER | {"key": "hr/é", "text": "Other"}, "alarms")
        assert taken["error"]["cause"] == "other_producer"

        _, held = await post(
            "/resend/emails", LETTER, X_Sendledger_Key="hr/2", X_Sendledger_Channel="checked"
        )
        cancel = {"key": "hr/2", "action": "cancel"}
        assert (await web.get("/v1/lookup", "alarms", key="hr/2"))[0] == 404
        assert (await web.get(f"/resend/emails/{held['id']}", "alarms"))[0] == 404
        assert (await post(f"/resend/emails/{held['id']}/cancel", None, "alarms"))[0] == 404
        assert (await post("/v1/requests", cancel, "alarms"))[1]["error"]["cause"] == "unknown_key"
        approval = await post("/v1/requests", cancel | {"action": "approve", "version": 1})
        assert approval[1]["error"]["cause"] == "action_not_allowed"
        assert (await web.get("/v1/emails", "hr"))[0] == 403
        assert "example.test" not in str(
            (await web.get(f"/resend/emails/{held['id']}", "hr"))[1] | {"message_id": 0}
        )
        status, granted = await post("/v1/requests?wait=30", cancel)
        assert (status, granted["verdict"]) == (200, "granted")
        asked = f"/v1/requests/{granted['id']}"
        assert [(await web.get(asked, who))[0] for who in ("hr", "alarms")] == [200, 404]

        seen, cursor = [], {"after": 0}

        async def follow():
            _, page = await web.get("/v1/outcomes", "hr", limit=1, **cursor)
            cursor.update(after=page["next"], as_of=page["as_of"])
            seen.extend((row["key"], row["state"], row["sent_to"]) for row in page["outcomes"])
            return len(seen) >= 3 and page["next"] == page["latest"]

        await until(follow)
        assert seen == [("hr/é", "accepted", None), ("hr/2", "held", None), ("hr/2", "cancelled", None)]
        # As after a restore: the positions up to the cursor were given after the poller's last call.
        cursor["as_of"], before = "2000-01-01T00:00:00Z", seen.copy()
        seen.clear()
        await until(follow)
        assert seen == before

        await rig.settled()
        assert rig.inbox.by_subject == {"Offer": 1, "Alarm": 2}
        status = json.loads((await rig.cli("status", "--producer", "hr", "--json")).out)
        assert {state: n for state, n in status["states"].items() if n} == {"accepted": 1, "cancelled": 1}
        assert status["refusals"] == 12
        report = await rig.cli("report", "--producer", "alarms")
        assert [row["key"] for row in csv.DictReader(report.out.splitlines())] == ["a/item-1", "a/item-2"]


@pytest.mark.slow
async def test_a_poller_misses_nothing_when_a_restore_gives_positions_anew(rig):
    async with serving(rig) as web:
        seen, cursor = set(), {"after": 0}
        seen_by_sql, place = set(), [0, None]
        manual = (Path(__file__).parents[2] / "docs/sql.md").read_text()
        poll = re.search(r"SELECT position,.*?;", manual, re.DOTALL)[0]

        async def follow(key):
            for row in await rig.db.fetch(poll, *place):
                place[:] = row["position"], row["as_of"]
                seen_by_sql.add(row["key"])
            _, page = await web.get("/v1/outcomes", **cursor)
            cursor.update(after=page["next"], as_of=page["as_of"])
            seen.update(row["key"] for row in page["outcomes"])
            return key in seen & seen_by_sql

        await rig.insert("kept/1", channel="checked")
        await until(lambda: follow("kept/1"))
        await rig.cli("backup", "ledger.gz")
        await rig.insert_many(10, "lost", "checked")
        await until(lambda: follow("lost/10"))
        await web.daemon.stop()
        shutil.rmtree(rig.folder / "state")  # with which a daemon would skip the lost positions
        await rig.cli("restore", "ledger.gz", "--overwrite")
        await rig.start(web={"listen": web.url.removeprefix("http://")})
        keys = await rig.insert_many(20, "new", "checked")
        last = "SELECT position FROM sendledger.outcomes WHERE key = $1"
        await until(lambda: rig.db.fetchval(last, "new/20"))
        assert await rig.db.fetchval(last, "new/1") <= cursor["after"]
        await until(lambda: follow("new/20"))
        assert seen & seen_by_sql >= set(keys)
