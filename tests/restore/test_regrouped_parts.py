"""A split message that a restore forgot comes again, with its recipients grouped differently."""

import shutil
from collections import Counter

import pytest

from daemon.db.database import open_database
from tests.producers.test_identity import ANA, BEN, CY, send
from tests.production.support import dump, recover, restore
from tests.smtp.test_split_messages import cancel

pytestmark = pytest.mark.slow
DEE = "dee@example.test"


async def send_parts(rig, key, *envelopes):
    async with open_database(rig.url) as db:
        return [await send(db, *people, key=key) for people in envelopes]


def copies(rig):
    return Counter(person for message in rig.inbox.messages for person in message.recipients)


async def forget_a_part(rig, key, *, first_too=False, witness=True):
    """Ana's part and one for Ben and Cy are sent. The restored ledger has at most the first."""
    backup = await dump(rig) if first_too else None
    daemon = await rig.start(lease_seconds=1.5)
    await send_parts(rig, key, [ANA])
    await rig.settled()
    backup = backup or await dump(rig)
    await send_parts(rig, key, [BEN, CY])
    await rig.settled()
    await daemon.stop()
    if not witness:
        shutil.rmtree(rig.folder / "state")
    await restore(rig, backup)


@pytest.mark.parametrize("first_too", [False, True])
@pytest.mark.parametrize("key", ["news/1", None])
async def test_the_witness_tells_who_is_covered(rig, key, first_too):
    await forget_a_part(rig, key, first_too=first_too)
    await recover(rig)
    receipts = await send_parts(rig, key, [ANA, BEN], [CY, DEE], [ANA], [BEN, CY])
    assert [receipt.outcome for receipt in receipts] == ["duplicate", "created", "duplicate", "duplicate"]
    await rig.start(lease_seconds=1.5)
    await rig.settled()
    assert copies(rig) == dict.fromkeys([ANA, BEN, CY, DEE], 1)
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.keys WHERE content_id IS NULL") == 0


@pytest.mark.parametrize("witness", [True, False])
@pytest.mark.parametrize(("key", "first_too"), [("news/1", False), ("news/1", True), (None, True)])
async def test_a_part_from_before_the_recovery_goes_to_review(rig, key, first_too, witness):
    await forget_a_part(rig, key, first_too=first_too, witness=witness)
    early = await send_parts(rig, key, [BEN], [ANA, CY])
    await recover(rig, "--assume-unsent")  # which lets it run with no witness
    [late] = await send_parts(rig, key, [DEE])
    await rig.start(lease_seconds=1.5)
    await rig.settled()
    states = dict(await rig.db.fetch("SELECT id, state FROM sendledger.email_states"))
    assert [states[part.id] for part in early] == ["review", "review"]
    assert late.code == (None if witness else "key_forgotten")
    assert copies(rig) == dict.fromkeys([ANA, BEN, CY, DEE] if witness else [ANA, BEN, CY], 1)


@pytest.mark.parametrize("key", ["news/1", None])
async def test_a_copy_alone_does_not_tell_who_is_covered(rig, key):
    await forget_a_part(rig, key, witness=False)
    await recover(rig, "--assume-unsent")
    regrouped, same = await send_parts(rig, key, [ANA, BEN], [BEN, CY])
    assert (regrouped.code, same.code) == ("key_forgotten", None)
    await rig.start(lease_seconds=1.5)
    await rig.settled()
    assert copies(rig) == dict.fromkeys([ANA, BEN, CY], 1)


async def test_a_forgotten_cancellation_lets_no_new_part_through(rig):
    await send_parts(rig, "news/1", [ANA])
    await rig.db.execute("SELECT sendledger.set_pause('all', true, 'test', 'test')")
    backup = await dump(rig)
    daemon = await rig.start(lease_seconds=1.5)
    await cancel(rig, "news/1")
    await rig.settled()
    await daemon.stop()
    await restore(rig, backup)
    assert (await recover(rig))["orders"] == {"cancelled": 1}
    assert [part.code for part in await send_parts(rig, "news/1", [ANA], [BEN])] == [None, "key_forgotten"]


@pytest.mark.parametrize("witness", [True, False])
@pytest.mark.parametrize("key", ["news/1", None])
async def test_the_key_of_a_forgotten_part_does_not_send_it_again(rig, key, witness):
    backup = await dump(rig)
    daemon = await rig.start(lease_seconds=1.5)
    _, part = await send_parts(rig, key, [ANA], [BEN])
    await rig.settled()
    await daemon.stop()
    if not witness:
        shutil.rmtree(rig.folder / "state")
    await restore(rig, backup)
    [again] = await send_parts(rig, part.key, [BEN])
    await recover(rig, "--assume-unsent")
    await rig.insert("other", recipients=DEE)
    await rig.start(lease_seconds=1.5)
    await rig.settled()
    assert copies(rig) == dict.fromkeys([ANA, BEN, DEE], 1)
    assert again.code == "key_forgotten"
