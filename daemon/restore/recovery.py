"""Brings a restored database up to date from the witnesses and the mailboxes. Every step may be repeated."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from daemon.config import Channel, Config
from daemon.db.database import Connection, Database
from daemon.db.migrate import publish
from daemon.erasure.emails import erase_emails
from daemon.errors import UserError
from daemon.ledger.ledger import BATCH, Ledger
from daemon.ledger.witness import STUB, Order, orders_in, read_entries, witness_files
from daemon.requests.verdicts import record_verdict
from daemon.restore import continuity, merging
from daemon.restore.forgotten import ForgottenSends, batches
from daemon.restore.guard import note_restart
from daemon.restore.merging import Step
from projections.decide import Decision, after_sending
from projections.email import Email

_DECISIONS: dict[str, Decision] = {
    "cancelled": after_sending.recover_cancellation,
    "stop_noted": after_sending.recover_stop,
    "revised": after_sending.recover_revision,
    "erased": after_sending.recover_cancellation,
}


@dataclass
class Report:
    files: int = 0
    attempts: int = 0
    forgotten_keys: int = 0
    copies: int = 0  # found in a mailbox, of emails that the ledger had as unsent
    unknown_copies: int = 0  # of emails that it does not know
    unsearched: dict[str, str] = field(default_factory=dict)  # accounts, each with the reason
    assumed: int = 0
    orders: Counter[str] = field(default_factory=Counter)  # by event type
    possible_duplicates: list[int] = field(default_factory=list)  # accepted, and with a lost attempt too
    lost_revisions: list[int] = field(default_factory=list)
    older_than_witness: bool = False
    waiting_for: list[str] = field(default_factory=list)  # state_dirs that objected, and were not merged
    held: bool = True
    lifted: bool = False


class Recovery:
    def __init__(self, db: Database, config: Config) -> None:
        self._db = db
        self._config = config
        self._ledger = Ledger(db, merging.ACTOR)
        self._sends = ForgottenSends(self._ledger, config)
        self._report = Report()

    async def run(
        self,
        folders: Sequence[Path],
        assume_sent_since: datetime | None = None,
        *,
        assume_unsent: bool = False,
        backup_at: datetime | None = None,
    ) -> Report:
        """Merges the witnesses in these folders, searches the mailboxes, and lifts the hold if nothing is missing.

        With `assume_sent_since`, it does without whatever witness is missing. With `assume_unsent`, waiting
        emails stay queued where no witness or mailbox can speak for them.
        """
        report = self._report
        await note_restart(self._db, self._config.state_dir, folders, backup_at)
        attempt_files = [path for folder in folders for path in witness_files(folder, "attempts")]
        order_files = [path for folder in folders for path in witness_files(folder, "orders")]
        report.files = len(attempt_files + order_files)
        if assume_sent_since is not None:
            async with merging.turn(self._db) as connection:
                await self._hold(connection)
        # If the backup is older than our records, sending stays on hold until --assume-sent-since is given.
        stubs = [path for path in attempt_files + order_files if path.suffix == STUB]
        report.older_than_witness = assume_sent_since is None and await self._lacks_any(stubs)
        skipped = stubs if report.older_than_witness else []
        merged = [path.stem for path in attempt_files + order_files if path not in skipped]
        incarnation = (await continuity.read(self._db.pool)).incarnation
        try:
            await self._merge_attempts([path for path in attempt_files if path not in skipped])
            await self._merge_orders([path for path in order_files if path not in skipped])
            if assume_sent_since is not None:
                await self._assume_sent(assume_sent_since, lambda email: True)
            async with merging.turn(self._db) as connection:
                awaited = await merging.drop_objections(connection, None if assume_sent_since else merged)
            # Every witness goes first: it knows more than a mailbox.
            if not (awaited or report.older_than_witness):
                await self._search_mailboxes(assume_sent_since, assume_unsent)
            await self._sends.doubt_regrouped_parts()
            await self._refuse_spent_retries()
        except merging.StaleProjection:
            raise UserError("a projection is damaged: run `sendledger replay --rebuild` first") from None
        async with merging.turn(self._db) as connection:
            if await connection.fetchval("SELECT sendledger.incarnation()") != incarnation:
                raise UserError("the database restarted meanwhile: run `sendledger recover` again")
            report.waiting_for = awaited or await merging.drop_objections(connection, [])
            report.held = bool(report.waiting_for) or report.older_than_witness
            if report.held:
                await self._hold(connection)
            else:
                await continuity.expect_strays(connection)
                await continuity.trust_again(connection, incarnation)
                report.lifted = await merging.lift_hold(connection)
        return report

    async def _hold(self, connection: Connection) -> None:
        await merging.hold(connection, "a recovery is under way", merging.ACTOR)

    async def _lacks_any(self, files: Sequence[Path]) -> bool:
        for batch in batches(_attempts_in(files)):
            if await merging.lost_attempts(self._db.pool, batch):
                return True
        return bool(await merging.lost_orders(self._db.pool, list(orders_in(files))))

    async def _merge_attempts(self, files: Sequence[Path]) -> None:
        """Records the lost attempts in the order of their times, so that a continuation's follows its parent's."""
        lacking = [path for path in files if await self._lacks_any([path])]
        in_order = heapq.merge(*(_attempts_in([path]) for path in lacking), key=lambda seen: seen.at)
        for batch in batches(in_order):
            async with merging.turn(self._db) as connection:
                once = list({(seen.attempt.mark, seen.name): seen for seen in batch}.values())
                steps = []
                lost = await merging.lost_attempts(connection, once)
                if lost:
                    await self._hold(connection)
                recorded_at = await merging.under_reusable_keys(connection, [s.attempt.mark for s in lost])
                for seen in lost:
                    maybe_anothers = recorded_at.get(seen.attempt.mark, seen.at) > seen.at
                    steps.append(self._attempt(seen, maybe_anothers))
                    # A continuation must be made again before its own attempt is looked up.
                    if seen.attempt.handed_on or seen is lost[-1]:
                        emails, steps = await self._take(connection, steps), []
                        self._report.possible_duplicates += [e.id for e in emails.values() if e.accepted_by]
                self._report.attempts += len(lost)

    async def _search_mailboxes(self, assume_sent_since: datetime | None, assume_unsent: bool) -> None:
        """After signs of a restore, a waiting email that no mailbox can speak for is taken as possibly sent."""
        report = self._report
        past = await continuity.read(self._db.pool)
        if past.restarted_at is None and assume_sent_since is None:
            return
        since = min(past.alive_at, assume_sent_since or past.alive_at)
        findings = await self._sends.search(since, suspected=past.sign is not None)
        report.copies = findings.copies + await self._sends.settle_returned()
        report.unknown_copies, report.unsearched = findings.strays, findings.unsearched
        restarted_at, searched = past.restarted_at, findings.searched_channels(self._config)
        if restarted_at and findings.unsearched and (past.sign or findings.copies) and not assume_unsent:
            await self._assume_sent(
                past.alive_at,
                lambda email: (
                    # With `only`, it is a continuation that was made again.
                    (email.created_at <= restarted_at or email.only is not None)
                    and email.channel not in searched
                    and (email.permit is not None or not email.may_have_gone)
                ),
            )

    async def _merge_orders(self, files: Sequence[Path]) -> None:
        lost: set[Order] = set()
        for batch in batches(orders_in(files)):
            lost.update(await merging.lost_orders(self._db.pool, batch))
        if not lost:
            return
        async with merging.turn(self._db) as connection:
            await self._hold(connection)
            await publish(connection, self._config)  # a lost pause may name a channel that the backup lacks
        for batch in batches(sorted(lost, key=lambda order: (order.at, order.event_id))):
            await self._redo(batch)
            self._report.orders.update(order.type for order in batch)

    async def _redo(self, orders: list[Order]) -> None:
        of_emails = [(o, o.subject or "") for o in orders if o.type in _DECISIONS]
        # The last order about each subject stands.
        switches = {o.subject: o for o in orders if o.subject and o.type not in _DECISIONS}
        async with merging.turn(self._db) as connection:
            steps = [Step(mark, order.channel or "", _DECISIONS[order.type]) for order, mark in of_emails]
            emails = await self._take(connection, steps)
            latest = await merging.latest_switches(connection, list(switches))
            for subject, order in switches.items():
                if latest.get(subject, order.at) <= order.at:  # an order given since the restore stands
                    await merging.switch(connection, order)
            await merging.note_recovered(connection, [order for order in orders if order.type != "erased"])
        self._report.lost_revisions += sorted({emails[m].id for o, m in of_emails if o.type == "revised"})
        doomed = {emails[mark].id: emails[mark] for order, mark in of_emails if order.type == "erased"}
        if left := doomed.keys() - await erase_emails(self._ledger, doomed.values(), "recovery"):
            raise UserError(f"another transaction holds email #{min(left)}, which must be erased: try again")
        async with merging.turn(self._db) as connection:
            await merging.note_recovered(connection, [order for order in orders if order.type == "erased"])

    async def _assume_sent(self, since: datetime, chosen: Callable[[Email], bool]) -> None:
        name, after_id = f"assumed since {since.isoformat()}", 0
        while True:
            async with merging.turn(self._db) as connection:
                emails = await merging.unfinished(connection, after_id, name, BATCH)
                now = self._db.clock.now()
                attempts = [
                    (email, self._account_of(email), since)
                    for email in emails
                    if chosen(email) and after_sending.could_have_gone_unseen(email, now)
                ]
                await self._sends.record_unwitnessed(connection, attempts, name)
            self._report.assumed += len(attempts)
            if len(emails) < BATCH:
                return
            after_id = emails[-1].id

    async def _refuse_spent_retries(self) -> None:
        while overtaken := await merging.overtaken_retries(self._db):
            for request_id, email_id, actor in overtaken:
                email = (await self._ledger.load([email_id]))[email_id]
                decision = partial(
                    after_sending.refuse_spent_retry, request_id=request_id, requested_by=actor
                )
                if change := self._ledger.decide(email, decision):
                    await record_verdict(self._ledger, change)

    def _account_of(self, email: Email) -> str:
        if attempt := email.current or next(reversed(email.unknown_attempts), None):
            return attempt.account
        return self._config.channels.get(email.channel, Channel(account="")).account

    def _attempt(self, seen: merging.Sighting, maybe_anothers: bool) -> Step:
        """If the attempt may have been of an earlier email under the same key, no copy can settle this one."""
        attempt = seen.attempt
        policy = self._sends.policy(attempt.channel, attempt.account)
        decision = partial(
            after_sending.recover_attempt,
            account=attempt.account,
            policy=replace(policy, on_unknown="review") if maybe_anothers else policy,
            started_at=seen.at,
            witnessed=seen.name,
            only=attempt.only,
            refused=attempt.refused,
            suppressed=attempt.suppressed,
            handed_on=attempt.handed_on,
            recipient_marks=attempt.recipient_marks,
        )
        return Step(attempt.mark, attempt.channel, decision)

    async def _take(self, connection: Connection, steps: Sequence[Step]) -> dict[str, Email]:
        emails, forgotten = await merging.take_steps(self._ledger, connection, steps)
        self._report.forgotten_keys += forgotten
        return emails


def _attempts_in(files: Iterable[Path]) -> Iterator[merging.Sighting]:
    return (seen for path in files for entry in read_entries(path) for seen in merging.sightings(entry))
