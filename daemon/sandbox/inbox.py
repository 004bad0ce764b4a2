"""What a sandbox provider accepted: the count that the sender is judged by."""

import asyncio
import email
import email.policy
import functools
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from email.header import decode_header, make_header
from email.message import EmailMessage
from typing import Literal

from msgspec import Struct, structs


class Signal:
    """Lets tasks wait for a condition that synchronous code brings about."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, Callable[[], bool]] = {}

    def notify(self) -> None:
        for event, condition in self._waiting.items():
            if condition():
                event.set()

    async def until(self, condition: Callable[[], bool], timeout: float) -> None:
        event = asyncio.Event()
        self._waiting[event] = condition
        try:
            self.notify()
            await asyncio.wait_for(event.wait(), timeout)
        finally:
            del self._waiting[event]


_BLANK_LINE = re.compile(rb"\n\r?\n")


@functools.cache
def _field(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"\n%b:(.*(?:\n[ \t].*)*)" % re.escape(name.encode()), re.IGNORECASE)


class Message(Struct):
    raw: bytes
    sender: str = ""
    recipients: Sequence[str] = ()
    number: int = 0  # its place in the inbox, from 1; 0 until it is stored
    accepted_at: float = 0  # as time.time()
    visible_at: float = 0

    @property
    def head(self) -> bytes:
        """The header block, with the blank line that ends it."""
        end = _BLANK_LINE.search(self.raw)
        return self.raw[: end.end()] if end else self.raw

    def header(self, name: str) -> str | None:
        """The first such header, unfolded but not decoded."""
        found = _field(name).search(b"\n" + self.head)
        return found[1].translate(None, b"\r\n").strip().decode(errors="replace") if found else None

    @property
    def mark(self) -> str | None:
        return self.header("X-Sendledger-Id")

    @property
    def message_id(self) -> str | None:
        return self.header("Message-ID")

    @property
    def subject(self) -> str:
        text = self.header("Subject") or ""
        return str(make_header(decode_header(text))) if "=?" in text and text.isascii() else text

    def parsed(self) -> EmailMessage:
        return email.message_from_bytes(self.raw, policy=email.policy.default)

    def with_new_message_id(self, domain: str = "sandbox.invalid") -> "Message":
        head = self.head
        others = _field("Message-ID").sub(b"", b"\n" + head)[1:]
        line = f"Message-ID: <{uuid.uuid4().hex}@{domain}>\r\n".encode()
        return structs.replace(self, raw=line + others + self.raw[len(head) :])


class Inbox:
    """`len()`, `by_mark` and `by_subject` count what a provider accepted, and not what was planted."""

    def __init__(self, *, lag_seconds: float = 0, keep: Literal["all", "headers", "counts"] = "all") -> None:
        self.lag_seconds = lag_seconds  # how long a new message stays out of the mailbox's sight
        self.keep = keep
        self.messages: list[Message] = []
        self.by_mark: Counter[str | None] = Counter()
        self.by_subject: Counter[str] = Counter()
        self.first_at: float | None = None
        self.last_at: float | None = None
        self._accepted = 0
        self._changed = Signal()

    def __len__(self) -> int:
        return self._accepted

    def __bool__(self) -> bool:
        return True  # so that `inbox or Inbox()` keeps an empty one

    def accept(self, message: Message) -> Message:
        stored = self.plant(message)
        self._accepted += 1
        self.by_mark[message.mark] += 1
        self.by_subject[message.subject] += 1
        self.first_at = self.first_at or stored.accepted_at
        self.last_at = stored.accepted_at
        self._changed.notify()
        return stored

    def plant(self, message: Message | bytes, *, at: float | None = None) -> Message:
        """Files a foreign message or an extra copy. `at` is its date on the mailbox's clock."""
        if isinstance(message, bytes):
            message = Message(message)
        now = time.time()
        stored = Message(
            message.raw if self.keep == "all" else message.head,
            message.sender,
            message.recipients,
            number=(self._accepted if self.keep == "counts" else len(self.messages)) + 1,
            accepted_at=now if at is None else at,
            visible_at=now + self.lag_seconds,
        )
        if self.keep != "counts":
            self.messages.append(stored)
        return stored

    def visible(self) -> list[Message]:
        now = time.time()
        return [message for message in self.messages if message.visible_at <= now]

    def catch_up(self) -> None:
        """Ends the lag of the messages stored so far."""
        now = time.time()
        for message in self.messages:
            message.visible_at = min(message.visible_at, now)

    def duplicates(self) -> dict[str, int]:
        return {mark: count for mark, count in self.by_mark.items() if mark and count > 1}

    async def wait_for(self, count: int, timeout: float = 30) -> None:
        try:
            await self._changed.until(lambda: len(self) >= count, timeout)
        except TimeoutError:
            raise TimeoutError(f"{len(self)} of {count} messages arrived in {timeout} s") from None
