"""What each tensor costs in each type, and the JSON file that keeps it (docs/formats.md)."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imatrix.errors import FormatError, MismatchError
from imatrix.formats.model import ModelHeader
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.store import documents, migrations
from imatrix.store.documents import Damaged
from imatrix.store.keys import Key

FORMAT = "imatrix sensitivities"
VERSION = 2

Costs = Mapping[str, Mapping[str, float]]  # By tensor, then by type.


@dataclasses.dataclass(frozen=True)
class Sensitivities:
    """A cost is the divergence that a tensor in that type adds to the model's, in nats."""

    key: Key
    model: Mapping[str, Any]
    datasets: list[str]
    chunks: int
    chunk_size: int
    build: str
    standard: Costs
    refined: Costs

    def save(self, path: Path) -> None:
        documents.write(path, FORMAT, VERSION, dataclasses.asdict(self))


def load(path: Path, model: ModelHeader, key: Key, datasets: list[str]) -> Sensitivities:
    """Refuses another model's. `key` and `datasets` are those that measuring would have now."""
    remedy = "delete it or name a new file, to measure again"
    try:
        document = documents.parse(path)
        with documents.trusting():
            content = migrations.sensitivities(document, key, datasets, model)
            found = _parsed(content or documents.verified(path, document, FORMAT, VERSION))
    except Damaged as cause:
        raise FormatError(f"{path} is no file of sensitivities ({cause}); {remedy}.") from None
    if found.key.model != key.model or not found.standard.keys() <= model.tensors.keys():
        name = found.model.get("name") or "unnamed"
        raise MismatchError(
            f"{path} was measured on another model or precision ({name!s:.80}) than "
            f"{model.paths[0]}; {remedy}."
        )
    return found


def _parsed(content: Mapping[str, Any]) -> Sensitivities:
    found = Sensitivities(
        key=Key(**content["key"]),
        model=dict(content["model"]),
        datasets=list(map(str, content["datasets"])),
        chunks=int(content["chunks"]),
        chunk_size=int(content["chunk_size"]),
        build=str(content["build"]),
        standard=_costs(content["standard"]),
        refined=_costs(content["refined"]),
    )
    if found.chunks < 1 or found.chunk_size < 3:
        raise Damaged("its chunks make no sense")
    if found.standard.keys() != found.refined.keys():
        raise Damaged("its two tables name different tensors")
    return found


def _costs(table: Any) -> Costs:
    costs = {
        name: {kind: float(cost) for kind, cost in row.items() if kind in TENSOR_TYPES}
        for name, row in table.items()
    }
    if not any(costs.values()):
        raise Damaged("a table is empty")
    for name, row in costs.items():
        if not all(0 <= cost < math.inf for cost in row.values()):
            raise Damaged(f"{name!s:.80} has a cost that is negative or no number")
    return costs
