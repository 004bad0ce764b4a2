"""Whatever is put in, two parsers that share no code read it back, within the RFCs' limits."""

import base64
import email
import email.policy
import re
from email.header import decode_header

import fast_mail_parser
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from daemon.message.draft import Address, Attachment
from daemon.message.mime import build_mime
from tests.support.outgoing import outgoing

quick = settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))

MARK = outgoing().mark
TRAPS = ["=?utf-8?q?a?=", "=?", "?=", '"', "\\", ",", ";", "<a@b>", "(", " ", "  ", "%41", "'", "*", ".", ":"]
TRAPS += ["x" * 70, "word " * 20, "é", "日本語" * 9, "🙂", "مرحبا"]
BREAKS = ["\r\n", "\n", "\r", "\0", "\t", "\r\nBcc: eve@example.test", "\r\n\r\n", "\u2028", "\x85"]
FRAMES = ["\n.\n", f"\n--=_a_{MARK}\n", f"\n--=_m_{MARK}--\n", "y" * 998, "=\n", " \n"]


def text_of(characters, pieces, min_size=0):
    piece = st.sampled_from(pieces) | st.text(characters, min_size=1, max_size=12)
    return st.lists(piece, min_size=min_size, max_size=8).map("".join)


visible = st.characters(categories=["L", "M", "N", "P", "S"])
lines = text_of(visible, TRAPS, 1).map(str.strip).filter(bool)
anything = text_of(st.characters(codec="utf-8"), TRAPS + BREAKS + FRAMES, 1)
ascii_text = text_of(st.characters(codec="ascii"), ["\n", "\r\n", "plain", *FRAMES], 1)
bodies = anything | ascii_text


def parsed(email_to_send):
    raw = build_mime(email_to_send)
    assert_within_limits(raw)
    standard = email.message_from_bytes(raw, policy=email.policy.default)
    assert [defect for part in standard.walk() for defect in part.defects] == []
    return standard, fast_mail_parser.parse_email(raw)


def assert_within_limits(raw):
    assert raw.isascii() and raw.endswith(b"\r\n") and b"\0" not in raw
    for line in raw.split(b"\r\n"):
        assert len(line) <= 998 and b"\r" not in line and b"\n" not in line
    for line in raw.partition(b"\r\n\r\n")[0].split(b"\r\n"):
        assert line.strip()
        for word in re.finditer(rb"=\?utf-8\?b\?([^?]*)\?=", line):
            assert len(word[0]) <= 75 and len(line) <= 76
            assert base64.b64decode(word[1], validate=True).decode()


def with_lf(text):
    return re.sub(r"\r\n?", "\n", text)


@quick
@given(lines, lines, st.sampled_from(["X-A", "X-" + "Long" * 10]))
def test_subject_and_custom_header_read_back(subject, value, name):
    standard, other = parsed(outgoing(subject=subject, headers=((name, value),)))
    assert standard["Subject"] == other.subject == subject
    assert standard[name] == other.headers[name][0] == value


@quick
@given(st.lists(lines, min_size=1, max_size=4))
def test_display_names_read_back(names):
    people = [Address(f"p{number}@example.test", name) for number, name in enumerate(names)]
    standard, other = parsed(outgoing(to=people))
    assert [(one.address, one.display_name) for one in other.to] == [(p.address, p.name) for p in people]
    # Python's address parser puts a space between encoded words, against RFC 2047.
    read = [(one.addr_spec, "".join(one.display_name.split())) for one in standard["To"].addresses]
    assert read == [(one.address, "".join(one.name.split())) for one in people]


@quick
@given(text_of(visible, TRAPS, 1).map(lambda name: f"é{name}é"))
def test_encoded_names_decode_exactly(name):
    raw = build_mime(outgoing(sender=Address("shop@example.test", name)))
    assert decode_header(email.message_from_bytes(raw)["From"].strip())[0] == (name.encode(), "utf-8")


@quick
@given(anything)
def test_no_text_adds_a_header_a_recipient_or_a_part(text):
    standard, other = parsed(
        outgoing(
            subject=text,
            to=[Address("ana@example.test", text)],
            headers=(("X-Note", "a" + text),),
            attachments=(Attachment(text, "application/pdf", b"%PDF"),),
        )
    )
    ours = ["From", "To", "Subject", "Date", "Message-ID", "X-Sendledger-Id", "MIME-Version"]
    assert standard.keys() == list(other.headers) == [*ours, "X-Note", "Content-Type"]
    assert [one.addr_spec for one in standard["To"].addresses] == ["ana@example.test"]
    assert [one.address for one in other.to] == ["ana@example.test"]
    assert [len(part) for part in standard.iter_parts()] == [2, 3]


@quick
@given(bodies, st.none() | bodies, st.booleans())
def test_bodies_read_back(text, html, with_file):
    files = (Attachment("a.bin", None, b"x"),) if with_file else ()
    standard, other = parsed(outgoing(text_body=text, html_body=html, attachments=files))
    for subtype, sent, read in (("plain", text, other.text_plain), ("html", html, other.text_html)):
        if sent is not None:
            assert with_lf(standard.get_body((subtype,)).get_content()) == with_lf(sent)
            assert [with_lf(body) for body in read] == [with_lf(sent)]


@quick
@given(st.lists(st.tuples(lines, st.binary(max_size=200)), min_size=1, max_size=3))
def test_attachments_read_back(files):
    attachments = tuple(Attachment(name, "application/pdf", content) for name, content in files)
    standard, other = parsed(outgoing(attachments=attachments))
    assert [(one.filename, one.content) for one in other.attachments] == files
    read = [
        (one["Content-Disposition"].params["filename"], one.get_content())
        for one in standard.get_payload()[1:]
    ]
    assert read == files
