"""Checks personal data against the salted digests in its event. The recipes are those of schema.sql."""

from collections.abc import Callable
from hashlib import sha256

import msgspec
from msgspec import Struct

from daemon.audit.lines import EventLine, Personal
from daemon.store.personal import Content

# Postgres's lower() follows the database's locale: C, libc or ICU.
_LOWERINGS: tuple[Callable[[str], str], ...] = (
    lambda text: text.encode().lower().decode(),
    lambda text: "".join(letter.lower()[0] for letter in text),
    str.lower,
)


class _Digests(Struct):
    digest: str | None = None
    new_digest: str | None = None


class _Attachment(Struct):
    sha256: str


def mismatch(event: EventLine, personal: Personal) -> str | None:
    """The part that is not what the event committed to, if any."""
    if note := personal.note:
        text = note.text if note.label is None else f"{note.text}\n{note.label}"
        if _salted(note.salt, text) != event.private_digest:
            return "note"
    if (refusal := personal.refusal) and _salted(
        refusal.salt, refusal.reason + refusal.input
    ) != event.private_digest:
        return "refused input"
    return _content_mismatch(event, personal.content) if personal.content else None


def _content_mismatch(event: EventLine, c: Content) -> str | None:
    digests = msgspec.json.decode(event.data, type=_Digests)
    revision = event.type == "requested"
    expected = digests.new_digest if revision else digests.digest
    if not any(_content_digest(c, lower) == expected for lower in _LOWERINGS):
        return "content"
    described = msgspec.json.decode(c.attachments or "[]", type=list[_Attachment])
    if [a.sha256 for a in described] != [sha256(file).hexdigest() for file in c.attachment_bytes or ()]:
        return "attachment"
    if revision:
        matches = c.key is None and c.source is None
    else:
        entries = "\n".join(c.recipients + c.cc + c.bcc + c.reply_to)
        matches = _salted(c.salt, _measured(c.key, c.source, entries)) == event.private_digest
    return None if matches else "key, source or a recipient's name"


def _content_digest(c: Content, lower: Callable[[str], str]) -> str:
    people = (
        ",".join(sorted(lower(entry.rpartition("<")[2].rstrip(">")) for entry in entries))
        for entries in (c.recipients, c.cc, c.bcc, c.reply_to)
    )
    follows = None if c.follows is None else str(c.follows)
    fields = (
        c.channel,
        c.sender,
        *people,
        c.subject,
        c.headers,
        c.attachments,
        follows,
        c.text_body,
        c.html_body,
    )
    return _salted(c.salt, _measured(*fields))


def _measured(*values: str | None) -> str:
    return "".join(f"{len((value or '').encode())}:{value or ''}" for value in values)


def _salted(salt: bytes, text: str) -> str:
    if len(salt) != 16:  # or the start of the text could be moved into it
        raise ValueError("a salt has 16 bytes")
    return sha256(salt + text.encode()).hexdigest()
