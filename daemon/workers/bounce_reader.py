"""Reads bounces."""

from daemon.mailboxes.contract import Mailbox
from daemon.workers.runtime import Runtime


async def read_bounces(runtime: Runtime, account: str, mailbox: Mailbox) -> None:
    pass
