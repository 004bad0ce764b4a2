"""Finds personal data wherever the ledger holds it, and erases what lies outside any email's stream."""

import re
import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from typing import Literal

import idna
from msgspec import Struct

from daemon.app.reading import RESENDS
from daemon.db.database import Database
from daemon.erasure.decoding import readings
from daemon.erasure.emails import Cause
from daemon.ledger.ledger import BATCH, Ledger

PAGE = 2000
Table = Literal["contents", "notes", "refused_inputs", "keys"]
_ID: dict[Table, str] = {
    "contents": "id",
    "notes": "event_id",
    "refused_inputs": "event_id",
    "keys": "email_id",
}
_LETTER = r"A-Za-z0-9\u00c0-\u052f"  # of scripts that put spaces between words
_ESCAPE = r"\\[nrt]|\\u00[0-9a-f]{2}|\\[0-7]{3}|%(?:25)?[0-9a-f]{2}"


class Mentions(Struct):
    emails: set[int] = set()
    loose: set[int] = set()  # the events of refusals, suppressions and pauses


def _spellings(character: str) -> str:
    """In either case; plain, or as a URL, JSON or `encode(bytes, 'escape')` has it. No locale plays a part."""
    if character.isascii() and character.isalnum():
        return character
    forms = set()
    for cased in {character, character.lower(), character.upper(), character.upper().lower()}:
        if len(cased) == 1:
            forms |= {
                cased,
                "".join(f"%{byte:02x}" for byte in cased.encode()),
                "".join(f"%25{byte:02x}" for byte in cased.encode()),
                "".join(f"\\{byte:03o}" for byte in cased.encode()),
                "\\u" + cased.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u"),
            }
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"


def _patterns(address: str) -> tuple[str, str, str]:
    """The address anywhere; in prose, where mary.ana@ is not ana@; and in a key, where any sign may set it off."""
    local, _, domain = address.rpartition("@")
    domains = {domain}
    with suppress(UnicodeError):
        domains |= {idna.encode(domain, uts46=True).decode(), idna.decode(domain, uts46=True)}
    forms = {unicodedata.normalize(form, f"{local}@{spelt}") for form in ("NFC", "NFD") for spelt in domains}
    anywhere = f"(?:{'|'.join(''.join(map(_spellings, form)) for form in sorted(forms))})"
    edge = f"^|[^{_LETTER}]|{_ESCAPE}"
    return (
        anywhere,
        f"(?:^|[^{_LETTER}._+'-]|{_ESCAPE})[._+'-]*{anywhere}(?![.-]?[{_LETTER}]|-+[{_LETTER}]+\\.[{_LETTER}])",
        f"(?:{edge}){anywhere}(?![{_LETTER}])",
    )


def _quotes(text: str) -> str:
    return f'(({text}) COLLATE "C" ~* $3 AND ({text}) COLLATE "C" ~* $4)'


def _is_named_after(key: str, recipients: str) -> str:
    """A key such as welcome-mary-ana@… is not ana's if its email goes to mary-ana."""
    return f"""(({key}) COLLATE "C" ~* $3 AND ({key}) COLLATE "C" ~* $5 AND NOT EXISTS (
        SELECT FROM regexp_split_to_table({recipients}, '[\\s<>,;"]+') other
        WHERE other COLLATE "C" ~* $3 AND other COLLATE "C" !~* $4 AND strpos(lower({key}), lower(other)) > 0))"""


_DRAFT_TEXT = """concat_ws(' ', sender, array_to_string(recipients || cc || bcc || reply_to, ' '), subject, headers,
                           attachments, text_body, html_body, return_path, encode(raw, 'escape'))"""
_PEOPLE = "array_to_string(people, ' ')"
_PEOPLE_OF_EMAIL = f"""(SELECT {_PEOPLE} FROM sendledger.keys k JOIN sendledger.contents c ON c.id = k.content_id
                        WHERE k.email_id = {{}})"""
_REFUSED_NAMES = "concat_ws(' ', key, input ->> 'request_key', input ->> 'follows', input ->> 'source')"
_OF_NOTE = "(SELECT email_id FROM sendledger.events WHERE id = t.event_id)"
# For each table: the email and the event of a row, and whether it mentions the address.
_SEARCHES: dict[Table, tuple[str, str]] = {
    "keys": ("email_id, NULL", _is_named_after("key", _PEOPLE_OF_EMAIL.format("t.email_id"))),
    "contents": (
        "email_id, id",
        f"""{_quotes(_DRAFT_TEXT)} OR {_is_named_after("source", _PEOPLE)} OR attachment_bytes IS NOT NULL
            AND EXISTS (SELECT FROM unnest(attachment_bytes) file, encode(file, 'escape') text
                        WHERE {_quotes("text")})""",
    ),
    "notes": (
        f"{_OF_NOTE}, event_id",
        f"""{_quotes("concat_ws(' ', text, label)")}
            OR {_is_named_after("concat_ws(' ', text, label)", _PEOPLE_OF_EMAIL.format(_OF_NOTE))}
            AND (SELECT type = 'intent_repeated' OR type = 'requested' AND label COLLATE "C" ~* $5
                 FROM sendledger.events WHERE id = t.event_id)""",
    ),
    "refused_inputs": (
        "NULL, event_id",
        f"""{_quotes("reason || ' ' || input::text")} OR {_is_named_after(_REFUSED_NAMES, "input ->> 'recipients'")}
            OR EXISTS (SELECT FROM jsonb_each_text(input) WHERE {_quotes("value")})""",
    ),
}


async def count_to_others(db: Database, email_ids: Collection[int], address: str) -> int:
    """How many of these emails were not addressed to that person."""
    count: int = await db.pool.fetchval(
        """SELECT count(*) FROM sendledger.keys k JOIN sendledger.contents c ON c.id = k.content_id
           WHERE k.email_id = ANY ($1::bigint[]) AND NOT EXISTS (
               SELECT FROM unnest(c.people) person
               WHERE sendledger.address_mark(person) = sendledger.address_mark($2))""",
        list(email_ids),
        address,
    )
    return count


async def _page_end(db: Database, table: Table, after: int) -> int | None:
    column = _ID[table]
    end: int | None = await db.pool.fetchval(
        f"""SELECT max({column})
            FROM (SELECT {column} FROM sendledger.{table} WHERE {column} > $1 ORDER BY 1 LIMIT {PAGE}) page""",
        after,
    )
    return end


async def find_address(db: Database, address: str, progress: Callable[[float], None]) -> Mentions:
    """Reads everything that is not erased yet, a page at a time."""
    found = Mentions()
    patterns = _patterns(address)
    for done, (table, (columns, mentions)) in enumerate(_SEARCHES.items()):
        column = _ID[table]
        last = await db.pool.fetchval(f"SELECT max({column}) FROM sendledger.{table}") or 1
        after = 0
        while (end := await _page_end(db, table, after)) is not None:
            async with db.transaction(snapshot=True) as connection:
                await connection.execute("SET LOCAL jit = off")
                rows = await connection.fetch(
                    f"""SELECT {columns} FROM sendledger.{table} t
                        WHERE {column} > $1 AND {column} <= $2 AND $4::text IS NOT NULL AND ({mentions})""",
                    after, end, *patterns,
                )  # fmt: skip
            found.emails.update(email_id for email_id, _ in rows if email_id is not None)
            found.loose.update(event_id for email_id, event_id in rows if email_id is None)
            if table == "refused_inputs":
                found.loose |= await _encoded_mentions(db, after, end, *patterns[:2])
            after = end
            progress((done + min(1, end / last)) / len(_SEARCHES))
    return found


async def _encoded_mentions(db: Database, after: int, end: int, *patterns: str) -> set[int]:
    """The refused rows of this page whose message or files hold the address in an encoding.

    What intake accepts is stored decoded, but a refused row is kept as it came.
    """
    expressions = [re.compile(pattern, re.IGNORECASE) for pattern in patterns]
    found = set()
    async with db.transaction(snapshot=True) as connection:
        async for event_id, text in connection.cursor(
            """SELECT event_id, concat_ws(E'\\n\\n', input ->> 'raw', input ->> 'attachments')
               FROM sendledger.refused_inputs
               WHERE event_id > $1 AND event_id <= $2 AND input ?| '{raw,attachments}'""",
            after, end, prefetch=1,  # a row can be large
        ):  # fmt: skip
            if any(
                all(expression.search(reading) for expression in expressions) for reading in readings(text)
            ):
                found.add(event_id)
    return found


async def refusals_naming(db: Database, emails: Collection[int], keys: Collection[str]) -> set[int]:
    """The refused rows that give one of these keys, or the key or `#id` of one of these emails."""
    found: set[int] = set()
    after = 0
    while (end := await _page_end(db, "refused_inputs", after)) is not None:
        rows = await db.pool.fetch(
            """SELECT event_id FROM sendledger.refused_inputs r,
                   unnest(ARRAY[input ->> 'key', input ->> 'follows']) given, sendledger.key_mark(given) given_mark
               WHERE event_id > $1 AND event_id <= $2 AND given IS NOT NULL AND (
                   given IN (SELECT '#' || unnest($3::bigint[]))
                   OR given_mark IN (SELECT mark FROM sendledger.keys WHERE email_id = ANY ($3::bigint[])
                                     UNION ALL SELECT sendledger.key_mark(unnest($4::text[]))))""",
            after, end, list(emails), list(keys),
        )  # fmt: skip
        found.update(row[0] for row in rows)
        after = end
    return found


async def copies_of(db: Database, emails: Collection[int]) -> set[int]:
    """Their resends and continuations, and of a continuation the email that it continues."""
    rows = await db.pool.fetch(
        f"""{RESENDS}
            UNION ALL SELECT id FROM sendledger.email_states WHERE continues = ANY ($1::bigint[])
            UNION ALL SELECT continues FROM sendledger.email_states
                      WHERE id = ANY ($1::bigint[]) AND continues IS NOT NULL""",
        list(emails),
    )
    return {row[0] for row in rows}


async def parts_of(db: Database, keys: Collection[str | None]) -> set[int]:
    """All parts of the split messages that these keys, or parts with these keys, belong to."""
    rows = await db.pool.fetch(
        """SELECT part.email_id
           FROM (SELECT DISTINCT regexp_replace(sendledger.clean_key(unnest($1::text[])), $2, '') COLLATE "C") s (stem),
           LATERAL (SELECT email_id, content_id, key FROM sendledger.keys
                    WHERE key = stem OR key > stem || '/part/' AND key < stem || '/part0' OFFSET 0) part
           WHERE regexp_replace(key, $2, '') = stem
             AND (SELECT raw IS NOT NULL FROM sendledger.contents WHERE id = part.content_id)""",
        list(keys),
        "/part/[0-9a-f]{16}$",
    )
    return {row[0] for row in rows}


async def families_of(db: Database, emails: Collection[int]) -> list[list[int]]:
    """The ids of each email that a producer inserted and of its continuations, given any of them."""
    rows = await db.pool.fetch(
        """SELECT first || ARRAY(SELECT id FROM sendledger.email_states WHERE continues = first)
           FROM (SELECT DISTINCT coalesce(continues, id) AS first FROM sendledger.email_states
                 WHERE id = ANY ($1::bigint[])) firsts""",
        list(emails),
    )
    return [row[0] for row in rows]


async def awaiting_verdicts(db: Database, emails: Collection[int]) -> set[int]:
    rows = await db.pool.fetch(
        "SELECT email_id FROM sendledger.request_states WHERE verdict IS NULL AND email_id = ANY ($1::bigint[])",
        list(emails),
    )
    return {row[0] for row in rows}


async def keys_of(db: Database, emails: Collection[int]) -> dict[int, str | None]:
    rows = await db.pool.fetch(
        "SELECT email_id, key FROM sendledger.keys WHERE email_id = ANY ($1::bigint[])", list(emails)
    )
    return {row[0]: row[1] for row in rows}


async def eraser_login(db: Database) -> str | None:
    """The database login, if it may erase."""
    login: str | None = await db.pool.fetchval(
        "SELECT session_user WHERE has_table_privilege('sendledger.contents', 'DELETE')"
    )
    return login


async def erase_loose(ledger: Ledger, event_ids: Collection[int], cause: Cause) -> int:
    """Deletes the refused inputs and notes of events that belong to no email. Returns how many there were."""
    ids = sorted(event_ids)
    deleted = 0
    for start in range(0, len(ids), BATCH):
        rows = await ledger.db.pool.fetch(
            """WITH inputs AS (
                   DELETE FROM sendledger.refused_inputs WHERE event_id = ANY ($1::bigint[]) RETURNING event_id
               ), remarks AS (
                   DELETE FROM sendledger.notes WHERE event_id = ANY ($1::bigint[]) RETURNING event_id
               )
               SELECT count(*), sendledger.record_event(
                   'control', 'traces_erased', $2, json_build_object('rows', count(*), 'cause', $3::text))
               FROM (TABLE inputs UNION ALL TABLE remarks) gone HAVING count(*) > 0""",
            ids[start : start + BATCH],
            ledger.actor,
            cause,
        )
        deleted += sum(row[0] for row in rows)
    return deleted


class AgedRow(Struct, frozen=True):
    id: int
    email_id: int | None
    at: datetime
    channel: str  # of its email, or the one that a refused insert named. Empty if it has none


async def oldest_rows(db: Database, table: Table, after: int, most: int) -> list[AgedRow]:
    """The next rows of `table`, oldest first. Erasure deletes them, so a table is its own list of what is left."""
    column = _ID[table]
    rows = await db.pool.fetch(
        f"""SELECT page.id, e.email_id, e.at, coalesce(
                (SELECT channel FROM sendledger.email_states WHERE id = e.email_id),
                (SELECT CASE WHEN e.data ->> 'view' = 'intents'
                             THEN coalesce(sendledger.trimmed(left(input ->> 'channel', 200)), 'default')
                             ELSE (SELECT channel FROM sendledger.email_states
                                   WHERE id = (SELECT id FROM sendledger.lookup(key))) END
                 FROM sendledger.refused_inputs WHERE event_id = page.id), '')
            FROM (SELECT {column} AS id FROM sendledger.{table} WHERE {column} > $1 ORDER BY 1 LIMIT $2) page,
                 LATERAL (SELECT email_id, at, data FROM sendledger.events WHERE id = page.id OFFSET 0) e
            ORDER BY page.id""",
        after, most,
    )  # fmt: skip
    return [AgedRow(*row) for row in rows]
