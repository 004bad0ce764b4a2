"""Turns a claimed email into an encoded submission."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio.to_thread
from msgspec import Struct
from msgspec.structs import replace

from daemon.db.database import describe
from daemon.ledger.contents import draft_from, load_draft
from daemon.ledger.queues import SMALL_BYTES, Due
from daemon.message.draft import Address, Draft, Outgoing, Parent, Unsendable
from daemon.providers.account import Account
from daemon.providers.contract import Provider, Staged
from daemon.runtime.runtime import Runtime, log, where
from daemon.sending.admission import EncodingRoom
from projections.decide.sending import Plan, waits_for_recipients
from projections.email import Email
from projections.events import Policy
from projections.outcomes import NotAccepted


class Job(Struct):
    email: Email
    policy: Policy
    priority: int
    suppression: bool
    suppressed_addresses: Sequence[str]
    charge: int = 0  # the number of recipients that the budget was charged for
    by_fallback: bool = False
    is_probe: bool = False
    most_people: int | None = None  # where the daily cap allows only some of them
    parent: Parent | None = None
    # Set by Encoder: at once for small content, and otherwise when a connection is free for it.
    encoded: Any = None
    people: Sequence[str] = ()  # everyone in the content, by place
    envelope: tuple[str, ...] = ()  # those whom this submission is for
    suppressed: tuple[int, ...] = ()
    over_capacity: tuple[int, ...] = ()
    dead: tuple[str, ...] = ()  # set by `plan`: the refused addresses that do not exist

    @property
    def is_large(self) -> bool:
        return self.email.size > SMALL_BYTES

    @property
    def places(self) -> Sequence[int]:
        return range(len(self.people)) if self.email.only is None else self.email.only

    def plan(self, account: str, staged: Staged, fingerprint: str | None) -> Plan:
        """What the attempt is to record, now that the provider has answered for each recipient."""
        if not (staged.refused or staged.deferred or self.over_capacity):
            return Plan(account, self.policy, {}, self.suppressed, staged.audit_refused, fingerprint)
        self.dead = staged.dead
        people, excess = self.people, set(self.over_capacity)
        refused = {n: staged.refused[people[n]] for n in self.places if people[n] in staged.refused}
        later = {n for n in self.places if n in excess or people[n] in staged.deferred}
        handed_on, kept = tuple(sorted(later)), tuple(n for n in self.places if n not in later)
        self.envelope = tuple(address for address in self.envelope if address not in staged.deferred)
        return Plan(
            account, self.policy, refused, self.suppressed, staged.audit_refused, fingerprint, handed_on, kept
        )

    def verdict(self, refusal: NotAccepted, judged: NotAccepted) -> NotAccepted:
        """The judged refusal, except that a fallback may decide only what is about the recipients."""
        if self.over_capacity and refusal.stage == "recipients" and judged.fault == "permanent":
            # Nobody has refused those who did not fit. The next try leaves out any who were found dead.
            judged = replace(judged, fault="temporary")
        about_recipients = refusal.stage in ("suppression", "recipients") and refusal.fault != "unexplained"
        if (
            self.by_fallback
            and not about_recipients
            and judged.fault in ("temporary", "permanent", "unexplained")
        ):
            return replace(judged, fault="fallback")
        return judged


class Encoder:
    def __init__(
        self, runtime: Runtime, account: Account, provider: Provider[Any], room: EncodingRoom
    ) -> None:
        self._runtime = runtime
        self._provider = provider
        self._room = room
        self._most_recipients: dict[int, int] = {}  # learnt from refusals, by the first email of each family
        name, address = account.sender_parts
        self._sender = Address(address, name)

    def halve(self, job: Job, *, least: int) -> bool:
        """Has this email and its continuations carry half as many people, unless they are that few already."""
        if len(job.envelope) <= least or job.email.unknown_attempts:
            return False
        if len(self._most_recipients) > 10_000:
            self._most_recipients.clear()
        self._most_recipients[job.email.continues or job.email.id] = (len(job.envelope) + 1) // 2
        return True

    def encode_small(self, job: Job, due: Due) -> NotAccepted | None:
        return self._encode(job, draft_from(due.content, self._sender) if due.content else None)

    @asynccontextmanager
    async def encoded_large(self, job: Job) -> AsyncIterator[NotAccepted | None]:
        async with self._room.taken(job.email.size):
            draft = await load_draft(self._runtime.db, job.email.content_id, self._sender)
            refusal = await anyio.to_thread.run_sync(self._encode, job, draft)
            del draft
            try:
                yield refusal
            finally:
                job.encoded = None

    def _encode(self, job: Job, draft: Draft | None) -> NotAccepted | None:
        if draft is None:
            return NotAccepted("permanent", "encode", "the ledger no longer has its content")
        email = job.email
        job.people = job.envelope = tuple([person.address for person in (*draft.to, *draft.cc, *draft.bcc)])
        if len(job.people) > 1 or job.suppressed_addresses:
            self._choose_recipients(job, draft)
        if not job.envelope:
            everyone = ", ".join(job.people[n] for n in job.places)
            return NotAccepted("permanent", "suppression", "every recipient is suppressed", everyone)
        outgoing = Outgoing(
            draft,
            email.mark,
            draft.message_id or self._runtime.installation.message_id(email.mark),
            email.dated_at or email.updated_at,
            job.envelope,
            job.parent,
            waits_for_recipients(email, email.updated_at, job.policy),
            job.by_fallback,
        )
        try:
            job.encoded = self._provider.encode(outgoing)
        except Unsendable as error:
            return NotAccepted("permanent", "encode", "it cannot be made into a valid message", str(error))
        except Exception as error:  # ends in review, and blocks nothing
            log.error("encoding failed", email=email.id, error=describe(error), where=where(error))
            return NotAccepted("temporary", "encode", f"encoding failed with {describe(error)}")
        return None

    def _choose_recipients(self, job: Job, draft: Draft) -> None:
        """Leaves out those whom other emails carry, the suppressed, and those past the provider's limit."""
        left_out = set(job.suppressed_addresses if job.suppression else ())
        job.suppressed = tuple(n for n in job.places if job.people[n] in left_out)
        places = [n for n in job.places if job.people[n] not in left_out]
        envelope = [job.people[n] for n in places]
        capacity = self._provider.capacity(draft, envelope) if envelope else 0
        capacity = min(capacity, self._most_recipients.get(job.email.continues or job.email.id, capacity))
        capacity = min(capacity, job.most_people or capacity)
        job.envelope, job.over_capacity = tuple(envelope[:capacity]), tuple(places[capacity:])
