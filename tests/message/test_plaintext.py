"""The text part that is made from HTML says what the HTML shows."""

import random
import re

import pytest

from daemon.message import plaintext
from daemon.message.plaintext import html_to_text

LINK = "https://x.test/?id=7&region=eu&copy=1"


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>T</title><style>p{}</style><h1>A\n b</h1><p>c<br>d &amp; e<!-- <p>f -->", "A b\n\nc\nd & e"),
        ("<div>a</div><div><br></div><div>b<br></div><div>c</div>", "a\n\nb\nc"),
        ("&#" + "9" * 5000 + ";", "\ufffd"),
        # Links
        (f'<a href="{LINK}">Pay</a> now', f"Pay ({LINK}) now"),
        ("<a title='>' href='https://x.test/?a&amp;b'><p>Pay</p></a>now", "Pay (https://x.test/?a&b)\n\nnow"),
        ("<a href=https://x.test>https://x.test</a> <img alt=Logo>", "https://x.test Logo"),
        ('<a href="shopapp://order/7">Open</a> <a href="sms:+123"><img></a>', "Open (shopapp://order/7) sms:+123"),
        ('<a href="#top">Up</a> <a href="javascript:x()">Run</a>', "Up Run"),
        ('<a href="mailto:a@x.test">a@x.test</a>', "a@x.test"),
        # Position and style
        ("19<sup>99</sup>, H<sub>2</sub>O, 1<sup>st</sup>", "19^99, H_2O, 1st"),
        ("Acme<sup>®</sup>, 2<sup>n + 1</sup>", "Acme®, 2^(n + 1)"),
        ('<s>50</s> 30, <span style="text-decoration: line-through">9</span> 5', "~~50~~ 30, ~~9~~ 5"),
        ("<pre>x\n  y</pre><blockquote><p>a<p>b</blockquote>", "x\n  y\n\n> a\n> \n> b"),
        # Hidden and shown
        ('<div style="DISPLAY: none !important">pre</div><p hidden>pre</p>Hi', "Hi"),
        ('<div style="max-height:0px;overflow:hidden">pre</div><b style="opacity:0">pre</b>Hi', "Hi"),
        ("<style>/* a */ .pre, #x { display: none }</style><div class=pre>pre</div>Hi", "Hi"),
        ("<style>@media (max-width:600px){.wide{display:none}}</style><p class=wide>Hi", "Hi"),
        ("<style>.a{display:none}@media screen{.a{display:block}}</style><p class=a>Hi", "Hi"),
        ('<div style="font-size:0;opacity:0.9;overflow:hidden;mso-hide:all;border:none">Hi</div>', "Hi"),
        ("<!--[if mso]>Outlook<![endif]--><!--[if !mso]><!-->Hi<!--<![endif]-->", "Hi"),
        # Lists and tables
        ("<ul><li>a<li><b>b</b>c</ul>1 < 2", "- a\n- bc\n\n1 < 2"),
        ("<ol start=3><li>a<ul><li>b</ul><li><p>c</ol>", "3. a\n   - b\n4. c"),
        ("<table><tr><td>&nbsp;<td>1<td><td>250<tr><td>c</table>", "1 | 250\nc"),
        ("<table><tr><th>Day<th>Out<th>In<tr><td>1<td><td>5<tr><td><td>7<td></table>", "Day | Out | In\n1 | | 5\n| 7"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_the_text_keeps_the_meaning(html, text):
    assert html_to_text(html) == text + "\n"


@pytest.mark.parametrize("unclosed", ["<a ", "<!--", "<style>", '<a b="', "<a b=", "<!", "<script></script "])
def test_markup_that_never_closes_shows_nothing(unclosed):
    assert html_to_text("Hi" + unclosed * 100_000) == "Hi\n"


def test_a_large_or_deeply_nested_body_gets_its_whole_text():
    assert html_to_text("".join(f"<div>line {n}</div>" for n in range(100_000))).splitlines() == [
        f"line {n}" for n in range(100_000)
    ]
    assert html_to_text("<div><span>" * 2000 + "deep") == "deep\n"


def test_deep_layout_costs_no_link_or_line_break():
    words = "word " * 2000 + "end"
    html = f'<a href="{LINK}">Pay</a>{"<div>" * 100}{words}{"</div>" * 100}Bye'
    assert html_to_text(html) == f"Pay ({LINK})\n{words}\nBye\n"


@pytest.mark.parametrize(
    "start",
    [
        "<p>" + "".join(f"<b id={n}>" for n in range(2000)),
        "<p>" + "".join(f"<s id={n}><!--</s>-->" for n in range(400)),
        f'<p><a href="https://x.test/{"x" * 30_000}">',
        "<blockquote><ul><li>" * 400,
    ],
    ids=["bold", "struck", "link", "lists"],
)
def test_tangled_html_gets_all_its_words_in_a_text_of_bounded_size(start):
    html = start + "<p>w" * 8000
    text = html_to_text(html)
    assert text.count("w") == 8000
    assert len(text) < 20 * len(html)


def test_what_is_open_at_the_end_of_a_piece_goes_on_in_the_next(monkeypatch):
    long = "x " * 200
    html = (
        f"<style>.no{{display:none}}</style><!--<p>{long}--><script>'<p>{long}'</script><img src='data:<{long}'>"
        f"<div class=no>{'<p>hidden</p>' * 50}</div><ol>{'<li>item</li>' * 50}</ol><ol>{'<li>open' * 50}</ol>"
        f"<table>{'<tr><td>a</td><td>b</td></tr>' * 50}</table><p>{'é' * 300}<p>{long}"
    )
    whole = html_to_text(html)
    for size in range(100, 130):
        monkeypatch.setattr(plaintext, "PIECE_BYTES", size)
        text = html_to_text(html)
        assert re.sub(r"[\s|]", "", text) == re.sub(r"[\s|]", "", whole)
        assert "ab" not in text


def test_a_text_past_the_limit_says_where_the_rest_is(monkeypatch):
    monkeypatch.setattr(plaintext, "MOST_TEXT_BYTES", 1000)
    assert html_to_text("word " * 100_000).endswith("word\n" + plaintext.TEXT_GOES_ON.decode())


def test_no_markup_crashes_or_loses_a_word():
    tags = [
        "a",
        "b",
        "s",
        "sup",
        "sub",
        "p",
        "div",
        "br",
        "ul",
        "ol",
        "li",
        "table",
        "tr",
        "td",
        "th",
        "pre",
        "blockquote",
        "q",
        "span",
        "svg",
    ]
    chance = random.Random(1)
    for _ in range(1500):
        words = [f"w{n}w" for n in range(chance.randrange(15))]
        marks = [f"<{chance.choice(['', '', '/'])}{chance.choice(tags)} href=x:y>" for _ in range(25)]
        pieces = words + marks
        chance.shuffle(pieces)
        text = html_to_text("".join(pieces))
        assert [word for word in words if text.count(word) != 1] == [], pieces
        assert text.replace("\n", "").isprintable()
