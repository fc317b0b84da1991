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
_REMEDY = "put quotes around its text, or remove it"


class Header(NamedTuple):
    delimiter: str
    lines_before: int


def find_header(start: str, suffix: str, named: Sequence[str]) -> Header | None:
    """In the `start` of a file. None unless a column is `named`, has a usual name or is prose."""
    lines = start.split("\n")
    delimiters = "\t,;" if suffix == ".tsv" else ",;\t"
    found: list[tuple[tuple[bool, int], Header]] = []
    for before, delimiter in itertools.product(range(_TITLE_LINES + 1), delimiters):
        with contextlib.suppress(csv.Error, StopIteration):
            rows = csv.reader(lines[before:], delimiter=delimiter)
            names = dict.fromkeys(name.strip() for name in next(rows))
            if names.keys() & named or usual(names) or columns.layout(names):
                found.append(((True, -before), Header(delimiter, before)))
            elif not before and len(names) > 1:
                survey = Survey(dict(zip(names, row, strict=False)) for row in rows)
                if survey.is_prose(survey.obvious()):
                    found.append(((False, 0), Header(delimiter, before)))
    return max(found, key=lambda each: each[0])[1] if found else None


def records(pieces: Iterable[str], label: str, header: Header) -> Iterator[tuple[str, Any]]:
    """(place, record) for each row. A row that does not fit the header gives a `Fault`."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    lines = itertools.islice(_lines(pieces, label), header.lines_before, None)
    rows = csv.reader(lines, delimiter=header.delimiter, strict=True)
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
            names = [name.strip() for name in row]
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
