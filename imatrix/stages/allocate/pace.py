"""The time that a model's weights take for each generated token, in any types."""

import functools
import math
import re
import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from imatrix import families
from imatrix.errors import doing
from imatrix.formats.model import EMBEDDINGS, ModelHeader, TensorInfo
from imatrix.options.engine import EXPERTS, EngineOptions
from imatrix.options.run import Launch, RunOptions
from imatrix.workers.machine import Machine, threads_per_core
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.stopwatch import Stopwatch

_BLOCK = 256  # Rows that divide by it take every type.
_REPACKED_ROWS = 8


class Pace:
    """Its times leave out attention and all else that no type changes, so only ratios count."""

    def __init__(self, model: ModelHeader, place: str, rates: Mapping[str, float]) -> None:
        """`rates` has the time for a byte of each type."""
        self.place = place
        self._model = model
        self._rates = rates
        self._shares = {name: _share(model, name) for name in model.tensors}

    @classmethod
    def usual(cls, model: ModelHeader) -> Self:
        """The same on every machine."""
        rates = {kind: time / families.bits(kind) for kind, time in families.USUAL_TIMES.items()}
        return cls(model, "a usual CPU", rates)

    @classmethod
    def here(cls, model: ModelHeader, options: RunOptions) -> Self:
        """By the clock, for rows about as long as this model's."""
        tensors = model.tensors.values()
        used = [_share(model, tensor.name) * math.prod(tensor.shape) for tensor in tensors]
        width = statistics.fmean([tensor.shape[0] for tensor in tensors], used)
        columns = max(_BLOCK, 1 << round(math.log2(width)))
        weights = 1 << round(math.log2(sum(used)))
        threads = options.threads or max(1, Machine.here().cores // threads_per_core())
        build = str(options.llama_cpp) if options.llama_cpp else None
        with doing("timing the types"):
            place, rates = _timed(columns, weights, options.engine, threads, options.verbose, build)
        return cls(model, place, rates)

    def time(self, name: str, kind: str, nbytes: int) -> float:
        rate = self._rates.get(kind, self._rates["Q8_0"])
        if _can_be_repacked(self._model.tensors[name]):
            rate = self._rates.get(f"{kind} repacked", rate)
        return self._shares[name] * nbytes * rate

    def total(self, types: Mapping[str, str], nbytes: Mapping[str, int]) -> float:
        return sum(self.time(name, kind, nbytes[name]) for name, kind in types.items())


@functools.cache  # The worker keeps them on disk, but takes a while to start.
def _timed(
    columns: int,
    weights: int,
    options: EngineOptions,
    threads: int,
    verbose: bool,
    build: str | None,
) -> tuple[str, dict[str, float]]:
    launch = Launch(verbose, build)
    stopwatch: Remote[Stopwatch] = Remote("imatrix.engine.stopwatch:Stopwatch", launch)
    with stopwatch:
        return stopwatch.call(lambda it: it.rates(columns, weights, options, threads))


def _share(model: ModelHeader, name: str) -> float:
    """How much of a tensor is multiplied for one token."""
    if name in EMBEDDINGS or name.startswith(("position_embd.", "token_types.")):
        return float(name in model.head_names)
    layer = re.match(r"blk\.(\d+)\.", name)
    drafting = model.number("nextn_predict_layers")
    if layer and drafting and int(layer[1]) >= model.number("block_count") - drafting:
        return 0.0
    if re.search(EXPERTS, name) and model.number("expert_used_count"):
        return min(1.0, model.number("expert_used_count") / model.tensors[name].matrices)
    return 1.0


def _can_be_repacked(tensor: TensorInfo) -> bool:
    is_routed = bool(re.search(EXPERTS, tensor.name))
    return not tensor.shape[1] % _REPACKED_ROWS and (tensor.matrices == 1 or is_routed)
