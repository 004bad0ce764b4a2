"""One account's sender: claims due emails in batches, and keeps its lanes supplied."""

import asyncio
import secrets
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

import anyio
from msgspec import Struct

from daemon.config import Channel, Config
from daemon.message.draft import Parent
from daemon.providers.registry import open_provider
from daemon.store import coordination, queues
from daemon.store.database import DATABASE_ERRORS, monotonic
from daemon.store.ledger import make_change
from daemon.store.queues import Due
from daemon.workers.committer import Committer
from daemon.workers.jobs import Encoder, Job
from daemon.workers.lane import Desk, Lane
from daemon.workers.routes import budget_of, policy_for, queues_for
from daemon.workers.runtime import Runtime, log
from projections.decide import sending
from projections.email import Email

# Claims are held for about this long, so that a slow account hoards nothing and urgent mail overtakes.
SUPPLY_SECONDS = 0.1
MOST_CLAIMED = 512
TAKE_BACK_AFTER_SECONDS = 1
CAP_CHECK_SECONDS = 2
LOOK_AGAIN_SECONDS = 0.01  # not at once, which would compete with the emails just claimed
WAIT_FOR_PARENT = timedelta(minutes=10)


class _Published(Struct):
    """What this sender last told the database about its account."""

    waiting: bool
    at: datetime
    incarnation: str | None


class Sender:
    def __init__(
        self, runtime: Runtime, config: Config, committer: Committer, account: str, waiting_accounts: set[str]
    ) -> None:
        """`waiting_accounts` is shared by the senders, so that a fallback knows when to step in."""
        settings = config.accounts[account]
        provider = open_provider(settings, config.reply_timeout_seconds)
        self._runtime = runtime
        self._config = config
        self._account = account
        self._waiting_accounts = waiting_accounts
        self._desk = Desk(runtime, committer, account, provider, Encoder(runtime, settings, provider))
        self._lanes = self._desk.lanes = [Lane(self._desk) for _ in range(settings.connections)]
        self._policies = {
            name: policy_for(config, channel, account) for name, channel in config.channels.items()
        }
        self._rate, self._cap = budget_of(settings)
        self._budget_at = 0.0
        self._capped = False
        self._published: _Published | None = None
        self._supply = settings.connections
        self._measured_at = monotonic()
        self._feeding = anyio.CancelScope()

    def stop(self) -> None:
        """`run` returns once the attempts under way have their outcomes."""
        self._desk.stopping = True
        self._feeding.cancel()
        for lane in self._lanes:
            lane.stop()

    async def run(self) -> None:
        desk = self._desk
        try:
            async with anyio.create_task_group() as tasks:
                for lane in self._lanes:
                    tasks.start_soon(lane.run)
                with self._feeding:
                    await self._runtime.work(
                        f"sender {self._account}", self._step, topic="send", bell=desk.bell
                    )
                self._release_jobs("the daemon stopped")
        finally:
            self._release_jobs("the daemon stopped")
            with anyio.move_on_after(2, shield=True), suppress(*DATABASE_ERRORS):
                await desk.provider.aclose()
                await self._refund()  # or each stop and reload would eat into the day's cap

    async def _step(self) -> float | None:
        desk, runtime, breaker = self._desk, self._runtime, self._desk.breaker
        self._take_back_stalled()
        if desk.unspent:
            with anyio.CancelScope(shield=True):  # a stop waits, or the refund would be lost
                await self._refund()
        await self._publish()
        if runtime.hold or runtime.witness.failure or monotonic() >= runtime.lease_ends:
            self._release_jobs("sending is on hold")
            return None
        if (wait := max(breaker.probe_at, self._budget_at) - monotonic()) > 0:
            if breaker.faults:
                self._release_jobs("the account is waiting")
            return wait
        if breaker.faults:
            probing = desk.jobs or any(lane.busy and lane.began > breaker.probe_at for lane in self._lanes)
            wanted = 0 if probing else 1
        else:
            wanted = self._wanted()
        if wanted <= 0:
            return None
        priorities = queues_for(self._config, self._account, self._waiting_accounts)
        find = partial(queues.due_emails, runtime.db, self._account, priorities, wanted, runtime.witness.last)
        looked_at = runtime.db.clock.now()
        # Every other probe comes from the far end, in case a run of bad rows heads the queue.
        due = (breaker.faults % 2 == 0 and breaker.faults and await find(newest=True)) or await find()
        backlog = len(due) == wanted
        desk.refill_below = max(1, self._supply // 2) if backlog else 0
        if due:
            with anyio.CancelScope(shield=True):  # a stop waits, so that no claim is left to its lease
                await self._claim(due[: await self._spend(len(due))])
            return 0 if backlog else LOOK_AGAIN_SECONDS
        seconds = await queues.seconds_until_due(runtime.db, list(priorities), looked_at)
        return None if seconds is None else max(seconds, 0.005)

    def _wanted(self) -> int:
        desk, now = self._desk, monotonic()
        if now - self._measured_at > SUPPLY_SECONDS / 4:
            pace = desk.taken / (now - self._measured_at)
            self._supply = min(
                MOST_CLAIMED, max(len(self._lanes), int(pace * SUPPLY_SECONDS), self._supply // 2)
            )
            desk.taken, self._measured_at = 0, now
        if self._rate:  # claims kept in stock would leave in a burst after a slow reply
            desk.refill_below = 1
            return min(len(desk.idle), int(self._rate / 20) + 1) - len(desk.jobs)
        if len(desk.jobs) > self._supply // 2:
            desk.refill_below = max(1, self._supply // 2)
            return 0
        return self._supply + len(desk.idle) - len(desk.jobs)

    async def _spend(self, wanted: int) -> int:
        if not (self._rate or self._cap):
            return wanted
        granted, wait = await coordination.take_budget(
            self._runtime.db, self._account, wanted, self._rate, self._cap
        )
        self._capped = wait is None
        self._budget_at = monotonic() + (CAP_CHECK_SECONDS if wait is None else wait)
        return granted

    async def _claim(self, due: list[Due]) -> None:
        runtime, desk = self._runtime, self._desk
        await self._make_way()
        now = runtime.db.clock.now()
        claim = secrets.randbits(48)
        decisions = {
            approval: partial(sending.claim, owner=runtime.name, claim=claim, approval=approval)
            for approval in (False, True)
        }
        found, changes = [], []
        for item in due:
            email, channel = item.email, self._config.channels.get(item.email.channel)
            # The database found it due, whatever our reading of its clock says.
            change = make_change(email, decisions[bool(channel and channel.approval)], max(now, email.due_at))
            if change is None:  # so its row disagrees with its state
                await runtime.ledger.refold(email.id)
            else:
                found.append(item)
                changes.append(change)
        follows = {item.email.follows for item in due if item.email.follows is not None}
        parents = await runtime.ledger.load(follows) if follows else {}
        await self._make_way()
        won = await runtime.ledger.append(changes)
        claimed = [
            (item, change.after)
            for item, change, ok in zip(found, changes, won, strict=True)
            if ok and change.after.owner
        ]
        runtime.in_hand.update([(email.id, email.claim) for _, email in claimed])
        desk.unspent += len(due) - len(claimed)
        for n, (item, email) in enumerate(claimed, 1):
            self._enqueue(email, item, parents.get(email.follows or 0))
            if n % 4 == 0:  # encoding a whole batch at once would keep replies waiting
                desk.wake_lanes()
                await self._make_way()
        desk.wake_lanes()
        if due and not any(won):
            await runtime.ledger.reload([changes[0].before] if changes else [])

    async def _make_way(self) -> None:
        """While the lanes have jobs to spare, the work of supplying more is done as they wait for a commit."""
        desk = self._desk
        await asyncio.sleep(0)
        if len(desk.jobs) > 2 * len(self._lanes) and not desk.stopping:
            await desk.committer.lull()

    def _enqueue(self, email: Email, due: Due, parent: Email | None) -> None:
        desk = self._desk
        channel = self._config.channels.get(email.channel) or Channel(account=self._account)
        policy = (
            self._policies.get(email.channel)
            or email.policy
            or policy_for(self._config, channel, self._account)
        )
        job = Job(email, policy, channel.priority, channel.suppression, due.suppressed)
        if parent is not None:
            if (seconds := _wait_for(parent, email)) is not None:
                return desk.release(email, "it follows an email that is not sent yet", seconds)
            job.parent = self._thread_of(parent)
        if not job.is_large and (refusal := desk.encoder.encode_small(job, due)):
            return desk.fail(job, refusal)
        if desk.jobs and desk.jobs[-1].priority < job.priority:
            desk.jobs.insert(
                next(n for n, other in enumerate(desk.jobs) if other.priority < job.priority), job
            )
        else:
            desk.jobs.append(job)

    def _thread_of(self, parent: Email) -> Parent:
        message_id = parent.provider_message_id or self._runtime.installation.message_id(parent.mark)
        if parent.sent is None or parent.sent.account != self._account:
            return Parent(message_id)
        return Parent(message_id, parent.provider_ref, parent.thread_id)

    def _take_back_stalled(self) -> None:
        """An email announced behind a slow reply need not wait for it."""
        desk = self._desk
        for lane in self._lanes:
            if (
                lane.following is not None
                and desk.idle
                and monotonic() - lane.began > TAKE_BACK_AFTER_SECONDS
            ):
                desk.jobs.appendleft(lane.following)
                lane.following = None
                desk.wake_lanes()

    def _release_jobs(self, cause: str) -> None:
        while self._desk.jobs:
            self._desk.release(self._desk.jobs.popleft().email, cause)

    async def _refund(self) -> None:
        unspent, self._desk.unspent = self._desk.unspent, 0
        if unspent and (self._rate or self._cap):
            await coordination.refund_budget(self._runtime.db, self._account, unspent)

    async def _publish(self) -> None:
        desk, runtime = self._desk, self._runtime
        alert = desk.breaker.alert or ("its daily cap is spent" if self._capped else None)
        last, incarnation = self._published, runtime.incarnation
        if last is not None and last.waiting == bool(alert):
            if last.incarnation != incarnation:  # a restored database has the standing of its own day
                await coordination.publish_wait(runtime.db, self._account, alert, runtime.name, last.at)
                last.incarnation = incarnation
            return
        if alert:
            self._waiting_accounts.add(self._account)
            log.warning("account waiting", account=self._account, cause=alert)
            runtime.ring("send")
        elif desk.breaker.worked_at is None and last is None:
            return  # nothing is known yet, so another daemon's alert stands
        else:
            self._waiting_accounts.discard(self._account)
        published = _Published(bool(alert), runtime.db.clock.now(), incarnation)
        await coordination.publish_wait(runtime.db, self._account, alert, runtime.name)
        self._published = published


def _wait_for(parent: Email, email: Email) -> float | None:
    """The seconds until a follow-up looks again, or None if it goes now."""
    if parent.state not in ("prepared", "claimed", "sending", "unknown"):
        return None
    # A parent that is on its way counts from its claim, however long the two were queued before.
    waited = email.updated_at - max(email.created_at, parent.claimed_at or parent.created_at)
    return max(0.2, waited.total_seconds() / 2) if waited < WAIT_FOR_PARENT else None
