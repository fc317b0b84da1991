import json
import re

import numpy as np
import pytest

import imatrix
from imatrix.engine.graph.record import WeightUse
from imatrix.engine.graph.routing import by_head
from imatrix.pipeline.accumulators import Squares
from imatrix.stages.collect import convergence
from tests.support import random_models as models
from tests.support.runs import QUICK, QUICK_FLAGS, assert_same, chunked_text


@pytest.mark.parametrize("chunks", [10, 160])
def test_the_estimate_is_the_true_error(chunks):
    random, names = np.random.default_rng(0), list(map(str, range(20)))
    uses = [WeightUse(name, "F32", False, False, (0,), ()) for name in names]
    sums = Squares(uses, dict.fromkeys(names, (256, 1, 1, 1)))
    entries = sums.entries
    for chunk in range(chunks):
        for use in uses:
            x = random.standard_normal((32, 256), np.float32)
            sums.add(use, x, by_head((256, 1, 1, 1), (256, 32, 1, 1)))
        sums.end_batch(chunk)
    true = np.mean([np.abs(entry.importance - 1) for entry in entries.values()])
    assert convergence.error(sums.stats()) == pytest.approx(true, 0.1)


def test_a_run_stops_at_the_same_point_however_it_is_divided(dense_model, tmp_path):
    text = chunked_text(tmp_path / "text.txt", [], 400)
    one = imatrix.collect(dense_model, text, until_converged=0.02, **QUICK)
    run = one.metadata["run"]
    assert (run["stopped"], run["error"] < 0.02) == ("converged", True)
    assert 8 < one.chunk_count < 400
    three = imatrix.collect(dense_model, text, until_converged=0.02, **QUICK | {"workers": 3})
    assert_same(three, one, 1e-12)


def test_a_run_goes_on_while_an_expert_is_unseen(tmp_path, caplog):
    def shun(tensors):
        tensors["token_embd.weight"][:, 0] = 50
        tensors["blk.0.ffn_gate_inp.weight"][3] = -100 * np.eye(1, 256)

    model, text = models.moe(tmp_path / "m.gguf", alter=shun), tmp_path / "text.txt"
    found = imatrix.collect(model, chunked_text(text, [], 20), until_converged=0.9, **QUICK)
    assert found["blk.0.ffn_up_exps.weight"].counts[3] == 0
    assert found.metadata["run"]["stopped"] == "end"
    assert "Coverage is thin" in caplog.text


def test_text_that_ends_first_is_told_how_much_more_it_takes(cli, dense_model, tmp_path):
    text = chunked_text(tmp_path / "text.txt", [], 6)
    flags = "-m", dense_model, "-f", text, "-o", tmp_path / "out.gguf", *QUICK_FLAGS
    done = cli("collect", "--until-converged", *flags, "--json")
    summary = json.loads(done.stdout)
    assert summary["stopped"] == "end"
    more = int(re.search(r"about (\d+) more chunks", done.stderr)[1])
    tolerance = summary["settings"]["until_converged"]
    assert 6 + more == pytest.approx(6 * (summary["error"] / tolerance) ** 2, abs=1)
    assert f"error {summary['error']:.1%}" in done.stderr
    given = cli("collect", *flags, "--json", "--until-converged", "0.5")
    assert json.loads(given.stdout)["settings"]["until_converged"] == 0.5


def test_a_run_that_the_limit_stops_does_not_blame_the_text(dense_model, text_file, caplog):
    imatrix.collect(dense_model, text_file, chunks=4, until_converged=0.001, **QUICK)
    assert "--chunks stopped the run" in caplog.text and "text ended" not in caplog.text
