"""A repeat or a split message, when it meets a race, a restore, an erasure or a server that commits lazily."""

import asyncio

from daemon.app.callers import Caller
from daemon.app.intake import Intent, submit
from daemon.db.database import open_database
from daemon.erasure.on_request import erase_all
from projections import events as ev
from tests.support.past import append, ledger_as_daemon, unwatched
from tests.support.rig import until
from tests.support.submission import message

ANA, BEN, CY = (f"{name}@example.test" for name in ("ana", "ben", "cy"))
SHOP = Caller("shop-app", "producer", "shop")
NEWS = message("news", Message_ID="<1@app.test>").decode()


async def send(db, *people, key=None, raw=NEWS):
    """As SMTP submission does."""
    intent = Intent(key=key, key_seconds=None if key else "auto", raw=raw, recipients=", ".join(people))
    return (await submit(db, SHOP, [intent]))[0]


async def test_overlapping_parts_that_arrive_at_once_cover_each_person_once(rig):
    async with open_database(rig.url) as db, rig.db.acquire() as holder:
        async with holder.transaction():
            await holder.execute("LOCK sendledger.unsealed")  # so that neither commits before both have begun
            both = asyncio.gather(send(db, ANA, BEN), send(db, BEN, CY))

            async def both_wait():
                return await rig.lock_waiters() == 2

            await until(both_wait)
        await both
    assert sorted(row[0] for row in await rig.db.fetch("SELECT unnest(people) FROM sendledger.contents")) == [
        ANA, BEN, CY,
    ]  # fmt: skip


async def test_a_later_part_that_a_restore_forgot_is_known_by_its_envelope(rig):
    async with open_database(rig.url) as db:
        first = {person: (await send(db, person, key="news/1")).id for person in (ANA, BEN)}
        await rig.db.execute(  # recovery brings back only the marks
            "UPDATE sendledger.keys SET key = NULL, salt = NULL, content_id = NULL, producer = NULL"
        )
        assert (await send(db, BEN, key="news/1")).id == first[BEN]
        assert (await send(db, ANA, key="news/1")).id == first[ANA]


async def test_the_parts_of_a_message_are_erased_together(rig):
    async with ledger_as_daemon(rig) as ledger:
        db = ledger.db

        async def erased(keys, addresses, *parts):
            for part in parts:
                await append(ledger, part.id, ev.Cancelled())
            return (await erase_all(db, keys, addresses, dry_run=False, progress=unwatched)).erased

        parts = [await send(db, person, key="news/1") for person in (ANA, BEN)]
        await append(ledger, (await rig.insert("news/1/part/two"))["id"], ev.Cancelled())
        assert await erased(["news/1"], [], *parts) == [part.id for part in parts]

        parts = [await send(db, person, key="news/2") for person in (ANA, CY)]
        await erased([], [CY], *parts)
        assert (await send(db, ANA, BEN, key="news/2")).code == "key_erased"


async def test_a_receipt_waits_for_the_disk_though_the_server_would_not(rig):
    await rig.db.execute(f"""
        ALTER DATABASE {rig.database} SET synchronous_commit = off;
        CREATE TABLE public.commits (setting text);
        CREATE FUNCTION public.note_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.commits VALUES (current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER note AFTER INSERT ON sendledger.keys INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION public.note_commit()""")
    async with open_database(rig.url) as db:
        await send(db, ANA)
    assert await rig.db.fetchval("SELECT setting FROM public.commits") == "on"


async def test_a_restore_does_not_prolong_an_expiring_key(rig):
    assert (await rig.cli("backup", "ledger.gz")).code == 0
    await rig.start(lease_seconds=1)
    await rig.insert("alarm/1", key_seconds="3600")
    await rig.settled()
    restore_began = await rig.db.fetchval("SELECT clock_timestamp()")
    assert (await rig.cli("restore", "ledger.gz", "--overwrite")).code == 0
    assert (await rig.insert("alarm/1", key_seconds="3600"))["outcome"] == "duplicate"
    since = await rig.db.fetchval("SELECT extract(epoch FROM clock_timestamp() - $1)::text", restore_began)
    assert (await rig.insert("alarm/1", key_seconds=since))["outcome"] == "created"
