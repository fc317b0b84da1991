"""A model that stays loaded while a program feeds it text."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self, Unpack

from imatrix.errors import OptionError, TextError, doing
from imatrix.formats.model import read_model
from imatrix.matrix import Imatrix
from imatrix.options.catalog import accepted, documented
from imatrix.options.collect import CollectOptions
from imatrix.options.keywords import CollectorKeywords
from imatrix.options.values import FilePath
from imatrix.pipeline.checkpoint import Checkpoint, RunState
from imatrix.pipeline.drivers import Stage, drive, non_finite
from imatrix.pipeline.session import Session
from imatrix.pipeline.stats import numbered
from imatrix.progress import Progress
from imatrix.stages.collect.result import assemble, detached
from imatrix.stages.collect.run import METHOD, launcher_for, model_for, open_model
from imatrix.store.keys import Key
from imatrix.text.cutter import Feed
from imatrix.text.readers.files import read_template
from imatrix.text.tokenizer import Tokens


class Collector:
    """Loads a model once, and collects from text as it comes.

    If a call is interrupted or fails, the chunks that it finished stay, and the rest of its text
    is dropped.
    """

    @documented("Collector")
    def __init__(self, model: FilePath, **options: Unpack[CollectorKeywords]) -> None:
        """Takes the options of `collect` that concern the model and the machine."""
        self._options = CollectOptions.of(accepted(options, "Collector"))
        if template := self._options.text.chat_template_file:
            read_template(template)  # A bad one is refused before the model loads.
        self._model = model_for(read_model(model, self._options.progress), self._options)
        self._model.header.identity()  # Now, since the file may change once it is loaded.
        self._state = RunState()
        self._adding = threading.Lock()
        self._changing = threading.Lock()
        self._session: Session | None = None
        self._closed = False
        session = self._loaded()
        self._owners = session.graph.owners
        tokenizer = dataclasses.replace(session.tokenizer, tokenize=self._tokenize)
        self._cutter = Feed(tokenizer, self._model.size, session.survey.encoder, self._options.text)

    def add_text(self, text: Any) -> None:
        """Adds a document, or a conversation. What does not fill a chunk waits for more."""
        with self._adding:
            self._add(self._cutter.add_text(text))

    def add_tokens(self, ids: Iterable[int]) -> None:
        """Adds token ids as they are. What does not fill a chunk waits for more."""
        with self._adding:
            self._add(self._cutter.add_tokens(ids))

    def result(self) -> Imatrix:
        """A copy of the sums of the whole chunks so far."""
        model = self._model
        total = self._state.total
        settings = {**model.choices(), "chosen": self._state.settings}
        with self._changing:
            result = detached(
                assemble(model, total, self._owners, ["texts"], {"settings": settings})
            )
        if not result.chunk_count and total.left_out:
            raise non_finite(model, total.left_out)
        if not result.chunk_count:
            raise TextError(
                f"No chunk is finished: {len(self._cutter.waiting)} of its {model.size} "
                "tokens are there; add more text."
            )
        return result

    def close(self) -> None:
        """Unloads the model. The result stays."""
        self._closed = True
        self._unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _loaded(self) -> Session:
        if self._closed:
            raise OptionError("This Collector is closed; make a new one.")
        if not self._session:
            launcher = launcher_for(self._model, self._options)
            self._session = Session(self._options, self._state.settings, launcher)
            try:
                open_model(self._session, self._model)
                self._session.load()
            except BaseException:
                self._unload()
                raise
        return self._session

    def _tokenize(self, text: str, parse_special: bool) -> Tokens:
        with doing("tokenizing the added text"):
            return self._loaded().tokenizer.tokenize(text, parse_special)

    def _add(self, tokens: Iterator[Tokens]) -> None:
        state = self._state
        session = self._loaded()
        chunks = numbered(enumerate(tokens, state.total.taken), state.total.taken)
        chunks = (chunk._replace(media=self._cutter.media) for chunk in chunks)
        state.pending = None
        try:
            with (
                Progress(self._options.progress, "Collecting") as bar,
                Checkpoint.of(None, Key(METHOD), ()) as checkpoint,
            ):
                checkpoint.state = state
                drive(session, checkpoint, Stage(bar), chunks, self._changing)
        except TextError:
            raise
        except BaseException:
            self._unload()  # Stops the workers at once. The next call starts new ones.
            self._cutter.discard()
            raise

    def _unload(self) -> None:
        session = self._session
        self._session = None
        if session:
            session.close()
