"""What they share: an SMTP server, and beside it an API that lags, throttles and loses replies."""

import json
import random
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Container
from pathlib import Path
from typing import Any, Self

from aiohttp import web
from msgspec import Struct

from daemon.sandbox.faults import Faults
from daemon.sandbox.http import Handler, HttpServer
from daemon.sandbox.inbox import Inbox, Message
from daemon.sandbox.server import SENDER, write_secret
from daemon.sandbox.smtp import SmtpServer

API_KEY = "sandbox-key"
NO_SUCH_USER = "550 5.1.1 The email account that you tried to reach does not exist"


class Happening(Struct):
    what: str  # accepted, delivered, bounced, complained or dropped
    address: str
    at: float
    visible_at: float
    id: int


class Record(Struct):
    """One submission, and what became of it."""

    id: str
    message: Message
    labels: dict[str, Any]  # what the provider's own headers asked it to keep
    at: float
    happenings: list[Happening] = []

    def seen(self, address: str | None = None) -> list[Happening]:
        now = time.time()
        return [one for one in self.happenings if one.visible_at <= now and address in (None, one.address)]


class LogApi(HttpServer):
    def __init__(self, provider: "LogProvider", port: int) -> None:
        super().__init__(port)
        self.per_second: int | None = None  # more requests than this get a 429
        self.throttle_chance = 0.0
        self.lost_reply_chance = 0.0
        self.throttled = 0  # for going over `per_second`
        self._provider = provider
        self._asked_at: deque[float] = deque()
        self._random = random.Random(0)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.route(one.method, one.path, self._guarded(one.handler)) for one in self._provider.routes()
        ]

    def _guarded(self, answer: Callable[[web.Request], Awaitable[Any]]) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            if refusal := self._provider.check_key(request):
                return refusal
            while self._asked_at and self._asked_at[0] < time.monotonic() - 1:
                self._asked_at.popleft()
            too_fast = self.per_second is not None and len(self._asked_at) >= self.per_second
            self.throttled += too_fast
            if too_fast or self._random.random() < self.throttle_chance:
                return web.json_response(
                    {"message": "Too many requests"}, status=429, headers=self._provider.wait()
                )
            self._asked_at.append(time.monotonic())
            await request.read()
            if self._random.random() < self.lost_reply_chance and request.transport:
                request.transport.abort()
            reply: web.StreamResponse = await answer(request)
            return reply

        handler.__name__ = answer.__name__
        return handler


class LogProvider(SmtpServer):
    """`up` and `down` are the SMTP side's. `api` has its own, and listens on the next port."""

    kind: str
    username: str
    most_recipients = 1000

    def __init__(self, inbox: Inbox | None = None, faults: Faults | None = None, *, port: int = 0) -> None:
        super().__init__(inbox, faults, port=port, passwords={self.username: API_KEY})
        self.api = LogApi(self, port and port + 1)
        self.records: dict[str, Record] = {}
        self.suppressed: set[str] = set()  # mail to these is accepted, and then dropped
        self.delivers = False  # whether all other mail is reported as delivered at once
        self.may_read = True  # whether the key has the right to read
        self.page_size = 1000  # at most, where the provider has pages
        self._latest: dict[str | None, Record] = {}  # by mark
        self._happenings = 0

    async def __aenter__(self) -> Self:
        await self.api.up()
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await super().__aexit__()
        await self.api.down()

    def routes(self) -> list[web.RouteDef]:
        raise NotImplementedError

    def check_key(self, request: web.Request) -> web.Response | None:
        """The refusal, unless the request has a key that may read."""
        raise NotImplementedError

    def labels_of(self, message: Message) -> dict[str, Any]:
        raise NotImplementedError

    def acceptance(self, record: Record) -> str:
        raise NotImplementedError

    def wait(self) -> dict[str, str]:
        """The headers of a 429."""
        return {}

    def settings(self, folder: Path) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "sender": SENDER,
            "host": self.host,
            "port": self.port,
            "tls": "none",
            "api_url": self.api.url,
            "api_key_file": str(write_secret(folder / f"sandbox-{self.kind}.key", API_KEY + "\n")),
            "lag_seconds": self.inbox.lag_seconds,
            "lookups_per_second": 200,
            "poll_seconds": 0.5,
        }

    def store(self, message: Message) -> str:
        if len(message.recipients) > self.most_recipients:
            return "552 5.5.3 Too many recipients"
        stored = self.inbox.accept(message)
        record = Record(str(uuid.uuid4()), stored, self.labels_of(message), stored.accepted_at)
        self.records[record.id] = self._latest[message.mark] = record
        for address in message.recipients:
            self._note(record, address, "accepted")
            if address in self.suppressed or self.delivers:
                self._note(record, address, "dropped" if address in self.suppressed else "delivered")
        return self.acceptance(record)

    async def report(self, mark: str, address: str, what: str) -> None:
        """Logs that the email was "delivered" to the address, "bounced" there, or was "complained" of."""
        self._note(self._latest[mark], address, what)

    def seen(self, kinds: Container[str]) -> list[tuple[Record, Happening]]:
        """The happenings of these kinds that no longer lag."""
        now = time.time()
        return [
            (record, one)
            for record in self.records.values()
            for one in record.happenings
            if one.what in kinds and one.visible_at <= now
        ]

    def catch_up(self) -> None:
        """Ends the lag of all that is logged so far."""
        for record in self.records.values():
            for happening in record.happenings:
                happening.visible_at = 0

    def _note(self, record: Record, address: str, what: str) -> None:
        now = record.at if what == "accepted" else time.time()
        self._happenings += 1
        record.happenings.append(
            Happening(what, address, now, now + self.inbox.lag_seconds, self._happenings)
        )


def json_header(message: Message, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(message.header(name) or "{}"))
    except (ValueError, TypeError):
        return {}
