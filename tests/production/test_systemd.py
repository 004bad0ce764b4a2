"""The units, as systemd's own tools judge them, and the verification that the timer runs."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "systemd"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


@needs_systemd
@pytest.mark.parametrize("unit", ["sendledger.service", "sendledger-verify.service"])
def test_exposure_is_at_most_1_5(unit):
    command = ["systemd-analyze", "security", "--offline=true", FOLDER / unit]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", finished.stdout)[1]) <= 1.5
    assert f"{unit}:" not in finished.stderr  # as in "Unknown key"


async def test_the_nightly_verification_passes_and_notices_a_changed_event(rig):
    (rig.folder / "bin").symlink_to(Path(sys.executable).parent)
    (rig.folder / "libexec").mkdir()
    script = shutil.copy(FOLDER / "verify.sh", rig.folder / "libexec")

    async def verify():
        environment = os.environ | {"SENDLEDGER_CONFIG": str(rig.config_file)}
        return await asyncio.to_thread(
            subprocess.run, script, env=environment, capture_output=True, text=True
        )

    daemon = await rig.start()
    await rig.insert("one")
    await rig.settled()
    await daemon.stop()
    honest = await verify()
    assert honest.returncode == 0, honest.stdout + honest.stderr
    assert "A trusted key signs all of it" in honest.stdout

    await rig.db.execute(
        """ALTER TABLE sendledger.events DISABLE TRIGGER append_only;
           UPDATE sendledger.events SET actor = 'someone else' WHERE type = 'claimed'"""
    )
    changed = await verify()
    assert changed.returncode == 1
    assert "FAILED" in changed.stdout
