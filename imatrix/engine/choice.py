"""What the quantizer chooses. Importable without the engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    """The type that the quantizer gives one tensor."""

    name: str
    source: str
    type: str
    nbytes: int
    block_size: int
    fallback_from: str | None  # The type intended, if its blocks do not divide the rows.
    requantized: bool
    number: int = -1  # The engine's own for `type`.

    @property
    def converted(self) -> bool:
        return self.type != self.source
