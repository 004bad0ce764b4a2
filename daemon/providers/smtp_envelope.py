"""An email ready for SMTP: the commands that announce it, and what the replies to RCPT add up to."""

from msgspec import Struct

from daemon.providers.contract import Staged
from daemon.providers.smtp_login import Link
from daemon.providers.smtp_replies import answered, refusal
from daemon.providers.smtp_wire import Reply
from projections.outcomes import NotAccepted

_ALL_ACCEPTED = Staged()


class Submission(Struct, frozen=True):
    sender: str
    paths: dict[str, list[str]]  # each RCPT, and the envelope addresses it serves: none if only audit_bcc
    audit_path: str | None
    data: bytes  # not yet dot-stuffed
    needs_smtputf8: bool
    message_id: str
    wait_for_recipients: bool
    digest: bytes | None  # of the request, where the provider deduplicates


def unsupported(submission: Submission, link: Link) -> NotAccepted | None:
    if submission.needs_smtputf8 and not link.smtputf8:
        cause = "an address has a non-ASCII local part, and the server does not offer SMTPUTF8"
        return NotAccepted("permanent", "sender", cause)
    if link.max_bytes and len(submission.data) > link.max_bytes:
        cause = f"the message is {len(submission.data)} bytes, over the server's limit of {link.max_bytes}"
        return NotAccepted("permanent", "sender", cause)
    return None


def commands(submission: Submission, link: Link) -> list[str]:
    options = "" if link.max_bytes is None else f" SIZE={len(submission.data)}"
    if submission.needs_smtputf8:
        options += " BODY=8BITMIME SMTPUTF8" if link.eight_bit else " SMTPUTF8"
    lines = [f"MAIL FROM:<{submission.sender}>{options}\r\n"]
    for path in submission.paths:
        lines.append(f"RCPT TO:<{path}>\r\n")
    lines.append("DATA\r\n")
    return lines


def judge_recipients(submission: Submission, replies: list[Reply]) -> Staged | NotAccepted:
    for reply in replies:
        if reply.code >= 300:
            return _judge_refusals(submission, replies)
    return _ALL_ACCEPTED


def _judge_refusals(submission: Submission, replies: list[Reply]) -> Staged | NotAccepted:
    refused: dict[str, int] = {}
    refusals: list[Reply] = []
    any_accepted = audit_refused = False
    for (path, addresses), reply in zip(submission.paths.items(), replies, strict=True):
        if reply.code < 300:
            any_accepted = any_accepted or bool(addresses)
            continue
        audit_refused = audit_refused or path == submission.audit_path
        if addresses:
            if (verdict := refusal(reply, "recipients")).fault == "account":
                return verdict
            refused |= dict.fromkeys(addresses, reply.code)
            refusals.append(reply)
    text = "\n".join(reply.text for reply in refusals)
    for_now = next((reply for reply in refusals if reply.code < 500), None)
    if not any_accepted:
        cause = f"no recipient was accepted: {answered(for_now or refusals[0])}"
        return NotAccepted("temporary" if for_now else "permanent", "recipients", cause, text)
    if for_now and submission.wait_for_recipients:
        cause = f"a recipient was refused for now: {answered(for_now)}"
        return NotAccepted("recipient_wait", "recipients", cause, text)
    return Staged(refused, text, audit_refused)
