"""Counts the copies of doubtful emails in one account's sources. One scan serves all that are due."""

from functools import partial

from msgspec.structs import replace

from daemon.db.database import monotonic
from daemon.ledger import coordination, queues
from daemon.ledger.contents import given_by_provider
from daemon.providers.evidence import CannotCount, ScanFailed, Sought
from daemon.reconciling.counting import OpenSource, combined, count_in
from daemon.runtime.runtime import Runtime, log
from projections.decide.unknowns import Count, policy_of, record_count
from projections.email import Email

MOST_SOUGHT = 20_000
LONGEST_SCAN_SECONDS = 900
WATERMARK_EVERY_SECONDS = 600
CHECK_EVERY_SECONDS = 60  # quicker failed logins get an account locked
RECHECK_SECONDS = 2  # after a first failure, so that a passing one is over before anyone is alerted
CATCH_UP_EVERY_SECONDS = 30
LEAST_GAP_SECONDS = 0.2  # between scans, so that emails falling due one by one still share them


class Sweeper:
    def __init__(self, runtime: Runtime, account: str, sources: list[OpenSource]) -> None:
        self._runtime = runtime
        self._account = account
        self._sources = sources
        self._check_at = self._watermark_at = self._scan_at = self._catch_up_at = 0.0

    async def run(self) -> None:
        name = f"sweeper {self._account}"
        await self._runtime.work(
            name,
            self._step,
            topics=[f"sweep:{self._account}"],
            poll_seconds=CATCH_UP_EVERY_SECONDS,
            longest_step_seconds=LONGEST_SCAN_SECONDS * len(self._sources) + 300,
        )

    async def _step(self) -> float | None:
        runtime = self._runtime
        if (wait := self._scan_at - monotonic()) > 0:
            return wait
        if not await runtime.on_duty(f"sweep:{self._account}"):
            self._note(None)
            return None
        looked_at = runtime.db.clock.now()
        if emails := await queues.due_sweeps(runtime.db, self._account, MOST_SOUGHT):
            counts, failure = await self._count(emails)
            self._note(failure)
            if failure:
                log.warning("could not count", account=self._account, emails=len(emails), cause=failure)
            await self._record(emails, counts)
            return 0
        await self._check_sources()
        await self._catch_up()
        due_in = await queues.seconds_until_due(runtime.db, [f"sweep:{self._account}"], looked_at)
        look_in = min(self._check_at, self._catch_up_at) - monotonic()
        return look_in if due_in is None else min(due_in, look_in)

    async def _catch_up(self) -> None:
        """Counts the emails that failed scans have put off, if the sources work again.

        Each failure is an event, so the wait after one grows to many minutes. These extra tries record no failure.
        """
        runtime = self._runtime
        if monotonic() < self._catch_up_at:
            return
        if (self._account, "count") not in runtime.mailbox_failures and (
            emails := await queues.put_off_sweeps(runtime.db, self._account, MOST_SOUGHT)
        ):
            counts, _ = await self._count(emails)
            answered = {mark for mark, count in counts.items() if count.hits is not None or count.hopeless}
            await self._record([email for email in emails if email.mark in answered], counts)
        self._catch_up_at = monotonic() + CATCH_UP_EVERY_SECONDS

    async def _record(self, emails: list[Email], counts: dict[str, Count]) -> None:
        await self._runtime.ledger.apply_all(
            [
                (email, partial(record_count, version=email.version, count=counts[email.mark]))
                for email in emails
            ]
        )
        self._scan_at = monotonic() + LEAST_GAP_SECONDS

    async def _count(self, emails: list[Email]) -> tuple[dict[str, Count], str | None]:
        """Each email's count, by mark, and what is wrong if a source failed as a whole."""
        runtime = self._runtime
        sought = [_sought(email, runtime.installation.message_id(email.mark)) for email in emails]
        watermark = await coordination.watermark_before(
            runtime.db, self._account, min(s.since for s in sought)
        )
        seconds = min(max(policy_of(email).review_after_seconds for email in emails), LONGEST_SCAN_SECONDS)
        restored_at = await coordination.restored_at(runtime.db)
        answers = [
            await count_in(opened, sought, watermark, seconds, restored_at) for opened in self._sources
        ]
        found = {email.mark: combined([counts[email.mark] for counts, _ in answers]) for email in emails}
        shown = {email.id: one for email in emails if (one := found[email.mark].provider_message_id)}
        recordable = await given_by_provider(runtime.db, shown)
        for email in emails:
            if email.id not in recordable:
                found[email.mark] = replace(found[email.mark], provider_message_id=None)
        return found, next((failure for _, failure in answers if failure), None)

    async def _check_sources(self) -> None:
        """Finds a failing source before a count needs it, and now and then stores the mailbox's watermark."""
        if monotonic() < self._check_at:
            return
        self._check_at = monotonic() + CHECK_EVERY_SECONDS
        watermark = failure = None
        for opened in self._sources:
            try:
                watermark = await opened.evidence.watermark() or watermark
            except CannotCount:
                pass
            except ScanFailed as error:
                failure = str(error)
        self._note(failure)
        if watermark is not None and monotonic() >= self._watermark_at:
            await coordination.store_watermark(self._runtime.db, self._account, watermark)
            self._watermark_at = monotonic() + WATERMARK_EVERY_SECONDS

    def _note(self, failure: str | None) -> None:
        """A mailbox that is set up not to count, as with a send-only scope, is not failing."""
        failures, key = self._runtime.mailbox_failures, (self._account, "count")
        if failure is None:
            failures.pop(key, None)
            return
        if key not in failures:
            self._check_at = monotonic() + RECHECK_SECONDS
        failures[key] = failure


def _sought(email: Email, message_id: str) -> Sought:
    """What to look for. An attempt that was recovered, or that only the provider told of, has no known time."""
    attempt = email.last_attempt
    until = attempt.started_at if attempt and attempt.claim is not None else None
    since = email.first_attempt_at or email.created_at
    return Sought(email.mark, message_id, since, until, announced=email.provider_ref is not None)
