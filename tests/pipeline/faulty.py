"""Workers whose engine has a fault that no build at hand has."""

import os

from imatrix.engine.abi.context import Context
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.operations import Operations
from imatrix.engine.abi.tensor import at, op_name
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
        if fault == "mixing":  # A batch's sequences see each other's tokens.
            Context.process = lambda it, x, **how: process(it, x.T.reshape(x.shape), **how)
