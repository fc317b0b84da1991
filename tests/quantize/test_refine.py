import collections
import json
import re
import shutil

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.encode.jobs import FAILED, FEW_ROWS, NO_BLOCKS, NO_INPUT
from imatrix.encode.writer import Writer
from imatrix.errors import ModelError, OptionError, OutputError
from imatrix.pipeline.drivers import ReplayDriver
from imatrix.pipeline.session import Session
from imatrix.stages.evaluate.run import evaluate
from imatrix.workflows.quantize import quantize
from tests.collect.test_architectures import add_nextn
from tests.support import random_models as models
from tests.support.runs import chunked_text, poison
from tests.support.text import write_text

QUICK = {"refine": True, "ctx_size": 64, "chunks": 10, "threads": 1}
EMBEDDINGS = "token_embd.weight"


def contents(path):
    """Each tensor's bytes as the gguf package reads them, a row for each of its matrices."""
    return {
        tensor.name: np.array(tensor.data).reshape(int(np.prod(tensor.shape[2:])), -1)
        for tensor in gguf.GGUFReader(path).tensors
    }


def weights(path, names):
    """As the gguf package decodes them."""
    tensors = (tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name in names)
    return {t.name: gguf.dequantize(t.data, t.tensor_type).astype(float).ravel() for t in tensors}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def header(path):
    return path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def watch_jobs(monkeypatch):
    """A list that gets every job that a Writer is given."""
    seen, start = [], Writer.start
    monkeypatch.setattr(Writer, "start", lambda it, jobs: seen.extend(jobs) or start(it, jobs))
    return seen


def listing(path):
    """The header's keys, and its tensors in their order."""
    reader = gguf.GGUFReader(path)
    keys = {name: f.contents() for name, f in reader.fields.items() if name != "GGUF.kv_count"}
    return keys | {"": [(t.name, t.tensor_type, t.shape.tolist()) for t in reader.tensors]}


def standard(model, output, kind, text, chunks=10, **options):
    """With the imatrix of the same chunks, whose path through llama.cpp is tested elsewhere."""
    same = {"ctx_size": 64, "chunks": chunks, "threads": 1, "matmul": "narrow"}
    matrix = imatrix.collect(model, text, process_output=True, **same)
    entries = len(matrix)
    del matrix.entries["output.weight"]
    quantize(model, output, kind, imatrix=matrix, **options)
    return entries


@pytest.mark.parametrize(
    ("model", "kind"), [("dense_model", "Q3_K_M"), ("moe_model", "Q4_0"), ("mla_model", "IQ4_NL")]
)
def test_a_refined_model_has_the_standard_layout_and_is_closer_to_its_source(
    request, text_file, tmp_path, caplog, model, kind
):
    model, ours, theirs = request.getfixturevalue(model), tmp_path / "ours", tmp_path / "theirs"
    result = quantize(model, ours, kind, files=text_file, **QUICK | {"chunks": 32})
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]
    entries = standard(model, theirs, kind, text_file, chunks=32)
    # The head has an entry only in ours.
    found, expected = listing(ours), listing(theirs)
    assert found.pop("quantize.refined.run") and found.pop("quantize.refined.build")
    assert found == expected | {"quantize.imatrix.entries_count": entries}

    a, b = contents(ours), contents(theirs)
    converted = {choice.name for choice in result.tensors if choice.converted}
    changed = {name for name in a if not np.array_equal(a[name], b[name])}
    assert changed == set(result.refinement.refined) == converted - {EMBEDDINGS}
    assert result.refinement.standard[EMBEDDINGS] == {NO_INPUT: 1}

    judged = evaluate(model, theirs, ours, files=text_file, from_chunk=100, chunks=16, ctx_size=64)
    assert judged.differences[0].kld < 0 and not judged.differences[0].within_noise
    assert f"{ours} records text.txt as its calibration text" in caplog.text


@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ3_S"])
def test_neurons_that_only_another_language_wakes_are_not_ruined(tmp_path, kind):
    def sleepy(tensors):
        """Three in five neurons fire only on bytes above 127."""
        tensors["token_embd.weight"][:, 0] = np.where(np.arange(512) // 128 == 1, 4, -4)
        quiet = np.arange(models.FEED_FORWARD) >= 0.4 * models.FEED_FORWARD
        tensors["blk.0.ffn_norm.weight"][0] = 1
        tensors["blk.0.ffn_gate.weight"][quiet, 0] = 3
        tensors["blk.0.ffn_up.weight"][quiet] *= 0.1

    model = models.dense(tmp_path / "model", layers=1, weight_type="BF16", alter=sleepy)
    text, ours, theirs = tmp_path / "text", tmp_path / "ours", tmp_path / "theirs"
    text.write_text("The quick brown fox jumps over the lazy dog, and naps in the sun. " * 20)
    result = quantize(model, ours, kind, files=text, **QUICK)
    assert "blk.0.ffn_down.weight" in result.refinement.refined
    standard(model, theirs, kind, text)
    russian = "Съешь же ещё этих мягких французских булок, да выпей чаю. " * 5
    before, after = evaluate(model, theirs, ours, texts=[russian], ctx_size=64, threads=1).models
    assert after.kld < 1.5 * before.kld


def test_an_expert_that_only_another_language_makes_loud_is_not_ruined(text_file, tmp_path):
    def sleepy(tensors):
        """On ASCII, the feed-forward block's result is far smaller than the error before it."""
        tensors["token_embd.weight"][:, 0] = np.where(np.arange(512) // 128 == 1, 4, -4)
        tensors["blk.0.ffn_norm.weight"][0] = 1
        tensors["blk.0.ffn_gate_exps.weight"][:, :, 0] = 2.5
        tensors["blk.0.ffn_up_exps.weight"] *= 0.1

    model = models.moe(tmp_path / "model", layers=1, experts=2, alter=sleepy)
    text, ours, theirs = tmp_path / "text", tmp_path / "ours", tmp_path / "theirs"
    text.write_bytes(text_file.read_text("utf-8").encode("ascii", "ignore"))
    quantize(model, ours, "Q4_0", files=text, **QUICK)
    standard(model, theirs, "Q4_0", text)
    russian = "Съешь же ещё этих мягких французских булок, да выпей чаю. " * 5
    before, after = evaluate(model, theirs, ours, texts=[russian], ctx_size=64, threads=1).models
    assert after.kld < 1.5 * before.kld


def watch_inputs(monkeypatch):
    """By the first weight of each job: the others, and each matrix's count and column sums."""
    seen, start = {}, Writer.start

    def watching(self, jobs):
        for job in (job for job in jobs if job.rounding):
            first, *others = (conversion.source for conversion in job.conversions)
            inputs = job.rounding.inputs
            matrices = range(first.matrices)
            squares = [
                sum((x.values() ** 2).sum(0) for x, _ in inputs.batches(m)) for m in matrices
            ]
            counts = list(map(inputs.count, matrices))
            seen[first.name] = [other.name for other in others], counts, squares
        return start(self, jobs)

    monkeypatch.setattr(Writer, "start", watching)
    return seen


def test_what_ends_a_block_is_fitted_in_the_quantized_model_and_the_rest_in_the_original(
    mla_model, text_file, tmp_path, monkeypatch
):
    seen = watch_inputs(monkeypatch)
    quantize(mla_model, tmp_path / "out", "Q2_K", pure=True, files=text_file, **QUICK)
    assert seen["blk.1.ffn_gate_exps.weight"][0] == ["blk.1.ffn_up_exps.weight"]

    def inputs(model):
        """Each matrix's count and column sums, in which a first token's row counts 16 times."""
        counts, squares = collections.defaultdict(dict), collections.defaultdict(dict)
        options = {"ctx_size": 64, "chunks": 10, "process_output": True, "matmul": "blas"}
        for batch in imatrix.activations(model, text_file, **options):
            for row, matrix, position in zip(batch.rows, batch.matrix, batch.position, strict=True):
                counts[batch.name][matrix] = counts[batch.name].get(matrix, 0) + 1
                before = squares[batch.name].get(matrix, 0)
                squares[batch.name][matrix] = before + row**2 * (1 if position else 16)
        return [{n: [m[k] for k in sorted(m)] for n, m in d.items()} for d in (counts, squares)]

    original, quantized = inputs(mla_model), inputs(tmp_path / "out")
    shifted = "blk.1.attn_output", "blk.1.ffn_down_shexp", "output"
    for name in ("blk.1.attn_k_b", "blk.1.attn_v_b", "blk.1.ffn_gate_exps", *shifted):
        own, other = (quantized, original) if name in shifted else (original, quantized)
        _, counts, squares = seen[name := f"{name}.weight"]
        near, far = (np.abs(np.subtract(squares, m[1][name])).sum() for m in (own, other))
        assert near < far / 5, name
        np.testing.assert_allclose(counts, own[0][name], atol=2)


def test_the_first_token_stays_right_where_it_has_massive_activations(smollm2, tmp_path):
    """All tokens attend to it, and its inputs are thousands of times as long as theirs."""
    quantize(smollm2, tmp_path / "cut", "COPY", prune_layers=range(13, 30))
    options = {"ctx_size": 128, "chunks": 8, "threads": 1, "token_embedding_type": "bf16"}
    quantize(tmp_path / "cut", tmp_path / "out", "Q4_0", refine=True, **options)

    def rows(model):
        batches = imatrix.activations(model, ctx_size=128, from_chunk=20, chunks=4, threads=1)
        return np.stack([each.rows for each in batches if each.name == "blk.12.attn_q.weight"])

    original, ours = rows(tmp_path / "cut"), rows(tmp_path / "out")
    errors = np.linalg.norm(ours - original, axis=2) / np.linalg.norm(original, axis=2)
    assert errors[:, 0].mean() < 0.9 * np.median(errors)  # Unless it counts more, it has 1.2.


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_later_layers_make_up_for_the_error_of_earlier_ones(text_file, tmp_path, model):
    """In 8 bits they add next to no error of their own, so all that is gained is made up for."""
    model, coarse = getattr(models, model)(tmp_path / "model"), {"token_embedding_type": "q4_0"}
    quantize(model, tmp_path / "ours", "Q8_0", files=text_file, **coarse, **QUICK | {"chunks": 48})
    quantize(model, tmp_path / "theirs", "Q8_0", **coarse)
    held_out = {"files": text_file, "from_chunk": 100, "chunks": 16, "ctx_size": 64, "threads": 1}
    theirs, ours = evaluate(model, tmp_path / "theirs", tmp_path / "ours", **held_out).models
    assert ours.kld < 0.7 * theirs.kld


def test_the_bytes_depend_on_neither_workers_nor_threads_nor_memory(moe_model, text_file, tmp_path):
    def made(**options):
        options = QUICK | {"chunks": 20} | options
        quantize(moe_model, tmp_path / "out", "Q4_0", files=text_file, **options)
        return (tmp_path / "out").read_bytes()

    with pytest.raises(OptionError, match="smallest --max-memory") as refusal:
        made(max_memory="1M", threads=3)
    first = made()
    assert made(workers=3, threads=3) == first
    assert made(threads=3, max_memory=re.search(r"works is (\w+)", str(refusal.value))[1]) == first


def test_what_cannot_be_refined_keeps_its_standard_bytes_and_is_counted(text_file, tmp_path):
    def silence(tensors):
        tensors["blk.1.attn_v.weight"][:] = 0  # So all that attn_output takes is zero.

    model = models.moe(tmp_path / "model", experts=16, alter=silence)
    ours, theirs, rule = tmp_path / "ours", tmp_path / "theirs", {"attn_k": "f16"}
    result = quantize(model, ours, "Q4_0", files=text_file, tensor_type=rule, **QUICK)
    standard(model, theirs, "Q4_0", text_file, tensor_type=rule)
    a, b, kept = contents(ours), contents(theirs), result.refinement.standard
    assert kept["blk.0.attn_k.weight"] == {NO_BLOCKS: 1}
    assert kept["blk.1.attn_output.weight"] == {FAILED: 1}
    assert 0 < kept["blk.0.ffn_down_exps.weight"][FEW_ROWS] < 16
    for name, reasons in kept.items():
        assert (a[name] == b[name]).all(axis=1).sum() == sum(reasons.values()), name


def test_a_split_model_stays_split_with_llama_quantizes_tensors_in_each_part(
    peer, dense_model, text_file, tmp_path
):
    peer.run("split", "--split-max-tensors", 8, dense_model, tmp_path / "in")
    first = min(tmp_path.glob("in-*"))
    peer.run("quantize", "--keep-split", first, tmp_path / "theirs.gguf", "Q5_K_M")
    options = {"files": text_file, **QUICK}
    parts = quantize(first, tmp_path / "ours.gguf", "Q5_K_M", keep_split=True, **options).outputs
    theirs = sorted(tmp_path.glob("theirs-*"))
    assert len(parts) == 3
    assert list(map(header, parts[1:])) == list(map(header, theirs[1:]))
    quantize(first, tmp_path / "whole.gguf", "Q5_K_M", **options)
    joined = {name: data for part in parts for name, data in contents(part).items()}
    np.testing.assert_equal(joined, contents(tmp_path / "whole.gguf"))
    peer.run("perplexity", "-m", parts[0], "-f", text_file, "-c", 64, "--chunks", 1)


def test_a_type_that_demands_an_imatrix_needs_none_and_a_tied_head_is_refined(text_file, tmp_path):
    model = models.dense(tmp_path / "model", layers=1, tied=True, weight_type="BF16")
    result = quantize(model, tmp_path / "out", "Q2_K_S", files=text_file, **QUICK)
    assert EMBEDDINGS in result.refinement.refined and not result.refinement.standard


@pytest.mark.parametrize(
    "name",
    ["qwen3-dense", "gpt-oss-moe", "deepseek2-moe", "mamba2-dense", "qwen3next-moe",
     "llada-dense", "hrm_text-dense", "minilm", "t5"],
)  # fmt: skip
def test_a_model_of_each_kind_refines_and_then_runs(request, zoo, tmp_path, name):
    source = zoo.get(name) or request.getfixturevalue(name)
    text, output = write_text(tmp_path / "text.txt", 4000), tmp_path / "out.gguf"
    # The embeddings' error would be the same on both sides. Two layers of a real model are enough.
    rest = {"tensor_type": "embd=f16" if name in zoo else r"blk\.[1-4]\.|embd=f16"}
    result = quantize(source, output, "Q4_0", files=text, **QUICK | {"chunks": 4} | rest)
    plain = tmp_path / "plain.gguf"
    quantize(source, plain, "Q4_0", **rest)
    running = {"ctx_size": 64, "chunks": 4, "threads": 1, "matmul": "ggml", "process_output": True}
    before, after, rounded = (imatrix.collect(m, text, **running) for m in (source, output, plain))
    converted = {choice.name for choice in result.tensors if choice.block_size > 1}
    assert set(result.refinement.refined) >= (converted & before.keys()) - before.neutral != set()
    assert after.keys() == before.keys()

    def drift(found):
        """How far the inputs of a model's weights are from those in the original."""
        names = before.keys() - before.neutral
        return np.mean([distance(found[name].squares, before[name].squares) for name in names])

    assert drift(after) < 0.9 * drift(rounded)
    # Plain rounding leaves an error of 0.09σ. A few weights move further, to make up for others.
    original, refined = (weights(model, result.refinement.refined) for model in (source, output))
    errors = [distance(refined[name], original[name]) for name in original]
    assert np.median(errors) < 0.12 and max(errors) < 0.25


@pytest.mark.parametrize("nextn", [False, True])
def test_the_nextn_layer_is_refined_if_it_is_run(text_file, tmp_path, nextn):
    layer = {"alter": add_nextn, "layers": 3, "settings": {"nextn_predict_layers": 1}}
    model = models.mla(tmp_path / "model", **layer)
    result = quantize(model, tmp_path / "out", "Q4_0", files=text_file, nextn=nextn, **QUICK)
    kept = result.refinement.standard.get("blk.2.nextn.eh_proj.weight")
    assert kept == (None if nextn else {NO_INPUT: 1})


def test_a_non_finite_chunk_is_left_out_as_if_the_text_lacked_it(tmp_path, caplog):
    model = models.dense(tmp_path / "model", alter=poison, add_bos=False)
    text, first, second = chunked_text(tmp_path / "text", [1, 4], 6), tmp_path / "1", tmp_path / "2"
    result = quantize(model, first, "Q4_0", files=text, **QUICK).refinement
    assert (result.chunks, list(result.left_out)) == (4, [1, 4])
    assert "Chunk 4 is left out: the input of blk.1.ffn_gate.weight" in caplog.text
    good = "".join(text.read_text()[64 * n : 64 * n + 64] for n in (0, 2, 3, 5))
    quantize(model, second, "Q4_0", texts=[good], **QUICK)
    np.testing.assert_equal(contents(first), contents(second))
    with pytest.raises(ModelError, match="NaN or infinity on every chunk"):
        quantize(model, first, "Q4_0", files=chunked_text(text, [0, 1], 2), **QUICK)


def test_a_weight_that_is_no_number_is_named_and_the_old_output_stays(text_file, tmp_path):
    model = models.dense(tmp_path / "model", alter=lambda t: t["output.weight"][3].fill(np.nan))
    old = models.dense(output := tmp_path / "out", width=64, layers=1).read_bytes()
    with pytest.raises(ModelError, match=r"NaN or infinity in output\.weight"):
        quantize(model, output, "Q4_0", files=text_file, **QUICK)
    assert output.read_bytes() == old


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"imatrix": "imatrix.gguf"}, "takes no --imatrix"),
        ({"device": "CUDA0"}, "no device CUDA0"),
        ({"refine": False}, "--ctx-size is only for refining"),
        ({"type": "F16"}, "nothing to refine"),
        ({"shard": "1/2"}, "no option 'shard'"),
        ({"token_embedding_type": "iq2_xs"}, "another type with --token-embedding-type"),
    ],
)
def test_what_cannot_work_is_refused_by_name(dense_model, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        quantize(dense_model, tmp_path / "out", **QUICK | {"type": "Q4_0"} | options)
    assert not list(tmp_path.iterdir())


def test_the_text_is_not_overwritten(dense_model, text_file):
    with pytest.raises(OutputError, match="also an input"):
        quantize(dense_model, text_file, "Q4_0", files=text_file, **QUICK)


def test_more_text_than_the_disk_has_room_for_is_refused_with_what_fits(
    dense_model, text_file, tmp_path, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)._replace(free=8 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    options = {"files": text_file, **QUICK}
    with pytest.raises(OutputError, match="add --chunks") as refusal:
        quantize(dense_model, tmp_path / "out", "Q4_0", **options | {"chunks": None})
    assert not list(tmp_path.iterdir())
    options["chunks"] = int(re.search(r"--chunks (\d+)", str(refusal.value))[1])
    assert quantize(dense_model, tmp_path / "out", "Q4_0", **options).refinement.chunks > 1


def test_the_command_refines_on_the_built_in_corpus_and_sums_up(cli, dense_model, tmp_path):
    command = "quantize", dense_model, "--type", "q4_0", "--refine", "--chunks", 2, "-t", 1
    done = cli(*command, "-o", tmp_path / "out")
    assert "Refined 15 tensors on 2 chunks of built-in corpus." in done.stdout
    assert f"Standard encoding, where {NO_INPUT}: 1 matrix in 1 tensor." in done.stdout
    assert "Refining to Q4_0" in done.stderr and "does not fit" not in done.stderr
    found = json.loads(cli(*command, "-o", tmp_path / "out", "--json").stdout)["refinement"]
    assert (found["chunks"], found["standard"]) == (2, {EMBEDDINGS: {NO_INPUT: 1}})
    assert "Dry run: Q4_0" in cli(*command, "--dry-run").stdout
    asked = cli(*command, "-o", tmp_path / "out", "-ngl", 99)
    assert asked.returncode == 0 and "the engine has no GPU" in asked.stderr


@pytest.mark.parametrize(
    ("carried", "workers", "warned"), [(1e6, 2, False), (120e6, 1, False), (400e6, 1, True)]
)
def test_workers_are_let_go_if_what_the_chunks_carry_would_not_fit(
    moe_model, text_file, tmp_path, monkeypatch, caplog, carried, workers, warned
):
    """Five copies of two models' carry take 0.01, 1.2 and 4 GB for each worker."""
    windows, through, seen = Session.windows, ReplayDriver._through, set()

    def heavy(self, start=0):
        return [(window, int(carried)) for window, _ in windows(self, start)]

    def counting(self, *arguments):
        seen.add(len(self._session.group.workers))
        return through(self, *arguments)

    monkeypatch.setattr(Session, "windows", heavy)
    monkeypatch.setattr("imatrix.stages.refine.room.free_bytes", lambda path: 1 << 40)
    monkeypatch.setattr(ReplayDriver, "_through", counting)
    options = QUICK | {"chunks": 9, "ctx_size": 16, "threads": 2, "max_memory": "2G"}
    quantize(moe_model, tmp_path / "out", "Q8_0", files=text_file, **options)
    assert (seen, "may take up to" in caplog.text) == ({workers}, warned)
