"""Reads emails from CSV or JSON Lines, a row at a time. A row that cannot be read harms no other."""

import csv
import json
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec import Struct

from daemon.errors import UserError
from daemon.message.address_lists import DELIMITERS, MOST_TITLE_LINES
from daemon.store.intake import Intent, flaw_in
from projections.timeline import counted

COLUMNS = Intent.__struct_fields__
_AS_IN_OPTIONS = {"to": "recipients", "from": "sender", "text": "text_body", "html": "html_body"}
_STRUCTURED = {"sender", "recipients", "cc", "bcc", "reply_to", "attachments", "headers"}
_ENCODING = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"

Line = tuple[int, str]


class Row(Struct, frozen=True):
    line: int
    columns: dict[str, str]
    problem: str | None = None


def read_rows(text: Iterable[str]) -> Iterator[Row]:
    """`text` is decoded with surrogateescape, so that bytes in another encoding spoil only their own row."""
    lines = enumerate(text, 1)
    first = next((line for line in lines if line[1].strip()), None)
    if first is None:
        return
    opening = first[1].strip()
    if "\0" in opening:
        raise UserError(f"the file is not CSV or JSON Lines in UTF-8. {_ENCODING}")
    if opening == "{" or re.match(r"\[\s*(\{|\]?$)", opening):
        raise UserError(
            "the file is JSON, not JSON Lines: put one object on each line, as `jq -c '.[]'` does"
        )
    read = _json_rows if opening.startswith("{") else _csv_rows
    yield from read(chain([first], lines))


def _column(name: str) -> str:
    spelt = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return _AS_IN_OPTIONS.get(spelt, spelt)


def _misnamed(names: list[str]) -> str | None:
    if unknown := [name for name in names if _column(name) not in COLUMNS]:
        return f"unknown columns: {', '.join(map(repr, unknown))}. The known ones are {', '.join(sorted(COLUMNS))}"
    if twice := [column for column, count in Counter(map(_column, names)).items() if count > 1]:
        return f"columns given twice: {', '.join(twice)}"
    return None


def _json_rows(lines: Iterator[Line]) -> Iterator[Row]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            yield Row(number, _json_columns(line))
        except json.JSONDecodeError as error:
            yield Row(number, {}, f"the line is not valid JSON: {error.msg} (column {error.pos + 1})")
        except (UserError, RecursionError) as error:
            yield Row(number, {}, str(error))


def _json_columns(line: str) -> dict[str, str]:
    if flaw := flaw_in(line):
        raise UserError(f"the line {flaw}. {_ENCODING}")
    fields = json.loads(line, parse_int=str, parse_float=str)  # a number keeps its spelling
    if not isinstance(fields, dict):
        raise UserError("the line is not a JSON object")
    if problem := _misnamed(list(fields)):
        raise UserError(problem)
    columns = {}
    for name, value in fields.items():
        column = _column(name)
        if isinstance(value, list | dict) and column in _STRUCTURED:
            columns[column] = json.dumps(value, ensure_ascii=False)
        elif isinstance(value, str):
            columns[column] = value
        elif value is not None:
            raise UserError(f"{name} must be text")
    return columns


def _csv_rows(lines: Iterator[Line]) -> Iterator[Row]:
    csv.field_size_limit(sys.maxsize)  # intake has the limits
    header, delimiter = _find_header(lines)
    names = [_column(name) for name in header]
    for number, cells in _records(lines, delimiter):
        if isinstance(cells, csv.Error):
            yield Row(number, {}, f"a double quote is misplaced or never closed ({cells})")
        elif cells != header and any(cell.strip() for cell in cells):
            columns = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(number, columns, _csv_problem(names, cells, delimiter))


def _csv_problem(names: list[str], cells: list[str], delimiter: str) -> str | None:
    """Cells that have slipped could put words in the wrong place, or cut a body short."""
    stray = any(
        cell.strip() and not name for name, cell in zip(chain(names, [""] * len(cells)), cells, strict=False)
    )
    if stray or any(names[len(cells) :]):
        return (
            f"the row has {counted(len(cells), 'cell')}, and the header names {sum(map(bool, names))}. "
            f"A cell that holds {delimiter!r} or a line break needs double quotes around it"
        )
    flaw = next(filter(None, map(flaw_in, cells)), None)
    return f"the row {flaw}. {_ENCODING}" if flaw else None


def _find_header(lines: Iterator[Line]) -> tuple[list[str], str]:
    """The first line that names the column `key`. A spreadsheet may put a title above it."""
    for number, line in islice(lines, MOST_TITLE_LINES):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if "key" in map(_column, header):
                if problem := _misnamed([name for name in header if name.strip()]):
                    raise UserError(f"line {number}: {problem}")
                return header, delimiter
    raise UserError("the file has no header with a column `key`, such as: key,recipients,subject,text_body")


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """An open quote swallows the lines after it, so after an error those are read again."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            yield taken[0][0], error
            again.extendleft(reversed(taken[1:]))
            taken.clear()
