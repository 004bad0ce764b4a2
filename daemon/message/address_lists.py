"""Reads addresses to suppress: one on each line, or a column of a CSV file."""

import csv
import io
import re
from itertools import islice

from msgspec import Struct

from daemon.errors import UserError

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20  # that a spreadsheet may put above its header
_ADDRESS_COLUMNS = ("email", "emailaddress", "recipient", "address")  # the last may be a postal one


class Listed(Struct, frozen=True):
    line: int
    address: str
    reason: str = ""


def read_addresses(text: str, column: str | None = None) -> list[Listed]:
    """Whether each is an address is for the database to say."""
    lines = io.StringIO(text, newline=None).readlines()
    wanted = (_plain(column),) if column else _ADDRESS_COLUMNS
    for skipped, line in enumerate(islice(lines, MOST_TITLE_LINES), 1):
        if "@" in line and not column:
            break  # the addresses have begun
        for delimiter in DELIMITERS:
            names = [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if found := [name for name in wanted if name in names]:
                return _column(lines, skipped, delimiter, names, found[0])
    if column:
        raise UserError(f"the file has no header with a column {column!r}")
    return [Listed(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _column(lines: list[str], skipped: int, delimiter: str, names: list[str], name: str) -> list[Listed]:
    if names.count(name) > 1:
        raise UserError(f"line {skipped}: the header has the column {name!r} twice")
    # Strict, because a quote that is never closed would swallow the addresses after it.
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    listed = []
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(_plain, cells)) != names:
                row = dict(zip(names, map(str.strip, cells), strict=False))
                listed.append(Listed(line, row.get(name, ""), row.get("reason", "")))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line}: a double quote is misplaced or never closed ({error})") from None
    return listed
