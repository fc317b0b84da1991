"""What each tensor costs in each type, and the JSON file that keeps it (docs/formats.md)."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from imatrix.errors import FormatError, MismatchError
from imatrix.formats.model import ModelHeader
from imatrix.formats.writing import replacing
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.options.values import FilePath

FORMAT, VERSION = "imatrix sensitivities", 1
MAX_BYTES = 64 << 20

Costs = Mapping[str, Mapping[str, float]]  # By tensor, then by type.


@dataclasses.dataclass(frozen=True)
class Sensitivities:
    """A cost is the divergence that a tensor in that type adds to the model's, in nats."""

    model: Mapping[str, str]
    datasets: list[str]
    chunks: int
    chunk_size: int
    build: str
    standard: Costs
    refined: Costs

    def save(self, path: FilePath) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        with replacing(path) as file:
            file.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def load(path: FilePath, model: ModelHeader) -> Sensitivities:
    """Refuses the measurements of another model."""
    remedy = "name a new file to measure again"
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES >> 20} MB")
        found = _parsed(json.loads(data), path)
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{path} is no file of sensitivities ({cause:.100}); {remedy}.") from None
    known = found.standard.keys() <= model.tensors.keys()
    if not known or found.model.get("fingerprint") != model.fingerprint:
        name = found.model.get("name") or "unnamed"
        raise MismatchError(
            f"{path} was measured on another model or precision ({name!s:.80}) than "
            f"{model.paths[0]}; {remedy}."
        )
    return found


def _parsed(content: Any, path: FilePath) -> Sensitivities:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError("it is other JSON")
    if (version := int(content["version"])) != VERSION:
        raise FormatError(
            f"{path} has version {version!s:.20}, and this imatrix knows none past {VERSION}; "
            "upgrade imatrix."
        )
    standard, refined = _costs(content["standard"]), _costs(content["refined"])
    if standard.keys() != refined.keys():
        raise ValueError("its two tables name different tensors")
    return Sensitivities(
        {str(key): str(value) for key, value in content["model"].items()},
        list(map(str, content["datasets"])),
        *(int(content["chunks"]), int(content["chunk_size"]), str(content["build"])),
        *(standard, refined),
    )


def _costs(table: Any) -> Costs:
    costs = {
        name: {kind: float(cost) for kind, cost in row.items() if kind in TENSOR_TYPES}
        for name, row in table.items()
    }
    for name, row in costs.items():
        if not all(0 <= cost < math.inf for cost in row.values()):
            raise ValueError(f"{name} has a cost that is negative or no number")
    return costs
