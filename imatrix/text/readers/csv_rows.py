"""The records in a CSV file that has a column of text. Any other is itself the text."""

import csv
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from imatrix.errors import TextError
from imatrix.text.chat import columns
from imatrix.text.faults import RecordError
from imatrix.text.readers.fields import FieldSurvey, distinct, is_stamp, mostly, usual
from imatrix.text.readers.json_values import RECORD_LIMIT, too_large
from imatrix.text.readers.records import Records
from imatrix.text.readers.streams import OpenFile

SUFFIXES = (".csv", ".tsv")
_TITLE_LINES = 5  # Spreadsheets put so many above the header.
_LONGEST_NAME = 40

Row = list[str]


class Header(NamedTuple):
    delimiter: str
    lines_before: int
    #: Whether a blank follows each delimiter, as people type it.
    spaced: bool
    #: Whether a quote may be an ordinary character, as it is in most TSV files.
    bare: bool
    #: The one column to read, where only its prose tells it from the others.
    only: str | None = None


def read(file: OpenFile) -> Records | None:
    if not (file.suffix in SUFFIXES or (file.named and not file.suffix)):
        return None
    if header := _find_header(file.start, file.suffix, file.named):
        return _records(file.text, file.label, header)
    if file.suffix:
        kind = "Reading CSV as plain text, since no column is plainly the text;"
        file.notices.warn(kind, f"--field can name one of {file.label}.", logging.INFO)
    return None


def _find_header(start: str, suffix: str, named: Sequence[str]) -> Header | None:
    """In the `start` of a file. None unless a column is `named`, has a usual name or is prose."""
    lines = list(_lines([start], ""))
    guess = None
    for before, line in enumerate(lines[: _TITLE_LINES + 1]):
        in_table = False
        for delimiter in "\t,;" if suffix == ".tsv" else ",;\t":
            bare = delimiter == "\t" and suffix != ".csv"
            header = Header(delimiter, before, f"{delimiter} " in line, bare)
            parsed = _rows(lines[before:], header, strict=False)
            first, *rows = [row if isinstance(row, list) else [] for _, row in parsed]
            names = distinct(map(str.strip, first))
            by_name = dict.fromkeys(names)
            if by_name.keys() & named or usual(by_name) or columns.layout(by_name):
                return header
            if in_table or len(names) < 2 or max(map(len, names)) >= _LONGEST_NAME:
                continue
            in_table = _heads(names, rows)
            if in_table or not (before or guess):
                survey = FieldSurvey(dict(zip(names, row, strict=False)) for row in rows)
                prose = list(filter(survey.is_prose, survey.candidates))
                if len(prose) == 1:
                    guess = header._replace(only=None if named else prose[0])
        if in_table:  # What follows are cells, even if one of them is "text".
            break
    return guess


def _heads(names: Row, rows: list[Row]) -> bool:
    """Whether `names` are the header of `rows`, and not a title or a note above them."""
    if _width(names) < 2 or any(name.isdecimal() or is_stamp(name) for name in names):
        return False
    filled = [_width(row) > 0 for row in rows[:3]]
    double_spaced = filled == [False, True, False]
    if not (filled and (filled[0] or double_spaced)):
        return False
    rows = [row for row in rows if _width(row)]
    return mostly(len(row) >= _width(names) >= _width(row) for row in rows)


def _width(row: Row) -> int:
    """Without the empty cells at its end."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _records(pieces: Iterable[str], label: str, header: Header) -> Records:
    """A row that does not fit the header gives a `RecordError`."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = itertools.islice(_lines(pieces, label), header.lines_before, None)
    names: Row = []
    for number, row in _rows(lines, header, strict=True):
        place = f"{label}, line {header.lines_before + number}"
        if isinstance(row, csv.Error):
            if "expected after" not in str(row):
                raise TextError(f"{place}: a quote is never closed; mend or remove that row.")
            yield place, RecordError(place, "has a stray quote", "double it, or remove the row")
        elif not names:
            names = distinct(map(str.strip, row))
            names = [name if header.only in (None, name) else "" for name in names]
        elif any(map(str.strip, row[len(names) :])):
            remedy = "put quotes around its text, or remove it"
            yield place, RecordError(place, "has more cells than the header", remedy)
        elif any(map(str.strip, row)):
            cells = itertools.zip_longest(names, row)
            yield place, {name: cell or None for name, cell in cells if name}


def _rows(
    lines: Iterable[str], header: Header, strict: bool
) -> Iterator[tuple[int, Row | csv.Error]]:
    """Each with the number of its line. A stray quote takes none of the following lines with it."""
    lines = iter(lines)
    given_back: deque[str] = deque()
    taken: list[str] = []

    def take() -> str | None:
        line = given_back.popleft() if given_back else next(lines, None)
        if line is not None:
            taken.append(line)
        return line

    number = 1
    width = 0
    while True:
        reader = csv.reader(
            iter(take, None),
            delimiter=header.delimiter,
            skipinitialspace=header.spaced,
            strict=strict,
        )
        row: Row | csv.Error
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            row = error
        if isinstance(row, csv.Error) or (header.bare and _joins_cells(row, taken, width)):
            given_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            if header.bare:
                row = taken[0].removesuffix("\n").split("\t")
        if isinstance(row, list):
            width = width or len(row)
        yield number, row
        number += len(taken)
        taken.clear()


def _joins_cells(row: Row, lines: list[str], width: int) -> bool:
    """Whether the `lines` that quotes made into one `row` of a TSV are whole rows as they stand."""
    if width < 2 or lines[0].count("\t") + 1 != width:
        return False
    if len(lines) == 1:
        return len(row) < width
    # A line of source code inside quotes has tabs too, but at its start.
    filled = [line for line in lines[1:] if line.strip()]
    return mostly(line.lstrip("\t").count("\t") + 1 == width for line in filled)


def _lines(pieces: Iterable[str], label: str) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*held, end, "\n"])
            held = []
            length = 0
        held.append(rest)
        length += len(rest)
        if length > RECORD_LIMIT:
            raise too_large(label)
    yield "".join(held)
