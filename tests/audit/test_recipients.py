"""`verify` holds an email and its continuations to the promise, for each recipient."""

import pytest
from msgspec.structs import replace

from projections import events as ev
from tests.audit.test_guarantee import CLAIM, INTENT, ORDER, REVIEW, attempt, findings, lost, permit
from tests.core.world import START

STARTED = attempt(1)[1]
SENT = [*attempt(1), ev.AttemptAccepted(1)]
REFUSED = [*attempt(1), ev.NotAccepted("shop", "permanent", "reply", "no", 1), ev.Rejected("no")]


def handing(places, kept, mark="next"):
    return [CLAIM, ev.Continued(mark, places, kept), STARTED, ev.AttemptAccepted(1)]


def continuation(*places, mark="next", first=1):
    return replace(INTENT, mark=mark, continues=first, only=places)


def resend(*only):
    asked = [ev.Requested("resend", "ops"), ev.RequestAnswered(0, "resend", True, "", "person")]
    return [*asked, ev.ResendOrdered("anew", only)]


FIRST = [INTENT, *handing((1, 2), (0,))]
ANEW = replace(INTENT, mark="anew", resend_of=1)


def test_a_chain_of_continuations_passes():
    found = findings(
        FIRST, [continuation(1, 2), *handing((2,), (1,), "last")], [continuation(2, mark="last"), *SENT]
    )
    assert (found.problems, found.repeats, found.continuations) == ([], [], 2)


AFTER_A_DOUBT = [*lost(), REVIEW, *ORDER, permit("ordered"), CLAIM, ev.Continued("next", (1,), (0,))]
BREACHES = {
    "no continuation carries them": [FIRST],
    "no email handed": [[INTENT, *SENT], [continuation(1)]],
    "does not carry exactly": [FIRST, [continuation(0, 1, 2)]],
    "exactly the recipients": [FIRST, [continuation(1, 2, first=9)]],
    "have the same key": [FIRST, [continuation(1, 2)], [continuation(1, 2)]],
    "for other recipients too": [FIRST, [continuation(1, 2), *handing((2,), (1,))]],
    "both kept and handed on": [[INTENT, *handing((1,), (0, 1))]],
    "neither kept nor handed on": [[INTENT, *handing((2,), (0,))], [continuation(2)]],
    "a recipient was neither": [[replace(INTENT, people=3), *handing((1,), (0,))], [continuation(1)]],
    "does not carry": [FIRST, [continuation(1, 2), *handing((0,), (1, 2), "last")]],
    "without an attempt": [[INTENT, CLAIM, ev.Continued("next", (1,), (0,)), REVIEW], [continuation(1)]],
    "may have reached them": [[INTENT, *AFTER_A_DOUBT, attempt(2, "ordered")[1]], [continuation(1)]],
    "after the email was cancelled": [[INTENT, *lost(), ev.Cancelled(True), *ORDER, *attempt(2)]],
}


@pytest.mark.parametrize("words", BREACHES)
def test_a_breach_is_found(words):
    [problem] = findings(*BREACHES[words]).problems
    assert words in problem


@pytest.mark.parametrize("ending", [REFUSED, [ev.Cancelled()], [ev.Expired()]])
def test_what_certainly_never_went_goes_again_only_by_order(ending):
    again = attempt(2 if ending is REFUSED else 1)
    assert findings([INTENT, *ending, *ORDER, *again]).problems == []
    assert findings([INTENT, *ending, *again]).problems


def test_a_resend_is_listed_only_if_someone_may_have_both():
    def listed(*histories):
        return [repeat.exception for repeat in findings(*histories).repeats]

    partial = [INTENT, CLAIM, replace(STARTED, refused={1: 550}), ev.AttemptAccepted(1)]
    assert listed([INTENT, *SENT, *resend()], [ANEW, *SENT]) == ["resend"]
    assert listed([*partial, *resend(0, 1)], [ANEW, *lost()]) == ["resend"]
    assert listed([INTENT, *REFUSED, *resend(), *ORDER, *lost(2)], [ANEW, *SENT]) == ["resend"]
    assert listed([*partial, *resend(1)], [ANEW, *SENT]) == []
    assert listed([INTENT, *REFUSED, *resend()], [ANEW, *SENT]) == []
    for unsent in ([replace(ANEW, held=True)], [ANEW, *REFUSED], [replace(ANEW, resend_of=None), *SENT]):
        assert listed([INTENT, *SENT, *resend()], unsent) == []


def test_recipients_that_format_1_dropped_are_named():
    found = findings([INTENT, CLAIM, replace(STARTED, refused={1: 450}), ev.AttemptAccepted(1)])
    assert (found.problems, found.dropped) == ([], [1])


def part(name, *people):
    return replace(INTENT, mark=name, people=len(people), recipient_marks=people)


def test_a_person_whom_two_parts_of_a_message_reached_is_a_breach():
    first, second = part("first", "ana", "ben", "cy"), part("second", "cy", "ben")
    for ending in (SENT, lost()):
        assert findings([first, *SENT], [second, *ending]).problems == [
            "emails 1 and 2 are parts of one message, and may have reached the same person"
        ]
    left_out = [CLAIM, replace(STARTED, refused={0: 550}, suppressed=(1,)), ev.AttemptAccepted(1)]
    for ending in (REFUSED, [ev.Cancelled()], left_out):
        assert findings([first, *SENT], [second, *ending]).problems == []
    assert findings([first, *SENT], [part("second", "dee"), *SENT]).problems == []


@pytest.mark.parametrize(("ending", "breaches"), [(SENT, 1), (REFUSED, 0)])
def test_a_part_reaches_people_through_its_continuation(ending, breaches):
    first = part("first", "ana", "ben")
    carrying_ben = replace(first, mark="next", continues=1, only=(1,))
    found = findings([first, *handing((1,), (0,))], [carrying_ben, *ending], [part("second", "ben"), *SENT])
    assert len(found.problems) == breaches


def test_a_forgotten_part_that_shares_people_with_another_is_listed():
    forgotten = ev.AttemptRecovered(1, "shop", STARTED.policy, START, "seen", recipient_marks=("ana", "ben"))
    found = findings(
        [ev.IntentRecovered("first", "default"), forgotten], [part("second", "ben", "ana"), *SENT]
    )
    assert (found.problems, [(r.email_id, r.exception) for r in found.repeats]) == ([], [(1, "restore")])
