"""Judges by behaviour whose fault a refusal is, and paces the probes of an account that is at fault.

Servers word their refusals in endless ways, so only what happens to other mail counts:

- A refusal amid accepted mail is the email's own.
- A short run of refusals or unknowns over different emails is the account's. The breaker trips, and the
  account sends one probe at a time until one is accepted.
- With no other mail to compare, it stays unexplained.

It does no I/O, so tests drive it with a clock of their own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from daemon.db.database import monotonic
from daemon.ledger.queues import Pick
from projections.email import Email
from projections.outcomes import Fault, NotAccepted, Stage, Unknown

K = TypeVar("K")
V = TypeVar("V")
REFUSALS_IN_A_RUN = 3
FAILURES_IN_A_RUN = 10  # unknowns and refusals together. More, since one broken network hits every connection
# Evidence against an email: it gains this much when other mail is accepted right after its refusal, and 1 when
# that happens only after a wait. With this much, its next refusal of that kind is taken for its own.
PROOF = 3
MOST_REMEMBERED = 100_000
LONG_AGO = datetime.min.replace(tzinfo=UTC)

FIRST_WAIT_SECONDS = 0.5
USUAL_WAIT_SECONDS = 15
LONGEST_WAIT_SECONDS = 900
LONGEST_STATED_WAIT_SECONDS = 86400
UNREMARKABLE_WAIT_SECONDS = 5  # a stated wait that is no longer than this is routine throttling
ALERT_AFTER_SECONDS = 1
UNSTEADY_SECONDS = 120  # after a wait, another is likely
IDLE_SECONDS = 60  # with no mail to probe with for this long, a wait that only mail could test is ended
PASSING_SECONDS = 3600

# What tripped it: no access to the provider (no connection, no login, or a wait that it states), refused
# envelopes, refused messages, or unknown outcomes.
Trouble = Literal["access", "envelope", "message", "unknown"]


class _Case(NamedTuple):
    """One email and one kind of refusal. Evidence from another kind says nothing about it."""

    email_id: int
    stage: Stage
    cause: str
    for_now: bool


@dataclass(slots=True)
class _Evidence:
    wording: int  # of the refusal that it was first gathered about
    weight: int = 0


@dataclass
class _Schedule:
    """When one kind of probe may next be made."""

    at: float = 0
    failures: int = 0


class Breaker:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.trouble: Trouble | None = None  # while there is any, the account only probes
        self.alert: str | None = None  # the cause, once the trouble has lasted
        self.email_id: int | None = None  # the last email that met the trouble
        self.accepted_at = float("-inf")
        self.unknowns: list[int] = []  # the emails of the present run that may have been accepted
        self._now = clock
        self._refused: dict[int, float] = {}  # the others, with when each exchange began
        self._evidence: dict[_Case, _Evidence] = {}
        # The refusals that no acceptance has followed yet, with when each was heard.
        self._uncompared: dict[_Case, float] = {}
        self._last_accepted_claim = LONG_AGO  # when the newest email that counts as evidence was claimed
        self._passed: dict[str, float] = {}  # causes after which an email was accepted all the same, and when
        self._longest_run = FAILURES_IN_A_RUN
        self._tripped_at = self._probed_at = self._resumed_at = float("-inf")
        self._cause = self._waited_for = ""  # of the present trouble, and of the last wait
        self._last_wait_seconds = 0.0
        self._untried, self._tried = _Schedule(), _Schedule()  # probes with new mail, and with refused mail
        self._newest_probed = LONG_AGO

    def judge(self, refusal: NotAccepted, email: Email, began: float, more_mail: bool) -> NotAccepted:
        """The refusal with the fault that it is to be recorded under.

        `began` is when the exchange did. `more_mail` is whether other emails are about to be tried.
        """
        if refusal.fault == "withdrawn" or refusal.stage == "encode":
            return refusal
        if refusal.stage in ("connect", "login") or refusal.retry_after_seconds is not None:
            self._trip("access", refusal.cause, email, began, refusal.retry_after_seconds)
            return refusal
        if refusal.fault not in ("account", "unexplained"):
            if self.trouble == "access" and began > self._tripped_at:
                self._resume()
            return refusal
        case = _Case(email.id, refusal.stage, refusal.cause, refusal.for_now)
        if case not in self._evidence and self._was_refused_amid_accepted_mail(refusal, email):
            _remember(self._evidence, case, _Evidence(_wording(refusal.reply), 1))
            _remember(self._uncompared, case, self._now())
            return replace(refusal, fault="undecided")
        own = self._judge_by_evidence(refusal, case)
        if own is not None:
            return replace(refusal, fault=own)
        first_time = email.id not in self._refused
        _remember(self._refused, email.id, began)
        _remember(self._uncompared, case, self._now())
        unsteady = self._now() < self._resumed_at + UNSTEADY_SECONDS
        relapse = unsteady and refusal.cause == self._waited_for and self._has_passed(refusal.cause)
        if self.trouble or refusal.fault == "account" or relapse or self._has_run():
            envelope = refusal.stage in ("sender", "recipients")
            self._trip("envelope" if envelope else "message", refusal.cause, email, began)
            return replace(refusal, fault="account")
        if first_time and (more_mail or unsteady):
            return replace(refusal, fault="undecided")
        return replace(refusal, fault="temporary" if refusal.for_now else "unexplained")

    def _was_refused_amid_accepted_mail(self, refusal: NotAccepted, email: Email) -> bool:
        """Whether the ledger shows that the email was refused like this before, and mail was accepted since.

        Another daemon may have heard that refusal. Without this, the bad rows that are left at the end of a
        mailing would look like a block to every daemon that had not met them yet.
        """
        return (
            refusal.fault == "unexplained"
            and refusal.cause == email.cause
            and email.due_at < self._last_accepted_claim
            and not (self.trouble or refusal.singled_out or self._has_passed(refusal.cause))
        )

    def _judge_by_evidence(self, refusal: NotAccepted, case: _Case) -> Fault | None:
        """The fault, if what is known of this case says that the refusal is not the account's."""
        wording = _wording(refusal.reply)
        evidence = self._evidence.get(case)
        if evidence is None or not evidence.weight:
            _remember(self._evidence, case, evidence := _Evidence(wording))
        if refusal.singled_out and evidence.weight < PROOF:
            evidence.wording, evidence.weight = wording, PROOF
            return "undecided"  # once may be chance
        if not evidence.weight or (self.trouble and not refusal.singled_out):
            return None
        if self._has_passed(refusal.cause):  # so it may be a throttle that happened to hit this email again
            if evidence.weight < PROOF:
                return None
            evidence.weight = 0
            return "temporary"
        if refusal.for_now or refusal.fault == "account":
            return "temporary"
        # The same codes in other words may be the start of a block, so they can lead to review at worst.
        return "permanent" if evidence.weight >= PROOF and evidence.wording == wording else "unexplained"

    def _has_passed(self, cause: str) -> bool:
        """Whether an email that was refused like this has lately been accepted all the same."""
        return self._now() < self._passed.get(cause, float("-inf")) + PASSING_SECONDS

    def note_accepted(self, email: Email, began: float) -> None:
        """`email` is as it was claimed, so its cause is that of its last refusal, if any."""
        self.accepted_at = self._now()
        if email.cause:
            _remember(self._passed, email.cause, self.accepted_at)
        if self.trouble and began <= self._tripped_at:
            return  # an exchange that was under way when the breaker tripped is no probe
        if email.permit != "idempotent":  # even a blocked account may get its earlier answer again
            self._last_accepted_claim = max(self._last_accepted_claim, email.claimed_at or LONG_AGO)
            if self._uncompared:
                self._gather_evidence(began)
        if not (self.trouble or self._refused or self.unknowns):
            return
        self._refused = {other: its_began for other, its_began in self._refused.items() if its_began > began}
        self.unknowns, self._longest_run = [], FAILURES_IN_A_RUN
        if self.trouble:
            self._resume()

    def _gather_evidence(self, began: float) -> None:
        """Counts an accepted exchange against the refusals heard before it began.

        One that overlaps a refusal shows nothing: it may have got through just before a block.
        """
        waited = self.trouble is not None and (self._untried.failures or self._tried.failures or self.alert)
        for case, heard_at in list(self._uncompared.items()):
            if heard_at <= began:
                del self._uncompared[case]
                if evidence := self._evidence.get(case):
                    evidence.weight += 1 if waited else PROOF

    def note_unknown(self, outcome: Unknown, email: Email, began: float) -> None:
        if email.id not in self.unknowns:
            self.unknowns.append(email.id)
        if self.trouble == "access" and began > self._tripped_at and not self._has_run():
            self._resume()
        elif self.trouble or self._has_run():
            self._trip("unknown", f"every outcome is unknown: {outcome.cause}", email, began)

    def note_unknowns_arrived(self) -> None:
        """Evidence shows that the provider takes the mail and only its replies are lost."""
        self.unknowns, self._refused, self._uncompared = [], {}, {}
        self._longest_run = min(2 * self._longest_run, 1000)
        self._resume()

    def take_over(self, cause: str) -> None:
        """Goes on with a wait that someone else recorded."""
        self._trip("access", cause, None, self._now(), 0)
        self.alert = cause

    def probes(self) -> list[tuple[Pick, datetime | None]]:
        """The emails to probe with now, best first: how to pick one, and after when it must have been recorded."""
        now = self._now()
        if self.trouble == "access":
            return [("next", None)] if now >= self._tried.at else []
        probes: list[tuple[Pick, datetime | None]] = []
        if now >= self._arrival_at():  # mail that has just come is the least likely to be one more bad row
            probes.append(("newest", self._newest_probed))
        if now >= self._tried.at and self._untried.failures:
            probes.append(("refused", None))
        if now >= self._untried.at:
            probes.append(("random" if self._untried.failures % 2 else "newest", None))
        if now >= self._tried.at and not self._untried.failures:
            probes.append(("refused", None))
        return probes

    def seconds_to_next_probe(self) -> float | None:
        now = self._now()
        later = [at - now for at in (self._arrival_at(), self._untried.at, self._tried.at) if at > now]
        return min(later, default=None)

    def wants_check(self) -> bool:
        """Asked when there is no mail to probe with: whether to try the account without any."""
        now = self._now()
        if now < max(self._untried.at, self._tried.at):
            return False
        return self.trouble in ("access", "envelope") or now >= self._probed_at + IDLE_SECONDS

    def note_check(self, passed: bool) -> None:
        """The run is kept, so after a check that passed one more refusal trips the breaker again."""
        if passed:
            self._resume()
        else:
            self._postpone(self._untried, self._tried)

    def _has_run(self) -> bool:
        refusals = len(self._refused)
        return refusals >= REFUSALS_IN_A_RUN or refusals + len(self.unknowns) >= self._longest_run

    def _trip(
        self, trouble: Trouble, cause: str, email: Email | None, began: float, stated: float | None = None
    ) -> None:
        now, is_probe = self._now(), self.trouble is not None and began > self._tripped_at
        if not self.trouble:
            self._tripped_at = now
            self._untried, self._tried = _Schedule(), _Schedule()
        elif not is_probe and stated is None:
            return
        self.trouble, self._cause, self._probed_at = trouble, cause, now
        if email is not None:
            self.email_id = email.id
            self._newest_probed = max(self._newest_probed, email.created_at)
        if stated is not None:
            stated = min(stated, LONGEST_STATED_WAIT_SECONDS)
            self._tried.failures += is_probe
            if self._tried.failures >= 2:
                stated = max(stated, self._wait(self._tried) / 4)
            self._untried.at = self._tried.at = max(self._tried.at, now + stated)
            remarkable = stated > UNREMARKABLE_WAIT_SECONDS or self._tried.failures >= 2
        else:
            if trouble in ("access", "unknown"):
                self._postpone(self._untried, self._tried)
            elif is_probe:  # the first probe of a run needs no wait: the run may be only bad rows
                self._postpone(self._untried if email and email.reply_version is None else self._tried)
            remarkable = trouble == "access" or now >= self._tripped_at + ALERT_AFTER_SECONDS
        if remarkable:
            self.alert = cause

    def _postpone(self, *schedules: _Schedule) -> None:
        for schedule in schedules:
            schedule.failures += 1
            schedule.at = self._now() + self._wait(schedule)

    def _wait(self, schedule: _Schedule) -> float:
        """Doubles each time. Past the usual wait it grows only where a probe costs an upload or an unknown."""
        now = self._now()
        longest: float = USUAL_WAIT_SECONDS
        if self.trouble in ("message", "unknown"):
            longest = min(LONGEST_WAIT_SECONDS, max(longest, (now - self._tripped_at) / 2))
        seconds: float = min(longest, FIRST_WAIT_SECONDS * 2 ** min(schedule.failures - 1, 16))
        if self._tripped_at < self._resumed_at + UNSTEADY_SECONDS:  # a rate limit's waits are much alike
            seconds = max(seconds, min(60, self._last_wait_seconds / 2) - (now - self._tripped_at))
        return seconds

    def _arrival_at(self) -> float:
        if self.trouble in ("access", "unknown"):
            return self._untried.at
        return min(
            self._untried.at, self._probed_at + min(60, max(2, (self._probed_at - self._tripped_at) / 20))
        )

    def _resume(self) -> None:
        if self._untried.failures or self._tried.failures:
            self._resumed_at, self._waited_for = self._now(), self._cause
            self._last_wait_seconds = self._resumed_at - self._tripped_at
        self.trouble = self.alert = None


def _wording(reply: str) -> int:
    """A hash of a reply's plain words, without the ids, times and addresses that change from try to try."""
    return hash(frozenset(filter(str.isalpha, re.findall(r"\w+(?:[@.+=/-]\w+)*", reply))))


def _remember(memory: dict[K, V], key: K, value: V) -> None:
    memory[key] = value
    if len(memory) > MOST_REMEMBERED:
        del memory[next(iter(memory))]
