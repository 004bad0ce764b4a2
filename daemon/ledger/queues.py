"""Finds the emails and requests that are due for a worker. Nothing here locks: the fence settles races."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from asyncpg import Record
from msgspec import Struct

from daemon.db.database import Database
from daemon.ledger.contents import address_from
from daemon.ledger.ledger import EMAIL_COLUMNS, Witnessed, email_from
from projections.email import Email

SMALL_BYTES = 64_000  # larger content is fetched only when a connection is free for it


# Which emails to take: the next in line; or, for a probe, an untried or an already refused one.
Pick = Literal["next", "newest", "random", "refused"]


class Due(Struct, gc=False):
    email: Email
    suppressed: Sequence[str]
    entries: Sequence[str]  # recipients, cc and bcc
    content: Record | None  # for `draft_from`; None if it is large or erased

    @property
    def people(self) -> list[str]:
        """The addresses that this email is to go to."""
        addresses = (
            address_from(self.entries[n]).address for n in self.email.only or range(len(self.entries))
        )
        return [address for address in addresses if address not in self.suppressed]


async def due_emails(
    db: Database,
    account: str,
    priorities: dict[str, int],
    fallback_queues: Sequence[str],
    wanted: int,
    witnessed: Witnessed,
    pick: Pick = "next",
    skipped: Sequence[int] = (),
    most_bytes: int | None = None,
) -> list[Due]:
    rows = await db.pool.fetch(
        "SELECT * FROM sendledger.due_emails($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)",
        account, list(priorities), list(priorities.values()), fallback_queues, wanted, pick,
        skipped, most_bytes, SMALL_BYTES, *witnessed,
    )  # fmt: skip
    return [
        Due(email_from(row), row["suppressed"] or (), row["entries"] or (), row["content"]) for row in rows
    ]


async def seconds_until_due(db: Database, queues: Sequence[str], looked_at: datetime) -> float | None:
    """Until the next email that was not due when the caller last looked. Negative if it is due by now."""
    seconds: float | None = await db.pool.fetchval(
        """SELECT extract(epoch FROM min(next.due_at) - now())::float8 FROM unnest($1::text[]) q (name), LATERAL (
               SELECT due_at FROM sendledger.email_states
               WHERE queue = q.name AND due_at > $2::timestamptz - interval '5 ms'
               ORDER BY due_at LIMIT 1) next""",
        queues,
        looked_at,
    )
    return seconds


async def due_soon(db: Database, queues: Sequence[str], seconds: float) -> list[str]:
    """Those of the queues that have an email due within that time, and the repeat queue of each waiting account."""
    rows = await db.pool.fetch(
        """SELECT q.name FROM unnest($1::text[]) q (name), LATERAL (
               SELECT FROM sendledger.email_states
               WHERE queue = q.name AND due_at <= now() + make_interval(secs => $2) ORDER BY due_at LIMIT 1) due
           UNION ALL SELECT 'repeat:' || name FROM sendledger.accounts WHERE cause IS NOT NULL""",
        queues,
        seconds,
    )
    return [name for (name,) in rows]


async def due_sweeps(db: Database, account: str, most: int) -> list[Email]:
    condition = "s.queue = 'sweep:' || $1 AND s.due_at <= now() ORDER BY s.due_at LIMIT $2"
    return await _emails(db, condition, account, most)


async def put_off_sweeps(db: Database, account: str, most: int) -> list[Email]:
    """The emails that are owed a count, and are waiting because the last try at one failed."""
    condition = "s.queue = 'sweep:' || $1 AND s.due_at > now() AND s.deadline IS NOT NULL ORDER BY s.deadline LIMIT $2"
    emails, now = await _emails(db, condition, account, most), db.clock.now()
    return [email for email in emails if email.sweep_owed_since and email.sweep_owed_since <= now]


async def past_deadline(db: Database, swept_accounts: Sequence[str], most: int) -> list[Email]:
    condition = (
        "s.deadline <= now() AND coalesce(s.queue, '') <> ALL ($1::text[]) ORDER BY s.deadline LIMIT $2"
    )
    return await _emails(db, condition, [f"sweep:{account}" for account in swept_accounts], most)


async def with_lapsed_lease(db: Database) -> list[Email]:
    return await _emails(
        db,
        """s.queue = 'claimed' AND s.owner NOT IN (SELECT name FROM sendledger.daemons WHERE lease_until > now())
           ORDER BY s.due_at""",
    )


async def claimed_long_ago(db: Database, owner: str, seconds: float) -> list[Email]:
    condition = "s.queue = 'claimed' AND s.due_at < now() - make_interval(secs => $2) AND s.owner = $1"
    return await _emails(db, condition + " ORDER BY s.due_at", owner, seconds)


async def without_channel(db: Database, due_before: datetime, most: int) -> list[Email]:
    """Steps from queue to queue in the index, so a long backlog costs nothing."""
    rows = await db.pool.fetch(
        f"""WITH RECURSIVE queues (name) AS (
                SELECT 'channel:' COLLATE "C"
                UNION ALL
                SELECT (SELECT queue FROM sendledger.email_states WHERE queue > name ORDER BY queue LIMIT 1)
                FROM queues WHERE name LIKE 'channel:%'
            )
            SELECT {EMAIL_COLUMNS} FROM queues, LATERAL (
                SELECT * FROM sendledger.email_states WHERE queue = name AND due_at < $1 ORDER BY due_at LIMIT $2) s
            WHERE name LIKE 'channel:_%'
              AND substr(name, 9) COLLATE "default" NOT IN (SELECT name FROM sendledger.channels)""",
        due_before,
        most,
    )
    return [email_from(row) for row in rows]


async def marks_of_refs(db: Database, account: str, refs: Sequence[str]) -> dict[str, str]:
    rows = await db.pool.fetch(
        """SELECT s.provider_ref, sendledger.hex(k.mark)
           FROM sendledger.email_states s JOIN sendledger.keys k ON k.email_id = s.id
           WHERE s.provider_ref = ANY ($1::text[]) AND EXISTS (
               SELECT FROM sendledger.events WHERE email_id = s.id AND data ->> 'account' = $2 OFFSET 0)""",
        refs,
        account,
    )
    return {row[0]: row[1] for row in rows}


async def _emails(db: Database, condition: str, *arguments: object) -> list[Email]:
    query = f"SELECT {EMAIL_COLUMNS} FROM sendledger.email_states s WHERE {condition}"
    return [email_from(row) for row in await db.pool.fetch(query, *arguments)]
