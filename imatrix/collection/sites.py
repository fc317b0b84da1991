"""Where workers run: on this machine, or on those of a cluster (cluster.py)."""

from collections.abc import Sequence
from typing import Protocol

from imatrix.collection.pool import Caller
from imatrix.collection.resources import Machine
from imatrix.engine.process import Remote


class Site(Protocol):
    machines: list[Machine]  # The smallest first, since what is decided there must suit all.

    def start(self, machine: int, count: int) -> Sequence[Caller]: ...

    def close(self) -> None: ...


class Local:
    def __init__(self, verbose: bool) -> None:
        self.machines, self._verbose = [Machine.here()], verbose

    def start(self, machine: int, count: int) -> list[Remote]:
        # Threads that spin while they wait would take the cores from those that multiply.
        quiet = {"OMP_WAIT_POLICY": "passive"}
        target = "imatrix.collection.worker:Worker"
        return [Remote(target, verbose=self._verbose, environment=quiet) for _ in range(count)]

    def close(self) -> None:
        """Its workers are all that it has, and their pool closes them."""
