"""A loaded model and its contexts."""

import os
from typing import Any, Self

from imatrix.engine.abi import library, log, params
from imatrix.engine.abi.context import Context
from imatrix.engine.abi.devices import available
from imatrix.engine.abi.library import llama
from imatrix.engine.model import devices
from imatrix.errors import EngineError, ModelError
from imatrix.options.engine import EngineOptions


class Model:
    """A model in this process. Closing it frees its contexts too.

    Without `repack` the CPU's weights stay in the file's own layout, in a map that processes share.
    Further keywords are fields of llama_model_params, such as `vocab_only`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: EngineOptions,
        *,
        repack: bool = False,
        nextn: bool = False,
        **fields: Any,
    ) -> None:
        self.path = os.fspath(path)
        self.options = options
        self._contexts: list[Context] = []
        found = available(options.rpc)
        sharing = devices.chosen(found, options)
        rules = devices.tensor_rules(found, options)
        if options.numa:
            params.start_numa(options.numa)
        self._offloading = bool(sharing)
        self._params = params.for_model(
            options, sharing, rules, nextn, use_extra_bufts=repack, **fields
        )
        self.pointer: Any = llama.llama_model_load_from_file(os.fsencode(self.path), self._params)
        if not self.pointer:
            raise self._failure(ModelError, "llama.cpp cannot load")

    def new_context(self, size: int, threads: int, sequences: int = 1, **fields: Any) -> Context:
        """A context for sequences of `size` tokens. Keywords are llama_context_params fields."""
        options = self.options
        step = min(size, options.ubatch_size or size, options.batch_size or size)
        step = step * sequences if self.is_causal() else size
        context = Context(self.pointer, params.for_context(options, size, step, threads, **fields))
        if not context.pointer:
            raise self._failure(EngineError, f"llama.cpp cannot make a {size}-token context for")
        self._contexts.append(context)
        return context

    def free_contexts(self) -> None:
        while self._contexts:
            llama.llama_free(self._contexts.pop().pointer)

    def close(self) -> None:
        self.free_contexts()
        if self.pointer:
            llama.llama_model_free(self.pointer)
            self.pointer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def setting(self, name: str) -> str:
        """One of the architecture's keys in the header, as text; empty if there is none."""
        architecture = library.metadata(self.pointer, "general.architecture")
        return library.metadata(self.pointer, f"{architecture}.{name}")

    def is_encoder(self) -> bool:
        """Whether it reads a text whole, between the vocabulary's opening and closing tokens."""
        if llama.llama_model_is_diffusion(self.pointer):
            return False
        sees_ahead = self.setting("attention.causal") == "false"
        return bool(llama.llama_model_has_encoder(self.pointer) or sees_ahead)

    def is_causal(self) -> bool:
        """Whether a token sees only earlier ones: it then predicts the next, and runs in steps."""
        return not (self.is_encoder() or llama.llama_model_is_diffusion(self.pointer))

    def _failure(self, kind: type[Exception], action: str) -> Exception:
        cause = log.last_errors().rstrip(". \n")
        if not log.is_out_of_memory(cause):
            return kind(f"{action} {self.path}: {cause}.")
        remedy = "lower -ngl or -ub, or use --cpu-moe" if self._offloading else "lower -c or -ub"
        return EngineError(f"{action} {self.path}: {cause}. Memory is short: {remedy}.")
