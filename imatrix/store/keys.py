"""What makes two pieces of work the same."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from imatrix.options.declaring import flag
from imatrix.store import digests

Facts = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Key:
    """All that a result depends on. Work that is kept under an equal key need not be done again.

    A fact is an option under its flag, or a digest under a name that reads well after "another".
    """

    method: str
    """A name and a version. A stage raises it when its earlier results must not be kept."""
    model: str = ""
    """The model's fingerprint."""
    options: Facts = dataclasses.field(default_factory=dict)
    text: Facts = dataclasses.field(default_factory=dict)
    """What decides the tokens. A run may go on under other such facts if its tokens still agree."""

    def __post_init__(self) -> None:
        # What is not set is left out, so that a new option changes no existing key.
        for part in ("options", "text"):
            facts = json.loads(json.dumps(getattr(self, part)))
            given = {name: value for name, value in facts.items() if _is_set(value)}
            object.__setattr__(self, part, given)

    def digest(self) -> str:
        return digests.of_value(dataclasses.asdict(self))

    def without_text(self) -> Self:
        return dataclasses.replace(self, text={})

    def extended(self, facts: Facts) -> Self:
        """For work that depends on more."""
        return dataclasses.replace(self, options={**self.options, **facts})

    def differences(self, earlier: "Key") -> Iterator[tuple[str, str]]:
        """The name of each, and a phrase that follows "is from a run with"."""
        if earlier.method != self.method:
            yield "method", f"another method ({earlier.method}, and this one has {self.method})"
        if earlier.model != self.model:
            yield "model", "another model"
        for before, now in ((earlier.options, self.options), (earlier.text, self.text)):
            for name in sorted({*before, *now}):
                if before.get(name) == now.get(name):
                    continue
                if name.startswith("--"):
                    was = _spelled(name, before.get(name))
                    yield name, f"{was}, and this one has {_spelled(name, now.get(name))}"
                else:
                    yield name, f"another {name}"


def as_flags(options: Facts) -> dict[str, Any]:
    return {flag(name): value for name, value in options.items()}


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and value != []


def _spelled(name: str, value: Any) -> str:
    if value is None:
        return f"no {name}"
    if value is True:
        return name
    if name == "--shard":
        return f"{name} {value[0]}/{value[1]}"
    return f"{name} {value!s:.80}"
