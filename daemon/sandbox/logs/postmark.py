"""Postmark on loopback: SMTP, the search of outbound messages, and bounces."""

import re
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from aiohttp import web

from daemon.sandbox.inbox import Message
from daemon.sandbox.logs.provider import API_KEY, NO_SUCH_USER, Happening, LogProvider, Record

EASTERN = ZoneInfo("America/New_York")
METADATA = re.compile(r"^X-PM-Metadata-([\w-]{1,20}):", re.IGNORECASE | re.MULTILINE)
BOUNCES = {
    "bounced": ("HardBounce", 1, f"smtp;{NO_SUCH_USER}"),
    "complained": ("SpamComplaint", 100001, ""),
    "dropped": ("SMTPApiError", 100007, "You tried to send to a recipient that has been marked as inactive."),
}
EVENTS = {"delivered": "Delivered", "bounced": "Bounced"}


def error(status: int, code: int, message: str) -> web.Response:
    return web.json_response({"ErrorCode": code, "Message": message}, status=status)


class PostmarkServer(LogProvider):
    kind, username, most_recipients = "postmark", API_KEY, 50
    most_listed = 10_000

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/server", self._server),
            web.get("/messages/outbound", self._search),
            web.get("/messages/outbound/{id}/details", self._details),
            web.get("/bounces", self._bounces),
            web.get("/bounces/{id}", self._bounce),
        ]

    def check_key(self, request: web.Request) -> web.Response | None:
        if self.may_read and request.headers.get("X-Postmark-Server-Token") == API_KEY:
            return None
        return error(401, 10, "Request does not contain a valid Server token.")

    def labels_of(self, message: Message) -> dict[str, Any]:
        names = METADATA.findall(message.head.decode(errors="replace"))
        return {name: message.header(f"X-PM-Metadata-{name}") for name in names}

    def acceptance(self, record: Record) -> str:
        return f"250 2.0.0 Ok: queued as {record.message.number:010X}"  # not the id in the log

    async def _server(self, _request: web.Request) -> web.Response:
        return web.json_response(
            {"ID": 1, "Name": "Sandbox", "SmtpApiActivated": True, "DeliveryType": "Live"}
        )

    async def _search(self, request: web.Request) -> web.Response:
        wanted = {name[9:]: value for name, value in request.query.items() if name.startswith("metadata_")}
        found = [
            (record.at, record, None)
            for record in self.records.values()
            if wanted.items() <= record.labels.items() and _is_listed(record)
        ]
        return self._page(request, "Messages", found)

    async def _details(self, request: web.Request) -> web.Response:
        record = self.records.get(request.match_info["id"])
        if record is None or not _is_listed(record):
            return error(422, 701, "This message was not found.")
        events = [
            {"Recipient": one.address, "Type": EVENTS[one.what], "ReceivedAt": _date(one.at), "Details": {}}
            for one in record.seen()
            if one.what in EVENTS
        ]
        return web.json_response(_message(record) | {"MessageEvents": events})

    async def _bounces(self, request: web.Request) -> web.Response:
        return self._page(request, "Bounces", [(one.at, record, one) for record, one in self.seen(BOUNCES)])

    async def _bounce(self, request: web.Request) -> web.Response:
        for record, one in self.seen(BOUNCES):
            if str(one.id) == request.match_info["id"]:
                return web.json_response(
                    _bounce(record, one) | {"Content": record.message.head.decode(errors="replace")}
                )
        return error(422, 407, "The bounce was not found.")

    def _page(self, request: web.Request, name: str, dated: list[tuple[float, Record, Any]]) -> web.Response:
        query = request.query
        count, offset = int(query.get("count", 0)), int(query.get("offset", -1))
        if not (0 < count <= 500 and 0 <= offset <= self.most_listed - count):
            return error(422, 700, "count is at most 500, and count + offset at most 10,000.")
        since, until = (
            datetime.fromisoformat(query.get(end, default)).replace(tzinfo=EASTERN).timestamp()
            for end, default in (("fromdate", "2000-01-01"), ("todate", "2100-01-01"))
        )
        stream = query.get("messagestream", "outbound")
        found = [item for item in dated if since <= item[0] <= until and _stream(item[1]) == stream]
        page = sorted(found, key=lambda item: -item[0])[offset : offset + min(count, self.page_size)]
        items = [_bounce(record, one) if one else _message(record) for _, record, one in page]
        return web.json_response({"TotalCount": len(found), name: items})


def _is_listed(record: Record) -> bool:
    """The worst case: a message that was dropped for all its recipients is only among the bounces."""
    seen = [one.what for one in record.seen()]
    return seen.count("accepted") > seen.count("dropped")


def _stream(record: Record) -> str:
    return record.message.header("X-PM-Message-Stream") or "outbound"


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, EASTERN).isoformat()


def _common(record: Record) -> dict[str, Any]:
    message = record.message
    return {
        "MessageID": record.id,
        "MessageStream": _stream(record),
        "From": message.sender,
        "Subject": message.subject,
    }


def _message(record: Record) -> dict[str, Any]:
    return _common(record) | {
        "To": [{"Email": address, "Name": ""} for address in record.message.recipients],
        "Recipients": list(record.message.recipients),
        "ReceivedAt": _date(record.at),
        "Status": "Sent",
        "TrackOpens": False,
        "TrackLinks": "None",
        "Metadata": record.labels,
        "Sandboxed": False,
    }


def _bounce(record: Record, one: Happening) -> dict[str, Any]:
    kind, code, details = BOUNCES[one.what]
    return _common(record) | {
        "ID": one.id,
        "Type": kind,
        "TypeCode": code,
        "Name": kind,
        "ServerID": 1,
        "Description": "Reported by the sandbox.",
        "Details": details,
        "Email": one.address,
        "BouncedAt": _date(one.at),
        "DumpAvailable": True,
        "Inactive": True,
        "CanActivate": True,
    }
