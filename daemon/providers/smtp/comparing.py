"""Finds out whether a refusal at RCPT is the recipient's own, by comparing with someone whom the server accepts.

An address counts as dead only if its refusal says so and the server accepts another address right after it.
A blocked or throttled account may get "no such user" for everyone.
"""

from msgspec.structs import replace

from daemon.message.reports.causes import judge_failure
from daemon.providers.contract import Staged
from daemon.providers.smtp.connection import SmtpConnection
from daemon.providers.smtp.envelope import Submission, can_vouch, is_unexplained, with_first
from daemon.providers.smtp.login import Dialer
from daemon.providers.smtp.replies import refusal
from daemon.providers.smtp.wire import Reply
from projections.outcomes import Accepted, NotAccepted, Outcome

MOST_ASKED_ABOUT = 5  # servers hang up on a client that names many bad addresses


class RecentRecipients:
    """Shared by one account's connections."""

    def __init__(self) -> None:
        self.accepted: str | None = None  # someone who got mail; an outsider, if there has been one
        self.refused: str | None = None  # someone who was refused with no reason of their own

    def note_accepted(self, path: str, sender: str) -> None:
        if path.isascii() and (self.accepted is None or can_vouch(path, self.accepted, sender)):
            self.accepted = path


class ComparingConnection(SmtpConnection):
    def __init__(self, dialer: Dialer, recent: RecentRecipients, reply_timeout_seconds: float) -> None:
        super().__init__(dialer, reply_timeout_seconds)
        self._recent = recent
        self._reaches: tuple[str, str] | None = None  # a recipient of the staged message, and its sender

    async def stage(self, encoded: Submission) -> Staged | NotAccepted:
        verdict = await super().stage(encoded)
        if self.refused and isinstance(verdict, Staged):
            verdict = await self._compare_within(encoded, verdict)
        if isinstance(verdict, NotAccepted):
            if self.refused and verdict.stage == "recipients":
                proven = await self._prove_dead(encoded, verdict)
                return proven or await self._compare(encoded, verdict, self.refused)
            return verdict
        for path, addresses in encoded.paths.items():
            if addresses and path not in self.refused:
                self._reaches = path, encoded.sender
                break
        return verdict

    async def submit(self, following: Submission | None) -> Outcome:
        outcome = await super().submit(following)
        if self._reaches and isinstance(outcome, Accepted):
            self._recent.note_accepted(*self._reaches)
        return outcome

    async def _compare_within(self, submission: Submission, staged: Staged) -> Staged | NotAccepted:
        """Some recipients were refused and others accepted. Names the doubtful ones again, ahead of the rest."""
        outright = [p for p, reply in self.refused.items() if reply.code >= 500 and is_unexplained(reply)]
        reordered = with_first(submission, outright + self._called_dead())
        # Named first, they are accepted if it was only a limit on recipients.
        in_doubt = outright or len(self._shown_dead(reordered)) > len(self._shown_dead(submission))
        if in_doubt and not submission.by_fallback:
            submission = reordered
            verdict = await super().stage(submission)
            if isinstance(verdict, NotAccepted):
                return verdict
            staged = verdict
        addresses = (address for path in self._shown_dead(submission) for address in submission.paths[path])
        return replace(staged, dead=tuple(address for address in addresses if address in staged.refused))

    def _called_dead(self) -> list[str]:
        return [path for path, reply in self.refused.items() if _says_dead(path, reply)]

    def _shown_dead(self, submission: Submission) -> list[str]:
        """Those called dead who are followed in this envelope by an accepted recipient who can vouch."""
        called_dead, shown = set(self._called_dead()), []
        later = RecentRecipients()
        for path, addresses in reversed(submission.paths.items()):
            if addresses and path not in self.refused:
                later.note_accepted(path, submission.sender)
            elif (
                path in called_dead and later.accepted and can_vouch(later.accepted, path, submission.sender)
            ):
                shown.append(path)
        return shown

    async def _prove_dead(self, submission: Submission, verdict: NotAccepted) -> NotAccepted | None:
        """Every recipient was refused. The refusal for good, if those who were called dead prove to be so."""
        called_dead = self._called_dead()[:MOST_ASKED_ABOUT]
        others = [reply for path, reply in self.refused.items() if path not in called_dead]
        if not called_dead or any(refusal(reply, "recipients").fault != "permanent" for reply in others):
            return None
        controls = dict.fromkeys(self._control_for(path, submission) for path in called_dead)
        replies = await self.ask_about(submission.sender, [*called_dead, *controls])
        if isinstance(replies, NotAccepted) or any(
            reply.code >= 300 for reply in replies[len(called_dead) :]
        ):
            return None
        if not all(map(_says_dead, called_dead, replies)):
            return None
        # A block may have ended just before the control was named.
        replies = await self.ask_about(submission.sender, called_dead)
        if isinstance(replies, NotAccepted) or not all(map(_says_dead, called_dead, replies)):
            return None
        dead = tuple(address for path in called_dead for address in submission.paths[path])
        return replace(verdict, fault="permanent", dead=dead)

    def _control_for(self, path: str, submission: Submission) -> str:
        """An address that the server must accept, unless it has something against the account."""
        for known in (self._recent.accepted, submission.sender):
            if known and known not in submission.paths and can_vouch(known, path, submission.sender):
                return known
        return "postmaster" + path[path.rfind("@") :]  # RFC 5321 gives every domain one

    async def _compare(
        self, submission: Submission, verdict: NotAccepted, refused: dict[str, Reply]
    ) -> NotAccepted:
        """Every recipient was refused. Asks whether someone who lately got mail would be refused too."""
        path = next((path for path, reply in refused.items() if is_unexplained(reply)), next(iter(refused)))
        if verdict.fault == "unexplained":
            self._recent.refused = path
        known_good = self._recent.accepted
        if (
            known_good is None
            or known_good in submission.paths
            or verdict.fault not in ("unexplained", "permanent")
        ):
            return verdict
        asked = [known_good] if verdict.fault == "permanent" else [path, known_good]
        replies = await self.ask_about(submission.sender, asked)
        if isinstance(replies, NotAccepted):
            return verdict
        if verdict.fault == "permanent":  # unless everyone now gets that status, which then says nothing
            return replace(verdict, fault="unexplained") if replies[0].code == refused[path].code else verdict
        singled_out = replies[0].code == refused[path].code and replies[1].code < 300
        return replace(verdict, singled_out=singled_out and can_vouch(known_good, path, submission.sender))


def _says_dead(path: str, reply: Reply) -> bool:
    is_final = reply.code >= 500 and refusal(reply, "recipients").fault != "account"
    return is_final and judge_failure(path, reply.text).dead_address
