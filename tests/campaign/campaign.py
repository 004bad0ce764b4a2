"""Deals faults while mail flows, lets the ledger settle, and calls the judge.

The seed fixes the mail, each dealer's order of faults and the providers' chances. Timing is the machine's.
"""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from daemon.db.database import DATABASE_ERRORS
from tests.campaign.faults import DATABASE, FATAL, MAILBOX, SURVIVABLE
from tests.campaign.judge import Verdict, judge, told_of_reviews
from tests.campaign.mail import GOOD
from tests.campaign.on_call import LOOK_EVERY_SECONDS
from tests.campaign.refusals import SPELL_GROUPS, SPELLS
from tests.campaign.upheavals import UPHEAVALS
from tests.campaign.world import open_world
from tests.support.rig import SETTLED, until

TICK_SECONDS = 0.1
MOST_WAITING = 2000
LEAST_PER_TICK = 3  # mail flows for as long as there are faults to deal
STUCK_AFTER_SECONDS = 90  # with no email settling
DRILL_STUCK_AFTER_SECONDS = 10  # without a safeguard, some emails never do
ALERT_SECONDS = 30  # a person is to be told within this time
MEMORY_EVERY_SECONDS = 2


@dataclass
class Plan:
    seed: int = 1
    emails: int = 100_000  # at least
    faults: int = 500  # at least, and every kind once
    kinds: tuple = (*FATAL, *SURVIVABLE, *DATABASE, *MAILBOX, *SPELLS)
    upheavals: int = 1  # how often each kind comes. They follow the other faults, one at a time
    without: str | None = None
    database_gap_seconds: float = 6  # a crash of Postgres stops everything, so it must leave time to send


@dataclass
class Figures:
    dealt: Counter = field(default_factory=Counter)
    by_providers: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)  # by the provider's reason
    spells: list = field(default_factory=list)
    # Seconds, emails so far, and MB of the daemon that the storm never ends.
    memory: list = field(default_factory=list)
    alerts: int = 0
    recoveries: int = 0
    seconds: float = 0
    arrived_in_storm: int = 0
    verdict: Verdict | None = None

    @property
    def faults(self):
        return sum(count for kind, count in self.dealt.items() if kind not in MAILBOX and kind not in SPELLS)


async def run_campaign(cluster, folder, plan, progress=lambda figures: None):
    async with open_world(cluster, folder, plan.seed, plan.without) as world:
        campaign = _Campaign(world, plan)
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(campaign.watch_memory(progress))
            await campaign.storm()
            watching.cancel()
        await campaign.upheave()
        await campaign.calm()
        for machine in world.machines:
            await machine.stop()
        figures = campaign.figures
        figures.seconds = time.monotonic() - campaign.began
        figures.by_providers = sum((server.faults.dealt for server in world.servers.values()), Counter())
        figures.refusals = sum((keeper.refusals for keeper in world.doorkeepers.values()), Counter())
        figures.spells = world.spells
        figures.alerts = len(world.receiver.messages)
        figures.recoveries = world.operator.recoveries.total()
        figures.verdict = await world.persist(lambda: judge(world))
        return figures


class _Campaign:
    def __init__(self, world, plan):
        self.world = world
        self.plan = plan
        self.figures = Figures()
        self.began = time.monotonic()
        self._over = asyncio.Event()

    async def storm(self):
        survivor, *others = self.world.machines
        dealers = [
            (SURVIVABLE, 1.5, survivor),
            *((FATAL | SURVIVABLE, 0.5, machine) for machine in others),
            (DATABASE, self.plan.database_gap_seconds),
            (MAILBOX, self.plan.database_gap_seconds),
            *((spells, 3 * self.plan.database_gap_seconds) for spells in SPELL_GROUPS),
        ]
        async with asyncio.TaskGroup() as tasks:
            for number, dealer in enumerate(dealers):
                tasks.create_task(self._deal(random.Random(f"{self.plan.seed}/{number}"), *dealer))
            tasks.create_task(self._meddle())
            await self._produce()
            self._over.set()

    async def upheave(self):
        world = self.world
        # A mailbox that lags through a restore with no witness hides what went out, which is a stated limit.
        world.servers["smtp"].inbox.catch_up()
        async with asyncio.TaskGroup() as tasks:
            producing = tasks.create_task(self._trickle())
            for kind in [*UPHEAVALS] * self.plan.upheavals:
                await UPHEAVALS[kind](world)
                self.figures.dealt[kind] += 1
            producing.cancel()
        await world.persist(lambda: world.insert(world.intents[-LEAST_PER_TICK:]))  # those cut short
        self.figures.arrived_in_storm = world.arrived()

    async def calm(self):
        """Waits for as long as emails keep settling. The judge names any that are left."""
        world = self.world
        for server in world.servers.values():
            server.faults.rates = {}  # dead addresses stay dead
            server.faults.release()
        query = """SELECT (SELECT count(*) FROM sendledger.email_states WHERE state <> ALL ($1))
                        + (SELECT count(*) FROM sendledger.request_states WHERE verdict IS NULL)"""
        patience = DRILL_STUCK_AFTER_SECONDS if self.plan.without else STUCK_AFTER_SECONDS
        least, moved_at, looked_at = float("inf"), time.monotonic(), 0
        while least and time.monotonic() - moved_at < patience:
            await asyncio.sleep(0.3)
            if (left := await world.persist(lambda: world.rig.db.fetchval(query, SETTLED))) < least:
                least, moved_at = left, time.monotonic()
            elif time.monotonic() - max(moved_at, looked_at) > LOOK_EVERY_SECONDS:
                await world.operator.look()
                await self._give_mail_to_compare()
                looked_at = time.monotonic()
        if "review" in await world.persist(world.rig.states):
            with suppress(TimeoutError):
                await until(lambda: told_of_reviews(world), ALERT_SECONDS)

    async def _give_mail_to_compare(self):
        """Gives one good email to each account that waits on a bad row, since only that can show it is no block."""
        world, db = self.world, self.world.rig.db
        waiting = "SELECT array_agg(name) FROM sendledger.accounts WHERE cause IS NOT NULL"
        queued = """SELECT split_part(key, '/', 2)::int FROM sendledger.email_states s
                    JOIN sendledger.keys ON email_id = s.id WHERE queue ~ '^(channel|repeat):' AND key ~ '^campaign/'"""
        intents = [world.intents[number - 1] for (number,) in await world.persist(lambda: db.fetch(queued))]
        for account in await world.persist(lambda: db.fetchval(waiting)) or ():
            refused = world.doorkeepers[account].excused
            if any(refused.intersection(intent.people) for intent in intents):
                rows = [world.next_intent(account, GOOD)]
                await world.persist(lambda rows=rows: world.insert(rows))

    async def watch_memory(self, progress):
        while True:
            sample = (
                time.monotonic() - self.began,
                len(self.world.intents),
                self.world.machines[0].megabytes(),
            )
            self.figures.memory.append(sample)
            progress(self.figures)
            await asyncio.sleep(MEMORY_EVERY_SECONDS)

    async def _deal(self, order, faults, gap_seconds, *target):
        kinds = [kind for kind in faults if kind in self.plan.kinds]
        while kinds:
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._over.wait(), gap_seconds * order.uniform(0.5, 1.5))
            order.shuffle(kinds)
            kind = min(kinds, key=lambda kind: self.figures.dealt[kind] > 0)  # those not yet dealt go first
            if self.figures.dealt[kind] and self._ahead_of_the_mail():
                continue
            if await faults[kind](self.world, *target):
                self.figures.dealt[kind] += 1

    def _ahead_of_the_mail(self):
        """Faults slow the mail, so without this a busy machine would deal them for ever."""
        return self.figures.faults > self.plan.faults * len(self.world.intents) / self.plan.emails

    async def _produce(self):
        """Spreads the emails over the faults, and repeats old keys among them."""
        world, plan, figures = self.world, self.plan, self.figures
        while (
            len(world.intents) < plan.emails
            or figures.faults < plan.faults
            or not all(figures.dealt[kind] for kind in plan.kinds)
        ):
            owed = plan.emails * min(1, (figures.faults + 5) / max(1, plan.faults)) - len(world.intents)
            # Kept short, or most of the mail would go out in the calm, where nothing goes wrong.
            room = min(MOST_WAITING, plan.emails // 5) - await world.persist(world.backlog)
            count = max(LEAST_PER_TICK, min(200, int(owed / 10), room))
            rows = [world.next_intent() for _ in range(count)] + world.old_intents(1)
            await world.persist(lambda rows=rows: world.insert(rows))
            await asyncio.sleep(TICK_SECONDS)

    async def _trickle(self):
        world = self.world
        while True:
            if await world.persist(world.backlog) < MOST_WAITING // 10:
                rows = [world.next_intent() for _ in range(LEAST_PER_TICK)]
                await world.persist(lambda rows=rows: world.insert(rows))
            await asyncio.sleep(TICK_SECONDS)

    async def _meddle(self):
        while not self._over.is_set():
            with suppress(*DATABASE_ERRORS):
                await self.world.operator.meddle()
            await asyncio.sleep(0.2)
