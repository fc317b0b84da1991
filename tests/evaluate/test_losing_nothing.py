import json
import os
from dataclasses import replace

import pytest

from imatrix.errors import ModelError
from imatrix.stages.evaluate.run import evaluate
from imatrix.stages.evaluate.workspace import workspace
from imatrix.store.keys import Key
from tests.evaluate.results import SMALL
from tests.support import random_models as models


def stopping_after(chunks, seen):
    def progress(report):
        seen.append(report)
        if len(seen) == chunks:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("how", [{}, {"scratch_bytes": 70_000}, {"save_base": "base"}])
def test_an_interrupted_run_does_each_chunk_once(
    result, saved, dense_model, quantized, text_file, tmp_path, monkeypatch, how
):
    monkeypatch.chdir(tmp_path)
    options, seen = SMALL | how | {"files": text_file, "scratch_dir": tmp_path}, []
    for total in (3, 12):  # Within the base, and within the second model.
        with pytest.raises(KeyboardInterrupt):
            evaluate(dense_model, *quantized, progress=stopping_after(total, seen), **options)
        for path in [*tmp_path.glob("*/predictions-*"), *tmp_path.glob("*.partial")]:
            path.write_bytes(path.read_bytes() + b"a record that a kill cut short")
    found = evaluate(dense_model, *quantized, progress=seen.append, **options)
    assert replace(found, seconds=0) == replace(result, seconds=0)
    assert (len(seen), seen[-1].done, seen[-1].total) == (15, 3 * 64, 3 * 64)
    left = [path.read_bytes() for path in tmp_path.iterdir()]
    assert left == [saved.read_bytes()] * ("save_base" in how)


def test_a_model_that_has_changed_is_run_again(result, saved, quantized, tmp_path):
    model, options = tmp_path / "model.gguf", {"threads": 1, "scratch_dir": tmp_path}
    model.write_bytes(quantized[0].read_bytes())
    with pytest.raises(KeyboardInterrupt):
        evaluate(saved, model, progress=stopping_after(4, []), **options)
    model.write_bytes(quantized[1].read_bytes())
    assert evaluate(saved, model, **options).models[0].kld == result.models[1].kld


def test_a_row_comes_before_the_next_model_runs_and_failures_stop_no_other(
    result, saved, quantized, tmp_path
):
    def drop(tensors):
        del tensors["blk.0.attn_q.weight"]

    unloadable, events = models.dense(tmp_path / "unloadable.gguf", alter=drop), []
    names = quantized[0], unloadable, tmp_path / "absent.gguf", quantized[1]
    options = {"on_score": events.append, "progress": lambda _: events.append("chunk")}
    with pytest.raises(ModelError, match="unloadable") as raised:
        evaluate(saved, *names, threads=1, scratch_dir=tmp_path, **options)
    found = raised.value.evaluation
    first, second, third, fourth = found.models
    assert [first, fourth] == result.models and "does not exist" in third.error
    assert events == [found.base, *["chunk"] * 5, first, second, third, *["chunk"] * 5, fourth]


def test_the_command_prints_the_others_when_the_engine_dies(
    cli, result, saved, quantized, tmp_path
):
    fatal = models.dense(tmp_path / "fatal.gguf", settings={"block_count": 0})
    done = cli("evaluate", saved, fatal, quantized[0], "-t", 1, "--json", "--scratch-dir", tmp_path)
    first, second = json.loads(done.stdout)["models"]
    assert (done.returncode, first["kld"], second["kld"]) == (1, None, result.models[0].kld)
    assert "died" in first["error"] and "Traceback" not in done.stderr


def test_two_runs_share_no_folder_and_an_abandoned_one_goes(tmp_path):
    (old := tmp_path / f"evaluation-{'0' * 20}").mkdir()
    (mine := tmp_path / "evaluation-notes").mkdir()
    for folder in (old, mine):
        os.utime(folder, (0, 0))
    key = Key("test")
    with workspace(tmp_path, key, True) as one, workspace(tmp_path, key, True) as two:
        assert one.file(key).parent != two.file(key).parent
    assert list(tmp_path.iterdir()) == [mine]


@pytest.mark.parametrize("resume", [True, False])
def test_kept_chunks_are_dropped_on_request(tmp_path, resume):
    with pytest.raises(KeyboardInterrupt), workspace(tmp_path, Key("run"), True) as space:
        space.journal(Key("model"), 2).append(b"ab")
        raise KeyboardInterrupt
    with workspace(tmp_path, Key("run"), resume) as space:
        assert space.journal(Key("model"), 2).count == resume
