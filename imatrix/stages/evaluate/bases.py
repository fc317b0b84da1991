"""The files that stand in for a base model: ours, and llama-perplexity's."""

import contextlib
import dataclasses
import hashlib
import itertools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_origin

import numpy as np
from numpy.typing import NDArray

from imatrix.errors import FormatError
from imatrix.formats.binary import Malformed, cut_off, damaged, opened
from imatrix.options.run import MATMULS
from imatrix.stages.evaluate import divergence, records
from imatrix.stages.evaluate.divergence import Tokens, Values
from imatrix.stages.evaluate.passages import MOST_TOKENS, Passages
from imatrix.stages.evaluate.records import Records

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax

_LLAMA_MAGIC = b"_logits_"
MAGICS = records.MAGIC, _LLAMA_MAGIC
_LEAST_LOG = -16  # llama-perplexity leaves out what the base finds less likely than this.


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a base without its model. Empty where a file does not say."""

    identity: str
    """A digest of all that shaped its outputs."""
    vocabulary_size: int
    embeds: bool = False
    width: int = 0
    """The tokens that a sketch keeps, or the length of an embedding."""
    vocabulary: str = ""
    tokenizing: str = ""
    name: str = ""
    bytes: int = 0
    fingerprint: str = ""
    build: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    matmul: str = "ggml"


def scored(size: int) -> int:
    """The tokens of a chunk's second half that another follows."""
    return size - size // 2 - 1


def targets(tokens: Tokens) -> Tokens:
    return tokens[len(tokens) // 2 + 1 :].clip(0)  # A placeholder is never counted.


def record_bytes(facts: Facts, size: int) -> int:
    if facts.embeds:
        return 4 * facts.width
    return scored(size) * divergence.layout(facts.width, facts.vocabulary_size).itemsize


class Base(ABC):
    """A chunk is named by its place in `passages`."""

    path: Path
    facts: Facts
    passages: Passages

    @abstractmethod
    def own(self, index: int) -> NDArray[np.floating]:
        """The base's embedding of a chunk, or its surprise at each scored token."""

    @abstractmethod
    def compare(self, index: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        """At each scored token, the model's divergence, and the base's likeliest token."""


class SavedBase(Base):
    """What `--save-base` writes. The records' table holds each chunk's source and tokens."""

    def __init__(self, file: Records, facts: Facts, passages: Passages) -> None:
        self.file = file
        self.path = file.path
        self.facts = facts
        self.passages = passages

    @classmethod
    def resume(cls, path: Path, facts: Facts, passages: Passages) -> Self:
        """Begins a file, or goes on with the one that is there if it was begun for the same."""
        header = dataclasses.asdict(facts) | {"sources": list(passages.sources)}
        header |= {"chunk_size": passages.size, "first_chunk": passages.first}
        header["contents"] = list(passages.contents)
        table = np.column_stack([passages.origins, passages.tokens]).astype("<i4").tobytes()
        file = Records.resume(path, header, table, record_bytes(facts, passages.size))
        return cls(file, facts, passages)

    @classmethod
    def open(cls, path: Path) -> Self:
        """It may still lack some of its records."""
        file = Records.open(path)
        try:
            return cls(file, *_described(file))
        except (KeyError, ValueError):
            raise FormatError(f"{path} {damaged('its header makes no sense')}.") from None

    @property
    def whole(self) -> bool:
        return self.file.count >= len(self.passages)

    def own(self, index: int) -> NDArray[np.floating]:
        if self.facts.embeds:
            return np.frombuffer(self.file.read(index), "<f4")
        return np.array(self._sketches(index)["surprise"])

    def compare(self, index: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        sketches = self._sketches(index)
        return divergence.from_sketches(sketches, model), sketches["top"]

    def _sketches(self, index: int) -> divergence.Sketches:
        layout = divergence.layout(self.facts.width, self.facts.vocabulary_size)
        return np.frombuffer(self.file.read(index), layout)


def _described(file: Records) -> tuple[Facts, Passages]:
    """Raises KeyError or ValueError for a header that no release wrote."""
    header: dict[str, Any] = {"tokenizing": ""} | file.header  # It may be absent.
    kinds = {each.name: get_origin(each.type) or each.type for each in dataclasses.fields(Facts)}
    expected = kinds | {"sources": list, "contents": list, "chunk_size": int, "first_chunk": int}
    if any(type(header[name]) is not kind for name, kind in expected.items()):
        raise ValueError
    facts = Facts(**{name: header[name] for name in kinds})
    size = header["chunk_size"]
    sources = header["sources"]
    contents = header["contents"]
    sound = (
        (2 if facts.embeds else 3) <= size <= MOST_TOKENS
        and 0 < facts.vocabulary_size <= divergence.MOST_TOKENS
        and 0 <= facts.width <= (divergence.MOST_TOKENS if facts.embeds else facts.vocabulary_size)
        and 0 <= min(facts.bytes, header["first_chunk"]) <= facts.bytes < 1 << 63
        and all(isinstance(digests, list) for digests in contents)
        and all(isinstance(text, str) for text in itertools.chain(sources, *contents))
        and facts.matmul in MATMULS
        and file.record_bytes == record_bytes(facts, size)
    )
    if not sound:
        raise ValueError
    table = np.frombuffer(file.table, "<i4").reshape(-1, size + 1)
    origins = table[:, 0]
    tokens = table[:, 1:]
    if origins.min() < 0 or origins.max() >= len(sources) or tokens.max() >= facts.vocabulary_size:
        raise ValueError
    return facts, Passages(tokens, origins, sources, header["first_chunk"], contents)


class PerplexityBase(Base):
    """What `llama-perplexity --kl-divergence-base` writes. We score it as that program does.

    After three sizes come the text's tokens, without the BOS that overwrote each chunk's first.
    Then each prediction has a step, a lowest value, and 16 bits for each token's log-probability.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path, FormatError) as source:
            source.skip(len(_LLAMA_MAGIC), "its header")
            size, vocabulary, count = (source.number("i", "its header") for _ in range(3))
            if size < 3 or count < 1 or not 0 < vocabulary <= divergence.MOST_TOKENS:
                raise damaged("its sizes make no sense")
            if size * count > MOST_TOKENS:
                raise Malformed(f"is damaged, or has more than the limit of {MOST_TOKENS:,} tokens")
            tokens = np.frombuffer(source.take(4 * size * count, "its tokens"), "<i4")
            if not 0 <= tokens.min() <= tokens.max() < vocabulary:
                raise damaged("it has tokens outside its vocabulary")
            codes = "codes", "<u2", (vocabulary + vocabulary % 2,)
            self._layout = np.dtype([("step", "<f4"), ("lowest", "<f4"), codes])
            self._start = source.position
            self._chunk_bytes = scored(size) * self._layout.itemsize
            if (whole := source.remaining // self._chunk_bytes) < count:
                raise cut_off(f"chunk {whole + 1} of {count}")
            if source.remaining > count * self._chunk_bytes:
                raise damaged("it goes on after its last chunk")
            stamp = ascii((source.size, path.stat().st_mtime_ns)).encode()
        self.facts = Facts(hashlib.sha256(stamp + tokens.tobytes()).hexdigest(), vocabulary)
        origins = np.zeros(count, np.int32)
        sources = [f"the text in {path.name}"]
        self.passages = Passages(tokens.reshape(count, size), origins, sources, 0)

    def own(self, index: int) -> NDArray[np.floating]:
        rows = self._rows(index)
        following = targets(self.passages.tokens[index])
        codes = rows["codes"][np.arange(len(rows)), following]
        return np.asarray(-(rows["step"] * codes + rows["lowest"]))

    def compare(self, index: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        rows = self._rows(index)
        found = np.empty(len(rows))
        tops = np.empty(len(rows), np.int64)
        for row, (step, lowest, codes) in enumerate(rows):
            codes = codes[: self.facts.vocabulary_size]
            log_p = codes * step + lowest
            ids = np.flatnonzero(log_p > _LEAST_LOG)
            log_p = log_p[ids].astype(np.float64)
            log_q = np.maximum(model.logits[row, ids] - model.log_totals[row], divergence.FLOOR)
            found[row] = np.exp(log_p) @ (log_p - log_q)
            tops[row] = codes.argmax()
        return found, tops

    def _rows(self, index: int) -> NDArray[np.void]:
        offset = self._start + index * self._chunk_bytes
        count = scored(self.passages.size)
        try:  # Mapped, since the base's own perplexity needs only two pages of each prediction.
            rows = np.asarray(np.memmap(self.path, self._layout, "r", offset, count))
        except (OSError, ValueError) as problem:
            raise FormatError(f"{self.path} cannot be read: {problem}.") from None
        # The top token's log-probability, between that of a flat prediction and 0.
        with np.errstate(all="ignore"):
            tops = rows["lowest"] + 65535 * rows["step"]
        if not ((tops > -17) & (tops < 0.01) & (rows["lowest"] < 0.01) & (rows["step"] >= 0)).all():
            fault = damaged(f"chunk {index + 1} holds something other than probabilities")
            raise FormatError(f"{self.path} {fault}.")
        return rows


def magic(path: Path) -> bytes:
    """Empty if there is no such file, which whoever reads it next will say."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(records.MAGIC))
    return b""


def open_base(path: Path) -> Base | None:
    """None for a file of neither kind, such as a model."""
    if (start := magic(path)) == _LLAMA_MAGIC:
        return PerplexityBase(path)
    if start != records.MAGIC:
        return None
    base = SavedBase.open(path)
    if not base.whole or not base.facts.width:
        where = f"chunk {base.file.count + 1} of {len(base.passages)}"
        raise FormatError(f"{path} {cut_off(where)}.")
    return base


def is_sound(path: Path) -> bool:
    """Whether it is a whole file from --save-base, in which every checksum holds."""
    with contextlib.suppress(FormatError):
        base = SavedBase.open(path)
        for index in range(len(base.passages)):
            base.file.read(index)
        return True
    return False
