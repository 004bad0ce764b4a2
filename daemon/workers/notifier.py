"""Sends outgoing webhooks."""

from daemon.config import Webhook
from daemon.workers.runtime import Runtime


async def notify(runtime: Runtime, name: str, webhook: Webhook) -> None:
    pass
