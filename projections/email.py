"""An email's state, and the moves between states that the ledger allows."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from projections.events import Permit, Policy, ReportKind, ReviewReason

State = Literal[
    "held", "prepared", "claimed", "sending", "unknown", "review",
    "accepted", "partial", "rejected", "cancelled", "expired",
]  # fmt: skip
Delivery = Literal["delayed", "delivered", "bounced", "complained"]

SENT: frozenset[State] = frozenset({"accepted", "partial"})
FINAL: frozenset[State] = SENT | {"rejected", "cancelled", "expired"}
# An email with this much suspicion is handled apart from other suspects, and goes to review after another crash.
SUSPECT = 2

# What one decision may do. A pair that is missing here is a fault, and is never appended.
MOVES: dict[State, frozenset[State]] = {
    "held": frozenset({"prepared", "review", "cancelled", "expired"}),
    "prepared": frozenset({"claimed", "held", "review", "cancelled", "expired"}),
    "claimed": SENT
    | {"sending", "prepared", "held", "unknown", "review", "rejected", "cancelled", "expired"},
    "sending": SENT | {"prepared", "unknown", "review", "rejected", "cancelled"},
    "unknown": SENT | {"claimed", "prepared", "review", "rejected", "cancelled"},
    "review": SENT | {"prepared", "held", "unknown", "rejected", "cancelled"},
    "accepted": frozenset({"review"}),
    "partial": frozenset({"review"}),
    "rejected": frozenset({"prepared", "held", "review"}),
    "cancelled": SENT | {"prepared", "review"},
    "expired": frozenset({"prepared", "review"}),
}


class Attempt(Struct, frozen=True, omit_defaults=True, gc=False):
    number: int
    account: str
    started_at: datetime
    permit: Permit | None = None
    refused: dict[int, int] = {}
    suppressed: tuple[int, ...] = ()
    audit_refused: bool = False
    fingerprint: str | None = None
    claim: int | None = None

    @property
    def left_out(self) -> tuple[int, ...]:
        return (*self.refused, *self.suppressed)


class Email(Struct, frozen=True, omit_defaults=True, gc=False):
    id: int
    version: int
    state: State
    mark: str
    channel: str
    created_at: datetime
    updated_at: datetime
    due_at: datetime  # when it may next be claimed
    seen_since: int = 1  # a person who saw this version, or a later one, saw all that matters
    cause: str = ""  # why it is where it is, in words free of personal data
    reply_version: int | None = None  # the event whose note bears that out

    content_id: int | None = None
    digest: str | None = None
    size: int = 0
    expires_at: datetime | None = None
    follows: int | None = None
    resend_of: int | None = None
    erased: bool = False

    # A recipient is known by its place in the content's recipients, cc and bcc, from 0.
    only: tuple[int, ...] | None = None  # the recipients that this email carries; None: all
    continues: int | None = None  # of a continuation: the email that the producer inserted
    continued: tuple[str, ...] = ()  # the marks of its own continuations
    recipient_marks: tuple[str, ...] = ()  # of a raw message, by place. The witness keeps them

    needs_approval: bool = False
    approved_digest: str | None = None
    approval_expires_at: datetime | None = None

    owner: str | None = None
    claim: int | None = None
    claimed_at: datetime | None = None
    dated_at: datetime | None = None  # the Date header, which a repeat must not change

    attempts: int = 0
    first_attempt_at: datetime | None = None
    retries: int = 0
    account_faults: int = 0  # these two decide nothing, and are kept because format 1's rows hold them
    account_fault_at: datetime | None = None
    refused_by_fallback: str | None = None  # the account, which is not offered the email again
    suspicion: int = 0
    recipient_wait_since: datetime | None = None
    stopped: bool = False
    recovered: bool = False  # a restored database forgot part of its history

    policy: Policy | None = None
    current: Attempt | None = None
    unknown_attempts: tuple[Attempt, ...] = field(default=(), name="doubts")  # they may have been accepted
    unanswered: tuple[Attempt, ...] = ()  # their replies may still come
    permit: Permit | None = None
    permit_until: datetime | None = None
    extra_send_used: bool = False

    sweep_at: datetime | None = None
    sweep_owed_since: datetime | None = None  # when the scheduled sweep falls, or fell, due
    sweeps: int = 0
    hits: int | None = None
    uncountable: bool = False
    retry_after_count: bool = False
    review: ReviewReason | None = None
    review_at: datetime | None = None

    sent: Attempt | None = None
    accepted_by: Literal["reply", "count", "report", "person"] | None = None
    counted_in: str | None = None  # the source whose count settled it. None: the mailbox
    provider_ref: str | None = None
    provider_message_id: str | None = None
    thread_id: str | None = None
    reports: dict[int, ReportKind] = {}
    delivery: Delivery | None = None

    @property
    def may_have_gone(self) -> bool:
        return bool(self.current or self.unknown_attempts or self.accepted_by)

    @property
    def certainly_unsent(self) -> bool:
        return not self.may_have_gone and self.cause != "may have been sent" and self.review != "stopped"

    @property
    def contradicted(self) -> bool:
        """Whether the provider told of it while the ledger had it as not sent."""
        return any(attempt.number == 0 for attempt in self.unknown_attempts)

    @property
    def last_attempt(self) -> Attempt | None:
        """The attempt that was, or may have been, accepted."""
        return self.sent or self.current or (self.unknown_attempts[-1] if self.unknown_attempts else None)

    @property
    def attempts_differ(self) -> bool:
        """Whether the attempts that may have been accepted were for different recipients."""
        attempts = (*self.unknown_attempts, self.current)
        return len({frozenset(attempt.left_out) for attempt in attempts if attempt}) > 1

    @property
    def awaits_claim(self) -> bool:
        return self.state == "prepared" or (self.state == "unknown" and self.permit is not None)

    def attempt_of(self, claim: int | None) -> Attempt | None:
        """The attempt made under that claim, unless its reply is already recorded."""
        if self.current is not None and self.current.claim == claim:
            return self.current
        return next((attempt for attempt in self.unanswered if attempt.claim == claim), None)

    def awaited_attempt(self, number: int) -> Attempt | None:
        """That attempt, unless its reply is already recorded."""
        if self.current is not None and self.current.number == number:
            return self.current
        return next((attempt for attempt in self.unanswered if attempt.number == number), None)
