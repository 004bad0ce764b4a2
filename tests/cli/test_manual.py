"""The manual against the code, and against itself."""

import re
from pathlib import Path

from daemon import config
from daemon.cli.app import COMMANDS

DOCS = Path(__file__).parents[2] / "docs"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_no_link_is_broken():
    broken = []
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_manual_has_every_command_and_setting():
    commands, settings = (DOCS / "cli.md").read_text(), (DOCS / "configuration.md").read_text()
    assert [name for group in COMMANDS.values() for name in group if f"`{name}" not in commands] == []
    sections = [
        kind for kind in vars(config).values() if isinstance(kind, type) and issubclass(kind, config.Section)
    ]
    names = {
        re.sub("_(credential|env)$", "_file", name) for kind in sections for name in kind.__struct_fields__
    }
    assert [name for name in names if not re.search(rf"[`\[.]{name}[`\].]", settings)] == []
