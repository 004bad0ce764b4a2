"""One connection's work: stage a job, commit attempt_started, pass the point of no return, record the outcome."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import anyio
from msgspec.structs import replace

from daemon.db.database import describe, is_lost_connection, monotonic
from daemon.providers.contract import Provider, Staged
from daemon.runtime.runtime import Runtime, Wakeup, log, where
from daemon.sending.breaker import Breaker
from daemon.sending.commit_queue import NEARBY_SECONDS
from daemon.sending.committer import Committer
from daemon.sending.job_queue import JobQueue
from daemon.sending.jobs import Encoder, Job
from daemon.sending.results import Results
from projections.decide import sending
from projections.email import Email
from projections.outcomes import Accepted, NotAccepted, Outcome, Unknown

HANG_UP_AFTER_SECONDS = 60
FEW_RECIPIENTS = 10
# A connection that the server turns away while it serves our others rests, twice as long each time.
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 10, 600


@dataclass
class Outlet:
    """The parts that send through one account, which its sender and its lanes share."""

    runtime: Runtime
    committer: Committer
    account: str
    provider: Provider[Any]
    encoder: Encoder
    queue: JobQueue
    results: Results
    wake_sender: Wakeup
    breaker: Breaker = field(default_factory=Breaker)
    lanes: list["Lane"] = field(default_factory=list)


class Lane:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._connection = outlet.provider.connection()
        self._wakeup = Wakeup()
        self._scope = anyio.CancelScope()
        self._stopping = False
        self._job: Job | None = None  # until its attempt starts. It is released if the lane stops
        self._attempting = False
        # The ids of the last email attempted, and of those since whose starts failed, and may yet have committed.
        self._unrecorded: tuple[int, ...] = ()
        self._nearby = (
            False  # the server answers so quickly that a commit may wait for this lane's next start
        )
        self._resting = False
        self._rest_seconds = FIRST_REST_SECONDS
        self.following: Job | None = (
            None  # the next job, whose envelope left with the last dot. It may be taken back
        )
        self.began = 0.0  # when the present exchange began
        self._asked_at = 0.0  # when its envelope left, which may have been with the last dot
        self._announced_at = 0.0  # when the envelope of `following` did
        self.probing = False

    @property
    def busy(self) -> bool:
        return self._job is not None or self._attempting or self.following is not None

    def stop(self) -> None:
        """Stops at once, or after the attempt that is under way."""
        self._stopping = True
        if not self._attempting:
            self._scope.cancel()

    def end_rest(self) -> None:
        if self._resting:
            self._resting = False
            self._wakeup.wake()

    async def run(self) -> None:
        try:
            with self._scope:
                while not self._stopping:
                    job, self.following = self.following, None
                    announced_at = self._announced_at if job else None
                    self._job = job = job or await self._next_job()
                    self._asked_at = announced_at or monotonic()
                    self.probing = job.is_probe
                    if job.is_large:
                        await self._carry_large(job)
                    else:
                        await self._carry(job)
                    self.probing = False
                    if self._resting and not self._stopping:
                        await self._rest()
        finally:
            for job in (self._job, self.following):
                if job is not None:
                    self._connection.withdraw()
                    self._outlet.results.release(job, "the daemon stopped")
            with anyio.move_on_after(2, shield=True):
                await self._connection.close()

    async def _next_job(self) -> Job:
        outlet, queue = self._outlet, self._outlet.queue
        while not queue.jobs:
            queue.idle.append(self._wakeup)
            if queue.refill_below or outlet.breaker.trouble:
                outlet.wake_sender.wake()
            if not await self._wakeup.sleep(HANG_UP_AFTER_SECONDS):
                await self._connection.close()
                await self._wakeup.sleep(None)
        return queue.take()

    async def _rest(self) -> None:
        if self.following is not None:
            self._outlet.queue.put_back(self.following)
            self.following = None
        await self._connection.close()
        if not await self._wakeup.sleep(self._rest_seconds):
            self._rest_seconds = min(2 * self._rest_seconds, LONGEST_REST_SECONDS)
        self._resting = False

    async def _carry_large(self, job: Job) -> None:
        try:
            async with self._outlet.encoder.encoded_large(job) as refusal:
                if refusal is None:
                    return await self._carry(job)
                self._outlet.results.fail(job, job.verdict(refusal, refusal))
        except Exception as error:
            if self._job is None:
                raise
            if is_lost_connection(error):
                self._outlet.results.release(job, "its content could not be read", 1)
            else:  # it spends a retry, so that a lasting error ends in review
                log.error("loading failed", email=job.email.id, error=describe(error), where=where(error))
                cause = f"its content could not be read: {describe(error)}"
                self._outlet.results.fail(job, NotAccepted("temporary", "encode", cause))
        self._job = None

    async def _carry(self, job: Job) -> None:
        outlet, connection = self._outlet, self._connection
        if outlet.breaker.trouble and not job.is_probe:
            return self._give_back(job, "the account is waiting")
        self.began = monotonic()
        try:
            staged = await connection.stage(job.encoded)
            fingerprint = outlet.provider.fingerprint(job.encoded)
        except Exception as error:
            log.error("provider failed", account=outlet.account, error=describe(error), where=where(error))
            connection.withdraw()
            cause = f"the exchange failed with {describe(error)}"
            staged = NotAccepted("unexplained", "data", cause, for_now=True)
        if isinstance(staged, NotAccepted):
            return self._not_staged(job, staged)

        # Read before the commit: a lease that lapses and is then renewed does not cover this attempt.
        lease_ends = outlet.runtime.lease_ends
        if monotonic() >= lease_ends:
            return self._give_back(job, "the daemon's lease had lapsed")
        self._attempting = True
        try:
            email = await self._start(job, staged, fingerprint)
            if email is None:
                return self._give_back(job, "the attempt was not cleared to go")
            self._job, self._unrecorded = None, (email.id,)
            outlet.committer.admission.clear_of_suspicion(email)
            if monotonic() < lease_ends:
                return await self._submit(job, email)
            # Another daemon may have called it unknown by now. Recording the withdrawal settles that too.
            connection.withdraw()
            self._record(job, email, NotAccepted("withdrawn", "data", "the daemon's lease had lapsed"))
        finally:
            self._attempting = False

    def _start(self, job: Job, staged: Staged, fingerprint: str | None) -> asyncio.Future[Email | None]:
        account, claim = self._outlet.account, job.email.claim
        needs = [
            f"account:{account}",
            f"channel:{job.email.channel}",
            *(job.envelope if job.suppression else ()),
        ]
        plan = job.plan(account, staged, fingerprint)
        after, self._unrecorded = self._unrecorded, (*self._unrecorded, job.email.id)
        return self._outlet.committer.start(
            job.email,
            lambda email, now: sending.start_attempt(email, now, claim, plan),
            staged.reply,
            needs,
            after,
        )

    async def _submit(self, job: Job, email: Email) -> None:
        outlet, queue = self._outlet, self._outlet.queue
        if queue.jobs and not (
            queue.idle or self._stopping or outlet.breaker.trouble or queue.jobs[0].is_large
        ):
            self.following = queue.take()
        announced = self.following
        if announced and self._nearby:
            outlet.committer.expect_start()
        submitted_at = self._announced_at = monotonic()
        outcome: Outcome = Unknown("the daemon stopped before the reply came")
        try:
            outcome = await self._connection.submit(announced and announced.encoded)
        except Exception as error:
            log.error("provider failed", account=outlet.account, error=describe(error), where=where(error))
            outcome = Unknown(f"the exchange failed with {describe(error)}")
            self._connection.withdraw()
        finally:
            self._record(job, email, outcome)
        self._nearby = monotonic() - submitted_at < 2 * NEARBY_SECONDS
        if announced is not self.following:
            self._connection.withdraw()

    def _record(self, job: Job, email: Email, outcome: Outcome) -> None:
        outlet, breaker = self._outlet, self._outlet.breaker
        was_tripped = breaker.trouble
        if isinstance(outcome, Accepted):
            breaker.note_accepted(job.email, self._asked_at)
            self._rest_seconds = FIRST_REST_SECONDS
        elif isinstance(outcome, Unknown):
            log.warning("outcome unknown", email=email.id, account=outlet.account, cause=outcome.cause)
            breaker.note_unknown(outcome, job.email, self.began)
        elif self._is_one_too_many(job, outcome):
            self._resting = True
            outcome = replace(outcome, fault="undecided")
        else:
            outcome = self._judged(job, outcome)
        outlet.results.record(job, email, outcome)
        if was_tripped or breaker.trouble:
            self._tell_of_trouble()

    def _not_staged(self, job: Job, refusal: NotAccepted) -> None:
        outlet = self._outlet
        self._job = None
        if self._is_one_too_many(job, refusal):
            self._resting = True
            if refusal.stage in ("connect", "login"):
                return outlet.queue.put_back(job)
            return outlet.results.fail(job, replace(refusal, fault="undecided"))
        was_tripped = outlet.breaker.trouble
        outlet.results.fail(job, self._judged(job, refusal))
        if was_tripped or outlet.breaker.trouble:
            self._tell_of_trouble()

    def _judged(self, job: Job, refusal: NotAccepted) -> NotAccepted:
        outlet = self._outlet
        if refusal.too_many_recipients and outlet.encoder.halve(job, least=1):
            return replace(refusal, fault="undecided")
        queue = outlet.queue
        more_mail = bool(queue.jobs or queue.refill_below or self.following) or self._others_busy()
        judged = outlet.breaker.judge(refusal, job.email, self.began, more_mail)
        # Before an email to many people is blamed, fewer are tried: a limit on them may come in any words.
        blamed = refusal.fault == "unexplained" and judged.fault in ("permanent", "unexplained", "temporary")
        if blamed and refusal.stage in ("data", "reply") and outlet.encoder.halve(job, least=FEW_RECIPIENTS):
            return replace(refusal, fault="undecided")
        return job.verdict(refusal, judged)

    def _is_one_too_many(self, job: Job, refusal: NotAccepted) -> bool:
        """Whether the server seems to turn away only this connection, as at a limit on their number."""
        outlet = self._outlet
        if refusal.too_many_recipients:
            return False
        if refusal.fault != "account" or refusal.retry_after_seconds is not None or outlet.breaker.trouble:
            return False
        if refusal.stage not in ("connect", "login"):
            # An email that was refused before may itself be the cause.
            return self._others_busy() and not job.email.cause
        return self._others_busy() or bool(outlet.queue.idle and monotonic() - outlet.breaker.accepted_at < 2)

    def _others_busy(self) -> bool:
        return any(lane.busy for lane in self._outlet.lanes if lane is not self)

    def _tell_of_trouble(self) -> None:
        """The breaker has tripped, or was tripped until now."""
        self._outlet.wake_sender.wake()
        # Those that rest met the account's fault, and no limit on connections.
        for lane in self._outlet.lanes:
            lane.end_rest()

    def _give_back(self, job: Job, cause: str) -> None:
        self._connection.withdraw()
        self._job = None
        self._outlet.results.release(job, cause)
