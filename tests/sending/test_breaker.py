"""Whose fault a refusal is, judged with no socket and a clock of the test's own."""

import random
from collections import Counter, deque
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from daemon.sending.breaker import Breaker
from projections.email import Email
from projections.outcomes import NotAccepted, Unknown

START = datetime(2027, 3, 1, tzinfo=UTC)
NO = NotAccepted("unexplained", "reply", "the server answered 550")
NOT_NOW = replace(NO, cause="the server answered 451", for_now=True)


class Account:
    """A queue behind a breaker. `server` takes an email's id and gives a refusal, an unknown or None."""

    def __init__(self, server):
        self.now = 0.0
        self.breaker = Breaker(lambda: self.now)
        self.server = server
        self.queue = deque()
        self.ends = {}
        self.tries = Counter()
        self.alerted = False
        self.random = random.Random(1)

    def add(self, *ids):
        for number in ids:
            at = START + timedelta(seconds=self.now, microseconds=len(self.queue))
            self.queue.append(Email(number, 1, "prepared", "m", "default", at, at, at))

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.now += 0.002
            if (email := self._pick()) is not None:
                self._send(email)
            else:
                self.now += min(self.breaker.seconds_to_next_probe() or 0.1, 0.1)

    def _pick(self):
        if not self.breaker.trouble:
            return self.queue[0] if self.queue else None
        untried = [email for email in self.queue if email.reply_version is None]
        choices = {
            "next": list(self.queue)[:1],
            "newest": untried[-1:],
            "random": self.random.sample(untried, min(1, len(untried))),
            "refused": [email for email in self.queue if email.reply_version][:1],
        }
        for pick, after in self.breaker.probes():
            if choices[pick] and (after is None or choices[pick][0].created_at > after):
                return choices[pick][0]
        return None

    def _send(self, email):
        self.queue.remove(email)
        self.tries[email.id] += 1
        email = replace(email, claimed_at=(at := START + timedelta(seconds=self.now)))
        outcome = self.server(email.id)
        if outcome is None:
            self.breaker.note_accepted(email, self.now)
            self.ends[email.id] = "accepted"
        elif isinstance(outcome, Unknown):
            self.breaker.note_unknown(outcome, email, self.now)
            self.ends[email.id] = "unknown"
        else:
            fault = self.breaker.judge(outcome, email, self.now, bool(self.queue)).fault
            retries = email.retries + (fault in ("temporary", "unexplained"))
            if fault == "permanent" or retries > (2 if fault == "unexplained" else 6):
                self.ends[email.id] = "rejected" if fault == "permanent" else "review"
            else:
                self.queue.append(
                    replace(email, retries=retries, cause=outcome.cause, reply_version=2, due_at=at)
                )
        self.alerted |= bool(self.breaker.alert)

    @property
    def counts(self):
        return Counter(self.ends.values())


@pytest.mark.parametrize("stage", ["sender", "recipients", "data", "reply"])
@pytest.mark.parametrize("refusal", [NO, NOT_NOW])
def test_a_block_at_any_stage_costs_no_email_anything(stage, refusal):
    account = Account(
        lambda _: replace(refusal, stage=stage) if len(account.ends) >= 20 and account.now < 60 else None
    )
    account.add(*range(300))
    account.run(59)
    assert account.breaker.alert == refusal.cause
    assert account.tries.total() < 20 + 25 and not any(email.retries for email in account.queue)
    account.run(40)
    assert (account.counts, account.breaker.alert) == ({"accepted": 300}, None)


def test_a_day_long_block_is_not_probed_with_an_upload_every_few_seconds():
    account = Account(lambda _: NO)
    account.add(*range(50))
    account.run(3 * 3600)
    assert account.tries.total() < 80 and not account.ends


def test_one_refusal_amid_accepted_mail_is_the_emails_own():
    account = Account(lambda number: {5: NO, 9: NOT_NOW}.get(number))
    account.add(*range(20))
    account.run(1)
    assert (account.ends[5], account.ends[9], account.counts["accepted"]) == ("rejected", "review", 18)
    assert not account.alerted


def test_a_refusal_with_nothing_to_compare_gets_a_few_tries_and_then_a_person():
    account = Account(lambda _: NO)
    account.add(1)
    account.run(1)
    assert (account.ends, account.tries[1], account.alerted) == ({1: "review"}, 3, False)


def test_a_hundred_bad_rows_in_a_row_hold_up_no_good_mail():
    account = Account(lambda number: NO if number < 100 else None)
    account.add(*range(300))
    account.run(2)
    assert account.counts == {"accepted": 200, "rejected": 100} and not account.alerted


def test_new_mail_gets_past_bad_rows_that_keep_the_account_waiting():
    account = Account(lambda number: NO if number < 100 else None)
    account.add(*range(100))
    account.run(30)
    assert account.breaker.alert
    account.add(100)
    account.run(2.2)
    assert account.ends == {100: "accepted"}


@pytest.mark.parametrize("refusal", [NO, NOT_NOW])
@pytest.mark.parametrize(("allowed", "seconds"), [(1, 1), (30, 60), (14, 1), (100, 3)])
def test_a_rate_limit_in_any_words_rejects_nothing(refusal, allowed, seconds):
    used = Counter()

    def server(_):
        window = account.now // seconds
        used[window] += 1
        return refusal if used[window] > allowed else None

    account = Account(server)
    account.add(*range(200))
    account.run(2 * 200 / allowed * seconds + 30)
    assert account.counts == {"accepted": 200}


def test_a_server_that_answers_nothing_gets_only_a_few_emails():
    account = Account(lambda _: Unknown("the connection was lost after the final dot"))
    account.add(*range(1000))
    account.run(60)
    assert account.counts["unknown"] < 20 and "unknown" in account.breaker.alert
    account.breaker.note_unknowns_arrived()
    assert not account.breaker.trouble


def test_an_acceptance_that_was_under_way_when_the_run_began_proves_nothing():
    account = Account(lambda _: NO)
    account.add(1, 2, 3)
    account.run(0.005)
    account.breaker.note_accepted(account.queue[0], began=0)
    assert account.breaker.trouble


def test_bad_rows_among_rare_good_mail_come_to_an_end():
    account = Account(lambda number: NO if number < 20 else None)
    account.add(*range(20))
    for number in range(20, 26):
        account.run(10)
        account.add(number)
    account.run(10)
    assert (account.counts["accepted"], len(account.ends), account.breaker.trouble) == (6, 26, None)


def test_a_greylisted_email_that_is_the_first_to_meet_a_block_is_not_rejected():
    breaker = Breaker(lambda: 0)
    greylisted, other = (Email(n, 1, "prepared", "m", "default", START, START, START) for n in (1, 2))
    breaker.judge(NOT_NOW, greylisted, 0, True)
    breaker.note_accepted(other, 0)
    assert breaker.judge(NOT_NOW, greylisted, 0, True).fault == "temporary"
    assert breaker.judge(NO, greylisted, 0, True).fault == "undecided"


def emails(count):
    return [Email(n, 1, "prepared", "m", "default", START, START, START) for n in range(count)]


@pytest.mark.parametrize(
    ("second", "fault"),
    [
        (replace(NO, reply="550 No thanks <bo@example.test> 4Xk2 at 10:00:07"), "permanent"),
        (replace(NO, reply="550 Account closed"), "unexplained"),
        (replace(NO, cause="the server answered 554"), "undecided"),
        (replace(NO, stage="sender"), "undecided"),
        (NOT_NOW, "undecided"),
    ],
)
@pytest.mark.parametrize("singled_out", [False, True])
def test_evidence_rejects_an_email_only_for_the_same_refusal(second, fault, singled_out):
    breaker, (refused, other) = Breaker(lambda: 0), emails(2)
    first = replace(NO, reply="550 No thanks <ana@example.test> 9Zq1 at 09:59:58", singled_out=singled_out)
    breaker.judge(first, refused, 0, True)
    breaker.note_accepted(other, 0)
    assert breaker.judge(second, refused, 0, True).fault == fault


@pytest.mark.parametrize("varies", ["reply", "cause"])
def test_a_bad_row_comes_to_an_end_however_its_refusals_vary(varies):
    def server(number):
        words = "".join(account.random.choices("abcdefgh", k=12 if varies == "reply" else 2))
        return None if number else replace(NO, **{varies: words})

    account = Account(server)
    account.add(0)
    for number in range(1, 80):
        account.add(number, 100 + number)
        for _ in range(len(account.queue)):
            account.run(0.001)
    assert account.ends[0] in ("rejected", "review") and not account.alerted


def test_mail_that_overtook_the_first_refusal_of_a_block_is_no_evidence():
    now = 2
    breaker, (refused, overtaking) = Breaker(lambda: now), emails(2)
    breaker.judge(NO, refused, 0, True)
    now = 3
    breaker.note_accepted(overtaking, began=1)
    assert breaker.judge(NO, refused, 3, True).fault == "undecided"


def test_a_repeat_that_the_provider_may_answer_from_memory_is_no_evidence():
    breaker, (refused, other) = Breaker(lambda: 0), emails(2)
    breaker.judge(NO, refused, 0, True)
    breaker.note_accepted(replace(other, permit="idempotent"), 0)
    assert breaker.judge(NO, refused, 0, True).fault == "undecided"


def test_bad_rows_that_another_daemon_met_first_do_not_make_the_account_wait():
    account = Account(lambda number: NO if number < 200 and number % 5 == 0 else None)
    account.add(*range(210))
    while len(account.tries) < 205:
        account.run(0.001)
    account.breaker = Breaker(lambda: account.now)
    account.run(60)
    assert (len(account.ends), account.counts["accepted"], account.alerted) == (210, 170, False)
