"""Whether an account is at fault, and when it may next probe."""

from datetime import datetime

from daemon.store.database import monotonic
from projections.outcomes import Accepted, NotAccepted, Outcome

FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 15
LONGEST_LOGIN_WAIT_SECONDS = 60  # quicker failed logins get an account locked
LONGEST_STATED_WAIT_SECONDS = 86400
UNREMARKABLE_WAIT_SECONDS = 5
# A provider that answers every submission with an error page is down, and each try costs an unknown.
MOST_UNKNOWNS_IN_A_ROW = 25


class Breaker:
    def __init__(self) -> None:
        self.faults = 0  # in a row; while there are any, the account only probes
        self.alert: str | None = None  # the cause, unless it is a passing throttle
        self.probe_at = 0.0
        self.worked_at: datetime | None = None
        self.worked_at_monotonic = float("-inf")
        self._tripped_at = float("-inf")
        self._unknowns = 0

    def observe(self, outcome: Outcome, began: float, now: datetime) -> None:
        """`began` is when the exchange did. One that was under way when the account tripped is no probe."""
        if isinstance(outcome, Accepted):
            self.worked_at, self.worked_at_monotonic, self._unknowns = now, monotonic(), 0
        elif isinstance(outcome, NotAccepted):
            if outcome.fault == "account":
                longest = LONGEST_LOGIN_WAIT_SECONDS if outcome.stage == "login" else LONGEST_WAIT_SECONDS
                return self._trip(outcome.cause, began, outcome.retry_after_seconds, longest)
            if outcome.fault == "withdrawn" or outcome.stage == "encode":
                return None
        elif outcome.reply:
            self._unknowns += 1
            if self._unknowns >= MOST_UNKNOWNS_IN_A_ROW:
                return self._trip(
                    f"every outcome is unknown: {outcome.cause}", began, None, LONGEST_LOGIN_WAIT_SECONDS
                )
        if self.faults and began > self._tripped_at:
            self.faults, self.alert, self.probe_at = 0, None, 0
        return None

    def _trip(self, cause: str, began: float, stated_seconds: float | None, longest_seconds: float) -> None:
        now = monotonic()
        if began > self._tripped_at:
            self.faults += 1
            self._tripped_at = now
        elif not self.faults:
            return
        wait = min(longest_seconds, FIRST_WAIT_SECONDS * 2 ** min(self.faults - 1, 16))
        if stated_seconds is not None:
            stated_seconds = min(stated_seconds, LONGEST_STATED_WAIT_SECONDS)
            wait = stated_seconds if self.faults < 3 else max(stated_seconds, wait / 4)
        self.probe_at = max(self.probe_at, now + wait)
        if self.faults >= 3 or stated_seconds is None or stated_seconds > UNREMARKABLE_WAIT_SECONDS:
            self.alert = cause
