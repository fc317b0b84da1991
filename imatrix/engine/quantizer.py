"""llama.cpp's own quantizer, in a worker."""

import ctypes
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import library
from imatrix.engine.library import function, llama
from imatrix.engine.process import report
from imatrix.engine.recipe import FILE_TYPES, TENSOR_TYPES, Choice, Recipe
from imatrix.errors import EngineError, ModelError, OptionError

Importances = Mapping[str, NDArray[np.float32]]

# The C API cannot say which type a tensor gets. The log can.
_TENSOR = re.compile(
    r"^\[ *\d+/ *(?P<total>\d+)\] (?P<name>.+?) +- \[(?P<shape>[\d, ]+)\], "
    r"type = +(?P<source>\w+), (?:size = .* MiB \((?P<type>\w+)\))?",
    re.MULTILINE,
)
_FALLBACK = re.compile(r"^warning: (.+?) +- ncols .*?required for type +(\w+)\)", re.MULTILINE)

_type_name = function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
_block_size = function("ggml_blck_size", ctypes.c_int64, ctypes.c_int)
_type_size = function("ggml_type_size", ctypes.c_size_t, ctypes.c_int)
_is_quantized = function("ggml_is_quantized", ctypes.c_bool, ctypes.c_int)


class Quantizer:
    def __init__(self) -> None:
        library.start()
        count = llama.llama_model_quantize_default_params().output_tensor_type  # GGML_TYPE_COUNT
        self._numbers = {
            name.decode().upper(): number for number in range(count) if (name := _type_name(number))
        }

    def choose(self, model: Path, recipe: Recipe, with_imatrix: bool) -> list[Choice]:
        """Every tensor's type, by a dry run. Some mixtures differ when there is an imatrix."""
        params = _params(recipe, {} if with_imatrix else None)
        params.dry_run = True
        texts: list[str] = []
        with library.listening(texts.append):
            failed = llama.llama_model_quantize(os.fsencode(model), b"", ctypes.byref(params))
        if failed:
            raise _refusal(model, recipe)
        log = "".join(texts)
        lines = list(_TENSOR.finditer(log))
        if not lines or len(lines) != int(lines[0]["total"]):
            raise EngineError(f"{model}: llama.cpp's dry run did not list every tensor's type")
        intended = {name: wanted.upper() for name, wanted in _FALLBACK.findall(log)}
        return [self._choice(line, intended.get(line["name"])) for line in lines]

    def write(
        self,
        model: Path,
        output: Path,
        recipe: Recipe,
        importances: Importances | None,
        metadata: Mapping[str, bytes | int],
        threads: int,
    ) -> None:
        """Reports each tensor's name as it begins. With `keep_split`, `output` is a prefix."""
        params = _params(recipe, importances)
        params.nthread = threads
        params.kv_overrides = _ended(
            llama.llama_model_kv_override, [_key(*item) for item in metadata.items()]
        )

        def follow(text: str) -> None:
            if line := _TENSOR.match(text):
                report(line["name"])

        with library.listening(follow):
            failed = llama.llama_model_quantize(
                os.fsencode(model), os.fsencode(output), ctypes.byref(params)
            )
        if failed:
            raise EngineError(_cause())

    def _choice(self, line: re.Match[str], intended: str | None) -> Choice:
        source = line["source"].upper()
        chosen = (line["type"] or source).upper()
        block_size = _block_size(self._numbers[chosen])
        elements = math.prod(map(int, line["shape"].split(",")))
        return Choice(
            name=line["name"],
            source=source,
            type=chosen,
            nbytes=elements // block_size * _type_size(self._numbers[chosen]),
            block_size=block_size,
            fallback_from=intended,
            requantized=chosen != source and _is_quantized(self._numbers[source]),
        )


def _params(recipe: Recipe, importances: Importances | None) -> Any:
    """The structure points into `importances`, which must outlive it."""
    params = llama.llama_model_quantize_default_params()
    params.ftype = FILE_TYPES[recipe.type]
    params.only_copy = recipe.type == "COPY"
    params.pure = recipe.pure
    params.keep_split = recipe.keep_split
    params.allow_requantize = recipe.allow_requantize
    params.quantize_output_tensor = not recipe.leave_output_tensor
    if recipe.output_tensor_type:
        params.output_tensor_type = TENSOR_TYPES[recipe.output_tensor_type]
    if recipe.token_embedding_type:
        params.token_embedding_type = TENSOR_TYPES[recipe.token_embedding_type]
    params.tt_overrides = _ended(
        llama.llama_model_tensor_override,
        [(os.fsencode(pattern), TENSOR_TYPES[name]) for pattern, name in recipe.tensor_types],
    )
    if importances is not None:
        floats = ctypes.POINTER(ctypes.c_float)
        params.imatrix = _ended(
            llama.llama_model_imatrix_data,
            [(name.encode(), v.ctypes.data_as(floats), v.size) for name, v in importances.items()],
        )
    return params


def _ended(structure: Any, items: list[Any]) -> Any:
    """A C array with the zeroed item that ends it."""
    return (structure * (len(items) + 1))(*items)


def _key(key: str, value: bytes | int) -> Any:
    item = llama.llama_model_kv_override(key=key.encode())
    if isinstance(value, bytes):
        item.tag, item.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value
    else:
        item.tag, item.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return item


def _cause() -> str:
    return library.last_errors().rpartition("failed to quantize: ")[2]


def _refusal(model: Path, recipe: Recipe) -> ModelError | OptionError:
    cause = _cause()
    for pattern, _ in recipe.tensor_types:
        try:
            re.compile(pattern)
        except re.error as error:
            return OptionError(f"--tensor-type {pattern!r} is no regular expression: {error}")
    return ModelError(f"{model}: llama.cpp cannot quantize it to {recipe.type}: {cause}")
