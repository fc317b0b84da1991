"""What a model makes of a chunk, in a worker: its predictions, or else its embedding."""

import contextlib
import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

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
                self._stages.run(np.zeros((1, size), np.int32))
            planner = NodePlan(recorder.nodes, lambda name, stage: False, 0)
            self._steps = planner.steps(range(len(recorder.nodes)), backends, {})

    def run(self, tokens: Tokens, threads: int, media: Media | None = None) -> NDArray[np.float32]:
        """The chunk's embedding, or the logits that llama-perplexity scores.

        Either is the engine's own memory, and holds until the next call.
        """
        self._stages.use_threads(threads)
        with self._hooked(self._multipliers.setdefault(threads, Multiplier(threads))):
            self._stages.run(tokens[None], media=[media])
        return self._stages.output()

    def _hooked(self, multiplier: Multiplier) -> contextlib.AbstractContextManager[None]:
        if not self._hook:
            return contextlib.nullcontext()
        if self._steps:
            return self._hook.following(ForwardPass(self._steps, lambda *_: None, multiplier, {}))
        mirror = Mirror(self._originals or {}, multiplier)
        return self._hook.calling(mirror.ask, mirror.visit)
