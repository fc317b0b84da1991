"""Asks llama.cpp's own quantizer which type each tensor gets, in a worker."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

from imatrix.engine.abi import library, log
from imatrix.engine.abi.library import function, llama
from imatrix.engine.abi.params import ended
from imatrix.engine.choice import Choice
from imatrix.errors import ModelError, OptionError
from imatrix.ggml_types import FILE_TYPES, TENSOR_TYPES
from imatrix.options.recipe import Recipe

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
        params = _params(recipe, with_imatrix)
        params.dry_run = True
        texts: list[str] = []
        with log.listening(texts.append):
            failed = llama.llama_model_quantize(os.fsencode(model), b"", ctypes.byref(params))
        if failed:
            raise _refusal(model, recipe)
        return [self._choice(planned) for planned in log.dry_run("".join(texts))]

    def _choice(self, planned: log.Planned) -> Choice:
        source, chosen = self._numbers[planned.source], self._numbers[planned.type]
        return Choice(
            name=planned.name,
            source=planned.source,
            type=planned.type,
            nbytes=planned.elements // _block_size(chosen) * _type_size(chosen),
            block_size=_block_size(chosen),
            fallback_from=planned.intended,
            requantized=chosen != source and _is_quantized(source),
            number=chosen,
        )


def _params(recipe: Recipe, with_imatrix: bool) -> Any:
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
    params.tt_overrides = ended(
        llama.llama_model_tensor_override,
        [(os.fsencode(pattern), TENSOR_TYPES[name]) for pattern, name in recipe.tensor_type],
    )
    if with_imatrix:
        params.imatrix = ended(llama.llama_model_imatrix_data, [])
    return params


def _refusal(model: Path, recipe: Recipe) -> ModelError | OptionError:
    cause = log.quantizing_error()
    for pattern, _ in recipe.tensor_type:
        try:
            re.compile(pattern)
        except re.error as error:
            return OptionError(f"--tensor-type {pattern!r} is no regular expression: {error}")
    return ModelError(f"{model}: llama.cpp cannot quantize it to {recipe.type}: {cause}")
