"""Microsoft Graph's mail API on loopback, with its token endpoint. It counts what it accepts.

As in Exchange, an accepted message waits in Drafts, here for the inbox's lag, and then moves to Sent Items.
"""

import base64
import email
import email.policy
import functools
import itertools
import random
import re
import secrets
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import getaddresses
from pathlib import Path
from typing import Any

from aiohttp import web
from msgspec import Struct

from daemon.sandbox.faults import Fault, Faults
from daemon.sandbox.http import Handler, bearer, submit
from daemon.sandbox.inbox import Inbox, Message
from daemon.sandbox.server import SENDER
from daemon.sandbox.tokens import TokenServer

SEND, READ, READ_WRITE = (
    f"https://graph.microsoft.com/Mail.{name}" for name in ("Send", "Read", "ReadWrite")
)
MAX_REQUEST_BYTES = 4 * 2**20
MIN_SESSION_BYTES = 3_000_000
MAX_CONCURRENT = 4
HEADER_PROPERTY = "string {00020386-0000-0000-c000-000000000046} name "
FILTER = re.compile(r"lastModifiedDateTime ge (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)")
EXPAND = re.compile(r"singleValueExtendedProperties\(\$filter=id eq '([^']+)'\)")
REPORT = """\
From: Microsoft Outlook <MicrosoftExchange329e71ec88ae4615bbc36ab6ce41109e@sandbox.invalid>
Subject: Report
Content-Type: multipart/report; report-type={kind}; boundary=b

--b

This is a report about your message.
--b
Content-Type: message/{kind}

{fields}

--b
Content-Type: text/rfc822-headers

"""
STATUS = "Reporting-MTA: dns;sandbox.invalid\n\nFinal-Recipient: rfc822;{}\nAction: {}\nStatus: {}"
NO_SUCH_USER = "5.1.10 RESOLVER.ADR.RecipientNotFound; Recipient not found by SMTP address lookup"
BY_RULE = "5.7.1 TRANSPORT.RULES.RejectMessage; the message was rejected by organization policy"


def error(status: int, code: str, message: str, retry_after: float | None = None) -> web.Response:
    headers = {} if retry_after is None else {"Retry-After": f"{retry_after:g}"}
    return web.json_response({"error": {"code": code, "message": message}}, status=status, headers=headers)


class Refusal(Exception):
    """Its arguments are those of `error`."""


class Item(Struct):
    id: str
    message: Message
    modified_at: float
    kind: str = "IPM.Note"


class Draft(Item, kw_only=True):
    sender: str
    files: list[dict[str, Any]] = []


class GraphServer(TokenServer):
    def __init__(
        self,
        inbox: Inbox | None = None,
        faults: Faults | None = None,
        *,
        port: int = 0,
        page_size: int = 1000,
        requests_per_ten_minutes: int = 10_000,
        retry_after_seconds: float = 1,
    ) -> None:
        super().__init__(port=port)
        self.inbox = inbox or Inbox()
        self.faults = faults or Faults()
        self.unknown_users: set[str] = set()  # any other name reaches the one mailbox, as its address
        self.page_size = page_size
        self.requests_per_ten_minutes = requests_per_ten_minutes
        self.retry_after_seconds = retry_after_seconds
        self.graph_roles = frozenset({SEND, READ_WRITE})
        self.send_as: set[str] = set()  # the other addresses that the mailbox may send from
        self.suppressed: set[str] = set()  # mail to these is accepted, and then stopped by a rule
        self.max_message_bytes = 35 * 2**20
        self.replace_message_ids = False
        self.shows_headers = True  # Exchange has none for some items that it made itself
        self.drafts: dict[str, Draft] = {}
        self.incoming: list[Item] = []
        self.deleted: set[int] = set()  # the numbers of messages that were removed from Sent Items
        self.unfetchable: set[str] = set()  # the ids of incoming messages that fail to load
        self.throttled = 0  # requests that broke one of Microsoft's limits
        self.throttle_chance = 0.0  # for each request that is no submission
        self.lost_reply_chance = 0.0  # likewise. It takes effect, and then the connection breaks
        self._random = random.Random(0)
        self._uploads: dict[str, tuple[Draft, dict[str, Any], bytearray]] = {}
        self._request_times: deque[float] = deque()
        self._concurrent = 0
        self._numbers = itertools.count(1)

    def routes(self) -> list[web.RouteDef]:
        user = "/v1.0/users/{user}"
        draft = f"{user}/messages/{{id}}"
        needs = self._needs
        return [
            *super().routes(),
            web.post(f"{user}/sendMail", needs(self._send_mail, SEND)),
            web.post(f"{user}/messages", needs(self._create_draft, READ_WRITE)),
            web.patch(draft, needs(self._update_draft, READ_WRITE)),
            web.delete(draft, needs(self._delete_draft, READ_WRITE)),
            web.post(f"{draft}/attachments", needs(self._attach, READ_WRITE)),
            web.post(f"{draft}/attachments/createUploadSession", needs(self._begin_upload, READ_WRITE)),
            web.put("/uploads/{session}", self._upload),
            web.post(f"{draft}/send", needs(self._send_draft, SEND)),
            web.get(f"{draft}/$value", needs(self._content, READ, READ_WRITE)),
            web.get(f"{user}/mailFolders", needs(self._folders, READ, READ_WRITE)),
            web.get(f"{user}/mailFolders/{{folder}}", needs(self._folder, READ, READ_WRITE)),
            web.get(f"{user}/mailFolders/{{folder}}/messages", needs(self._list, READ, READ_WRITE)),
        ]

    def receive(self, raw: bytes, kind: str = "IPM.Note", *, at: float | None = None) -> Item:
        """Puts a message in the mailbox's Inbox. `kind` is its MAPI class."""
        self.incoming.append(Item(self._new_id(), Message(raw), at or time.time(), kind))
        return self.incoming[-1]

    def settings(self, folder: Path) -> dict[str, Any]:
        credentials = self.write_credentials(folder / "sandbox-microsoft.json", kind="microsoft_application")
        return {
            "kind": "graph",
            "sender": SENDER,
            "credentials_file": str(credentials),
            "api_url": self.url,
            "bounce_poll_seconds": 0.5,
        }

    async def report(self, mark: str, address: str, what: str) -> None:
        """Files a report that the email was "delivered" to the address, "bounced" there, or was "complained" of."""
        original = next(message for message in self.inbox.messages if message.mark == mark)
        if what == "bounced":
            self.bounce(original, address, NO_SUCH_USER)
        elif what == "complained":
            fields = f"Feedback-Type: abuse\nUser-Agent: sandbox\nVersion: 1\nOriginal-Rcpt-To: {address}"
            self._file_report(original, "feedback-report", fields, "IPM.Note")
        else:
            fields = STATUS.format(address, "delivered", "2.0.0")
            self._file_report(original, "delivery-status", fields, "REPORT.IPM.Note.DR")

    def bounce(self, original: Message, address: str, reply: str) -> None:
        """`reply` begins with a status, such as 5.1.10."""
        fields = f"{STATUS.format(address, 'failed', reply.split()[0])}\nDiagnostic-Code: smtp;550 {reply}"
        self._file_report(original, "delivery-status", fields, "REPORT.IPM.Note.NDR")

    def _file_report(self, original: Message, kind: str, fields: str, mapi_class: str) -> None:
        opening = REPORT.format(kind=kind, fields=fields).replace("\n", "\r\n")
        self.receive(opening.encode() + original.head + b"\r\n--b--\r\n", mapi_class)

    def _new_id(self) -> str:
        return f"AAkALg-{next(self._numbers)}_AA="

    def _needs(self, handler: Handler, *any_of: str) -> Handler:
        @functools.wraps(handler)
        async def admitted(request: web.Request) -> web.StreamResponse:
            self._concurrent += 1
            try:
                self._admit(request, any_of, len(await request.read()))
                if SEND in any_of:  # a submission, whose faults are in `faults`
                    return await handler(request)
                if self._random.random() < self.throttle_chance:
                    raise Refusal(
                        429, "ApplicationThrottled", "The server is busy.", self.retry_after_seconds
                    )
                reply = await handler(request)
                if self._random.random() < self.lost_reply_chance and request.transport:
                    request.transport.abort()
                return reply
            except Refusal as refusal:
                return error(*refusal.args)
            finally:
                self._concurrent -= 1

        return admitted

    def _admit(self, request: web.Request, any_of: tuple[str, ...], size: int) -> None:
        if size > MAX_REQUEST_BYTES:
            raise Refusal(413, "BadRequest", "The maximum request length supported is 4MB.")
        if (access := self.access(bearer(request))) is None:
            raise Refusal(401, "InvalidAuthenticationToken", "Access token validation failure.")
        if _user(request) in self.unknown_users:
            raise Refusal(404, "ErrorInvalidUser", "The requested user is invalid.")
        if access.scopes.isdisjoint(any_of):
            raise Refusal(403, "ErrorAccessDenied", "Access is denied. Check credentials and try again.")
        now, times = time.monotonic(), self._request_times
        while times and times[0] < now - 600:
            times.popleft()
        if len(times) >= self.requests_per_ten_minutes or self._concurrent > MAX_CONCURRENT:
            self.throttled += 1
            raise Refusal(429, "ApplicationThrottled", "Over a mailbox limit.", self.retry_after_seconds)
        times.append(now)

    async def _send_mail(self, request: web.Request) -> web.Response:
        return await self._submit(request, await _posted_mime(request), _user(request), lambda: None)

    async def _send_draft(self, request: web.Request) -> web.Response:
        """Microsoft does not promise that a second send is harmless, so here it is not."""
        draft = self._draft(request)
        if draft.sender.lower() not in {_user(request), *self.send_as}:
            raise Refusal(403, "ErrorSendAsDenied", "The account may not send on behalf of that sender.")
        message = _with_files(draft.message, draft.files)
        return await self._submit(request, message, draft.sender, lambda: self.drafts.pop(draft.id, None))

    async def _submit(
        self, request: web.Request, message: Message, sender: str, stored: Callable[[], object]
    ) -> web.Response:
        lists = [value for name in ("To", "Cc", "Bcc") if (value := message.header(name))]
        recipients = [address for _, address in getaddresses(lists) if address]
        if not 0 < len(recipients) <= 500:
            raise Refusal(400, "ErrorInvalidRecipients", "At least one recipient is not valid.")
        if len(message.raw) > self.max_message_bytes:
            raise Refusal(400, "ErrorMessageSizeExceeded", "The message exceeds the maximum supported size.")
        # Exchange sends from the mailbox, whatever the MIME's From says.
        head = re.sub(rb"(?im)^(bcc|from):.*\n(?:[ \t].*\n)*", b"", message.head)
        raw = f"From: {sender}\r\n".encode() + head + message.raw[len(message.head) :]
        message = Message(raw, sender, recipients)

        def store() -> web.Response:
            self.inbox.accept(message.with_new_message_id() if self.replace_message_ids else message)
            stored()
            for address in self.suppressed.intersection(recipients):
                self.bounce(message, address, BY_RULE)
            return web.Response(status=202, headers={"request-id": secrets.token_hex(16)})

        wait = self.retry_after_seconds
        errors = {
            Fault.REFUSE_TEMPORARILY: (400, "ErrorIrresolvableConflict", "The item was changed meanwhile."),
            Fault.REFUSE_PERMANENTLY: (400, "ErrorInvalidRequest", "The message was refused."),
            Fault.UNAVAILABLE: (404, "MailboxNotEnabledForRESTAPI", "The mailbox is inactive."),
            Fault.THROTTLE: (429, "ApplicationThrottled", "Over a mailbox limit.", wait),
            Fault.QUOTA: (403, "ErrorQuotaExceeded", "The mailbox is full."),
            Fault.ERROR_AFTER: (504, "UnknownError", ""),
        }
        replies = {fault: functools.partial(error, *reply) for fault, reply in errors.items()}  # type: ignore[arg-type]
        return await submit(request, self.faults, message, store, replies)

    def _draft(self, request: web.Request) -> Draft:
        if draft := self.drafts.get(request.match_info["id"]):
            return draft
        raise Refusal(404, "ErrorItemNotFound", "The specified object was not found in the store.")

    async def _create_draft(self, request: web.Request) -> web.Response:
        draft = Draft(self._new_id(), await _posted_mime(request), time.time(), sender=_user(request))
        self.drafts[draft.id] = draft
        return web.json_response({"id": draft.id, "isDraft": True}, status=201)

    async def _update_draft(self, request: web.Request) -> web.Response:
        draft = self._draft(request)
        draft.sender = (await request.json())["from"]["emailAddress"]["address"]
        return web.json_response({"id": draft.id, "isDraft": True})

    async def _delete_draft(self, request: web.Request) -> web.Response:
        del self.drafts[self._draft(request).id]
        return web.Response(status=204)

    async def _attach(self, request: web.Request) -> web.Response:
        draft, file = self._draft(request), await request.json()
        if file.get("@odata.type") != "#microsoft.graph.fileAttachment":
            raise Refusal(400, "BadRequest", "An attachment needs its type.")
        draft.files.append(file | {"content": base64.b64decode(file["contentBytes"], validate=True)})
        return web.json_response({"id": self._new_id()}, status=201)

    async def _begin_upload(self, request: web.Request) -> web.Response:
        draft, file = self._draft(request), (await request.json())["AttachmentItem"]
        if file["size"] < MIN_SESSION_BYTES:
            raise Refusal(400, "ErrorAttachmentSizeShouldNotBeLessThanMinimumSize", "The file is too small.")
        if file["size"] > self.max_message_bytes:
            raise Refusal(400, "ErrorMessageSizeExceeded", "The message exceeds the maximum supported size.")
        session = secrets.token_urlsafe()
        self._uploads[session] = draft, file, bytearray()
        reply = {"uploadUrl": f"{self.url}/uploads/{session}?authtoken=a", "nextExpectedRanges": ["0-"]}
        return web.json_response(reply, status=201)

    async def _upload(self, request: web.Request) -> web.Response:
        draft, file, content = self._uploads[request.match_info["session"]]
        piece = await request.read()
        if "Authorization" in request.headers:
            return error(401, "InvalidAudienceForResource", "An upload takes no Authorization header.")
        expected = f"bytes {len(content)}-{len(content) + len(piece) - 1}/{file['size']}"
        if request.headers.get("Content-Range") != expected or len(piece) > MAX_REQUEST_BYTES:
            return error(400, "InvalidRange", "The range is out of order, or too long.")
        content += piece
        if len(content) < file["size"]:
            return web.json_response({"nextExpectedRanges": [str(len(content))]})
        del self._uploads[request.match_info["session"]]
        draft.files.append(file | {"content": bytes(content)})
        return web.Response(status=201)

    async def _content(self, request: web.Request) -> web.Response:
        if request.match_info["id"] in self.unfetchable:
            raise Refusal(500, "ErrorMimeContentConversionFailed", "The content could not be converted.")
        for item in self.incoming:
            if item.id == request.match_info["id"]:
                return web.Response(body=item.message.raw, content_type="text/plain")
        raise Refusal(404, "ErrorItemNotFound", "The specified object was not found in the store.")

    def _items(self, request: web.Request) -> list[Item]:
        now = time.time()
        accepted = [one for one in self.inbox.messages if one.number not in self.deleted]
        match request.match_info["folder"].lower():
            case "sentitems":
                return [Item(f"sent-{m.number}", m, m.visible_at) for m in accepted if m.visible_at <= now]
            case "drafts":
                waiting = [Item(f"sent-{m.number}", m, m.accepted_at) for m in accepted if m.visible_at > now]
                return [*waiting, *self.drafts.values()]
            case "outbox":
                return []
            case "inbox" | "inbox-id":
                return self.incoming
        raise Refusal(400, "ErrorInvalidIdMalformed", "Id is malformed.")

    async def _folders(self, request: web.Request) -> web.Response:
        found = request.query.get("$filter", "").lower() == "displayname eq 'inbox'"
        return web.json_response({"value": [{"id": "inbox-id", "displayName": "Inbox"}] * found})

    async def _folder(self, request: web.Request) -> web.Response:
        return web.json_response({"id": request.match_info["folder"], "totalItemCount": 0})

    async def _list(self, request: web.Request) -> web.Response:
        """Pages by position, as Exchange does, so a deletion between two pages shifts the second."""
        query = request.query
        since, expand = FILTER.fullmatch(query.get("$filter", "")), EXPAND.fullmatch(query.get("$expand", ""))
        if not (since and expand and query.get("$orderby") == "lastModifiedDateTime asc"):
            raise Refusal(400, "InefficientFilter", "The restriction or sort order is too complex.")
        start = datetime.fromisoformat(since[1]).timestamp()
        items = [item for item in self._items(request) if item.modified_at >= start]
        items.sort(key=lambda item: item.modified_at)
        skip = int(query.get("$skip", 0))
        end = skip + min(int(query.get("$top", 10)), self.page_size)
        wanted = {"id", *query.get("$select", "").split(",")}
        page: dict[str, Any] = {"value": [self._shown(item, wanted, expand[1]) for item in items[skip:end]]}
        if end < len(items):
            page["@odata.nextLink"] = str(request.url.update_query({"$skip": end}))
        return web.json_response(page)

    def _shown(self, item: Item, wanted: set[str], property_id: str) -> dict[str, Any]:
        message = item.message
        fields: dict[str, Any] = {
            "id": item.id,
            "lastModifiedDateTime": f"{datetime.fromtimestamp(item.modified_at, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "internetMessageId": message.message_id,
        }
        if "from" in wanted and (sender := message.header("From")):
            fields["from"] = {"emailAddress": {"address": getaddresses([sender])[0][1]}}
        if self.shows_headers and "internetMessageHeaders" in wanted:
            headers = email.message_from_bytes(message.head).items()
            fields["internetMessageHeaders"] = [{"name": name, "value": str(text)} for name, text in headers]
        shown = {name: value for name, value in fields.items() if name in wanted}
        if (name := property_id.lower()).startswith(HEADER_PROPERTY):
            header = property_id[len(HEADER_PROPERTY) :]
            value = message.header(header) if header.islower() else None  # as Exchange stores the names
        else:
            value = item.kind if name == "string 0x001a" else None
        if value:  # Exchange spells the id in its own way
            shown["singleValueExtendedProperties"] = [{"id": name.replace("0x001a", "0x1a"), "value": value}]
        return shown


def _user(request: web.Request) -> str:
    return request.match_info["user"].lower()


async def _posted_mime(request: web.Request) -> Message:
    try:
        if request.content_type == "text/plain":
            return Message(base64.b64decode(await request.read(), validate=True))
    except ValueError:
        pass
    raise Refusal(400, "ErrorMimeContentInvalidBase64String", "Invalid base64 string for MIME content.")


def _with_files(message: Message, files: list[dict[str, Any]]) -> Message:
    if not files:
        return message
    whole = email.message_from_bytes(message.raw, policy=email.policy.SMTP)
    for file in files:
        main_type, _, subtype = file["contentType"].partition(";")[0].partition("/")
        cid = f"<{file['contentId']}>" if file.get("contentId") else None
        disposition = "inline" if file.get("isInline") else "attachment"
        whole.add_attachment(
            file["content"], main_type, subtype, filename=file["name"], cid=cid, disposition=disposition
        )
    return Message(whole.as_bytes())
