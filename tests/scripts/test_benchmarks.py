import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import imatrix
from scripts.benchmarks import gains
from scripts.benchmarks.__main__ import main, parse
from scripts.benchmarks.harness import Bench, summarize

# Makes a checkout whose sums and quantized tensors are each wrong in one place.
SPOILER = """
import os

def collect(*arguments, **options):
    result = _load("collect")(*arguments, **options)
    result["blk.0.attn_q.weight"].squares[0, 0] *= 1.001
    return result

def quantize(*arguments, **options):
    made = _load("quantize")(*arguments, **options)
    with open(made[0].outputs[0], "r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"spoilt")
    return made
"""


def test_a_ratio_is_the_median_of_those_within_each_round():
    ours = [{"seconds": seconds} for seconds in (1, 2, 10)]
    row = summarize([{"seconds": seconds} for seconds in (3, 8, 5)], ours)
    assert (row["seconds"], row["time_ratio"], row["ratio_range"]) == (5, 3, (0.5, 4))


def test_contenders_take_turns_and_begin_in_an_empty_folder(tmp_path):
    log = tmp_path / "log"

    def contender(name):
        code = f"open('output', 'x'); open({str(log)!r}, 'a').write({name!r})"
        return [[sys.executable, "-c", code]]

    bench = Bench(parse(["merge", "--rounds", "3"]), tmp_path)
    bench.race("case", {"imatrix": contender("a"), "other": contender("b")})
    assert log.read_text() == "abbaab"
    assert [row["contender"] for row in bench.rows] == ["imatrix", "other"]


def test_a_folder_that_is_no_checkout_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        parse(["merge", "--against", str(tmp_path)])
    assert "is no checkout of imatrix" in capsys.readouterr().err


def test_merging_races_the_peer(capsys):
    assert main(["merge", "--files", "2", "--layers", "1", "--rounds", "1"]) == 0
    assert "| 2 files of 5 MB | llama-imatrix |" in capsys.readouterr().out


def test_same_tells_what_another_checkout_does_differently(tmp_path, capsys):
    package = shutil.copytree(Path(imatrix.__file__).parent, tmp_path / "imatrix")
    with (package / "__init__.py").open("a") as file:
        file.write(SPOILER)
    assert main(["same", "dense", "--against", str(tmp_path), "--json"]) == 1
    [row] = json.loads(capsys.readouterr().out)["rows"]
    assert [key for key, value in row.items() if value is False] == ["sums", "Q4_0 tensors"]
    assert row["Q4_K_M header"] and row["Q4_K_M tensors"]


def test_a_share_has_the_error_that_resampling_the_pairs_gives():
    random = np.random.default_rng(0)
    theirs = random.lognormal(0, 0.5, 200)
    ours = theirs * random.normal(0.7, 0.2, 200)
    draws = random.integers(200, size=(4000, 200))
    spread = np.std(ours[draws].sum(axis=1) / theirs[draws].sum(axis=1))
    assert gains.share(ours, theirs) == pytest.approx((ours.sum() / theirs.sum(), spread), rel=0.05)


def test_the_scoreboard_judges_each_text_and_makes_nothing_twice(text_file, capsys, monkeypatch):
    small = ["--chunks", "8", "-c", "64", "--judged", "4", "--sums", "25", "-t", "1", "--json"]
    words = ["scoreboard", "dense", "--prose", str(text_file), "--types", "Q4_K_S", *small]
    assert main([*words, "--ways", "refined"]) == 0
    stock, ours, mean = rows = json.loads(capsys.readouterr().out)["rows"]
    assert (stock["contender"], ours["contender"]) == ("llama-quantize", "imatrix, refined")
    kinds = [ours[kind] for kind in ("prose", "code", "conversation")]
    assert mean["share"] == ours["share"] == pytest.approx(np.mean(kinds))
    assert ours["prose"] < 1
    monkeypatch.setattr(gains, "measure", None)
    monkeypatch.setattr(imatrix, "evaluate", None)
    assert main([*words, "--ways", "refined"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == rows
