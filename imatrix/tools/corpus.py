"""The calibration text as a model gets it, written to a file."""

import codecs
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Unpack

import numpy as np

from imatrix.errors import TextError, doing
from imatrix.formats import file_kinds
from imatrix.formats.model import read_model
from imatrix.media import Media
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import CorpusKeywords
from imatrix.options.run import RunOptions
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.model import advise_on_size, chunk_size
from imatrix.pipeline.projector import Projector
from imatrix.progress import Progress
from imatrix.store.outputs import claiming, replacing, spare_inputs
from imatrix.text.chunks import ChunkText, Corpus
from imatrix.text.cutter import SourceReport
from imatrix.text.tokenizer import Tokenizer, Tokens
from imatrix.workers.process import Remote

if TYPE_CHECKING:
    from imatrix.engine.inspector import Inspector

_BATCH = 128  # Passages that are spelled in one call.


@dataclass(frozen=True)
class CorpusReport:
    """What `write_corpus` wrote."""

    output: Path
    tokens: int
    bytes: int
    sources: list[SourceReport]


@documented("corpus")
def write_corpus(
    model: FilePath,
    output: FilePath,
    *,
    files: FilePath | Sequence[FilePath] = (),
    texts: Iterable[Any] | None = None,
    **options: Unpack[CorpusKeywords],
) -> CorpusReport:
    """Writes the text that `collect` would give `model`, with its special tokens spelled out.

    Only the vocabulary is loaded. The sources follow each other, so that documents stay whole.
    """
    asked = RunOptions.of(accepted(options, "corpus"))
    with claiming(output, file_kinds.TEXT):  # Before a download.
        corpus = Corpus(as_paths(files), texts, asked.text)
        header = read_model(model, asked.progress)
        spare_inputs(output, [*header.paths, *corpus.paths])
        size = chunk_size(header, asked.ctx_size)
        path = header.paths[0]
        advise_on_size(header, asked.ctx_size)
        engine: Remote[Inspector] = Remote("imatrix.engine.inspector:Inspector", asked.launch)
        with ExitStack() as stack:
            stack.enter_context(engine)
            temporary = stack.enter_context(replacing(output))
            file = stack.enter_context(temporary.open("wb"))
            with doing(f"opening {path}"):
                facts, framed = engine.call(lambda it: it.open_vocabulary(path))
            tokenizer = Tokenizer.remote(
                lambda requests: engine.call(lambda it: it.tokenize_all(requests)), **facts
            )
            if projector := Projector.of(path, asked):
                stack.callback(projector.close)
                tokenizer.project = projector.project
            first = asked.from_chunk
            count = asked.chunks
            passages = corpus.passages(tokenizer, size, framed, whole=not (first or count))
            with tempfile.TemporaryFile(dir=temporary.parent) as scratch:
                lanes = _Lanes(scratch)
                with Progress(asked.progress, "Tokenizing", count and count * size) as bar:
                    for source, passage in itertools.islice(
                        passages, first, count and first + count
                    ):
                        lanes.add(source, passage)
                        bar.advance(len(passage.tokens))
                if not lanes.tokens:
                    raise TextError(f"The text ends before chunk {first + 1}; lower --from-chunk.")
                _write(lanes, engine, file)
            written = file.tell()
    for index, report in enumerate(corpus.reports):
        report.tokens = lanes.tokens[index]
    return CorpusReport(Path(output), sum(lanes.tokens.values()), written, corpus.reports)


class _Lanes:
    """Passages come in turns. They wait in a file, to be read lane by lane."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._places: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        #: By source.
        self.tokens: dict[int, int] = defaultdict(int)

    def add(self, source: int, passage: ChunkText) -> None:
        self._places[source, passage.lane].append((self._scratch.tell(), passage.tokens.nbytes))
        media = Media.of(passage.tokens, passage.referents)
        self._scratch.write((media.layout().tokens if media else passage.tokens).tobytes())
        self.tokens[source] += len(passage.tokens)

    def __iter__(self) -> Iterator[Iterator[Tokens]]:
        return (self._batches(self._places[lane]) for lane in sorted(self._places))

    def _batches(self, places: list[tuple[int, int]]) -> Iterator[Tokens]:
        for start in range(0, len(places), _BATCH):
            data = bytearray()
            for offset, length in places[start : start + _BATCH]:
                self._scratch.seek(offset)
                data += self._scratch.read(length)
            yield np.frombuffer(data, np.int32)


def _write(lanes: _Lanes, engine: "Remote[Inspector]", file: IO[bytes]) -> None:
    def spell(tokens: Tokens, before: int | None) -> bytes:
        return engine.call(lambda it: it.spell(tokens, before))

    for index, batches in enumerate(lanes):
        # A chunk may end inside a character, and that half is left out.
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        before = None
        file.write(b"\n\n" if index else b"")
        for tokens in batches:
            file.write(decoder.decode(spell(tokens, before)).encode())
            before = int(tokens[-1])
