"""What the benchmarks share: a process's CPU time and memory, medians, and the table they print."""

import os
import platform
import statistics
from pathlib import Path

from tests.support.postgres import Cluster


def cpu_seconds(pid):
    return (
        sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def spread(values, digits=0):
    return "{:,.{n}f} ({:,.{n}f}–{:,.{n}f})".format(
        statistics.median(values), min(values), max(values), n=digits
    )


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def machine(cluster):
    postgres = cluster.sql("SHOW server_version").split()[0]
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, Postgres {postgres}"


async def run_parts(parser, parts):
    """Runs those that the command line names, or all, on one throwaway Postgres."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="*", default=list(named), metavar="PART", help=", ".join(named))
    options = parser.parse_args()
    with Cluster() as cluster:
        print(machine(cluster))
        for name in options.parts:
            await named[name](cluster, options)
