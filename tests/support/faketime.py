"""A wrong clock for a process that the tests start."""

import functools
import subprocess


def skewed_clock(seconds):
    """Its environment. The `faketime` command would fork, and signals must reach the process itself."""
    return {"LD_PRELOAD": _library(), "FAKETIME": f"{seconds:+}", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


@functools.cache
def _library():
    return subprocess.check_output(["faketime", "-f", "+0", "printenv", "LD_PRELOAD"], text=True).strip()
