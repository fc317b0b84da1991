"""A command gets advice, and the command that follows it works without. Text has its own tests."""

import logging
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import imatrix
from imatrix.cli import app
from tests.collect.test_architectures import add_nextn
from tests.support import random_models as models

COLLECT = "collect -m m -o out -t 1 --matmul ggml --chunks 1"
EVALUATE = "evaluate m m -f text -t 1 --chunks 1"
QUANTIZE = "quantize m -o out --type Q4_0"
REFINE = f"{QUANTIZE} --refine --chunks 1 -c 64 -t 1"

# A command, a part of its advice, and the change to the command: OLD > NEW.
CASES = [
    (f"{COLLECT} -c 2 --ppl", "raise --ctx-size", "-c 2 > -c 3"),
    (f"{COLLECT} -m gpt2 -c 2048", "lower --ctx-size", "2048 > 16"),
    (f"{COLLECT} -m minilm -c 16 --ppl", "leave out --ppl", "--ppl > "),
    (f"{COLLECT} -m nextn -c 16 -md nextn", "use --nextn, not -md", "-md nextn > --nextn"),
    (f"{COLLECT} -c 16 -md m", "leave out -md", "-md m > "),
    (f"{COLLECT} -c 16 --shard 1/2 --until-converged", "give --chunks", "--until-converged > "),
    (f"{COLLECT} -f text --from-chunk 999", "lower that", "999 > 1"),
    (f"{COLLECT} -c 16 -o absent/out", "create it", "absent/out > present/out"),
    (f"{COLLECT} -c 16 -f text -o text", "choose another output", "-o text > -o other"),
    (f"{EVALUATE} --from-chunk 999", "lower --from-chunk", "999 > 1"),
    (f"{EVALUATE} --scratch-dir absent", "another --scratch-dir", "absent > present"),
    (f"{QUANTIZE} --chunks 1 -c 64", "add --refine", "-c 64 > -c 64 --refine"),
    (REFINE.replace("Q4_0", "F16"), "leave out --refine", "--refine --chunks 1 -c 64 > "),
    (f"{REFINE} --imatrix good", "leave one of them out", "--imatrix good > "),
    (f"{REFINE} --sums device", "--sums device needs a GPU", "--sums device > "),
    (QUANTIZE.replace("Q4_0", "Q2_K_S"), "an imatrix with --imatrix", "K_S > K_S --imatrix good"),
    (f"{QUANTIZE} --token-embedding-type iq1_s", "another type with --token-emb", "iq1_s > q8_0"),
    ("quantize q8 -o out --type Q4_0", "or --allow-requantize", "Q4_0 > Q4_0 --allow-requantize"),
    ("quantize huge -o out --type Q4_0", "with --tensor-type", "Q4_0 > Q4_0 --tensor-type _q=bf16"),
    ("quantize huge -o out --type F16", "with --type BF16", "F16 > BF16"),
    ("merge good nan -o out", "`imatrix check --fix`", "nan > mended"),
    (f"{QUANTIZE} --imatrix nan", "collect again", "nan > good"),
    ("inspect m", "`imatrix collect -m`", " m >  good"),
    ("convert good.dat -o out", "give the model with -m", "out > out -m m"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, text_file, gpt2, minilm):
    folder = tmp_path_factory.mktemp("advice")
    model = models.moe(folder / "m", layers=1, experts=2, used=1)
    layer = {"alter": add_nextn, "layers": 3, "settings": {"nextn_predict_layers": 1}}
    models.mla(folder / "nextn", **layer)
    models.dense(folder / "huge", layers=1, alter=lambda t: t["blk.0.attn_q.weight"].fill(1e9))
    shutil.copy(text_file, folder / "text")
    (folder / "gpt2").symlink_to(gpt2)
    (folder / "minilm").symlink_to(minilm)
    (folder / "present").mkdir()
    imatrix.quantize(model, folder / "q8", "Q8_0")
    matrix = imatrix.collect(model, chunks=1, output=folder / "good")
    matrix.save(folder / "good.dat")
    matrix["blk.0.attn_q.weight"].squares[0, 0] = np.nan
    matrix.save(folder / "nan")
    imatrix.fix(folder / "nan", model, folder / "mended")
    return folder


@pytest.mark.parametrize(("command", "advice", "change"), CASES, ids=[case[1] for case in CASES])
def test_following_the_advice_works(command, advice, change, folder, monkeypatch, caplog):
    def run(line):
        caplog.clear()
        done = CliRunner().invoke(app, line.split())
        return done.exit_code, f"{done.exception} {done.output} {caplog.text}"

    monkeypatch.chdir(folder)
    (folder / "out").unlink(missing_ok=True)
    caplog.set_level(logging.INFO)
    assert advice in run(command)[1]
    status, said = run(command.replace(*change.split(" > ")))
    assert status == 0 and advice not in said, said
