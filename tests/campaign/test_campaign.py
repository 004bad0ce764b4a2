"""The short campaign, and the proof that its judge can fail. `scripts/campaign` runs the long one."""

import pytest

from tests.campaign.campaign import Plan, run_campaign
from tests.support.postgres import Cluster


@pytest.mark.timeout(400)
async def test_the_guarantee_holds_under_every_kind_of_fault(tmp_path):
    with Cluster() as cluster:
        figures = await run_campaign(cluster, tmp_path, Plan(emails=1000, faults=20, database_gap_seconds=2))
    assert figures.verdict.offences == {}
    assert figures.verdict.states["accepted"] > 800
    assert figures.verdict.requests


@pytest.mark.parametrize(
    ("safeguard", "kinds", "faults"),
    [
        ("commit_before_dot", ("SIGKILL awaiting the reply",), 6),
        ("version_fence", (), 0),
        ("zero_hits_is_no_proof", ("lagging mailbox",), 0),
    ],
)
async def test_the_judge_finds_duplicates_without_a_safeguard(cluster, tmp_path, safeguard, kinds, faults):
    plan = Plan(emails=200, faults=faults, kinds=kinds, without=safeguard, database_gap_seconds=0.2)
    figures = await run_campaign(cluster, tmp_path, plan)
    assert figures.verdict.offences["duplicate"]
    assert figures.verdict.states["accepted"] > 150, "taking the safeguard out broke more than the safeguard"
