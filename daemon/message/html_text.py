"""Writes what a parsed HTML document shows as plain text. Call it through `plaintext`, which bounds the cost."""

import re
from collections.abc import Callable
from functools import lru_cache

from turbohtml import Document, Element, Text

# The layout is first written into the tree as control characters, and `_lay_out` turns those into spacing.
_LINE, _PARAGRAPH, _BR, _DATA_CELL, _LAYOUT_CELL = "\1\2\3\4\5"
_KEPT_SPACE, _KEPT_NEWLINE = "\x0e\x0f"
CONTROLS = b"\1\2\3\4\5\x0e\x0f"
_BLANK = " \t\r\n\xa0\1\2\3\4\5"
_GAP = re.compile(r"([\1-\5][ \1-\5]*)")

_PARAGRAPHS = "p h1 h2 h3 h4 h5 h6 dl hr figure table ul ol blockquote pre textarea"
_LINES = (
    "div li dt dd section article header footer main nav aside address center caption figcaption form fieldset "
    "legend details summary option"
)
# What is written before and after an element's content.
_AROUND = (
    dict.fromkeys(_PARAGRAPHS.split(), (_PARAGRAPH, _PARAGRAPH))
    | dict.fromkeys(_LINES.split(), (_LINE, _LINE))
    | {"br": (_BR, ""), "tr": ("", _LINE), "q": ('"', '"')}
)
_UNSHOWN = "[hidden], head, script, style, title, template, iframe, noembed, noframes, datalist"
_PLAIN_WHEN_RAISED = re.compile(r"st|nd|rd|th|er|re|e|[^\w+\u2212-]+|\[\w+\]")
_is_plain_link = re.compile(r"https?:[!-~]+").fullmatch
_LINK = re.compile(r"(?!javascript:|data:|cid:|about:)[a-z][a-z0-9+.-]*:|//|www\.", re.IGNORECASE)


def render(document: Document, most_rewritten: int) -> str:
    """Takes the document apart. Each level of nesting copies its text, which `most_rewritten` bounds in characters."""
    most_flattened = most_rewritten  # counted apart, so that deep layout costs no link its address
    document.remove(_UNSHOWN)
    _mark_cells(document)
    for numbered in document.select("ol"):
        number_items(numbered)
    # Backwards, so that an element comes after all that it holds. The commonest that change nothing are left out.
    for element in reversed(document.select(":not(td, tbody, span, b)")):
        tag = element.tag
        if tag in _REWRITES and most_rewritten > 0:
            text = _REWRITES[tag](element, element.text)
            most_rewritten -= len(text)
            element.set_text(text)
        elif tag in _AROUND:
            before, after = _AROUND[tag]
            if most_flattened > 0:  # quicker than adding nodes
                text = before + element.text + after
                most_flattened -= len(text)
                element.set_text(text)
            else:
                element.insert_before(Text(before))
                element.append(Text(after))
    return _lay_out(document.text).replace(_KEPT_SPACE, " ").replace(_KEPT_NEWLINE, "\n").rstrip()


def number_items(numbered: Element) -> int:
    """Gives each item of an <ol> its `value`, and returns the next."""
    number = _number(numbered, "start", 1)
    for item in numbered.children:
        if isinstance(item, Element) and item.tag == "li":
            number = _number(item, "value", number) + 1
            item.attrs["value"] = str(number - 1)
    return number


def _number(element: Element, attribute: str, default: int) -> int:
    given = (element.attr(attribute) or "").strip()
    return int(given) if re.fullmatch(r"-?[0-9]{1,9}", given) else default


def _mark_cells(document: Document) -> None:
    """Under headings a cell's place has a meaning, so empty cells count. Elsewhere they are only spacers."""
    with_headings = {heading.closest("table") for heading in document.select("th")}
    for cell in document.select("td + *, th + *"):
        is_data = with_headings and cell.closest("table") in with_headings
        cell.insert_before(Text(_DATA_CELL if is_data else _LAYOUT_CELL))


def _kept(text: str) -> str:
    """Protects its spacing from `_lay_out`."""
    return text.expandtabs().replace(" ", _KEPT_SPACE).replace("\n", _KEPT_NEWLINE)


def _surrounded(text: str, before: str, after: str) -> str:
    """Puts the marks next to the words, inside any spacing."""
    words = text.strip(_BLANK)
    return text.replace(words, before + words + after, 1) if words else text


def _link(link: Element, text: str) -> str:
    target, shown = link.attr("href") or "", text.strip(_BLANK)
    if shown == text != "" and _is_plain_link(target) and shown not in target:  # the usual link, quickly
        return f"{text} ({target})"
    target = target.strip().replace("\n", "").replace("\t", "").replace(" ", "%20")  # as a browser reads it
    if not _LINK.match(target) or shown in (target, target.partition(":")[2]):
        return text
    return text.replace(shown, f"{shown} ({target})", 1) if shown else f"{text} {target} "


def _script(script: Element, text: str) -> str:
    """Keeps 19<sup>99</sup> from reading as 1999."""
    sign, shown = "^" if script.tag == "sup" else "_", text.strip(_BLANK)
    if " " in shown:
        return _surrounded(text, sign + "(", ")")
    return text if _PLAIN_WHEN_RAISED.fullmatch(shown) else _surrounded(text, sign, "")


def _struck(_: Element, text: str) -> str:
    return text if text.lstrip(_BLANK).startswith("~~") else _surrounded(text, "~~", "~~")


def _list(element: Element, text: str) -> str:
    gap = _LINE if element.closest("li") else _PARAGRAPH
    return gap + text + gap


def _item(item: Element, text: str) -> str:
    bullet = f"{_number(item, 'value', 1)}. " if item.matches("ol > [value]") else "- "
    return _LINE + _indented(text, bullet, " " * len(bullet)) + _LINE


def _indented(text: str, first: str, others: str) -> str:
    text = _kept(_lay_out(text))
    return text and _kept(first) + text.replace(_KEPT_NEWLINE, _kept("\n" + others))


# The text that takes the place of an element's content.
_REWRITES: dict[str, Callable[[Element, str], str]] = {
    "a": _link,
    "img": lambda image, _: f" {alt} " if (alt := image.attr("alt")) else "",
    "li": _item,
    "blockquote": lambda _, text: _PARAGRAPH + _indented(text, "> ", "> ") + _PARAGRAPH,
    **dict.fromkeys(("pre", "textarea"), lambda _, text: _PARAGRAPH + _kept(text.rstrip("\n")) + _PARAGRAPH),
    **dict.fromkeys(("ul", "ol"), _list),
    **dict.fromkeys(("sup", "sub"), _script),
    **dict.fromkeys(("s", "del", "strike"), _struck),
}


def _lay_out(text: str) -> str:
    for blank in "\t\n\f\r\xa0":
        text = text.replace(blank, " ")
    while "  " in text:  # several times as fast as splitting into words, or a regular expression
        text = text.replace("  ", " ")
    pieces = _GAP.split(_LINE + text)
    if not pieces[-1]:
        del pieces[-2:]  # the gap after the last text
    pieces[1::2] = map(_spacing, pieces[1::2])
    pieces[::2] = map(str.rstrip, pieces[::2])
    return "".join(pieces).lstrip("\n")


@lru_cache(maxsize=64)
def _spacing(gap: str) -> str:
    """What a run of layout characters between two texts comes to."""
    last_break = max(map(gap.rfind, (_LINE, _PARAGRAPH, _BR)))
    cells = gap.count(_DATA_CELL, last_break + 1)
    if last_break < 0:
        return " |" * max(cells, 1) + " "
    up_to_br = gap.rpartition(_BR)[0]  # a <br> on a line that is empty so far leaves it blank
    is_blank_line = _PARAGRAPH in gap or _LINE in up_to_br or _BR in up_to_br
    return ("\n\n" if is_blank_line else "\n") + "| " * cells
