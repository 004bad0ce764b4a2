"""One account's sender: decides when to claim mail for its lanes, and when only to probe."""

from contextlib import suppress

import anyio

from daemon.config import Config
from daemon.db.database import DATABASE_ERRORS, monotonic
from daemon.errors import UserError
from daemon.ledger import queues
from daemon.ledger.queues import Due, Pick
from daemon.ledger.routes import queues_for
from daemon.runtime.runtime import Runtime, Wakeup
from daemon.sending.admission import HEAVY_BYTES
from daemon.sending.budget import Budget
from daemon.sending.claimer import Claimer
from daemon.sending.committer import Committer
from daemon.sending.job_queue import JobQueue
from daemon.sending.jobs import Encoder
from daemon.sending.lane import Lane, Outlet
from daemon.sending.results import Results
from daemon.sending.standing import Standing
from projections.email import SENT

TAKE_BACK_AFTER_SECONDS = 1
LOOK_AGAIN_SECONDS = 0.01  # not at once, which would compete with the emails just claimed
# When several emails at a time keep arriving, they gather for this long, since a larger batch costs less for each.
GATHER_SECONDS = 0.03
CHECK_SECONDS = 120
IDLE_SECONDS = 60  # between the turns of a sender with nothing to do. The dispatcher wakes it for due mail


class Sender:
    def __init__(
        self, runtime: Runtime, config: Config, committer: Committer, account: str, waiting_accounts: set[str]
    ) -> None:
        """`waiting_accounts` is shared by the senders, so that a fallback knows when to step in."""
        settings = config.accounts[account]
        provider = settings.open_provider(config.reply_timeout_seconds)
        connections, wakeup = settings.limits.connections, Wakeup()
        self._runtime = runtime
        self._config = config
        self._account = account
        self._waiting_accounts = waiting_accounts
        self._fallback_queues = [
            f"channel:{n}" for n, c in config.channels.items() if c.fallback_account == account
        ]
        self._admission = committer.admission
        self._budget = Budget(runtime.db, account, config)
        self._outlet = outlet = Outlet(
            runtime, committer, account, provider, Encoder(runtime, settings, provider, committer.encoding_room),
            JobQueue(connections, wakeup), Results(committer, account, self._budget), wakeup,
        )  # fmt: skip
        outlet.lanes = [Lane(outlet) for _ in range(connections)]
        self._claimer = Claimer(outlet, config, self._budget)
        self._standing = Standing(runtime, account, outlet.breaker, waiting_accounts)
        self._wants_room = False
        self._gather_until = 0.0
        self._feeding = anyio.CancelScope()

    def stop(self) -> None:
        """`run` returns once the attempts under way have their outcomes."""
        self._feeding.cancel()
        for lane in self._outlet.lanes:
            lane.stop()

    async def run(self) -> None:
        outlet = self._outlet
        try:
            async with anyio.create_task_group() as tasks:
                for lane in outlet.lanes:
                    tasks.start_soon(lane.run)
                with self._feeding:
                    await self._runtime.work(
                        f"sender {self._account}", self._step, wakeup=outlet.wake_sender, poll_seconds=IDLE_SECONDS,
                        topics=["send", *self._priorities(), *self._fallback_queues],
                    )  # fmt: skip
                self._admission.leave_line(self._account)
                self._release_jobs("the daemon stopped")
        finally:
            self._release_jobs("the daemon stopped")
            with anyio.move_on_after(2, shield=True), suppress(*DATABASE_ERRORS):
                await outlet.provider.aclose()
                await self._budget.refund()  # or each stop and reload would eat into the day's cap

    async def _step(self) -> float | None:
        self._wants_room = False
        try:
            seconds = await self._send_or_probe()
        finally:
            if not self._wants_room:  # an account that cannot send now must not keep others from the memory
                self._admission.leave_line(self._account)
        if self._is_idle():
            return seconds
        poll_seconds = self._runtime.config.poll_seconds
        return poll_seconds if seconds is None else min(seconds, poll_seconds)

    def _is_idle(self) -> bool:
        outlet = self._outlet
        has_work = outlet.queue.jobs or any(lane.busy for lane in outlet.lanes) or self._budget.owes_refund
        return not (has_work or outlet.breaker.trouble or self._runtime.hold)

    async def _send_or_probe(self) -> float | None:
        runtime, budget = self._runtime, self._budget
        self._take_back_stalled()
        if budget.owes_refund:
            with anyio.CancelScope(shield=True):  # a stop waits, or the refund would be lost
                await budget.refund()
        await self._standing.publish(budget.capped, self._capped_queues())
        if runtime.hold or runtime.witness.failure or monotonic() >= runtime.lease_ends:
            self._release_jobs("sending is on hold")
            return None
        if self._outlet.breaker.trouble:
            return await self._probe()
        return await self._supply()

    async def _supply(self) -> float | None:
        """Claims what the lanes will need soon."""
        runtime, queue = self._runtime, self._outlet.queue
        if (wait := max(self._budget.ready_at, self._gather_until) - monotonic()) > 0:
            return wait
        if (wanted := queue.wanted(self._budget.rate, self._outlet.committer.usual_seconds)) <= 0:
            return None
        looked_at = runtime.db.clock.now()
        due, more = await self._find(wanted, "next")
        queue.expect_more(more)
        if len(due) > 1 and not more:
            self._gather_until = monotonic() + GATHER_SECONDS
        if due:
            await self._claim(due, as_probe=False)
        if due or more:
            return 0 if more else LOOK_AGAIN_SECONDS
        if await self._budget.check_caps():
            return 0
        seconds = await queues.seconds_until_due(runtime.db, list(self._priorities()), looked_at)
        return None if seconds is None else max(seconds, 0.005)

    async def _probe(self) -> float | None:
        """Tries an account that is at fault: with one email at a time, or with none if there is none."""
        outlet, breaker = self._outlet, self._outlet.breaker
        outlet.queue.expect_more(False)
        if any(job.is_probe for job in outlet.queue.jobs) or any(lane.probing for lane in outlet.lanes):
            return None
        self._release_jobs("the account is waiting")
        if breaker.trouble == "unknown":
            lost = await self._runtime.ledger.load(breaker.unknowns[-20:])
            if 2 * sum(email.state in SENT for email in lost.values()) > len(lost):
                breaker.note_unknowns_arrived()
                return 0
        if (wait := self._budget.ready_at - monotonic()) > 0:
            return wait
        # Read first: a probe that falls due during the looks below would get neither a look nor a timer.
        next_probe_in = breaker.seconds_to_next_probe()
        for pick, recorded_after in breaker.probes():
            due, _ = await self._find(1, pick)
            if due and (recorded_after is None or due[0].email.created_at > recorded_after):
                await self._claim(due, as_probe=True)
                return LOOK_AGAIN_SECONDS
            for item in due:
                self._admission.release(item.email)
        if breaker.trouble and breaker.wants_check():
            breaker.note_check(await self._passes_check())
            return 0
        return next_probe_in

    async def _passes_check(self) -> bool:
        with suppress(UserError), anyio.move_on_after(CHECK_SECONDS):
            await self._outlet.provider.check()
            return True
        return False

    async def _find(self, wanted: int, pick: Pick) -> tuple[list[Due], bool]:
        """Due emails that the daemon has admitted, and whether more may be due."""
        runtime, admission, lanes = self._runtime, self._admission, len(self._outlet.lanes)
        admitted: list[Due] = []
        most_bytes = None
        passed_over: list[int] = []  # repeats, which share one queue, of a channel that has no room
        try:
            while True:
                due = await queues.due_emails(
                    runtime.db, self._account, self._priorities(), self._fallback_queues, wanted - len(admitted),
                    runtime.witness.last, pick,
                    [*admission.waiting_suspects, *passed_over, *(i.email.id for i in admitted)], most_bytes,
                )  # fmt: skip
                more = len(due) == wanted - len(admitted)
                turned_away: list[Due] = []
                for item in due:
                    if self._budget.is_closed_to(item.email.channel):
                        passed_over.append(item.email.id)
                    elif admission.admit(item.email, self._account, lanes):
                        admitted.append(item)
                    else:
                        turned_away.append(item)
                if any(item.email.size > HEAVY_BYTES for item in turned_away):
                    self._wants_room, most_bytes = True, HEAVY_BYTES
                if not more or len(admitted) == wanted:
                    return admitted, more
        except BaseException:
            for item in admitted:
                admission.release(item.email)
            raise

    async def _claim(self, admitted: list[Due], *, as_probe: bool) -> None:
        with anyio.CancelScope(shield=True):  # a stop waits, so that no claim is left to its lease
            await self._claimer.claim(admitted, as_probe=as_probe)

    def _priorities(self) -> dict[str, int]:
        priorities = queues_for(self._config, self._account, self._waiting_accounts)
        for channel in filter(self._budget.is_closed_to, self._budget.capped_channels()):
            priorities.pop(f"channel:{channel}", None)
        return priorities

    def _capped_queues(self) -> set[str]:
        """The queues of this account's own channels that have no room, for a fallback to take over."""
        channels = self._config.channels
        return {
            f"channel:{c}" for c in self._budget.capped_channels() if channels[c].account == self._account
        }

    def _take_back_stalled(self) -> None:
        """Hands an idle lane the next email of a lane that is waiting for a slow reply."""
        queue = self._outlet.queue
        for lane in self._outlet.lanes:
            if (
                lane.following is not None
                and queue.idle
                and monotonic() - lane.began > TAKE_BACK_AFTER_SECONDS
            ):
                queue.put_back(lane.following)
                lane.following = None

    def _release_jobs(self, cause: str) -> None:
        while self._outlet.queue.jobs:
            self._outlet.results.release(self._outlet.queue.jobs.popleft(), cause)
