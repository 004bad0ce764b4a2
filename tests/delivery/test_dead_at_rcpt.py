"""An address that the server refuses as unknown is suppressed, unless the server refuses everyone."""

from contextlib import AsyncExitStack

import pytest

from daemon.sandbox.faults import Refusal
from tests.support.accounts import smtp_account
from tests.support.rig import until

REFUSALS = {
    "gone": Refusal(550, "5.1.1 Recipient address rejected: User unknown"),
    "plain": Refusal(550, "No such user here"),
    "tenant": Refusal(550, "5.4.1 Recipient address rejected: Access denied. AS(201806281)"),
    "full": Refusal(552, "5.2.2 Mailbox full"),
    "listed": Refusal(550, "5.1.1 See https://www.spamhaus.org/query/ip/192.0.2.1"),
}
EVERYONE = Refusal(550, "5.1.1 User unknown")


def by_name(stage, message):
    return REFUSALS.get(message.recipients[-1].partition("@")[0]) if stage == "RCPT" else None


async def suppressed(rig):
    return {row[0] for row in await rig.db.fetch("SELECT address FROM sendledger.suppressions")}


async def test_a_dead_address_is_suppressed_alone_or_in_company(rig):
    rig.faults.screen = by_name
    await rig.start()
    for name in REFUSALS:  # the account has sent nothing yet, so there is no other mail to compare
        await rig.insert(name, recipients=f"{name}@example.org")
    assert await rig.settled() == {"rejected": len(REFUSALS)}
    await rig.insert("first", recipients="gone@first.example, ana@example.org")
    await rig.insert("last", recipients="ana@example.org", cc="gone@last.example, full@last.example")
    await rig.insert("inside", recipients="gone@inside.example, colleague@example.test")
    assert (await rig.settled())["partial"] == 3
    assert await suppressed(rig) == {
        "gone@example.org", "plain@example.org", "tenant@example.org", "gone@first.example", "gone@last.example",
    }  # fmt: skip
    assert rig.inbox.by_subject == {"first": 1, "last": 1, "inside": 1}
    await rig.insert("again", recipients="Gone@example.org")
    assert "suppressed" in (await rig.wait_state("again", "rejected"))["detail"]


@pytest.mark.slow
async def test_an_account_that_hears_no_such_user_for_everyone_suppresses_nobody(rig):
    accepted = []

    def after_five(stage, message):
        if stage == "RCPT":
            accepted.append(message.recipients[-1])
            return EVERYONE if len(accepted) > 5 else None

    def outsiders(stage, message):
        return EVERYONE if stage == "RCPT" and not message.recipients[-1].endswith("@example.test") else None

    screens = {
        "always": lambda stage, _: EVERYONE if stage == "RCPT" else None,
        "vague": lambda stage, _: Refusal(550, "mailbox unavailable") if stage == "RCPT" else None,
        "midway": after_five,
        "no-relay": outsiders,
    }
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(smtp_account(rig, name)) for name in screens]
        for server, screen in zip(servers, screens.values(), strict=True):
            server.faults.screen = screen
        await rig.start()
        for name in screens:
            for n in range(6):
                people = f"colleague@example.test, a{n}@example.org, b{n}@example.org"
                await rig.insert(
                    f"{name}/{n}", channel=name, recipients=people if n < 2 else f"c{n}@example.org"
                )
        query = """SELECT NOT EXISTS (SELECT FROM sendledger.emails WHERE attempts = 0 AND channel NOT IN (
                       SELECT name FROM sendledger.accounts WHERE cause IS NOT NULL) AND state <> ALL ($1))"""
        await until(lambda: rig.db.fetchval(query, ["rejected", "review"]))
        for server in servers:
            server.faults.clear()
        await rig.settled()
    assert await suppressed(rig) == set()


async def test_a_block_that_ends_during_the_comparison_condemns_nobody(rig):
    rig.smtp.script("RCPT", *["550 No such user here"] * 2)
    await rig.start()
    await rig.insert("live", recipients="ana@example.org")
    assert await rig.settled() == {"accepted": 1}
    assert await suppressed(rig) == set()
