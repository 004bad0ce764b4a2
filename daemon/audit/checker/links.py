"""Checks what ties one email to another: keys, continuations, resends and parts. Each names its target by mark."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from daemon.audit.checker.guarantee import Handover, History, Repeat

FAMILY_DIGITS = 20  # an email's mark shares these with its continuations'


class Owner(Struct, tag=0, array_like=True, gc=False):
    """The email that has this mark."""

    mark: str
    email_id: int
    position: int
    went: bool
    recovered: bool  # only its mark is known
    resend_of: int | None
    continues: int | None
    places: frozenset[int] | None


class Resend(Struct, tag=1, array_like=True):
    """An order to send again to people who may have had the mail."""

    mark: str
    repeat: Repeat


class Continuation(Struct, tag=2, array_like=True):
    mark: str
    email_id: int
    first_id: int
    handover: Handover


class Reach(Struct, tag=3, array_like=True):
    """A part of a raw message may have reached the person who has this mark in all its parts."""

    mark: str
    email_id: int
    family: str
    restore: Repeat | None  # if a restored database had forgotten it


Link = Owner | Resend | Continuation | Reach
decode_link = msgspec.json.Decoder(Link).decode


def links_of(history: History) -> Iterator[Link]:
    email_id = history.email_id
    if history.mark:
        yield Owner(
            history.mark, email_id, history.position, history.went or bool(history.handovers),
            history.digest is None, history.resend_of, history.continues, history.given,
        )  # fmt: skip
    for handover in history.handovers:
        yield Continuation(handover.mark, email_id, history.continues or email_id, handover)
    for mark, repeat in history.doubling_resends():
        yield Resend(mark, repeat)
    if history.recipient_marks or history.forgotten:
        for mark, restore in history.reached():
            yield Reach(mark, email_id, history.mark[:FAMILY_DIGITS], restore)


def match_links(links: Iterable[Link], note: Callable[[str], None], complete_to: int) -> Iterator[Repeat]:
    """Takes all links to some marks, notes each breach, and yields what may have gone twice by right.

    After the position `complete_to`, the other half of a commit may not have been sealed yet.
    """
    owners: dict[str, Owner] = {}
    orders: list[Resend | Continuation] = []
    reaches: defaultdict[str, list[Reach]] = defaultdict(list)
    for link in links:
        if isinstance(link, Reach):
            reaches[link.mark].append(link)
        elif not isinstance(link, Owner):
            orders.append(link)
        elif (first := owners.setdefault(link.mark, link)) is not link:
            note(f"emails {first.email_id} and {link.email_id} have the same key")
    for of_one_person in reaches.values():
        yield from _match_reaches(of_one_person, note)
    continued: set[str] = set()
    for order in orders:
        owner = owners.get(order.mark)
        if isinstance(order, Resend):
            if owner and owner.went and (owner.recovered or owner.resend_of == order.repeat.email_id):
                yield order.repeat
            continue
        where = f"position {order.handover.position}, email {order.email_id}"
        if order.mark in continued:
            note(f"{where}: its continuation was made for other recipients too")
        elif owner is None:
            if order.handover.position <= complete_to:
                note(f"{where}: recipients were handed on, and no continuation carries them")
        elif not owner.recovered and (owner.continues, owner.places) != (
            order.first_id,
            order.handover.places,
        ):
            note(f"{where}: email {owner.email_id} does not carry exactly the recipients who were handed on")
        continued.add(order.mark)
    for owner in owners.values():
        if owner.continues is not None and owner.mark not in continued and owner.position <= complete_to:
            note(
                f"position {owner.position}, email {owner.email_id}: no email handed its recipients on to it"
            )


def _match_reaches(reaches: list[Reach], note: Callable[[str], None]) -> Iterator[Repeat]:
    """An email and its continuations count as one here, since the rules for handovers cover them."""
    if len({reach.family for reach in reaches}) > 1:
        yield from (reach.restore for reach in reaches if reach.restore)
        known = sorted({reach.family: reach.email_id for reach in reaches if not reach.restore}.values())
        if len(known) > 1:
            note(
                f"emails {known[0]} and {known[1]} are parts of one message, and may have reached the same person"
            )
