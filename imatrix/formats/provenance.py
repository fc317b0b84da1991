"""What a quantized model records of its imatrix, under llama-quantize's keys."""

from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import TypedDict

from imatrix.formats.model import ModelHeader
from imatrix.matrix import Imatrix

_PREFIX = "quantize.imatrix."
_DATASET = _PREFIX + "dataset"
ENTRIES, CHUNKS = _PREFIX + "entries_count", _PREFIX + "chunks_count"
REFINED = "quantize.refined.run"  # Our own: tells --resume that an output is finished.
BUILD = "quantize.refined.build"  # Our own too: the llama.cpp on which refining began.
_MAX_BYTES = 127  # The room for a text in llama_model_kv_override.


def keys(matrix: Imatrix, imatrix_name: str | None) -> dict[str, bytes | int]:
    found: dict[str, bytes | int] = {}
    if imatrix_name:
        found[_PREFIX + "file"] = _bare(imatrix_name).encode()
    # llama-quantize records only the first.
    for index, name in enumerate(matrix.datasets):
        found[f"{_DATASET}.{index}" if index else _DATASET] = _bare(name).encode()
    found[ENTRIES] = len(matrix)
    if matrix.chunk_count:
        found[CHUNKS] = matrix.chunk_count
    return found


class SourceRecord(TypedDict):
    name: str
    content: list[str]


def calibrated_on(
    model: ModelHeader, names: Iterable[str], sources: Iterable[SourceRecord] = ()
) -> list[str]:
    """Those of the texts' names that `model` records as its calibration text."""
    recorded = [str(value) for key, value in model.metadata.items() if key.startswith(_DATASET)]
    # A .dat file joins several names with commas.
    known = {_bare(part) for value in recorded for part in (value, *value.split(", "))}
    return [name for name in names if _bare(name) in known]


def _bare(name: str) -> str:
    """Without the folders of either kind of system, and cut at a whole character."""
    encoded = PureWindowsPath(name).name.encode(errors="replace")
    return encoded[:_MAX_BYTES].decode(errors="ignore")
