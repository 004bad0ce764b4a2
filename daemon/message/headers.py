"""Header text: folding, encoded words (RFC 2047) and parameters (RFC 2231)."""

import re
from binascii import b2a_base64
from collections.abc import Iterable
from urllib.parse import quote

from daemon.message.draft import Unsendable

LINE_WIDTH = 76  # RFC 2047's limit on a line with an encoded word, and our aim for the others
MAX_LINE_BYTES = 998
_WORD_BYTES = 45  # the most that fits an encoded word of 75 characters
_WORD_FRAME = len("=?utf-8?b??=")

_BREAKS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]+")
_LONE_SPACE = re.compile(r"(?<=[^ ]) (?=[^ ])")


def one_line(text: str) -> str:
    """Line breaks and control characters become a space, so that no text can start another header."""
    return (text if text.isprintable() else _BREAKS.sub(" ", text)).strip(" \t")


def fold(name: str, words: Iterable[str]) -> str:
    """A whole header, broken between words only."""
    lines = []
    line = f"{name}:"
    for position, word in enumerate(words):
        # Some parsers keep the space of a fold right after the colon, so only an encoded word forces one.
        if len(line) + len(word) >= LINE_WIDTH and (position or word.startswith("=?")):
            lines.append(line)
            line = ""
        line += " " + word
        if len(line) > MAX_LINE_BYTES // 4 and len(line.encode()) > MAX_LINE_BYTES:
            raise Unsendable(f"the {name} header has an item too long for a line of {MAX_LINE_BYTES} bytes")
    lines.append(line)
    return "\r\n".join(lines) + "\r\n"


def text_header(name: str, text: str) -> str:
    text = one_line(text)
    room = LINE_WIDTH - len(name) - 2
    if _is_plain(text):
        if len(text) <= room:
            return f"{name}: {text}\r\n"
        words = _LONE_SPACE.split(text)
        if len(name) + 2 + max(map(len, words)) <= MAX_LINE_BYTES:
            return fold(name, words)
    first_bytes = min((room - _WORD_FRAME) // 4 * 3, _WORD_BYTES)
    return fold(name, _encoded_words(text, first_bytes if first_bytes >= 4 else _WORD_BYTES))


def phrase(text: str) -> list[str]:
    """The words of a display name."""
    text = one_line(text)
    if not text:
        return []
    if not _is_plain(text) or len(text) > 400:  # escaped, it must still fit a line
        return _encoded_words(text, _WORD_BYTES)
    if text.replace(" ", "").isalnum() and "  " not in text:
        return text.split(" ")
    return ['"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"']


def parameter(name: str, value: str) -> str:
    """`; name=value` on lines of its own, to append to a header."""
    # Some parsers ignore escapes, or split at a semicolon, even between quotes.
    if _is_plain(value) and len(value) <= 200 and not re.search(r'["\\;]', value):
        return f';\r\n {name}="{value}"'
    sections = ["utf-8''"]
    # Whole characters only, because some parsers decode each section by itself.
    for character in value:
        piece = quote(character, safe="")
        if len(sections[-1]) + len(piece) > 58:
            sections.append("")
        sections[-1] += piece
    if len(sections) == 1:
        return f";\r\n {name}*={sections[0]}"
    return "".join(f";\r\n {name}*{number}*={section}" for number, section in enumerate(sections))


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and "=?" not in text


def _encoded_words(text: str, first_bytes: int) -> list[str]:
    data = text.encode()
    words = []
    start, end = 0, first_bytes
    while start < len(data):
        while end < len(data) and data[end] & 0xC0 == 0x80:  # a word holds whole characters
            end -= 1
        words.append(f"=?utf-8?b?{b2a_base64(data[start:end], newline=False).decode()}?=")
        start, end = end, end + _WORD_BYTES
    return words
