"""One run over a text, whose rows go to the caller and are not summed."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Unpack, cast

from imatrix.errors import ModelError, OptionError
from imatrix.formats.model import read_model
from imatrix.matrix import matches
from imatrix.options.activations import ActivationOptions
from imatrix.options.catalog import accepted, documented
from imatrix.options.keywords import ActivationsKeywords
from imatrix.options.run import ENDLESS
from imatrix.options.values import FilePath, as_paths
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.drivers import Stage, drive
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.sender import Batch
from imatrix.pipeline.session import Session
from imatrix.progress import Progress
from imatrix.stages.activations.relay import Relay
from imatrix.store.keys import Key
from imatrix.text.chunks import Corpus
from imatrix.workers.launchers import Local

METHOD = "activations 1"


@documented("activations")
def activations(
    model: FilePath,
    *paths: FilePath | Sequence[FilePath],
    files: FilePath | Sequence[FilePath] | None = None,
    texts: Iterable[Any] | None = None,
    **options: Unpack[ActivationsKeywords],
) -> Generator[Batch, None, None]:
    """Runs `model` over text, and yields a `Batch` at a time of the rows that its weights take.

    The text is given as to `collect`. The model is loaded by this call, runs only as fast as the
    batches are taken, and is unloaded when they end or the generator is closed or dropped. By
    default there is one worker, so that the batches always come in the same order.
    """
    asked = ActivationOptions.of({"workers": 1} | accepted(options, "activations"))
    corpus = Corpus(as_paths(*paths, files or ()), texts, asked.text)
    header = read_model(model, asked.progress)
    spec = ModelSpec(header, asked, head=asked.process_output, draft=asked.model_draft)
    # A header tells of a mistyped name much sooner than a loaded model does.
    _require_matches(spec, asked.filter, spec.matrices)
    sent = frozenset(name for name in spec.tensors if matches(name, asked.filter))
    spec.setup = dataclasses.replace(spec.setup, sent=sent, sums="host")
    batches = _batches(spec, corpus, asked)
    next(batches)
    return cast("Generator[Batch, None, None]", batches)


def _batches(
    model: ModelSpec, corpus: Corpus, options: ActivationOptions
) -> Generator[Batch | None, None, None]:
    """First None, when nothing is left to refuse. From then on, dropping it ends the workers."""
    relay = Relay()
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(Checkpoint.of(None, Key(METHOD), ()))
        stack.callback(relay.join)
        session = Session(options, launcher=Local(options.launch, on_report=relay.offer))
        # Entering the session would defer signals, and the caller's own code runs in between.
        stack.callback(session.close)
        stack.callback(relay.release)
        model.advise()
        session.open(model)
        chunks = session.select(corpus)
        session.load()
        _require_matches(model, options.filter, session.graph.owners)
        if not session.graph.owners:
            raise ModelError(f"{model.paths[0]} multiplies by none of its weights.")
        sharing = collections.defaultdict(list)
        for name, owner in session.graph.owners.items():
            sharing[owner].append(name)
        yield None

        stage = _Reading(model, corpus, options)
        stack.enter_context(stage.bar)
        for batch in relay.batches(functools.partial(drive, session, checkpoint, stage), chunks):
            # The rows of q, k and v are sent once, yet the caller may change each one's in place.
            for name in sharing[batch.name]:
                yield copy.deepcopy(dataclasses.replace(batch, name=name))
    corpus.tell_losses()


def _require_matches(model: ModelSpec, patterns: Sequence[str], names: Iterable[str]) -> None:
    for pattern in patterns:
        if any(matches(name, [pattern]) for name in names):
            continue
        remedy = "give a part of a weight's name, such as ffn_down"
        if any(matches(name, [pattern]) for name in model.header.head_names):
            remedy = "add process_output=True for the output head"
        raise OptionError(
            f"{model.paths[0]} multiplies by no weight that matches {pattern!r:.80}; {remedy}."
        )


class _Reading(Stage):
    def __init__(self, model: ModelSpec, corpus: Corpus, options: ActivationOptions) -> None:
        super().__init__(Progress(options.progress, "Reading"))
        self._size = model.size
        self._corpus = corpus
        self._options = options

    def advance(self, tokens: int) -> None:
        available = self._corpus.estimate_chunks()
        if available or self._options.chunks:
            self.bar.total = len(self._options.chunk_numbers(available or ENDLESS)) * self._size
        self.bar.advance(tokens)
