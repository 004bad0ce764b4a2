"""SendGrid on loopback: SMTP, the Email Logs, and spam reports."""

import re
import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from daemon.sandbox.http import bearer
from daemon.sandbox.inbox import Message
from daemon.sandbox.logs.provider import API_KEY, NO_SUCH_USER, Happening, LogProvider, Record, json_header

CONDITION = re.compile(
    r"sg_message_id_created_at (?P<comparison>[<>]=?) TIMESTAMP \"(?P<time>[^\"]+)\""
    r"|(?P<field>status|categories) IN \((?P<choices>'\w+'(?:, ?'\w+')*)\)"
    r"|to_email = '(?P<address>(?:[^'\\]|\\.)*)'"
)
# For each happening: the event, the row's status from then on, and the reason.
EVENTS = {
    "accepted": ("processed", "processed", ""),
    "delivered": ("delivered", "delivered", "250 2.0.0 OK"),
    "bounced": ("bounce", "bounced", NO_SUCH_USER),
    "dropped": ("dropped", "dropped", "Bounced Address"),
    "complained": ("spamreport", "delivered", ""),
}


def error(status: int, message: str) -> web.Response:
    return web.json_response({"errors": [{"message": message, "field": None}]}, status=status)


class SendgridServer(LogProvider):
    kind, username = "sendgrid", "apikey"

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v3/logs", self._search),
            web.get("/v3/logs/{id}", self._details),
            web.get("/v3/suppression/spam_reports", self._spam_reports),
        ]

    def check_key(self, request: web.Request) -> web.Response | None:
        if bearer(request) != API_KEY:
            return error(401, "authorization required")
        return None if self.may_read else error(403, "access forbidden")

    def labels_of(self, message: Message) -> dict[str, Any]:
        return json_header(message, "X-SMTPAPI")

    def acceptance(self, record: Record) -> str:
        return f"250 Ok: queued as {record.id}"

    def wait(self) -> dict[str, str]:
        return {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 1)}

    async def _search(self, request: web.Request) -> web.Response:
        asked = await request.json()
        conditions = [CONDITION.fullmatch(part) for part in asked.get("query", "").split(" AND ") if part]
        if not (all(conditions) and 1 <= asked.get("limit", 10) <= 1000):
            return error(400, "invalid query or limit")
        records = list(reversed(self.records.values()))
        for condition in filter(None, conditions):
            records = [record for record in records if _record_meets(record, condition)]
        rows = [
            row
            for record in records
            for place in range(len(record.message.recipients))
            if (row := _row(record, place))
        ]
        for condition in filter(None, conditions):
            if condition["address"] is not None:
                rows = [
                    row for row in rows if row["to_email"] == re.sub(r"\\(.)", r"\1", condition["address"])
                ]
            elif condition["field"] == "status":
                rows = [row for row in rows if f"'{row['status']}'" in condition["choices"]]
        return web.json_response({"messages": rows[: asked.get("limit", 10)]})

    async def _details(self, request: web.Request) -> web.Response:
        name, _, place = request.match_info["id"].partition(".recvd-sandbox.")
        record = self.records.get(name)
        if record is None or (row := _row(record, int(place))) is None:
            return error(404, "not found")
        events = [_event(row, one) for one in record.seen(row["to_email"])]
        labels = {"custom_args": record.labels.get("unique_args", {}), "category": _categories(record)}
        return web.json_response(
            row | labels | {"events": events, "api_key_id": "key", "client_ip": self.host}
        )

    async def _spam_reports(self, request: web.Request) -> web.Response:
        query = {name: int(value) for name, value in request.query.items()}
        reports = [
            {"created": int(one.at), "email": one.address, "ip": self.host}
            for _, one in self.seen(["complained"])
            if query.get("start_time", 0) <= int(one.at) <= query.get("end_time", one.at)
        ]
        return web.json_response(reports[query.get("offset", 0) :][: query.get("limit", 500)])


def _categories(record: Record) -> list[str]:
    given = record.labels.get("category", [])
    return [given] if isinstance(given, str) else list(given)


def _record_meets(record: Record, condition: re.Match[str]) -> bool:
    if comparison := condition["comparison"]:
        later_by = int(record.at) - datetime.fromisoformat(condition["time"]).timestamp()
        return ("=" if later_by == 0 else ">" if later_by > 0 else "<") in comparison
    return condition["field"] != "categories" or any(
        f"'{one}'" in condition["choices"] for one in _categories(record)
    )


def _row(record: Record, place: int) -> dict[str, Any] | None:
    address = record.message.recipients[place]
    if not (seen := record.seen(address)):
        return None
    _, status, reason = EVENTS[seen[-1].what]
    return {
        "sg_message_id": f"{record.id}.recvd-sandbox.{place}",
        "sg_message_id_created_at": f"{datetime.fromtimestamp(record.at, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "from_email": record.message.sender,
        "to_email": address,
        "subject": record.message.subject,
        "status": status,
        "reason": reason,
    }


def _event(row: dict[str, Any], one: Happening) -> dict[str, Any]:
    name, _, reason = EVENTS[one.what]
    ids = {
        "sg_message_id": row["sg_message_id"],
        "sg_event_id": str(one.id),
        "smtp-id": "<1@sandbox.invalid>",
    }
    event = ids | {"event": name, "email": one.address, "timestamp": int(one.at)}
    if name == "bounce":
        event |= {"type": "bounce", "status": "5.1.1", "bounce_classification": "Invalid Address"}
    return event | ({"response": reason, "ip": "127.0.0.1"} if name == "delivered" else {"reason": reason})
