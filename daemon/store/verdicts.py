"""Waiting requests, and the transaction that answers one."""

import asyncpg
import msgspec
from msgspec import Struct

from daemon.store.database import Database
from daemon.store.ledger import Change, Ledger
from projections.events import RequestAnswered, Requested, ResendOrdered, decode_event


class WaitingRequest(Struct, frozen=True):
    id: int
    email_id: int
    actor: str
    request: Requested


class _Overtaken(Exception):
    pass


async def waiting_requests(db: Database, most: int) -> list[WaitingRequest]:
    rows = await db.pool.fetch(
        """SELECT r.id, r.email_id, e.actor, e.data
           FROM (SELECT * FROM sendledger.request_states WHERE verdict IS NULL ORDER BY email_id, id LIMIT $1) r
           JOIN sendledger.events e USING (id) ORDER BY r.id""",
        most,
    )
    return [
        WaitingRequest(request_id, email_id, actor, msgspec.json.decode(data, type=Requested))
        for request_id, email_id, actor, data in rows
    ]


async def record_verdict(ledger: Ledger, change: Change) -> bool:
    """False if the email changed first, so that the request must be judged again."""
    answer, *effects = (decode_event(kind, data) for _, kind, data, _, _ in change.events)
    if not isinstance(answer, RequestAnswered):
        raise TypeError("a verdict begins with request_answered")
    try:
        async with ledger.db.transaction() as connection:
            still_waiting = await connection.fetchval(
                """UPDATE sendledger.request_states SET verdict = $2, detail = $3, answered_at = $4
                   WHERE id = $1 AND verdict IS NULL RETURNING true""",
                answer.request_id, "granted" if answer.granted else "refused", answer.detail, change.after.updated_at,
            )  # fmt: skip
            if not still_waiting:
                return True
            if await ledger.append([change], connection) != [True]:
                raise _Overtaken
            for effect in effects:
                if isinstance(effect, ResendOrdered):
                    places = effect.only or None
                    await connection.execute(
                        "SELECT sendledger.create_resend($1, $2)", answer.request_id, places
                    )
    except (_Overtaken, asyncpg.UniqueViolationError):
        await ledger.refold(change.before.id)
        return False
    return True
