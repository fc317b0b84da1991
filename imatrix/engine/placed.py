"""Where a model's weights go, and how it reads. Importable without the engine."""

from dataclasses import dataclass

from imatrix.options.engine import EngineOptions


@dataclass(frozen=True)
class Windows:
    """How a model would go through a device a window at a time."""

    options: EngineOptions
    room: int  # On the device, for weights and sums.
    preferred: bool  # Since not even its dense weights fit there, and the user has not placed it.
    note: str


@dataclass(frozen=True)
class Placement:
    options: EngineOptions  # With nothing left to choose: they place the model the same way again.
    offloading: bool = False  # Whether a device other than the CPU takes part.
    notes: tuple[str, ...] = ()
    host_bytes: int = 0  # If so: of the weights that stay in the CPU's memory, without the tables.
    windows: Windows | None = None
    window_room: int | None = None  # Set once it is settled that those windows are used.


@dataclass(frozen=True)
class Traits:
    """What two models must share, for their outputs to be compared."""

    vocabulary: str  # A digest that is equal only if each token stands for the same text.
    tokenizing: str  # What else decides the tokens of a text, in words.
    bos: int | None  # Overwrites the first token of each chunk.
    embeds: bool
