"""Finds forgotten sends in the accounts' mailboxes, and records attempts that no witness saw.

A daemon does this after each restart of the database, and `sendledger recover` does it too. Every step may be repeated.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TypeVar

import anyio
from msgspec.structs import replace

from daemon.config import Channel, Config
from daemon.db.database import Connection, describe
from daemon.db.migrate import read_installation
from daemon.errors import UserError
from daemon.ledger import coordination
from daemon.ledger.ledger import BATCH, Ledger
from daemon.ledger.routes import policy_for, view_for
from daemon.providers.evidence import Evidence, PartialScan, ScanFailed, Sought, Source
from daemon.restore import continuity, merging
from daemon.restore.merging import Step
from projections.decide import after_sending
from projections.email import Email
from projections.events import Policy

T = TypeVar("T")
ANSWER_SECONDS = 10  # all sending waits, so a mailbox that hangs is soon given up on
LONGEST_SCAN_SECONDS = 900
_MARK = re.compile("[0-9a-f]{32}")
_RUN_RECOVER = "run `sendledger recover`"


@dataclass
class Findings:
    copies: int = 0  # of emails that the ledger had as unsent
    strays: int = 0  # with marks that the ledger does not know
    unsearched: dict[str, str] = field(default_factory=dict)  # accounts, each with the reason

    def searched_channels(self, config: Config) -> list[str]:
        """Those whose every forgotten send would have been found."""
        return [
            name
            for name, channel in config.channels.items()
            if self.unsearched.keys().isdisjoint((channel.account, channel.fallback_account))
        ]


class ForgottenSends:
    def __init__(self, ledger: Ledger, config: Config) -> None:
        self._ledger = ledger
        self._db = ledger.db
        self._config = config

    async def search(self, since: datetime, *, suspected: bool) -> Findings:
        """Scans each mailbox once. An unsent email that has a copy becomes unknown, and starts the restore hold.

        The sweeper then settles it, as it does any unknown with a copy. If a restore is `suspected`,
        a mailbox that shows nothing must also show that it keeps copies at all.
        """
        findings = Findings()
        marks: dict[str, set[str]] = {}

        async def scan(account: str, watermark: str | None) -> None:
            """One whole scan of any source is enough. What the others saw still counts."""
            found = marks[account] = set()
            causes = []
            for source in self._config.accounts[account].sources():
                try:
                    if source.settles:
                        found |= await self._scan(account, source, since, watermark, suspected)
                        if source.counts and not (suspected and await self.lag_left(source.lag_seconds)):
                            return
                        causes.append(f"the {source.name} may not show all that was sent")
                except (ScanFailed, UserError) as error:
                    if isinstance(error, PartialScan):
                        found.update(mark for mark, hits in error.hits.items() if hits)
                    causes.append(str(error))
                except Exception as error:
                    causes.append(f"the scan failed with {describe(error)}")
            findings.unsearched[account] = "; ".join(causes) or "it has no log or mailbox"

        watermarks = {
            a: await coordination.watermark_before(self._db, a, since) for a in self._config.accounts
        }
        async with anyio.create_task_group() as scans:
            for account, watermark in watermarks.items():
                scans.start_soon(scan, account, watermark)
        for account, found in marks.items():
            for batch in batches(filter(_MARK.fullmatch, found)):
                async with merging.turn(self._db) as connection:
                    # Strays first: a key that arrives between the two statements is then seen by both.
                    findings.strays += await continuity.keep_strays(connection, batch, account, since)
                    if copies := await self._record_copies(
                        connection, dict.fromkeys(batch, (account, since))
                    ):
                        findings.copies += len(copies)
                        await continuity.note_sign(connection, continuity.FOUND)
                        await self.hold(connection, continuity.FOUND)
        await self.doubt_regrouped_parts()
        return findings

    async def doubt_regrouped_parts(self) -> None:
        """Makes unknown each waiting part of a raw message whose people a forgotten part may have reached.

        Intake sees to the parts that come from now on, so this first waits for those that it is recording.
        """
        await self._db.pool.execute("SELECT pg_advisory_xact_lock(sendledger.parts_lock())")
        for batch in batches(await self._db.pool.fetch("SELECT * FROM sendledger.regrouped_parts()")):
            sends = {mark: (account, started_at) for mark, account, started_at in batch}
            async with merging.turn(self._db) as connection:
                emails = await merging.not_known_sent(connection, list(sends))
                attempts = [(email, *sends[email.mark]) for email in emails if not email.may_have_gone]
                await self.record_unwitnessed(connection, attempts, "another part of its message")

    async def settle_returned(self) -> int:
        """Holds stray copies against the unsent emails of their families. Returns how many emails that were.

        A forgotten continuation has reached some of its family's recipients, and nothing says which.
        """
        count = 0
        while True:
            if not await continuity.returned_strays(self._db.pool, 1):
                return count
            async with merging.turn(self._db) as connection:
                strays = await continuity.returned_strays(connection, BATCH)
                relatives = {mark: (s.account, s.since) for s in strays for mark in s.relatives}
                copies = await self._record_copies(connection, relatives)
                if any(not copies.isdisjoint(stray.relatives) and not stray.expected for stray in strays):
                    await self.hold(connection, continuity.FOUND)
                await continuity.drop_strays(connection, [stray.mark for stray in strays])
            count += len(copies)

    async def hold(self, connection: Connection, sign: str, remedy: str = _RUN_RECOVER) -> None:
        await merging.hold(connection, f"{sign}: {remedy}", self._ledger.actor)

    async def record_unwitnessed(
        self, connection: Connection, attempts: Sequence[tuple[Email, str, datetime]], name: str
    ) -> None:
        """Gives each email an attempt of this name, on that account and at that time. The emails must be locked."""
        shared = await merging.with_several_recipients(connection, [email.id for email, _, _ in attempts])
        recorded_at = await merging.under_reusable_keys(connection, [email.mark for email, _, _ in attempts])
        steps = []
        for email, account, started_at in attempts:
            policy = self.policy(email.channel, account)
            # A copy does not show which of several recipients the server took, or which of two emails
            # under one key it is of, so a person decides.
            is_shared = email.id in shared and (email.only is None or len(email.only) > 1)
            if is_shared or recorded_at.get(email.mark, started_at) > started_at:
                policy = replace(policy, on_unknown="review")
            decision = partial(
                after_sending.recover_attempt,
                account=account,
                policy=policy,
                started_at=started_at,
                witnessed=name,
            )
            steps.append(Step(email.mark, email.channel, decision))
        await merging.take_steps(self._ledger, connection, steps)

    def policy(self, channel: str, account: str) -> Policy:
        return policy_for(self._config, self._config.channels.get(channel, Channel(account=account)), account)

    async def lag_left(self, lag_seconds: float) -> float:
        """For how much longer a source with this lag may still hide what was sent before the restart."""
        if not lag_seconds or (restarted_at := (await continuity.read(self._db.pool)).restarted_at) is None:
            return 0
        return max(0, lag_seconds - (self._db.clock.now() - restarted_at).total_seconds())

    async def _scan(
        self, account: str, source: Source, since: datetime, watermark: str | None, suspected: bool
    ) -> set[str]:
        mailbox = source.open_for(view_for(self._db, account))
        try:
            with anyio.fail_after(ANSWER_SECONDS):
                await mailbox.watermark()
            with anyio.fail_after(LONGEST_SCAN_SECONDS):
                marks = await mailbox.marks_since(since, watermark, mailbox.ledger.known)
                if suspected and not marks and source.name == "mailbox":
                    await self._check_keeps_copies(account, mailbox)
                return marks
        except TimeoutError:
            raise ScanFailed(f"the {source.name} took too long") from None
        finally:
            with anyio.move_on_after(2, shield=True):
                await mailbox.aclose()

    async def _check_keeps_copies(self, account: str, mailbox: Evidence) -> None:
        """Many SMTP servers file nothing under Sent, and then an empty folder says nothing."""
        installation = await read_installation(self._db)
        accepted = await continuity.last_accepted(self._db, account)
        sought = [Sought(mark, installation.message_id(mark), at) for mark, at in accepted.items()]
        if sought and not any((await mailbox.count(sought, None, mailbox.ledger.known)).values()):
            raise ScanFailed("its evidence has no copy of the last emails that it accepted")

    async def _record_copies(
        self, connection: Connection, copies: dict[str, tuple[str, datetime]]
    ) -> set[str]:
        """Takes each copy's account and earliest time, by mark. Returns the marks that the ledger had as unsent."""
        emails = await merging.not_known_sent(connection, list(copies))
        unsent = {email.mark for email in emails if not email.may_have_gone}
        # An earlier attempt can explain the copy of an email that awaits a repeat. After a restore, so can the repeat.
        restored = bool(unsent or (await continuity.read(connection)).sign)
        forgotten = [email for email in emails if email.mark in unsent or (restored and email.permit)]
        await self.record_unwitnessed(
            connection, [(e, *copies[e.mark]) for e in forgotten], "a copy in the evidence"
        )
        return unsent


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, BATCH)):
        yield batch
