"""The mail transaction, with the final dot held back until `submit`."""

import time

from daemon.errors import UserError
from daemon.providers.contract import Staged
from daemon.providers.smtp_envelope import Submission, commands, judge_recipients, unsupported
from daemon.providers.smtp_login import Dialer, Link
from daemon.providers.smtp_replies import acceptance, answered, blames_connection, is_out_of_step, refusal
from daemon.providers.smtp_wire import CLOSING, GARBLED, START_DATA, Reply, Wire
from projections.outcomes import NotAccepted, Outcome, Stage, Unknown

FLIGHT_SECONDS = 1.0  # how long the reply to a dot waits for the replies to the envelope sent with it
_CHUNK_BYTES = 256 * 1024


class _Broken(Exception):
    """The connection failed before the dot, in a way that a new one may not."""

    def __init__(self, outcome: NotAccepted) -> None:
        self.outcome = outcome


class SmtpConnection:
    def __init__(self, dialer: Dialer, reply_timeout_seconds: float) -> None:
        self._dialer = dialer
        self._step_seconds = dialer.account.timeout_seconds
        self._reply_seconds = reply_timeout_seconds
        self._link: Link | None = None
        self._password: str | None = None  # the link's, where the provider deduplicates
        self._announced: Submission | None = None  # its envelope went out with the last dot
        self._staged: Submission | None = None
        self._needs_reset = False

    async def stage(self, encoded: Submission) -> Staged | NotAccepted:
        if self._staged or (self._announced and self._announced != encoded):
            self._hang_up()
        if encoded.digest:
            self._follow_password()
        try:
            if self._link and self._link.wire.is_open:
                try:
                    return await self._stage_on(self._link, encoded)
                except _Broken:
                    pass  # it idled too long or carried too much, which says nothing about this email
            self._hang_up()
            link = await self._dialer.dial()
            if isinstance(link, NotAccepted):
                return link
            self._link = link
            return await self._stage_on(link, encoded)
        except _Broken as broken:
            self._hang_up()
            return broken.outcome
        except BaseException:
            self._hang_up()
            raise

    async def submit(self, following: Submission | None) -> Outcome:
        link, staged, self._staged = self._link, self._staged, None
        if link is None or staged is None:
            self._hang_up()
            return NotAccepted("withdrawn", "data", "nothing was staged")
        wire = link.wire
        if not (wire.is_open and wire.is_silent):
            self._hang_up()
            return _interruption(wire)
        flight = [".\r\n"]
        if following and link.pipelining and not unsupported(following, link):
            flight += commands(following, link)
            self._announced = following
        try:
            wire.send("".join(flight).encode(), len(flight))
            if await wire.receive(1, self._reply_seconds) and len(wire.replies) < len(flight):
                await _await_flight(wire, len(flight))
            outcome = self._judge_final(wire, staged, len(flight))
        except BaseException:
            self._hang_up()
            raise
        if isinstance(outcome, Unknown) or (isinstance(outcome, NotAccepted) and outcome.fault == "account"):
            self._hang_up()
        return outcome

    def withdraw(self) -> None:
        if self._staged or self._announced:
            self._hang_up()  # after a 354, the only other way out of a transaction is the dot

    async def close(self) -> None:
        self.withdraw()
        try:
            if self._link:
                await self._link.wire.quit()
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._link:
            self._link.wire.abort()
        self._link = self._announced = self._staged = None
        self._needs_reset = False

    def _follow_password(self) -> None:
        """A fingerprint names today's credential, so mail must not go out under an older login."""
        try:
            password = self._dialer.password()
        except UserError:
            password = None
        if password != self._password:
            self._hang_up()
            self._password = password

    async def _stage_on(self, link: Link, submission: Submission) -> Staged | NotAccepted:
        wire, replies = link.wire, link.wire.replies
        count = len(submission.paths) + 2
        announced, self._announced = self._announced, None
        if not announced:
            if problem := unsupported(submission, link):
                return problem
            await self._announce(link, submission)
        if link.pipelining and len(replies) < count:
            await wire.receive(count, self._step_seconds)
        verdict = _judge_envelope(wire, submission, count)
        if isinstance(verdict, NotAccepted):
            in_step = len(replies) == count and replies[-1].code >= 400 if link.pipelining else True
            if in_step and verdict.fault != "account":
                replies.clear()
                self._needs_reset = True
            else:
                self._hang_up()
            return verdict
        del replies[:count]
        if len(submission.data) <= _CHUNK_BYTES:
            wire.send(_stuffed(submission.data))
        else:
            await self._stream(wire, submission.data)
        if not (wire.is_open and wire.is_silent):
            raise _Broken(_interruption(wire))
        self._staged = submission
        return verdict

    async def _announce(self, link: Link, submission: Submission) -> None:
        wire, replies = link.wire, link.wire.replies
        if self._needs_reset:
            self._needs_reset = False
            wire.send(b"RSET\r\n", 1)
            if not await wire.receive(1, self._step_seconds) or replies.pop(0).code != 250:
                raise _Broken(_silence(wire, "sender"))
        lines = commands(submission, link)
        if link.pipelining:
            wire.send("".join(lines).encode(), len(lines))
            return
        for count, line in enumerate(lines, 1):
            if line == "DATA\r\n" and not isinstance(judge_recipients(submission, replies[1:]), Staged):
                return
            wire.send(line.encode(), 1)
            if not (await wire.receive(count, self._step_seconds) and wire.is_open and replies[0].code < 300):
                return

    async def _stream(self, wire: Wire, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = _stuffed(data[start : start + _CHUNK_BYTES])
            cut_before_a_dot = start and data.startswith(b"\n.", start - 1)
            wire.send(b"." + chunk if cut_before_a_dot else chunk)
            await wire.drain(self._step_seconds)
            if not wire.is_open:
                return

    def _judge_final(self, wire: Wire, submission: Submission, count: int) -> Outcome:
        replies = wire.replies
        if not replies:
            return Unknown(f"{_why_silent(wire)} after the final dot")
        if count > 1 and is_out_of_step(replies, count):
            text = "\n".join(reply.text for reply in replies)
            return Unknown("the replies after the final dot were out of step", text)
        reply = replies.pop(0)
        if 200 <= reply.code < 300:
            return acceptance(reply, self._dialer.account.host, submission.message_id)
        if reply.code < 400:
            return Unknown(f"{answered(reply)} after the final dot", reply.text)
        if submission.digest and "idempoten" in reply.text.lower():
            cause = f"{answered(reply)}: it has seen this idempotency key before"
            return Unknown(cause, reply.text, repeatable=reply.code < 500)
        return refusal(reply, "reply")


async def _await_flight(wire: Wire, count: int) -> None:
    deadline = time.monotonic() + FLIGHT_SECONDS
    while len(wire.replies) < count and wire.replies[-1].code != START_DATA:
        if not await wire.progress(deadline - time.monotonic()):
            return


def _judge_envelope(wire: Wire, submission: Submission, count: int) -> Staged | NotAccepted:
    replies = wire.replies
    if not replies:
        raise _Broken(_silence(wire, "sender"))
    if not 200 <= replies[0].code < 300:
        return _refused(replies[0], "sender")
    to_recipients = replies[1 : count - 1]
    for reply in to_recipients:
        if reply.code in (GARBLED, CLOSING) or 300 <= reply.code < 400:
            return _refused(reply, "recipients")
    if len(replies) < count - 1:
        # A server may hang up on an account that it refuses, with the rest unanswered.
        if to_recipients and (last := refusal(replies[-1], "recipients")).fault == "account":
            raise _Broken(last)
        raise _Broken(_silence(wire, "recipients"))
    verdict = judge_recipients(submission, to_recipients)
    if isinstance(verdict, NotAccepted):
        return verdict
    if len(replies) < count:
        raise _Broken(_silence(wire, "data"))
    return verdict if replies[count - 1].code == START_DATA else _refused(replies[count - 1], "data")


def _refused(reply: Reply, stage: Stage) -> NotAccepted:
    if reply.code < 400 or blames_connection(reply, stage):
        raise _Broken(refusal(reply, stage))
    return refusal(reply, stage)


def _silence(wire: Wire, stage: Stage) -> NotAccepted:
    return NotAccepted("temporary", stage, f"{_why_silent(wire)} before the final dot")


def _why_silent(wire: Wire) -> str:
    return "the server did not answer in time" if wire.is_open else "the connection was lost"


def _interruption(wire: Wire) -> NotAccepted:
    if wire.replies:
        return refusal(wire.replies[0], "data")
    return NotAccepted("temporary", "data", "the connection was lost before the final dot")


def _stuffed(data: bytes) -> bytes:
    # Base64 has no dots, and looking for one byte is many times faster than looking for two.
    if data.find(b"\n.", 0, data.rfind(b".") + 1) < 0:
        return data
    return data.replace(b"\n.", b"\n..")
