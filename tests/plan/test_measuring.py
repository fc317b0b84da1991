import json

import numpy as np
import pytest

import imatrix
from imatrix.errors import ModelError
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.pipeline.effects import Predictions
from imatrix.pipeline.session import Session
from imatrix.stages.sensitivity import run
from imatrix.workers.launchers import Local
from imatrix.workers.process import Remote
from tests.support import random_models as models

SMALL = {"ctx_size": 32, "chunks": 2, "threads": 1, "check": False}


@pytest.mark.parametrize("name", ["token_embd", "blk.0.ffn_down", "blk.2.attn_v", "output"])
def test_a_tensors_cost_is_the_divergence_of_the_model_with_it_alone_quantized(
    measured, matrix, peer, quick, tmp_path, name
):
    model, file = measured
    rules = "--tensor-type", rf"^{name}\.weight=q3_k", "--tensor-type", ".=bf16"
    peer.run("quantize", "--imatrix", matrix, *rules, model, tmp_path / "out", "Q8_0")
    [score] = imatrix.evaluate(model, tmp_path / "out", **quick | {"chunks": 16}).models
    cost = json.loads(file.read_text())["standard"][f"{name}.weight"]["Q3_K"]
    assert 1 / 1.6 < cost / score.kld < 1.6  # Tensors differ by factors of ten to thousands.


def test_an_interrupted_measurement_goes_on_to_the_same_file(tmp_path, monkeypatch, caplog):
    model, save, saves = models.moe(tmp_path / "model", width=64), Checkpoint.save, []
    imatrix.plan(model, None, "8bpw", sensitivities=tmp_path / "whole", **SMALL)

    def saving(self):
        save(self)
        saves.append(self.state)
        if len(saves) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", saving)
    options = SMALL | {"sensitivities": tmp_path / "s"}
    with pytest.raises(KeyboardInterrupt):
        imatrix.plan(model, tmp_path / "recipe", "8bpw", **options)
    caplog.set_level("INFO")
    imatrix.plan(model, tmp_path / "recipe", "8bpw", resume=True, **options | {"threads": 2})
    assert "Resuming after" in caplog.text
    assert (tmp_path / "s").read_bytes() == (tmp_path / "whole").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"model", "whole", "s", "recipe"}


def test_the_nodes_handled_for_each_layer_do_not_grow_with_the_depth(tmp_path, monkeypatch):
    start, nodes = Local.start, []
    counting = "tests.plan.counting:Counting"
    monkeypatch.setattr(Local, "start", lambda self, _, *rest: start(self, counting, *rest))
    for layers in (10, 20):
        monkeypatch.setenv("COUNTS", str(counts := tmp_path / f"counts-{layers}"))
        model = models.dense(tmp_path / str(layers), width=32, layers=layers)
        imatrix.plan(model, None, "9bpw", **SMALL | {"chunks": 1})
        nodes.append(sum(map(int, counts.read_text().split())))
    assert nodes[0] < nodes[1] < 2.1 * nodes[0]


def test_a_model_that_overflows_only_under_a_probe_gets_no_plan(tmp_path):
    def on_the_edge(tensors):
        """Two columns cancel, but in Q4_0 they leave more than the F16 cache can hold."""
        tensors["token_embd.weight"][:, 1] = tensors["token_embd.weight"][:, 0]
        tensors["blk.0.attn_norm.weight"][:2] = 256
        for kind in "qkv":
            tensors[f"blk.0.attn_{kind}.weight"][:, :2] = 0
        tensors["blk.0.attn_v.weight"][0] = 0
        tensors["blk.0.attn_v.weight"][0, :2] = 4096, -4096

    model = models.dense(tmp_path / "model", width=32, layers=1, alter=on_the_edge)
    with pytest.raises(ModelError, match="NaN or infinity once some of its weights are quantized"):
        imatrix.plan(model, None, "9bpw", **SMALL)


def test_a_tensor_gets_no_type_that_its_inputs_overflow(tmp_path):
    def massive(tensors):
        for kind in ("gate", "up"):
            tensors[f"blk.7.ffn_{kind}.weight"][3] *= 300
        tensors["blk.7.ffn_down.weight"][:, 3] /= 300**2

    model = models.dense(tmp_path / "model", width=32, layers=8, alter=massive)
    imatrix.plan(model, None, "9bpw", sensitivities=tmp_path / "s", **SMALL)
    costs = json.loads((tmp_path / "s").read_text())["standard"]
    assert costs["blk.7.ffn_down.weight"].keys() == {"Q4_0", "Q5_0", "Q8_0", "IQ4_NL"}
    assert {"Q4_1", "Q5_1"} < costs["blk.7.ffn_up.weight"].keys()
    sound, ruined = (tmp_path / kind for kind in ("Q5_0", "Q5_1"))
    for path in (sound, ruined):
        imatrix.quantize(model, path, path.name)
    text = {"ctx_size": 32, "chunks": 2, "threads": 1}
    assert imatrix.evaluate(model, sound, **text).models[0].kld < 1
    with pytest.raises(ModelError, match="NaN"):
        imatrix.evaluate(model, ruined, **text)


def test_measuring_says_once_that_the_host_has_taken_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run, "_sampler", lambda how: Remote("tests.plan.counting:GivingUp", how))
    imatrix.plan(models.dense(tmp_path / "model", width=32), None, "9bpw", **SMALL)
    assert caplog.text.count("on the host, which is slower, since GPU0 is full.") == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_counts_but_a_masked_token_does_not(value):
    base, logits = np.random.default_rng(0).normal(size=(2, 4, 50)).astype(np.float32)
    p, q = (np.exp(x[:, 1:]) / np.exp(x[:, 1:]).sum(1, keepdims=True) for x in (base, logits))
    base[:, 0] = logits[:, 0] = -np.inf
    assert Predictions(base).divergence(logits) == pytest.approx(
        (p * np.log(p / q)).sum(1).mean(), rel=1e-4
    )
    logits[2, 7] = value
    assert not np.isfinite(Predictions(base).divergence(logits))


def test_a_model_is_planned_and_refined_with_its_nextn_layer_run(text_file, tmp_path):
    def add_nextn(tensors):
        random = np.random.default_rng(0)
        for name, shape in {"eh_proj": (32, 64), "enorm": (32,), "hnorm": (32,)}.items():
            tensors[f"blk.1.nextn.{name}.weight"] = models.random_weights(random, shape)

    settings = {"nextn_predict_layers": 1}
    model = models.mla(tmp_path / "model", width=32, alter=add_nextn, settings=settings)
    options = SMALL | {"ctx_size": 64, "files": text_file, "sensitivities": tmp_path / "s"}
    plan = imatrix.plan(model, None, "7bpw", nextn=True, **options)
    assert plan.predicted_kld > 0 and plan.types["blk.1.nextn.eh_proj.weight"] != "F32"
    costs = json.loads((tmp_path / "s").read_text())["standard"]
    assert costs["blk.0.attn_output.weight"]["Q4_0"] > 0  # A cost of 0 would get the worst type.
    assert not [name for name in costs if name.startswith("blk.1.")]
    for refine in (False, True):
        made = imatrix.quantize(
            model, tmp_path / f"{refine}", size="7bpw", nextn=True, refine=refine, **options
        )
        assert 6.9 < made.bits_per_weight <= 7
    assert "blk.1.nextn.eh_proj.weight" in made.refinement.refined


def test_a_probe_that_reuses_the_originals_results_has_the_effect_of_a_whole_run(
    tmp_path, monkeypatch
):
    model = models.mla(tmp_path / "model", width=32)
    imatrix.plan(model, None, "9bpw", sensitivities=tmp_path / "quick", **SMALL)
    start = Local.start
    monkeypatch.setattr(
        Local, "start", lambda it, _, *a: start(it, "tests.plan.counting:Whole", *a)
    )
    imatrix.plan(model, None, "9bpw", sensitivities=tmp_path / "whole", **SMALL)
    quick, whole = (json.loads((tmp_path / n).read_text())["standard"] for n in ("quick", "whole"))
    for name, costs in whole.items():
        assert quick[name] == pytest.approx(costs, rel=0.01), name


def test_a_tensor_that_is_unlike_its_kind_gets_costs_of_its_own(tmp_path):
    def outlier(tensors):
        """A column far larger than the rest, which 8 bits round away."""
        tensors["blk.3.ffn_norm.weight"][5] = 3000
        for kind in ("gate", "up"):
            tensors[f"blk.3.ffn_{kind}.weight"][:, 5] = 0

    model = models.dense(tmp_path / "model", width=32, layers=7, alter=outlier)
    imatrix.plan(model, None, "9bpw", sensitivities=tmp_path / "s", **SMALL)
    costs = json.loads((tmp_path / "s").read_text())["standard"]
    usual, odd = (costs[f"blk.{layer}.ffn_up.weight"] for layer in (1, 3))
    assert usual["Q8_0"] < usual["Q4_0"] / 50  # Steps 16 times as fine.
    assert odd["Q8_0"] > odd["Q4_0"] / 2


def test_collecting_goes_on_from_the_chunks_that_were_measured(text_file, tmp_path, monkeypatch):
    model, run, tasks = models.moe(tmp_path / "model", width=32, layers=1), Session.run, []
    text = {"files": text_file, "ctx_size": 16, "chunks": 18, "threads": 1}
    matrix = imatrix.collect(model, process_output=True, matmul="narrow", **text)
    monkeypatch.setattr(
        Session, "run", lambda it, given: run(it, (tasks.append(t) or t for t in given))
    )
    job = {"size": "7bpw", "check": False, "sensitivities": tmp_path / "s"}
    imatrix.quantize(model, tmp_path / "shared", **job, **text)
    assert [chunk.number for task in tasks for chunk in task.chunks] == [16, 17]
    imatrix.quantize(model, tmp_path / "apart", imatrix=matrix, **job)
    assert (tmp_path / "shared").read_bytes() == (tmp_path / "apart").read_bytes()
