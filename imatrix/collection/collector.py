"""A model that stays loaded while a program feeds it text."""

import dataclasses
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from imatrix.collection import identity, streaming
from imatrix.collection.crew import Crew
from imatrix.collection.ledger import Ledger, detached
from imatrix.collection.options import FilePath, Options
from imatrix.collection.setup import Subject
from imatrix.collection.streaming import Pending
from imatrix.collection.tally import numbered
from imatrix.corpus.chunks import Cutter
from imatrix.errors import OptionError, TextError
from imatrix.matrix import Imatrix
from imatrix.progress import Progress

_OF_A_RUN = (
    *("chunks", "from_chunk", "shard", "until_converged", "in_file", "resume"),
    *("output", "output_format", "output_frequency", "save_frequency", "field", "encoding"),
)


class Collector:
    """Takes the options of `collect` that concern the model and the machine.

    If a call is interrupted or fails, the chunks that it finished stay, and the rest of its text
    is dropped.
    """

    def __init__(self, model: FilePath, **options: Any) -> None:
        if unfit := [name for name in _OF_A_RUN if options.get(name) is not None]:
            raise OptionError(f"A Collector takes no {unfit[0]}; use imatrix.collect for that.")
        self._options = Options.of(options)
        self._subject = Subject(model, self._options)
        self._ledger = Ledger(self._subject)
        self._turn = threading.Lock()
        self._crew: Crew | None = None
        self._closed = False
        self._settings: dict[str, Any] | None = None
        crew = self._working_crew()
        self._owners = crew.graph.owners
        self._cutter = Cutter(
            dataclasses.replace(crew.tokenizer, tokenize=self._tokenize),
            self._subject.size,
            crew.survey.encoder,
        )

    def add_text(self, text: Any) -> None:
        """Adds a document, or a conversation. What does not fill a chunk waits for more."""
        with self._turn:
            self._add(self._cutter.add_text(text, self._options.text.parse_special))

    def add_tokens(self, ids: Iterable[int]) -> None:
        """Adds token ids as they are. What does not fill a chunk waits for more."""
        with self._turn:
            self._add(self._cutter.add_tokens(ids))

    def result(self) -> Imatrix:
        """A copy of the sums of the whole chunks so far."""
        settings = {**identity.choices(self._subject, self._options), "chosen": self._settings}

        def snapshot() -> Imatrix:
            return detached(self._ledger.result(self._owners, ["texts"], {"settings": settings}))

        result = self._ledger.whole(snapshot)
        if not result.chunk_count and self._ledger.tally.left_out:
            raise self._ledger.non_finite("every chunk")
        if not result.chunk_count:
            raise TextError(
                f"No chunk is finished: {len(self._cutter.waiting)} of its {self._subject.size} "
                "tokens are there; add more text."
            )
        return result

    def close(self) -> None:
        """Unloads the model. The result stays."""
        self._closed = True
        self._dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _working_crew(self) -> Crew:
        if self._closed:
            raise OptionError("This Collector is closed; make a new one.")
        if not self._crew:
            self._crew = Crew(self._subject, self._options, self._settings)
            try:
                self._crew.load()
            except BaseException:
                self._dismiss()
                raise
            self._settings = self._crew.settings
        return self._crew

    def _tokenize(self, text: str, parse_special: bool) -> NDArray[np.int32]:
        return self._working_crew().tokenizer.tokenize(text, parse_special)

    def _add(self, tokens: Iterator[NDArray[np.int32]]) -> None:
        ledger, size, crew = self._ledger, self._subject.size, self._working_crew()
        chunks = numbered(enumerate(tokens, ledger.tally.taken), ledger.tally.taken)
        progress = Progress(self._options.progress, "Collecting")
        try:
            with progress, tempfile.TemporaryDirectory() as folder:
                for step in streaming.flow(
                    crew, chunks, Path(folder), lambda done: progress.advance(round(done * size))
                ):
                    if isinstance(step, Pending):
                        streaming.discard_carries(Path(folder), {step.carry})
                    else:
                        ledger.whole(ledger.tally.add, step)
                        ledger.report(step)
        except TextError:
            raise
        except BaseException:
            self._dismiss()  # Stops the workers at once. The next call starts new ones.
            self._cutter.waiting = self._cutter.waiting[:0]
            raise

    def _dismiss(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()
