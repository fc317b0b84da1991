import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from imatrix.errors import EngineError, ModelError
from imatrix.workers.process import Remote
from imatrix.workers.serving import report

TARGET = "tests.workers.test_process:Trouble"


class Trouble:
    def echo(self, value):
        os.write(1, b"noise from C\n")
        report("halfway")
        return value

    def collects_garbage(self):
        return gc.isenabled()

    def refuse(self):
        raise ModelError("no good")

    def bug(self):
        return {}["key"]

    def abort(self):
        from imatrix.engine.abi.library import llama

        llama.ggml_abort(b"file.c", 7, b"an assertion failed")

    def sleep(self):
        report("asleep")
        time.sleep(600)


def test_results_and_reports_arrive_whatever_c_prints():
    reports = []
    with Remote(TARGET, on_report=reports.append) as remote:
        assert remote.call(lambda it: it.echo([1, "two"])) == [1, "two"]
    assert reports == ["halfway"]


def test_garbage_is_collected_once_the_object_is_built():
    with Remote(TARGET) as remote:
        assert remote.call(lambda it: it.collects_garbage())


def test_large_arrays_arrive_whole_and_writable():
    values = np.random.default_rng(0).random((300, 301))
    sent = [values, values.T, values[::2], values[0], values.astype(np.float16)]
    with Remote(TARGET) as remote:
        returned = remote.call(lambda it: it.echo(sent))
    for array, expected in zip(returned, sent, strict=True):
        assert np.array_equal(array, expected)
        assert array.flags.writeable


def test_errors_arrive_as_imatrix_errors_and_the_worker_goes_on():
    with Remote(TARGET) as remote:
        with pytest.raises(ModelError, match="no good"):
            remote.call(lambda it: it.refuse())
        with pytest.raises(EngineError, match="KeyError"):
            remote.call(lambda it: it.bug())
        assert remote.call(lambda it: it.echo(1)) == 1


def test_an_abort_in_ggml_is_an_error_with_its_words():
    with Remote(TARGET) as remote, pytest.raises(EngineError, match="an assertion failed"):
        remote.call(lambda it: it.abort())


def test_a_killed_worker_is_an_error_not_a_hang():
    with Remote(TARGET, on_report=lambda _: os.kill(remote.pid, signal.SIGKILL)) as remote:
        with pytest.raises(EngineError, match="killed"):
            remote.call(lambda it: it.sleep())
        with pytest.raises(EngineError, match="killed"):
            remote.call(lambda it: it.echo(1))


def test_a_busy_worker_does_not_outlive_a_caller_that_is_killed():
    program = (
        "import os; from imatrix.workers.process import Remote\n"
        f"r = Remote({TARGET!r}, on_report=lambda _: print(r.pid, flush=True)); "
        "r.call(lambda it: it.sleep())"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
    assert not still_running([worker])


def still_running(processes, patience=30):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + patience
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(filter(alive, processes))
