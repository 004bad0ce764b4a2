"""Stored drafts, as the message layer takes them."""

from collections.abc import Mapping

import msgspec
from asyncpg import Record

from daemon.db.database import Database
from daemon.ledger.ledger import storable
from daemon.message.draft import Address, Attachment, Draft


def address_from(entry: str) -> Address:
    if entry[-1] != ">":
        return Address(entry)
    name, _, address = entry[:-1].rpartition(" <")
    return Address(address, name)


def draft_from(row: Record, default_sender: Address) -> Draft:
    """From a row of the view `sendable`."""
    sender, headers = row["sender"], row["headers"]
    return Draft(
        sender=address_from(sender) if sender else default_sender,
        to=_addresses(row["recipients"]),
        cc=_addresses(row["cc"]),
        bcc=_addresses(row["bcc"]),
        reply_to=_addresses(row["reply_to"]),
        subject=row["subject"] or "",
        text_body=row["text_body"] or b"",
        html_body=row["html_body"] or b"",
        attachments=_attachments(row) if row["attachments"] else (),
        headers=tuple(msgspec.json.decode(headers).items()) if headers else (),
        raw=row["raw"] or b"",
        message_id=row["message_id"],
        return_path=row["return_path"],
        unconvertible=row["unconvertible"],
    )


def _addresses(entries: list[str]) -> tuple[Address, ...]:
    return tuple(map(address_from, entries)) if entries else ()


def _attachments(row: Record) -> tuple[Attachment, ...]:
    files = zip(msgspec.json.decode(row["attachments"]), row["attachment_bytes"] or (), strict=True)
    return tuple(Attachment(f["filename"], f["content_type"], data, f["cid"]) for f, data in files)


async def load_draft(db: Database, content_id: int | None, default_sender: Address) -> Draft | None:
    row = await db.pool.fetchrow("SELECT * FROM sendledger.sendable WHERE id = $1", content_id)
    return draft_from(row, default_sender) if row else None


async def given_by_provider(db: Database, message_ids: Mapping[int, str]) -> set[int]:
    """Of these emails, those whose Message-ID, as the provider shows it, is certainly not a raw message's own.

    Only such an id may go into an event, where it cannot be erased.
    """
    if not message_ids:
        return set()
    rows = await db.pool.fetch(
        """SELECT email_id FROM unnest($1::bigint[], $2::text[]) shown (email_id, message_id)
           WHERE (SELECT c.raw IS NULL
                         OR position(convert_to(btrim(shown.message_id, '<>'), 'UTF8') IN substr(c.raw, 1, 300000)) = 0
                  FROM sendledger.keys k JOIN sendledger.contents c ON c.id = k.content_id
                  WHERE k.email_id = shown.email_id)""",
        list(message_ids),
        [storable(one) for one in message_ids.values()],
    )
    return {row[0] for row in rows}
