"""One connection's work: stage a job, commit attempt_started, pass the point of no return, record the outcome."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from daemon.providers.contract import Provider, Staged
from daemon.store.database import DATABASE_ERRORS, describe, monotonic
from daemon.store.ledger import storable
from daemon.workers.breaker import Breaker
from daemon.workers.committer import NEARBY_SECONDS, Committer
from daemon.workers.jobs import Encoder, Job
from daemon.workers.runtime import Bell, Runtime, log, where
from projections.decide import sending
from projections.email import Email
from projections.outcomes import Accepted, NotAccepted, Outcome, Unknown

HANG_UP_AFTER_SECONDS = 60
REST_SECONDS = 10  # for a connection that the server refuses while it serves our others


@dataclass
class Desk:
    """What one account's lanes share with its sender."""

    runtime: Runtime
    committer: Committer
    account: str
    provider: Provider[Any]
    encoder: Encoder
    breaker: Breaker = field(default_factory=Breaker)
    bell: Bell = field(default_factory=Bell)  # the sender's
    jobs: deque[Job] = field(default_factory=deque)
    idle: list[Bell] = field(default_factory=list)  # a stack, so that a warm connection is used first
    lanes: list["Lane"] = field(default_factory=list)
    resting: set[Bell] = field(default_factory=set)
    refill_below: int = 0
    taken: int = 0
    unspent: int = 0  # budget that was taken and led to no submission
    stopping: bool = False

    def wake_lanes(self) -> None:
        for _ in range(min(len(self.jobs), len(self.idle))):
            self.idle.pop().ring()

    def take(self) -> Job:
        self.taken += 1
        if self.refill_below and len(self.jobs) == self.refill_below + 1:
            self.bell.ring()
        return self.jobs.popleft()

    def release(self, email: Email, cause: str, wait_seconds: float = 0) -> None:
        self.unspent += 1
        self.committer.finish(
            email, partial(sending.release, claim=email.claim, cause=cause, wait_seconds=wait_seconds)
        )

    def circumstances(self, job: Job) -> sending.Circumstances:
        return sending.Circumstances(self.account, job.policy, random.random(), self.breaker.worked_at)

    def fail(self, job: Job, outcome: NotAccepted) -> None:
        self.unspent += 1
        known = self.circumstances(job)
        decision = partial(sending.fail_before_attempt, claim=job.email.claim, outcome=outcome, known=known)
        self.committer.finish(job.email, decision, outcome.reply)


class Lane:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._connection = desk.provider.connection()
        self._bell = Bell()
        self._scope = anyio.CancelScope()
        self._job: Job | None = None  # ours to end, by release if by nothing else
        self._attempting = False
        self._nearby = False
        self.following: Job | None = None  # announced with the last dot; the sender may take it back
        self.began = 0.0

    @property
    def busy(self) -> bool:
        return self._job is not None or self._attempting or self.following is not None

    def stop(self) -> None:
        """At once, unless an attempt is under way."""
        if not self._attempting:
            self._scope.cancel()

    async def run(self) -> None:
        desk = self._desk
        try:
            with self._scope:
                while not desk.stopping:
                    job, self.following = self.following, None
                    self._job = job = job or await self._next_job()
                    if job.is_large:
                        await self._carry_large(job)
                    else:
                        await self._carry(job)
                    if self._bell in desk.resting:
                        await self._bell.sleep(REST_SECONDS)
                        desk.resting.discard(self._bell)
        finally:
            for job in (self._job, self.following):
                if job is not None:
                    self._connection.withdraw()
                    desk.release(job.email, "the daemon stopped")
            with anyio.move_on_after(2, shield=True):
                await self._connection.close()

    async def _next_job(self) -> Job:
        desk = self._desk
        while not desk.jobs:
            desk.idle.append(self._bell)
            if desk.refill_below or desk.breaker.faults:
                desk.bell.ring()
            if not await self._bell.sleep(HANG_UP_AFTER_SECONDS):
                await self._connection.close()
                await self._bell.sleep(None)
        return desk.take()

    async def _carry_large(self, job: Job) -> None:
        try:
            async with self._desk.encoder.encoded_large(job) as refusal:
                if refusal is None:
                    return await self._carry(job)
                self._desk.fail(job, refusal)
        except DATABASE_ERRORS:
            self._desk.release(job.email, "its content could not be read", 1)
        self._job = None

    async def _carry(self, job: Job) -> None:
        desk, connection = self._desk, self._connection
        if desk.breaker.faults and monotonic() < desk.breaker.probe_at:
            return self._give_back(job, "the account is waiting")
        self.began = monotonic()
        try:
            staged = await connection.stage(job.encoded)
            fingerprint = desk.provider.fingerprint(job.encoded)
        except Exception as error:
            log.error("provider failed", account=desk.account, error=describe(error), where=where(error))
            connection.withdraw()
            staged = NotAccepted("temporary", "data", f"the exchange failed with {describe(error)}")
        if isinstance(staged, NotAccepted):
            return self._not_staged(job, staged)

        # Read before the commit: a lease that lapses and is then renewed does not cover this attempt.
        lease_ends = desk.runtime.lease_ends
        if monotonic() >= lease_ends:
            return self._give_back(job, "the daemon's lease had lapsed")
        self._attempting = True
        try:
            email = await self._start(job, staged, fingerprint)
            if email is None:
                return self._give_back(job, "the attempt was not cleared to go")
            self._job = None
            if monotonic() < lease_ends:
                return await self._submit(job, email)
            # Another daemon may have called it unknown by now. As an outcome, this settles that too.
            connection.withdraw()
            self._record(job, email, NotAccepted("withdrawn", "data", "the daemon's lease had lapsed"))
        finally:
            self._attempting = False

    def _start(self, job: Job, staged: Staged, fingerprint: str | None) -> asyncio.Future[Email | None]:
        desk, claim = self._desk, job.email.claim
        refused = {n: staged.refused[a] for n, a in enumerate(job.people) if a in staged.refused}
        plan = sending.Plan(
            desk.account, job.policy, refused, job.suppressed, staged.audit_refused, fingerprint
        )
        needs = [
            f"account:{desk.account}",
            f"channel:{job.email.channel}",
            *(job.envelope if job.suppression else ()),
        ]
        return desk.committer.start(
            job.email, lambda email, now: sending.start_attempt(email, now, claim, plan), staged.reply, needs
        )

    async def _submit(self, job: Job, email: Email) -> None:
        desk = self._desk
        if desk.jobs and not (desk.idle or desk.stopping or desk.breaker.faults or desk.jobs[0].is_large):
            self.following = desk.take()
        announced = self.following
        if announced and self._nearby:
            desk.committer.expect_start()
        submitted_at = monotonic()
        outcome: Outcome = Unknown("the daemon stopped before the reply came")
        try:
            outcome = await self._connection.submit(announced and announced.encoded)
        except Exception as error:
            log.error("provider failed", account=desk.account, error=describe(error), where=where(error))
            outcome = Unknown(f"the exchange failed with {describe(error)}")
            self._connection.withdraw()
        finally:
            self._record(job, email, outcome)
        self._nearby = monotonic() - submitted_at < 2 * NEARBY_SECONDS
        if announced is not self.following:
            self._connection.withdraw()

    def _record(self, job: Job, email: Email, outcome: Outcome) -> None:
        desk, claim = self._desk, email.claim
        if isinstance(outcome, Accepted):
            outcome = _storable(outcome)
        elif isinstance(outcome, Unknown):
            log.warning("outcome unknown", email=email.id, account=desk.account, cause=outcome.cause)
        else:
            desk.unspent += 1
        known = desk.circumstances(job)
        desk.committer.finish(
            email,
            lambda email, now: sending.record_outcome(email, now, claim, outcome, known),
            outcome.reply,
        )
        self._observe(outcome, email)

    def _observe(self, outcome: Outcome, email: Email) -> None:
        desk, breaker = self._desk, self._desk.breaker
        faults = breaker.faults
        breaker.observe(outcome, self.began, email.updated_at)
        if faults or breaker.faults:
            desk.bell.ring()
            while desk.resting:  # they met the account's fault, and no limit on connections
                desk.resting.pop().ring()

    def _not_staged(self, job: Job, outcome: NotAccepted) -> None:
        desk = self._desk
        self._job = None
        others_work = any(lane.busy for lane in desk.lanes) or (
            desk.idle and monotonic() - desk.breaker.worked_at_monotonic < 2
        )
        if outcome.stage in ("connect", "login") and others_work and not desk.breaker.faults:
            desk.jobs.appendleft(job)
            desk.wake_lanes()
            desk.resting.add(self._bell)
        else:
            desk.fail(job, outcome)
            self._observe(outcome, job.email)

    def _give_back(self, job: Job, cause: str) -> None:
        self._connection.withdraw()
        self._job = None
        self._desk.release(job.email, cause)


def _storable(accepted: Accepted) -> Accepted:
    """An id that Postgres would not take must not keep an acceptance from being recorded."""
    for name in ("provider_ref", "provider_message_id", "thread_id"):
        text = getattr(accepted, name)
        if text and not (len(text) <= 500 and text.isprintable()):
            accepted = replace(accepted, **{name: storable(text)[:500]})
    return accepted
