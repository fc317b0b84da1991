"""The only code that knows Ray: an actor that hosts workers, and the driver that talks to it."""

import dataclasses
import importlib.metadata
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
import ray._private.node
import ray._private.services
import ray._private.state
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from imatrix.collection.pool import WorkerLost
from imatrix.collection.resources import Machine
from imatrix.collection.sites import Local
from imatrix.engine.process import Remote
from imatrix.errors import EngineError, ImatrixError, MismatchError, ModelError
from imatrix.formats.model import read_model

_MOST_CALLS = 1024  # Under way at once on one actor: more than it can have workers.
_POLL = 0.01  # Seconds. A new request waits for so long at most.
_RELEASE = 3  # Seconds for the resources of a run that has just ended to come back.
_reapers: list[object] = []  # Kept, since one strikes as soon as its pipe closes.


class Host:
    """The actor. Its workers end with it, as they do with any process that started them."""

    def __init__(self, name: str, verbose: bool) -> None:
        self._name, self._site = name, Local(verbose)
        self._workers: dict[int, Remote] = {}

    def answer(self, request: bytes) -> bytes:
        # Pickled here, as Ray would wrap our errors and make our arrays read-only.
        method, args = pickle.loads(request)
        try:
            return pickle.dumps(getattr(self, method)(*args), pickle.HIGHEST_PROTOCOL)
        except ImatrixError as error:
            return pickle.dumps(type(error)(f"On {self._name}: {error}"))

    def inspect(self, version: str, fingerprints: Mapping[str, str]) -> Machine:
        if (here := importlib.metadata.version("imatrix")) != version:
            raise MismatchError(f"imatrix is version {here}, not {version}; install that one.")
        for path, fingerprint in fingerprints.items():
            try:
                found = read_model(path).fingerprint
            except ModelError as error:
                raise ModelError(f"{error} Every node needs the model at this path.") from None
            if found != fingerprint:
                raise MismatchError(f"{path} is another model there; copy it again.")
        return self._site.machines[0]

    def start(self, count: int) -> None:
        self._workers = dict(enumerate(self._site.start(0, count)))

    def call(self, worker: int, method: str, args: Sequence[Any]) -> Any:
        return self._workers[worker].call(method, *args)

    def dismiss(self, worker: int) -> None:
        self._workers.pop(worker).close()


def connect(address: str, verbose: bool) -> None:
    """For a process of our own: Ray changes its handlers, environment and process group."""
    settings: dict[str, Any] = {}
    if address == "local":
        # Without the dashboard and usage statistics, that server has nothing to do but ask three
        # clouds' metadata services where it is, and no setting leaves it out.
        ray._private.node.Node.start_api_server = lambda *args, **keywords: None  # type: ignore[method-assign]
        # On finding a TPU, Ray would ask one of them too.
        settings = {"include_dashboard": False, "resources": {"TPU": 0}}
        if sys.platform == "linux":
            # Ray does without its reaper here, and then its agents outlive a kill -9.
            _reapers.append(ray._private.services.start_reaper(fate_share=False))
    ray.init(address, log_to_driver=verbose, **settings)


@dataclasses.dataclass(frozen=True)
class _Node:
    id: str
    name: str
    cpus: int
    gpus: int


class Driver:
    """Without an address, it uses the connection that this process has."""

    def __init__(self, address: str | None, verbose: bool) -> None:
        self._verbose = verbose
        self._actors: list[tuple[str, Any]] = []
        self._calls: dict[Any, tuple[int, str]] = {}
        if address:
            try:
                connect(address, verbose)
            except Exception as error:
                raise EngineError(f"Ray cannot use --ray {address}: {_cause(error)}") from None

    def hire(self, gpus: bool, per_gpu: bool, most: int | None) -> list[tuple[str, int, int]]:
        """Starts the actors, with `most` CPUs each at most. Gives their names, CPUs and GPUs."""
        nodes = _free_nodes()
        if gpus and any(node.gpus for node in nodes):  # One placement must suit them all.
            nodes = [node for node in nodes if node.gpus]
        hired = []
        for node in nodes:
            count = min(node.gpus, node.cpus) if gpus and per_gpu and node.gpus else 1
            cpus = min(node.cpus // count, most or node.cpus)
            share = min(node.gpus, 1 if per_gpu else node.gpus) if gpus else 0
            kind = ray.remote(Host).options(
                num_cpus=cpus,
                num_gpus=share,
                max_concurrency=_MOST_CALLS,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            )
            for _ in range(count):
                self._actors.append((node.name, kind.remote(node.name, self._verbose)))
                hired.append((node.name, cpus, share))
        return hired

    def exchange(self, requests: Sequence[tuple[int, int, bytes]]) -> dict[int, bytes]:
        """Sends (ticket, actor, request)s. Gives the answers that have come, by their tickets."""
        for ticket, index, request in requests:
            name, actor = self._actors[index]
            self._calls[actor.answer.remote(request)] = ticket, name
        answers = {}
        for reference in ray.wait(list(self._calls), timeout=_POLL)[0]:
            ticket, name = self._calls.pop(reference)
            try:
                answers[ticket] = ray.get(reference)
            except RayError as error:
                answers[ticket] = pickle.dumps(_translated(error, name))
        return answers

    def close(self) -> None:
        for _, actor in self._actors:
            ray.kill(actor)


def _free_nodes() -> list[_Node]:
    deadline = time.monotonic() + _RELEASE
    while True:
        free = ray._private.state.available_resources_per_node()  # type: ignore[no-untyped-call]
        alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes = [
            _Node(
                node["NodeID"],
                f"node {node['NodeName']} ({node['NodeID'][:8]})",
                *(int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU")),
            )
            for node in alive
        ]
        total = sum(int(node["Resources"].get("CPU", 0)) for node in alive)
        if sum(node.cpus for node in nodes) == total or time.monotonic() > deadline:
            return [node for node in nodes if node.cpus]
        time.sleep(0.1)


def _translated(error: RayError, name: str) -> ImatrixError:
    if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
        return EngineError(f"imatrix cannot run on {name}: {_cause(error)}; install it there.")
    return WorkerLost(f"Ray has lost {name}.")


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
