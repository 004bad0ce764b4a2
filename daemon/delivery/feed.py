"""The sealed events that webhooks tell of, and how far each webhook has come."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from daemon.db.database import Database

_LAST_POSITION = """coalesce((SELECT first_position + cardinality(event_ids) - 1 FROM sendledger.seals
                              WHERE {} ORDER BY first_position DESC LIMIT 1), 0)"""


class Notice(Struct, frozen=True):
    position: int
    event_id: int
    at: datetime
    type: str
    became: str | None
    data: str
    email_id: int | None
    channel: str | None
    key: str | None
    address: str | None  # of a suppression


def cursor_of(webhook: str) -> str:
    return f"webhook:{webhook}"


async def follow_rename(db: Database, name: str, digests: Sequence[str], others: Sequence[str]) -> None:
    """Moves a cursor back to the one that last served the same receiver, unless that is among the `others`.

    `digests` each stand for the receiver, and the first that is known decides.
    """
    await db.pool.execute(
        """WITH inherited AS (
               INSERT INTO sendledger.cursors AS own
               SELECT $1, former.value FROM unnest($2::text[]) WITH ORDINALITY receiver (name, n)
               JOIN sendledger.cursors served USING (name) JOIN sendledger.cursors former ON former.name = served.value
               WHERE former.name <> ALL ($3::text[]) ORDER BY n LIMIT 1
               ON CONFLICT (name) DO UPDATE SET value = least(own.value::bigint, excluded.value::bigint)::text
           )
           INSERT INTO sendledger.cursors SELECT unnest($2::text[]), $1
           ON CONFLICT (name) DO UPDATE SET value = excluded.value""",
        name,
        [f"url:{digest}" for digest in digests],
        others,
    )


async def open_cursor(db: Database, name: str, since: datetime) -> int:
    """Its position. A new one starts at `since`, and one beyond the ledger's end returns to the end."""
    position: int = await db.pool.fetchval(
        f"""WITH stored AS (
                SELECT value::bigint AS position FROM sendledger.cursors WHERE name = $1
            ), wanted AS (
                SELECT least(coalesce((SELECT position FROM stored), {_LAST_POSITION.format("sealed_at < $2")}),
                             {_LAST_POSITION.format("true")}) AS position
            ), written AS (
                INSERT INTO sendledger.cursors
                SELECT $1, position::text FROM wanted WHERE position IS DISTINCT FROM (SELECT position FROM stored)
                ON CONFLICT (name) DO UPDATE SET value = excluded.value
            )
            SELECT position FROM wanted""",
        name,
        since,
    )
    return position


async def notices_after(db: Database, position: int, limit: int) -> list[Notice]:
    rows = await db.pool.fetch(
        """SELECT n.position, e.id, e.at, e.type, e.became, e.data::text, e.email_id,
                  (SELECT channel FROM sendledger.email_states WHERE id = e.email_id),
                  coalesce((SELECT key FROM sendledger.keys WHERE email_id = e.email_id),
                           (SELECT key COLLATE "C" FROM sendledger.refused_inputs WHERE event_id = e.id)),
                  (SELECT label FROM sendledger.notes WHERE event_id = e.id AND e.stream = 'suppression')
           FROM (SELECT * FROM sendledger.notices WHERE position > $1 ORDER BY position LIMIT $2) n,
                LATERAL (SELECT * FROM sendledger.events WHERE id = n.event_id OFFSET 0) e
           ORDER BY n.position""",
        position,
        limit,
    )
    return [Notice(*row) for row in rows]


async def advance_cursor(db: Database, name: str, position: int, notice: Notice) -> bool:
    """False if another daemon has moved it from `position`, or a restored database has no such notice."""
    moved = await db.pool.fetchval(
        """UPDATE sendledger.cursors SET value = $3::bigint::text
           WHERE name = $1 AND value = $2::bigint::text AND EXISTS (
               SELECT FROM sendledger.notices n JOIN sendledger.events e ON e.id = n.event_id
               WHERE n.position = $3 AND e.at = $4)
           RETURNING true""",
        name,
        position,
        notice.position,
        notice.at,
    )
    return bool(moved)


async def oldest_waiting(db: Database, webhooks: Sequence[str]) -> dict[str, datetime | None]:
    """For each webhook, the time of the first notice that it has not got past."""
    rows = await db.pool.fetch(
        """SELECT (SELECT at FROM sendledger.events WHERE id = (
                       SELECT event_id FROM sendledger.notices WHERE position > c.value::bigint
                       ORDER BY position LIMIT 1))
           FROM unnest($1::text[]) WITH ORDINALITY wanted (name, n) LEFT JOIN sendledger.cursors c USING (name)
           ORDER BY n""",
        [cursor_of(webhook) for webhook in webhooks],
    )
    return {webhook: row[0] for webhook, row in zip(webhooks, rows, strict=True)}
