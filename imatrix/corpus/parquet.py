"""Parquet -> records, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from imatrix.corpus.fields import characters
from imatrix.corpus.json_values import RECORD_LIMIT, too_large
from imatrix.corpus.streams import Cursor, reading
from imatrix.errors import TextError

_ROWS = 64


class Table:
    def __init__(self, cursor: Cursor, label: str) -> None:
        self._cursor = cursor
        self._label = label
        self._row = 0
        self._rows = 0

    def share_read(self) -> float | None:
        return self._row / self._rows if self._rows else None

    def records(self) -> Iterator[tuple[str, Any]]:
        """(place, record) for each row, without the columns that cannot hold text."""
        try:
            import pyarrow as pa
            import pyarrow.parquet as pq
        except ImportError:
            raise TextError(
                f"{self._label} is Parquet, which needs pyarrow: pip install 'imatrix[parquet]'."
            ) from None
        try:
            # With a buffer and no reading ahead, a row group is read by pages instead of whole.
            file = pq.ParquetFile(self._cursor, buffer_size=1 << 16, pre_buffer=False)
            self._rows = file.metadata.num_rows
            columns = [c.name for c in file.schema_arrow if not pa.types.is_temporal(c.type)]
            for batch in file.iter_batches(_ROWS, columns=columns, use_threads=False):
                large = batch.nbytes > RECORD_LIMIT
                for record in batch.to_pylist():
                    self._row += 1
                    place = f"{self._label}, row {self._row}"
                    if large and characters(record) > RECORD_LIMIT:
                        raise too_large(place)
                    yield place, {key: _without_nulls(value) for key, value in record.items()}
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                with reading(self._label):
                    raise
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise TextError(
                f"{self._label} is not a whole Parquet file ({cause}); fetch it again."
            ) from error


def _without_nulls(value: Any, in_list: bool = False) -> Any:
    """Parquet gives each object the fields of all the others in its column, as nulls.

    They stay where --field can reach them, which is outside lists.
    """
    if isinstance(value, dict):
        kept = (k for k, v in value.items() if v is not None or k == "content" or not in_list)
        return {key: _without_nulls(value[key], in_list) for key in kept}
    if isinstance(value, list):
        return [_without_nulls(item, True) for item in value]
    return value
