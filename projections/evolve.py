"""The fold: an email's state from its versioned events. It refuses nothing and decides nothing."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from projections import events as ev
from projections.email import SENT, Attempt, Delivery, Email

Changes = dict[str, Any]
E = TypeVar("E", bound=ev.Event)
_RULES: dict[type[ev.Event], Callable[[Email, Any, datetime], Changes]] = {}

_UNCLAIMED: Changes = {"owner": None, "claim": None}
_NO_SWEEP: Changes = {"sweep_at": None, "sweep_owed_since": None, "retry_after_count": False}
_NO_PERMIT: Changes = {"permit": None, "permit_until": None}
_CLOSED: Changes = {**_UNCLAIMED, **_NO_SWEEP, **_NO_PERMIT, "review": None, "review_at": None}
_FRESH_TRIES: Changes = {
    "retries": 0,
    "account_faults": 0,
    "refused_by_fallback": None,
    "suspicion": 0,
    "recipient_wait_since": None,
    "stopped": False,
}
_DELIVERY_OF: dict[ev.ReportKind, Delivery] = {  # the first that any recipient has speaks for the email
    "complaint": "complained",
    "hard_bounce": "bounced",
    "soft_bounce": "bounced",
    "delayed": "delayed",
    "delivered": "delivered",
}


def begin(email_id: int, event: ev.Event, at: datetime) -> Email:
    """The state after version 1."""
    if isinstance(event, ev.IntentRecorded):
        return Email(
            email_id, 1, "held" if event.held else "prepared", event.mark, event.channel, at, at,
            due_at=max(at, event.send_at) if event.send_at else at,
            content_id=event.content_id, digest=event.digest, size=event.size, expires_at=event.expires_at,
            follows=event.follows, resend_of=event.resend_of, needs_approval=event.held,
            only=event.only, continues=event.continues, recipient_marks=event.recipient_marks,
            approved_digest=event.digest if event.continues else None,  # its content was cleared to go
        )  # fmt: skip
    if isinstance(event, ev.IntentRecovered):
        return Email(
            email_id, 1, "review", event.mark, event.channel, at, at, at, review="stopped", review_at=at
        )
    raise ValueError(f"email {email_id} begins with {ev.TYPE_OF[type(event)]}")


def evolve(email: Email, event: ev.Event, at: datetime) -> Email:
    changes = _RULES[type(event)](email, event, at)
    version = email.version + 1
    if changes.get("state", email.state) != email.state:
        changes["seen_since"] = version
    return replace(email, version=version, updated_at=at, **changes)


def fold(email_id: int, history: Iterable[tuple[ev.Event, datetime]]) -> Email:
    """`history` is the email's versioned events with their times, in order."""
    remaining = iter(history)
    email = begin(email_id, *next(remaining))
    for event, at in remaining:
        email = evolve(email, event, at)
    return email


def _rule(kind: type[E]) -> Callable[[Callable[[Email, E, datetime], Changes]], None]:
    return lambda rule: _RULES.__setitem__(kind, rule)


def _back_in_line(email: Email) -> Changes:
    return {"state": "unknown" if email.unknown_attempts else "prepared", **_UNCLAIMED}


def _without(attempts: tuple[Attempt, ...], number: int | None) -> tuple[Attempt, ...]:
    return attempts and tuple(attempt for attempt in attempts if attempt.number != number)


def _became_unknown(email: Email, attempt: Attempt, cause: str) -> Changes:
    return {
        **_CLOSED,
        "state": "unknown",
        "cause": cause,
        "current": None,
        "unknown_attempts": (*email.unknown_attempts, attempt),
    }


def _sent(email: Email, attempt: Attempt | None, event: ev.AttemptAccepted | ev.Settled) -> Changes:
    unanswered = email.unanswered
    if email.current is not None and (email.current is not attempt or isinstance(event, ev.Settled)):
        unanswered += (email.current,)
    partial = email.continued or (attempt and (attempt.refused or attempt.suppressed))
    return {
        **_CLOSED,
        "state": "partial" if partial else "accepted",
        "cause": "",
        "sent": attempt,
        "current": None,
        "unknown_attempts": (),
        "unanswered": unanswered,
        "provider_ref": event.provider_ref or email.provider_ref,
        "provider_message_id": event.provider_message_id or email.provider_message_id,
        "thread_id": event.thread_id or email.thread_id,
    }


@_rule(ev.Claimed)
def _claimed(email: Email, event: ev.Claimed, at: datetime) -> Changes:
    return {
        "state": "claimed",
        "owner": event.owner,
        "claim": event.claim,
        "claimed_at": at,
        "dated_at": email.dated_at if email.unknown_attempts and email.dated_at else at,
    }


@_rule(ev.Released)
def _released(email: Email, event: ev.Released, at: datetime) -> Changes:
    return {**_back_in_line(email), "due_at": event.due_at or email.due_at}


@_rule(ev.Continued)
def _continued(email: Email, event: ev.Continued, at: datetime) -> Changes:
    return {"only": event.kept, "continued": (*email.continued, event.mark)}


@_rule(ev.AttemptStarted)
def _attempt_started(email: Email, event: ev.AttemptStarted, at: datetime) -> Changes:
    return {
        "state": "sending",
        "cause": "",
        "reply_version": email.version + 1 if event.refused else None,
        "attempts": event.attempt,
        "first_attempt_at": email.first_attempt_at or at,
        "policy": event.policy,
        "current": Attempt(
            event.attempt, event.account, at, event.permit,
            event.refused, event.suppressed, event.audit_refused, event.fingerprint, email.claim,
        ),
    }  # fmt: skip


@_rule(ev.AttemptAccepted)
def _attempt_accepted(email: Email, event: ev.AttemptAccepted, at: datetime) -> Changes:
    attempt = email.awaited_attempt(event.attempt)
    if email.state in SENT or email.review == "duplicate":
        changes: Changes = {"provider_ref": email.provider_ref or event.provider_ref}
    else:
        changes = _sent(email, attempt, event)
        if attempt is None or not attempt.refused:
            changes["reply_version"] = email.version + 1
        if attempt is None or attempt.permit is None:
            changes["policy"] = None  # the usual end: nothing is left to decide, so keep the row small
    changes["unanswered"] = _without(changes.get("unanswered", email.unanswered), event.attempt)
    changes["accepted_by"] = "reply"
    return changes


@_rule(ev.NotAccepted)
def _not_accepted(email: Email, event: ev.NotAccepted, at: datetime) -> Changes:
    told: Changes = {"cause": event.cause, "reply_version": email.version + 1}
    if event.fault == "account":
        told["account_fault_at"] = at
    if event.fault == "fallback":
        told["refused_by_fallback"] = event.account
    if event.fault == "recipient_wait":
        told["recipient_wait_since"] = email.recipient_wait_since or at
    if event.attempt is None or (email.current is not None and email.current.number == event.attempt):
        return {**told, **_back_in_line(email), "current": None}
    late: Changes = {"unanswered": _without(email.unanswered, event.attempt)}
    if email.hits or email.reports or email.accepted_by or email.state == "cancelled":
        return late  # a copy or a person's decision outweighs the refusal
    late["unknown_attempts"] = _without(email.unknown_attempts, event.attempt)
    if late["unknown_attempts"]:
        return late
    if email.owner is not None:
        return {**late, **_NO_PERMIT}
    return {**late, **told, **_CLOSED, "state": "prepared"}


@_rule(ev.AttemptUnknown)
def _attempt_unknown(email: Email, event: ev.AttemptUnknown, at: datetime) -> Changes:
    if email.current is None or email.current.number != event.attempt:
        return {"unanswered": _without(email.unanswered, event.attempt)}
    return _became_unknown(email, email.current, event.cause)


@_rule(ev.LeaseExpired)
def _lease_expired(email: Email, event: ev.LeaseExpired, at: datetime) -> Changes:
    if email.current is None:
        return {**_back_in_line(email), "suspicion": email.suspicion + event.suspicion}
    changes = _became_unknown(email, email.current, "the daemon went silent during the attempt")
    return {**changes, "unanswered": (*email.unanswered, email.current)}


@_rule(ev.AttemptRecovered)
def _attempt_recovered(email: Email, event: ev.AttemptRecovered, at: datetime) -> Changes:
    changes: Changes = {
        "attempts": event.attempt,
        "first_attempt_at": email.first_attempt_at or event.started_at,
    }
    if email.accepted_by:
        return changes
    if email.current is not None:
        email = replace(email, unknown_attempts=(*email.unknown_attempts, email.current))
    attempt = Attempt(event.attempt, event.account, event.started_at, None, event.refused, event.suppressed)
    changes |= _became_unknown(email, attempt, "a restored database forgot the attempt")
    # Whether the extra send was spent is forgotten too.
    return {**changes, "policy": event.policy, "extra_send_used": True, "recovered": True}


@_rule(ev.RetryScheduled)
def _retry_scheduled(email: Email, event: ev.RetryScheduled, at: datetime) -> Changes:
    return {
        "due_at": event.due_at,
        "retries": email.retries + (event.spends == "retry"),
        "account_faults": email.account_faults + (event.spends == "account_fault"),
    }


@_rule(ev.RepeatPermitted)
def _repeat_permitted(email: Email, event: ev.RepeatPermitted, at: datetime) -> Changes:
    return {
        **_CLOSED,
        "state": "unknown",
        "permit": event.permit,
        "permit_until": event.until,
        "due_at": event.due_at,
        "extra_send_used": email.extra_send_used or event.permit != "idempotent",
    }


@_rule(ev.SweepScheduled)
def _sweep_scheduled(email: Email, event: ev.SweepScheduled, at: datetime) -> Changes:
    return {"sweep_at": event.due_at, "sweep_owed_since": event.due_at, "sweeps": 0, "hits": None}


@_rule(ev.Swept)
def _swept(email: Email, event: ev.Swept, at: datetime) -> Changes:
    changes: Changes = {"sweep_at": event.next_at, "uncountable": event.hopeless}
    if event.scheduled or event.next_at is None:
        changes |= {"sweeps": email.sweeps + event.scheduled, "sweep_owed_since": event.next_at}
    if event.hits is not None and event.hits != email.hits:
        changes |= {"hits": event.hits, "seen_since": email.version + 1}
    return changes


@_rule(ev.Settled)
def _settled(email: Email, event: ev.Settled, at: datetime) -> Changes:
    how = {"accepted_by": email.accepted_by or event.by, "counted_in": event.source}
    return {**_sent(email, email.last_attempt, event), **how}


@_rule(ev.Contradicted)
def _contradicted(email: Email, event: ev.Contradicted, at: datetime) -> Changes:
    """Which attempt it was is not known, if there was one at all, so this one has no number."""
    started_at = email.first_attempt_at or email.created_at
    return {
        **_became_unknown(email, Attempt(0, event.account, started_at), ""),
        "policy": event.policy,
        "first_attempt_at": started_at,
        "provider_ref": event.provider_ref,
    }


@_rule(ev.Identified)
def _identified(email: Email, event: ev.Identified, at: datetime) -> Changes:
    return {
        "provider_ref": event.provider_ref or email.provider_ref,
        "provider_message_id": event.provider_message_id or email.provider_message_id,
    }


@_rule(ev.ReviewOpened)
def _review_opened(email: Email, event: ev.ReviewOpened, at: datetime) -> Changes:
    return {
        **_CLOSED,
        "state": "review",
        "review": event.reason,
        "review_at": at,
        "cause": event.cause,
        "sweep_at": event.sweep_at,
        "seen_since": email.version + 1,
    }


@_rule(ev.Rejected)
def _rejected(email: Email, event: ev.Rejected, at: datetime) -> Changes:
    return {**_CLOSED, "state": "rejected", "cause": event.cause}


@_rule(ev.Expired)
def _expired(email: Email, event: ev.Expired, at: datetime) -> Changes:
    return {**_CLOSED, "state": "expired", "cause": "", "reply_version": None}


@_rule(ev.Held)
def _held(email: Email, event: ev.Held, at: datetime) -> Changes:
    unapproved = {"needs_approval": True, "approved_digest": None, "approval_expires_at": None}
    return {**_CLOSED, **unapproved, "state": "held", "cause": event.cause, "reply_version": None}


@_rule(ev.Approved)
def _approved(email: Email, event: ev.Approved, at: datetime) -> Changes:
    return {
        "state": "prepared",
        "cause": "",
        "due_at": max(at, email.due_at),
        "approved_digest": event.digest,
        "approval_expires_at": event.expires_at,
    }


@_rule(ev.Cancelled)
def _cancelled(email: Email, event: ev.Cancelled, at: datetime) -> Changes:
    cause = "may have been sent" if event.may_have_been_sent else "nothing was sent"
    return {**_CLOSED, "state": "cancelled", "cause": cause, "reply_version": None}


@_rule(ev.StopNoted)
def _stop_noted(email: Email, event: ev.StopNoted, at: datetime) -> Changes:
    return {"stopped": True}


@_rule(ev.Revised)
def _revised(email: Email, event: ev.Revised, at: datetime) -> Changes:
    return {
        **_CLOSED,
        **_FRESH_TRIES,
        "state": "held" if event.held else "prepared",
        "cause": "",
        "reply_version": None,
        "seen_since": email.version + 1,
        "content_id": event.content_id,
        "digest": event.digest,
        "size": event.size,
        "due_at": at if email.claimed_at else max(at, email.due_at),  # keeps send_at, drops any backoff
        "needs_approval": event.held,
        "approved_digest": None,
        "approval_expires_at": None,
    }


@_rule(ev.RecountOrdered)
def _recount_ordered(email: Email, event: ev.RecountOrdered, at: datetime) -> Changes:
    if not event.then_retry:
        return {"sweep_at": at}
    return {**_CLOSED, "state": "unknown", "sweep_at": at, "sweep_owed_since": at, "retry_after_count": True}


@_rule(ev.RetryOrdered)
def _retry_ordered(email: Email, event: ev.RetryOrdered, at: datetime) -> Changes:
    changes = {**_FRESH_TRIES, "due_at": at, "approval_expires_at": None}
    if event.despite_expiry:
        changes["expires_at"] = None
    if email.state in ("cancelled", "expired"):
        changes["cause"] = ""
    return changes if email.unknown_attempts else {**changes, **_CLOSED, "state": "prepared"}


@_rule(ev.DeliveryReported)
def _delivery_reported(email: Email, event: ev.DeliveryReported, at: datetime) -> Changes:
    reports = {**email.reports, event.recipient: event.kind}
    delivery = next(delivery for kind, delivery in _DELIVERY_OF.items() if kind in reports.values())
    return {"reports": reports, "delivery": delivery, "seen_since": email.version + 1}


@_rule(ev.Erased)
def _erased(email: Email, event: ev.Erased, at: datetime) -> Changes:
    return {"erased": True, "content_id": None, "reply_version": None}


@_rule(ev.RequestAnswered)
def _request_answered(email: Email, event: ev.RequestAnswered, at: datetime) -> Changes:
    return {}


@_rule(ev.ResendOrdered)
def _resend_ordered(email: Email, event: ev.ResendOrdered, at: datetime) -> Changes:
    return {"seen_since": email.version + 1}
