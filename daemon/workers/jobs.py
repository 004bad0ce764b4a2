"""Turns a claimed email into an encoded submission."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio.to_thread
from msgspec import Struct

from daemon.config import Account
from daemon.message.draft import Address, Draft, Outgoing, Parent, Unsendable
from daemon.providers.contract import Provider
from daemon.store.contents import draft_from, load_draft
from daemon.store.database import describe
from daemon.store.queues import SMALL_BYTES, Due
from daemon.workers.runtime import Runtime, log, where
from projections.decide.sending import waits_for_recipients
from projections.email import Email
from projections.events import Policy
from projections.outcomes import NotAccepted

LARGE_BYTES_AT_ONCE = 48_000_000  # each is in memory about four times while it is encoded and sent


class Job(Struct):
    email: Email
    policy: Policy
    priority: int
    suppression: bool
    suppressed_addresses: Sequence[str]
    parent: Parent | None = None
    # Set by Encoder: at once for small content, and otherwise when a connection is free for it.
    encoded: Any = None
    people: Sequence[str] = ()
    envelope: tuple[str, ...] = ()
    suppressed: tuple[int, ...] = ()

    @property
    def is_large(self) -> bool:
        return self.email.size > SMALL_BYTES


class Encoder:
    def __init__(self, runtime: Runtime, account: Account, provider: Provider[Any]) -> None:
        self._runtime = runtime
        self._provider = provider
        name, address = account.sender_parts
        self._sender = Address(address, name)
        self._large_bytes = 0
        self._room = asyncio.Event()

    def encode_small(self, job: Job, due: Due) -> NotAccepted | None:
        return self._encode(
            job, draft_from(due.content, self._sender) if due.content[1] is not None else None
        )

    @asynccontextmanager
    async def encoded_large(self, job: Job) -> AsyncIterator[NotAccepted | None]:
        size = job.email.size
        while self._large_bytes and self._large_bytes + size > LARGE_BYTES_AT_ONCE:
            await self._room.wait()
        self._large_bytes += size
        try:
            draft = await load_draft(self._runtime.db, job.email.content_id, self._sender)
            refusal = await anyio.to_thread.run_sync(self._encode, job, draft)
            del draft
            yield refusal
        finally:
            job.encoded = None
            self._large_bytes -= size
            self._room.set()
            self._room = asyncio.Event()

    def _encode(self, job: Job, draft: Draft | None) -> NotAccepted | None:
        if draft is None:
            return NotAccepted("permanent", "encode", "the ledger no longer has its content")
        email = job.email
        job.people = job.envelope = tuple([person.address for person in (*draft.to, *draft.cc, *draft.bcc)])
        if job.suppression and job.suppressed_addresses:
            left_out = set(job.suppressed_addresses)
            job.suppressed = tuple(n for n, address in enumerate(job.people) if address in left_out)
            job.envelope = tuple(address for address in job.people if address not in left_out)
            if not job.envelope:
                return NotAccepted(
                    "permanent", "encode", "every recipient is suppressed", ", ".join(job.people)
                )
        outgoing = Outgoing(
            draft,
            email.mark,
            self._runtime.installation.message_id(email.mark),
            email.dated_at or email.updated_at,
            job.envelope,
            job.parent,
            waits_for_recipients(email, email.updated_at, job.policy),
        )
        try:
            job.encoded = self._provider.encode(outgoing)
        except Unsendable as error:
            return NotAccepted("permanent", "encode", "it cannot be made into a valid message", str(error))
        except Exception as error:  # ends in review, and blocks nothing
            log.error("encoding failed", email=email.id, error=describe(error), where=where(error))
            return NotAccepted("temporary", "encode", f"encoding failed with {describe(error)}")
        return None
