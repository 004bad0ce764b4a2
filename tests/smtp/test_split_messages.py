"""A message in several parts, when it is cancelled, erased, or forgotten by a restore."""

import asyncpg
import pytest

from daemon.app.intake import look_up
from daemon.db.database import open_database
from daemon.erasure.emails import erase_emails
from daemon.erasure.on_request import erase_all
from projections import events as ev
from tests.audit.logs import all_signed, exported, problems
from tests.erasure.test_erasure import traces_in_dump
from tests.producers.test_identity import ANA, BEN, CY, NEWS, SHOP, send
from tests.support.past import append, ledger_as_daemon, unwatched
from tests.support.rig import until
from tests.support.submission import message

INSERT = "INSERT INTO sendledger.intents (key, raw, recipients) VALUES ('news/1', $1, $2) RETURNING id, key"
OTHER = message("other news", Message_ID="<2@app.test>").decode()


async def test_an_erased_key_knows_a_true_repeat_and_refuses_all_else(rig):
    async with ledger_as_daemon(rig) as ledger:
        db = ledger.db
        for people in ([ANA], [BEN, CY]):
            await append(ledger, (await send(db, *people, key="news/1")).id, ev.Cancelled())
        await erase_all(db, ["news/1"], [], dry_run=False, progress=unwatched)
        for people in ([ANA], [CY, ANA], [BEN]):
            assert (await send(db, *people, key="news/1")).outcome == "duplicate"
        assert (await send(db, ANA, "dee@example.test", key="news/1")).code == "key_erased"
        assert (await send(db, ANA, key="news/1", raw=OTHER)).code == "key_erased"
    assert await traces_in_dump(rig, ANA, BEN, CY, "news/1") == []


@pytest.mark.parametrize("key", ["news/1", None])
async def test_a_part_that_was_erased_by_itself_still_covers_its_people(rig, key):
    async with ledger_as_daemon(rig) as ledger:
        await send(ledger.db, ANA, key=key)
        await append(ledger, part_id := (await send(ledger.db, BEN, key=key)).id, ev.Cancelled())
        assert await erase_emails(ledger, (await ledger.load([part_id])).values(), "retention")
        last = await send(ledger.db, BEN, CY, key=key)
        assert (await look_up(ledger.db, SHOP, last.key)).id == last.id
    assert await rig.db.fetchval("SELECT people FROM sendledger.contents WHERE email_id = $1", last.id) == [
        CY
    ]


@pytest.mark.parametrize("key", ["news/1", None])
async def test_the_key_of_a_part_is_a_key_like_any_other(rig, key):
    async with ledger_as_daemon(rig) as ledger:
        db = ledger.db
        first, part = [await send(db, person, key=key) for person in (ANA, BEN)]
        again = await send(db, BEN, key=part.key)
        assert (again.outcome, again.id) == ("duplicate", part.id)
        assert (await rig.insert(part.key))["code"] == "other_producer"
        for email in (first, part):
            await append(ledger, email.id, ev.Cancelled())
        await erase_all(db, [first.key], [], dry_run=False, progress=unwatched)
        assert (await look_up(db, SHOP, part.key)).id == part.id
        assert (await send(db, BEN, key=part.key)).outcome == "duplicate"
    assert await traces_in_dump(rig, part.key) == []


async def test_erasure_takes_a_refused_request_about_a_later_part(rig):
    async with ledger_as_daemon(rig) as ledger:
        parts = [await send(ledger.db, person, key="news/1") for person in (ANA, BEN)]
        for part in parts:
            await append(ledger, part.id, ev.Cancelled())
        await rig.db.execute(
            "INSERT INTO sendledger.requests (key, action, reason) VALUES ($1, 'retry', 'Ben Okafor rang')",
            parts[1].key,
        )  # refused, since it has no request_key
        await erase_all(ledger.db, ["news/1"], [], dry_run=False, progress=unwatched)
    assert await traces_in_dump(rig, "Okafor", "news/1") == []


@pytest.mark.parametrize("key", ["news/1", None])
async def test_another_message_whose_mark_begins_alike_does_not_get_it_refused(rig, key):
    """Among tens of millions of messages, two will share the first 12 digits by chance."""
    async with open_database(rig.url) as db:
        first = await send(db, ANA, key=key)
        other = await send(db, CY, key="other/1", raw=OTHER)
        await rig.db.execute(
            """UPDATE sendledger.keys SET mark = (
                   SELECT sendledger.message_bound(mark, '0') FROM sendledger.keys WHERE email_id = $1)
               WHERE email_id = $2""",
            first.id, other.id,
        )  # fmt: skip
        assert [(await send(db, person, key=key)).outcome for person in (CY, ANA)] == ["created", "duplicate"]


async def test_other_content_cannot_claim_the_key_of_a_forgotten_message(rig):
    async with open_database(rig.url) as db:
        await send(db, ANA, key="news/1")
        await rig.db.execute(  # recovery brings back only the marks
            "UPDATE sendledger.keys SET key = NULL, salt = NULL, content_id = NULL, producer = NULL"
        )
        for person in (BEN, ANA):
            assert (await send(db, person, key="news/1", raw=OTHER)).code == "key_forgotten"


@pytest.mark.slow
async def test_a_cancellation_reaches_every_part_even_a_later_one(rig):
    rig.write_config()
    async with open_database(rig.url) as db:
        parts = [(await send(db, person, key="news/1")).id for person in (ANA, BEN)]
        other = (await rig.insert("news/1/part/0123456789abcdef"))["id"]
        await rig.db.execute("SELECT sendledger.set_pause('all', true, 'test', 'test')")
        await rig.db.execute("INSERT INTO sendledger.requests (key, action) VALUES ('news/1', 'cancel')")
        await rig.start()

        async def answered():
            return not await rig.db.fetchval(
                "SELECT count(*) FROM sendledger.request_states WHERE verdict IS NULL"
            )

        await until(answered)
        await rig.db.execute("SELECT sendledger.set_pause('all', false, NULL, 'test')")
        parts.append((await send(db, CY, key="news/1")).id)
    await rig.settled()
    states = dict(await rig.db.fetch("SELECT id, state FROM sendledger.email_states"))
    assert states == dict.fromkeys(parts, "cancelled") | {other: "accepted"}
    assert len(rig.inbox) == 1


async def cancel(rig, key):
    await rig.db.execute("INSERT INTO sendledger.requests (key, action) VALUES ($1, 'cancel')", key)


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
async def test_a_part_that_commits_after_the_verdict_is_cancelled_until_a_person_retries_it(rig, isolation):
    await rig.start()
    await rig.db.execute(INSERT, NEWS, ANA)
    await rig.settled()
    async with rig.db.acquire() as producer, producer.transaction(isolation=isolation):
        part = await producer.fetchrow(INSERT, NEWS, BEN)
        await cancel(rig, "news/1")
        await until(lambda: rig.db.fetchval("SELECT verdict FROM sendledger.request_states"))
    assert await rig.settled() == {"accepted": 1, "cancelled": 1}
    assert len(rig.inbox) == 1
    await rig.db.execute(
        "INSERT INTO sendledger.requests (key, action, reason, request_key) VALUES ($1, 'retry', 'wanted', 'one')",
        part["key"],
    )
    await until(lambda: len(rig.inbox) == 2)


@pytest.mark.slow
async def test_a_part_is_not_sent_while_the_cancellation_awaits_its_verdict(rig):
    async with open_database(rig.url) as db:
        parts = [(await send(db, person, key="news/1")).id for person in (ANA, BEN)]
    await cancel(rig, "news/1")
    async with rig.db.acquire() as holder, holder.transaction():
        await holder.execute("SELECT FROM sendledger.request_states FOR UPDATE")  # the verdict waits for this
        await rig.start()
        claimed = "SELECT true FROM sendledger.events WHERE email_id = $1 AND type = 'claimed'"
        await until(lambda: rig.db.fetchval(claimed, parts[1]))
    assert await rig.settled() == {"cancelled": 2}
    assert len(rig.inbox) == 0


async def test_a_transaction_whose_snapshot_lacks_a_part_cannot_cover_its_people_again(rig):
    await rig.db.execute(INSERT, NEWS, ANA)
    async with rig.db.acquire() as producer, producer.transaction(isolation="repeatable_read"):
        await producer.execute("SELECT 1")  # takes the snapshot
        await rig.db.execute(INSERT, NEWS, BEN)
        with pytest.raises(asyncpg.SerializationError):
            await producer.execute(INSERT, NEWS, f"{BEN}, {CY}")


@pytest.mark.slow
async def test_verify_sees_it_if_intake_lets_a_person_into_two_parts(rig):
    await rig.start()
    for people in (ANA, f"{ANA}, {BEN}"):
        await rig.db.execute(INSERT, NEWS, people)
    await rig.settled()
    await until(lambda: all_signed(rig))
    assert problems(await exported(rig.url)) == ""
    await rig.db.execute("""
        CREATE OR REPLACE FUNCTION sendledger.signs_of_parts(of_mark uuid)
        RETURNS TABLE (mark uuid, email_id bigint, recipients text[], account text, started_at timestamptz)
        LANGUAGE plpgsql AS $$ BEGIN END $$""")
    await rig.db.execute(INSERT, NEWS, f"{CY}, {BEN.upper()}")
    await rig.settled()
    await until(lambda: all_signed(rig))
    assert "emails 2 and 3 are parts of one message" in problems(await exported(rig.url))
