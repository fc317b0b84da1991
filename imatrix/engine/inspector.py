"""In a worker: what the engine can say without any weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import library, version
from imatrix.engine.abi.devices import available
from imatrix.engine.model import devices
from imatrix.engine.model.loading import Model
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.options.engine import EngineOptions


class Inspector:
    def __init__(self) -> None:
        library.start()

    def build_name(self) -> str:
        return library.build_name()

    def public_build_name(self) -> str | None:
        return version.public_name(library.llama.build, library.llama.ggml_commit().decode())

    def device_lines(self, options: EngineOptions) -> list[str]:
        found = devices.besides_cpu(available(options.rpc))
        described = [f"{device}, buffer {device.buffer}" for device in found]
        return described or ["The engine sees no device but the CPU."]

    def open_vocabulary(self, path: Path) -> tuple[dict[str, Any], bool]:
        """Gives its facts, and whether the model is an encoder."""
        self._model = Model(path, EngineOptions(), vocab_only=True)
        self._vocabulary = Vocabulary(self._model.pointer)
        return self._vocabulary.facts(), self._model.is_encoder()

    def tokenize_all(self, requests: Sequence[tuple[str, bool]]) -> list[NDArray[np.int32]]:
        return self._vocabulary.tokenize_all(requests)

    def spell(self, tokens: NDArray[np.int32], before: int | None) -> bytes:
        return self._vocabulary.spell(tokens, before)
