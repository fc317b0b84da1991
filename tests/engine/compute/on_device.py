"""In a worker with a GPU: a product that is large enough to go there."""

import numpy as np

from imatrix.engine.abi import library
from imatrix.engine.compute import gram


class Subtracting:
    def run(self, target, a, b):
        """Gives the differences, for b in either order of memory, and the host's share of them."""
        library.start()
        gram.WORTH_A_DEVICE = gram._WORTH_THREADS = 0
        on_host = []
        products = gram.Gram(lambda *job: on_host.append(1) or map(*job), "blas", "Vulkan0")
        found = []
        for factor in (b, np.asfortranarray(b)):
            found.append(target.copy())
            products.subtract(found[-1], a[:, ::2], factor)
        return found, len(on_host), products.failure
