"""An email to hand straight to the MIME builder or to a provider."""

from datetime import UTC, datetime

from daemon.message.draft import Address, Draft, Outgoing


def outgoing(number=1, *, parent=None, envelope=None, wait_for_recipients=True, **content):
    """`content` overrides fields of the draft. Bare addresses may stand for `to`, `cc` and `bcc`."""
    fields = {"sender": Address("shop@example.test", "Shop"), "to": ["ana@example.test"]}
    fields |= {"subject": f"Order {number}", "text_body": "Thank you.\n"} | content
    for name in ("to", "cc", "bcc"):
        fields[name] = tuple(Address(one) if isinstance(one, str) else one for one in fields.get(name, ()))
    for name in ("text_body", "html_body"):
        fields[name] = (fields.get(name) or "").encode()
    draft = Draft(**fields)
    mark = f"{number:032x}"
    everyone = dict.fromkeys(one.address for one in draft.to + draft.cc + draft.bcc)
    return Outgoing(
        draft,
        mark,
        f"<{mark}@example.test>",
        datetime(2027, 3, 1, 9, 30, tzinfo=UTC),
        tuple(everyone if envelope is None else envelope),
        parent,
        wait_for_recipients,
    )
