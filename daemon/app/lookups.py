"""Small reads that only the page and the API make."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal
from uuid import UUID

from msgspec import Struct

from daemon.app.callers import Caller
from daemon.db.database import Database
from projections.email import Delivery, State

MOST_POSITIONS_SEARCHED = 100_000  # in one call, for the rows of one producer


class Outcome(Struct, frozen=True):
    position: int
    at: datetime
    id: int
    key: str | None
    channel: str
    state: State
    delivery: Delivery | None
    detail: str
    continues: int | None
    sent_to: str | None
    still_to: str | None
    producer: str | None


class Feed(Struct, frozen=True):
    """Pass `next` as `after`, and `as_of` as it is, in the following call. There is more until `next` is `latest`."""

    outcomes: list[Outcome]
    next: int
    as_of: datetime
    latest: int


class RequestRecord(Struct, frozen=True):
    """`verdict` is null until a daemon has answered."""

    id: int
    email_id: int | None
    key: str | None
    action: str | None
    actor: str
    verdict: Literal["granted", "refused"] | None
    detail: str | None


async def read_outcomes(db: Database, caller: Caller, after: int, as_of: datetime | None, limit: int) -> Feed:
    """A restore may give positions anew, so with `as_of` it goes back to the last one that was given by then."""
    [(now, latest, after)] = await db.pool.fetch(
        """SELECT clock_timestamp(), (SELECT coalesce(max(position), 0) FROM sendledger.notices),
                  sendledger.resume_after($1, $2)""",
        after, as_of,
    )  # fmt: skip
    end = latest if caller.producer is None else min(latest, after + MOST_POSITIONS_SEARCHED)
    # The view shows the daemon's role everything, so replies and addresses are taken out here.
    rows = await db.pool.fetch(
        """SELECT o.position, o.at, o.id,
                  CASE WHEN $4 OR $5 IS NOT NULL THEN o.key ELSE sendledger.masked(o.key) END,
                  o.channel, o.state, o.delivery,
                  CASE WHEN NOT $4 AND starts_with(o.detail, s.detail) THEN s.detail ELSE o.detail END,
                  o.continues, CASE WHEN $4 THEN o.sent_to END, CASE WHEN $4 THEN o.still_to END, o.producer
           FROM (SELECT * FROM sendledger.outcomes
                 WHERE position > $1 AND position <= $2 AND ($5::text IS NULL OR producer = $5)
                 ORDER BY position LIMIT $3) o,
           LATERAL (SELECT detail FROM sendledger.email_states WHERE id = o.id OFFSET 0) s ORDER BY o.position""",
        after, end, limit, caller.reads_mail, caller.producer,
    )  # fmt: skip
    return Feed([Outcome(*row) for row in rows], rows[-1][0] if len(rows) == limit else end, now, latest)


async def read_requests(db: Database, caller: Caller, ids: Sequence[int]) -> list[RequestRecord]:
    rows = await db.pool.fetch(
        """SELECT r.* FROM unnest($1::bigint[]) wanted, LATERAL (
               SELECT id, email_id, key, action, actor, verdict, detail FROM sendledger.requests
               WHERE id = wanted OFFSET 0) r
           WHERE $2::text IS NULL
              OR r.actor = $3 AND $2 = (SELECT producer FROM sendledger.keys WHERE email_id = r.email_id)""",
        ids,
        caller.producer,
        caller.name,
    )
    return [RequestRecord(*row) for row in rows]


async def read_bodies(db: Database, email_id: int) -> dict[str, str]:
    """The whole text_body and html_body of the draft that stands. Empty if there is none."""
    row = await db.pool.fetchrow(
        """SELECT coalesce(text_body, '') AS text_body, coalesce(html_body, '') AS html_body
           FROM sendledger.contents WHERE id = (SELECT content_id FROM sendledger.email_states WHERE id = $1)""",
        email_id,
    )
    return dict(row or {})


async def marks_of(db: Database, email_ids: Sequence[int | None]) -> list[UUID]:
    """In order. Unlike an id, a mark names the same email after a restore."""
    rows = await db.pool.fetch(
        """SELECT (SELECT mark::text FROM sendledger.keys WHERE email_id = id)
           FROM unnest((SELECT $1::bigint[])) WITH ORDINALITY wanted (id, n) ORDER BY n""",
        email_ids,
    )
    return [UUID(row[0]) for row in rows]


async def find_by_mark(db: Database, caller: Caller, mark: UUID) -> int | None:
    found: int | None = await db.pool.fetchval(
        "SELECT email_id FROM sendledger.keys WHERE mark = $1 AND ($2::text IS NULL OR producer = $2)",
        mark, caller.producer,
    )  # fmt: skip
    return found
