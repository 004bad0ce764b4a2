"""Every event in the ledger. An event's stored type is its class name in snake case.

Events hold no personal data: a recipient is its place in the envelope, and a provider's reply or an
operator's reason is a note beside the event.
"""

import re
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from projections.outcomes import Fault, Stage

OnUnknown = Literal["reconcile", "at_least_once", "review"]
# The three exceptions to the guarantee.
Permit = Literal["idempotent", "ordered", "at_least_once"]
Action = Literal["approve", "cancel", "reconcile", "mark_sent", "retry", "abandon", "revise", "resend"]
ReviewReason = Literal[
    "not_found", "no_mailbox", "could_not_count", "duplicate", "found", "not_sent", "stopped"
]
ReportKind = Literal["delayed", "delivered", "soft_bounce", "hard_bounce", "complaint"]


class Policy(Struct, frozen=True, omit_defaults=True, gc=False):
    """The channel's settings when an attempt began. Later decisions about it follow these."""

    on_unknown: OnUnknown
    sweep_after_seconds: tuple[float, ...]
    retry_after_seconds: tuple[float, ...]
    review_after_seconds: float
    recipient_wait_seconds: float
    mailbox: bool  # whether the account has any source in which copies can be counted
    # How long the provider drops a repeat. Format 1 left it out, and knew only Resend's 24 hours.
    idempotency_seconds: float | None = None


class Event(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


# An email's stream: events that take a version.


class IntentRecorded(Event, frozen=True):
    """A new key. The email's content is stored under `content_id`."""

    mark: str
    channel: str
    content_id: int
    digest: str
    size: int
    held: bool = False
    send_at: datetime | None = None
    expires_at: datetime | None = None
    follows: int | None = None
    resend_of: int | None = None
    continues: int | None = None  # of a continuation: the email that the producer inserted
    only: tuple[int, ...] | None = None  # of a continuation: the places of the recipients that it carries
    producer: str | None = None
    people: int | None = None  # how many recipients the content has, if more than one
    recipient_marks: tuple[str, ...] = ()  # of a raw message: one for each recipient of the content


class Claimed(Event, frozen=True):
    """A daemon took the email to send it."""

    owner: str
    claim: int  # random, because a database that goes back in time gives out a version twice


class Released(Event, frozen=True):
    """The daemon gave its claim back without an attempt."""

    cause: str
    due_at: datetime | None = None


class Continued(Event, frozen=True):
    """Recipients whom the coming attempt does not reach are handed on to a new email, under `mark`."""

    mark: str
    places: tuple[int, ...]
    kept: tuple[int, ...]  # from now on this email carries only these
    expires_at: datetime | None = None  # this email's, which the new one shares


class AttemptStarted(Event, frozen=True):
    """Committed before the final dot or the HTTP request."""

    attempt: int
    account: str
    policy: Policy
    permit: Permit | None = None
    refused: dict[int, int] = {}  # place in the envelope -> reply code, of those refused for good
    suppressed: tuple[int, ...] = ()
    audit_refused: bool = False
    fingerprint: str | None = None  # of the request, where the provider deduplicates


class AttemptAccepted(Event, frozen=True):
    """The provider said that it took the message."""

    attempt: int
    provider_ref: str | None = None
    provider_message_id: str | None = None
    thread_id: str | None = None


class NotAccepted(Event, frozen=True):
    """The provider did not take the message. With no `attempt`, none had started."""

    account: str
    fault: Fault
    stage: Stage
    cause: str
    attempt: int | None = None


class AttemptUnknown(Event, frozen=True):
    """The point of no return was passed, and no clear reply came."""

    attempt: int
    cause: str


class LeaseExpired(Event, frozen=True):
    """The claim's daemon went silent. With an `attempt`, its outcome is unknown."""

    owner: str
    attempt: int | None = None
    suspicion: int = 0  # how much that suggests that this email killed the daemon


class RetryScheduled(Event, frozen=True):
    """Another try after "not accepted"."""

    due_at: datetime
    spends: Literal["retry", "account_fault", "nothing"]


class RepeatPermitted(Event, frozen=True):
    """One more submission despite an unknown, under the named exception to the guarantee."""

    permit: Permit
    on_unknown: OnUnknown
    due_at: datetime
    until: datetime


class SweepScheduled(Event, frozen=True):
    """The mailbox is to be counted, from the start of the channel's schedule."""

    due_at: datetime


class Swept(Event, frozen=True):
    """The mailbox was scanned. With no `hits` there is no count, and `failure` says why."""

    account: str
    hits: int | None = None
    failure: str | None = None
    scheduled: bool = False  # whether it completed a step of the channel's schedule
    next_at: datetime | None = None
    hopeless: bool = False  # no scan can give a count as the account is set up
    source: str | None = None  # where it was counted. Absent: in the mailbox


class Settled(Event, frozen=True):
    """Evidence, or a person, took an unknown for accepted."""

    by: Literal["count", "report", "person"]
    on_unknown: OnUnknown | None = None
    provider_ref: str | None = None
    provider_message_id: str | None = None
    thread_id: str | None = None
    source: str | None = None  # of the count. Absent: the mailbox


class Contradicted(Event, frozen=True):
    """The provider told of an email that the ledger had as not sent. From now on it may have been."""

    account: str
    source: str
    policy: Policy
    provider_ref: str | None = None


class Identified(Event, frozen=True):
    """The provider told, after its reply, under which ids it sent the email."""

    provider_ref: str | None = None
    provider_message_id: str | None = None


class ReviewOpened(Event, frozen=True):
    """The email now waits for a person."""

    reason: ReviewReason
    cause: str
    on_unknown: OnUnknown | None = None
    sweep_at: datetime | None = None


class Rejected(Event, frozen=True):
    """The email cannot be sent, and nothing went out."""

    cause: str


class Expired(Event, frozen=True):
    """`expires_at` passed, and nothing went out."""


class Held(Event, frozen=True):
    """The email needs an approval that it does not have, or no longer has."""

    cause: str


class RequestAnswered(Event, frozen=True):
    """The verdict on a request. If granted, its effects follow at once."""

    request_id: int
    action: Action
    granted: bool
    detail: str
    requested_by: str
    field: str | None = None  # of a stale request: version or digest


class Approved(Event, frozen=True):
    """A person approved the content with this digest."""

    digest: str
    expires_at: datetime | None = None


class Cancelled(Event, frozen=True):
    """A person cancelled the email, or abandoned one that may have been sent."""

    may_have_been_sent: bool = False


class StopNoted(Event, frozen=True):
    """A cancellation came too late for the attempt, but no further one starts by itself."""


class Revised(Event, frozen=True):
    """New content replaced the old, and voided any approval."""

    content_id: int
    digest: str
    size: int
    held: bool = False


class RecountOrdered(Event, frozen=True):
    """A person asked for a sweep now. With `then_retry`, a count of zero lets the email go again."""

    then_retry: bool = False


class RetryOrdered(Event, frozen=True):
    """A person ordered another try."""

    despite_expiry: bool = False


class ResendOrdered(Event, frozen=True):
    """A person ordered a new email with this content, under the new `mark`."""

    mark: str
    only: tuple[int, ...] = ()


class DeliveryReported(Event, frozen=True):
    """A bounce, complaint or webhook about one recipient."""

    recipient: int
    kind: ReportKind
    source: str
    status: str | None = None


class Erased(Event, frozen=True):
    """The email's key, content and notes were deleted."""

    cause: Literal["request", "retention", "recovery"]


class IntentRecovered(Event, frozen=True):
    """A key that a restored database had forgotten. Only its mark is known."""

    mark: str
    channel: str


class AttemptRecovered(Event, frozen=True):
    """An attempt that a restored database had forgotten. Its outcome is unknown."""

    attempt: int
    account: str
    policy: Policy
    started_at: datetime
    witnessed: str  # names the witness's record, so that it is merged once
    refused: dict[int, int] = {}
    suppressed: tuple[int, ...] = ()
    recipient_marks: tuple[str, ...] = ()  # of a raw message, as the witness has them


# An email's stream: events that take no version and change no state.


class IntentRepeated(Event, frozen=True):
    """The key came again, with the same content."""


class IntentConflicted(Event, frozen=True):
    """The key came again with other content, which is kept and not sent."""

    content_id: int
    digest: str


class Requested(Event, frozen=True):
    """A person asked for an action. A worker answers it."""

    action: Action
    login: str
    request_mark: str | None = None
    digest: str | None = None
    version: int | None = None
    content_id: int | None = None  # revise: the new content, with its digest and size
    new_digest: str | None = None
    size: int | None = None
    base_digest: str | None = None  # revise: the content from which omitted fields were taken
    resend_mark: str | None = None
    only_refused: bool = False
    people: int | None = None  # revise: how many recipients the new content has
    people_digest: str | None = None  # revise: of their entries, in the order that gives them their places


# Streams of their own.


class Refused(Event, frozen=True):
    """An insert into `intents` or `requests` was bad input."""

    view: Literal["intents", "requests"]
    cause: str
    producer: str | None = None


class Paused(Event, frozen=True):
    """Sending stops for a scope: `all`, `account:NAME`, `channel:NAME`, or `restore`."""

    scope: str
    login: str


class Resumed(Event, frozen=True):
    """A pause was lifted."""

    scope: str
    login: str


class AccountWaiting(Event, frozen=True):
    """An account is at fault, and only probes until it recovers."""

    account: str
    cause: str


class AccountResumed(Event, frozen=True):
    """A waiting account works again."""

    account: str


class Suppressed(Event, frozen=True):
    """An address, known here by its keyed digest, gets no more mail."""

    address_mark: str
    cause: str
    login: str


class SuppressionLifted(Event, frozen=True):
    """A suppressed address may get mail again."""

    address_mark: str
    login: str


class TokenRevoked(Event, frozen=True):
    """A token for the page and the API stopped working."""

    name: str
    fingerprint: str
    login: str


class TracesErased(Event, frozen=True):
    """Refusals and notes outside any email's stream were deleted."""

    rows: int
    cause: Literal["request", "retention"]


TYPE_OF: dict[type[Event], str] = {
    kind: re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower() for kind in Event.__subclasses__()
}
_DECODERS = {name: msgspec.json.Decoder(kind).decode for kind, name in TYPE_OF.items()}


def decode_event(type_name: str, data: str | bytes | msgspec.Raw) -> Event:
    return _DECODERS[type_name](data)
