"""The importance matrix: sums of activations, their counts, and how they add."""

import copy
import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import FormatError, MismatchError, OptionError

Floats = NDArray[np.float64]

_LAYERED = re.compile(r"((?:\w+\.)?)blk\.([0-9]{1,9})\.(.+)", re.DOTALL)

#: The key of the metadata that has each attention weight's number of heads.
HEAD_COUNTS = "attention_heads"
#: The kinds of weights whose input is the heads' results, end to end.
AFTER_HEADS = ("attn_output", "attn_output_a", "attn_o", "cross_attn_o", "vis_attn_output")
#: Those of latent attention, which have a matrix for each head.
PER_HEAD = ("attn_k_b", "attn_v_b")
_BEFORE_HEADS = re.compile(r"(\w+_)?attn_(q|k|v|kv|qkv|gate|q_a|q_b|kv_a_mqa|kv_b)")


class Place(NamedTuple):
    """Where a tensor stands: `enc.blk.3.attn_q.weight` is ("enc.", 3, "attn_q")."""

    stack: str
    layer: int | None
    kind: str

    @classmethod
    def of(cls, name: str) -> "Place":
        stem = name.removesuffix(".weight")
        match = _LAYERED.fullmatch(stem)
        return cls(match[1], int(match[2]), match[3]) if match else cls("", None, stem)


def in_model_order(names: Iterable[str]) -> list[str]:
    """Layer 2 before layer 10, and tensors outside the layers last."""

    def key(name: str) -> tuple[bool, str, int, str]:
        place = Place.of(name)
        return place.layer is None, place.stack, place.layer or 0, name

    return sorted(names, key=key)


def matches(name: str, patterns: Sequence[str] | None) -> bool:
    """Whether a name contains any of these texts, with their wildcards, or there are none."""
    if not patterns:
        return True
    return any(text in name or fnmatch.fnmatchcase(name, f"*{text}*") for text in patterns)


def holds_experts(name: str) -> bool:
    """Whether llama.cpp's name for a stack of matrices says experts rather than heads."""
    return "exps" in name


@dataclass(eq=False)
class Entry:
    """What one weight tensor was multiplied by: a row for each expert or attention head."""

    squares: Floats
    """Sums of x², shaped (matrices, columns)."""
    sums: Floats | None
    """Sums of x in the same shape, where they are known."""
    counts: NDArray[np.int64]
    """Rows of activations seen, shaped (matrices,)."""
    per_head: bool = False
    """The matrices are attention heads, which share one count, rather than experts."""
    guess: Floats | None = None
    """Importances that stand in where the count is 0."""

    def __post_init__(self) -> None:
        self.squares = np.asarray(self.squares, np.float64)
        self.sums = None if self.sums is None else np.asarray(self.sums, np.float64)
        self.guess = None if self.guess is None else np.asarray(self.guess, np.float64)
        self.counts = np.asarray(self.counts, np.int64)
        shape = self.squares.shape
        others = [array.shape for array in (self.sums, self.guess) if array is not None]
        if len(shape) != 2 or self.counts.shape != shape[:1] or set(others) - {shape}:
            raise MismatchError(
                "An entry needs sums shaped (matrices, columns) and counts shaped (matrices,), "
                f"not {[shape, *others]} and {self.counts.shape}."
            )

    @property
    def matrices(self) -> int:
        return int(self.squares.shape[0])

    @property
    def columns(self) -> int:
        return int(self.squares.shape[1])

    @property
    def has_experts(self) -> bool:
        return self.matrices > 1 and not self.per_head

    @property
    def importance(self) -> Floats:
        """What the quantizer uses: the mean of x², and the guess or 1 where nothing was seen."""
        unseen = self.counts <= 0
        mean = self.squares / np.maximum(self.counts, 1)[:, None]
        mean[unseen] = 1.0 if self.guess is None else self.guess[unseen]
        return mean

    @property
    def guessed(self) -> list[int]:
        """The matrices for which a guess stands in."""
        return [] if self.guess is None else np.flatnonzero(self.counts <= 0).tolist()

    def copy(self) -> "Entry":
        return copy.deepcopy(self)

    def split(self, matrices: int, per_head: bool) -> "Entry":
        """A copy of this single matrix, cut into the experts or heads that lie in it end to end."""

        def cut(array: Floats | None) -> Floats | None:
            return None if array is None else array.reshape(matrices, -1).copy()

        squares = self.squares.reshape(matrices, -1).copy()
        counts = np.repeat(self.counts, matrices)
        entry = Entry(squares, cut(self.sums), counts, per_head, cut(self.guess))
        if not per_head and self.sums is None:
            # A .dat file has no count per expert, and marks one never seen with a mean of 1.
            unseen = (np.abs(entry.importance - 1) < 1e-7).all(axis=1)
            entry.squares[unseen] = entry.counts[unseen] = 0
        return entry

    def fits(self, other: "Entry") -> bool:
        """Whether both can describe one tensor: a single matrix may hold several end to end."""
        return self.squares.size == other.squares.size and (
            self.matrices == other.matrices or 1 in (self.matrices, other.matrices)
        )

    def shaped_like(self, other: "Entry") -> "Entry":
        """This entry, split if `other`, which it fits, knows more about its matrices."""
        if self.matrices >= other.matrices:
            return self
        return self.split(other.matrices, other.per_head)

    def describe_shape(self) -> str:
        size = "1 column" if self.columns == 1 else f"{self.columns} columns"
        return size if self.matrices == 1 else f"{self.matrices} × {size}"

    def scale(self, factors: Floats) -> None:
        """Multiply each matrix's sums by its factor, in place."""
        self.squares *= factors[:, None]
        if self.sums is not None:
            self.sums *= factors[:, None]

    def add(self, other: "Entry") -> None:
        """Add an entry of the same shape, in place."""
        if self.sums is not None and other.sums is not None:
            self.sums += other.sums
        elif other.counts.any():
            # Sums of x over only some of the counted rows would give a wrong mean.
            first = other.sums is not None and not self.counts.any()
            self.sums = np.copy(other.sums) if first else None  # type: ignore[arg-type]
        self.squares += other.squares
        self.counts += other.counts
        if self.guess is None and other.guess is not None:
            self.guess = other.guess.copy()
        if self.per_head != other.per_head:
            self.per_head = bool((self.counts == self.counts[0]).all())


class Imatrix(Mapping[str, Entry]):
    """An entry for each weight tensor of a model, by the tensor's name."""

    def __init__(
        self,
        entries: Mapping[str, Entry] | None = None,
        *,
        chunk_count: int = 0,
        chunk_size: int = 0,
        datasets: Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.entries = dict(entries or {})
        self.chunk_count = chunk_count
        self.chunk_size = chunk_size
        self.datasets = list(datasets)
        self.metadata = dict(metadata or {})
        self.format: str | None = None
        """"gguf" or "dat" if this was loaded from a file."""
        self.chunk_size_assumed = False
        """Whether the counts rest on a guess at the chunk size, which .dat does not record."""
        self.flaws: list[str] = []
        """Why llama-quantize would refuse that file, though it could be loaded here."""

    def __getitem__(self, name: str) -> Entry:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<Imatrix: {len(self)} entries, {self.chunk_count} chunks of {self.chunk_size}>"

    @property
    def neutral(self) -> set[str]:
        """The entries that hold no data because the model never multiplies by their weights."""
        named = self.metadata.get("neutral", ())
        return {name for name in named if name in self and not self[name].counts.any()}

    def by_head(self, name: str) -> Floats:
        """The importances of an attention weight, shaped (heads, columns of a head).

        An `OptionError` says why the weight has no heads, and a `FormatError` that their number
        is not recorded.
        """
        if name not in self:
            raise OptionError(f"This imatrix has no entry {name!r}; list() gives its names.")
        if Place.of(name).kind not in (*AFTER_HEADS, *PER_HEAD):
            raise OptionError(self._why_no_heads(name))
        entry = self[name]
        heads = self._head_count(name)
        if heads == 0:
            raise OptionError(f"{name} has no heads, since its layer has no attention.")
        if heads is None or entry.squares.size % heads:
            raise FormatError(
                f"This imatrix does not record how many heads {name} has; add that from its "
                "model, with `imatrix convert FILE -o NEW.gguf -m MODEL`."
            )
        return entry.importance.reshape(heads, -1)

    def _head_count(self, name: str) -> int | None:
        recorded: dict[str, int] = self.metadata.get(HEAD_COUNTS, {})
        if name in recorded:
            return recorded[name]
        kind = Place.of(name).kind
        for latent in (name.replace(kind, other) for other in PER_HEAD):
            if latent in self and self[latent].per_head:
                return self[latent].matrices
        # Earlier releases recorded only this, and only if all layers have the same number.
        return int(self.metadata.get("model", {}).get("heads") or 0) or None

    def _why_no_heads(self, name: str) -> str:
        place = Place.of(name)
        reason = "its columns are not those of attention heads"
        if self[name].has_experts or holds_experts(name):
            reason = "it has experts, and its entry's importance has a row for each"
        elif _BEFORE_HEADS.fullmatch(place.kind):
            reason = "all heads read the same input, and so share its importances"
        near = (name.replace(place.kind, kind) for kind in (*AFTER_HEADS, *PER_HEAD))
        having = " or ".join(other for other in near if other in self)
        remedy = having or "the weight that takes the heads' results, such as attn_output"
        return f"{name} has no heads, since {reason}; ask for {remedy}."

    def copy(self) -> "Imatrix":
        return copy.deepcopy(self)

    def assume_chunk_size(self, size: int) -> None:
        """Recount a .dat file's rows for chunks of `size` tokens. The importances stay."""
        for entry in self.values():
            counts = np.rint(entry.counts * (size / self.chunk_size)).astype(np.int64)
            entry.scale(counts / np.maximum(entry.counts, 1))
            entry.counts = counts
        self.chunk_size = size

    def add(self, other: "Imatrix") -> None:
        """Add `other`'s sums, counts and chunks to these. Entries that are new here are copied."""
        for name, entry in other.entries.items():
            if name in self.entries and not self[name].fits(entry):
                raise MismatchError(
                    f"{name} has {self[name].describe_shape()} in one imatrix and "
                    f"{entry.describe_shape()} in the other: they are not of one model."
                )
        for name, entry in other.entries.items():
            if name in self.entries:
                mine = self.entries[name] = self[name].shaped_like(entry)
                mine.add(entry.shaped_like(mine))
            else:
                self.entries[name] = entry.copy()
        self.chunk_count += other.chunk_count
        self.chunk_size = self.chunk_size or other.chunk_size
        self.datasets = list(dict.fromkeys([*self.datasets, *other.datasets]))

    def save(self, path: str | PathLike[str], output_format: str | None = None) -> None:
        """Write a file, whole or not at all: legacy if `path` ends in .dat, otherwise GGUF."""
        from imatrix.formats.imatrices import save

        save(self, path, output_format)
