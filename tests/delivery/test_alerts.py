"""The alert rules, judged by Prometheus's own tool."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize(
    "arguments", [("check", "rules", "../../systemd/alerts.yml"), ("test", "rules", "alert_cases.yml")]
)
def test_the_rules_are_valid_and_fire_when_they_should(arguments):
    done = subprocess.run(["promtool", *arguments], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
