"""An account's rate and daily caps, which all daemons share through the database.

A channel with `reserved_per_day` has a share of the caps to itself, on its account and on its fallback.
All other channels draw on one common share.
"""

from collections import Counter
from collections.abc import Sequence

from daemon.config import Config
from daemon.db.database import Database, monotonic
from daemon.ledger import coordination

CAP_CHECK_SECONDS = 2
SPENDING_KNOWN_SECONDS = 30
COMMON = ""


class Budget:
    def __init__(self, db: Database, name: str, config: Config) -> None:
        account = config.accounts[name]
        self._db = db
        self._name = name
        self._limits = limits = account.limits
        self._is_limited = bool(limits.rate or limits.daily_cap or limits.daily_recipient_cap)
        self._own_domain = "@" + account.sender_parts[1].rpartition("@")[2].lower()
        self._audit_copies = int(bool(account.audit_bcc))
        self._most_recipients = account.most_recipients()
        self._channels = [
            channel for channel, of in config.channels.items() if name in (of.account, of.fallback_account)
        ]
        self._reserved = {c: count for c in self._channels if (count := config.channels[c].reserved_per_day)}
        self._unspent_emails: Counter[str] = Counter()  # these two by share
        self._unspent_recipients: Counter[str] = Counter()
        self._spent: dict[str, float] = {}  # the shares that have no room, and when to look again
        self._recipients_spent: dict[str, int] = {}  # by share, as seen when one last had no room
        self._recipients_spent_at = 0.0
        self.rate = limits.rate
        self.counts_recipients = bool(limits.daily_recipient_cap or (limits.by_recipient and limits.rate))
        self.ready_at = 0.0  # nothing is granted before then

    @property
    def capped(self) -> bool:
        """Whether no channel has any room."""
        return bool(self._spent) and all(self._share(channel) in self._spent for channel in self._channels)

    def capped_channels(self) -> list[str]:
        return (
            [channel for channel in self._channels if self._share(channel) in self._spent]
            if self._spent
            else []
        )

    def is_closed_to(self, channel: str) -> bool:
        """Whether the channel has just been found to have no room, so that its mail need not be looked at."""
        return bool(self._spent) and monotonic() < self._spent.get(self._share(channel), 0)

    def charge_for(self, people: Sequence[str]) -> int:
        """How many recipients one submission to these people counts as. Any excess goes in a continuation."""
        if not (self.counts_recipients and people):
            return 0
        if self._limits.by_recipient:
            count = len(people) + self._audit_copies
        else:
            count = sum(not person.lower().endswith(self._own_domain) for person in people)
        return min(count, self._most_recipients or count)

    def fit(self, channel: str, charge: int) -> int:
        """The charge, or the room that the other shares leave, if waiting would not make room for that many."""
        share, is_known = (
            self._share(channel),
            monotonic() < self._recipients_spent_at + SPENDING_KNOWN_SECONDS,
        )
        taken = Counter(self._reserved) | Counter(self._recipients_spent if is_known else {})
        most = self._limits.daily_recipient_cap - taken.total() + taken[share]
        return (self._reserved.get(share) or most) if 0 < most < charge else charge

    def most_people(self, people: Sequence[str], charge: int) -> int | None:
        """How many of these people the charge pays for, if `fit` has cut it."""
        if self.charge_for(people) <= charge:
            return None
        return max(1, charge - (self._audit_copies if self._limits.by_recipient else 0))

    async def take(self, channels: Sequence[str], charges: Sequence[int]) -> Sequence[int]:
        """The indexes of the submissions that may be made now, given the channel and the charge of each."""
        if not self._is_limited:
            return range(len(channels))
        shares: dict[str, list[int]] = {}
        for place, channel in enumerate(channels):
            shares.setdefault(self._share(channel), []).append(place)
        granted = []
        for share, places in shares.items():
            granted += places[: await self._take(share, [charges[place] for place in places])]
        return sorted(granted)

    async def check_caps(self) -> bool:
        """Notices, with no mail to send, that a spent share has room again. Returns whether it asked the database."""
        due = [share for share, at in self._spent.items() if monotonic() >= at]
        for share in due:
            if await self._take(share, [1]):
                self.give_back(share, 1, 1)
        return bool(due)

    def give_back(self, channel: str, emails: int, recipients: int) -> None:
        """Notes what was taken and led to no submission. `refund` tells the database."""
        if self._is_limited and (emails or recipients):
            self._unspent_emails[self._share(channel)] += emails
            self._unspent_recipients[self._share(channel)] += recipients

    @property
    def owes_refund(self) -> bool:
        return bool(self._unspent_emails)

    async def refund(self) -> None:
        while self._unspent_emails:
            share, emails = self._unspent_emails.popitem()
            recipients = self._unspent_recipients.pop(share)
            await coordination.refund_budget(self._db, self._name, share, emails, recipients)

    def _share(self, channel: str) -> str:
        return channel if channel in self._reserved else COMMON

    async def _take(self, share: str, charges: Sequence[int]) -> int:
        granted, wait = await coordination.take_budget(
            self._db, self._name, share, charges, self._limits, self._reserved
        )
        if wait is not None:
            self._spent.pop(share, None)
            self.ready_at = monotonic() + wait
        else:
            self._spent[share] = monotonic() + CAP_CHECK_SECONDS
            if self.capped:
                self.ready_at = self._spent[share]
            if self._reserved and self._limits.daily_recipient_cap:
                self._recipients_spent = await coordination.recipients_spent(self._db, self._name)
                self._recipients_spent_at = monotonic()
        return granted
