"""Whole runs on kinds of devices that no machine at hand has, for which an RPC server stands in."""

import logging

import gguf
import pytest

import imatrix
import tests.support.rpc
from imatrix.pipeline import session
from imatrix.pipeline.session import Session
from imatrix.workers.launchers import Local
from scripts import gpu_check
from tests.pipeline import faulty
from tests.support import llama_tools, random_models as models
from tests.support.runs import QUICK, assert_same, smallest_budget

rpc_server = tests.support.rpc.rpc_server


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.moe(tmp_path_factory.mktemp("deep") / "deep.gguf", layers=4, experts=8)


@pytest.fixture(scope="module")
def expected(deep, text_file):
    return imatrix.collect(deep, text_file, chunks=4, device="none", **QUICK)


@pytest.fixture
def sent(monkeypatch, caplog):
    """The bytes of weights that each session's first worker has sent to its device."""
    caplog.set_level(logging.INFO)
    counts = []
    close = Session.close

    def ask_and_close(it):
        counts.extend(w.call(lambda worker: worker.bytes_sent()) for w in it.group.workers[:1])
        close(it)

    faulty.install(monkeypatch, "none")
    monkeypatch.setattr(Session, "close", ask_and_close)
    return counts


def multiplied_bytes(model):
    """But for the last experts' way down, on which no sum depends."""
    tensors = gguf.GGUFReader(model).tensors
    idle = "token_embd.weight", "output.weight", "blk.3.ffn_down_exps.weight"
    return sum(tensor.n_bytes for tensor in tensors if tensor.name not in idle)


def test_experts_that_do_not_fit_cross_the_bus_once(rpc_server, deep, text_file, expected, sent):
    with tests.support.rpc.inspector() as engine:
        free = engine.call(lambda it: it.free({"rpc": rpc_server}))["RPC0"]
    options = {"rpc": rpc_server, "device": "RPC0", "fit_target": free / 2**20 - 16}
    found = imatrix.collect(deep, text_file, chunks=4, batch_size=64, **options, **QUICK)
    assert sent == [pytest.approx(multiplied_bytes(deep), rel=0.01)]
    assert_same(found, expected, 1e-4)


def test_an_integrated_gpu_gets_windows_if_the_hosts_memory_is_short(
    rpc_server, deep, text_file, expected, sent, monkeypatch
):
    """The device has room for the whole model, but that room is the host's."""
    monkeypatch.setenv("FAULT", "integrated")
    monkeypatch.setenv("FAULTY_SERVER", rpc_server)
    options = {"rpc": rpc_server, "device": "RPC0", "chunks": 4, "batch_size": 64} | QUICK
    budget = smallest_budget(deep, text_file, **options)
    found = imatrix.collect(deep, text_file, max_memory=budget, **options)
    assert sent[-1] == pytest.approx(multiplied_bytes(deep), rel=0.01)
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("gpu", "guessed", "starts"), [(True, True, [1]), (False, False, [2]), (False, True, [1, 1])]
)
def test_workers_start_together_unless_a_gpu_is_expected(
    rpc_server, deep, text_file, expected, monkeypatch, gpu, guessed, starts
):
    counts = []
    start = Local.start

    def counted(it, target, machine, count):
        counts.append(count)
        return start(it, target, machine, count)

    monkeypatch.setattr(Local, "start", counted)
    monkeypatch.setattr(session, "expects_gpu", lambda options: guessed)
    options = QUICK | {"threads": 2, "rpc": rpc_server if gpu else ()}
    assert_same(imatrix.collect(deep, text_file, chunks=4, **options), expected, 1e-4)
    assert counts == starts


def test_other_rounding_that_changes_a_few_experts_keeps_batches_wide(
    tmp_path, text_file, monkeypatch, caplog
):
    model = models.moe(tmp_path / "m.gguf", width=64, layers=6, experts=32, weight_type="BF16")
    faulty.install(monkeypatch, "other kernels")
    imatrix.collect(model, text_file, chunks=2, ubatch_size=512, **QUICK | {"ctx_size": 256})
    assert "A batch holds one chunk" not in caplog.text


def test_the_gpu_check_has_quantized_files_judged_by_llama_cpp(
    rpc_server, text_file, tmp_path, monkeypatch
):
    """Not on the software driver, which takes half a minute to compile each file's shaders."""
    ours = gpu_check.ours
    monkeypatch.setattr(
        gpu_check, "ours", lambda *words: ours(*words, "--rpc", rpc_server, "-t", 1)
    )
    options = gpu_check.parse(["-c", "64", "--chunks", "4"])
    tools = {name: llama_tools.tool(name) for name in gpu_check.TOOLS}
    model = gpu_check.generate("dense", 1, tmp_path / "model.gguf")
    ladder = gpu_check.Ladder(model, text_file, tools, options)
    rows = [ladder.refine(), ladder.plan(), ladder.evaluate()]
    assert [row["Result"] for row in rows] == ["right"] * 3, rows
    ladder.stock_judged = 0, ladder.stock_judged[1] / 2
    assert ladder.evaluate()["Result"] == "WRONG"
