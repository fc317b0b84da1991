"""Rows of floats to one of ggml's types and back, by ggml's own code. Safe from many threads."""

import ctypes
import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.library import llama, start
from imatrix.errors import OptionError
from imatrix.ggml_types import BF16, F16, F32

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_FILE_TYPE = re.compile(r"LLAMA_FTYPE_(?:MOSTLY|ALL)_(\w+)")
_VECTORIZED = {F16: "ggml_cpu_fp16_to_fp32", BF16: "ggml_cpu_bf16_to_fp32"}


@functools.cache
def type_numbers() -> dict[str, int]:
    """Every type of this build, by its name in capitals."""
    start()
    kinds = filter(llama.ggml_blck_size, range(llama.GGML_TYPE_COUNT))  # Retired ones have none.
    return {llama.ggml_type_name(kind).decode().upper(): kind for kind in kinds}


def type_number(name: str) -> int:
    return _named(name, type_numbers(), "tensor")


def file_type_number(name: str) -> int:
    """The llama_ftype of a mixture such as Q4_K_M."""
    matches = filter(None, map(_FILE_TYPE.fullmatch, llama.declared.constants))
    return _named(name, {match[1]: getattr(llama, match[0]) for match in matches}, "quantization")


def _named(name: str, numbers: dict[str, int], kind: str) -> int:
    if name.upper() not in numbers:
        raise OptionError(
            f"'{name}' is no {kind} type of this llama.cpp; use one of {', '.join(numbers)}, "
            "or name a build that has it with --llama-cpp."
        )
    return numbers[name.upper()]


def row_bytes(kind: int, columns: int) -> int:
    return int(llama.ggml_row_size(kind, columns))


def encode(kind: int, values: NDArray[Any], importance: Floats | None) -> Bytes:
    """The bytes of these rows, without any check of their values."""
    values = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    rows, columns = values.shape
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    assert weights is None or weights.shape == (columns,)
    # Zeros, since some encoders leave a part of an empty block as they find it.
    data = np.zeros((rows, row_bytes(kind, columns)), np.uint8)
    address = None if weights is None else weights.ctypes.data
    llama.ggml_quantize_chunk(kind, values.ctypes.data, data.ctypes.data, 0, rows, columns, address)
    return data


def is_finite(kind: int, data: Bytes) -> bool:
    """The check that llama-quantize makes of all that it reads and writes."""
    return bool(llama.ggml_validate_row_data(kind, data.ctypes.data, data.nbytes))


class Blocks:
    """One type, by its ggml number: `size` values take `nbytes`. Arrays hold whole rows."""

    def __init__(self, kind: int) -> None:
        start()
        traits = llama.ggml_type_traits.from_address(llama.ggml_get_type_traits(kind))
        self.kind = kind
        self.size: int = traits.blck_size
        self.nbytes: int = traits.type_size
        vectorized = llama.address(_VECTORIZED[kind]) if kind in _VECTORIZED else None
        #: The address of the function that decodes it. None for floats themselves.
        self.to_float: int | None = vectorized or traits.to_float
        self.decodable = bool(self.to_float) or kind == F32

    def encode(self, values: Floats, importance: Floats | None) -> Bytes:
        """Raises FloatingPointError where the type cannot hold the values."""
        assert values.shape[1] % self.size == 0
        if not np.isfinite(values).all():  # Some encoders would abort.
            raise FloatingPointError("a value is not finite")
        data = self.unchecked(values, importance)
        if not is_finite(self.kind, data):
            raise FloatingPointError("a value is too large for the type")
        return data

    def unchecked(self, values: Floats, importance: Floats | None) -> Bytes:
        return encode(self.kind, values, importance)

    def decode(self, data: Bytes) -> Floats:
        assert self.decodable
        data = np.ascontiguousarray(data)
        if not self.to_float:
            return data.view(np.float32)
        values = np.empty((len(data), data.shape[1] // self.nbytes * self.size), np.float32)
        self.decode_from(data.ctypes.data, values)
        return values

    def decode_from(self, address: int, values: Floats) -> None:
        """Fills `values` from the blocks at `address`."""
        if self.to_float:
            llama.ggml_to_float_t(self.to_float)(address, values.ctypes.data, values.size)
        else:
            ctypes.memmove(values.ctypes.data, address, values.nbytes)


blocks_of = functools.cache(Blocks)
