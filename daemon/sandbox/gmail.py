"""A Gmail API on loopback, with its token endpoint, that counts what it accepts and fails on request.

Every message in the inbox is in Sent unless it was given other labels. So with an inbox that it shares
with the SMTP sandbox, it is the mailbox of an account on smtp.gmail.com.
"""

import base64
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import getaddresses
from pathlib import Path
from typing import Any

from aiohttp import web

from daemon.sandbox.faults import Fault, Faults
from daemon.sandbox.http import bearer, submit
from daemon.sandbox.inbox import Inbox, Message
from daemon.sandbox.tokens import FULL, METADATA, MODIFY, READONLY, SEND, TokenServer

SENDS = {SEND, MODIFY, FULL}
READS_CONTENT = {READONLY, MODIFY, FULL}
READS_HEADERS = READS_CONTENT | {METADATA}
MAX_JSON_BYTES = 5 * 2**20
MAX_UPLOAD_BYTES = 35 * 2**20
FIRST_ID = 0x1900000000000000
HISTORY_STEP = 3  # history ids have gaps


def error(status: int, reason: str, message: str) -> web.Response:
    detail = {"message": message, "domain": "global", "reason": reason}
    return web.json_response(
        {"error": {"code": status, "message": message, "errors": [detail]}}, status=status
    )


class Refusal(Exception):
    def __init__(self, status: int, reason: str, message: str) -> None:
        self.reply = error(status, reason, message)


def _not_found() -> Refusal:
    return Refusal(404, "notFound", "Requested entity was not found.")


class GmailServer(TokenServer):
    def __init__(
        self,
        inbox: Inbox | None = None,
        faults: Faults | None = None,
        *,
        port: int = 0,
        address: str = "sender@example.com",
        replace_message_ids: bool = True,
        page_size: int = 500,
        token_seconds: float = 3600,
        units_per_minute: int | None = None,  # Google gives 6,000
        retry_after_seconds: float = 1,  # what a THROTTLE or QUOTA fault asks for
    ) -> None:
        super().__init__(port=port, token_seconds=token_seconds)
        self.inbox = inbox or Inbox()
        self.faults = faults or Faults()
        self.address = address
        self.replace_message_ids = replace_message_ids
        self.page_size = page_size
        self.units_per_minute = units_per_minute
        self.retry_after_seconds = retry_after_seconds
        self.history_has_labels = True  # the discovery document does not promise them
        self.units_spent = 0
        # Past this many accepted messages it still answers 200 and files a copy, but mails a notice instead.
        self.silent_limit: int | None = None
        self.notices_quote = True  # whether a notice has the message attached
        self.unfetchable: set[int] = set()  # the numbers of messages that are listed, and fail to load
        # All three are by the message's number.
        self.labels: dict[int, list[str]] = {}
        self.threads: dict[int, str] = {}
        self.deleted: set[int] = set()
        self._history_floor = 1000
        self.refill_quota()

    def routes(self) -> list[web.RouteDef]:
        me = "/gmail/v1/users/me"
        return [
            *super().routes(),
            web.post(f"{me}/messages/send", self._send),
            web.post(f"/upload{me}/messages/send", self._upload),
            web.get(f"{me}/profile", self._reader(self._profile, 1)),
            web.get(f"{me}/labels", self._reader(self._labels, 1)),
            web.get(f"{me}/history", self._reader(self._history, 2)),
            web.get(f"{me}/messages", self._reader(self._list, 5)),
            web.get(f"{me}/messages/{{id}}", self._reader(self._get, 20)),
        ]

    def settings(self, folder: Path) -> dict[str, Any]:
        credentials = str(self.write_credentials(folder / "sandbox-google.json"))
        return {"kind": "gmail", "sender": self.address, "credentials_file": credentials, "api_url": self.url}

    def plant(self, raw: bytes, labels: Iterable[str] = ("SENT",), *, at: float | None = None) -> Message:
        message = self.inbox.plant(raw, at=at)
        self.labels[message.number] = list(labels)
        return message

    def expire_history(self) -> None:
        """Every history id given out so far becomes too old."""
        self._history_floor = self._history_id(len(self.inbox.messages)) + 1

    def refill_quota(self) -> None:
        self._minute_began, self._units_before = time.monotonic(), self.units_spent

    @staticmethod
    def id_of(message: Message) -> str:
        return f"{FIRST_ID + message.number:x}"

    def thread_of(self, message: Message) -> str:
        return self.threads.get(message.number) or self.id_of(message)

    def _admit(self, request: web.Request, any_of: set[str], units: int) -> None:
        if (access := self.access(bearer(request))) is None:
            raise Refusal(401, "authError", "Invalid Credentials")
        if any_of.isdisjoint(access.scopes):
            raise Refusal(403, "insufficientPermissions", "Request had insufficient authentication scopes.")
        needs_content = "q" in request.query or (
            "id" in request.match_info and request.query.get("format") not in ("metadata", "minimal")
        )
        if needs_content and METADATA in access.scopes:
            raise Refusal(403, "forbidden", "Metadata scope does not support this parameter")
        if time.monotonic() - self._minute_began >= 60:
            self.refill_quota()
        limit = self.units_per_minute
        if limit is not None and self.units_spent - self._units_before + units > limit:
            raise Refusal(403, "rateLimitExceeded", "Quota exceeded for units per minute per user.")
        self.units_spent += units

    async def _send(self, request: web.Request) -> web.Response:
        body = await request.read()
        if len(body) > MAX_JSON_BYTES:
            return error(413, "uploadTooLarge", "Request payload size exceeds the limit.")
        try:
            fields = json.loads(body)
            raw = base64.b64decode(fields["raw"].encode(), b"-_", validate=True)
        except (ValueError, KeyError):
            return error(400, "invalidArgument", "'raw' must be a message in base64url.")
        return await self._submit(request, raw, fields.get("threadId"))

    async def _upload(self, request: web.Request) -> web.Response:
        body = await request.read()
        boundary = request.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
        parts = [part.partition(b"\r\n\r\n") for part in (b"\r\n" + body).split(b"\r\n--" + boundary)[1:-1]]
        is_multipart = request.query.get("uploadType") == "multipart" and len(parts) == 2
        if not (is_multipart and request.content_type == "multipart/related" and b"message/" in parts[1][0]):
            return error(400, "badRequest", "Expected metadata and a message, as multipart/related.")
        if len(parts[1][2]) > MAX_UPLOAD_BYTES:
            return error(413, "uploadTooLarge", "Media is too large.")
        return await self._submit(request, parts[1][2], json.loads(parts[0][2]).get("threadId"))

    async def _submit(self, request: web.Request, raw: bytes, thread_id: str | None) -> web.Response:
        try:
            self._admit(request, SENDS, 100)
            if thread_id and not any(self.thread_of(one) == thread_id for one in self._existing()):
                raise _not_found()
        except Refusal as refusal:
            return refusal.reply
        message = Message(raw, self.address)
        fields = [value for name in ("To", "Cc", "Bcc") if (value := message.header(name))]
        message.recipients = list(dict.fromkeys(address for _, address in getaddresses(fields) if address))
        if not message.recipients:
            return error(400, "invalidArgument", "Recipient address required")

        def store() -> web.Response:
            replaced = message.with_new_message_id("mail.gmail.com") if self.replace_message_ids else message
            if self.silent_limit is not None and len(self.inbox) >= self.silent_limit:
                stored = self.inbox.plant(replaced)
                notice = self.plant(self._limit_notice(stored), ["INBOX"])
                self.threads[notice.number] = thread_id or self.id_of(stored)
            else:
                stored = self.inbox.accept(replaced)
            if thread_id:
                self.threads[stored.number] = thread_id
            return web.json_response(self._summary(stored))

        def limited(what: str) -> web.Response:
            until = datetime.now(UTC) + timedelta(seconds=self.retry_after_seconds)
            moment = until.isoformat(timespec="milliseconds").replace("+00:00", "Z")
            return error(429, "rateLimitExceeded", f"User-rate limit exceeded.  Retry after {moment}{what}")

        errors = {
            Fault.REFUSE_TEMPORARILY: lambda: error(400, "failedPrecondition", "Precondition check failed."),
            Fault.REFUSE_PERMANENTLY: lambda: error(400, "invalidArgument", "Invalid To header"),
            Fault.UNAVAILABLE: lambda: error(403, "domainPolicy", "The administrator has disabled this app."),
            Fault.THROTTLE: lambda: limited(""),
            Fault.QUOTA: lambda: limited(" (Mail sending)"),
            Fault.ERROR_AFTER: lambda: error(500, "backendError", "Backend Error"),
        }
        return await submit(request, self.faults, message, store, errors)

    def _limit_notice(self, message: Message) -> bytes:
        lines = [
            "From: Mail Delivery Subsystem <mailer-daemon@googlemail.com>",
            f"To: {self.address}",
            f"Subject: Re: {message.header('Subject')}",
            f"In-Reply-To: {message.message_id}",
            'Content-Type: multipart/mixed; boundary="notice"',
            "",
            "--notice",
            "",
            "You have reached a limit for sending mail. Your message was not sent.",
            "",
        ]
        quote = b"--notice\r\nContent-Type: message/rfc822\r\n\r\n" + message.head
        return "\r\n".join(lines).encode() + (quote if self.notices_quote else b"") + b"--notice--\r\n"

    def _reader(self, read: Callable[[web.Request], dict[str, Any]], units: int) -> Any:
        async def handler(request: web.Request) -> web.Response:
            try:
                self._admit(request, READS_HEADERS, units)
                fields = read(request)
            except Refusal as refusal:
                return refusal.reply
            return web.json_response(
                {name: value for name, value in fields.items() if value not in ([], None)}
            )

        handler.__name__ = read.__name__
        return handler

    def _profile(self, _request: web.Request) -> dict[str, Any]:
        total = len(self.inbox.messages) - len(self.deleted)
        return {"emailAddress": self.address, "messagesTotal": total, "historyId": self._present()}

    def _labels(self, _request: web.Request) -> dict[str, Any]:
        names = {"INBOX", "SENT"}.union(*self.labels.values())
        return {"labels": [{"id": name, "name": name} for name in sorted(names)]}

    def _history(self, request: web.Request) -> dict[str, Any]:
        start = request.query.get("startHistoryId", "")
        if not start.isdecimal() or int(start) < self._history_floor:
            raise _not_found()
        passed = (int(start) - self._history_floor) // HISTORY_STEP
        newer = [one for one in self.inbox.visible() if one.number > passed]
        page, following = self._page(request, newer, newest_first=False)
        records = []
        for message in page:
            summary = self._summary(message, labels=self.history_has_labels)
            gone = {"messagesDeleted": [{"message": summary}]} if message.number in self.deleted else {}
            added = {"id": str(self._history_id(message.number)), "messagesAdded": [{"message": summary}]}
            records.append(added | gone)
        return {"history": records, "nextPageToken": following, "historyId": self._present()}

    def _list(self, request: web.Request) -> dict[str, Any]:
        wanted = set(request.query.getall("labelIds", []))
        hidden = set() if request.query.get("includeSpamTrash", "").lower() == "true" else {"SPAM", "TRASH"}
        now = time.time()
        found = [
            message
            for message in self._existing()
            if message.visible_at <= now
            and wanted.issubset(labels := self._labels_of(message))
            and hidden.isdisjoint(labels)
            and _matches(message, request.query.get("q", ""))
        ]
        page, following = self._page(request, found, newest_first=True)
        messages = [self._summary(message, labels=False) for message in page]
        return {"messages": messages, "nextPageToken": following, "resultSizeEstimate": len(page)}

    def _get(self, request: web.Request) -> dict[str, Any]:
        ref = request.match_info["id"]
        number = int(ref, 16) - FIRST_ID if re.fullmatch("[0-9a-f]{16}", ref) else 0
        if not 0 < number <= len(self.inbox.messages) or number in self.deleted:
            raise _not_found()
        if number in self.unfetchable:
            raise Refusal(500, "backendError", "Backend Error")
        message = self.inbox.messages[number - 1]
        fields = self._summary(message) | {
            "historyId": str(self._history_id(number)),
            "internalDate": str(int(message.accepted_at * 1000)),
            "sizeEstimate": len(message.raw),
        }
        if request.query.get("format") == "raw":
            return fields | {"raw": base64.urlsafe_b64encode(message.raw).decode()}
        # Gmail gives a name in the case that the message has, which need not be the one asked for.
        headers = [
            {"name": name.title(), "value": value}
            for name in request.query.getall("metadataHeaders", [])
            if (value := message.header(name)) is not None
        ]
        return fields | {"payload": {"headers": headers} if headers else {}}

    def _page(
        self, request: web.Request, messages: Sequence[Message], *, newest_first: bool
    ) -> tuple[list[Message], str | None]:
        """The token is a message's number, so arrivals do not shift the pages."""
        ordered = (
            sorted(messages, key=lambda one: (one.accepted_at, one.number), reverse=True)
            if newest_first
            else list(messages)
        )
        numbers = [str(message.number) for message in ordered]
        token = request.query.get("pageToken")
        if token is not None and token not in numbers:
            raise Refusal(400, "invalidArgument", "Invalid pageToken")
        start = 0 if token is None else numbers.index(token)
        end = start + min(int(request.query.get("maxResults", 100)), self.page_size)
        return ordered[start:end], numbers[end] if end < len(numbers) else None

    def _summary(self, message: Message, *, labels: bool = True) -> dict[str, Any]:
        ids = {"id": self.id_of(message), "threadId": self.thread_of(message)}
        return ids | {"labelIds": self._labels_of(message)} if labels else ids

    def _labels_of(self, message: Message) -> list[str]:
        return self.labels.get(message.number, ["SENT"])

    def _existing(self) -> list[Message]:
        return [message for message in self.inbox.messages if message.number not in self.deleted]

    def _history_id(self, number: int) -> int:
        return self._history_floor + HISTORY_STEP * number

    def _present(self) -> str:
        """History stands just before the first message that still lags."""
        now, messages = time.time(), self.inbox.messages
        reached = next((one.number - 1 for one in messages if one.visible_at > now), len(messages))
        return str(self._history_id(reached))


def _matches(message: Message, query: str) -> bool:
    """Knows `after:`, and one group of `rfc822msgid:` or `from:` terms joined by OR."""
    alternatives = []
    for operator, value in re.findall(r"(\w+):([^\s()]+)", query):
        if operator == "after":
            if message.accepted_at < int(value):
                return False
        elif operator == "rfc822msgid":
            alternatives.append((message.message_id or "").strip("<>") == value.strip("<>"))
        else:
            alternatives.append(operator == "from" and value in (message.header("From") or "").lower())
    return not alternatives or any(alternatives)
