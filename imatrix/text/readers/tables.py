"""The records in Parquet and Arrow files, a few rows at a time."""

import random
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from imatrix.errors import TextError
from imatrix.text.readers.fields import distinct
from imatrix.text.readers.records import Records
from imatrix.text.readers.streams import Cursor, OpenFile, os_errors_explained

SUFFIXES = (".parquet", ".arrow")
_ROWS = 64

#: Batches of rows, each with the number of rows before it and about that of all in the file.
Batches = Iterator[tuple[Any, int, float]]


def read(file: OpenFile) -> Records | None:
    """A table is known by its first bytes, or else by its suffix."""
    head = file.cursor.head
    is_arrow = head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff"))  # As a file, or as a stream.
    suffix = PurePath(file.label.lower()).suffix if head else ""
    if head.startswith(b"PAR1\x15") or (suffix == ".parquet" and not is_arrow):
        return _records(file, "Parquet", _parquet(file.cursor, file.seed))
    if is_arrow or suffix == ".arrow":
        return _records(file, "Arrow", _arrow(file.cursor))
    return None


def _records(file: OpenFile, kind: str, batches: Batches) -> Records:
    """Without the columns that cannot hold text."""
    label = file.label
    try:
        import pyarrow as pa
    except ImportError:
        raise TextError(
            f"{label} is {kind}, which needs pyarrow: pip install 'pyarrow>=17'."
        ) from None
    given = 0
    try:
        for batch, before, total in batches:
            kept = [n for n, c in enumerate(batch.schema) if not pa.types.is_temporal(c.type)]
            for row, record in enumerate(_rows(batch.select(kept)), before + 1):
                given += 1
                file.share_given = given / total if total else None
                yield f"{label}, row {row}", _without_nulls(record)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # The disk's fault, and not the file's.
            with os_errors_explained(label):
                raise
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise TextError(f"{label} is not a whole {kind} file ({cause}); fetch it again.") from error


def _parquet(cursor: Cursor, seed: int | None) -> Batches:
    import pyarrow.parquet as pq

    # With a buffer and no reading ahead, a row group is read by pages instead of whole.
    file = pq.ParquetFile(cursor, buffer_size=1 << 16, pre_buffer=False)
    groups = []
    total = 0
    for group in range(file.num_row_groups):
        groups.append((group, total))
        total += file.metadata.row_group(group).num_rows
    if seed is not None:
        random.Random(seed).shuffle(groups)
    for group, before in groups:
        for batch in file.iter_batches(_ROWS, [group], use_threads=False):
            yield batch, before, total
            before += len(batch)


def _arrow(cursor: Cursor) -> Batches:
    from pyarrow import ipc

    if cursor.head.startswith(b"ARROW1"):
        file = ipc.open_file(cursor)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = ipc.open_stream(cursor)
    before = 0
    for batch in batches:
        share = cursor.share_read()
        total = (before + len(batch)) / share if share else 0
        for start in range(0, len(batch), _ROWS):
            yield batch.slice(start, _ROWS), before + start, total
        before += len(batch)


def _rows(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for name, column in zip(distinct(batch.schema.names), batch.columns, strict=True):
        for row, value in zip(rows, _values(column), strict=True):
            row[name] = value
    return rows


def _values(column: Any) -> list[Any]:
    """What Python cannot hold, such as nanoseconds or the year 10000, is no text and is None."""
    import pyarrow as pa

    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:
        raise
    except (ValueError, OverflowError, LookupError):
        if isinstance(column, pa.StructArray):
            names = [field.name for field in column.type]
            return _rows(pa.RecordBatch.from_arrays(column.flatten(), names))
        return [
            _values(item.values) if isinstance(item, pa.ListScalar) and item.is_valid else None
            for item in column
        ]


def _without_nulls(value: Any, in_list: bool = False) -> Any:
    """A table gives each object the fields of all the others in its column, as nulls.

    They stay where --field can reach them, which is outside lists.
    """
    if isinstance(value, dict):
        kept = (k for k, v in value.items() if v is not None or k == "content" or not in_list)
        return {key: _without_nulls(value[key], in_list) for key in kept}
    if isinstance(value, list):
        return [_without_nulls(item, True) for item in value]
    return value
