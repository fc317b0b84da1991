import json
import re
import signal
import subprocess
import sys
import time

import gguf
import numpy as np
import pytest

from imatrix.errors import EngineError, MismatchError, ModelError, OptionError, OutputError
from imatrix.formats.imatrices import load
from imatrix.formats.model import read_model
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.recipe import Recipe
from imatrix.stages.collect.run import collect
from imatrix.workflows.quantize import quantize
from tests.support import convert, random_models as models

Q = "blk.0.attn_q.weight"


@pytest.mark.parametrize(
    ("model", "kind", "options", "flags"),
    [
        ("moe_model", "Q4_K_M", {}, ""),
        ("mla_model", "q2_k_s", {}, ""),
        ("dense_model", "IQ4_NL", {"pure": True}, "--pure"),
        ("dense_model", "COPY", {}, ""),
        (
            "dense_model",
            "15",
            {"tensor_type": [r"BLK\.1\.attn_[qk]=Q8_0", "attn=q5_k"], "leave_output_tensor": True},
            r"--tensor-type BLK\.1\.attn_[qk]=Q8_0 --tensor-type attn=q5_k --leave-output-tensor",
        ),
        (
            "dense_model",
            "Q4_0",
            {"output_tensor_type": "f16", "token_embedding_type": "Q8_0"},
            "--output-tensor-type f16 --token-embedding-type Q8_0",
        ),
    ],
)
def test_the_file_is_llama_quantizes_byte_for_byte(
    request, peer, peer_imatrix, tmp_path, model, kind, options, flags
):
    model = request.getfixturevalue(model)
    matrix, ours, theirs = peer_imatrix(model), tmp_path / "ours", tmp_path / "theirs"
    result = quantize(model, ours, kind, imatrix=matrix, **options)
    peer.run("quantize", *flags.split(), "--imatrix", matrix, model, theirs, kind)
    assert ours.read_bytes() == theirs.read_bytes()
    written = read_model(theirs).tensors
    assert {t.name: t.nbytes for t in result.tensors} == {n: t.nbytes for n, t in written.items()}


ALIASES = {"Q3_K", "Q4_K", "Q5_K"}
SLOW_TO_START = {"IQ1_S", "IQ1_M", "IQ2_XS", "IQ2_S", "IQ2_M"}  # IQ2_XXS stands for them.


@pytest.mark.parametrize("kind", sorted(set(FILE_TYPES) - ALIASES - SLOW_TO_START))
def test_each_type_gives_llama_quantizes_bytes(peer, peer_imatrix, tmp_path, small_model, kind):
    matrix, ours, theirs = peer_imatrix(small_model), tmp_path / "ours", tmp_path / "theirs"
    quantize(small_model, ours, kind, imatrix=matrix, threads=1)
    peer.run("quantize", "--imatrix", matrix, small_model, theirs, kind, 1)
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    path, sizes = tmp_path_factory.mktemp("model") / "small.gguf", {"head_count_kv": 2}
    return models.build(
        path,
        "llama",
        sizes | {"feed_forward_length": 256},
        lambda layer: models.ATTENTION | {f"ffn_{n}": (256, 256) for n in ("up", "gate", "down")},
        layers=1,
        weight_type="BF16",
    )


def test_no_imatrix_and_a_dat_file_give_llama_quantizes_bytes_too(
    peer, peer_imatrix, moe_model, tmp_path
):
    matrix, dat = load(peer_imatrix(moe_model)), tmp_path / "legacy.dat"
    matrix["blk.0.ffn_up_exps.weight"].counts[2] = 0
    matrix.chunk_size = 100  # So that the values are divided by a number of calls that rounds.
    matrix.save(dat)
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for imatrix in (None, dat):
        quantize(moe_model, ours, "Q3_K_M", imatrix=imatrix)
        peer.run("quantize", *(["--imatrix", dat] if imatrix else []), moe_model, theirs, "Q3_K_M")
        assert ours.read_bytes() == theirs.read_bytes()


def test_an_imatrix_in_memory_quantizes_as_its_file_does(peer, peer_imatrix, dense_model, tmp_path):
    matrix = load(peer_imatrix(dense_model))
    for entry in matrix.values():
        entry.squares *= np.pi
        entry.counts += 1
    matrix.save(tmp_path / "saved")
    quantize(dense_model, tmp_path / "ours", "Q4_K_S", imatrix=matrix)
    peer.run(
        "quantize", "--imatrix", tmp_path / "saved", dense_model, tmp_path / "theirs", "Q4_K_S"
    )
    size = read_model(tmp_path / "ours").nbytes
    assert (tmp_path / "ours").read_bytes()[-size:] == (tmp_path / "theirs").read_bytes()[-size:]


def test_the_type_names_and_numbers_are_llama_quantizes(peer):
    usage = peer.run("quantize", "--help", check=False).stdout
    listed = {name: int(number) for number, name in re.findall(r"(\d+)  or  (\w+)", usage)}
    assert listed | {"COPY": 0} == FILE_TYPES


def test_a_split_model_stays_split_only_if_asked(peer, dense_model, tmp_path):
    peer.run("split", "--split-max-tensors", 8, dense_model, tmp_path / "in")
    first = tmp_path / "in-00001-of-00003.gguf"
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.mkdir(), theirs.mkdir()
    quantize(first, ours / "parts.gguf", "Q4_0", keep_split=True)
    peer.run("quantize", "--keep-split", first, theirs / "parts.gguf", "Q4_0")
    quantize(first, ours / "whole.gguf", "Q4_0")
    peer.run("quantize", first, theirs / "whole.gguf", "Q4_0")
    contents = [{f.name: f.read_bytes() for f in folder.iterdir()} for folder in (ours, theirs)]
    assert len(contents[0]) == 4
    assert contents[0] == contents[1]

    with pytest.raises(OutputError, match="also an input"):
        quantize(first, tmp_path / "in.gguf", "Q4_0", keep_split=True)
    with pytest.raises(OutputError, match="also an input"):
        quantize(first, tmp_path / "in-00002-of-00003.gguf", "Q4_0")


def test_the_imatrix_is_not_overwritten(peer_imatrix, dense_model):
    with pytest.raises(OutputError, match="also an input"):
        quantize(dense_model, peer_imatrix(dense_model), "Q4_0", imatrix=peer_imatrix(dense_model))


def test_requantizing_needs_its_option(dense_model, tmp_path):
    quantize(dense_model, tmp_path / "q8", "Q8_0")
    with pytest.raises(OptionError, match="--allow-requantize"):
        quantize(tmp_path / "q8", tmp_path / "q4", "Q4_0")
    quantize(tmp_path / "q8", tmp_path / "q4", "Q4_0", allow_requantize=True)
    assert read_model(tmp_path / "q4").tensors[Q].nbytes == 256 * 256 // 32 * 18


def test_what_would_stop_the_quantizer_is_refused_first(
    peer_imatrix, dense_model, smollm2, tmp_path
):
    matrix, output = load(peer_imatrix(dense_model)), tmp_path / "out"
    del matrix.entries[Q]
    with pytest.raises(MismatchError, match=f"{Q}: no entry.*--fix"):
        quantize(dense_model, output, "Q2_K_S", imatrix=matrix)
    with pytest.raises(OptionError, match="--imatrix"):
        quantize(dense_model, output, "IQ2_XS")
    with pytest.raises(MismatchError, match="is not for"):
        quantize(smollm2, output, "Q8_0", imatrix=matrix)
    assert not list(tmp_path.iterdir())


def test_weak_data_and_idle_rules_draw_warnings(peer_imatrix, dense_model, tmp_path, caplog):
    matrix = load(peer_imatrix(dense_model))
    del matrix.entries[Q], matrix.entries["blk.1.attn_q.weight"]
    quantize(dense_model, tmp_path / "out", "Q4_0", imatrix=matrix, tensor_type={"atn_v": "q8_0"})
    assert re.search(f"{Q}: no entry.*1 more like it", caplog.text)
    assert "atn_v matches no tensor" in caplog.text


def test_the_imatrix_of_a_variant_draws_a_warning(text_file, tmp_path, caplog):
    """A merged LoRA has other matrices, but the same name, shapes and norms."""

    def other_matrix(tensors):
        tensors[Q] *= -1

    model = models.dense(tmp_path / "model", layers=1)
    variant = models.dense(tmp_path / "variant", layers=1, alter=other_matrix)
    assert read_model(variant).lineage == read_model(model).lineage
    matrix = collect(variant, text_file, ctx_size=64, chunks=2, threads=1, matmul="ggml")
    quantize(variant, tmp_path / "own", "Q4_0", imatrix=matrix)
    assert "another model's imatrix" not in caplog.text
    quantize(model, tmp_path / "out", "Q4_0", imatrix=matrix)
    assert "another model's imatrix: its model has other weights" in caplog.text
    assert (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_type": "attn_q"}, "PATTERN=TYPE"),
        ({"tensor_type": "attn_(q=q8_0"}, "regular expression"),
        ({"output_tensor_type": "q4_k_m"}, "single tensor"),
        ({"token_embedding_type": "i8"}, "single tensor"),
        ({"puer": True}, "puer"),
    ],
)
def test_a_faulty_option_is_named(dense_model, options, message):
    with pytest.raises(OptionError, match=message):
        quantize(dense_model, None, "Q4_0", dry_run=True, **options)


def test_an_alias_stands_for_its_mixture():
    assert Recipe("q4_k").type == "Q4_K_M"


@pytest.mark.parametrize("keep_split", [False, True])
def test_a_failure_halfway_leaves_the_old_output_and_nothing_else(tmp_path, keep_split):
    def spoil(tensors):
        tensors["blk.1.ffn_up.weight"][0, 0] = np.nan

    model = models.dense(tmp_path / "nan.gguf", alter=spoil)
    output = tmp_path / "out-00001-of-00001.gguf"
    old = models.dense(output, layers=1).read_bytes()
    with pytest.raises(EngineError, match=r"blk\.1\.ffn_up"):
        quantize(model, output, "Q4_0", keep_split=keep_split)
    assert output.read_bytes() == old
    assert set(tmp_path.iterdir()) == {model, output}


def test_a_failed_write_is_an_error_and_leaves_nothing(cli, dense_model, tmp_path):
    resource = pytest.importorskip("resource")
    done = cli(
        *("quantize", dense_model, "-o", tmp_path / "out.gguf", "--type", "Q8_0"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
    )
    assert done.returncode == 1
    assert "out.gguf cannot be written" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_a_signal_leaves_nothing(smollm2, tmp_path):
    arguments = "quantize", smollm2, "-o", tmp_path / "out.gguf", "--type", "IQ4_NL", "-t", "1"
    with subprocess.Popen([sys.executable, "-m", "imatrix", *arguments]) as process:
        while process.poll() is None and not any(_size(file) for file in tmp_path.iterdir()):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    assert not list(tmp_path.iterdir())


def _size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:  # The trial of whether the folder can be written.
        return 0


def test_a_dry_run_names_the_fallbacks_and_writes_nothing(cli, peer, smollm2, tmp_path):
    arguments = "quantize", smollm2, "--type", "Q4_K_M", "--dry-run"
    result = json.loads(cli(*arguments, "-o", tmp_path / "out.gguf", "--json").stdout)
    log = peer.run("quantize", "--dry-run", smollm2, "Q4_K_M").stderr
    assert f"{result['bytes'] / 2**20:.2f} MiB ({result['bits_per_weight']:.2f} BPW)" in log
    fallen = [tensor for tensor in result["tensors"] if tensor["fallback_from"]]
    assert f"{len(fallen)} of {len(result['tensors'])} tensor(s) required fallback" in log
    assert not list(tmp_path.iterdir())
    assert re.search("Fallback from Q4_K to Q5_0.*attn_q", cli(*arguments).stdout)


def test_the_command_shows_progress_and_what_it_wrote(cli, peer_imatrix, dense_model, tmp_path):
    output = tmp_path / "módel.gguf"
    options = "--type", "q4_0", "--imatrix", peer_imatrix(dense_model), "--tensor-type", "_q=f16"
    done = cli("quantize", dense_model, "-o", output, *options)
    assert re.search(r"Quantizing to Q4_0: (\S+)/\1 ", done.stderr)
    assert re.search(r"F16 +2 +262.1 kB", done.stdout)
    assert f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)" in done.stdout


@pytest.mark.parametrize(
    ("kind", "options", "idle"),
    [
        ("BF16", {"tensor_type": "ffn_=q8_0"}, "--tensor-type ffn_=Q8_0"),
        ("Q4_0", {"tensor_type": "attn_norm=q8_0"}, "--tensor-type attn_norm=Q8_0"),
        ("Q4_0", {"tensor_type": ["attn=q8_0", "attn_q=q5_0"]}, "--tensor-type attn_q=Q5_0"),
        ("Q4_0", {"output_tensor_type": "q5_0"}, "--output-tensor-type"),
        ("Q4_0", {"leave_output_tensor": True}, "--leave-output-tensor"),
        ("COPY", {"token_embedding_type": "q8_0"}, "--token-embedding-type"),
        ("F16", {"imatrix": True}, "--imatrix"),
        ("Q4_0", {"tensor_type": "ffn_=q8_0", "token_embedding_type": "q8_0"}, None),
    ],
)
def test_an_option_without_effect_is_named(tied_model, peer_imatrix, caplog, kind, options, idle):
    options = {"imatrix": peer_imatrix(tied_model)} if "imatrix" in options else options
    quantize(tied_model, None, kind, dry_run=True, **options)
    assert re.findall(r"(--.*) has no effect", caplog.text) == ([idle] if idle else [])


@pytest.fixture(scope="module")
def tied_model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "tied.gguf", layers=1, tied=True)


def test_a_tensor_that_is_only_copied_needs_no_imatrix(peer_imatrix, thin_model, tmp_path):
    first, second, pin = tmp_path / "first", tmp_path / "second", "attn_k=iq2_xxs"
    quantize(thin_model, first, "Q8_0", imatrix=peer_imatrix(thin_model), tensor_type=pin)
    quantize(first, second, "Q5_0", tensor_type=pin, allow_requantize=True)
    before, after = (
        next(t for t in gguf.GGUFReader(path).tensors if "attn_k" in t.name)
        for path in (first, second)
    )
    assert after.tensor_type.name == "IQ2_XXS" and np.array_equal(before.data, after.data)


def test_a_projector_is_refused_with_advice_that_works(tmp_path):
    writer, model = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip"), tmp_path / "mmproj.gguf"
    convert.write(writer, [("v.blk.0.attn_v.weight", np.ones((64, 256), np.float32))], "F16")
    with pytest.raises(ModelError, match=r"IQ4_NL types of .*mmproj\.gguf.*Add --pure"):
        quantize(model, tmp_path / "out", "IQ4_NL")
    quantize(model, tmp_path / "out", "IQ4_NL", pure=True)
    assert gguf.GGUFReader(tmp_path / "out").tensors[0].tensor_type.name == "IQ4_NL"


def test_an_imatrix_that_is_not_finite_is_refused(peer_imatrix, dense_model, tmp_path):
    matrix = load(peer_imatrix(dense_model))
    matrix[Q].squares[0, 0] = np.inf
    with pytest.raises(MismatchError, match=Q):
        quantize(dense_model, tmp_path / "out", "Q4_0", imatrix=matrix)


def test_a_copy_of_a_model_that_states_no_file_type_gets_llama_cpps_guess(peer, zoo, tmp_path):
    quantize(zoo["llama-dense"], tmp_path / "ours", "COPY")
    peer.run("quantize", zoo["llama-dense"], tmp_path / "theirs", "COPY")
    assert "general.file_type" not in read_model(zoo["llama-dense"]).metadata
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize(
    ("derived", "mixture"), [("Q4_K_L", "Q4_K_M"), ("q2_k_l", "Q2_K"), ("Q3_K_XL", "Q3_K_L")]
)
def test_a_derived_type_is_its_mixture_with_both_ends_in_q8_0(
    thin_model, peer, tmp_path, derived, mixture
):
    ends = "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"
    peer.run("quantize", *ends, thin_model, tmp_path / "theirs.gguf", mixture)
    assert quantize(thin_model, tmp_path / "ours.gguf", derived).type == derived.upper()
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize(
    "how",
    [
        {"type": "Q8_0"},
        {"type": "Q4_0", "refine": True, "chunks": 2, "ctx_size": 32},
        {"size": "220K", "only_types": "legacy", "check": False, "chunks": 2, "ctx_size": 32},
    ],
    ids=["standard", "refined", "planned"],
)
def test_a_chat_template_of_any_length_is_written_into_the_model(tmp_path, how):
    model = models.dense(tmp_path / "model.gguf", width=96, layers=1)
    template = "{# " + "é, " * 20_000 + "#}{% for m in messages %}{{ m.content }}{% endfor %}"
    (file := tmp_path / "mended.jinja").write_text(template, "utf-8")
    quantize(model, output := tmp_path / "out.gguf", chat_template_file=file, **how)
    assert gguf.GGUFReader(output).fields["tokenizer.chat_template"].contents() == template
    assert "size" not in how or output.stat().st_size <= 220 << 10


def test_a_chat_template_replaces_the_one_for_tools_too(thin_model, tmp_path):
    key = "tokenizer.chat_template.tool_use"
    quantize(thin_model, source := tmp_path / "a.gguf", "COPY", override_kv={key: "{{ broken }}"})
    (file := tmp_path / "mended.jinja").write_text("{{ messages }}")
    quantize(source, output := tmp_path / "b.gguf", "Q8_0", chat_template_file=file)
    assert gguf.GGUFReader(output).fields[key].contents() == "{{ messages }}"
