"""Copies of a repository's large files that have a header, and a hole in place of the weights."""

import contextlib
import json
import struct
from collections.abc import Iterable
from pathlib import Path

from imatrix.errors import ModelError
from imatrix.formats import hub
from imatrix.formats.binary import Malformed, opened
from imatrix.formats.header import MAGIC, read_keys, read_tensors
from imatrix.formats.hub import Repository
from imatrix.store.outputs import on_disk

_LENGTH_BYTES = 8  # Safetensors begin with the length of their header.
_MOST_SAFETENSORS_HEADER = 100_000_000  # The format's own limit.
_LEAST_GGUF_BYTES = 4096
_HALF = {"F32": struct.pack("<f", 0.5), "F16": struct.pack("<e", 0.5), "BF16": b"\x00\x3f"}


def copy(repository: Repository, files: Iterable[str], folder: Path) -> None:
    for file in files:
        path = folder / file
        size = repository.size(file)
        fetched = 0
        wanted = _LENGTH_BYTES
        with on_disk(folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            while fetched < min(wanted, size):
                start = _start_of(repository, file, min(wanted, size))
                with path.open("r+b") as output:
                    output.write(start)
                    output.truncate(size)
                fetched = len(start)
                wanted = _header_bytes(path, start)
            if file.endswith(".safetensors"):
                _fill_scalars(path)


def _fill_scalars(path: Path) -> None:
    """The converter refuses a scale of zero, and leaves out a scale of one."""
    # The converter will say what is wrong with a damaged header.
    damaged = ValueError, KeyError, TypeError, AttributeError, RecursionError
    with path.open("r+b") as file, contextlib.suppress(*damaged):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _MOST_SAFETENSORS_HEADER:
            return
        size = path.stat().st_size
        for tensor in json.loads(file.read(length)).values():
            if value := _HALF.get(tensor.get("dtype")):
                start, end = (_LENGTH_BYTES + length + each for each in tensor["data_offsets"])
                if end - start == len(value) and 0 < start < end <= size:
                    file.seek(start)
                    file.write(value)


def _header_bytes(path: Path, start: bytes) -> int:
    """As far as the file's `start` tells. Only reading a GGUF header finds its end."""
    if not start.startswith(MAGIC):
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        return _LENGTH_BYTES + length if length <= _MOST_SAFETENSORS_HEADER else 0
    with opened(path, ModelError) as source:
        with contextlib.suppress(Malformed):  # Whoever reads the copy will say what is wrong.
            read_tensors(source, read_keys(source), path, newer_types=True)
        if source.position < len(start):
            return source.position
    return max(2 * len(start), _LEAST_GGUF_BYTES)


def _start_of(repository: Repository, file: str, length: int) -> bytes:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_stream_backoff,
    )

    address = repository.address
    with hub.explaining(address.of_file(file), address.name, address.revision, ModelError):
        url = hf_hub_url(address.name, file, revision=repository.commit)
        wanted = {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
        headers = build_hf_headers() | wanted
        data = bytearray()
        # As a stream, since a mirror may ignore the range and send the whole file.
        with http_stream_backoff("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= length:
                    return bytes(data[:length])
        raise OSError("the answer was cut off")
