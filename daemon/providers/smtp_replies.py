"""What a server's replies mean: whose fault a refusal is, and what an acceptance names."""

import re

from daemon.providers.smtp_wire import CLOSING, GARBLED, START_DATA, Reply
from projections.outcomes import Accepted, Fault, NotAccepted, Stage

_STATUS = re.compile(r"\d{3}[ -]([245]\.\d{1,3}\.\d{1,3})(?![\w.@])")
_QUOTED = re.compile(r"<[^<>]*>|(?<!\S)[^\s@]*+@\S*|https?://\S*")

_ACCOUNT_CODES = {CLOSING, 432, 454, 530, 534, 535, 538}
_ACCOUNT_STATUSES = {"5.4.5", "5.7.8", "5.7.9", "5.7.57", "4.7.28", "5.7.28"}
_ABOUT_ACCOUNT = re.compile(
    r"relay(?:ing)? (?:access |is )?(?:denied|not (?:permitted|allowed)|prohibited)"
    r"|(?:unable|not (?:permitted|allowed)) to relay|n[o']t relay|rcpthosts|client host rejected"
    r"|authentication (?:is )?(?:required|needed)|not (?:authenticated|logged in)"
    r"|(?:must|please) authenticate"
    r"|(?:sending|sender|submission|daily|hourly|monthly|relay) ?(?:\w+ ){0,2}(?:quota|limit)"
    r"|rate.?limit|sending rate|rate exceeded|throttl|too many (?:messages|e?mails|connections|requests)"
    r"|bad outbound sender|sending (?:is )?(?:paused|suspended)|submission\.exception:quota"
)
_ABOUT_ONE_EMAIL = re.compile(
    r"too (?:big|large)|message (?:size|length)|size limit|receiving mail"
    r"|user unknown|unknown user|no such user"
)
_ABOUT_A_MAILBOX = re.compile(r"mailbox|inbox|recipient|storage|over ?quota|disk")
_ABOUT_CONNECTION = re.compile(
    r"(?:this|per|one|single) (?:session|connection)|session expired", re.IGNORECASE
)

_ID = r"([\w.=+/-]{1,200}+)(?!\S*@)"
_REFERENCES = re.compile(
    rf"queued as {_ID}"  # Postfix, Postmark, SendGrid
    rf"| id={_ID}"  # Exim
    r"|\[InternalId=(\d+)"  # Exchange
    rf"| OK +\d+ {_ID} - gsmtp"  # Gmail
    rf"| {_ID} Message accepted for delivery"  # sendmail
    r"| ((?:[0-9a-f]{16}-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:-\d{6})?)(?!\S)"  # SES, Resend
)
_EXCHANGE_MESSAGE_ID = re.compile(r"(<[!-;=?-~]+@[\w.-]+>) \[(?:InternalId|Hostname)=", re.ASCII)
_SES_HOST = re.compile(r"email-smtp(?:-fips)?\.([a-z0-9-]+)\.amazonaws\.com")


def answered(reply: Reply) -> str:
    """A cause made of codes alone, since the text may quote an address."""
    if reply.code == GARBLED:
        return "the server's reply was garbled"
    return f"the server answered {reply.code} {_status(reply)}".rstrip()


def refusal(reply: Reply, stage: Stage) -> NotAccepted:
    """Any reply but the expected one, before the final dot; or a 4xx or 5xx to it."""
    fault: Fault = "permanent" if reply.code >= 500 else "temporary"
    if _blames_account(reply, stage):
        fault = "account"
    return NotAccepted(fault, stage, answered(reply), reply.text)


def blames_connection(reply: Reply, stage: Stage) -> bool:
    """Whether a connection that has been used before is worn out, so that a new one may do better."""
    if reply.code in (CLOSING, GARBLED):
        return True
    return stage == "sender" and (reply.code in (503, 530) or bool(_ABOUT_CONNECTION.search(reply.text)))


def acceptance(reply: Reply, host: str, our_message_id: str) -> Accepted:
    found = _REFERENCES.search(reply.text)
    reference = found[found.lastindex or 0] if found else None
    message_id = None
    if "[" in reply.text and (named := _EXCHANGE_MESSAGE_ID.search(reply.text)):
        message_id = named[1] if named[1] != our_message_id else None
    elif reference and (ses := _SES_HOST.fullmatch(host)):
        message_id = f"<{reference}@{'email' if ses[1] == 'us-east-1' else ses[1]}.amazonses.com>"
    return Accepted(reply.text, reference, message_id)


def is_out_of_step(replies: list[Reply], expected: int) -> bool:
    """Whether the first reply may not be the dot's, in a flight of a dot, MAIL, RCPTs and DATA."""
    for position, reply in enumerate(replies, 1):
        if reply.code == START_DATA:
            return position != expected
    if len(replies) >= expected:
        return 200 <= replies[expected - 1].code < 300  # DATA is never answered so
    last = replies[-1].code
    ends_like_a_whole_envelope = len(replies) == expected - 1 and last >= 400 and last != CLOSING
    return ends_like_a_whole_envelope or _status(replies[0]) == "2.1.0"  # "sender ok"


def _status(reply: Reply) -> str:
    found = _STATUS.match(reply.text)
    return found[1] if found else ""


def _blames_account(reply: Reply, stage: Stage) -> bool:
    status = _status(reply)
    if reply.code in _ACCOUNT_CODES or status in _ACCOUNT_STATUSES:
        return True
    # Without the addresses, so that mail to quota@example.com cannot stop an account.
    words = _QUOTED.sub("", reply.text).lower()
    if status[1:] in (".1.1", ".2.3", ".3.4") or _ABOUT_ONE_EMAIL.search(words):
        return False
    if stage == "recipients" and status[1:] == ".2.2":
        return False
    if _ABOUT_ACCOUNT.search(words):
        return True
    # A bare "quota exceeded" is about the recipient's mailbox wherever it can be.
    if "quota" not in words or stage == "recipients":
        return False
    return stage == "sender" or not (status[1:] == ".2.2" or _ABOUT_A_MAILBOX.search(words))
