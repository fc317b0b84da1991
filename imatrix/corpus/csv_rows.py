"""CSV -> records, if it has a column of text. Any other CSV is itself the text."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from imatrix.corpus import columns
from imatrix.corpus.faults import Fault
from imatrix.corpus.fields import Survey, usual
from imatrix.corpus.json_values import RECORD_LIMIT, too_large
from imatrix.errors import TextError

_TITLE_LINES = 5  # Spreadsheets put so many above the header.
_LONGEST_NAME = 40
_REMEDY = "put quotes around its text, or remove it"


class Header(NamedTuple):
    delimiter: str
    lines_before: int
    #: Whether a blank follows each delimiter, as people type it.
    spaced: bool
    #: The one column to read, where only its prose tells it from the others.
    only: str | None = None


def find_header(start: str, suffix: str, named: Sequence[str]) -> Header | None:
    """In the `start` of a file. None unless a column is `named`, has a usual name or is prose."""
    lines = start.split("\n")
    delimiters = "\t,;" if suffix == ".tsv" else ",;\t"
    guess = None
    for before, delimiter in itertools.product(range(_TITLE_LINES + 1), delimiters):
        with contextlib.suppress(csv.Error, StopIteration):
            spaced = f"{delimiter} " in "".join(lines[before : before + 1])
            rows = csv.reader(lines[before:], delimiter=delimiter, skipinitialspace=spaced)
            names = dict.fromkeys(name.strip() for name in next(rows))
            if names.keys() & named or usual(names) or columns.layout(names):
                return Header(delimiter, before, spaced)
            if not (before or guess) and len(names) > 1 and max(map(len, names)) < _LONGEST_NAME:
                survey = Survey(dict(zip(names, row, strict=False)) for row in rows)
                if len(prose := list(filter(survey.is_prose, survey.candidates))) == 1:
                    guess = Header(delimiter, before, spaced, None if named else prose[0])
    return guess


def records(pieces: Iterable[str], label: str, header: Header) -> Iterator[tuple[str, Any]]:
    """(place, record) for each row. A row that does not fit the header gives a `Fault`."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = itertools.islice(_lines(pieces, label), header.lines_before, None)
    rows = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    names: list[str] = []
    while True:
        place = f"{label}, line {header.lines_before + rows.line_num + 1}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            if "expected after" not in str(error):
                raise TextError(
                    f"{place}: a quote is never closed; mend or remove that row."
                ) from None
            yield place, Fault(place, "has a stray quote", "double it, or remove the row")
            continue
        if row is None:
            return
        if not names:
            names = [name if header.only in (None, name) else "" for name in map(str.strip, row)]
        elif any(map(str.strip, row[len(names) :])):
            yield place, Fault(place, "has more cells than the header", _REMEDY)
        elif any(map(str.strip, row)):
            cells = itertools.chain(row, itertools.repeat(""))
            yield (
                place,
                {name: cell or None for name, cell in zip(names, cells, strict=False) if name},
            )


def _lines(pieces: Iterable[str], label: str) -> Iterator[str]:
    held: list[str] = []
    length = 0
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*held, end, "\n"])
            held, length = [], 0
        held.append(rest)
        if (length := length + len(rest)) > RECORD_LIMIT:
            raise too_large(label)
    yield "".join(held)
