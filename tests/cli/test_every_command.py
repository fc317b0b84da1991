"""Every command in turn, each on what the ones before it have made."""

import json

import gguf
import pytest

from imatrix.cli import COMMANDS
from tests.support import random_models as models

TEXT = "-f text.txt -c 64 --chunks 2"


def test_each_takes_what_the_others_make(cli, text_file, tmp_path):
    model = models.dense(tmp_path / "m.gguf", width=96, layers=1, weight_type="BF16")
    (tmp_path / "text.txt").write_bytes(text_file.read_bytes()[:2000])
    used = set()

    def run(line):
        used.add(line.split()[0])
        done = cli(*line.split(), "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("doctor")["ok"]
    assert run(f"corpus -m m.gguf -o seen.txt {TEXT}")["tokens"] == 2 * 64
    for part in (1, 2):
        assert run(f"collect -m m.gguf {TEXT} --shard {part}/2 -o {part}.gguf")["chunks"] == 1
    assert run("merge 1.gguf 2.gguf -o sum.gguf")["chunks"] == 2
    assert run("convert sum.gguf -o sum.dat")["format"] == "dat"
    assert run("compare sum.gguf sum.dat")["max_distance"] < 1e-6
    assert run("inspect sum.gguf")["chunk_count"] == 2
    assert run("check sum.gguf -m m.gguf --type Q4_0")["ok"]

    plan = run(f"plan m.gguf -o recipe.txt --size 6bpw --no-check {TEXT}")
    rules = f"--type {plan['type']} --tensor-type-file recipe.txt"
    assert (
        run(f"quantize m.gguf -o planned.gguf --imatrix sum.gguf {rules}")["bytes"] == plan["bytes"]
    )
    run("quantize m.gguf -o standard.gguf --type Q4_0 --imatrix sum.gguf")
    run(f"quantize m.gguf -o refined.gguf --type Q4_0 --refine {TEXT}")
    standard, refined, planned = run(
        f"evaluate m.gguf standard.gguf refined.gguf planned.gguf {TEXT}"
    )["models"]
    assert 0 < planned["kld"] < standard["kld"] > refined["kld"] > 0

    test = "--test-file text.txt -c 64 --test-chunks 2"
    [released] = run(f"release m.gguf -o out --type Q4_0 --imatrix sum.gguf {test}")["models"]
    assert released["kld"] == pytest.approx(standard["kld"])
    assert len(gguf.GGUFReader(tmp_path / released["path"]).tensors) == len(
        gguf.GGUFReader(model).tensors
    )
    assert used == set(COMMANDS)
