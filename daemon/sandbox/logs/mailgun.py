"""Mailgun on loopback: SMTP and the logs."""

import json
import time
from base64 import b64encode
from datetime import UTC, datetime
from email.utils import formatdate, parsedate_to_datetime
from pathlib import Path
from typing import Any

from aiohttp import web

from daemon.sandbox.inbox import Message
from daemon.sandbox.logs.provider import API_KEY, NO_SUCH_USER, Happening, LogProvider, Record, json_header

DOMAIN = "example.com"
FAILURES = {
    "bounced": ("bounce", {"code": 550, "enhanced-code": "5.1.1", "message": NO_SUCH_USER}),
    "dropped": (
        "suppress-bounce",
        {"code": 605, "description": "Not delivering to previously bounced address"},
    ),
}


class MailgunServer(LogProvider):
    kind, username = "mailgun", f"postmaster@{DOMAIN}"
    retention_seconds = 86400

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/analytics/logs", self._search)]

    def settings(self, folder: Path) -> dict[str, Any]:
        settings = super().settings(folder)
        return settings | {"username": self.username, "password_file": settings["api_key_file"]}

    def check_key(self, request: web.Request) -> web.Response | None:
        expected = f"Basic {b64encode(f'api:{API_KEY}'.encode()).decode()}"
        if self.may_read and request.headers.get("Authorization") == expected:
            return None
        return web.Response(status=401, text="Forbidden")

    def labels_of(self, message: Message) -> dict[str, Any]:
        return json_header(message, "X-Mailgun-Variables")

    def acceptance(self, record: Record) -> str:
        return "250 Great success"

    def wait(self) -> dict[str, str]:
        return {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time() + 1) * 1000)}

    async def _search(self, request: web.Request) -> web.Response:
        asked, now = await request.json(), time.time()
        since, until = (
            parsedate_to_datetime(asked[end]).replace(tzinfo=UTC).timestamp() if end in asked else default
            for end, default in (("start", now - 86400), ("end", now))
        )
        paging = asked.get("pagination", {})
        if since < now - self.retention_seconds or not 1 <= paging.get("limit", 100) <= 100:
            return web.json_response({"message": "start is out of retention, or limit over 100"}, status=400)
        domains = [
            value["value"] for one in asked.get("filter", {}).get("AND", []) for value in one["values"]
        ]
        found = [
            (one, record)
            for record in self.records.values()
            for one in record.happenings
            if since <= one.at <= until
            and one.visible_at <= now
            and _name(one) in asked.get("events", [_name(one)])
            and domains in ([], [DOMAIN])
        ]
        rest = sorted(
            (item for item in found if item[0].id > int(paging.get("token", 0))), key=lambda item: item[0].id
        )
        page = rest[: min(paging.get("limit", 100), self.page_size)]
        following = {"next": str(page[-1][0].id)} if len(page) < len(rest) else {}
        items = [_event(*item) for item in page]
        period = {"start": formatdate(since), "end": formatdate(until)}
        return web.json_response(period | {"items": items, "pagination": following | {"total": len(found)}})


def _name(one: Happening) -> str:
    return "failed" if one.what in FAILURES else one.what


def _event(one: Happening, record: Record) -> dict[str, Any]:
    event: dict[str, Any] = {
        "id": f"event-{one.id}",
        "event": _name(one),
        "@timestamp": datetime.fromtimestamp(one.at, UTC).isoformat(timespec="milliseconds"),
        "domain": {"name": DOMAIN},
        "recipient": one.address,
        "user-variables": json.dumps(record.labels),
    }
    if one.what in FAILURES:
        reason, status = FAILURES[one.what]
        event |= {"severity": "permanent", "reason": reason, "delivery-status": status}
    return event
