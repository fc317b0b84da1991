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
from imatrix.stages.evaluate.divergence import Values
from imatrix.stages.evaluate.passages import MOST_TOKENS, Passages, second_half
from imatrix.stages.evaluate.records import Records
from imatrix.stages.evaluate.transcripts import Transcript

if TYPE_CHECKING:
    from imatrix.engine.compute.softmax import Softmax

_LLAMA_MAGIC = b"_logits_"
MAGICS = records.MAGIC, _LLAMA_MAGIC
_LEAST_LOG = -16  # llama-perplexity leaves out what the base finds less likely than this.
_ROWS = 64  # Predictions that are read at a time.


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


def record_bytes(facts: Facts, size: int, scored: int | None = None) -> int:
    """For a chunk with so many `scored` predictions, by default those of its second half."""
    if facts.embeds:
        return 4 * facts.width
    layout = divergence.layout(facts.width, facts.vocabulary_size)
    return (scored or second_half(size)) * layout.itemsize


class Base(ABC):
    """A chunk is named by its place in `passages`."""

    path: Path
    facts: Facts
    passages: Passages
    transcript: Transcript | None = None
    """The base's answers to the prompts of --generate."""

    def own(self, index: int) -> NDArray[np.floating]:
        """The base's embedding of a chunk, or its surprise at each scored token."""
        self.verify(index)
        rows = range(self.passages.scored)
        parts = [self._surprises(index, rows[start : start + _ROWS]) for start in rows[::_ROWS]]
        return np.concatenate(parts)

    @abstractmethod
    def verify(self, index: int) -> None:
        """Refuses a chunk that is damaged, which `compare` may not notice."""

    @abstractmethod
    def compare(self, index: int, row: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        """At the scored tokens from `row` on, the divergence and the base's likeliest token."""

    @abstractmethod
    def _surprises(self, index: int, rows: range) -> NDArray[np.floating]: ...


class SavedBase(Base):
    """What `--save-base` writes. The records' table holds each chunk's source and tokens.

    In version 2 it may go on to mark the tokens that count, and the header may hold answers.
    """

    def __init__(
        self, file: Records, facts: Facts, passages: Passages, transcript: Transcript | None
    ) -> None:
        self.file = file
        self.path = file.path
        self.facts = facts
        self.passages = passages
        self.transcript = transcript

    @classmethod
    def resume(
        cls, path: Path, facts: Facts, passages: Passages, transcript: Transcript | None
    ) -> Self:
        """Begins a file, or goes on with the one that is there if it was begun for the same."""
        header = dataclasses.asdict(facts) | {"sources": list(passages.sources)}
        header |= {"chunk_size": passages.size, "first_chunk": passages.first}
        header["contents"] = list(passages.contents)
        columns: list[NDArray[Any]] = [passages.origins, passages.tokens]
        later: dict[str, Any] = {}
        if passages.marks is not None:
            later["marks"] = passages.scored
            columns.append(passages.marks)
        if transcript:
            later["answers"] = dataclasses.asdict(transcript)
        table = np.column_stack(columns).astype("<i4").tobytes()
        length = record_bytes(facts, passages.size, passages.scored)
        file = Records.resume(path, header | later, table, length, 2 if later else 1)
        return cls(file, facts, passages, transcript)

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
        return super().own(index)

    def verify(self, index: int) -> None:
        self.file.verify(index)

    def compare(self, index: int, row: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        sketches = self._sketches(index, range(row, row + len(model.logits)))
        return divergence.from_sketches(sketches, model), sketches["top"]

    def _surprises(self, index: int, rows: range) -> NDArray[np.floating]:
        return np.array(self._sketches(index, rows)["surprise"])

    def _sketches(self, index: int, rows: range) -> divergence.Sketches:
        layout = divergence.layout(self.facts.width, self.facts.vocabulary_size)
        data = self.file.read_part(index, rows.start * layout.itemsize, len(rows) * layout.itemsize)
        return np.frombuffer(data, layout)


def _described(file: Records) -> tuple[Facts, Passages, Transcript | None]:
    """Raises KeyError or ValueError for a header that no release wrote."""
    header: dict[str, Any] = {"tokenizing": "", "marks": 0} | file.header  # They may be absent.
    kinds = {each.name: get_origin(each.type) or each.type for each in dataclasses.fields(Facts)}
    expected = kinds | {"sources": list, "contents": list, "chunk_size": int, "first_chunk": int}
    expected["marks"] = int
    if any(type(header[name]) is not kind for name, kind in expected.items()):
        raise ValueError
    facts = Facts(**{name: header[name] for name in kinds})
    size = header["chunk_size"]
    sources = header["sources"]
    contents = header["contents"]
    marked = header["marks"]
    sound = (
        (2 if facts.embeds else 3) <= size <= MOST_TOKENS
        and 0 < facts.vocabulary_size <= divergence.MOST_TOKENS
        and 0 <= facts.width <= (divergence.MOST_TOKENS if facts.embeds else facts.vocabulary_size)
        and 0 <= min(facts.bytes, header["first_chunk"]) <= facts.bytes < 1 << 63
        and all(isinstance(digests, list) for digests in contents)
        and all(isinstance(text, str) for text in itertools.chain(sources, *contents))
        and facts.matmul in MATMULS
        and 0 <= marked < size
        and file.record_bytes == record_bytes(facts, size, marked)
    )
    if not sound:
        raise ValueError
    table = np.frombuffer(file.table, "<i4").reshape(-1, 1 + size + marked)
    origins = table[:, 0]
    tokens = table[:, 1 : 1 + size]
    marks = table[:, 1 + size :] > 0 if marked else None
    if origins.min() < 0 or origins.max() >= len(sources) or tokens.max() >= facts.vocabulary_size:
        raise ValueError
    if marks is not None and not marks.any(axis=1).all():
        raise ValueError
    transcript = None
    if "answers" in header:
        transcript = Transcript.from_json(header["answers"], facts.vocabulary_size)
    passages = Passages(tokens, origins, sources, header["first_chunk"], contents, marks)
    return facts, passages, transcript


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
            self._chunk_bytes = second_half(size) * self._layout.itemsize
            if (whole := source.remaining // self._chunk_bytes) < count:
                raise cut_off(f"chunk {whole + 1} of {count}")
            if source.remaining > count * self._chunk_bytes:
                raise damaged("it goes on after its last chunk")
            stamp = ascii((source.size, path.stat().st_mtime_ns)).encode()
        self.facts = Facts(hashlib.sha256(stamp + tokens.tobytes()).hexdigest(), vocabulary)
        origins = np.zeros(count, np.int32)
        sources = [f"the text in {path.name}"]
        self.passages = Passages(tokens.reshape(count, size), origins, sources, 0)

    def verify(self, index: int) -> None:
        """It has no checksums, so its rows are judged as they are read."""

    def _surprises(self, index: int, rows: range) -> NDArray[np.floating]:
        held = self._rows(index, rows)
        following = self.passages.tokens[index, self.passages.first_scored + 1 :][rows]
        codes = held["codes"][np.arange(len(rows)), following]
        return np.asarray(-(held["step"] * codes + held["lowest"]))

    def compare(self, index: int, row: int, model: "Softmax") -> tuple[Values, NDArray[np.integer]]:
        rows = self._rows(index, range(row, row + len(model.logits)))
        found = np.empty(len(rows))
        tops = np.empty(len(rows), np.int64)
        for place, (step, lowest, codes) in enumerate(rows):
            codes = codes[: self.facts.vocabulary_size]
            log_p = codes * step + lowest
            ids = np.flatnonzero(log_p > _LEAST_LOG)
            log_p = log_p[ids].astype(np.float64)
            log_q = np.maximum(model.logits[place, ids] - model.log_totals[place], divergence.FLOOR)
            found[place] = np.exp(log_p) @ (log_p - log_q)
            tops[place] = codes.argmax()
        return found, tops

    def _rows(self, index: int, wanted: range) -> NDArray[np.void]:
        offset = self._start + index * self._chunk_bytes + wanted.start * self._layout.itemsize
        try:  # Mapped, since the base's own perplexity needs only two pages of each prediction.
            rows = np.asarray(np.memmap(self.path, self._layout, "r", offset, len(wanted)))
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
            base.verify(index)
        return True
    return False
