"""What an evaluation is about: the base with its text, and the models that are compared with it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from imatrix.engine.placed import Traits
from imatrix.errors import (
    EngineError,
    ImatrixError,
    MismatchError,
    ModelError,
    OptionError,
    TextError,
)
from imatrix.formats import provenance
from imatrix.formats.model import ModelHeader, read_model
from imatrix.options.declaring import flag
from imatrix.options.engine import EngineOptions
from imatrix.options.run import RunOptions
from imatrix.pipeline.model import ModelSpec, advise_on_size, require_scorable
from imatrix.progress import Reporting
from imatrix.stages.evaluate import bases, divergence
from imatrix.stages.evaluate.bases import Base, Facts
from imatrix.stages.evaluate.passages import Passages, Text
from imatrix.stages.evaluate.scorer import Scorer
from imatrix.store import digests
from imatrix.store.keys import Key, as_flags
from imatrix.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

METHOD = "evaluate 1"
EMBEDDING_CHUNK = 64  # Tokens: about a paragraph, so that a short text has many neighbours.


@dataclass
class Candidate:
    """A model under test. Once it has an `error`, it is passed over."""

    name: str
    header: ModelHeader | None = None
    error: ImatrixError | None = None
    bytes: int = 0
    calibrated_on: str | None = None

    @classmethod
    def named(cls, name: str, progress: Reporting) -> "Candidate":
        candidate = cls(name)
        with candidate.failing_alone():
            if bases.magic(Path(name)) in bases.MAGICS:
                raise ModelError(f"{name} is a saved base, not a model; name it first.")
            candidate.header = read_model(name, progress)
            candidate.bytes = _file_bytes(candidate.header)
        return candidate

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """What is wrong with the base or with the disk still ends the run."""
        try:
            yield
        except (ModelError, EngineError, MismatchError) as error:
            self.error = error

    def require(self, facts: Facts, base: str, traits: Traits | None = None) -> None:
        """Without its `traits`, which take the engine to learn, the header alone is judged."""
        assert self.header
        same = self.header.array_lengths.get("tokenizer.ggml.tokens") == facts.vocabulary_size
        if not same or (traits and facts.vocabulary not in ("", traits.vocabulary)):
            raise MismatchError(
                f"{self.name} has another vocabulary than {base}, so the two cannot be compared; "
                "give the model that it was quantized from as the base."
            )
        if traits and facts.tokenizing not in ("", traits.tokenizing):
            raise MismatchError(
                f"{self.name} reads text with {traits.tokenizing}, and {base} with "
                f"{facts.tokenizing}, so no figure would hold for its users; mend the wrong one "
                "with `imatrix quantize --type COPY --override-kv`."
            )
        longer = facts.embeds and _embedding_length(self.header) != facts.width
        if longer or (traits and traits.embeds != facts.embeds):
            raise MismatchError(
                f"{self.name} and {base} do not give the same kind of output; give the model that "
                "it was quantized from as the base."
            )


@dataclass(frozen=True)
class Reference:
    """The base, as a `model` that is still to be run or as a `file` that stands in for one."""

    name: str
    facts: Facts
    passages: Passages
    file: Base | None = None
    model: ModelSpec | None = None
    backends: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_model(
        cls,
        name: str,
        header: ModelHeader,
        text: Text,
        asked: RunOptions,
        scorer: Scorer,
        alone: bool,
    ) -> "Reference":
        """A model that is `alone` is itself under test, and only its perplexity is wanted."""
        options = asked.engine if alone else _uncompressed(asked.engine)
        model = scorer.model(header, options, asked.ctx_size)
        session, traits = scorer.open(model)
        if traits.embeds and alone:
            raise ModelError(
                f"{name} predicts no next token, so it has no perplexity; name a quantized model "
                "after it, and their embeddings are compared."
            )
        model = scorer.model(header, options, chunk_size(model, traits))
        advise_on_size(header, model.size if traits.embeds else asked.ctx_size)
        tokenizer = session.tokenizer
        passages = text.cut(tokenizer, model.size, traits.embeds, asked.from_chunk, asked.chunks)
        backends = scorer.backends(model, asked.matmul, alone)
        width = _embedding_length(header) if traits.embeds else divergence.width(tokenizer.size)
        key = scoring_key(header, options, scorer.build)
        key = key.extended({"kernels": backends, "alone": alone})
        facts = Facts(
            identity=key.digest(),
            vocabulary_size=tokenizer.size,
            embeds=traits.embeds,
            width=0 if alone else width,
            vocabulary=traits.vocabulary,
            tokenizing=traits.tokenizing,
            name=header.paths[0].name,
            bytes=_file_bytes(header),
            fingerprint=header.fingerprint,
            build=scorer.build,
            options=options.affecting_results(),
            matmul=asked.matmul if backends else "ggml",
        )
        return cls(name, facts, passages, None, model, backends)

    @classmethod
    def of_file(cls, name: str, file: Base, asked: RunOptions) -> "Reference":
        """`--from-chunk` and `--chunks` choose among the file's chunks."""
        held = file.passages
        first = asked.from_chunk
        if asked.ctx_size not in (None, held.size):
            raise OptionError(f"{name} has chunks of {held.size} tokens; leave out --ctx-size.")
        if first >= len(held):
            raise TextError(f"{name} ends before chunk {first + 1}; lower --from-chunk.")
        before = file.facts.options
        now = _uncompressed(asked.engine).affecting_results()
        changed = [key for key in sorted({*before, *now}) if before.get(key) != now.get(key)]
        if changed and file.facts.fingerprint:
            raise MismatchError(
                f"{name} was saved with another {flag(changed[0])} than this run has, which would "
                "count as the models' error; give the same, or save the base again."
            )
        return cls(name, file.facts, held.part(first, asked.chunks and first + asked.chunks), file)

    def vet(
        self, candidates: Sequence[Candidate], text: Text, engine: EngineOptions, scorer: Scorer
    ) -> None:
        """Opens models until one is fit, so that the base never runs in vain."""
        found = False
        for candidate in candidates:
            if not candidate.header:
                continue
            tokenizer = None
            with candidate.failing_alone():
                candidate.require(self.facts, self.name)
                if not found:
                    model = scorer.model(candidate.header, engine, self.passages.size)
                    session, traits = scorer.open(model)
                    candidate.require(self.facts, self.name, traits)
                    tokenizer = session.tokenizer
                    found = True
                candidate.calibrated_on = _calibrated_on(candidate.header, self.passages)
            if tokenizer and self.file and text.given:
                self._require_text(text, tokenizer)

    def _require_text(self, text: Text, tokenizer: Tokenizer) -> None:
        """A text that is given beside a file must be the file's."""
        held = self.passages
        given = text.cut(tokenizer, held.size, self.facts.embeds, held.first, len(held))
        if not np.array_equal(given.tokens[:, 1:], held.tokens[:, 1:]):  # BOS may be missing.
            raise MismatchError(
                f"{self.name} was saved from another text than the one given; leave out -f, or "
                "give the base model in the file's place."
            )


def chunk_size(model: ModelSpec, traits: Traits) -> int:
    """Of a base, once the engine has told what it gives."""
    if traits.embeds:
        return model.options.ctx_size or min(EMBEDDING_CHUNK, model.size)
    require_scorable(model.size)
    return model.size


def scoring_key(header: ModelHeader, options: EngineOptions, build: str) -> Key:
    """It lasts only until a file is touched, which saves reading each model one more time."""
    facts = as_flags(options.given()) | {"build of llama.cpp": build}
    return Key(METHOD, digests.of_value(header.stamps), facts)


def _file_bytes(header: ModelHeader) -> int:
    return sum(path.stat().st_size for path in header.paths)


def _embedding_length(header: ModelHeader) -> int:
    key = f"{header.architecture}.embedding_length"
    length = header.metadata.get(f"{key}_out") or header.metadata.get(key)
    return length if isinstance(length, int) else 0


def _uncompressed(options: EngineOptions) -> EngineOptions:
    """A cache's type is part of what is under test, so the base keeps the default."""
    default = EngineOptions()
    return replace(options, cache_type_k=default.cache_type_k, cache_type_v=default.cache_type_v)


def _calibrated_on(model: ModelHeader, passages: Passages) -> str | None:
    names = list(passages.by_source())
    sources: list[provenance.SourceRecord] = [
        {"name": name, "content": content}
        for name, content in zip(passages.sources, passages.contents, strict=False)
        if name in names
    ]
    if seen := provenance.calibrated_on(model, names, sources):
        log.warning(
            "%s records %s as its calibration text, which flatters it; evaluate on another text.",
            model.paths[0],
            seen[0],
        )
    return seen[0] if seen else None
