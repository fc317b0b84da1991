"""Adding up imatrices of one model, with only the total and one input in memory."""

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from os import PathLike, fspath

import numpy as np

from imatrix.errors import FormatError, MismatchError, OptionError
from imatrix.formats import provenance
from imatrix.formats.binary import Room
from imatrix.formats.imatrices import ImatrixSource, load_into, warn_if_unfinished
from imatrix.formats.model import EMBEDDINGS, OUTPUT
from imatrix.formats.shards import ShardList, unfinished
from imatrix.matrix import HEAD_COUNTS, Floats, Imatrix, Place, in_model_order
from imatrix.progress import Progress, Reporting

log = logging.getLogger(__name__)

# Collected only on request, so any file of a model may or may not have them.
_OPTIONAL = {OUTPUT, *EMBEDDINGS, "nextn.post_projection.weight"}


def merge(
    items: Iterable[ImatrixSource],
    *,
    weights: Sequence[float] | None = None,
    union: bool = False,
    chunk_size: int | None = None,
    progress: Reporting = False,
) -> Imatrix:
    """Add imatrices, given as objects or paths. The inputs stay as they are.

    `weights` gives each input's share of the result, whatever its number of tokens. `union` allows
    inputs with different sets of entries, or from different fine-tunes of a model. `chunk_size` is
    that of the .dat inputs; by default, the largest that the other inputs record, or else 512.
    """
    if isinstance(items, Imatrix | str | PathLike):
        raise OptionError("merge takes a list of imatrices or paths, not a single one.")
    count = len(items) if isinstance(items, Sized) else None
    shares = None if weights is None else _checked(weights, count)
    total = _Total(union)
    room = Room()
    # What a .dat file adds depends on what the others say of sizes and experts, so it goes last.
    legacy: list[tuple[ImatrixSource, str, float | None]] = []
    datasets: list[str] = []
    sizes = set()
    number = 0
    with Progress(progress, "Merging", count, unit="file") as bar:
        for number, item in enumerate(items, 1):
            if shares is not None and number > len(shares):
                raise _wrong_number(len(shares), "more")
            matrix = item if isinstance(item, Imatrix) else load_into(room, item, None)
            label = f"input {number}" if isinstance(item, Imatrix) else fspath(item)
            share = None if shares is None else shares[number - 1]
            datasets += matrix.datasets
            if matrix.chunk_size_assumed:
                legacy.append((item, label, share))
            else:
                sizes.add(matrix.chunk_size)
                total.add(matrix, label, share)
                bar.advance(1)
        if shares is not None and 0 < number < len(shares):
            raise _wrong_number(len(shares), number)
        size = chunk_size or max(sizes, default=0) or None
        for item, label, share in legacy:
            matrix = item.copy() if isinstance(item, Imatrix) else load_into(room, item, size)
            if size:
                matrix.assume_chunk_size(size)
            total.add(matrix, label, share)
            bar.advance(1)
    if not number:
        raise OptionError("There is nothing to merge; give at least one imatrix.")
    result = total.finish()
    result.datasets = list(dict.fromkeys(datasets))
    result.chunk_size_assumed = bool(legacy and not size)
    return result


def model_difference(
    recorded: Mapping[str, object],
    expected: Mapping[str, object],
    keys: Iterable[str] = ("architecture", "name", "lineage", "weights"),
) -> str | None:
    """How two records of a model differ. A model stays the same one at another precision."""
    precision = recorded.get("precision")
    for key in keys:
        if key == "weights" and not (precision and precision == expected.get("precision")):
            continue
        if recorded.get(key) and expected.get(key) and recorded[key] != expected[key]:
            if key in ("lineage", "weights"):
                return "its model has other weights"
            return f"its model's {key} is {recorded[key]!r}, not {expected[key]!r}"
    return None


def _checked(weights: Sequence[float], count: int | None) -> list[float]:
    if count not in (None, len(weights)):
        raise _wrong_number(len(weights), count)
    for weight in weights:
        if not 0 < weight < math.inf:
            raise OptionError(f"A weight must be a number above 0, not {weight}.")
    largest = max(weights, default=1)
    return [max(weight / largest, 1e-100) for weight in weights]


def _wrong_number(weights: int, inputs: object) -> OptionError:
    return OptionError(f"Got {weights} weight(s) for {inputs} inputs; give one for each, in order.")


class _Total:
    def __init__(self, union: bool) -> None:
        self._labels: list[str] = []
        self._matrix = Imatrix()
        self._union = union
        self._neutral: set[str] = set()
        self._shares: dict[str, Floats] = {}
        self._signatures: dict[int, str] = {}
        self._shards = ShardList()
        self._unfinished: list[str] = []

    def add(self, matrix: Imatrix, label: str, weight: float | None) -> None:
        signature = _signature(matrix, label)
        if self._matrix and matrix:
            self._check_same_model(matrix, label)
        self._shards.enter(matrix.metadata, label)
        if twin := self._signatures.get(signature):
            log.warning("%s holds the same data as %s, so it counts twice.", label, twin)
        self._signatures.setdefault(signature, label)
        if len({self._matrix.chunk_size, matrix.chunk_size} - {0}) > 1:
            log.warning(
                "%s has chunks of %d tokens; the result's number of chunks counts them as of %d.",
                label,
                matrix.chunk_size,
                self._matrix.chunk_size,
            )
        warn_if_unfinished(matrix, label)
        self._unfinished += unfinished(matrix.metadata)
        self._reconcile_metadata(matrix)
        self._matrix.add(matrix if weight is None else self._weighted(matrix, weight))
        self._labels.append(label)

    def finish(self) -> Imatrix:
        total = self._matrix
        for gap in self._shards.gaps():
            log.warning("The result is incomplete: %s. It can be merged with the rest later.", gap)
        neutral = sorted(name for name in self._neutral if not total[name].counts.any())
        lists = {
            "shards": self._shards.shards(),
            "neutral": neutral,
            "unfinished": self._unfinished,
        }
        total.metadata |= {key: value for key, value in lists.items() if value}
        return total

    def _check_same_model(self, matrix: Imatrix, label: str) -> None:
        total = self._matrix
        earlier = self._labels[0] + (" and others" if len(self._labels) > 1 else "")

        def refuse(difference: str, remedy: str = "merge files of one model") -> MismatchError:
            return MismatchError(f"{label} does not match {earlier}: {difference}; {remedy}.")

        ours = total.metadata.get("model", {})
        theirs = matrix.metadata.get("model", {})
        if difference := model_difference(theirs, ours, ["architecture"]):
            raise refuse(difference)
        for name in in_model_order(total.keys() & matrix.keys()):
            if not total[name].fits(matrix[name]):
                shapes = f"{matrix[name].describe_shape()}, not {total[name].describe_shape()}"
                raise refuse(f"its {name} has {shapes}")
        force = "if they do belong together, use --union"
        if difference := model_difference(theirs, ours):
            if not self._union:
                raise refuse(difference, force)
            log.warning("%s may not belong with %s: %s.", label, earlier, difference)
        if not self._union:
            extra = _unexplained(matrix, matrix.neutral, total)
            lacking = _unexplained(total, self._neutral, matrix)
            if extra or lacking:
                name = in_model_order(extra | lacking)[0]
                raise refuse(f"it {'alone has' if name in extra else 'lacks'} {name}", force)

    def _reconcile_metadata(self, matrix: Imatrix) -> None:
        """Keep what any input says of the model, and the settings that all are known to share."""
        self._neutral |= matrix.neutral
        ours = self._matrix.metadata
        theirs = copy.deepcopy(matrix.metadata)
        if self._labels:
            first = ours.pop("settings", {})
            second = theirs.pop("settings", {})
            if agreed := {k: v for k, v in first.items() if k in second and second[k] == v}:
                ours["settings"] = agreed
        for key in theirs.keys() - {"run", "shard", "shards", "neutral", "unfinished"}:
            if key in ("model", HEAD_COUNTS):
                ours[key] = theirs[key] | ours.get(key, {})
            elif key == "sources":
                ours[key] = provenance.joined(ours.get(key, ()), theirs[key])
            else:
                ours.setdefault(key, theirs[key])

    def _weighted(self, matrix: Imatrix, weight: float) -> Imatrix:
        """Add `matrix`'s entries by weight, and return the rest of it for the plain addition.

        Both sides are rescaled so that their sums, over the plain sum of the counts, give the
        weighted mean. The total so stays a valid imatrix at each step.
        """
        total = self._matrix
        for name, entry in matrix.items():
            if name not in total:
                total.entries[name] = entry.copy()
                self._shares[name] = np.array([weight])
                continue
            ours = total.entries[name] = total[name].shaped_like(entry)
            theirs = entry.shaped_like(ours).copy()
            our_share = self._shares[name] * (ours.counts > 0)
            their_share = weight * (theirs.counts > 0)
            shares = self._shares[name] = our_share + their_share
            rows_per_share = (ours.counts + theirs.counts) / np.where(shares > 0, shares, 1)
            for side, share in ((ours, our_share), (theirs, their_share)):
                side.scale(share * rows_per_share / np.maximum(side.counts, 1))
            ours.add(theirs)
        return Imatrix(
            chunk_count=matrix.chunk_count, chunk_size=matrix.chunk_size, datasets=matrix.datasets
        )


def _signature(matrix: Imatrix, label: str) -> int:
    """A hash that tells equal data. One pass over the values also finds any that is not finite."""
    totals = []
    for name, entry in matrix.items():
        with np.errstate(all="ignore"):
            squares = float(entry.squares.sum())
            others = sum(float(x.sum()) for x in (entry.sums, entry.guess) if x is not None)
        if not math.isfinite(squares + others):
            raise FormatError(
                f"{label} has NaN or infinite values in {name}, which would spoil the result; "
                "leave it out, or mend it with `imatrix check --fix`."
            )
        totals.append((name, squares, entry.counts.tobytes()))
    return hash(frozenset(totals))


def _unexplained(matrix: Imatrix, neutral: set[str], other: Imatrix) -> set[str]:
    """The entries that `other` would have too, were it of the same model."""
    # llama-imatrix files some entries under the name of a view, such as "NAME (reshaped)".
    names = {name for name in matrix.keys() - other.keys() if " (" not in name}
    names -= neutral | _OPTIONAL
    if "model" not in matrix.metadata or "model" in other.metadata:
        return names
    if matrix.keys().isdisjoint(other):
        return names
    # `matrix` is ours. llama-imatrix omits whatever lies outside blk.N, and whole kinds of weights
    # whose matmuls have few rows.
    places = [Place.of(name) for name in other]
    layers = {place.layer for place in places}
    kinds = {place.kind for place in places}
    return {
        name
        for name in names
        if name.startswith("blk.")
        and (Place.of(name).layer not in layers or Place.of(name).kind in kinds)
    }
