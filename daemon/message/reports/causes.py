"""Judges a failure by its RFC 3463 status and its words. In doubt, an address is not dead."""

import re

from daemon.message.reports.fields import ADDRESS, one_line
from daemon.message.reports.model import Kind, RecipientReport

DIAGNOSTIC_MAX_CHARS = 1000
NO_SUCH_ADDRESS = {"5.1.1", "5.1.2", "5.1.3", "5.1.6", "5.1.10"}
BAD_SENDER = {"5.1.7", "5.1.8"}
MAILBOX_DISABLED = "5.2.1"
MAILBOX_FULL = "5.2.2"

STATUS = re.compile(r"(?<![\w.])[245]\.[0-7]\.\d{1,3}(?!\w|\.\d)")
REPLY_CODE = re.compile(r"(?<![^\s;:'\"(])[45][0-7]\d(?=[ :-]|$)", re.MULTILINE)

_WHO = r"(?:user|recipient|mailbox|mail ?box|account|address|alias|addressee|local[ -]part)"
_FULL = re.compile(
    r"quota|(?:box|folder|disk|account) (?:is )?full|out of storage|insufficient (?:\w+ )?(?:storage|space)"
    r"|storage (?:allocation|limit)|mailbox size limit|no space left|not enough (?:\w+ )?space"
)
_EXPIRED = re.compile(
    r"retry time(?:out)? (?:exceeded|not reached)|(?:message|queue|time)[ .]expired|in the queue too long"
    r"|timed out|connection refused|did not accept our requests|failing for a long time|unable to deliver"
    r" (?:message )?after multiple retries"
)
_NOT_THE_ADDRESS = re.compile(
    r"\bsender|\bsending|mail[ _]from|\bfrom(?::| address| header| domain)|return[ -]path|\bhelo\b|\behlo\b"
    r"|spam|virus|policy|policies|blocked|b(?:lack|lock) ?list|banned|reputation|dnsbl|\brbl\b|\bspf\b|dkim"
    r"|dmarc|authenticat|reverse dns|\bptr\b|client host|relay(?:ing)? (?:access )?(?:denied|not)|\brate\b"
    r"|too many|temporar|try again later|gr[ae]ylist|your (?:account|ip|domain)|access denied"
)
_UNKNOWN_USER = re.compile(
    rf"(?:unknown|invalid|illegal|no such|non-?existent|not a valid|no valid) (?:\w+ ){{0,2}}{_WHO}"
    rf"|{_WHO} (?:\w+ ){{0,6}}(?:unknown|not found|not known|not exist|doesn't exist|no longer exists)"
    r"|recip(?:ient)?notfound|no mailbox (?:here|by that name)|doesn't have an? \S{1,60} account"
    r"|address couldn't be found|not listed in (?:domino|public name)|not a registered \w* ?user"
)
_OTHERWISE_DEAD = re.compile(
    rf"{_WHO} (?:\w+ ){{0,7}}(?:disabled|deactivated|discontinued|inactive|closed)"
    rf"|{_WHO} (?:is )?no longer (?:active|in use)"
    rf"|(?:disabled|inactive) {_WHO}|unroute?able (?:address|mail domain)|5\.1\.0 address rejected"
    r"|5\.5\.0 requested action not taken: mailbox unavailable"
)
_NO_SUCH_DOMAIN = re.compile(
    r"nxdomain|null mx|domain name not found(?!.{0,200}try again)|host unknown|no such domain"
)


def judge_failure(
    address: str, diagnostic: str, *, status: str = "", kind: Kind | None = None, forwarded_to: str = ""
) -> RecipientReport:
    """`kind` is for a report that states it outright."""
    diagnostic = one_line(diagnostic)[:DIAGNOSTIC_MAX_CHARS]
    status = _most_specific(status, diagnostic)
    words = _words(diagnostic)
    kind = kind or ("soft" if _may_pass(status, words) else "hard")
    return RecipientReport(
        address=address,
        kind=kind,
        status=status,
        diagnostic=diagnostic,
        # An address that forwards to a dead one does itself exist.
        dead_address=kind == "hard" and not forwarded_to and _is_dead(status, words),
        forwarded_to=forwarded_to,
    )


def _most_specific(stated: str, diagnostic: str) -> str:
    """Many servers state 5.0.0, and leave the true status in the reply that they quote."""
    found = [code for code in STATUS.findall(f"{stated} {diagnostic}") if code[0] != "2"]
    specific = [code for code in found if not code.endswith(".0")]
    return str(next(iter(specific or found or REPLY_CODE.findall(diagnostic)), ""))


def _words(diagnostic: str) -> str:
    """Without names, which can hold any word, and without the codes that interrupt a reply of many lines."""
    text = re.sub(r"https?://\S+|[<>]", " ", ADDRESS.sub(" ", diagnostic.lower().replace("’", "'")))
    text = re.sub(r"\bhost [\w-]+\.\S+|(?<=[a-z,]) [45]\d\d[ -][45]\.\d\.\d+(?= )", " ", text)
    # IronPort relays open every refusal with these words, whatever its cause.
    return " ".join(text.replace("unknown address error", " ").split())


def _may_pass(status: str, words: str) -> bool:
    if status == MAILBOX_FULL or _FULL.search(words):
        return True
    if status.startswith("4"):
        return not _NO_SUCH_DOMAIN.search(words) or bool(_NOT_THE_ADDRESS.search(words))
    return status == "5.4.7" or (status in ("", "5.0.0") and bool(_EXPIRED.search(words)))


def _is_dead(status: str, words: str) -> bool:
    if (
        status in BAD_SENDER
        or status == MAILBOX_FULL
        or _FULL.search(words)
        or _NOT_THE_ADDRESS.search(words)
    ):
        return False
    if status.startswith("5.7."):
        return status == "5.7.1" and bool(_UNKNOWN_USER.search(words))
    if status in NO_SUCH_ADDRESS or (status == MAILBOX_DISABLED and not words):
        return True
    return any(pattern.search(words) for pattern in (_UNKNOWN_USER, _OTHERWISE_DEAD, _NO_SUCH_DOMAIN))
