"""An imatrix as a GGUF file."""

from pathlib import Path

import numpy as np

from imatrix.formats import header, notes
from imatrix.formats.binary import Malformed, Reader, damaged
from imatrix.formats.header import Keys, TensorInfo
from imatrix.ggml_types import F32
from imatrix.matrix import Entry, Floats, Imatrix, holds_experts

DATASETS = "imatrix.datasets"
CHUNK_COUNT = "imatrix.chunk_count"
CHUNK_SIZE = "imatrix.chunk_size"
NEXTN = "imatrix.n_layer_nextn"
SQUARES = "in_sum2"
SUMS = "in_sum"
COUNTS = "counts"
MAX_NAME_BYTES = header.MAX_NAME_BYTES - len("." + SQUARES)
MAX_ENTRIES = header.MAX_TENSORS // 4
MAX_COUNT = 1 << 48  # Thousands of files with such counts still add up inside an int64.


def read(reader: Reader, path: Path) -> Imatrix:
    keys = header.read_keys(reader, kept_arrays={DATASETS})
    is_imatrix = keys.values.get("general.type") == "imatrix" or CHUNK_COUNT in keys.types
    if not is_imatrix and ("general.architecture" in keys.types or "split.no" in keys.types):
        raise Malformed("is a model, not an imatrix; make its imatrix with `imatrix collect -m`")
    parts: dict[str, dict[str, TensorInfo]] = {}
    for tensor in header.read_tensors(reader, keys, path).values():
        name, dot, suffix = tensor.name.rpartition(".")
        if dot and suffix in (SQUARES, SUMS, COUNTS):
            parts.setdefault(name, {})[suffix] = tensor
    if not parts:
        raise Malformed("is a GGUF file without imatrix entries; check the path")
    for name, tensors in parts.items():
        _check_entry(name, tensors)

    matrix = Imatrix({name: _entry(reader, name, tensors) for name, tensors in parts.items()})
    if notes.VERSION_KEY in keys.types or notes.JSON_KEY in keys.types:
        notes.apply(keys.values.get(notes.VERSION_KEY), keys.values.get(notes.JSON_KEY), matrix)
    else:
        for name, entry in matrix.items():
            # Older builds of llama-imatrix wrote the one count of a per-head weight for each head.
            same = entry.matrices > 1 and (entry.counts == entry.counts[0]).all()
            entry.per_head = bool(same and not holds_experts(name))
    _read_facts(keys, matrix)
    return matrix


def _check_entry(name: str, tensors: dict[str, TensorInfo]) -> None:
    if not name or "\0" in name:
        raise damaged(f"an entry has the name {name!r}")
    for suffix in (SQUARES, COUNTS):
        if suffix not in tensors:
            raise damaged(f"{name!r} has no {suffix} tensor")
    if any(tensor.type != F32 for tensor in tensors.values()):
        raise damaged(f"the tensors of {name!r} are not F32")
    if any(tensor.nbytes == 0 for tensor in tensors.values()):
        raise damaged(f"{name!r} has no values")
    if tensors[SQUARES].nbytes % tensors[COUNTS].nbytes:
        raise damaged(f"the values of {name!r} do not divide among its counts")
    if SUMS in tensors and tensors[SUMS].nbytes != tensors[SQUARES].nbytes:
        raise damaged(f"the sums of x and of x² for {name!r} differ in size")


def _entry(reader: Reader, name: str, tensors: dict[str, TensorInfo]) -> Entry:
    def values(suffix: str) -> Floats:
        return reader.floats(tensors[suffix].offset, tensors[suffix].nbytes // 4)

    counts = np.floor(values(COUNTS) + 0.5)
    if not ((counts >= 0) & (counts <= MAX_COUNT)).all():
        raise damaged(f"a count of {name!r} is negative, enormous or not a number")

    def sums(suffix: str) -> Floats:
        rows = values(suffix).reshape(len(counts), -1)
        rows[counts == 0] = 0
        return rows

    return Entry(sums(SQUARES), sums(SUMS) if SUMS in tensors else None, counts.astype(np.int64))


def _read_facts(keys: Keys, matrix: Imatrix) -> None:
    """Take the standard keys. Sums are worth having without them, so their faults are noted."""
    required = (DATASETS, CHUNK_COUNT, CHUNK_SIZE)
    matrix.flaws = [f"{key} is missing" for key in required if key not in keys.types]

    def number(key: str) -> int:
        if keys.types.get(key, header.UINT32) != header.UINT32:
            matrix.flaws.append(f"{key} is not a uint32")
        value = keys.values.get(key)
        return value if type(value) is int and 0 <= value < 1 << 32 else 0

    matrix.chunk_count = number(CHUNK_COUNT)
    matrix.chunk_size = number(CHUNK_SIZE)
    if layers := number(NEXTN):
        matrix.metadata["n_layer_nextn"] = layers
    if isinstance(datasets := keys.values.get(DATASETS), list):
        matrix.datasets = [name for name in datasets if name and isinstance(name, str)]


def write(matrix: Imatrix, datasets: list[str], path: Path) -> None:
    """Write `matrix`; a ValueError or TypeError says what the format cannot hold."""
    import gguf  # Slow to import, and not needed for reading.

    writer = gguf.GGUFWriter(path, arch="none")
    writer.kv_data[0].clear()  # The writer starts with an architecture, which an imatrix lacks.
    writer.add_string("general.type", "imatrix")
    writer.add_array(DATASETS, datasets or [""])  # The writer would omit an empty array.
    numbers = {CHUNK_COUNT: matrix.chunk_count, CHUNK_SIZE: matrix.chunk_size}
    if layers := matrix.metadata.get("n_layer_nextn"):
        numbers[NEXTN] = layers
    for key, number in (numbers | {notes.VERSION_KEY: notes.VERSION}).items():
        if not 0 <= number < 1 << 32:
            raise ValueError(f"{key} is {number}, which is not a uint32")
        writer.add_uint32(key, int(number))
    writer.add_string(notes.JSON_KEY, notes.encode(matrix))

    names = sorted(matrix)
    for name in names:
        entry = matrix[name]
        if len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(
                f"the name {name!r} is over {MAX_NAME_BYTES} bytes long, which only .dat can hold"
            )
        if entry.counts.max() > MAX_COUNT:
            raise ValueError(f"a count of {name!r} is over {MAX_COUNT}")
        rows = 1 if notes.has_one_count(entry) else entry.matrices
        suffixes = (SQUARES, COUNTS) if entry.sums is None else (SQUARES, COUNTS, SUMS)
        for suffix in suffixes:
            columns = 1 if suffix == COUNTS else entry.squares.size // rows
            nbytes = rows * columns * 4
            writer.add_tensor_info(
                f"{name}.{suffix}", (rows, columns), np.dtype(np.float32), nbytes
            )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    # Not through the writer: its ndarray.tofile does not tell why a write failed.
    with path.open("ab") as file:
        file.write(bytes(-path.stat().st_size % header.ALIGNMENT))
        for name in names:
            for values in _tensors(name, matrix[name]):
                file.write(values.data)
                file.write(bytes(-values.nbytes % header.ALIGNMENT))


def _tensors(name: str, entry: Entry) -> list[np.ndarray]:
    squares = to_float32(name, entry.squares)
    counts = to_float32(name, entry.counts)
    if entry.guess is not None:
        # llama.cpp ignores sums with a count of 0.
        squares[entry.guessed] = to_float32(name, entry.guess[entry.guessed])
        counts[entry.guessed] = 1
    tensors = [squares, counts[:1] if notes.has_one_count(entry) else counts]
    return tensors if entry.sums is None else [*tensors, to_float32(name, entry.sums)]


def to_float32(name: str, values: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return values.astype("<f4", order="C")
    except FloatingPointError:
        raise ValueError(f"the sums of {name!r} are too large for float32") from None
