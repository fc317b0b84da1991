"""Workers on the nodes of a Ray cluster.

Ray's driver runs in a process of its own. In the caller's, Ray would replace signal handlers,
change the environment, retry a connection for minutes, and exit if the cluster went away.
"""

import contextlib
import importlib.metadata
import importlib.util
import logging
import secrets
import socket
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from imatrix import interrupts
from imatrix.errors import EngineError, OptionError
from imatrix.formats.model import ModelHeader
from imatrix.options.collect import CollectOptions
from imatrix.options.run import Launch
from imatrix.workers.group import WorkerLost
from imatrix.workers.machine import Machine
from imatrix.workers.messages import Call
from imatrix.workers.process import Remote, first_done

if TYPE_CHECKING:
    from imatrix.workers.ray_driver import Driver, Host

R = TypeVar("R")

log = logging.getLogger(__name__)

# Seconds: for an address to accept a connection, for Ray to join, and for anything to start.
REACHING = 5
JOINING = 30
STARTING = 120
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes a cluster that is started here listen on loopback, and keeps Ray
    # from working out this machine's address by way of a public DNS server's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Else the working directory is uploaded.
}


class Cluster:
    """A `launchers.Launcher`, whose nodes all have `models`."""

    def __init__(self, models: Iterable[ModelHeader], options: CollectOptions) -> None:
        self._address = _checked(options.ray)
        self._driver: Remote[Driver] | Driver | None = None
        try:
            self._connect(options.verbose)
            self._inspect(models, self._start_actors(options))
        except BaseException:
            self.close()
            raise

    def start(self, target: str, machine: int, count: int) -> list["_Worker"]:
        actor = self._actors[machine]
        with contextlib.suppress(WorkerLost):  # The workers will tell their group.
            first_done([self.ask(actor, lambda host: host.start(target, count))]).result()
        return [_Worker(self, actor, index) for index in range(count)]

    def ask(self, actor: int, request: Callable[["Host"], R]) -> Future[R]:
        call = Call.of(request)
        if isinstance(self._driver, Remote):  # It answers with what the driver's future holds.
            answer: Future[Any] = self._driver.submit(lambda driver: driver.ask(actor, call))
            return answer
        assert self._driver
        return self._driver.ask(actor, call)

    def close(self) -> None:
        """Ray ends a driver's actors with it, and they their workers."""
        driver = self._driver
        self._driver = None
        if isinstance(driver, Remote):
            _kill_descendants(driver.pid)
        if driver:
            driver.close()

    def _connect(self, verbose: bool) -> None:
        address = self._address
        environment = dict(ENVIRONMENT)
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            from imatrix.workers.ray_driver import Driver

            self._driver = Driver()  # On the caller's connection, which may have a runtime_env.
            return
        if address == "local":  # Other users of this machine can reach loopback.
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        elif address != "auto":
            _reach(address)
        self._driver = remote = Remote["Driver"](
            "imatrix.workers.ray_driver:Driver",
            Launch(verbose),
            environment=environment,
            name=f"the connection to the Ray cluster at {address}",
        )
        seconds = STARTING if address == "local" else JOINING
        if not _within(seconds, joined := remote.submit(lambda it: it.connect(address, verbose))):
            raise EngineError(
                f"Ray did not connect to --ray {address} in {seconds} s; check that it is a "
                "cluster's head, and that this machine is one of its nodes."
            )
        joined.result()

    def _start_actors(self, options: CollectOptions) -> list[tuple[str, int, int]]:
        engine = options.engine
        driver = self._driver
        gpus = "none" not in engine.device and engine.n_gpu_layers != 0

        def start(it: "Driver") -> list[tuple[str, int, int]]:
            per_gpu = engine.split_mode == "none"
            return it.start_actors(gpus, per_gpu, options.threads, options.launch)

        assert driver
        if not (actors := driver.call(start) if isinstance(driver, Remote) else start(driver)):
            raise EngineError(
                f"The Ray cluster at {self._address} has no free CPU; add a node that has, or wait "
                "for its other jobs."
            )
        return actors

    def _inspect(self, models: Iterable[ModelHeader], actors: list[tuple[str, int, int]]) -> None:
        wanted = {str(model.paths[0].absolute()): model.fingerprint for model in models}
        version = importlib.metadata.version("imatrix")
        answers = [self.ask(i, lambda it: it.inspect(version, wanted)) for i in range(len(actors))]
        _within(STARTING, *answers)
        found = []
        for actor, ((name, cpus, gpus), answer) in enumerate(zip(actors, answers, strict=True)):
            if not answer.done() or isinstance(answer.exception(), WorkerLost):
                log.warning("Ray could not start anything on %s, which is left out.", name)
                continue
            (machine, threads) = answer.result()
            sharing = sum(a[0] == name for a in actors)
            # Ray counts each thread of a core as a CPU.
            cores = min(cpus, -(-machine.cores // (sharing * threads)))
            found.append((gpus, machine.memory, cores, actor))
        if not found:
            raise EngineError(f"No node of the Ray cluster at {self._address} answers; check it.")
        found.sort()
        self.machines = [Machine(cores, memory) for _, memory, cores, _ in found]
        self._actors = [actor for *_, actor in found]
        self.names = [name for name, *_ in actors]
        log.info(
            "Running on Ray with nodes: %d, cores: %d, GPUs: %d.",
            len({actors[actor][0] for actor in self._actors}),
            sum(machine.cores for machine in self.machines),
            sum(gpus for gpus, *_ in found),
        )


class _Worker:
    def __init__(self, cluster: Cluster, actor: int, index: int) -> None:
        self._cluster = cluster
        self._actor = actor
        self._index = index

    def submit(self, request: Callable[[Any], R]) -> Future[R]:
        call = Call.of(request)
        return self._cluster.ask(self._actor, lambda host: host.call(self._index, call))

    def close(self) -> None:
        self._cluster.ask(self._actor, lambda host: host.dismiss(self._index))

    def __str__(self) -> str:
        return self._cluster.names[self._actor]


def require_reachable(given: object) -> None:
    """For a run that will not connect until it has done other work."""
    address = _checked(given)
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if address not in ("local", "auto") and not is_connected:
        _reach(address)


def _checked(given: object) -> str:
    address = str(given).strip()
    if address not in ("local", "auto"):
        _host_and_port(address)
    if not importlib.util.find_spec("ray"):
        raise OptionError("--ray needs Ray; install it with: pip install 'ray>=2.61'")
    return address


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise OptionError(
        f"--ray takes local, auto or a head's HOST:PORT such as head:6379, not {address!r:.60}; "
        "run on one of the cluster's nodes."
    )


def _reach(address: str) -> None:
    try:
        socket.create_connection(_host_and_port(address), REACHING).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise EngineError(
            f"No Ray cluster answers at {address} ({cause}); start one with `ray start --head`, "
            "or use --ray local."
        ) from None


def _within(seconds: float, *futures: Future[Any]) -> bool:
    deadline = time.monotonic() + seconds
    while (late := wait(futures, 0.1).not_done) and time.monotonic() < deadline:
        interrupts.check()
    return not late


def _kill_descendants(pid: int) -> None:
    """A local cluster. Left to notice that its driver is gone, it would linger for seconds."""
    with contextlib.suppress(psutil.Error):
        driver = psutil.Process(pid)
        driver.suspend()  # So that it starts no more.
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
