"""Takes chunks through a model: its encoder, its decoder and its NextN layer, as it has them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import logit_steps
from imatrix.engine.abi.context import Tokens
from imatrix.engine.abi.library import llama
from imatrix.engine.model.loading import Model
from imatrix.errors import ModelError
from imatrix.media import Media

_EMBEDDING_POOLS = ("1", "2", "3")  # Mean, first token and last token, as a header has them.
_MOST_SEQUENCES = 64


def _is_paired(model: Model) -> bool:
    pointer = model.pointer
    return bool(llama.llama_model_has_encoder(pointer) and llama.llama_model_has_decoder(pointer))


def sequences(model: Model, size: int, nextn: bool) -> int:
    """The whole chunks that -b and -ub put in a batch. Only a lone decoder takes several."""
    tokens = min(model.options.ubatch_size or size, model.options.batch_size or 1 << 31)
    return max(1, min(tokens // size, _MOST_SEQUENCES)) if model.is_causal() and not nextn else 1


def without_logits(model: Model, nextn: bool, head: bool) -> dict[str, Any]:
    """The fields of a context that leave the logits out. Empty if they are needed."""
    if _is_paired(model) or nextn or (head and not model.is_encoder()):
        return {}
    # Asking for fewer outputs would drop rows from the last layer. A pooled embedding keeps them
    # all, and has no logits nor a buffer for them. Ranking is the pooling that also runs a
    # classifier, should there be one.
    declared = model.setting("pooling_type")
    pooling = int(declared) if declared in _EMBEDDING_POOLS else llama.LLAMA_POOLING_TYPE_RANK
    return {"embeddings": True, "pooling_type": pooling}


def few_logits(model: Model) -> dict[str, Any]:
    """The fields of a context that reserves room for only one step's logits, if the build can."""
    if model.is_causal() and llama.has("llama_context_params.n_outputs_max"):
        return {"n_outputs_max": _most_outputs(model)}
    return {}


def _most_outputs(model: Model) -> int:
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    return logit_steps.most_rows(llama.llama_vocab_n_tokens(vocabulary))


def pooling(model: Model) -> int | None:
    """How an embedding model pools a chunk's tokens. None for a model that predicts them."""
    declared = model.setting("pooling_type")
    ranks = declared == str(llama.LLAMA_POOLING_TYPE_RANK)
    if _is_paired(model) or ranks or llama.llama_model_is_diffusion(model.pointer):
        raise _cannot_be_scored(model)
    if declared in _EMBEDDING_POOLS:
        return int(declared)
    return int(llama.LLAMA_POOLING_TYPE_MEAN) if model.is_encoder() else None


def _cannot_be_scored(model: Model) -> ModelError:
    return ModelError(
        f"{model.path} predicts no next token and gives no embedding, so it has nothing that "
        "evaluate can measure."
    )


class Stages:
    def __init__(
        self,
        model: Model,
        size: int,
        threads: int,
        hook: Mapping[str, Any],
        *,
        nextn: Model | None = None,
        head: bool = True,
        scored: bool = False,
        first_scored: int = 0,
    ) -> None:
        """Without `head` the graph leaves the logits out, where the model allows that.

        A model that is `scored` runs as in llama-perplexity, or else gives its embedding.
        """
        self._model = model.pointer
        self._paired = _is_paired(model)
        self._size = size
        self.main = int(self._paired)  # The stage that ends in the output head.
        self.sequences = 1 if scored else sequences(model, size, bool(nextn))
        fields = without_logits(model, bool(nextn), head)
        if scored and (pooled := pooling(model)) is not None:
            fields = {"embeddings": True, "pooling_type": pooled}
        self.has_logits = not fields
        self.most_outputs = _most_outputs(model)
        self.output_steps = [range(size * self.sequences)]
        if scored and self.has_logits:
            fields = few_logits(model)
            self.output_steps = logit_steps.outputs(size, first_scored, self.most_outputs)
        #: The tokens whose logits `run` asks for.
        self.outputs = self.output_steps[0]
        #: Up to this node, the graph is the same if only the last token's logits are asked for.
        #: The engine copies all that are asked for, even if the head was skipped.
        self.same_until = -1
        self._context = model.new_context(size, threads, self.sequences, **hook, **fields)
        self.step = int(llama.llama_n_ubatch(self._context.pointer))  # Tokens in a graph, at most.
        self._nextn = None
        if nextn:
            self._nextn = nextn.new_context(
                size, threads, ctx_type=llama.LLAMA_CONTEXT_TYPE_MTP, **hook
            )
            self._context.keep_states()
        self._contexts = [self._context, *filter(None, [self._nextn])]
        # Some architectures decide this without a word in the header.
        asks = scored and self.has_logits and llama.has("llama_get_causal_attn")
        if asks and not llama.llama_get_causal_attn(self._context.pointer):
            raise _cannot_be_scored(model)

    def use_threads(self, threads: int) -> None:
        llama.llama_set_n_threads(self._context.pointer, threads, threads)

    def buffer_bytes(self) -> int:
        """Of the contexts' caches and intermediate results."""
        buffers = [context.buffers() for context in self._contexts]
        return sum(each.cache + sum(each.compute.values()) for each in buffers)

    def run(
        self,
        tokens: Tokens,
        between: Callable[[], None] = lambda: None,
        stop: int | None = None,
        clears: bool = True,
        media: Sequence[Media | None] = (),
    ) -> None:
        """Takes a row of tokens for each chunk of the batch. No node from `stop` on is wanted.

        Unless it `clears` the caches, they must hold nothing but zeros.
        """
        for context in self._contexts:
            context.clear(clears)
        if self._paired:
            self._context.process(tokens, encode=True)
            between()
            start = llama.llama_model_decoder_start_token(self._model)
            if start < 0:
                start = llama.llama_vocab_bos(llama.llama_model_get_vocab(self._model))
            tokens = np.insert(tokens[:, :-1], 0, max(start, 0), axis=1)
        first = self.outputs.start
        if stop is not None and stop <= self.same_until:
            first = tokens.size - 1
        encode = not llama.llama_model_has_decoder(self._model)
        self._context.process(
            tokens, encode=encode, first_output=first, most_outputs=len(self.outputs), media=media
        )
        if self._nextn:
            between()
            self._nextn.process(tokens[:, 1:], trunk=self._context)

    def extend(
        self, tokens: Tokens, start: int, first_output: int, media: Media | None = None
    ) -> None:
        """Takes the tokens of a lone decoder's sequence that follow its first `start`."""
        if not start:
            self._context.clear()
        self._context.process(tokens, first_output=first_output, start=start, media=[media])

    def logits(self, first: int, count: int = 1) -> NDArray[np.float32]:
        """A row for each of these tokens of the last run: a view that the next run overwrites."""
        return self._context.logits(first, count)

    def embedding(self) -> NDArray[np.float32]:
        return self._context.embedding()
