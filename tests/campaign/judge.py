"""Holds the ledger to the sandboxes' own count."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from projections.events import AttemptStarted, RequestAnswered, ReviewOpened, Settled, decode_event
from projections.evolve import fold
from projections.rows import ROW_COLUMNS, row_of
from tests.campaign.world import CHANNELS
from tests.support.rig import SETTLED

PAGE = 5000


@dataclass
class Verdict:
    offences: defaultdict = field(default_factory=lambda: defaultdict(list))  # the cases of each kind
    states: Counter = field(default_factory=Counter)
    extra_copies: Counter = field(default_factory=Counter)  # by the exception that allowed them
    repeats: Counter = field(default_factory=Counter)  # submissions despite an unknown, by exception
    reviews: Counter = field(default_factory=Counter)  # emails, by why they first reached review
    requests: Counter = field(default_factory=Counter)
    arrived: int = 0


async def judge(world):
    """The daemons must have stopped."""
    db, verdict = world.rig.db, Verdict()
    copies = sum((server.inbox.by_mark for server in world.servers.values()), Counter())
    verdict.arrived = copies.total()
    missing = {key for key, _ in world.intents}
    for low in range(0, await db.fetchval("SELECT max(email_id) + 1 FROM sendledger.keys"), PAGE):
        async for row, history in _emails(db, low, low + PAGE - 1):
            missing.discard(row["key"])
            events = [event for event, _ in history]
            verdict.states[row["state"]] += 1
            verdict.reviews.update([e.reason for e in events if isinstance(e, ReviewOpened)][:1])
            for offence in _offences(row, history, copies.pop(row["mark"], 0), verdict):
                story = "".join(f"\n    {at:%X.%f} {event}" for event, at in history)
                verdict.offences[offence].append(f"{row['key']} ({row['channel']}, {row['state']}){story}")
    for action, answer, count in await db.fetch(
        "SELECT action, verdict, count(*) FROM sendledger.requests GROUP BY 1, 2 ORDER BY 1, 2"
    ):
        verdict.requests[f"{action} {answer}"] = count
        if answer is None:
            verdict.offences["stuck"].append(f"{count} requests to {action}")
    complaints = [complaint for machine in world.machines for complaint in machine.complaints]
    for offence, cases in {
        "lost": missing,
        "not in the ledger": copies,
        "daemon's fault": complaints,
    }.items():
        if cases:
            verdict.offences[offence].extend(cases)
    return verdict


async def _emails(db, low, high):
    rows = await db.fetch(
        """SELECT s.*, k.key, sendledger.hex(k.mark) AS mark FROM sendledger.email_states s
           JOIN sendledger.keys k ON k.email_id = s.id WHERE s.id BETWEEN $1 AND $2 ORDER BY s.id""",
        low, high,
    )  # fmt: skip
    events = await db.fetch(
        """SELECT email_id, type, data, at FROM sendledger.events
           WHERE email_id BETWEEN $1 AND $2 AND version IS NOT NULL ORDER BY email_id, version""",
        low, high,
    )  # fmt: skip
    for row, (_, stream) in zip(rows, groupby(events, lambda event: event["email_id"]), strict=True):
        yield row, [(decode_event(event["type"], event["data"]), event["at"]) for event in stream]


def _offences(row, history, copies, verdict):
    events = [event for event, _ in history]
    permits = Counter(e.permit for e in events if isinstance(e, AttemptStarted) and e.permit)
    verdict.repeats += permits
    # An exception counts only if we gave it: the ledger's word for it is not enough.
    orders = sum(isinstance(e, RequestAnswered) and e.action == "retry" and e.granted for e in events)
    allowed = {
        "at_least_once": min(permits["at_least_once"], CHANNELS[row["channel"]][1] == "at_least_once"),
        "ordered": min(permits["ordered"], orders),
    }
    extra = max(0, copies - 1)
    for exception, most in allowed.items():
        verdict.extra_copies[exception] += (covered := min(extra, most))
        extra -= covered
    if extra:
        yield "duplicate"

    if row["state"] not in SETTLED:
        yield "stuck"
    marked = any(isinstance(e, Settled) and e.by == "person" for e in events)
    if row["state"] in ("accepted", "partial") and not (copies or marked):
        yield "accepted, but did not arrive"
    try:
        email = fold(row["id"], history)
        replayed = row_of(email)
    except (ValueError, IndexError):  # events that no single line of decisions could have made
        yield "replay fails"
        return
    if copies and not email.may_have_gone:
        yield "arrived, but is said not to have gone"
    if replayed != tuple(row[column] for column in ROW_COLUMNS):
        yield "replay differs"
