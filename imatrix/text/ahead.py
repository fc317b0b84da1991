"""Reading ahead in what can be read only once."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
    """Takes `items` until their sizes fill `room`. Iterating gives them back, once.

    A failure to give an item is raised in its turn, as if nothing had been read ahead.
    """

    def __init__(self, items: Iterable[T], size: Callable[[T], int], room: int) -> None:
        self.items: deque[T] = deque()
        self._failure: Exception | None = None
        try:
            for item in items:
                self.items.append(item)
                if (room := room - size(item)) <= 0:
                    break
        except Exception as failure:
            self._failure = failure

    def __iter__(self) -> Iterator[T]:
        while self.items:
            yield self.items.popleft()
        if self._failure:
            raise self._failure


class Kept(Generic[T]):
    """Gives an iterator's items from the top each time. It holds those that have been taken."""

    def __init__(self, items: Iterator[T]) -> None:
        [self._top] = itertools.tee(items, 1)

    def __iter__(self) -> Iterator[T]:
        return copy.copy(self._top)
