"""The result of an evaluation."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Answer:
    """A model's greedy answer to one prompt."""

    question: str
    text: str
    base_tokens: int
    """The length of the base's answer."""
    followed: int
    """The tokens with which both answers begin."""
    agreed: int
    """The tokens of the base's answer that the model would choose, if given those before them."""
    call: str | None
    """Where the base called a tool: "same", "other" but well-formed, "malformed" or "none"."""
    ended: bool
    loops: bool


@dataclass(frozen=True)
class Answers:
    """How a model's answers compare with the base's."""

    count: int
    followed: float
    """The mean number of tokens before an answer leaves the base's."""
    identical: int
    agreement: float
    """The share of the tokens in the base's answers that the model would choose."""
    calls: int
    """The base's tool calls."""
    same_calls: int
    failed_calls: int
    """Those for which the model makes a malformed call, or none."""
    loops: int
    """Answers that loop, where the base's does not."""
    unended: int
    """Answers that do not end, where the base's does."""
    each: list[Answer]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "each": [Answer(**each) for each in values["each"]]})


@dataclass(frozen=True)
class Score:
    """One model's figures. Those that it lacks are None, or NaN where the type is plain float."""

    path: str
    bytes: int
    """0 where it is unknown."""
    kld: float = math.nan
    """The mean KL divergence from the base, in nats."""
    kld_error: float | None = None
    """Its standard error, from the chunks' means; None from a single chunk."""
    kld_p99: float = math.nan
    same_top: float = math.nan
    """The share of tokens, from 0 to 1, at which both find the same next token the likeliest.

    For an embedding model, the share of chunks whose nearest neighbour is the same.
    """
    perplexity: float = math.nan
    perplexity_error: float | None = None
    """From single tokens, as in llama-perplexity. So are the two other errors below."""
    perplexity_ratio: float | None = None
    kld_token_error: float | None = None
    kld_median: float | None = None
    kld_p999: float | None = None
    kld_max: float | None = None
    delta_p: float | None = None
    """The mean change in the probability of the token that really follows, from -1 to 1."""
    delta_p_error: float | None = None
    delta_p_rms: float | None = None
    cosine: float | None = None
    """The mean cosine between an embedding and the base's."""
    cosine_error: float | None = None
    cosine_min: float | None = None
    same_neighbours: float | None = None
    """The share of a chunk's ten nearest neighbours that stay among its ten nearest."""
    rank_correlation: float | None = None
    """Spearman's, between the base's order of a chunk's neighbours and the model's."""
    chunks: int = 0
    error: str | None = None
    """Why the model has no figures."""
    calibrated_on: str | None = None
    """One of the texts, if the model was calibrated on it, which flatters the model."""
    source: str | None = None
    """The one text that these figures are for, in the members of `sources`."""
    sources: list["Score"] = field(default_factory=list)
    tokens: int = 0
    """Those scored."""
    chunk_klds: list[float] = field(default_factory=list, repr=False)
    """Each chunk's divergence, by which two models are paired. Their mean is `kld`."""
    answers: Answers | None = None
    """With `generate`."""
    broken: str | None = None
    """Why the check of answers finds the model unfit for use, as a clause: "it loops in ..."."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        sources = [cls.from_json(each) for each in values.get("sources", ())]
        answers = Answers.from_json(values["answers"]) if values.get("answers") else None
        return cls(**_known(cls, {**values, "sources": sources, "answers": answers}))


@dataclass(frozen=True)
class Difference:
    """Two models' divergences, paired chunk by chunk."""

    first: str
    second: str
    kld: float
    """The second's minus the first's: below 0, the second is closer to the base."""
    kld_error: float | None
    within_noise: bool


@dataclass(frozen=True)
class Evaluation:
    base: Score
    models: list[Score]
    """The quantized models, in the order given."""
    differences: list[Difference]
    """One for each pair of them that have a divergence."""
    chunks: int
    chunk_size: int
    tokens: int
    """Those scored."""
    seconds: float
    base_name: str = ""
    """The name of the base model's file, even if a saved base stood in. Empty if it is unknown."""
    texts: list[str] = field(default_factory=list)
    """The names of the sources that gave a chunk."""
    embeddings: bool = False
    """Whether the models were judged by their embeddings, and not by their predictions."""
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    build: str = ""
    """The llama.cpp that ran the models."""
    ties: list[list[str]] = field(default_factory=list)
    """The paths of each two models, next by divergence, that the text cannot tell apart."""

    def equal_to(self, path: str) -> list[str]:
        """The paths of the models with which this one ties."""
        return [b if a == path else a for a, b in self.ties if path in (a, b)]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Reads back what `--json` prints, or what `dataclasses.asdict` gives."""
        parts = {
            "base": Score.from_json(values["base"]),
            "models": [Score.from_json(each) for each in values["models"]],
            "differences": [Difference(**each) for each in values["differences"]],
        }
        return cls(**_known(cls, {**values, **parts}))


def _known(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has null for NaN too, so a field that is null gets its default."""
    names = (each.name for each in dataclasses.fields(kind))
    return {name: values[name] for name in names if values.get(name) is not None}
