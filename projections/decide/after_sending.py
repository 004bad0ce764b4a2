"""Decisions after the sending: delivery reports, erasure, and what a restored database forgot."""

from datetime import datetime
from typing import Literal, get_args

from msgspec.structs import replace

from projections import events as ev
from projections.decide.sending import continuation_mark
from projections.decide.unknowns import follow_unknown, found, review
from projections.email import FINAL, SENT, Email
from projections.evolve import evolve

_WEIGHT = {kind: weight for weight, kind in enumerate(get_args(ev.ReportKind))}


def report_delivery(email: Email, now: datetime, *, report: ev.DeliveryReported) -> list[ev.Event]:
    """Reports repeat and come in any order, so one counts only if it outweighs what is known."""
    known = email.reports.get(report.recipient)
    if not email.may_have_gone or (known is not None and _WEIGHT[known] >= _WEIGHT[report.kind]):
        return []
    return [report, *prove_acceptance(email, now)]


def prove_acceptance(email: Email, now: datetime, *, provider_ref: str | None = None) -> list[ev.Event]:
    """The provider told of the message, so it had it. That weighs as much as one hit."""
    if email.state in SENT or email.review == "duplicate" or email.policy is None or not email.may_have_gone:
        return []
    if email.policy.on_unknown != "review" and not email.attempts_differ:
        return [ev.Settled("report", email.policy.on_unknown, provider_ref)]
    if email.current is not None or email.state == "cancelled" or email.review == "found":
        return []
    return [found(email, "the provider reported on it, so it was accepted")]


def erase(
    email: Email, now: datetime, *, cause: Literal["request", "retention", "recovery"]
) -> list[ev.Event]:
    return [ev.Erased(cause)] if email.state in FINAL and not email.erased else []


def recover_attempt(
    email: Email,
    now: datetime,
    *,
    account: str,
    policy: ev.Policy,
    started_at: datetime,
    witnessed: str,
    only: tuple[int, ...] | None = None,
    refused: dict[int, int] | None = None,
    suppressed: tuple[int, ...] = (),
    handed_on: tuple[int, ...] = (),
    recipient_marks: tuple[str, ...] = (),
) -> list[ev.Event]:
    """Records an attempt that a restored database forgot, and the continuation that began with it."""
    events: list[ev.Event] = []
    accounted_for = set(only or ())
    can_continue = email.content_id is not None and not (email.accepted_by or email.state == "cancelled")
    if (
        handed_on
        and can_continue
        and (mark := continuation_mark(email.mark, handed_on)) not in email.continued
    ):
        events.append(ev.Continued(mark, handed_on, only or (), email.expires_at))
        accounted_for.update(handed_on)
    everyone = email.only or (range(max(accounted_for) + 1) if events else None)
    if only is not None and (everyone is None or not accounted_for.issuperset(everyone)):
        # Someone was handed on to a continuation that cannot be made again, so a copy must not close the email.
        policy = replace(policy, on_unknown="review")
    recovered = ev.AttemptRecovered(
        email.attempts + 1, account, policy, started_at, witnessed, refused or {}, suppressed, recipient_marks
    )
    events.append(recovered)
    if email.accepted_by:
        return events
    if email.state == "cancelled" or email.erased:  # a person has closed it, and that stands
        return [*events, ev.Cancelled(may_have_been_sent=True)]
    return [*events, follow_unknown(evolve(email, recovered, now), now)]


def refuse_spent_retry(email: Email, now: datetime, *, request_id: int, requested_by: str) -> list[ev.Event]:
    """The backup has the order as unanswered, and the recovered attempt may be the one that it asked for."""
    detail = "a restored database forgot an attempt, which may have been this one: look again"
    return [ev.RequestAnswered(request_id, "retry", False, detail, requested_by)]


def could_have_gone_unseen(email: Email, now: datetime) -> bool:
    """Whether, with no witness to ask, a forgotten attempt must be assumed."""
    if email.state in FINAL or (email.state == "review" and email.may_have_gone):
        return False
    return email.attempts > 0 or email.due_at <= now or email.claimed_at is not None


def recover_cancellation(email: Email, now: datetime) -> list[ev.Event]:
    """Also precedes a forgotten erasure, since only a finished email was ever erased."""
    if email.state in FINAL:
        return []
    if email.current is None:
        return [ev.Cancelled(email.may_have_gone)]
    # The backup caught it in the middle of an attempt, whose reply is lost.
    return [ev.LeaseExpired(email.owner or "", email.current.number), ev.Cancelled(may_have_been_sent=True)]


def recover_stop(email: Email, now: datetime) -> list[ev.Event]:
    """The cancellation had come too late, so there was an attempt, whether or not it is known here."""
    if email.state in FINAL or email.stopped:
        return []
    if not email.may_have_gone:
        return [ev.Cancelled(may_have_been_sent=True)]
    if email.current is None and (email.permit is not None or email.retry_after_count):
        return [ev.StopNoted(), review(email, now, "stopped", "a cancellation stopped the repeat")]
    return [ev.StopNoted()]


def recover_revision(email: Email, now: datetime) -> list[ev.Event]:
    """The new content is lost, and a person had withdrawn the old."""
    if email.state == "sending":
        return recover_stop(email, now)
    if email.state not in ("prepared", "claimed", "review") or email.may_have_gone:
        return []
    return [review(email, now, "not_sent", "a restored database forgot its revision")]
