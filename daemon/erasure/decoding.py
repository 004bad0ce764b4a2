"""Undoes the encodings that can hide an address in a refused row.

Such a row may be malformed or cut short, so nothing here relies on its structure: whatever could be encoded is decoded.
"""

import binascii
import re
from collections.abc import Iterator

DEPTH = 3  # as for a file in a forwarded message, which is itself a file
_JSON_ESCAPE = re.compile(rb"\\(?:u00([0-7][0-9A-Fa-f])|([rn/]))")
_ESCAPED = {b"r": b"\r", b"n": b"\n", b"/": b"/"}
_WORD = re.compile(rb"=\?[^?\s]+\?([BbQq])\?([^?\s]*)\?=(?:\s+(?==\?))?")  # RFC 2047
_BASE64 = re.compile(rb"[\w+/-]{8,}(?:[ \t]*\r?\n[ \t]*[\w+/-]+)*+")
_HEX = re.compile(rb"(?:[0-9A-Fa-f]{2}){6,}+")
_FROM_URL = bytes.maketrans(b"-_", b"+/")


def readings(text: str) -> Iterator[str]:
    """What the text says once its encodings are undone, one layer after another."""
    layer = text.encode()
    for _ in range(DEPTH):
        layer = _JSON_ESCAPE.sub(lambda found: _ESCAPED.get(found[2]) or binascii.a2b_hex(found[1]), layer)
        yield binascii.a2b_qp(_WORD.sub(_decode_word, layer)).decode(errors="replace")
        decoded = [binascii.a2b_hex(run) for run in _HEX.findall(layer)]
        for run in _BASE64.findall(layer):
            first_line, *others = run.split()
            decoded.append(_decode_base64(first_line + b"".join(others)))
            if others and len(first_line) % 4:  # then it is a word that stands before the base64
                decoded.append(_decode_base64(b"".join(others)))
        layer = b"\n\n".join(decoded).replace(b"\0", b"")  # which makes UTF-16 readable
        yield layer.decode(errors="replace")


def _decode_word(found: re.Match[bytes]) -> bytes:
    return _decode_base64(found[2]) if found[1] in b"Bb" else found[2].replace(b"_", b" ")


def _decode_base64(run: bytes) -> bytes:
    digits = re.sub(rb"[^A-Za-z0-9+/]", b"", run.translate(_FROM_URL))
    return binascii.a2b_base64(digits + b"A" * (-len(digits) % 4)).rstrip(b"\0")
