"""Holds one email's history to the guarantee.

These rules share nothing with the fold or with `decide`, only the catalogue of events, so that a fault
there shows here. A submission is *live* from its start until the provider is known to have refused it.

Each recipient is carried by exactly one email at a time, so the rules for an email hold for each of its
recipients. A handover splits them, and links.py checks that the other part arrived in a continuation.
It also checks that no two parts of a split raw message reached the same person.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct

from daemon.audit.proofs.lines import EventLine
from projections import events as ev

FORMAT_1_WINDOW_SECONDS = 86400  # its events name no window, and Resend's was the only one
_UNVERSIONED = frozenset({"intent_repeated", "intent_conflicted", "requested"})
_BEGINNINGS = frozenset({"intent_recorded", "intent_recovered"})
_TYPES = frozenset(ev.TYPE_OF.values())


class Breach(Exception):
    pass


class Repeat(Struct, omit_defaults=True):
    """A reason why an email may have gone twice."""

    email_id: int
    mark: str
    position: int
    exception: ev.Permit | Literal["resend", "resend_ordered", "restore", "copies"]
    ordered_by: str | None = None
    login: str | None = None


class AskedAction(Struct):
    action: str
    actor: str
    login: str
    people: int | None = None  # of a revision


class Submission(Struct, gc=False):
    account: str
    at: str
    fingerprint: str | None
    repeat: Repeat | None
    refused: dict[int, int]
    suppressed: tuple[int, ...]


class Handover(Struct):
    """Recipients, by their places in the content, who were passed to a continuation."""

    mark: str
    position: int
    places: frozenset[int]


class Standing(Struct):
    """A permit that was given on good grounds."""

    kind: ev.Permit
    until: datetime
    order: AskedAction | None
    used_by: int | None = None


class History:
    # Most emails change few of these, and a million histories are begun.
    version = attempts = position = 0
    mark = ""
    digest: str | None = None
    held = claimed = known_sent = counted_none = extra_send_given = False
    ended: str | None = None
    in_flight: int | None = None
    policy: ev.Policy | None = None
    permit: Standing | None = None
    granted: AskedAction | None = None  # the request whose effects come next
    retry_order: AskedAction | None = None
    others: tuple[Repeat, ...] = ()
    resend_of: int | None = None
    continues: int | None = None
    people: int | None = None  # how many recipients its content has, where the events say
    given: frozenset[int] | None = None  # the recipients that it began with; None: all
    carried: frozenset[int] | None = None  # and those that it has not handed on
    recipient_marks: tuple[str, ...] = ()  # of a raw message, by place
    forgotten: tuple[tuple[ev.AttemptRecovered, Repeat], ...] = ()
    handovers: tuple[Handover, ...] = ()
    handing: ev.Continued | None = None  # until its attempt, which must come next
    resends: tuple[tuple[ev.ResendOrdered, Repeat], ...] = ()

    def __init__(self, email_id: int) -> None:
        self.email_id = email_id
        self.live: dict[int, Submission] = {}
        self.requests: dict[int, AskedAction] = {}

    def take(self, line: EventLine) -> None:
        """Raises Breach."""
        kind = line.type or ""
        if kind in _UNVERSIONED:
            if line.version is not None or not self.version:
                raise Breach(f"{kind} is out of place")
        elif line.version != self.version + 1:
            raise Breach(f"version {line.version} follows version {self.version}")
        elif (kind in _BEGINNINGS) == bool(self.version):
            raise Breach(f"{kind} cannot be version {line.version}")
        else:
            self.version += 1
            if self.handing and kind not in ("attempt_started", "attempt_recovered"):
                raise Breach("recipients were handed on without an attempt")
        if kind == "claimed":
            self.claimed = True
        elif rule := _RULES.get(kind):
            rule(self, ev.decode_event(kind, line.data), line)
        elif kind not in _TYPES:
            raise Breach("its type is not in the catalogue")

    def repeats(self) -> Iterable[Repeat]:
        if len(self.live) < 2:
            return self.others
        return [*(s.repeat for s in self.live.values() if s.repeat), *self.others]

    @property
    def went(self) -> bool:
        """Whether it may have reached anyone."""
        return self.known_sent or bool(self.live)

    @property
    def dropped_recipients(self) -> bool:
        """Whether it went without people who were refused only for now, as format 1 allowed."""
        return self.known_sent and any(
            400 <= code < 500 for submission in self.live.values() for code in submission.refused.values()
        )

    def reached(self) -> Iterator[tuple[str, Repeat | None]]:
        """The mark of each person whom this raw message may have reached, and the restore if it forgot that."""
        forgotten = {event.attempt for event, _ in self.forgotten}
        for number, submission in self.live.items():
            if number not in forgotten:
                yield from (
                    (mark, None) for mark in _marks_of(submission, self.recipient_marks, self.carried)
                )
        for event, repeat in self.forgotten:
            yield from ((mark, repeat) for mark in _marks_of(event, event.recipient_marks, self.carried))

    def doubling_resends(self) -> Iterator[tuple[str, Repeat]]:
        """The marks of the resends that name someone whom this email, or its continuation, may have reached."""
        for order, repeat in self.resends:
            if order.only:
                doubles = any(set(order.only) - {*s.refused, *s.suppressed} for s in self.live.values())
            else:
                doubles = self.went or bool(self.handovers)
            if doubles:
                yield order.mark, repeat

    def _repeat(self, line: EventLine, exception: Any, order: AskedAction | None = None) -> Repeat:
        who = (order.actor, order.login) if order else (None, None)
        return Repeat(self.email_id, self.mark, line.position, exception, *who)

    def _ordered(self, action: str) -> AskedAction:
        order, self.granted = self.granted, None
        if order is None or order.action != action:
            raise Breach(f"no request to {action} was granted")
        return order

    def intent_recorded(self, event: ev.IntentRecorded, line: EventLine) -> None:
        self.mark, self.digest, self.held = event.mark, event.digest, event.held
        self.position, self.resend_of, self.continues = line.position, event.resend_of, event.continues
        self.people, self.recipient_marks = event.people, event.recipient_marks
        if event.recipient_marks and len(set(event.recipient_marks)) != (event.people or 1):
            raise Breach("its recipients do not each have a mark of their own")
        if (event.continues is not None) != bool(event.only):
            raise Breach("a continuation, and no other email, must name the recipients that it carries")
        if event.only:
            self.given = self.carried = frozenset(event.only)

    def continued(self, event: ev.Continued, line: EventLine) -> None:
        places, kept = frozenset(event.places), frozenset(event.kept)
        if not places or places & kept:
            raise Breach("a recipient was both kept and handed on, or nobody was handed on")
        if self.carried is not None and not places | kept <= self.carried:
            raise Breach("it names a recipient whom this email does not carry")
        self.handovers += (Handover(event.mark, line.position, places),)
        self.handing = event

    def _hand_over(self, event: ev.Continued) -> None:
        if self.live:
            raise Breach("recipients were handed on although an earlier attempt may have reached them")
        named = {*event.places, *event.kept}
        if named != (self.carried or set(range(self.people or len(named)))):
            raise Breach("a recipient was neither kept nor handed on")
        self.carried, self.handing = frozenset(event.kept), None

    def intent_recovered(self, event: ev.IntentRecovered, line: EventLine) -> None:
        self.mark = event.mark

    def attempt_started(self, event: ev.AttemptStarted, line: EventLine) -> None:
        if self.known_sent:
            raise Breach("an attempt started after the email was accepted")
        if self.ended:
            raise Breach(f"an attempt started after the email was {self.ended}")
        if self.held:
            raise Breach("an attempt started without an approval of its content")
        if self.in_flight is not None:
            raise Breach(f"an attempt started while attempt {self.in_flight} had no outcome")
        if not self.claimed or event.attempt != self.attempts + 1:
            raise Breach("an attempt started without a claim or a number of its own")
        if self.handing:
            self._hand_over(self.handing)
        repeat = self._permitted(event, line) if self.live else None
        self.live[event.attempt] = Submission(
            event.account, line.at, event.fingerprint, repeat, event.refused, event.suppressed
        )
        self.attempts = self.in_flight = event.attempt
        self.policy, self.claimed, self.counted_none, self.retry_order = event.policy, False, False, None

    def _permitted(self, event: ev.AttemptStarted, line: EventLine) -> Repeat:
        permit, at, earlier = self.permit, datetime.fromisoformat(line.at), self.live.values()
        if permit is None or permit.kind != event.permit or permit.used_by in self.live:
            raise Breach(f"attempt {event.attempt} has no permit, and an earlier one may have been accepted")
        if at > permit.until:
            raise Breach("the permit had run out")
        if all(submission.account != event.account for submission in earlier):
            raise Breach("the repeat went through another account")
        if permit.kind == "idempotent":
            if event.fingerprint is None or any(s.fingerprint != event.fingerprint for s in earlier):
                raise Breach("the idempotent repeat is not the identical request")
            window = timedelta(seconds=event.policy.idempotency_seconds or FORMAT_1_WINDOW_SECONDS)
            if any(at - datetime.fromisoformat(s.at) >= window for s in earlier):
                raise Breach("the idempotent repeat is outside the provider's window")
        permit.used_by = event.attempt
        return self._repeat(line, permit.kind, permit.order)

    def repeat_permitted(self, event: ev.RepeatPermitted, line: EventLine) -> None:
        order = None
        if self.policy is None:
            raise Breach("a repeat was permitted before any attempt")
        if event.permit == "ordered":
            order, self.retry_order = self.retry_order, None
            if order is None:
                raise Breach("no person ordered the repeat")
        elif event.permit == "idempotent":
            if self.policy.on_unknown == "review":
                raise Breach("the policy `review` allows no idempotent repeat")
        elif self.policy.on_unknown != "at_least_once":
            raise Breach(f"the attempt's policy was `{self.policy.on_unknown}`, not `at_least_once`")
        elif self.extra_send_given:
            raise Breach("`at_least_once` allows one more send, and this is the second")
        elif self.policy.mailbox and not self.counted_none:
            raise Breach("`at_least_once` sends again only after a count of zero")
        else:
            self.extra_send_given = True
        self.permit = Standing(event.permit, event.until, order)

    def attempt_recovered(self, event: ev.AttemptRecovered, line: EventLine) -> None:
        at = event.started_at.isoformat()
        self.live[event.attempt] = Submission(
            event.account, at, None, self._repeat(line, "restore"), event.refused, event.suppressed
        )
        self.forgotten += ((event, self._repeat(line, "restore")),)
        if self.handing:  # the witness tells what happened, and the ledger may not know what led to it
            self.carried, self.handing = frozenset(self.handing.kept), None
        self.attempts, self.policy = event.attempt, event.policy
        self.in_flight = self.ended = self.permit = None
        self.held = False

    def contradicted(self, event: ev.Contradicted, line: EventLine) -> None:
        self.live[-1] = Submission(event.account, line.at, None, None, {}, ())  # it has no attempt's number
        self.policy, self.ended, self.claimed = event.policy, None, False

    def _outcome(self, attempt: int | None) -> None:
        if attempt is not None and not 0 < attempt <= self.attempts:
            raise Breach(f"attempt {attempt} has an outcome, and never started")
        if attempt == self.in_flight:
            self.in_flight = None

    def attempt_accepted(self, event: ev.AttemptAccepted, line: EventLine) -> None:
        self._outcome(event.attempt)
        self.known_sent = True

    def attempt_unknown(self, event: ev.AttemptUnknown | ev.LeaseExpired, line: EventLine) -> None:
        self._outcome(event.attempt)

    lease_expired = attempt_unknown

    def not_accepted(self, event: ev.NotAccepted, line: EventLine) -> None:
        self._outcome(event.attempt)
        self.live.pop(event.attempt or 0, None)

    def swept(self, event: ev.Swept, line: EventLine) -> None:
        self.counted_none = event.hits == 0
        if (event.hits or 0) > max(1, len(self.live)):
            self.others = (*(r for r in self.others if r.exception != "copies"), self._repeat(line, "copies"))

    def settled(self, event: ev.Settled, line: EventLine) -> None:
        if event.by == "person":
            self._ordered("mark_sent")
        self.known_sent = True

    def review_opened(self, event: ev.ReviewOpened, line: EventLine) -> None:
        self.permit = self.retry_order = None

    def requested(self, event: ev.Requested, line: EventLine) -> None:
        self.requests[line.id] = AskedAction(event.action, line.actor, event.login, event.people)

    def request_answered(self, event: ev.RequestAnswered, line: EventLine) -> None:
        order = self.requests.pop(event.request_id, None)
        if order is None or (order.action, order.actor) != (event.action, event.requested_by):
            raise Breach("it answers no waiting request for that action by that person")
        self.granted = order if event.granted else None

    def retry_ordered(self, event: ev.RetryOrdered, line: EventLine) -> None:
        self.retry_order = self._ordered("retry")
        if not self.went:
            self.ended = None

    def resend_ordered(self, event: ev.ResendOrdered, line: EventLine) -> None:
        order = self._ordered("resend")
        self.resends += ((event, self._repeat(line, "resend", order)),)

    def held_back(self, event: ev.Held, line: EventLine) -> None:
        self.held = True

    def approved(self, event: ev.Approved, line: EventLine) -> None:
        self._ordered("approve")
        self.held = event.digest != self.digest

    def revised(self, event: ev.Revised, line: EventLine) -> None:
        self.people = self._ordered("revise").people
        self._nothing_went("revised")
        if self.carried is not None:
            raise Breach("the email was revised after its recipients were split")
        self.digest, self.held, self.ended = event.digest, event.held, None

    def rejected(self, event: ev.Rejected | ev.Expired, line: EventLine) -> None:
        self._nothing_went(line.type)
        self.ended = line.type

    expired = rejected

    def cancelled(self, event: ev.Cancelled, line: EventLine) -> None:
        if not event.may_have_been_sent:
            self._nothing_went("cancelled as never sent")
        self.ended = "cancelled"

    def _nothing_went(self, verb: str | None) -> None:
        if self.live:
            raise Breach(f"the email was {verb} although it may have been accepted")


def _marks_of(
    attempt: Submission | ev.AttemptRecovered, marks: tuple[str, ...], carried: frozenset[int] | None
) -> Iterator[str]:
    left_out = {*attempt.refused, *attempt.suppressed}
    for place, mark in enumerate(marks):
        if place not in left_out and (carried is None or place in carried):
            yield mark


_RULES: dict[str, Callable[[History, Any, EventLine], None]] = {
    kind: rule for kind in _TYPES if callable(rule := getattr(History, kind, None))
} | {"held": History.held_back}
