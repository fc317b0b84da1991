"""A run's total as the imatrix that the user gets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from imatrix.formats import provenance
from imatrix.matrix import HEAD_COUNTS, Entry, Imatrix, in_model_order
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.stats import ChunkStats
from imatrix.stages.collect import convergence


def assemble(
    model: ModelSpec,
    total: ChunkStats,
    owners: Mapping[str, str],
    datasets: list[str],
    notes: dict[str, Any],
) -> Imatrix:
    """Every weight's entry. They are the total's own arrays, so copy what is handed out."""
    entries = {name: total.matrix[owner] for name, owner in owners.items() if owner in total.matrix}
    neutral = in_model_order(model.quantizable - owners.keys())
    for name in neutral:
        tensor = model.tensors[name]
        zeros = np.zeros((2, tensor.matrices, tensor.shape[0]))
        entries[name] = Entry(zeros[0], zeros[1], np.zeros(tensor.matrices, np.int64))
    run = {
        "tokens": total.matrix.chunk_count * model.size,
        "perplexity": total.perplexity,
        "error": convergence.error(total),
        "left_out": [list(item) for item in total.left_out.items()],
        **notes.get("run", {}),
    }
    metadata = {"model": model.header.identity(), "neutral": neutral, **notes, "run": run}
    metadata[HEAD_COUNTS] = model.head_counts
    if model.nextn_layers:
        metadata["n_layer_nextn"] = model.nextn_layers
    return Imatrix(
        {name: entries[name] for name in in_model_order(entries)},
        chunk_count=total.matrix.chunk_count,
        chunk_size=model.size,
        datasets=datasets,
        metadata=metadata,
    )


def added_to(earlier: Imatrix, result: Imatrix) -> Imatrix:
    both = earlier.copy()
    both.add(result)
    run = result.metadata["run"]
    both.metadata |= result.metadata | {
        "neutral": [
            n for n in in_model_order(earlier.neutral | result.neutral) if not both[n].counts.any()
        ],
        "sources": provenance.joined(*(m.metadata.get("sources", ()) for m in (earlier, result))),
        "run": run | {"tokens": run["tokens"] + tokens(earlier)},
    }
    return both


def tokens(matrix: Imatrix) -> int:
    recorded = matrix.metadata.get("run", {}).get("tokens")
    return recorded if isinstance(recorded, int) else matrix.chunk_count * matrix.chunk_size


def detached(matrix: Imatrix) -> Imatrix:
    """A copy in which no two entries share their arrays."""
    copy = Imatrix(metadata=matrix.metadata)
    copy.add(matrix)
    return copy
