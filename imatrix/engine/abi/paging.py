"""Tells the system which mapped weights are needed next, and which are done with."""

import ctypes
import mmap
from collections.abc import Iterable
from ctypes import c_int, c_size_t, c_void_p

from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import Tensor

_READ_AHEAD = 128 << 10  # Linux may read no more than this for one request.


def is_mapped(tensor: Tensor) -> bool:
    """Only such memory may be dropped: any other would come back as zeros."""
    if not (tensor.buffer and tensor.data):
        return False
    return bool(llama.ggml_backend_buffer_name(tensor.buffer) == b"CPU_Mapped")


def release(spans: Iterable[tuple[int, int]]) -> None:
    _advise(spans, "MADV_DONTNEED")


def prefetch(spans: Iterable[tuple[int, int]]) -> None:
    pieces = (
        (address + offset, min(_READ_AHEAD, size - offset))
        for address, size in sorted(spans)
        for offset in range(0, size, _READ_AHEAD)
    )
    _advise(pieces, "MADV_WILLNEED")


def mapping(tensor: Tensor) -> tuple[int, int]:
    """The address and size of the whole map that a tensor lies in."""
    base = llama.ggml_backend_buffer_get_base(tensor.buffer)
    return base, llama.ggml_backend_buffer_get_size(tensor.buffer)


def _advise(spans: Iterable[tuple[int, int]], advice: str) -> None:
    if not hasattr(mmap, advice):  # Windows, which pages by itself when memory runs short.
        return
    madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", ctypes.CDLL(None)))
    for address, size in spans:
        slack = address % mmap.PAGESIZE
        madvise(address - slack, size + slack, getattr(mmap, advice))
