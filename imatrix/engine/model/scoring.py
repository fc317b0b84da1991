"""What a model makes of a chunk, in a worker: its predictions, or else its embedding."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from imatrix.engine import logit_steps
from imatrix.engine.abi.context import Tokens
from imatrix.engine.abi.library import llama, metadata
from imatrix.engine.compute.matmul import Multiplier
from imatrix.engine.compute.mirror import Mirror, Originals
from imatrix.engine.graph.hook import ForwardPass, Hook
from imatrix.engine.graph.plan import NodePlan, Steps
from imatrix.engine.graph.record import Recorder
from imatrix.engine.model.loading import Model
from imatrix.engine.model.stages import Stages, pooling
from imatrix.engine.placed import Traits
from imatrix.media import Media

Shapes = Mapping[str, tuple[int, ...]]
#: Gets the engine's own memory, which holds only until it returns.
Take = Callable[[NDArray[np.float32]], None]


def traits(model: Model) -> Traits:
    vocabulary = llama.llama_model_get_vocab(model.pointer)
    tokens = range(llama.llama_vocab_n_tokens(vocabulary))
    get_text = llama.llama_vocab_get_text
    digest = hashlib.sha256(b"\0".join(get_text(vocabulary, token) for token in tokens))
    bos = int(llama.llama_vocab_bos(vocabulary))
    adds_bos = llama.llama_vocab_get_add_bos(vocabulary) and bos >= 0
    opening = f"BOS {bos}" if adds_bos else "no BOS"
    closing = "EOS" if llama.llama_vocab_get_add_eos(vocabulary) else "no EOS"
    splitting = metadata(model.pointer, "tokenizer.ggml.pre") or "default"
    return Traits(
        vocabulary=digest.hexdigest(),
        tokenizing=f"{opening}, {closing} and the pre-tokenizer {splitting}",
        bos=bos if adds_bos else None,
        embeds=pooling(model) is not None,
    )


def predict(
    model: Model,
    stages: Stages,
    tokens: Tokens,
    wanted: range,
    take: Take,
    media: Media | None = None,
) -> None:
    """Hands `take` the logits of the `wanted` tokens, a batch at a time.

    The logits of later tokens are computed too. Leaving them out would change how the engine groups
    the others, and so its rounding.
    """
    options = model.options
    batch = min(options.ubatch_size or logit_steps.BATCH, options.batch_size or len(tokens))
    for part in logit_steps.batches(len(tokens), wanted.start, stages.most_outputs, batch):
        start = max(part.start, wanted.start)
        count = min(part.stop, wanted.stop) - start
        stages.extend(tokens[part.start : part.stop], part.start, start - part.start, media)
        if count > 0:
            take(stages.logits(start - part.start, count))


class Predictor:
    """A context of `model`. Several may run side by side, each called from a thread.

    With `backends`, our own kernels multiply those kinds of weights, whose `shapes` they need.
    Otherwise the results are the engine's to the bit, and with `originals` a `Mirror` helps.
    """

    def __init__(
        self,
        model: Model,
        size: int,
        first: int,
        threads: int,
        backends: Mapping[str, str],
        shapes: Shapes,
        originals: Originals | None = None,
    ) -> None:
        """The predictions are scored from the token at `first` on."""
        self._model = model
        self._first = first
        planned = set(backends.values()) - {"ggml"}
        self._originals = originals
        self._hook = Hook() if planned or originals is not None else None
        hook = self._hook.fields if self._hook else {}
        self._stages = Stages(model, size, threads, hook, scored=True)
        self._steps: Steps | None = None
        self._multipliers: dict[int, Multiplier] = {}
        if self._hook and planned:
            recorder = Recorder(shapes)
            with self._hook.recording(recorder.record, compute=False):
                self._compute(np.zeros(size, np.int32), lambda output: None)
            planner = NodePlan(recorder.nodes, lambda name, stage: False, 0)
            self._steps = planner.steps(range(len(recorder.nodes)), backends, {})

    def multiplier(self, threads: int) -> Multiplier:
        return self._multipliers.setdefault(threads, Multiplier(threads))

    def run(self, tokens: Tokens, threads: int, take: Take, media: Media | None = None) -> None:
        """`take` gets the chunk's embedding, or else its scored logits, some rows at a time."""
        self._stages.use_threads(threads)
        with self._hooked(self.multiplier(threads)):
            self._compute(tokens, take, media)

    def _compute(self, tokens: Tokens, take: Take, media: Media | None = None) -> None:
        if self._stages.has_logits:
            wanted = range(self._first, len(tokens) - 1)
            predict(self._model, self._stages, tokens, wanted, take, media)
        else:
            self._stages.run(tokens[None], media=[media])
            take(self._stages.embedding())

    def _hooked(self, multiplier: Multiplier) -> contextlib.AbstractContextManager[None]:
        if not self._hook:
            return contextlib.nullcontext()
        if self._steps:
            return self._hook.following(ForwardPass(self._steps, lambda *_: None, multiplier, {}))
        mirror = Mirror(self._originals or {}, multiplier)
        return self._hook.calling(mirror.ask, mirror.visit)
