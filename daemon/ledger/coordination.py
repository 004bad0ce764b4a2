"""What daemons share that is no history: leases, duties, budgets and watermarks."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from daemon.db.database import Connection, Database, monotonic
from daemon.ledger.ledger import Witnessed
from daemon.providers.account import Limits


class Heartbeat(Struct, frozen=True):
    hold: str | None  # as sendledger.reason_to_hold
    incarnation: str


async def renew_lease(
    db: Database,
    connection: Connection,
    daemon: str,
    seconds: float,
    channels: Sequence[str],
    witnessed: Witnessed,
) -> Heartbeat:
    asked_at = monotonic()
    [(hold, incarnation, now)] = await connection.fetch(
        """INSERT INTO sendledger.daemons (name, lease_until, channels)
           VALUES ($1, clock_timestamp() + make_interval(secs => $2), $3)
           ON CONFLICT (name) DO UPDATE SET lease_until = excluded.lease_until, channels = excluded.channels
           RETURNING sendledger.reason_to_hold($4, $5, $6), sendledger.incarnation(), clock_timestamp()""",
        daemon, seconds, channels, *witnessed, timeout=max(seconds / 2, 2),
    )  # fmt: skip
    db.clock.correct(now, asked_at)
    return Heartbeat(hold, incarnation)


async def reason_to_hold(db: Database, witnessed: Witnessed) -> str | None:
    hold: str | None = await db.pool.fetchval("SELECT sendledger.reason_to_hold($1, $2, $3)", *witnessed)
    return hold


async def end_leases(db: Database, daemons: Sequence[str]) -> None:
    """Of daemons known to be gone, and of those that have been silent for a day."""
    await db.pool.execute(
        "DELETE FROM sendledger.daemons WHERE name = ANY ($1::text[]) OR lease_until < now() - interval '1 day'",
        daemons,
    )


async def begin_quiet(db: Database, seconds: float) -> None:
    """Acknowledges a restart of the database. No daemon sends until the others have had time to object."""
    await db.pool.execute(
        """UPDATE sendledger.installation
           SET incarnation = sendledger.incarnation(), quiet_until = now() + make_interval(secs => $1)
           WHERE incarnation IS DISTINCT FROM sendledger.incarnation()""",
        seconds,
    )


async def take_duty(db: Database, duty: str, daemon: str) -> bool:
    """The holder keeps it for as long as its lease. That spares work, and is no fence."""
    holder = await db.pool.fetchval(
        """WITH held AS (
               SELECT u.daemon FROM sendledger.duties u JOIN sendledger.daemons d ON d.name = u.daemon
               WHERE u.name = $1 AND d.lease_until > now()
           ), taken AS (
               INSERT INTO sendledger.duties AS u SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM held)
               ON CONFLICT (name) DO UPDATE SET daemon = excluded.daemon
               WHERE u.daemon = $2  -- another of our workers took it just now
                  OR NOT EXISTS (SELECT FROM sendledger.daemons WHERE name = u.daemon AND lease_until > now())
               RETURNING daemon
           )
           SELECT daemon FROM held UNION ALL SELECT daemon FROM taken""",
        duty,
        daemon,
    )
    return bool(holder == daemon)


async def drop_duties(db: Database, daemon: str) -> None:
    await db.pool.execute("DELETE FROM sendledger.duties WHERE daemon = $1", daemon)


async def take_budget(
    db: Database,
    account: str,
    share: str,
    recipients: Sequence[int],
    limits: Limits,
    reserved: dict[str, int],
) -> tuple[int, float | None]:
    """How many submissions are granted, and the seconds until more may be: None if a daily cap is spent.

    `recipients` has the number of recipients that each wanted submission is charged for. `share` is their
    channel if it is one of `reserved`, and else empty.
    """
    [(granted, wait_seconds)] = await db.pool.fetch(
        "SELECT * FROM sendledger.take_budget($1, $2, $3, $4, $5, $6, $7, $8, $9)",
        account, share, recipients, limits.rate, limits.by_recipient, limits.daily_cap, limits.daily_recipient_cap,
        list(reserved), list(reserved.values()),
    )  # fmt: skip
    return granted, wait_seconds


async def recipients_spent(db: Database, account: str) -> dict[str, int]:
    """How much of the account's daily cap on recipients each share has used."""
    rows = await db.pool.fetch(
        "SELECT channel, sum(recipients) FROM sendledger.budget_spent WHERE account = $1 GROUP BY 1", account
    )
    return {row[0]: row[1] for row in rows}


async def refund_budget(db: Database, account: str, share: str, emails: int, recipients: int) -> None:
    await db.pool.execute(
        """UPDATE sendledger.budget_spent SET emails = emails - $3, recipients = recipients - $4
           WHERE account = $1 AND channel = $2
             AND minute = (SELECT max(minute) FROM sendledger.budget_spent WHERE account = $1 AND channel = $2)""",
        account, share, emails, recipients,
    )  # fmt: skip


async def publish_wait(
    db: Database,
    account: str,
    cause: str | None,
    actor: str,
    known_since: datetime | None = None,
    email_id: int | None = None,
) -> None:
    """Records that an account waits, or with no `cause` that it works again. Only a change makes an event.

    What was known since an earlier time yields to whatever was recorded after it. `email_id` met the trouble.
    """
    await db.pool.execute(
        """WITH old AS (
               SELECT cause FROM sendledger.accounts WHERE name = $1 FOR NO KEY UPDATE
           ), changed AS (
               UPDATE sendledger.accounts a
               SET cause = $2, reported_by = $3, refused_email_id = $5,
                   waiting_since = CASE WHEN $2::text IS NOT NULL THEN coalesce(waiting_since, now()) END
               FROM old
               WHERE name = $1 AND coalesce($2, old.cause) IS NOT NULL AND (held_until > now()) IS NOT TRUE
                 AND ($4::timestamptz IS NULL OR NOT EXISTS (
                   SELECT FROM sendledger.events
                   WHERE type IN ('account_waiting', 'account_resumed') AND data ->> 'account' = $1 AND at > $4))
               RETURNING a.cause, old.cause AS old_cause
           )
           SELECT sendledger.record_event(
               'account', CASE WHEN cause IS NULL THEN 'account_resumed' ELSE 'account_waiting' END, $3,
               json_build_object('account', $1::text, 'cause', cause),
               became => CASE WHEN cause IS NOT NULL THEN 'account_waiting' END)
           FROM changed WHERE (cause IS NULL) <> (old_cause IS NULL)""",
        account, cause, actor, known_since, email_id,
    )  # fmt: skip


async def hold_account(db: Database, account: str, seconds: float, cause: str, actor: str = "daemon") -> None:
    """Makes an account wait for that long, for every daemon. The senders then probe it as usual."""
    await db.pool.execute(
        """WITH old AS (
               SELECT cause FROM sendledger.accounts WHERE name = $1 FOR NO KEY UPDATE
           ), held AS (
               UPDATE sendledger.accounts
               SET cause = $3, reported_by = NULL, refused_email_id = NULL,
                   waiting_since = coalesce(waiting_since, now()),
                   held_until = greatest(held_until, now() + make_interval(secs => $2))
               FROM old WHERE name = $1 RETURNING old.cause
           )
           SELECT sendledger.record_event('account', 'account_waiting', $4,
               json_build_object('account', $1::text, 'cause', $3::text), became => 'account_waiting')
           FROM held WHERE cause IS NULL""",
        account, seconds, cause, actor,
    )  # fmt: skip


async def unattended_wait(db: Database, account: str, daemon: str) -> tuple[str | None, bool]:
    """The cause of an account's wait that no other live daemon will end, and whether the account is held."""
    row = await db.pool.fetchrow(
        """SELECT cause, (held_until > now()) IS TRUE FROM sendledger.accounts a
           WHERE name = $1 AND NOT EXISTS (
               SELECT FROM sendledger.daemons WHERE name = a.reported_by AND name <> $2 AND lease_until > now())""",
        account,
        daemon,
    )
    return (row[0], row[1]) if row else (None, False)


async def store_watermark(db: Database, account: str, value: str) -> None:
    await db.pool.execute(
        """WITH old AS (DELETE FROM sendledger.watermarks WHERE account = $1 AND taken_at < now() - interval '35 days')
           INSERT INTO sendledger.watermarks VALUES ($1, now(), $2)""",
        account,
        value,
    )


async def watermark_before(db: Database, account: str, moment: datetime) -> str | None:
    value: str | None = await db.pool.fetchval(
        "SELECT value FROM sendledger.watermarks WHERE account = $1 AND taken_at < $2 ORDER BY taken_at DESC LIMIT 1",
        account,
        moment,
    )
    return value


async def read_cursor(db: Database, name: str) -> str | None:
    value: str | None = await db.pool.fetchval("SELECT value FROM sendledger.cursors WHERE name = $1", name)
    return value


async def write_cursor(db: Database, name: str, value: str, incarnation: str | None) -> bool:
    """Whether the database is still that incarnation. A restored one lacks what was read up to there."""
    status = await db.pool.execute(
        """INSERT INTO sendledger.cursors SELECT $1, $2 WHERE sendledger.incarnation() = $3
           ON CONFLICT (name) DO UPDATE SET value = excluded.value""",
        name,
        value,
        incarnation,
    )
    return status == "INSERT 0 1"


# Over the table continuity. It is the present for as long as there are signs of a restore.
RESTORED_AT = """CASE WHEN moved OR sign IS NOT NULL OR EXISTS (SELECT FROM sendledger.paused WHERE scope = 'restore')
                       THEN now() ELSE restored_at END"""


async def restored_at(db: Database) -> datetime | None:
    """The ledger may have forgotten what it was told before this time."""
    at: datetime | None = await db.pool.fetchval(f"SELECT {RESTORED_AT} FROM sendledger.continuity")
    return at
