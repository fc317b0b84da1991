"""What makes two runs the same run, for resuming one and for merging its shards."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from imatrix.calibration.checkpoint import Checkpoint
from imatrix.calibration.model import ModelSpec
from imatrix.calibration.state import RunState
from imatrix.corpus.chunks import EDITION, Corpus
from imatrix.errors import FormatError, MismatchError
from imatrix.formats import hub
from imatrix.options.declaring import flag
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.options.text import TextOptions

log = logging.getLogger(__name__)

_HASHED_BYTES = 16 << 20  # Tokens are compared as well, so this only has to tell texts apart early.
# These may change while the tokens used so far stay the same.
_OF_THE_TEXT = (
    "text",
    "piped text",
    "chunks",
    "until_converged",
    "edition",
    *(name for name, _ in TextOptions.declarations()),
)


def choices(model: ModelSpec, options: RunOptions) -> dict[str, Any]:
    """The options that shape the result, as JSON holds them."""
    parts = (options, options.text, options.engine)
    values = {name: value for part in parts for name, value in part.affecting_results().items()}
    return values | {"ctx_size": model.size}


class Identity:
    """A run's `facts`. One that version 1 began keeps that version's, which say less."""

    def __init__(
        self, model: ModelSpec, corpus: Corpus, options: RunOptions, recipe: Recipe | None = None
    ) -> None:
        """With a `recipe`, the run is one that refines."""
        # The output changes in the end, so of an --in-file that it replaces only the name counts.
        added = [hub.resolve(path, error=FormatError).resolve() for path in options.in_file]
        output = options.output is not None and Path(options.output).resolve()
        common: dict[str, Any] = {
            "text": _text_digest(corpus),
            "--in-file": [path == output or _files_digest([path]) for path in added],
            "options": choices(model, options),
        }
        if recipe:
            common["text's name"] = list(corpus.names)  # It is in the output's header.
            common["options"] |= recipe.affecting_results()
            del common["options"]["process_output"]  # It follows from the recipe.
        # Only shards need this digest, for which text is read ahead. Resuming compares tokens.
        header, draft, piped = model.header, model.draft, options.shard and corpus.content_digest()
        self.facts: dict[str, Any] = {"model": header.fingerprint, "edition": EDITION}
        self.facts["draft model"] = draft and draft.fingerprint
        self.facts |= common | ({"piped text": piped} if piped else {})
        self._facts_1 = {
            "model": header.fingerprint_1,
            "draft model": draft and draft.fingerprint_1,
        }
        self._facts_1 |= common
        self._corpus = corpus
        self._changes: list[str] = []

    def starting_point(self, checkpoint: Checkpoint, resume: bool) -> RunState:
        """The saved state if it is to be resumed, else an empty one."""
        if not checkpoint.header:
            return RunState(self.facts)
        if not resume:
            log.warning(
                "%s holds an unfinished run, which this one will replace; to go on with it "
                "instead, press Ctrl-C and add --resume.",
                checkpoint.folder,
            )
            return RunState(self.facts)
        state = checkpoint.load()
        saved, old = state.identity, self._facts_1
        if "edition" not in saved:
            self._corpus.read_as_first_edition()
            self.facts.pop("edition", None)
            self.facts["text"] = old["text"] = _text_digest(self._corpus)
        if saved == old or saved.get("model") == old["model"] != self.facts["model"]:
            self.facts = old
        for name, difference in _differences(saved, self.facts):
            if name not in _OF_THE_TEXT:
                raise self.refusal(checkpoint, difference)
            self._changes.append(difference)
        state.identity = self.facts
        return state

    def refusal(self, checkpoint: Checkpoint, difference: str | None = None) -> MismatchError:
        """By default for other tokens, with the changes that may explain them."""
        difference = difference or ", and with ".join(self._changes) or "another text"
        return MismatchError(
            f"{checkpoint.folder} is from a run with {difference}; repeat that run's command, "
            "or leave out --resume to start afresh."
        )

    def digest(self) -> str:
        """Of what must stay the same. An output records it, beside its tokens' digest."""
        return _digest(self.facts, _OF_THE_TEXT)

    def has_digest(self, recorded: object) -> bool:
        old = self._facts_1
        return recorded in (self.digest(), _digest(old, _OF_THE_TEXT), _digest(old, ()))

    def shared_by_shards(self) -> str:
        return _digest(self.facts, ("shard", "matmul", "ppl", "edition", "max_faulty"))


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The name of each, and a phrase."""
    if before.get("model") != now["model"]:
        yield "model", "another model"
    earlier, later = before["options"], now["options"]
    for name in sorted(earlier.keys() | later.keys()):
        if earlier.get(name) != later.get(name):
            was, is_now = (_spelled(name, options.get(name)) for options in (earlier, later))
            yield name, f"{was}, and this one has {is_now}"
    for name in sorted(now.keys() - {"model", "options", "piped text"}):
        if before.get(name) != now[name]:
            yield name, f"another {name}"


def _digest(facts: Mapping[str, Any], ignored: Iterable[str]) -> str:
    def without(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in ignored}

    text = json.dumps(without(facts) | {"options": without(facts["options"])}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spelled(name: str, value: Any) -> str:
    if value is None or value is False:
        return f"no {flag(name)}"
    shown = "/".join(map(str, value)) if name == "shard" else value
    return flag(name) if value is True else f"{flag(name)} {shown}"


def _text_digest(corpus: Corpus) -> str:
    files, particulars = _files_digest(corpus.paths), corpus.particulars()
    both = json.dumps([files, particulars], sort_keys=True).encode()
    return hashlib.sha256(both).hexdigest()[:32] if particulars else files


def _files_digest(paths: list[Path]) -> str:
    digest, left = hashlib.sha256(), _HASHED_BYTES
    for path in filter(Path.is_file, paths):  # Reading a pipe would take its text away.
        digest.update(b"%d " % path.stat().st_size)
        if left:
            with path.open("rb") as file:
                data = file.read(left)
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()[:32]
