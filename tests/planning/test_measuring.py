import json

import pytest

import imatrix
from imatrix.calibration.checkpoint import Checkpoint
from imatrix.calibration.runner import ModelRunner
from scripts import random_models as models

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

    def saving(self, state):
        save(self, state)
        saves.append(state)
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


def test_the_work_for_each_layer_does_not_grow_with_the_depth(tmp_path, monkeypatch):
    replay, nodes = ModelRunner.replay, []

    def counting(self, chunks, window, trials):
        nodes[-1] += sum(len(trial.nodes) for trial in trials)
        return replay(self, chunks, window, trials)

    monkeypatch.setattr(ModelRunner, "replay", counting)
    for layers in (10, 20):
        nodes.append(0)
        model = models.dense(tmp_path / str(layers), width=32, layers=layers)
        imatrix.plan(model, None, "9bpw", **SMALL | {"chunks": 1})
    assert nodes[1] < 2.1 * nodes[0]
