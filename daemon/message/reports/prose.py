"""Bounces written only for people: Exim, qmail, Yahoo, older Gmail, Postfix and Exchange, and their kin."""

import re
from contextlib import suppress
from email.message import Message

from flufl.bounce import all_failures
from msgspec.structs import replace

from daemon.message.reports.anatomy import Anatomy
from daemon.message.reports.causes import REPLY_CODE, STATUS, judge_failure
from daemon.message.reports.fields import ADDRESS, distinct
from daemon.message.reports.model import Kind, RecipientReport

PROSE_MAX_CHARS = 1 << 16

_FAILURE = re.compile(
    r"(?:not|n't|unable to|not able to|n't able to|failed to) (?:yet )?(?:be |been )?deliver|undeliver"
    r"|delivery (?:\w+ ){0,6}(?:fail|problem|error|delayed)|(?:permanent|fatal) (?:error|failure)"
    r"|(?:not|n't) (?:be )?reach(?:ed)? the following|failure notice|returned mail|rejected your message"
    r"|transcript of session follows|incorrectly constructed|user unknown|unknown user|message blocked"
    r"|remote server returned|has been frozen"
)
_STILL_TRYING = re.compile(
    r"warning (?:message )?only|only a (?:temporary failure )?(?:warning|report)|not yet been delivered"
    r"|(?:has been|delivery is) delayed|will be retried|will (?:retry|keep trying|continue (?:trying|to try))"
    r"|attempts will continue|(?:do not|don't) (?:need|have) to resend|still being retried"
)
_LISTED = re.compile(
    rf"^[ \t>*-]{{0,20}}(?:(?:failed )?recipient(?: address)?: {{0,8}})?[<\"]?({ADDRESS.pattern})",
    re.IGNORECASE | re.MULTILINE,
)
_EXPANSION = re.compile(
    rf"(?:generated (?:from|by)|expanded\s{{1,9}}from:?)\s{{1,9}}<?({ADDRESS.pattern})", re.IGNORECASE
)
_MENTIONED = re.compile(
    r"(?:rcpt to:|deliver(?:ed|y)? to|message to|recipients?(?:\(s\))?:|undeliverable(?: to)?:?)"
    rf"\s{{0,9}}<?({ADDRESS.pattern})",
    re.IGNORECASE,
)


def read_prose(anatomy: Anatomy) -> list[RecipientReport]:
    prose = anatomy.prose[:PROSE_MAX_CHARS]
    words = " ".join(prose.lower().replace("’", "'").split())
    declared = anatomy.headers.addresses("x-failed-recipients")
    delayed = not declared and _STILL_TRYING.search(words)
    if not (declared or delayed or _FAILURE.search(f"{anatomy.headers.first('subject').lower()} {words}")):
        return []
    kind: Kind | None = "delayed" if delayed else None
    named = declared or _named(prose, anatomy)
    visible = anatomy.quoted.addresses("to", "cc")
    guessed = not named and len(visible) == 1
    addresses = visible if guessed else named
    explained = explanations(prose, addresses)
    origins = _origins(prose)
    reports = []
    for address in addresses:
        origin = origins.get(address.lower())
        report = judge_failure(
            origin or address, explained[address.lower()], kind=kind, forwarded_to=address if origin else ""
        )
        reports.append(replace(report, guessed=True, dead_address=False) if guessed else report)
    return reports


def _named(prose: str, anatomy: Anatomy) -> list[str]:
    # A wrapped line may begin with the sender, the postmaster, or the alias that led to the recipient.
    others = {address.lower() for address in anatomy.headers.addresses("from", "to")}
    listed = distinct(_LISTED.findall(_EXPANSION.sub("", prose)))
    for found in (listed, _EXPANSION.findall(prose), _MENTIONED.findall(prose)):
        if recipients := [address for address in distinct(found) if address.lower() not in others]:
            return recipients
    return listed or _known_to_flufl(prose)


def _known_to_flufl(prose: str) -> list[str]:
    """Rarer servers' wordings. Its patterns are quadratic in a line's length, so it gets short lines."""
    message = Message()
    message["From"] = "mailer-daemon@invalid"  # a detector raises without one
    lines = "\n".join(line[:200] for line in prose.splitlines()[:200])
    message.set_payload(lines.encode("ascii", "replace").decode())
    with suppress(Exception):  # it passes on whatever a detector raises on text that it did not expect
        temporary, permanent = all_failures(message)
        return distinct(ADDRESS.findall(b" ".join(sorted(temporary | permanent)).decode()))
    return []


def _origins(prose: str) -> dict[str, str]:
    """For each failed address that an alias led to, that alias."""
    origins = {}
    for expansion in _EXPANSION.finditer(prose):
        before = _LISTED.findall(prose[max(0, expansion.start() - 200) : expansion.start()])
        if before and before[-1].lower() != expansion[1].lower():
            origins[before[-1].lower()] = expansion[1]
    return origins


def explanations(prose: str, addresses: list[str]) -> dict[str, str]:
    """What the text says of each address, by its lower-case form: the lines up to the next one listed."""
    sections: dict[str, list[str]] = {address.lower(): [] for address in addresses}
    current: list[str] = []
    prose = prose[:PROSE_MAX_CHARS]
    for line in prose.splitlines():
        listed = _LISTED.match(line) or _EXPANSION.search(line)
        if listed and listed[1].lower() in sections:
            current = sections[listed[1].lower()]
        current.append(line)
    shared = prose if len(sections) == 1 else ""
    return {address: _cause("\n".join(lines) or shared) for address, lines in sections.items()}


def _cause(section: str) -> str:
    """The paragraph that quotes a server's reply, since the advice around it names every possible cause."""
    paragraphs = re.split(r"\n[ \t]*\n", section)
    coded = [paragraph for paragraph in paragraphs if REPLY_CODE.search(paragraph)]
    best = [paragraph for paragraph in coded if STATUS.search(paragraph)] or coded
    return best[-1] if best else section
