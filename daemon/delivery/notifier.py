"""Posts the ledger's notices to one webhook, in order and at least once. No mail ever waits for it."""

import hashlib
import random
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import anyio
import msgspec

from daemon.config import Webhook
from daemon.db.database import monotonic
from daemon.delivery.feed import Notice, advance_cursor, cursor_of, follow_rename, notices_after, open_cursor
from daemon.errors import UserError
from daemon.http import Http, NoReply
from daemon.runtime.runtime import Runtime, log
from daemon.sections import is_private_enough
from daemon.webhook_secrets import signer_for

TIMEOUT_SECONDS = 15  # to connect, and again for the reply
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 300.0
LONGEST_TURN_SECONDS = 10
BATCH = 500

# By what the event made of its email, or else by the event's type.
_TYPES = {
    **{
        became: f"email.{became}"
        for became in (
            "held", "review", "accepted", "partial", "rejected", "cancelled", "expired",
            "delayed", "delivered", "bounced", "complained",
        )
    },
    "conflict": "intent.conflict",
    "refused": "intent.refused",
    "account_waiting": "account.waiting",
    "account_resumed": "account.resumed",
    "paused": "sending.paused",
    "resumed": "sending.resumed",
    "suppressed": "suppression.added",
    "suppression_lifted": "suppression.lifted",
}  # fmt: skip
_REFUSED_REQUEST = "request.refused"
EVENT_TYPES = (*_TYPES.values(), _REFUSED_REQUEST)
_FACTS = ("account", "scope", "cause", "reason", "kind", "status")  # an event's data is free of personal data


def check_webhook(name: str, webhook: Webhook) -> None:
    """Raises UserError. It never quotes the url, which may hold a token."""
    if not _is_usable(webhook):
        raise UserError(
            f"webhooks.{name}.url must be an https address, or http on loopback. "
            "For http on a private network, such as Compose's, set private_network = true"
        )
    try:
        signer_for(webhook, "secret")
    except UserError as error:
        raise UserError(f"webhooks.{name}: {error}") from None
    if webhook.events == ():
        raise UserError(f"webhooks.{name}.events is empty. Leave it out to get every event")
    for pattern in webhook.events or ():
        if not _matching(pattern):
            known = ", ".join(EVENT_TYPES)
            raise UserError(f"webhooks.{name}.events: there is no event {pattern!r} (known: {known})")


async def notify(runtime: Runtime, name: str, webhook: Webhook) -> None:
    http = Http(TIMEOUT_SECONDS, private_only=not is_private_enough(webhook.url))
    try:
        step = _Notifier(runtime, name, webhook, http).step
        await runtime.work(
            f"webhook {name}", step, topics=["sealed"], poll_seconds=2 * runtime.config.poll_seconds
        )
    finally:
        with anyio.move_on_after(2, shield=True):
            await http.aclose()


class _Notifier:
    def __init__(self, runtime: Runtime, name: str, webhook: Webhook, http: Http) -> None:
        self._runtime = runtime
        self._name = name
        self._webhook = webhook
        self._http = http
        self._cursor = cursor_of(name)
        self._wanted = {kind for pattern in webhook.events or ("*",) for kind in _matching(pattern)}
        self._started_at = runtime.db.clock.now()
        self._followed_in: str | None = ""  # an incarnation of the database
        self._wait_seconds = 0.0
        self._retry_at = 0.0

    async def step(self) -> float | None:
        db = self._runtime.db
        if (wait := self._retry_at - monotonic()) > 0:
            return wait
        if not await self._runtime.on_duty(self._cursor):
            return None
        await self._follow_rename()
        position = await open_cursor(db, self._cursor, self._started_at)
        notices = await notices_after(db, position, BATCH)
        turn_ends = monotonic() + LONGEST_TURN_SECONDS
        for notice in notices:
            kind = _type_of(notice)
            if kind in self._wanted:
                if not await self._post(notice, kind):
                    return 0
            elif notice is not notices[-1]:
                continue
            if not await advance_cursor(db, self._cursor, position, notice) or monotonic() > turn_ends:
                return 0
            position = notice.position
        return 0 if len(notices) == BATCH else None

    async def _follow_rename(self) -> None:
        """At the first turn, and after a restore, since the backup may be older than the rename."""
        runtime, url = self._runtime, self._webhook.url
        if (incarnation := runtime.incarnation) == self._followed_in:
            return
        # Webhooks may share a url and differ in their events. It may hold a token, so only digests are stored.
        receivers = [" ".join([url, *sorted(self._webhook.events or ("*",))]), url]
        digests = [hashlib.sha256(receiver.encode()).hexdigest() for receiver in receivers]
        sharing = {name for name, webhook in runtime.config.webhooks.items() if webhook.url == url}
        await follow_rename(runtime.db, self._cursor, digests, [*map(cursor_of, sharing - {self._name})])
        self._followed_in = incarnation

    async def _post(self, notice: Notice, kind: str) -> bool:
        body = _body(notice, kind)
        message_id = _message_id(self._runtime.installation.id, notice)
        now = datetime.now(UTC)
        try:
            headers = {
                "Content-Type": "application/json",
                "webhook-id": message_id,
                "webhook-timestamp": str(int(now.timestamp())),
                "webhook-signature": signer_for(self._webhook, "secret").sign(message_id, now, body),
            }
            reply = await self._http.request("POST", self._webhook.url, headers, body)
        except (NoReply, UserError) as error:
            self._back_off(notice, str(error))
            return False
        if not 200 <= reply.status < 300:
            self._back_off(notice, f"HTTP {reply.status}", reply.retry_after_seconds or 0)
            return False
        if self._wait_seconds:
            log.info("webhook works again", webhook=self._name)
        self._wait_seconds = 0
        return True

    def _back_off(self, notice: Notice, cause: str, asked_seconds: float = 0) -> None:
        self._wait_seconds = min(2 * self._wait_seconds or FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)
        wait = min(max(self._wait_seconds * random.uniform(0.5, 1), asked_seconds), LONGEST_WAIT_SECONDS)
        self._retry_at = monotonic() + wait
        log.warning("webhook failed", webhook=self._name, position=notice.position, cause=cause)


def _is_usable(webhook: Webhook) -> bool:
    url = webhook.url
    try:
        parts = urlsplit(url)
        allowed = is_private_enough(url) or (webhook.private_network and parts.scheme == "http")
        return allowed and bool(parts.hostname) and parts.port != 0 and url.split() == [url]
    except ValueError:
        return False


def _matching(pattern: str) -> list[str]:
    return [kind for kind in EVENT_TYPES if fnmatchcase(kind, pattern)]


def _type_of(notice: Notice) -> str:
    """Empty for a notice that no webhook gets."""
    if notice.type == "refused" and notice.became is None:
        return _REFUSED_REQUEST
    return _TYPES.get(notice.became or notice.type, "")


def _message_id(installation: str, notice: Notice) -> str:
    """With the time in it, because a restored database gives out ids and positions again."""
    identity = f"{installation} {notice.event_id} {notice.at.isoformat()}"
    return f"msg_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def _body(notice: Notice, kind: str) -> bytes:
    recorded = msgspec.json.decode(notice.data)
    data = {
        "position": notice.position,
        "id": notice.email_id,
        "key": notice.key,
        "channel": notice.channel,
        "address": notice.address,
        **{fact: recorded.get(fact) for fact in _FACTS},
    }
    present = {name: value for name, value in data.items() if value is not None}
    return msgspec.json.encode({"type": kind, "timestamp": notice.at, "data": present})
