"""Several types in one pass, and models in parts."""

import json
import re

import gguf
import pytest

from imatrix.encode.tensor_types import choose_types
from imatrix.errors import OptionError, OutputError
from imatrix.formats.model import read_model
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch, RunOptions
from imatrix.workflows.batch import Request, foresee, quantize_all
from imatrix.workflows.quantize import quantize


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "theirs").mkdir()
    return tmp_path / "theirs"


def test_several_types_are_llama_quantizes_files_under_the_hubs_names(
    cli, peer, peer_imatrix, thin_model, tmp_path, theirs
):
    (model := tmp_path / "Tiny-1B.f32.gguf").symlink_to(thin_model)
    matrix, ours = peer_imatrix(thin_model), tmp_path / "new/ours"
    types = "--type", "q4_k", "--type", "Q2_K", "--type", "Q4_K_M", "--type", "F32"
    done = cli("quantize", model, "-o", ours, *types, "--imatrix", matrix, "--json")
    kinds = ["Q4_K_M", "Q2_K", "F32"]
    for kind in kinds:
        peer.run("quantize", "--imatrix", matrix, model, theirs / f"Tiny-1B-{kind}.gguf", kind, 1)
    assert contents(ours) == contents(theirs)
    assert [(each["type"], each["output"]) for each in json.loads(done.stdout)["models"]] == [
        (kind, str(ours / f"Tiny-1B-{kind}.gguf")) for kind in kinds
    ]
    assert re.search(r"Quantizing to 3 types: (\S+)/\1 ", done.stderr)


def test_one_refused_type_stops_all_and_leaves_no_folder(thin_model, tmp_path):
    with pytest.raises(OptionError, match=r"IQ2_XS.*--imatrix"):
        quantize(thin_model, tmp_path / "out", ["Q8_0", "IQ2_XS"])
    assert not list(tmp_path.iterdir())
    with pytest.raises(OutputError, match="is in the way"):
        quantize(thin_model, thin_model, ["Q8_0", "Q4_0"])


def test_recipes_with_rules_keys_and_entries_of_their_own_share_a_call(
    peer, peer_imatrix, thin_model, tmp_path, theirs, caplog
):
    model, matrix = read_model(thin_model), peer_imatrix(thin_model)
    [plan] = choose_types(model, [Recipe("Q5_K_M")], with_imatrix=True, launch=Launch())
    rules = {f"^{re.escape(choice.name)}$": choice.type for choice in plan}
    requests = [
        Request(
            Recipe("Q4_K_S", tensor_type=rules), tmp_path / "a", {"made.by": "plan", "x.y": 0.5}
        ),
        Request(Recipe("Q4_K_S", exclude_weights="ffn"), tmp_path / "b"),
        Request(Recipe("Q4_K_S"), tmp_path / "c"),
    ]
    foreseen = foresee(model, requests, with_imatrix=True, launch=Launch())
    results = quantize_all(model, requests, RunOptions(threads=1), imatrix=matrix)
    assert not caplog.text
    planned = [word for rule in rules.items() for word in ("--tensor-type", "=".join(rule))]
    planned += "--override-kv", "made.by=str:plan", "--override-kv", "x.y=float:0.5"
    for flags, target, result in zip(
        [planned, ["--exclude-weights", "ffn"], []], foreseen, results, strict=True
    ):
        peer.run("quantize", *flags, "--imatrix", matrix, thin_model, theirs / "m", "Q4_K_S", 1)
        assert result.outputs[0].read_bytes() == (theirs / "m").read_bytes()
        assert target.paths == result.outputs
        assert target.nbytes == result.file_bytes - gguf.GGUFReader(theirs / "m").data_offset


def test_parts_are_llama_gguf_splits_and_a_small_model_stays_whole(
    peer, moe_model, tmp_path, theirs
):
    whole, ours = tmp_path / "whole.gguf", tmp_path / "ours"
    results = quantize(moe_model, ours, ["Q8_0", "Q1_0"], split_max_size="1M")
    peer.run("quantize", moe_model, whole, "Q8_0", 1)
    peer.run("split", "--split-max-size", "1M", whole, theirs / "moe-Q8_0")
    peer.run("quantize", moe_model, theirs / "moe-Q1_0.gguf", "Q1_0", 1)
    assert contents(ours) == contents(theirs)
    assert len(results[0].outputs) > 3 and results[1].outputs == [ours / "moe-Q1_0.gguf"]


def test_refined_types_are_those_of_single_runs_whether_split_or_not(
    peer, thin_model, text_file, tmp_path
):
    options = {"refine": True, "ctx_size": 64, "chunks": 6, "threads": 1, "matmul": "ggml"}
    options["override_kv"] = "general.name=str:a, b"
    text = text_file.read_text("utf-8")[:2000]
    *_, last = quantize(
        *(thin_model, tmp_path / "all", ["F16", "Q5_0", "Q4_0"]),
        **{"texts": iter([text]), "split_max_size": "200K", **options},
    )
    quantize(thin_model, tmp_path / "one.gguf", "Q4_0", texts=[text], **options)
    assert last.outputs[1:] and last.refinement.refined
    peer.run("split", "--merge", last.outputs[0], tmp_path / "merged.gguf")
    merged, single = (gguf.GGUFReader(tmp_path / name) for name in ("merged.gguf", "one.gguf"))
    assert merged.fields["general.name"].contents() == "a, b"
    assert [(t.name, t.data.tobytes()) for t in merged.tensors] == [
        (t.name, t.data.tobytes()) for t in single.tensors
    ]


def test_a_model_replaces_its_own_earlier_parts_and_no_other_file(thin_model, tmp_path):
    def names_after(kind, size):
        quantize(thin_model, tmp_path / "out.gguf", kind, split_max_size=size)
        return sorted(contents(tmp_path))

    assert len(names_after("Q8_0", "300K")) > 2
    halves = ["out-00001-of-00002.gguf", "out-00002-of-00002.gguf"]
    assert names_after("Q8_0", "600K") == halves
    assert names_after("Q4_0", None) == [*halves, "out.gguf"]
    assert names_after("Q8_0", None) == ["out.gguf"]
