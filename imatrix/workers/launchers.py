"""Where workers are started: on this machine, or on those of a cluster (cluster.py)."""

from collections.abc import Sequence
from typing import Any, Protocol

from imatrix.options.run import Launch
from imatrix.workers.group import Handle
from imatrix.workers.machine import Machine
from imatrix.workers.process import Remote


class Launcher(Protocol):
    machines: list[Machine]  # The smallest first, since what is decided there must suit all.

    def start(self, target: str, machine: int, count: int) -> Sequence[Handle[Any]]: ...

    def close(self) -> None: ...


class Local:
    def __init__(self, launch: Launch) -> None:
        self.machines, self._launch = [Machine.here()], launch

    def start(self, target: str, machine: int, count: int) -> list[Remote[Any]]:
        # Threads that spin while they wait would take the cores from those that multiply.
        quiet = {"OMP_WAIT_POLICY": "passive"}
        return [Remote(target, self._launch, environment=quiet) for _ in range(count)]

    def close(self) -> None:
        """Its workers are all that it has, and their group closes them."""
