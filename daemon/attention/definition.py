"""What needs attention. Each item is worked out from the present state, so it clears when its cause is gone."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import get_args

import msgspec

from daemon.app.reading import Status
from daemon.attention import queries as store
from daemon.attention.items import AGES_OUT, Item, Kind
from daemon.attention.queries import Group
from daemon.attention.remedies import with_remedy
from daemon.config import Config
from daemon.db.database import Database
from daemon.erasure.periods import Period, shortenings
from daemon.ledger.routes import has_mailbox
from daemon.runtime.runtime import HOLDS, Runtime
from projections.timeline import counted, scope_in_words

FAILURE_DAYS = 3  # long enough for Friday's to be seen on Monday
FORGOTTEN_PAUSE = timedelta(hours=1)
_PASSING_HOLDS = ("starting", "restarted", "quiet")

# What each kind of failure counts, what happened to those, and what to do.
_FAILURES: dict[Kind, tuple[str, str, str]] = {
    "rejected": (
        "email", "rejected and not sent",
        "See why on the Emails page or with `sendledger show KEY`, then `revise`, or `retry --state rejected`.",
    ),
    "expired": (
        "email", "expired before being sent",
        "Find them on the Emails page, and `sendledger resend` those that must still go.",
    ),
    "partial": (
        "email", "sent without some recipients, whom the server refused",
        "See who on the Emails page or with `sendledger show KEY`, then `resend KEY --only-refused`.",
    ),
    "dropped": (
        "email", "accepted by the provider and then not delivered",
        "Read the bounce on the Emails page or with `sendledger show KEY`, remove its cause, then `resend`.",
    ),
    "refused": (
        "insert", "refused, so no email was made",
        "See `sendledger refusals`, correct the producer, and insert each again under its key.",
    ),
}  # fmt: skip
# For each kind of queue: what its mail waits for, and what to do.
_STRANDED = {
    "channel": (
        "waiting on channel {}, which no running daemon has",
        "Put the channel back in the configuration and reload, or cancel them.",
    ),
    "repeat": (
        "waiting to be repeated through account {}, which no running daemon has",
        "They may have been sent, so no other account can take them. Put the account back under that name and reload.",
    ),
    "sweep": (
        "waiting to be looked for in the evidence of account {}, which no running daemon has",
        "Put the account, with any mailbox that it had, back under that name and reload, or they will go to review.",
    ),
}
_FAULTY_CONFIGURATION = Item(
    kind="config",
    what="the configuration file is faulty",
    advice="No daemon can start with it: see `sendledger doctor`.",
)
_MAILBOX_EFFECTS = {
    "count": "A lost reply cannot be settled until it works.",
    "bounces": "Bounces and complaints go unread until it works.",
}


async def read_attention(
    db: Database, config: Config | None, status: Status, *, only_faults: bool = False
) -> list[Item]:
    """Everything that needs attention, gravest first. Any process may ask, with an auditor's rights.

    `config` is None if its file is faulty. `only_faults` is quicker, and leaves out what is about single emails.
    """
    reports = await store.read_reports(db)
    configured = queues_served(config) if config else _queues_published(status)
    # With no daemon, the mail that this configuration would leave stranded is still worth knowing of.
    served = {queue for report in reports for queue in report.queues or configured} or set(configured)
    items = [
        *([] if config else [_FAULTY_CONFIGURATION]),
        *_sending(status, config or Config(), {*served, *configured}),
        *(item for report in reports for item in msgspec.json.decode(report.troubles, type=list[Item])),
        *map(_stranded, await store.unserved_queues(db, list(served))),
    ]
    if not only_faults:
        items += map(shortening, await shortenings(db, config) if config else ())
        items += [*await _decisions(db, config or Config(), status), *await _failures(db, status.now)]
    items.sort(key=lambda item: (not item.alerts, get_args(Kind).index(item.kind), item.subject))
    unique: dict[str, Item] = {}
    for item in items:  # several daemons may report one trouble
        unique.setdefault(item.key, with_remedy(item))
    return list(unique.values())


def queues_served(config: Config) -> list[str]:
    """The queues that a daemon with this configuration works on."""
    return [
        *(f"channel:{name}" for name in config.channels),
        *(f"repeat:{name}" for name in config.accounts),
        *(f"sweep:{name}" for name in config.accounts if has_mailbox(config, name)),
    ]


def _queues_published(status: Status) -> list[str]:
    of_accounts = [f"{kind}:{account.name}" for account in status.accounts for kind in ("repeat", "sweep")]
    return [*(f"channel:{name}" for name in status.channels), *of_accounts]


def own_troubles(runtime: Runtime) -> Iterator[Item]:
    """What only a running daemon can know. It reports these, and so `read_attention` has them too.

    A hold is not among them: the ledger shows it, and a report would outlast it.
    """
    sick = set(runtime.sick_workers())
    errors = {
        health.name: "it is stuck" if health.stuck else health.error for health in runtime.health.values()
    }
    for name in sorted(sick):
        yield Item(
            kind="worker", subject=name, what=f"worker {name} is failing", unhealthy=True,
            cause=errors.get(name) or "", advice=f"Read the log of {runtime.name}.",
        )  # fmt: skip
    for name in sorted(runtime.stalled_accounts):
        # It has the key of a waiting account, and a hold silences it, so that one cause makes one alert.
        yield Item(
            kind="account", subject=name, what=f"due mail is not moving on account {name}", unhealthy=True,
            advice=f"Run `sendledger doctor --account {name}`.", alerts=runtime.hold in (None, *_PASSING_HOLDS),
        )  # fmt: skip
    for (name, task), cause in sorted(runtime.mailbox_failures.items()):
        task, _, source = task.partition(":")
        if has_mailbox(runtime.config, name):
            source = source or " or ".join(
                one.name for one in runtime.config.accounts[name].sources() if one.settles
            )
            yield Item(
                kind="mailbox", subject=name, what=f"the {source} of account {name} cannot be read", cause=cause,
                advice=f"{_MAILBOX_EFFECTS[task]} Run `sendledger doctor --account {name}`.",
            )  # fmt: skip


def database_outage(daemon: str) -> Item:
    return Item(
        kind="database", what="the database does not answer", unhealthy=True,
        advice=f"Nothing is sent or recorded until it does. Check Postgres, and the log of {daemon}.",
    )  # fmt: skip


def shortening(period: Period) -> Item:
    return Item(
        kind="retention", subject=period.channel, what=period.change, cause=period.loss, count=period.emails_then,
        advice="Erasure cannot be undone. To keep them, put retention_days back and run `sendledger reload`.",
    )  # fmt: skip


def failing_receiver(label: str, cause: str) -> Item:
    return Item(
        kind="alerts", subject=label, what=f"alerts do not reach {label}", cause=cause,
        advice="Correct it, and check with `sendledger doctor --test-alert`.",
    )  # fmt: skip


def _hold(hold: str | None, reason: str | None = None) -> Iterator[Item]:
    if hold is not None and hold != "all":  # which is a pause
        cause, passing = reason or HOLDS[hold], hold in _PASSING_HOLDS
        advice = "This passes by itself." if passing else "Mail is kept meanwhile."
        if reason and "`sendledger" not in reason:
            advice += " See `sendledger recover`."
        yield Item(kind="hold", what="nothing is sent", cause=cause, advice=advice, alerts=not passing)


def _sending(status: Status, config: Config, queues: set[str]) -> Iterator[Item]:
    """What keeps mail from going. A pause or a wait under a name that has none of the `queues` is left over."""
    if not status.daemons:
        waiting = counted(status.waiting_requests, "request")
        yield Item(
            kind="daemon", what="no daemon is running", advice="Start one with `sendledger run`.",
            cause=f"{waiting} not yet answered" if status.waiting_requests else "",
        )  # fmt: skip
    for pause in status.pauses:
        if pause.scope == "restore":
            yield from _hold("restore", pause.reason)  # a daemon wrote it, and no person
        elif pause.scope == "all" or pause.scope.replace("account:", "repeat:") in queues:
            yield Item(
                kind="pause", subject=pause.scope, what=f"{scope_in_words(pause.scope)} is paused", since=pause.at,
                advice=f"Its mail waits until `sendledger resume {pause.scope}`.",
                alerts=status.now - pause.at > FORGOTTEN_PAUSE,
            )  # fmt: skip
    if status.daemons or status.hold not in _PASSING_HOLDS:
        yield from _hold(status.hold)
    for account in status.accounts:
        name = account.name
        if account.waiting_since and f"repeat:{name}" in queues:
            yield Item(
                kind="account", subject=name, what=f"account {name} is waiting", cause=account.cause or "",
                advice="Its mail is kept, and goes by a fallback account or once this one works again. "
                f"Run `sendledger doctor --account {name}`.",
                since=account.waiting_since,
            )  # fmt: skip
        elif name in config.accounts and 0 < config.accounts[name].limits.daily_cap <= account.spent:
            yield Item(
                kind="cap", subject=name, what=f"account {name} has spent its daily cap", alerts=False,
                advice="New mail will wait, unless you raise daily_cap.",
            )  # fmt: skip


async def _decisions(db: Database, config: Config, status: Status) -> list[Item]:
    """The emails that wait for a person."""
    items = []
    if reviews := status.states["review"]:
        items.append(Item(
            kind="review", what=f"{counted(reviews, 'email')} in review", count=reviews,
            advice="Nothing happens to them until a person decides: see `sendledger review`.",
            serial=await store.reviews_ever_opened(db),
        ))  # fmt: skip
    overdue_before = status.now - timedelta(seconds=config.alerts.approval_wait_seconds)
    if status.states["held"] and (held := await store.held_before(db, overdue_before)):
        advice = "Approve, revise or cancel each: see `sendledger review`."
        items.append(_about(held, "approval", "email", "still waiting for approval", advice))
    return items


async def _failures(db: Database, now: datetime) -> list[Item]:
    found = {group.name: group for group in await store.recent_failures(db, now - timedelta(FAILURE_DAYS))}
    return [_about(found[kind], kind, *_FAILURES[kind]) for kind in AGES_OUT if kind in found]


def _stranded(group: Group) -> Item:
    kind, _, name = group.name.partition(":")
    fate, advice = _STRANDED[kind]
    return _about(group, "stranded", "email", fate.format(name), advice, subject=group.name)


def _about(group: Group, kind: Kind, noun: str, fate: str, advice: str, subject: str = "") -> Item:
    return Item(
        kind=kind, subject=subject, count=group.count, since=group.earliest, advice=advice,
        what=f"{'at least ' if group.capped else ''}{counted(group.count, noun)} {fate}",
        serial=int(group.latest.timestamp() * 1000),
    )  # fmt: skip
