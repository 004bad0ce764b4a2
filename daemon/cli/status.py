"""`sendledger status`."""

from collections.abc import Iterator

import msgspec

from daemon.cli.context import current_config, database
from daemon.cli.display import Cell, age, badge, columns, dim, heading, say, text
from daemon.cli.terminal import NO_DAEMON, Json, print_json
from daemon.config import Config
from daemon.store.reading import AccountStatus, Status, read_status
from daemon.workers.routes import budget_of
from projections.timeline import counted, scope_in_words

_HOLDS = {
    "restarted": "nothing is sent until a daemon has noticed the database's restart",
    "quiet": "nothing is sent for a moment, while the daemons check the database after its restart",
    "fsync": "nothing is sent, because the database runs with fsync off",
}


async def status(*, json: Json = False) -> None:
    """Count the emails by state, and say what needs attention."""
    config = current_config()
    async with database(config) as db:
        found = await read_status(db)
    warnings = list(_warnings(found, config))
    if json:
        print_json(msgspec.to_builtins(found) | {"warnings": warnings})
        return
    for warning in warnings:
        say(text("! ", style="bold yellow"), warning)
    if not warnings:
        say(text("Nothing needs attention.", style="green"))
    heading(counted(sum(found.states.values()), "email"))
    columns(_counts(found.states))
    if any(found.deliveries.values()):
        heading("Delivery reports")
        columns(_counts(found.deliveries))
    if found.conflicts or found.refusals:
        heading("Inserts that were not used")
        columns(_counts({"conflict": found.conflicts, "refused": found.refusals}))
    if found.accounts:
        heading("Accounts")
        columns(_account(account, found, config) for account in found.accounts)
    if found.daemons:
        heading("Daemons")
        columns((d.name, dim("up ", age(d.started_at, found.now))) for d in found.daemons)
    if found.oldest_due:
        say()
        say(f"The oldest due email has waited {age(found.oldest_due, found.now)}.")


def _counts(counts: dict[str, int]) -> list[tuple[Cell, Cell]]:
    width = len(f"{max(counts.values()):,}")
    return [(badge(name), f"{count:>{width},}") for name, count in counts.items() if count]


def _cap(account: AccountStatus, config: Config) -> int:
    return budget_of(config.accounts[account.name])[1] if account.name in config.accounts else 0


def _account(account: AccountStatus, found: Status, config: Config) -> tuple[Cell, ...]:
    condition = text("ready", style="green")
    if account.cause:
        condition = text("waiting", style="red")
    elif any(pause.scope in ("all", "restore", f"account:{account.name}") for pause in found.pauses):
        condition = text("paused", style="yellow")
    elif account.name not in config.accounts:
        condition = dim("not in this configuration")
    cap = _cap(account, config)
    spent = f"{account.spent:,}{f' of {cap:,}' if cap else ''} in 24 hours"
    return account.name, condition, spent if cap or account.spent else None


def _warnings(found: Status, config: Config) -> Iterator[str]:
    if not found.daemons:
        yield NO_DAEMON
        if found.waiting_requests:
            yield f"{counted(found.waiting_requests, 'request')} not yet answered"
    elif found.hold in _HOLDS:
        yield _HOLDS[found.hold]
    for pause in found.pauses:
        if pause.scope == "restore":
            yield "nothing is sent, because the database seems to have been restored: see `sendledger recover`"
        else:
            reason = f": {pause.reason}" if pause.reason else ""
            yield f"{scope_in_words(pause.scope)} was paused by {pause.actor} {age(pause.at, found.now)} ago{reason}"
    for account in found.accounts:
        if account.waiting_since:
            waited = age(account.waiting_since, found.now)
            yield f"account {account.name} has been waiting for {waited}: {account.cause}"
        if 0 < _cap(account, config) <= account.spent:
            yield f"account {account.name} has spent its daily cap"
    if found.states["review"]:
        yield f"{counted(found.states['review'], 'email')} in review: see `sendledger review`"
    if found.states["held"]:
        yield f"{counted(found.states['held'], 'email')} held for approval: see `sendledger review`"
    if found.refusals:
        yield f"{counted(found.refusals, 'insert')} refused so far: see `sendledger refusals`"
