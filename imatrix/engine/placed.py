"""Where a model's weights go, and how it reads. Importable without the engine."""

from dataclasses import dataclass
from typing import NamedTuple

from imatrix.options.engine import EngineOptions


class Card(NamedTuple):
    name: str
    room: int  # For a window's weights and sums.
    label: str  # For the user.


@dataclass(frozen=True)
class Windows:
    """How a model would go through devices a window at a time, with a worker on each."""

    options: EngineOptions  # All but `device`, which lists the cards once they are chosen.
    cards: tuple[Card, ...]  # The roomiest first.
    unified: bool  # Whether their memory is the host's.
    allowed: bool  # Where they are only quicker: the user has not placed the model.
    preferred: bool  # Since not even its dense weights fit on the devices.


@dataclass(frozen=True)
class Placement:
    options: EngineOptions  # With nothing left to choose: they place the model the same way again.
    offloading: bool = False  # Whether a device other than the CPU takes part.
    notes: tuple[str, ...] = ()
    host_bytes: int = 0  # If so: of the weights that stay in the CPU's memory, without the tables.
    windows: Windows | None = None
    window_room: int | None = None  # Set once it is settled that those windows are used.
    unified_bytes: int = 0  # What the devices take of the host's memory, beside a context.


@dataclass(frozen=True)
class Traits:
    """What two models must share, for their outputs to be compared."""

    vocabulary: str  # A digest that is equal only if each token stands for the same text.
    tokenizing: str  # What else decides the tokens of a text, in words.
    bos: int | None  # Overwrites the first token of each chunk.
    embeds: bool
