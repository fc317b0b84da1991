"""Workers on the nodes of a Ray cluster.

Ray's driver runs in a process of its own. In the caller's, Ray would replace signal handlers,
change the environment, retry a connection for minutes, and exit if the cluster went away.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import logging
import pickle
import queue
import secrets
import socket
import sys
import threading
import time
import urllib.parse
from concurrent.futures import Future, wait
from typing import Any

import psutil

from imatrix.collection.options import Options
from imatrix.collection.pool import WorkerLost, first_done
from imatrix.collection.resources import Machine
from imatrix.collection.setup import Subject
from imatrix.engine.process import Remote
from imatrix.errors import EngineError, OptionError

log = logging.getLogger(__name__)

# Seconds: for an address to accept a connection, for Ray to join, and for anything to start.
REACHING, JOINING, STARTING = 5, 30, 120
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes a cluster that is started here listen on loopback, and keeps Ray
    # from working out this machine's address by way of a public DNS server's.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Else the working directory is uploaded.
}


class Cluster:
    """A `sites.Site`."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self._address = _checked(options.ray)
        self._requests: queue.SimpleQueue[tuple[Future[Any], int, bytes] | None]
        self._requests = queue.SimpleQueue()
        self._courier = threading.Thread(target=self._carry, daemon=True)
        self._driver: Remote | _Borrowed | None = None
        try:
            hired = self._hire(options)
            self._courier.start()
            self._inspect(subject, hired)
        except BaseException:
            self.close()
            raise

    def start(self, machine: int, count: int) -> list["_Worker"]:
        actor = self._actors[machine]
        started = self.ask(actor, "start", count)
        with contextlib.suppress(WorkerLost):  # The workers will tell their pool.
            first_done([started]).result()
        return [_Worker(self, actor, index) for index in range(count)]

    def ask(self, actor: int, method: str, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._requests.put((future, actor, pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)))
        return future

    def close(self) -> None:
        """Ray ends a driver's actors with it, and they their workers."""
        self._requests.put(None)
        driver, self._driver = self._driver, None
        if isinstance(driver, Remote):
            _kill_descendants(driver.pid)
            driver.close()
        if self._courier.is_alive():
            self._courier.join()
        if isinstance(driver, _Borrowed):
            driver.call("close")

    def _hire(self, options: Options) -> list[tuple[str, int, int]]:
        address, engine = self._address, options.engine
        gpus = "none" not in engine.device and engine.n_gpu_layers != 0
        request = ("hire", gpus, engine.split_mode == "none", options.threads)
        if _initialised():
            self._driver = _Borrowed(options.verbose)
            hired = self._driver.call(*request)
        else:
            environment = dict(ENVIRONMENT)
            if address == "local":  # Other users of this machine can reach loopback.
                environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            elif address != "auto":
                _reach(address)
            self._driver = Remote(
                "imatrix.collection.driver:Driver",
                *(address, options.verbose),
                verbose=options.verbose,
                environment=environment,
            )
            seconds = STARTING if address == "local" else JOINING
            if not _within(seconds, future := self._driver.submit(*request)):
                raise EngineError(
                    f"Ray did not connect to --ray {address} in {seconds} s; check that it is a "
                    "cluster's head, and that this machine is one of its nodes."
                )
            hired = future.result()
        if not hired:
            raise EngineError(
                f"The Ray cluster at {address} has no free CPU; add a node that has, or wait for "
                "its other jobs."
            )
        return list(hired)

    def _inspect(self, subject: Subject, hired: list[tuple[str, int, int]]) -> None:
        headers = filter(None, [subject.header, subject.draft])
        models = {str(header.paths[0].absolute()): header.fingerprint for header in headers}
        version = importlib.metadata.version("imatrix")
        answers = [self.ask(actor, "inspect", version, models) for actor in range(len(hired))]
        _within(STARTING, *answers)
        found = []
        for actor, ((name, cpus, gpus), answer) in enumerate(zip(hired, answers, strict=True)):
            if not answer.done() or isinstance(answer.exception(), WorkerLost):
                log.warning("Ray could not start anything on %s, which is left out.", name)
                continue
            machine, sharing = answer.result(), sum(other[0] == name for other in hired)
            # Ray counts the two threads of a core as two CPUs.
            found.append((gpus, machine.memory, min(cpus, -(-machine.cores // sharing)), actor))
        if not found:
            raise EngineError(f"No node of the Ray cluster at {self._address} answers; check it.")
        found.sort()
        self.machines = [Machine(cores, memory) for _, memory, cores, _ in found]
        self._actors = [actor for *_, actor in found]
        log.info(
            "Running on Ray with nodes: %d, cores: %d, GPUs: %d.",
            len({hired[actor][0] for actor in self._actors}),
            sum(machine.cores for machine in self.machines),
            sum(gpus for gpus, *_ in found),
        )

    def _carry(self) -> None:
        """Takes requests to the driver and answers back, since that serves one call at a time."""
        driver, tickets = self._driver, itertools.count()
        assert driver
        waiting: dict[int, Future[Any]] = {}
        while True:
            requests = []
            while not waiting or not self._requests.empty():
                if (item := self._requests.get()) is None:
                    return
                waiting[ticket := next(tickets)] = item[0]
                requests.append((ticket, *item[1:]))
            try:
                pickled = driver.call("exchange", requests)
                answers = {ticket: pickle.loads(answer) for ticket, answer in pickled.items()}
            except Exception as error:
                broken = EngineError(f"The Ray cluster at {self._address} is gone: {error}")
                answers = dict.fromkeys(waiting, broken)
            for ticket, answer in answers.items():
                future = waiting.pop(ticket)
                (future.set_exception if isinstance(answer, Exception) else future.set_result)(
                    answer
                )


class _Worker:
    def __init__(self, cluster: Cluster, actor: int, index: int) -> None:
        self._ask, self._index = functools.partial(cluster.ask, actor), index

    def submit(self, method: str, *args: Any) -> Future[Any]:
        return self._ask("call", self._index, method, args)

    def close(self) -> None:
        self._ask("dismiss", self._index)


class _Borrowed:
    """A driver in this process, whose owner has connected it, with a runtime_env perhaps."""

    def __init__(self, verbose: bool) -> None:
        from imatrix.collection.driver import Driver

        self._driver = Driver(None, verbose)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._driver, method)(*args)


def _initialised() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def _checked(given: object) -> str:
    address = str(given).strip()
    if address not in ("local", "auto"):
        _host_and_port(address)
    if not importlib.util.find_spec("ray"):
        raise OptionError("--ray needs Ray; install it with: pip install 'imatrix[ray]'")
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
    while (late := wait(futures, 0.5).not_done) and time.monotonic() < deadline:
        pass
    return not late


def _kill_descendants(pid: int) -> None:
    """A local cluster. Left to notice that its driver is gone, it would linger for seconds."""
    with contextlib.suppress(psutil.Error):
        driver = psutil.Process(pid)
        driver.suspend()  # So that it starts no more.
        for process in driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
