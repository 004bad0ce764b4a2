"""Ends one account's claims: records what became of each job, and frees what it held."""

import random
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from daemon.ledger.ledger import storable
from daemon.sending.budget import Budget
from daemon.sending.committer import Committer
from daemon.sending.jobs import Job
from projections.decide import sending
from projections.email import Email
from projections.outcomes import Accepted, NotAccepted, Outcome


class Results:
    def __init__(self, committer: Committer, account: str, budget: Budget) -> None:
        self._committer = committer
        self._account = account
        self._budget = budget

    def release(self, job: Job, cause: str, wait_seconds: float = 0) -> None:
        """Gives the claim back, with nothing tried."""
        self._free(job, submitted=())
        decision = partial(sending.release, claim=job.email.claim, cause=cause, wait_seconds=wait_seconds)
        self._committer.finish(job.email, decision)

    def fail(self, job: Job, outcome: NotAccepted) -> None:
        """Records a refusal that came before any attempt."""
        self._free(job, submitted=())
        known = sending.Circumstances(self._account, job.policy, random.random())
        decision = partial(sending.fail_before_attempt, claim=job.email.claim, outcome=outcome, known=known)
        self._committer.finish(job.email, decision, outcome.reply, outcome.dead)

    def record(self, job: Job, attempting: Email, outcome: Outcome) -> None:
        """Records an attempt's outcome."""
        self._free(job, submitted=() if isinstance(outcome, NotAccepted) else job.envelope)
        if isinstance(outcome, Accepted):
            outcome = _storable(outcome)
        claim, known = attempting.claim, sending.Circumstances(self._account, job.policy, random.random())
        self._committer.finish(
            attempting,
            lambda email, now: sending.record_outcome(email, now, claim, outcome, known),
            outcome.reply,
            job.dead,
        )

    def _free(self, job: Job, submitted: Sequence[str]) -> None:
        job.encoded = None
        self._committer.admission.release(job.email)
        if job.charge or not submitted:
            unreached = job.charge - self._budget.charge_for(submitted)
            self._budget.give_back(job.email.channel, int(not submitted), unreached)


def _storable(accepted: Accepted) -> Accepted:
    """An id that Postgres would not take must not keep an acceptance from being recorded."""
    for name in ("provider_ref", "provider_message_id", "thread_id"):
        text = getattr(accepted, name)
        if text and not (len(text) <= 500 and text.isprintable()):
            accepted = replace(accepted, **{name: storable(text)[:500]})
    return accepted
