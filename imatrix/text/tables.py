"""Parquet and Arrow -> records, a few rows at a time."""

import random
from collections.abc import Iterator
from typing import Any

from imatrix.errors import TextError
from imatrix.text.fields import distinct
from imatrix.text.streams import Cursor, reading

_ROWS = 64
_KINDS = {
    "Parquet": (".parquet", (b"PAR1\x15",)),
    "Arrow": (".arrow", (b"ARROW1\0", b"\xff\xff\xff\xff")),  # As a file, and as a stream.
}


def kind_of(head: bytes, suffix: str) -> str | None:
    """By a file's first bytes, or else by its suffix."""
    by_content = (kind for kind, (_, starts) in _KINDS.items() if head.startswith(starts))
    by_name = (kind for kind, (usual, _) in _KINDS.items() if head and suffix == usual)
    return next(by_content, None) or next(by_name, None)


class Table:
    """With a `seed`, a Parquet file's groups of rows come in a random order."""

    def __init__(self, cursor: Cursor, label: str, kind: str, seed: int | None = None) -> None:
        self._cursor, self._label, self._kind, self._seed = cursor, label, kind, seed
        self._given = 0
        self._rows: float = 0

    def share_read(self) -> float | None:
        return self._given / self._rows if self._rows else None

    def records(self) -> Iterator[tuple[str, Any]]:
        """(place, record) for each row, without the columns that cannot hold text."""
        try:
            import pyarrow as pa
        except ImportError:
            raise TextError(
                f"{self._label} is {self._kind}, which needs pyarrow: pip install 'pyarrow>=17'."
            ) from None
        try:
            for before, batch in self._parquet() if self._kind == "Parquet" else self._arrow():
                kept = [n for n, c in enumerate(batch.schema) if not pa.types.is_temporal(c.type)]
                for row, record in enumerate(_rows(batch.select(kept)), before + 1):
                    self._given += 1
                    place = f"{self._label}, row {row}"
                    yield place, {key: _without_nulls(value) for key, value in record.items()}
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                with reading(self._label):
                    raise
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise TextError(
                f"{self._label} is not a whole {self._kind} file ({cause}); fetch it again."
            ) from error

    def _parquet(self) -> Iterator[tuple[int, Any]]:
        """Batches of rows, each with the number of rows before it in the file."""
        import pyarrow.parquet as pq

        # With a buffer and no reading ahead, a row group is read by pages instead of whole.
        file = pq.ParquetFile(self._cursor, buffer_size=1 << 16, pre_buffer=False)
        groups = []
        for group in range(file.num_row_groups):
            groups.append((group, int(self._rows)))
            self._rows += file.metadata.row_group(group).num_rows
        if self._seed is not None:
            random.Random(self._seed).shuffle(groups)
        for group, before in groups:
            for batch in file.iter_batches(_ROWS, [group], use_threads=False):
                yield before, batch
                before += len(batch)

    def _arrow(self) -> Iterator[tuple[int, Any]]:
        from pyarrow import ipc

        if self._cursor.head().startswith(b"ARROW1"):
            file = ipc.open_file(self._cursor)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = ipc.open_stream(self._cursor)
        for batch in batches:
            share = self._cursor.share_read()
            self._rows = (self._given + len(batch)) / share if share else 0
            for start in range(0, len(batch), _ROWS):
                yield self._given, batch.slice(start, _ROWS)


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
