"""Exports of each format, which every later version must still replay and verify. They are never edited."""

import json
import subprocess
import tomllib
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import pytest

from daemon.db.migrate import FORMAT
from projections.events import TYPE_OF, decode_event
from projections.evolve import fold
from tests.support.rig import COMMAND

HISTORIES = Path(__file__).parents[1] / "histories"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_history_replays_and_verifies(number):
    export = HISTORIES / f"format-{number}.jsonl"
    streams = defaultdict(list)
    for line in map(json.loads, export.read_text().splitlines()):
        if "position" in line and "data" in line:
            event = decode_event(line["type"], json.dumps(line["data"]))
            if "version" in line:
                streams[line["email_id"]].append((event, datetime.fromisoformat(line["at"])))
    states = {str(email_id): fold(email_id, history).state for email_id, history in streams.items()}
    assert states == json.loads(export.with_suffix(".states.json").read_text())
    verified = subprocess.run([*COMMAND, "verify", export], capture_output=True, text=True)
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_the_newest_history_has_every_type_of_event():
    lines = (HISTORIES / f"format-{FORMAT}.jsonl").read_text().splitlines()
    assert {json.loads(line).get("type") for line in lines} >= set(TYPE_OF.values())


def test_each_format_has_a_version_of_its_own():
    """pip keeps the old code if a git URL gives it the version that is installed."""
    project = tomllib.loads((HISTORIES.parents[1] / "pyproject.toml").read_text())["project"]
    assert tuple(map(int, project["version"].split("."))) >= (0, FORMAT)
