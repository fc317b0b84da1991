"""What a model makes of a chunk, in a worker: its predictions, or else its embedding."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi.context import Tokens
from imatrix.engine.abi.library import llama, metadata
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.compute.mirror import Mirror, Originals
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import Planner, Step
from imatrix.engine.graph.record import Recorder
from imatrix.engine.model.loading import Model
from imatrix.errors import ModelError

Shapes = Mapping[str, tuple[int, ...]]


def vocabulary_digest(model: Model) -> str:
    """Equal for two models only if each token id stands for the same text in both."""
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    count = llama.llama_vocab_n_tokens(vocabulary)
    if llama.llama_vocab_type(vocabulary) == llama.LLAMA_VOCAB_TYPE_NONE:
        raise ModelError(f"{model.path} has no vocabulary, so it cannot be evaluated on text.")
    get_text = llama.llama_vocab_get_text
    return hashlib.sha256(b"\0".join(get_text(vocabulary, n) for n in range(count))).hexdigest()


def first_token(model: Model) -> int | None:
    """What overwrites the first token of each chunk, in a vocabulary that asks for that."""
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    bos = int(llama.llama_vocab_bos(vocabulary))
    return bos if llama.llama_vocab_get_add_bos(vocabulary) and bos >= 0 else None


def tokenizing(model: Model) -> str:
    """Beside the vocabulary itself, what decides the tokens of a text."""
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    first = first_token(model)
    opening = "no BOS" if first is None else f"BOS {first}"
    closing = "EOS" if llama.llama_vocab_get_add_eos(vocabulary) else "no EOS"
    splitting = metadata(model.pointer, "tokenizer.ggml.pre") or "default"
    return f"{opening}, {closing} and the pre-tokenizer {splitting}"


def pooling(model: Model) -> int | None:
    """How an embedding model pools a chunk's tokens. None for a model that predicts them."""
    declared, pointer = model.setting("pooling_type"), model.pointer
    paired = llama.llama_model_has_encoder(pointer) and llama.llama_model_has_decoder(pointer)
    ranks = declared == str(llama.LLAMA_POOLING_TYPE_RANK)
    if paired or ranks or llama.llama_model_is_diffusion(pointer):
        raise _unfit(model)
    pools = (getattr(llama, f"LLAMA_POOLING_TYPE_{name}") for name in ("MEAN", "CLS", "LAST"))
    if declared in map(str, pools):
        return int(declared)
    return int(llama.LLAMA_POOLING_TYPE_MEAN) if model.is_encoder() else None


def _unfit(model: Model) -> ModelError:
    return ModelError(
        f"{model.path} predicts no next token and gives no embedding, so it has nothing that "
        "evaluate can measure."
    )


class Predictor:
    """A context of `model`. Several may run side by side, each called from a thread.

    With `backends`, our own kernels multiply those kinds of weights, whose `shapes` they need.
    Otherwise the results are the engine's to the bit, and with `originals` a `Mirror` helps.
    """

    def __init__(
        self,
        model: Model,
        size: int,
        threads: int,
        backends: Mapping[str, str],
        shapes: Shapes,
        originals: Originals | None = None,
    ) -> None:
        fields: dict[str, Any] = {}
        if (pooled := pooling(model)) is not None:
            fields |= {"embeddings": True, "pooling_type": pooled}
        planned, self._originals = set(backends.values()) - {"ggml"}, originals
        self._hook = Hook() if planned or originals is not None else None
        if self._hook:
            fields["cb_eval"] = self._hook.callback
        self._context = model.new_context(size, threads, **fields)
        self._embeds = pooled is not None
        self._encodes = not llama.llama_model_has_decoder(model.pointer)
        # Some architectures decide this without a word in the header.
        asks = not self._embeds and llama.has("llama_get_causal_attn")
        if asks and not llama.llama_get_causal_attn(self._context.pointer):
            raise _unfit(model)
        self._steps: list[Step] = []
        self._multipliers: dict[int, Multiplier] = {}
        if self._hook and planned:
            recorder = Recorder(shapes)
            with self._hook.recording(recorder.record, compute=False):
                self._process(np.zeros(size, np.int32))
            planner = Planner(recorder.nodes, lambda name, stage: False, 0)
            self._steps = planner.steps(range(len(recorder.nodes)), backends, {})

    def run(self, tokens: Tokens, threads: int) -> NDArray[np.float32]:
        """The chunk's embedding, or the logits that llama-perplexity scores.

        Either is the engine's own memory, and holds until the next call.
        """
        llama.llama_set_n_threads(self._context.pointer, threads, threads)
        with self._hooked(self._multipliers.setdefault(threads, Multiplier(threads))):
            self._process(tokens)
        if self._embeds:
            return self._context.embedding()
        half = len(tokens) // 2
        return self._context.logits(half, len(tokens) - half - 1)

    def _hooked(self, multiplier: Multiplier) -> contextlib.AbstractContextManager[None]:
        if not self._hook:
            return contextlib.nullcontext()
        if self._steps:
            return self._hook.following(ForwardPass(self._steps, lambda *_: None, multiplier, {}))
        mirror = Mirror(self._originals or {}, multiplier)
        return self._hook.calling(mirror.ask, mirror.visit)

    def _process(self, tokens: Tokens) -> None:
        # The last token's logits are not scored. Leaving them out would change how the engine
        # groups the others, and so its rounding.
        self._context.clear()
        first = 0 if self._embeds else len(tokens) // 2
        self._context.process(tokens, encode=self._encodes, first_output=first)
