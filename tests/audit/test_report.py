"""The CSV report, the count on demand, and the periods that both take."""

import asyncio
import csv
import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from bench.history import fill
from daemon.audit.periods import read_period
from daemon.audit.report import as_text
from daemon.errors import UserError
from tests.support.past import as_role
from tests.support.rig import until


def test_a_date_is_a_whole_day_in_utc_and_a_time_keeps_its_offset():
    period = read_period("2027-03-04", "2027-03-04")
    assert period.since == datetime(2027, 3, 4, tzinfo=UTC)
    assert period.until == datetime(2027, 3, 4, 23, 59, 59, 999999, tzinfo=UTC)
    for text in (
        "2027-03-04T09:00+01:00",
        "2027-03-04 08:00:00 UTC",
        "2027-03-04t08:00z",
        "2027-03-04 03:00-05",
    ):
        assert read_period(text, None).since == datetime(2027, 3, 4, 8, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("2027-03-04T09:00", "no time zone"),
        ("2027-03-04 09:00 CST", "by letters"),
        ("03/04/2027", "day or the month"),
        ("2027-02-30", "not a real date"),
        ("yesterday", "ISO 8601"),
        ("", "ISO 8601"),
        ("2031-01-01", "is before"),
    ],
)
def test_an_unclear_time_is_refused_with_the_reason(text, why):
    with pytest.raises(UserError, match=why):
        read_period(text, "2030-01-01")


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-1", "@SUM(1)", "\t=1", " \r\n=1", "＝1", "a;=1", 'a;"=1', "a,@b"]
)
def test_no_cell_starts_a_formula_whatever_the_separator(text):
    line = io.StringIO()
    csv.writer(line).writerow(["1", as_text(text)])
    for separator in ",;\t":
        [cells] = csv.reader(io.StringIO(line.getvalue()), delimiter=separator)
        assert not any(cell.strip().startswith(tuple("=+-@＝")) for cell in cells)


async def test_the_report_covers_a_period_and_a_channel(rig):
    rig.settings["channels"]["checked"] = {"account": "shop", "approval": True}
    await rig.migrate()
    await fill(rig.url, 2500)
    key = '=SUM(1)"ü'
    await rig.insert(key, channel="checked", subject="Hello")
    await rig.start()
    await rig.request(key, "approve", version="1", actor="@dana")
    email = await rig.wait_state(key, "accepted")
    auditor = await as_role(rig, "auditor")
    today = datetime.now(UTC).date()
    first, last = today - timedelta(days=25), today - timedelta(days=3)

    channel, period, mistyped = await asyncio.gather(
        rig.cli("report", "--channel", "checked", env=auditor),
        rig.cli("report", "--since", first, "--until", last, env=auditor),
        rig.cli("report", "--channel", "cheked", env=auditor),
    )

    [line] = csv.DictReader(io.StringIO(channel.out))
    assert (line["key"], line["state"], line["decisions"]) == (f"'{key}", "accepted", "approve by @dana")
    assert (line["message_id"], line["digest"]) == (email["message_id"], email["digest"])
    expected = await rig.db.fetch(
        """SELECT id::text, state FROM sendledger.emails e
           WHERE (created_at AT TIME ZONE 'UTC')::date BETWEEN $1 AND $2 ORDER BY e.id""",
        first,
        last,
    )
    assert len(expected) > 1000
    assert [(r["id"], r["state"]) for r in csv.DictReader(io.StringIO(period.out))] == list(
        map(tuple, expected)
    )
    assert (mistyped.code, mistyped.out) == (1, "") and "checked, default" in mistyped.err


async def test_recount_tells_one_none_and_more_from_no_count(rig):
    await fill(rig.url, 1)  # before the period
    daemon = await rig.start()
    for key in ("once", "twice"):
        await rig.insert(key)
    await rig.settled()
    rig.inbox.lag_seconds = 3600
    await rig.insert("unfiled")
    await rig.insert("unsent", send_at="2999-01-01T00:00Z")
    await rig.wait_state("unfiled", "accepted")
    await daemon.stop()
    rig.inbox.lag_seconds = 0
    twice = next(message for message in rig.inbox.messages if message.subject == "twice")
    rig.inbox.plant(twice.with_new_message_id())
    await until(lambda: len(rig.inbox.visible()) >= 2)
    events = await rig.db.fetchval("SELECT count(*) FROM sendledger.events")
    since = (datetime.now(UTC) - timedelta(days=1)).date()
    auditor = await as_role(rig, "auditor")

    as_json, plain = await asyncio.gather(
        rig.cli("recount", "--since", since, "--json", env=auditor),
        rig.cli("recount", "--since", since, env=auditor),
    )

    found = json.loads(as_json.out)
    assert {email["key"]: email["hits"] for email in found["emails"]} == {"once": 1, "twice": 2, "unfiled": 0}
    assert (
        plain.code == 1
        and "2 hits    twice" in plain.out
        and "does not show that it was not sent" in plain.out
    )
    rig.account["mailbox"]["folder"] = "Missing"
    rig.write_config()
    failed = await rig.cli("recount", "--since", since, "--json")
    assert failed.code == 1
    assert json.loads(failed.out)["totals"] == {"one": 0, "none": 0, "more": 0, "not_counted": 3}
    assert await rig.db.fetchval("SELECT count(*) FROM sendledger.events") == events
