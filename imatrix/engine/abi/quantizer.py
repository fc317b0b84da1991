"""Asks llama.cpp's own quantizer which type each tensor gets, in a worker."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

from imatrix.engine.abi import library, log
from imatrix.engine.abi.blocks import file_type_number, type_number
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.params import ended, filled, overrides
from imatrix.engine.choice import Choice
from imatrix.errors import ModelError, OptionError
from imatrix.options.recipe import Recipe


class Quantizer:
    def __init__(self) -> None:
        library.start()
        library.require("quantizing")

    def require_types(self, recipe: Recipe) -> None:
        _params(recipe, False)

    def choose(
        self, model: Path, recipe: Recipe, with_imatrix: bool, pruned: int = 0
    ) -> list[Choice]:
        """Every tensor's type, by a dry run. Some mixtures differ when there is an imatrix.

        Tensors go by their names in the output, which lacks `pruned` of the model's.
        """
        params = _params(recipe, with_imatrix)
        texts: list[str] = []
        with log.listening(texts.append):
            failed = llama.llama_model_quantize(os.fsencode(model), b"", ctypes.byref(params))
        if failed:
            raise _refusal(model, recipe)
        return [self._choice(planned) for planned in log.dry_run("".join(texts), pruned)]

    def _choice(self, planned: log.Planned) -> Choice:
        source = type_number(planned.source)
        chosen = type_number(planned.type)
        return Choice(
            name=planned.name,
            source=planned.source,
            type=planned.type,
            nbytes=llama.ggml_row_size(chosen, planned.elements),
            block_size=llama.ggml_blck_size(chosen),
            fallback_from=planned.intended,
            requantized=chosen != source and llama.ggml_is_quantized(source),
            number=chosen,
        )


def _params(recipe: Recipe, with_imatrix: bool) -> Any:
    rules = [
        {"pattern": os.fsencode(pattern), "type": type_number(name)}
        for pattern, name in recipe.tensor_type
    ]
    params = filled(
        llama.llama_model_quantize_default_params(),
        dry_run=True,
        ftype=file_type_number("F32" if recipe.type == "COPY" else recipe.type),
        only_copy=recipe.type == "COPY",
        pure=recipe.pure,
        keep_split=recipe.keep_split,
        allow_requantize=recipe.allow_requantize,
        quantize_output_tensor=not recipe.leave_output_tensor,
        tt_overrides=ended(llama.llama_model_tensor_override, rules),
        imatrix=ended(llama.llama_model_imatrix_data, []) if with_imatrix else None,
    )
    for field in ("output_tensor_type", "token_embedding_type"):
        if name := getattr(recipe, field):
            filled(params, **{field: type_number(name)})
    if recipe.override_kv:
        filled(params, kv_overrides=overrides(recipe.override_kv))
    if layers := recipe.prune_layers:
        filled(params, prune_layers=(ctypes.c_int32 * (len(layers) + 1))(*layers, -1))
    return params


def _refusal(model: Path, recipe: Recipe) -> ModelError | OptionError:
    cause = log.quantizing_error()
    for pattern, _ in recipe.tensor_type:
        try:
            re.compile(pattern)
        except re.error as error:
            return OptionError(f"--tensor-type {pattern!r} is no regular expression: {error}")
    return ModelError(f"{model}: llama.cpp cannot quantize it to {recipe.type}: {cause}")
