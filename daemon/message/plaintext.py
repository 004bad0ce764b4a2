"""A readable text part for an email that was given only as HTML."""

import re
from html import unescape

# Markup that is never closed runs to the end, so no text is scanned twice. html.parser does not promise that.
_MARKUP = re.compile(
    r"""<(?:!--.*?(?:-->|\Z)
    |(script|style|title)(?=[\s/>]).*?(?:</\1\s*+>|\Z)
    |(/?[a-z][^\s/>]*+)((?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?)?)*+)>?
    |[!?][^>]*+>?)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_ATTRIBUTE = re.compile(r"""([^\s=]++)(?:\s*+=\s*+(?:"([^"]*+)"?|'([^']*+)'?|(\S*+)))?""")
_OVERLONG_NUMBER = re.compile(r"&#[0-9]{20,};?")
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "ul", "ol", "dl", "table", "hr"}
_LINES = {"div", "tr", "li", "dt", "dd", "section", "article", "header", "footer", "address", "center"}


def html_to_text(html: str) -> str:
    writer = _Writer()
    pieces = _MARKUP.split(html)
    writer.write(pieces[0])
    for tag, attributes, text in zip(pieces[2::4], pieces[3::4], pieces[4::4], strict=True):
        if tag:
            writer.tag(tag.lower(), attributes)
        if text:
            writer.write(text)
    return "".join(writer.pieces) + "\n" if writer.pieces else ""


class _Writer:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._gap = ""  # owed before the next word: a space, or one or two line breaks
        self._bullet = ""
        self._preformatted = False
        self._link: tuple[str, int] | None = None  # its target, and the piece where its text starts

    def write(self, source: str) -> None:
        text = _unescape(source)
        if self._preformatted:
            self._append(text)
            return
        if text[:1].isspace():
            self._gap = self._gap or " "
        self._append(" ".join(text.split()))
        if text[-1:].isspace():
            self._gap = self._gap or " "

    def tag(self, tag: str, attributes: str) -> None:
        name = tag.lstrip("/")
        if name in _PARAGRAPHS:
            self._gap = "\n\n"
            if name == "pre":
                self._preformatted = tag == name
        elif name in _LINES:
            self._gap = self._gap if "\n" in self._gap else "\n"
            if name == "li":
                self._bullet = "- " if tag == name else ""
        elif name == "br":
            self._gap = "\n\n" if "\n" in self._gap else "\n"
        elif name in ("td", "th"):
            self._gap = self._gap or " "
        elif tag == "img":
            self._append(_attribute(attributes, "alt"))
        elif name == "a":
            self._end_link()
            if tag == name:
                self._link = _attribute(attributes, "href"), len(self.pieces)

    def _end_link(self) -> None:
        if self._link is None:
            return
        (target, start), self._link = self._link, None
        shown = "".join(self.pieces[start:]).strip()
        is_useful = target.lower().startswith(("http:", "https:", "mailto:", "tel:"))
        if is_useful and shown not in (target, target.partition(":")[2]):
            gap, self._gap = self._gap, " " if shown else self._gap
            self._append(f"({target})")
            self._gap = gap

    def _append(self, text: str) -> None:
        if text:
            self.pieces.append((self._gap if self.pieces else "") + self._bullet + text)
            self._gap = self._bullet = ""


def _attribute(attributes: str, wanted: str) -> str:
    for name, *values in _ATTRIBUTE.findall(attributes):
        if name.lower() == wanted:
            return " ".join(_unescape("".join(values)).split())
    return ""


def _unescape(text: str) -> str:
    # html.unescape raises on a number of thousands of digits.
    return unescape(_OVERLONG_NUMBER.sub("\ufffd", text)) if "&" in text else text
