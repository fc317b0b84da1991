"""What `doctor` and a release's first checks ask of the engine. Any step may end the process."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imatrix.engine.abi import library, proofs
from imatrix.engine.abi.bench import Bench
from imatrix.engine.abi.devices import available
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import elements
from imatrix.engine.compute import kernel, matmul
from imatrix.engine.graph.routing import route
from imatrix.engine.model import scoring
from imatrix.engine.model.loading import Model
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.errors import EngineError
from imatrix.ggml_types import F16, F32
from imatrix.options.engine import EngineOptions


class Examination:
    def build_name(self) -> str:
        return library.build_name()

    def proofs(self) -> list[str]:
        return list(proofs.ALL)

    def prove(self, name: str) -> None:
        library.prove(name)

    def lacking(self) -> list[str]:
        return [name for name, needs in library.FEATURES.items() if not all(map(llama.has, needs))]

    def devices(self) -> list[dict[str, str | int]]:
        return [
            {"name": device.name, "description": device.description, "free_bytes": device.free}
            for device in available()
        ]

    def open(self, path: Path, options: EngineOptions, size: int) -> dict[str, Any]:
        """Refuses a model that could not be evaluated in chunks of `size`. Reads no weights."""
        library.start()
        planning = replace(options, load_mode="none", check_tensors=False)
        self._model = model = Model(path, planning, no_alloc=True)
        self._vocabulary = Vocabulary(model.pointer)
        scoring.Predictor(model, size, 1, {}, {})
        return {
            "vocabulary": self._vocabulary.facts(),
            "embeds": scoring.pooling(model) is not None,
            "encoder": model.is_encoder(),
            "predicts": model.is_causal(),
        }

    def tokenize(self, text: str, parse_special: bool) -> NDArray[np.int32]:
        return self._vocabulary.tokenize(text, parse_special)

    def kernel(self) -> str:
        """The compiler that made our kernel, once that has given a right product."""
        kernel.build()
        weight, x = np.random.default_rng(0).integers(-9, 9, (2, 70, 96)).astype(np.float32)
        with Bench() as bench:
            node = bench.node("ggml_mul_mat", bench.holding(F16, weight), bench.holding(F32, x))
            matmul.Multiplier(1).multiply("kernel", node, x, route(node))
            if (elements(node) != x @ weight.T).any():
                raise EngineError(f"{kernel.compiler()[0]} made one that multiplies wrongly")
        return " ".join(kernel.compiler())
