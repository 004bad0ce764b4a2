"""A source of evidence that works again is asked about what it missed, however long it was away."""

from datetime import timedelta

from daemon.db.database import open_database
from daemon.ledger.ledger import Ledger
from daemon.sandbox.faults import Fault
from projections.events import Swept
from tests.support.rig import until


async def test_an_unknown_does_not_sit_out_its_wait_once_the_mailbox_is_back(rig):
    rig.imap.mode = "fail"
    rig.faults.add(Fault.DROP_AFTER)
    daemon = await rig.start()
    await rig.insert("lost")
    await until(lambda: "could not count" in daemon.log)
    await daemon.stop()
    async with open_database(rig.url) as db:  # as after an hour of failures
        ledger = Ledger(db, "test")
        [email] = (await ledger.load([1])).values()
        await ledger.apply(
            email, lambda _, now: [Swept("shop", None, "down", next_at=now + timedelta(minutes=30))]
        )

    rig.imap.mode = "ok"
    await rig.start()
    await rig.wait_state("lost", "accepted")
    assert len(rig.inbox) == 1
