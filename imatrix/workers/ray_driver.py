"""An actor that holds a node's workers, and the driver that talks to such actors.

Three things here take Ray's private interface. A test fails if one of them goes.
"""

import dataclasses
import importlib.metadata
import pickle
import sys
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
import ray._private.node
import ray._private.services
import ray._private.state
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from imatrix.errors import EngineError, ImatrixError, MismatchError, ModelError
from imatrix.formats.model import read_model
from imatrix.options.run import Launch
from imatrix.workers.group import WorkerLost
from imatrix.workers.launchers import Local
from imatrix.workers.machine import Machine, threads_per_core
from imatrix.workers.messages import Call
from imatrix.workers.process import Remote

_MOST_CALLS = 1024  # Under way at once: more than an actor can have workers.
_RELEASE = 3  # Seconds for the resources of a run that has just ended to come back.


class Host:
    """The actor. Its workers end with it, as they do with any process that started them."""

    def __init__(self, name: str, launch: Launch) -> None:
        self._name = name
        self._local = Local(launch)
        self._workers: dict[int, Remote[Any]] = {}

    def answer(self, request: bytes) -> bytes:
        # Pickled here, as Ray would wrap our errors and make our arrays read-only.
        try:
            return pickle.dumps(pickle.loads(request)(self), pickle.HIGHEST_PROTOCOL)
        except ImatrixError as error:
            return pickle.dumps(type(error)(f"On {self._name}: {error}"))

    def inspect(self, version: str, fingerprints: Mapping[str, str]) -> tuple[Machine, int]:
        """The machine, and the threads of each of its cores."""
        here = importlib.metadata.version("imatrix")
        if here != version:
            raise MismatchError(f"imatrix is version {here}, not {version}; install that one.")
        for path, fingerprint in fingerprints.items():
            try:
                found = read_model(path).fingerprint
            except ModelError as error:
                raise ModelError(f"{error} Every node needs the model at this path.") from None
            if found != fingerprint:
                raise MismatchError(f"{path} is another model there; copy it again.")
        return self._local.machines[0], threads_per_core()

    def start(self, target: str, count: int) -> None:
        self._workers = dict(enumerate(self._local.start(target, 0, count)))

    def call(self, worker: int, call: Call) -> Any:
        return self._workers[worker].call(call)

    def dismiss(self, worker: int) -> None:
        self._workers.pop(worker).close()


@dataclasses.dataclass(frozen=True)
class _Node:
    id: str
    name: str
    cpus: int
    gpus: int


class Driver:
    """Until `connect`, it uses the connection that this process has."""

    def __init__(self) -> None:
        self._actors: list[tuple[str, Any]] = []
        self._waiting = ThreadPoolExecutor(_MOST_CALLS)

    def connect(self, address: str, verbose: bool) -> None:
        """For a process of our own: Ray changes its handlers, environment and process group."""
        settings: dict[str, Any] = {}
        try:
            if address == "local":
                # Without the dashboard, that server has nothing to do but ask three clouds'
                # metadata services where it is, and no setting leaves it out.
                ray._private.node.Node.start_api_server = lambda *args, **keywords: None  # type: ignore[method-assign]
                # On finding a TPU, Ray would ask a cloud's metadata service too.
                settings = {"include_dashboard": False, "resources": {"TPU": 0}}
                if sys.platform == "linux":
                    # There Ray has no reaper, and its agents would outlive a kill -9. It is kept,
                    # since it strikes as soon as its pipe closes.
                    self._reaper = ray._private.services.start_reaper(fate_share=False)
            ray.init(address, log_to_driver=verbose, **settings)
        except Exception as error:
            raise EngineError(f"Ray cannot use --ray {address}: {_cause(error)}") from None

    def start_actors(
        self, gpus: bool, per_gpu: bool, most: int | None, launch: Launch
    ) -> list[tuple[str, int, int]]:
        """Each takes `most` CPUs at most. Gives their names, CPUs and GPUs."""
        nodes = _free_nodes()
        if gpus and any(node.gpus for node in nodes):  # One placement must suit them all.
            nodes = [node for node in nodes if node.gpus]
        started = []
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
                self._actors.append((node.name, kind.remote(node.name, launch)))
                started.append((node.name, cpus, share))
        return started

    def ask(self, index: int, call: Call) -> Future[Any]:
        name, actor = self._actors[index]
        reference = actor.answer.remote(pickle.dumps(call, pickle.HIGHEST_PROTOCOL))
        return self._waiting.submit(_answer, reference, name)

    def close(self) -> None:
        for _, actor in self._actors:
            ray.kill(actor)
        self._waiting.shutdown(wait=False)


def _free_nodes() -> list[_Node]:
    deadline = time.monotonic() + _RELEASE
    while True:
        # The public function gives only their sum, and the state API needs the dashboard.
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


def _answer(reference: Any, name: str) -> Any:
    try:
        answer = pickle.loads(ray.get(reference))
    except RayError as error:
        if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
            cause = _cause(error)
            raise EngineError(f"imatrix cannot run on {name}: {cause}; install it there.") from None
        raise WorkerLost(f"Ray has lost {name}.") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].rstrip(".")
