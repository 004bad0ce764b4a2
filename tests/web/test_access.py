import json
import re
from unittest.mock import Mock

from daemon.runtime import throttle
from daemon.web.access import admit
from daemon.web.app import build_app
from tests.support.rig import until

PRIVATE = ("noor@example.test", "Private subject", "Private body", "private-source", "No such mailbox")
PAGES = ("/", "/emails", "/emails/1")
OPERATOR_PAGES = (
    "/reviews",
    "/approvals",
    "/refusals",
    "/suppressions",
    "/sending",
    "/drafts/1/html",
    "/drafts/1/text",
)
READS = ("/v1/emails", "/v1/emails/1", "/v1/emails/1/history", "/v1/outcomes", "/metrics")


async def session_for(web, token):
    async with web.http.post(f"{web.url}/sign-in", data={"token": token}, allow_redirects=False) as answer:
        cookie = answer.cookies["sendledger_session"]
    assert (cookie["httponly"], cookie["samesite"]) == (True, "lax")
    return {"Cookie": f"sendledger_session={cookie.value}"}


def test_no_route_replaces_or_escapes_the_access_check():
    site = Mock()
    site.config.web.max_body_bytes = 1000
    handlers = [handler for route in build_app(site).routes for handler in route.route_handlers]
    assert {handler.resolve_before_request() for handler in handlers} == {admit}


async def test_each_role_has_the_powers_of_its_database_role(rig, web):
    rig.smtp.recipient_replies["noor@example.test"] = "550 5.1.1 No such mailbox"
    await rig.insert(
        "order/1", recipients=PRIVATE[0], subject=PRIVATE[1], text_body=PRIVATE[2], source=PRIVATE[3]
    )
    await until(lambda: rig.db.fetchval("SELECT count(*) FROM sendledger.outcomes"))

    async def statuses(role, paths, method="GET"):
        return {(await web.call(method, path, role, json={}))[0] for path in paths}

    writes = ("/v1/emails", "/v1/requests")
    assert await statuses(None, (*READS, "/v1/lookup?key=a", "/v1/requests/1")) == {401}
    assert await statuses(None, writes, "POST") == {401}
    assert await statuses(None, PAGES + OPERATOR_PAGES) == {303}
    assert await statuses("producer", PAGES + OPERATOR_PAGES + READS) == {403}
    assert await statuses("auditor", (*OPERATOR_PAGES, "/v1/emails?recipient=noor@example.test")) == {403}
    forms = ("/sending", "/suppressions", "/reviews", "/emails/1/requests", "/v1/requests")
    assert (
        await statuses("auditor", forms + writes, "POST")
        == await statuses("producer", forms, "POST")
        == {403}
    )

    async def seen_by(role):
        answers = [await web.get(path, role) for path in (*PAGES, *READS, "/v1/lookup?key=order/1")]
        assert {status for status, _ in answers} == {200}
        return [text for text in PRIVATE if text in str(answers)]

    assert await seen_by("operator") == list(PRIVATE)
    assert await seen_by("auditor") == []
    assert "order/1" not in (await web.get("/emails", "auditor", q="noor@example.test"))[1]
    assert not re.search("order/1|example.test", (await web.get("/metrics"))[1] + web.daemon.log)


async def test_sessions_forms_and_revocation(rig, web):
    token = (await rig.cli("token", "Bo Ek", "--role", "operator")).out.strip()
    assert token not in str(await rig.db.fetch("SELECT t::text FROM sendledger.tokens t"))
    assert "already a token" in (await rig.cli("token", "create", "Bo Ek", "--role", "auditor")).err
    session, other = await session_for(web, token), await session_for(web, token)
    async with web.http.get(f"{web.url}/sending", headers=session) as answer:
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert "unsafe" not in answer.headers["Content-Security-Policy"]
        assert answer.headers["Cache-Control"] == "no-store"
        csrf = re.search(r'name="csrf" value="(\w+)"', await answer.text())[1]

    async def post(path, headers, **form):
        return (await web.call("POST", path, None, headers, data=form))[0]

    assert await post("/sending", session, scope="all") == 403
    assert await post("/sending", other, scope="all", csrf=csrf) == 403
    for elsewhere in ({"Origin": "http://other.test"}, {"Sec-Fetch-Site": "same-site"}):
        assert await post("/sending", session | elsewhere, scope="all", csrf=csrf) == 403
        assert await post("/sign-in", elsewhere, token=token) == 403
    assert (await web.call("GET", "/v1/emails", None, session))[0] == 401
    assert not await rig.db.fetch("SELECT FROM sendledger.pauses")
    assert await post("/sending", session | {"Origin": web.url}, scope="all", csrf=csrf) == 303
    assert await rig.db.fetchval("SELECT actor FROM sendledger.pauses") == "Bo Ek"

    assert await post("/sign-out", session, csrf=csrf) == 303
    assert [(await web.call("GET", "/", None, cookie))[0] for cookie in (session, other)] == [303, 200]
    await rig.cli("token", "revoke", "Bo Ek")
    assert (await web.call("GET", "/", None, other))[0] == 303
    assert (await web.call("GET", "/v1/emails", None, {"Authorization": f"Bearer {token}"}))[0] == 401
    listed = json.loads((await rig.cli("token", "list", "--json")).out)
    assert [entry["name"] for entry in listed if entry["revoked_at"]] == ["Bo Ek"]

    expiring = await session_for(web, web.tokens["auditor"])
    await rig.db.execute("UPDATE sendledger.web_sessions SET expires_at = now()")
    assert (await web.call("GET", "/", None, expiring))[0] == 303
    assert await post("/sign-in", {}, token=web.tokens["producer"]) == 403
    assert [await post("/sign-in", {}, token="mistyped") for _ in range(11)] == [401] * 10 + [429]


def test_the_limit_on_sign_ins_is_for_one_client_and_one_window(monkeypatch):
    monkeypatch.setattr(throttle, "monotonic", lambda: 100)
    limit = throttle.Throttle()
    assert [limit.attempt("a") for _ in range(11)] == [0] * 10 + [60]
    assert limit.attempt("b") == 0
    monkeypatch.setattr(throttle, "monotonic", lambda: 160)
    assert limit.attempt("a") == 0
