"""An erasure that a person asks for, by key or by address."""

import re
from collections.abc import Callable, Sequence

import anyio
from msgspec import Struct

from daemon.app.intake import flaw_in
from daemon.app.reading import find_email
from daemon.db.database import Database
from daemon.erasure import finding
from daemon.erasure.emails import erase_emails
from daemon.errors import UserError
from daemon.ledger.ledger import BATCH, Ledger
from projections.email import FINAL, Email

MOST_TO_OTHERS = 100  # with more, the address is likely a sender's or in a signature
BUSY_TRIES = 10
BUSY_PAUSE_SECONDS = 0.25


class Left(Struct, frozen=True):
    id: int
    key: str | None
    state: str
    reason: str


class Erasure(Struct):
    erased: list[int] = []  # emails, by id
    already_erased: int = 0
    other_rows: int = 0  # refusals, and the notes of suppressions and pauses
    left: list[Left] = []


def read_address(text: str) -> str:
    address = text.strip()
    if flaw_in(address) or len(address) > 254 or not re.fullmatch(r'[^\s@<>,;"]+@[^\s@<>,;"]+', address):
        raise UserError(f"{text!r} is not one bare address, such as ana@example.com")
    return address


async def erase_all(
    db: Database,
    keys: Sequence[str],
    addresses: Sequence[str],
    *,
    dry_run: bool,
    own_address: bool = False,
    progress: Callable[[float], None],
) -> Erasure:
    if (login := await finding.eraser_login(db)) is None:
        raise UserError("erasing needs the role sendledger_daemon, or the schema's owner")
    ledger = Ledger(db, login)
    found = finding.Mentions()
    for key in keys:
        if (email_id := await find_email(db, key)) is not None:
            found.emails.add(email_id)
        elif flaw_in(key) or not await finding.refusals_naming(db, [], [key]):
            hint = ". For an address, use --address" if "@" in key else ""
            raise UserError(f"no email or refusal has the key {key!r}, so nothing was erased{hint}")
    found.emails |= await finding.parts_of(db, keys)  # also where an earlier run erased only the first part
    for address in addresses:
        mentions = await finding.find_address(db, address, progress)
        if not (own_address or dry_run) and len(mentions.emails) > MOST_TO_OTHERS:
            others = await finding.count_to_others(db, mentions.emails, address)
            if others > MOST_TO_OTHERS:
                raise UserError(
                    f"{others:,} emails to other people mention that address, so nothing was erased. "
                    "Look with --dry-run, and add --own-address if you mean it"
                )
        found.emails |= mentions.emails
        found.loose |= mentions.loose
    result = Erasure()
    seen: set[int] = set()
    named = list(keys)
    # A resend or continuation copies the content and the key. They are sought afterwards, when no more can be made.
    while waiting := sorted(found.emails - seen):
        seen.update(waiting)
        for start in range(0, len(waiting), BATCH):
            batch = waiting[start : start + BATCH]
            own_keys = (await finding.keys_of(db, batch)).values()
            # A continuation's mark does not come from its key, so a refused row can match only the key itself.
            named += [key for key in own_keys if key and "/continued/" in key]
            found.emails |= await finding.parts_of(db, own_keys)
            await _erase(ledger, batch, result, dry_run)
            found.emails |= await finding.copies_of(db, batch)
    found.loose |= await finding.refusals_naming(db, seen, named)
    result.other_rows = (
        len(found.loose) if dry_run else await finding.erase_loose(ledger, found.loose, "request")
    )
    return result


async def _erase(ledger: Ledger, ids: Sequence[int], result: Erasure, dry_run: bool) -> None:
    before = await _load(ledger, ids)
    finished = {email.id for email in before.values() if email.state in FINAL}
    done = finished if dry_run else set()
    for tried in range(BUSY_TRIES):
        if not (busy := finished - done):
            break
        await anyio.sleep(BUSY_PAUSE_SECONDS if tried else 0)
        done |= await erase_emails(ledger, [before[email_id] for email_id in busy], "request")
    result.erased += sorted(email_id for email_id in done if not before[email_id].erased)
    result.already_erased += sum(before[email_id].erased for email_id in done)
    left = await _load(ledger, [email_id for email_id in ids if email_id not in done])
    keys = await finding.keys_of(ledger.db, left)
    for email_id, email in sorted(left.items()):
        busy_now = email.state in FINAL and email_id in finished
        reason = "an open transaction is using its key" if busy_now else "it is still open"
        result.left.append(Left(email_id, keys.get(email_id), email.state, reason))


async def _load(ledger: Ledger, ids: Sequence[int]) -> dict[int, Email]:
    emails = await ledger.load(ids)
    if len(emails) < len(ids):
        raise UserError(
            "an email has no row in email_states: run `sendledger replay --rebuild`, then erase again"
        )
    return emails
