"""What `doctor` asks of the engine. Any step may end the process."""

import numpy as np

from imatrix.engine.abi import library, proofs
from imatrix.engine.abi.bench import Bench
from imatrix.engine.abi.devices import available
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.tensor import elements
from imatrix.engine.compute import kernel, matmul
from imatrix.engine.graph.routing import route
from imatrix.errors import EngineError
from imatrix.ggml_types import F16, F32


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
