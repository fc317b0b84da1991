import dataclasses
import math
import random

import gguf
import pytest

import imatrix
from imatrix import families
from imatrix.errors import EngineError, OptionError
from imatrix.formats.model import read_model
from imatrix.options.run import RunOptions
from imatrix.stages.allocate import pace
from imatrix.stages.allocate.pace import Pace
from tests.support import random_models as models


@pytest.fixture
def clock(monkeypatch):
    """The seconds for a byte of each type, which a test can set as if it had been measured."""
    rates = dict.fromkeys((*families.ALL, "BF16"), 1.0)
    monkeypatch.setattr(pace, "_timed", lambda *_: ("a CPU", rates))
    return rates


def seconds(path, rates):
    tensors = gguf.GGUFReader(path).tensors
    multiplied = (tensor for tensor in tensors if tensor.name != "token_embd.weight")
    return sum(t.n_bytes * rates.get(t.tensor_type.name, rates["Q8_0"]) for t in multiplied)


def test_a_plan_keeps_up_with_the_mixture_and_still_beats_it(
    measured, matrix, clock, peer, tmp_path
):
    model, file = measured
    clock.update({kind: 2.0 for kind in families.ALL if kind not in ("Q2_K", "Q4_K", "Q6_K")})
    options = {"sensitivities": file, "imatrix": matrix, "only_types": "K-quants,IQ4_XS"}
    free = imatrix.plan(model, None, "Q4_K_M", **options)
    plan = imatrix.quantize(model, tmp_path / "ours", as_fast_as="Q4_K_M", **options).plan
    peer.run("quantize", "--imatrix", matrix, model, tmp_path / "stock", "Q4_K_M")
    ratio = seconds(tmp_path / "stock", clock) / seconds(tmp_path / "ours", clock)
    assert free.speed.ratio < 0.9 and ratio > 0.99
    assert plan.speed == (pytest.approx(ratio), "Q4_K_M", "a CPU")
    assert plan.check.kld < plan.check.stock_kld


def test_a_speed_that_cannot_be_reached_is_refused_before_measuring(measured, clock, tmp_path):
    with pytest.raises(OptionError, match=r"as fast as Q4_0 in 9bpw with these types.* 5\d% "):
        imatrix.plan(measured[0], tmp_path / "r", "9bpw", as_fast_as="Q4_0", only_types="Q8_0")
    assert not list(tmp_path.iterdir())


def test_no_clock_changes_a_plan_for_no_speed(measured, clock, monkeypatch, caplog):
    def planned():
        return imatrix.plan(measured[0], None, "3.5bpw", sensitivities=measured[1])

    def broken(*_):
        raise EngineError("no device")

    first = planned()
    draw = random.Random(0)
    clock.update({kind: draw.uniform(0.1, 10) for kind in clock})
    second = planned()
    monkeypatch.setattr(pace, "_timed", broken)
    third = planned()
    assert first.types == second.types == third.types
    assert first.speed != second.speed and third.speed is None and "not known" in caplog.text


def test_a_weight_counts_by_its_use(tmp_path):
    def used(path):
        model = read_model(path)
        one = Pace(model, "", {"Q8_0": 1})
        return {name.removesuffix(".weight"): one.time(name, "Q8_0", 8) for name in model.tensors}

    routed = used(models.moe(tmp_path / "moe.gguf", width=64, experts=8, used=2))
    assert [routed[name] for name in ("token_embd", "output", "blk.0.ffn_up_exps")] == [0, 8, 2]
    assert used(models.dense(tmp_path / "tied.gguf", width=64, tied=True))["token_embd"] == 8


def test_the_engine_times_every_type_once_for_the_machine(dense_model):
    model = read_model(dense_model)
    options = RunOptions(threads=1)
    # Being verbose, the second takes a new worker.
    first, second = (Pace.here(model, dataclasses.replace(options, verbose=v)) for v in (0, 1))
    times = [first.time("output.weight", kind, 1) for kind in families.ALL]
    assert times == [second.time("output.weight", kind, 1) for kind in families.ALL]
    assert len(set(times)) == len(times) and all(0 < time < math.inf for time in times)
