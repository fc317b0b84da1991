"""In a process of its own: a projector, beside the header of the model that it serves."""

import numpy as np

from imatrix.engine.abi import library, log
from imatrix.engine.abi.devices import available
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.mtmd import Mtmd, Unreadable, takes_mixed_batches
from imatrix.engine.model import devices
from imatrix.engine.model.loading import Model
from imatrix.errors import ModelError
from imatrix.media import EMBEDDED, Layout, Rows
from imatrix.options.engine import EngineOptions

MOST_PIXELS = 50_000_000
MOST_SECONDS = 600

#: What is wrong with an image or a sound, and the remedy.
Fault = tuple[str, str]


class MediaEncoder:
    def __init__(self) -> None:
        library.start()

    def open(self, path: str, model: str, options: EngineOptions, threads: int) -> None:
        """Refuses a pair whose chunks would not be computed as llama.cpp computes its prompts."""
        bare = EngineOptions(device="none", load_mode="none", override_kv=options.override_kv)
        self._model = Model(model, bare, no_alloc=True)
        # An --rpc server has only one client, which is the model.
        offloads = options.n_gpu_layers != 0 and not options.rpc
        gpus = devices.chosen(available(()), options) if offloads else []
        self._mtmd = Mtmd(path, self._model.pointer, threads, gpus[0] if gpus else None)
        if not self._mtmd.pointer:
            cause = " ".join(log.last_errors().partition("hint:")[0].split()).rstrip(". ")
            raise ModelError(
                f"llama.cpp cannot load {path} as the projector of {model}: {cause}; "
                "give --mmproj the one that was made with this model."
            )
        if obstacle := self._obstacle():
            raise ModelError(
                f"{path} cannot be used with {model}, since {obstacle}; leave out --mmproj."
            )

    def lay_out(self, data: bytes, is_sound: bool, earlier: int) -> Layout | Fault:
        kind = "a sound" if is_sound else "an image"
        if not self._mtmd.takes(is_sound):
            return f"has {kind}, and the projector takes none", "remove it"
        try:
            pixels, seconds = self._mtmd.measure(data)
            if pixels > MOST_PIXELS:
                return f"has an image of more than {MOST_PIXELS:,} pixels", "make it smaller"
            if seconds > MOST_SECONDS:
                return f"has a sound of more than {MOST_SECONDS // 60} minutes", "shorten it"
            layout = self._mtmd.lay_out(data, earlier)
        except Unreadable:
            log.last_errors()
            return f"has {kind} that is damaged", "fetch it again"
        # Our own attention takes for granted that each row sees exactly those before it.
        order = layout.positions()[:, :3]
        if (np.lexsort(order.T[::-1]) != np.arange(len(order))).any():
            return "has an image whose tiles this model reads out of order", "make it smaller"
        if EMBEDDED not in layout.tokens:
            return f"has {kind} that is too small", "replace it"
        return layout

    def encode(self, data: bytes, earlier: int) -> Rows:
        return self._mtmd.encode(data, earlier)

    def _obstacle(self) -> str | None:
        mtmd = self._mtmd
        model = self._model
        if not (mtmd.takes(False) or mtmd.takes(True)):
            return "it takes neither images nor sound"
        if not model.is_causal():
            return "that predicts no next token"
        if mtmd.lacks_tokens():
            return "that lacks the tokens which go around an image"
        if mtmd.looks_ahead():
            return "there an image's tokens attend to later ones, which imatrix cannot do"
        if mtmd.has_coordinates() and llama.llama_model_n_swa(model.pointer):
            return "an image would move its sliding window, which imatrix cannot follow"
        mixes = takes_mixed_batches(model.new_context(2, 1).pointer, mtmd.width)
        model.free_contexts()
        return None if mixes else "llama.cpp cannot give that text and images in one batch"
