"""Parquet -> records, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from imatrix.corpus.json_values import RECORD_LIMIT, too_large
from imatrix.corpus.streams import Cursor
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
                for index in range(len(batch) if batch.nbytes > RECORD_LIMIT else 0):
                    if batch.slice(index, 1).nbytes > RECORD_LIMIT:
                        raise too_large(f"{self._label}, row {self._row + index + 1}")
                for record in batch.to_pylist():
                    self._row += 1
                    fields = {key: _without_nulls(value) for key, value in record.items()}
                    yield f"{self._label}, row {self._row}", fields
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise TextError(
                f"{self._label} is not a whole Parquet file ({cause}); fetch it again."
            ) from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "content"}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
