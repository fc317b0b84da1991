"""Where workers are started: on this machine, or on those of a cluster (cluster.py)."""

from collections.abc import Callable, Sequence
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
    def __init__(
        self,
        launch: Launch,
        spinning: bool = False,
        on_report: Callable[[Any], None] = lambda value: None,
    ) -> None:
        """Threads that are `spinning` while they wait take the cores from any that multiply."""
        self.machines = [Machine.here()]
        self._launch = launch
        self._on_report = on_report
        self._environment = {} if spinning else {"OMP_WAIT_POLICY": "passive"}

    def start(self, target: str, machine: int, count: int) -> list[Remote[Any]]:
        return [
            Remote(target, self._launch, on_report=self._on_report, environment=self._environment)
            for _ in range(count)
        ]

    def close(self) -> None:
        """Its workers are all that it has, and their group closes them."""
