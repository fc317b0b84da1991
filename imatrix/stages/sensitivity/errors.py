"""From the probes' effects and the types' errors to each tensor's costs.

From about 3 bits up, a model's divergence is close to a sum over its tensors, each a constant times
the squared error of that tensor's output (HIGGS, arXiv:2411.17525). A probe gives the constant, and
a sample of rows gives each type's error as a multiple of the probe's.
"""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from imatrix.encode.jobs import Floats
from imatrix.formats.header import TensorInfo
from imatrix.formats.sensitivities import Costs
from imatrix.matrix import Place
from imatrix.pipeline.observations import Observations

Errors = dict[str, list[float]]  # By type: standard and refined, as multiples of the probe's.

EVERYTHING = "everything"  # The group that has every probe.
_APART = 2  # An error that is so far from its kind's is the tensor's own, and not its sample's.


class Subject(NamedTuple):
    """What a sampler needs of a tensor. A table has neither inputs nor importances."""

    tensor: TensorInfo
    inputs: Observations | None = None
    importances: Floats | None = None
    like: Errors | None = None  # Those of a tensor that it may resemble, which spares most types.


class Use(TypedDict):
    """A tensor at one place in the model."""

    name: str
    group: str
    table: bool
    drift: float | None  # That its probe alone gives the residual stream, where it joins that.
    errors: Errors


def costs(uses: Sequence[Use], divergences: Mapping[str, float]) -> tuple[Costs, Costs]:
    """Standard and refined. A group's divergence is shared among its uses by their drifts."""
    groups = collections.defaultdict(list)
    alike = collections.defaultdict(list)
    for use in uses:
        groups[use["group"]].append(use)
        for kind, pair in use["errors"].items():
            alike[Place.of(use["name"]).kind, use["table"], kind].append(pair)
    usual = {key: list(map(statistics.median, zip(*v, strict=True))) for key, v in alike.items()}
    # Errors do not quite add, so the sum is set right where it is known.
    scale = divergences[EVERYTHING] / (sum(divergences[group] for group in groups) or math.inf)

    tables: tuple[dict[str, dict[str, float]], ...] = {}, {}
    for group, members in groups.items():
        drifts = [use["drift"] for use in members]
        shares = [1.0] * len(members) if None in drifts else [drift or 0 for drift in drifts]
        for use, share in zip(members, shares, strict=True):
            probed = scale * divergences[group] * share / (sum(shares) or math.inf)
            for way, table in enumerate(tables):
                row = {}
                for kind, pair in use["errors"].items():
                    typical = usual[Place.of(use["name"]).kind, use["table"], kind]
                    row[kind] = probed * _steadied(pair[way], typical[way])
                before = table.get(use["name"], dict.fromkeys(row, 0.0))
                table[use["name"]] = {k: before[k] + cost for k, cost in row.items() if k in before}
    standard, refined = (
        {name: {k: float(f"{c:.5g}") for k, c in row.items()} for name, row in table.items()}
        for table in tables
    )
    return standard, refined


def _steadied(error: float, usual: float) -> float:
    return usual if usual / _APART <= error <= usual * _APART else error
