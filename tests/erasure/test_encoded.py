"""An address that a refused row holds only in an encoding."""

import base64
import json
import random

from daemon.erasure.decoding import readings
from daemon.erasure.on_request import erase_all
from tests.support.past import ledger_as_daemon, unwatched


def in_base64(text, charset="utf-8"):
    return base64.encodebytes(text.encode(charset)).decode()


def encoded(encoding, body):
    return f"Subject: News\nContent-Transfer-Encoding: {encoding}\n\n{body}"


def rows_that_hide(address):
    text = f"{'Dear customer. ' * 3}Write to {address} today."
    halves = [in_base64(half).strip() for half in (address[:-15], address[-15:])]
    messages = [
        encoded("base64", in_base64(address)),
        *(encoded("base64", in_base64(" " * shift + text)) for shift in range(3)),
        encoded("base64", in_base64(text, "utf-16")).replace("\n", "\r\n"),
        encoded("base64", in_base64(text + " More." * 9)[:-6]),  # cut short
        encoded("base64", in_base64(encoded("base64", in_base64(text)))),  # a forwarded message
        encoded("quoted-printable", f"Write to {address[:-15]}=\n{address[-15:]}"),
        encoded("quoted-printable", "who=3D" + address.replace("@", "=40")),
        f"Subject: =?utf-8?B?{halves[0]}?=\n =?utf-8?b?{halves[1]}?=\n\nHello",
        f"Subject: =?utf-8?Q?for_{address.replace('.', '=2E')}?=\n\nHello",
        f"no header, and no empty line\n{in_base64(text)}",
    ]
    files = [
        in_base64(text),
        base64.urlsafe_b64encode(b"\xff\xfe " + text.encode()).decode(),
        text.encode().hex(),
    ]
    return [
        *({"raw": message} for message in messages),
        {"raw": in_base64(messages[0])},
        *({"attachments": json.dumps([{"filename": "list.txt", "content": file}])} for file in files),
    ]


async def test_a_refused_row_is_erased_though_the_address_is_encoded(rig):
    for name, address in (("hers", "Zoe.Quill@Example.test"), ("other", "mary.zoe.quill@example.test")):
        for number, row in enumerate(rows_that_hide(address)):
            assert (await rig.insert(f"{name}/{number}", channel="absent", **row))["outcome"] == "refused"
    async with ledger_as_daemon(rig) as ledger:
        await erase_all(ledger.db, [], ["zoe.quill@example.test"], dry_run=False, progress=unwatched)
    left = await rig.db.fetch("SELECT key FROM sendledger.refused_inputs ORDER BY event_id")
    assert [key for (key,) in left] == [f"other/{n}" for n in range(number + 1)]


def test_any_text_is_read_in_proportion_to_its_size():
    chance = random.Random(1)
    pieces = [
        "=?",
        "?=",
        "?B?",
        "?q?",
        "utf-8",
        "=",
        "=4",
        "\n",
        "\r\n",
        " ",
        "\\n",
        "\\u002b",
        "QUJD",
        "a",
        "é",
        "-",
    ]
    texts = ["".join(chance.choices(pieces, k=chance.randrange(200))) for _ in range(300)]
    for text in [*texts, *(piece * 20_000 for piece in pieces)]:
        assert sum(map(len, readings(text))) <= 100 * len(text)
