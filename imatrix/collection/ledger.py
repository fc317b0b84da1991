"""A run's total, in which a chunk counts whole or not at all."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from imatrix.collection import convergence
from imatrix.collection.setup import Subject
from imatrix.collection.tally import Tally
from imatrix.errors import ModelError
from imatrix.matrix import Entry, Imatrix, in_model_order

log = logging.getLogger(__name__)

T = TypeVar("T")

BAD_IN_A_ROW = 5


class Ledger:
    def __init__(self, subject: Subject, tally: Tally | None = None) -> None:
        self._subject = subject
        self.tally = tally or Tally()
        # KeyboardInterrupt strikes the main thread alone, so what must not be cut short is done
        # on another, and in order.
        self._clerk = ThreadPoolExecutor(1)

    def whole(self, action: Callable[..., T], *args: Any) -> T:
        """Runs `action` to its end even if the caller is interrupted, after any earlier one."""
        return self._clerk.submit(action, *args).result()

    def report(self, later: Tally, stride: int = 1) -> None:
        """Names the chunks that the latest addition left out, and stops if that persists.

        A shard's chunks are `stride` apart.
        """
        for number, weight in sorted(later.left_out.items()):
            log.warning("Chunk %d is left out: the input of %s is not finite.", number, weight)
            if all(number - back * stride in self.tally.left_out for back in range(BAD_IN_A_ROW)):
                raise self.non_finite(f"{BAD_IN_A_ROW} chunks in a row")

    def non_finite(self, which: str) -> ModelError:
        weight = list(self.tally.left_out.values())[-1]
        return ModelError(
            f"{self._subject.paths[0]} gave NaN or infinity on {which}, at the input of {weight}; "
            "the usual cure is the model in BF16, since F16 overflows sooner."
        )

    def result(self, owners: dict[str, str], datasets: list[str], notes: dict[str, Any]) -> Imatrix:
        """Every weight's entry. They are the total's own arrays, so copy what is handed out."""
        tally, subject = self.tally, self._subject
        entries = {
            name: tally.matrix[owner] for name, owner in owners.items() if owner in tally.matrix
        }
        neutral = in_model_order(subject.quantizable - owners.keys())
        for name in neutral:
            columns, _, ne2, ne3 = subject.tensors[name].shape
            zeros = np.zeros((2, ne2 * ne3, columns))
            entries[name] = Entry(zeros[0], zeros[1], np.zeros(ne2 * ne3, np.int64))
        run = {
            "tokens": tally.matrix.chunk_count * subject.size,
            "perplexity": tally.perplexity,
            "error": convergence.error(tally),
            "left_out": [list(item) for item in tally.left_out.items()],
            **notes.get("run", {}),
        }
        metadata = {"model": subject.header.identity(), "neutral": neutral, **notes, "run": run}
        if subject.nextn_layers:
            metadata["n_layer_nextn"] = subject.nextn_layers
        return Imatrix(
            {name: entries[name] for name in in_model_order(entries)},
            chunk_count=tally.matrix.chunk_count,
            chunk_size=subject.size,
            datasets=datasets,
            metadata=metadata,
        )

    def close(self) -> None:
        self._clerk.shutdown()


def detached(matrix: Imatrix) -> Imatrix:
    """A copy in which no two entries share their arrays."""
    copy = Imatrix(metadata=matrix.metadata)
    copy.add(matrix)
    return copy
