"""Images and sound on their way from a record to the engine.

In a text's tokens, all that a projector makes of one is *placeholders*, which are negative. They
follow from the file's bytes and the projector, so a digest of the tokens covers both.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int32]
Rows = NDArray[np.float32]

#: In place of a token's id, where the model gets a row of the projector's.
EMBEDDED = -1
#: A position's coordinates. Most models read only the first.
AXES = 4


class Layout(NamedTuple):
    """How an image or a sound stands in a prompt, with the tokens that frame it and its tiles."""

    tokens: Integers
    #: How far each moves the position on. In some models all rows of a tile begin at one.
    steps: Integers
    #: A token's coordinates are its `offsets`, and its `slopes` times the steps before it.
    offsets: Integers
    slopes: Integers

    @classmethod
    def of_text(cls, tokens: Integers) -> "Layout":
        ones = np.ones((len(tokens), AXES), np.int32)
        return cls(tokens.copy(), ones[:, 0].copy(), 0 * ones, ones)

    @classmethod
    def joined(cls, parts: Sequence["Layout"]) -> "Layout":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def positions(self) -> Integers:
        starts = np.cumsum(self.steps) - self.steps
        return (self.offsets + self.slopes * starts[:, None]).astype(np.int32)


class Projection:
    """What a projector makes of one image or sound. Encoding is dear, and waits until needed."""

    def __init__(self, identity: str, layout: Layout, encode: Callable[[], Rows]) -> None:
        self.layout = layout
        stream = hashlib.shake_128(identity.encode()).digest(4 * len(layout.tokens))
        self.placeholders: Integers = (np.frombuffer(stream, "<i4") | -1 << 31).astype(np.int32)
        self._encode = encode
        self._row_numbers = np.cumsum(layout.tokens == EMBEDDED) - 1

    def row(self, index: int) -> Rows:
        row: Rows = self._rows[self._row_numbers[index]]
        return row

    @functools.cached_property
    def _rows(self) -> Rows:
        return self._encode()


#: What a placeholder stands for: a place in a projection's layout.
Referent = tuple[Projection, int]


class Inputs(NamedTuple):
    """A chunk as the engine takes it."""

    tokens: Integers
    positions: Integers
    #: For each place whose token is `EMBEDDED`.
    rows: dict[int, Rows]


class Media:
    """A chunk's images and sound, which are encoded when it is first sent to a worker."""

    def __init__(self, tokens: Integers, referents: Sequence[Referent]) -> None:
        self._tokens = tokens
        self._referents = dict(zip(np.flatnonzero(tokens < 0).tolist(), referents, strict=True))

    @classmethod
    def of(cls, tokens: Integers, referents: Sequence[Referent]) -> "Media | None":
        """None for a chunk of text. The first referent is dropped if BOS has taken its place."""
        count = int(np.count_nonzero(tokens < 0))
        return cls(tokens, referents[-count:]) if count else None

    def layout(self) -> Layout:
        whole = Layout.of_text(self._tokens)
        for place, (projection, index) in self._referents.items():
            for ours, its in zip(whole, projection.layout, strict=True):
                ours[place] = its[index]
        return whole

    @functools.cached_property
    def inputs(self) -> Inputs:
        layout = self.layout()
        rows = {
            place: projection.row(index)
            for place, (projection, index) in self._referents.items()
            if layout.tokens[place] == EMBEDDED
        }
        return Inputs(layout.tokens, layout.positions(), rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"inputs": self.inputs}


def is_scorable(tokens: Integers) -> NDArray[np.bool_]:
    """For each token but a chunk's last: whether both it and the one that it predicts are text."""
    return (tokens[..., :-1] >= 0) & (tokens[..., 1:] >= 0)
