"""The long campaign. It prints its figures, and exits with 1 if the judge objects."""

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.campaign.campaign import Plan, run_campaign
from tests.campaign.safeguards import NAMES
from tests.support.postgres import Cluster

MOST_MEMORY_GROWTH = 1.25  # from the second quarter of the run to the last
LEAST_MEMORY_SAMPLES = 60  # a shorter run is still warming up


def main():
    parser = argparse.ArgumentParser(prog="scripts/campaign", description=__doc__)
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument("--emails", type=int, default=Plan.emails, help="at least this many")
    parser.add_argument(
        "--faults", type=int, default=Plan.faults, help="at least this many, and each kind once"
    )
    parser.add_argument("--without", choices=NAMES, help="take this safeguard out, so that it should fail")
    logging.getLogger("asyncpg.pool").setLevel(logging.CRITICAL)  # our own pool, whenever we kill Postgres
    plan = Plan(**vars(parser.parse_args()))
    with Cluster() as cluster, tempfile.TemporaryDirectory(prefix="sendledger-campaign-") as folder:
        figures = uvloop.run(run_campaign(cluster, Path(folder), plan, _show_progress))
    offences = figures.verdict.offences
    if growth := _memory_growth(figures.memory):
        offences["memory is not flat"].append(growth)
    _report(plan, figures)
    for offence, cases in offences.items():
        print(f"\nFAILED, {offence}: {len(cases)}", *cases[:5], sep="\n  ")
    if offences:
        sys.exit(1)
    print("\nPassed: no duplicate outside the exceptions, nothing lost or stuck, and replay equals the rows.")


def _show_progress(figures):
    if len(figures.memory) % 10 == 0:
        seconds, emails, _ = figures.memory[-1]
        print(f"{seconds:4.0f} s: {emails:,} emails, {figures.faults} faults", file=sys.stderr)


def _memory_growth(samples):
    if len(samples) < LEAST_MEMORY_SAMPLES:
        return None
    quarter = len(samples) // 4
    early, late = (
        statistics.median(s[2] for s in part) for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return f"from {early:.0f} MB to {late:.0f} MB" if late > early * MOST_MEMORY_GROWTH else None


def _report(plan, figures):
    verdict = figures.verdict
    emails = verdict.states.total()
    print(
        f"Seed {plan.seed}: {emails:,} emails and {figures.faults} process or database faults"
        f" in {figures.seconds:.0f} s. The providers counted {verdict.arrived:,} messages,"
        f" {figures.arrived_in_storm:,} of them while faults were being dealt."
    )
    for title, counts in {
        "Faults": figures.dealt,
        "Providers' faults": figures.by_providers,
        "Operators' requests": verdict.requests,
        "States at the end": verdict.states,
        "Submissions despite an unknown, by exception": verdict.repeats,
        "Extra copies that arrived, by exception": verdict.extra_copies,
        f"Reached review: {verdict.reviews.total() / emails:.2%}, by first reason": verdict.reviews,
    }.items():
        print(f"\n{title}", *(f"{count:9,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    print("\nMemory of the daemon that is never ended")
    for seconds, emails, megabytes in figures.memory[:: -max(1, len(figures.memory) // 10)][::-1]:
        print(f"{seconds:7.0f} s {emails:9,} emails {megabytes:5.0f} MB")


main()
