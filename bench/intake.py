"""Intake by SQL and by file, on inputs of several shapes: python -m bench.intake"""

import csv
import statistics
import time

import asyncpg
import uvloop

from bench.contenders import US, contender
from bench.measure import machine, table
from bench.workload import attachment, email
from tests.support.postgres import Cluster

RUNS = 3


def shapes():
    """By name: how many rows, and a function from a number to a row."""
    file = attachment(1_000_000)
    team = '"Díaz, Ana" <ana{0}@example.com>; Bo <BO@example.org>, cy@example.net'
    return {
        "5 kB, text and HTML": (10_000, email),
        "one line of text": (
            10_000,
            lambda n: {"recipients": f"u{n}@example.com", "text_body": f"Your code is {n}"},
        ),
        "5 kB, to a name and address": (
            10_000,
            lambda n: email(n) | {"recipients": f"Ana Díaz <ana{n}@example.com>"},
        ),
        "5 kB, three named people, a header, send_at": (
            10_000,
            lambda n: (
                email(n)
                | {
                    "recipients": team.format(n),
                    "headers": '{"X-Campaign": "spring"}',
                    "send_at": "2031-01-01T09:00Z",
                }
            ),
        ),
        "a 1 MB attachment": (100, lambda n: email(n) | {"attachments": file}),
    }


async def by_sql(sender, rows):
    """One statement for each row, all in one transaction, as a producer's driver sends them."""
    marks = ", ".join(f"${n}" for n in range(1, len(rows[0]) + 1))
    connection = await asyncpg.connect(sender.url)
    values = [tuple(row.values()) for row in rows]
    began = time.perf_counter()
    await connection.executemany(
        f"INSERT INTO sendledger.intents ({', '.join(rows[0])}) VALUES ({marks})", values
    )
    seconds = time.perf_counter() - began
    await connection.close()
    return seconds


async def by_one_statement(sender, rows):
    arrays = ", ".join(f"${n}::text[]" for n in range(1, len(rows[0]) + 1))
    columns = [[row[name] for row in rows] for name in rows[0]]
    began = time.perf_counter()
    await sender.sql(
        f"INSERT INTO sendledger.intents ({', '.join(rows[0])}) SELECT * FROM unnest({arrays})", *columns
    )
    return time.perf_counter() - began


async def by_csv(sender, rows):
    path = sender.folder / "emails.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    began = time.perf_counter()
    await sender.run("send", "--file", path)
    return time.perf_counter() - began


async def main():
    with Cluster() as cluster:
        print(machine(cluster))
        lines = []
        for name, (count, make) in shapes().items():
            rows = [{"key": f"order/{n}"} | make(n) for n in range(count)]
            rates = []
            for way in (by_one_statement, by_sql, by_csv):
                seconds = []
                for _ in range(RUNS):
                    async with contender(US, cluster, 1) as sender:
                        await sender.load(0)
                        seconds.append(await way(sender, rows))
                        if (await sender.sql("SELECT count(*) FROM sendledger.emails"))[0][0] != count:
                            raise RuntimeError(f"rows of {name} were refused")
                rates.append(f"{count / statistics.median(seconds):,.0f}")
            lines.append([name, f"{count:,}", *rates])
        header = ["Row", "Rows", "One INSERT", "An INSERT a row, one transaction", "CSV, with start-up"]
        table(f"Rows a second, median of {RUNS}", header, lines)


if __name__ == "__main__":
    uvloop.run(main())
