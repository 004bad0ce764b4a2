"""An email with many recipients, under an account's rate and daily cap."""

import pytest

from daemon.providers.sendgrid.log import MOST_LISTED
from daemon.providers.sendgrid.settings import SendgridAccount
from tests.support.accounts import add_channel


def test_sendgrids_default_rate_keeps_each_second_within_one_listing():
    account = SendgridAccount(sender="shop@example.test")
    assert account.limits.by_recipient
    assert 2 * account.limits.rate + account.most_recipients() < MOST_LISTED


@pytest.mark.slow
async def test_an_email_that_can_never_fit_its_share_goes_in_parts(rig):
    rig.account |= {"daily_recipient_cap": 10, "sender": "shop@shop.example"}
    add_channel(rig, "reset", reserved_per_day=4)
    people = [f"{n}@example.test" for n in range(8)]
    await rig.start()
    await rig.insert_many(1, "early", "reset")
    await rig.inbox.wait_for(1)
    await rig.insert("crowd", recipients=", ".join(people))
    await rig.inbox.wait_for(2)
    await rig.insert_many(3, "late", "reset")
    await rig.inbox.wait_for(5)
    assert [len(message.recipients) for message in rig.inbox.messages] == [1, 6, 1, 1, 1]
    await rig.db.execute("UPDATE sendledger.budget_spent SET minute = minute - interval '25 hours'")
    await rig.inbox.wait_for(6)
    assert rig.inbox.messages[1].recipients + rig.inbox.messages[5].recipients == people


async def test_people_past_the_cap_are_not_rejected_with_the_dead_ones_ahead_of_them(rig):
    rig.account |= {"daily_recipient_cap": 2, "sender": "shop@shop.example"}
    dead = ["gone@example.test", "left@example.test"]
    rig.smtp.recipient_replies = dict.fromkeys(dead, "550 5.1.1 No such user")
    await rig.start()
    await rig.insert("crowd", recipients=", ".join([*dead, "ana@example.test"]))
    assert await rig.settled() == {"partial": 1}
    assert [list(message.recipients) for message in rig.inbox.messages] == [["ana@example.test"]]


async def test_an_email_is_cut_to_the_room_that_an_overspending_channel_leaves(rig):
    rig.account |= {"daily_recipient_cap": 10, "sender": "shop@shop.example"}
    add_channel(rig, "reset", reserved_per_day=4)
    await rig.start()
    await rig.insert_many(7, "early", "reset")
    await rig.inbox.wait_for(7)
    await rig.insert("crowd", recipients=", ".join(f"{n}@example.test" for n in range(8)))
    await rig.inbox.wait_for(8, timeout=15)
    assert len(rig.inbox.messages[7].recipients) == 3
