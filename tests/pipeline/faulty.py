"""Workers whose engine has a fault that no build at hand has."""

import ctypes
import os

from imatrix.engine.abi import devices
from imatrix.engine.abi.context import Context
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.operations import Operations
from imatrix.engine.abi.tensor import at, op_name, sent
from imatrix.pipeline.sums import Sums
from imatrix.pipeline.worker import Worker
from imatrix.workers.launchers import Local


def install(monkeypatch, fault):
    start, target = Local.start, f"{__name__}:FaultyWorker"
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(Local, "start", lambda it, _, *rest: start(it, target, *rest))


class FaultyWorker(Worker):
    def __init__(self):
        super().__init__()
        fault, process = os.environ["FAULT"], Context.process
        if fault == "wrong":
            Operations.sqr = lambda ops, x: ops.scale(ops.mul(x, x), 1.001)
        if fault == "lacking":
            llama.ggml_backend_supports_op = lambda _, node: op_name(at(node).op) != "SUM_ROWS"
        if fault == "integrated":
            make_integrated(os.environ["FAULTY_SERVER"])
        if fault == "other kernels":  # For wide batches, as CUDA has.
            Sums._plan_steps = steps_by_width
        if fault == "mixing":  # A batch's sequences see each other's tokens.
            Context.process = lambda it, x, **how: process(it, x.T.reshape(x.shape), **how)

    def card(self):
        return self._residence._device.name

    def bytes_sent(self):
        return sent["bytes"]


def steps_by_width(sums, window, width):
    plan = sums._plans[width]
    backends = {use.kind: "blas" for use in plan.summed.values() if width > 1}
    return plan.steps(range(len(plan.nodes)), backends, {})


_patches = []  # C holds pointers to them.


def make_integrated(server):
    """Has a server's devices answer as an integrated GPU does, to llama.cpp's own code too.

    A device begins with its functions, of which the fourth gives its type and the fifth the rest.
    """
    typed = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    described = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    remote = [device for device in devices.available([server]) if device.backend == "RPC"]
    tables = [(ctypes.c_void_p * 5).from_address(device.handle) for device in remote]
    original = described(tables[0][4])

    def describe(device, address):
        original(device, address)
        properties = llama.ggml_backend_dev_props.from_address(address)
        properties.type = devices.INTEGRATED
        properties.caps.mmap_support = False

    _patches.extend([typed(lambda device: devices.INTEGRATED), described(describe)])
    for table in tables:
        table[3:5] = [ctypes.cast(patch, ctypes.c_void_p).value for patch in _patches]
