"""Which of a release's models are equal, and which is the best for a memory."""

from collections.abc import Mapping, Sequence

from imatrix.evaluation import noise
from imatrix.workflows.release.results import ReleasedModel

GIB = 2**30
MEMORIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
# A text of a chunk or two tells no files apart, which does not make Q2_K as good as Q8_0.
_WIDEST_TIE = 1.25


def loss(model: ReleasedModel) -> float:
    """How far the model is from its base, whether it predicts or embeds."""
    return model.kld if model.cosine is None else 1 - model.cosine


def equals(models: Sequence[ReleasedModel]) -> list[tuple[ReleasedModel, ReleasedModel]]:
    """The neighbours by divergence that are close, and that the text cannot tell apart."""
    by_path = {model.path: model for model in models}
    pairs = [(by_path[better], by_path[worse]) for better, worse in noise.ties(models)]
    return [(better, worse) for better, worse in pairs if worse.kld <= _WIDEST_TIE * better.kld]


def by_memory(
    models: Sequence[ReleasedModel], beside: Mapping[str, Mapping[int, int]]
) -> dict[int, list[ReleasedModel | None]]:
    """For each number of GiB that changes the choice, the model to take with each context."""
    contexts = list(beside[models[0].tag])
    pairs = equals(models)

    def best(memory: int, context: int) -> ReleasedModel | None:
        fitting = [model for model in models if model.bytes + beside[model.tag][context] <= memory]
        if not fitting:
            return None
        closest = min(fitting, key=lambda model: (loss(model), model.bytes))
        alike = [worse for better, worse in pairs if better is closest and worse in fitting]
        return min([closest, *alike], key=lambda model: model.bytes)

    rows = {}
    last: list[ReleasedModel | None] = [None] * len(contexts)
    for memory in MEMORIES:
        row = [best(memory * GIB, context) for context in contexts]
        if row != last:
            rows[memory] = row
        last = row
    return rows
