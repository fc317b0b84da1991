"""Ray nodes on loopback. Run as a script, this is one: it lives until its input is closed."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil


class Node:
    """A head, or with a head's address one more node. Its processes work in `folder`."""

    def __init__(self, folder, head=None, *, cpus=1, gpus=0):
        self.folder = folder
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__), head or "", str(cpus), str(gpus)],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address, self.id = self._process.stdout.readline().split()

    @property
    def alive(self):
        return self._process.poll() is None

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def kill(self):
        """As a power cut would."""
        if self.alive:
            processes = self.processes()
            self._process.kill()
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.communicate()


def _serve(head, cpus, gpus):
    from ray._private import node, parameter

    node.Node.start_api_server = lambda *args, **keywords: None  # See workers/ray_driver.py.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    settings = parameter.RayParams(
        gcs_address=head or None,
        node_ip_address="127.0.0.1",
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        resources={"TPU": 0},
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config={} if head else quick,
    )
    started = node.Node(settings, head=not head)
    print(started.gcs_address, started.node_id, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
