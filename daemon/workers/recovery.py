"""Merges the witness's records into a restored database. Every step may be repeated."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from daemon.config import Channel, Config
from daemon.errors import UserError
from daemon.store import recovery
from daemon.store.database import Connection, Database
from daemon.store.erasure import erase_emails
from daemon.store.ledger import BATCH, Ledger
from daemon.store.migrate import publish
from daemon.store.recovery import Step
from daemon.store.verdicts import record_verdict
from daemon.store.witness import STUB, Order, read_entries, witness_files
from daemon.workers.routes import policy_for
from projections.decide import Decision, aftermath
from projections.email import Email

T = TypeVar("T")
_DECISIONS: dict[str, Decision] = {
    "cancelled": aftermath.recover_cancellation,
    "stop_noted": aftermath.recover_stop,
    "revised": aftermath.recover_revision,
    "erased": aftermath.recover_cancellation,
}


@dataclass
class Report:
    files: int = 0
    attempts: int = 0
    forgotten_keys: int = 0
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
        self._ledger = Ledger(db, recovery.ACTOR)
        self._report = Report()

    async def run(self, folders: Sequence[Path], assume_sent_since: datetime | None) -> Report:
        """With `assume_sent_since`, it does without whatever witness is missing."""
        report = self._report
        attempt_files = [path for folder in folders for path in witness_files(folder, "attempts")]
        order_files = [path for folder in folders for path in witness_files(folder, "orders")]
        report.files = len(attempt_files + order_files)
        if assume_sent_since is not None:
            async with recovery.turn(self._db) as connection:
                await self._hold(connection)
        # A stub stays unmerged, and so goes on objecting, until a person answers for what was pruned.
        stubs = [path for path in attempt_files + order_files if path.suffix == STUB]
        report.older_than_witness = assume_sent_since is None and await self._lacks_any(stubs)
        skipped = stubs if report.older_than_witness else []
        try:
            await self._merge_attempts([path for path in attempt_files if path not in skipped])
            await self._merge_orders([path for path in order_files if path not in skipped])
            if assume_sent_since is not None:
                await self._assume_sent(assume_sent_since)
            await self._refuse_spent_retries()
        except recovery.StaleProjection:
            raise UserError("a projection is damaged: run `sendledger replay --rebuild` first") from None
        merged = [path.stem for path in attempt_files + order_files if path not in skipped]
        async with recovery.turn(self._db) as connection:
            report.waiting_for = await recovery.drop_objections(
                connection, None if assume_sent_since else merged
            )
            report.held = bool(report.waiting_for) or report.older_than_witness
            if report.held:
                await self._hold(connection)
            else:
                report.lifted = await recovery.lift_hold(connection)
        return report

    async def _hold(self, connection: Connection) -> None:
        await recovery.hold(connection, "a recovery is under way", recovery.ACTOR)

    async def _lacks_any(self, files: Sequence[Path]) -> bool:
        async with self._db.pool.acquire() as connection:
            return await recovery.lacks_any(connection, list(_attempts_in(files)), list(_orders_in(files)))

    async def _merge_attempts(self, files: Sequence[Path]) -> None:
        for batch in _batches(_attempts_in(files)):
            async with recovery.turn(self._db) as connection:
                once = list({(seen.attempt.mark, seen.name): seen for seen in batch}.values())
                if lost := await recovery.lost_attempts(connection, once):
                    await self._hold(connection)
                    steps = [
                        self._attempt(s.attempt.mark, s.attempt.channel, s.attempt.account, s.at, s.name)
                        for s in lost
                    ]
                    emails = await self._take(connection, steps)
                    self._report.attempts += len(lost)
                    self._report.possible_duplicates += [e.id for e in emails.values() if e.accepted_by]

    async def _merge_orders(self, files: Sequence[Path]) -> None:
        lost: set[Order] = set()
        for batch in _batches(_orders_in(files)):
            async with self._db.pool.acquire() as connection:
                lost.update(await recovery.lost_orders(connection, batch))
        if not lost:
            return
        async with recovery.turn(self._db) as connection:
            await self._hold(connection)
            await publish(connection, self._config)  # a lost pause may name a channel that the backup lacks
        for batch in _batches(sorted(lost, key=lambda order: (order.at, order.event_id))):
            await self._redo(batch)
            self._report.orders.update(order.type for order in batch)

    async def _redo(self, orders: list[Order]) -> None:
        of_emails = [(o, o.subject or "") for o in orders if o.type in _DECISIONS]
        switches = {
            o.subject: o for o in orders if o.subject and o.type not in _DECISIONS
        }  # the last of each
        async with recovery.turn(self._db) as connection:
            steps = [Step(mark, order.channel or "", _DECISIONS[order.type]) for order, mark in of_emails]
            emails = await self._take(connection, steps)
            latest = await recovery.latest_switches(connection, list(switches))
            for subject, order in switches.items():
                if latest.get(subject, order.at) <= order.at:  # an order given since the restore stands
                    await recovery.switch(connection, order)
            await recovery.note_recovered(connection, [order for order in orders if order.type != "erased"])
        self._report.lost_revisions += sorted({emails[m].id for o, m in of_emails if o.type == "revised"})
        doomed = {emails[mark].id: emails[mark] for order, mark in of_emails if order.type == "erased"}
        if left := doomed.keys() - await erase_emails(self._ledger, doomed.values(), "recovery"):
            raise UserError(f"another transaction holds email #{min(left)}, which must be erased: try again")
        async with recovery.turn(self._db) as connection:
            await recovery.note_recovered(connection, [order for order in orders if order.type == "erased"])

    async def _assume_sent(self, since: datetime) -> None:
        name, after_id = f"assumed since {since.isoformat()}", 0
        while True:
            async with recovery.turn(self._db) as connection:
                emails = await recovery.unfinished(connection, after_id, name, BATCH)
                now = self._db.clock.now()
                steps = [
                    self._attempt(email.mark, email.channel, self._account_of(email), since, name)
                    for email in emails
                    if aftermath.could_have_gone_unseen(email, now)
                ]
                await self._take(connection, steps)
            self._report.assumed += len(steps)
            if len(emails) < BATCH:
                return
            after_id = emails[-1].id

    async def _refuse_spent_retries(self) -> None:
        while overtaken := await recovery.overtaken_retries(self._db):
            for request_id, email_id, actor in overtaken:
                email = (await self._ledger.load([email_id]))[email_id]
                decision = partial(aftermath.refuse_spent_retry, request_id=request_id, requested_by=actor)
                if change := self._ledger.decide(email, decision):
                    await record_verdict(self._ledger, change)

    def _account_of(self, email: Email) -> str:
        if attempt := email.current or next(reversed(email.doubts), None):
            return attempt.account
        return self._config.channels.get(email.channel, Channel(account="")).account

    def _attempt(self, mark: str, channel: str, account: str, started_at: datetime, name: str) -> Step:
        policy = policy_for(
            self._config, self._config.channels.get(channel, Channel(account=account)), account
        )
        decision = partial(
            aftermath.recover_attempt, account=account, policy=policy, started_at=started_at, witnessed=name
        )
        return Step(mark, channel, decision)

    async def _take(self, connection: Connection, steps: Sequence[Step]) -> dict[str, Email]:
        emails, forgotten = await recovery.take_steps(self._ledger, connection, steps)
        self._report.forgotten_keys += forgotten
        return emails


def _attempts_in(files: Iterable[Path]) -> Iterator[recovery.Sighting]:
    return (seen for path in files for entry in read_entries(path) for seen in recovery.sightings(entry))


def _orders_in(files: Iterable[Path]) -> Iterator[Order]:
    return (order for path in files for entry in read_entries(path) for order in entry.orders)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, BATCH)):
        yield batch
