"""--rotate, judged by llama.cpp's own tools."""

import logging
import sys

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.encode import rotated_source, rotation
from imatrix.errors import ModelError, OptionError
from imatrix.formats.model import read_model
from imatrix.options.run import RunOptions
from tests.quantize.test_refine import QUICK, watch_jobs
from tests.quantize.test_resuming import interrupt
from tests.support import builds, random_models as models
from tests.support.llama_tools import run

SCORED = "-c", 64, "--chunks", 4, "-t", 1


def with_loud_columns(tensors):
    """As in trained models, where a few columns make the others' rounding coarse."""
    for name, values in tensors.items():
        if name.startswith("blk.") and values.ndim > 1 and "inp" not in name:
            values[..., ::32] *= 8
            values /= 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "loud.gguf"
    return models.dense(path, weight_type="BF16", alter=with_loud_columns)


@pytest.fixture(scope="module")
def made(model, text_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("made") / "rotated.gguf"
    imatrix.quantize(model, path, "Q4_0", rotate=True, files=text_file, **QUICK)
    assert [each.name for each in path.parent.iterdir()] == [path.name]
    return path


@pytest.fixture(scope="module")
def older():
    if sys.platform != "linux" or not builds.conda_program():
        pytest.skip("This needs micromamba or conda, on Linux.")
    return builds.conda_llama_cpp(builds.CONDA_NEWEST)


@pytest.mark.parametrize("block", [1, 16, 64, 1024])
def test_turning_is_a_product_with_signs_and_sylvesters_matrix(block):
    places = np.arange(block)
    parity = np.array([[(row & column).bit_count() % 2 for column in places] for row in places])
    turned = rotation.turned(block, np.eye(2 * block, dtype="f4"))
    signs = np.sign(turned[np.arange(2 * block), np.arange(2 * block) // block * block])
    expected = np.kron(np.eye(2), 1 - 2 * parity) / block**0.5
    np.testing.assert_allclose(turned, signs[:, None] * expected, atol=1e-6)
    assert block < 16 or 0.25 < np.mean(signs > 0) < 0.75


@pytest.mark.parametrize(
    ("make", "tied"), [(models.dense, False), (models.dense, True), (models.moe, False)]
)
def test_before_it_is_quantized_a_rotated_model_predicts_what_its_source_does(
    peer, text_file, tmp_path, make, tied
):
    model = make(tmp_path / "model.gguf", tied=tied)
    expected = peer.measure_perplexity(model, text_file, *SCORED)
    with rotated_source.rotated(read_model(model), tmp_path / "out", RunOptions()) as source:
        assert source.weights_digest != read_model(model).weights_digest
        found = peer.measure_perplexity(source.paths[0], text_file, *SCORED)
    assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    "name", ["qwen3-dense", "qwen3moe-moe", "qwen35-dense", "qwen35moe-moe", "qwen3next-moe"]
)
def test_each_architecture_that_allows_it_is_refined_rotated(zoo, text_file, tmp_path, name):
    options = QUICK | {"chunks": 6, "files": text_file}
    imatrix.quantize(zoo[name], tmp_path / "plain", "Q4_0", **options)
    imatrix.quantize(zoo[name], tmp_path / "rotated", "Q4_0", rotate=True, **options)
    made = tmp_path / "plain", tmp_path / "rotated"
    plain, rotated = imatrix.evaluate(
        zoo[name], *made, files=text_file, ctx_size=64, chunks=8
    ).models
    assert rotated.kld < 2 * plain.kld


def test_a_rotated_model_is_closer_to_its_source_and_says_what_it_needs(
    model, made, text_file, tmp_path
):
    imatrix.quantize(model, tmp_path / "plain", "Q4_0", files=text_file, **QUICK)
    scoring = {"files": text_file, "ctx_size": 64, "from_chunk": 20, "chunks": 16}
    plain, rotated = imatrix.evaluate(model, tmp_path / "plain", made, **scoring).models
    assert rotated.kld < 0.8 * plain.kld
    assert "prism.hadamard" in gguf.GGUFReader(made).fields["quantize.rotated.needs"].contents()


def test_an_adapter_for_the_source_has_its_effect_on_the_rotated_model(
    peer, model, text_file, tmp_path
):
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(tmp_path / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name in ("blk.0.attn_output.weight", "blk.1.attn_q.weight"):
        writer.add_tensor(f"{name}.lora_a", random.normal(0, 0.3, (4, models.WIDTH)).astype("f4"))
        writer.add_tensor(f"{name}.lora_b", random.normal(0, 0.3, (models.WIDTH, 4)).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    imatrix.quantize(model, tmp_path / "rotated", "Q8_0", rotate=True, files=text_file, **QUICK)
    adapted = *SCORED, "--lora", tmp_path / "adapter.gguf"
    expected = peer.measure_perplexity(model, text_file, *adapted)
    without = peer.measure_perplexity(model, text_file, *SCORED)
    found = peer.measure_perplexity(tmp_path / "rotated", text_file, *adapted)
    assert abs(found - expected) < abs(without - expected) / 5


def test_a_build_that_would_misread_it_refuses_it(older, made, text_file):
    with pytest.raises(RuntimeError, match="wrong number of tensors"):
        run(older / "bin/llama-perplexity", "-m", made, "-f", text_file, *SCORED)


def test_such_a_build_is_refused_at_the_start(older, model, tmp_path):
    with pytest.raises(OptionError, match=r"This llama\.cpp cannot run a rotated model"):
        imatrix.quantize(model, tmp_path / "out", "Q4_0", rotate=True, llama_cpp=older, **QUICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("asked", [{"type": "Q4_0"}, {"size": "5bpw"}])
def test_another_architecture_is_refused_at_the_start(mla_model, tmp_path, asked):
    with pytest.raises(ModelError, match=r"cannot run .*mla\.gguf rotated: .*deepseek2"):
        imatrix.quantize(mla_model, tmp_path / "out", rotate=True, **asked, **QUICK)
    assert not list(tmp_path.iterdir())


def test_what_cannot_go_with_rotating_is_refused(model, made, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(OptionError, match="add --refine"):
        imatrix.quantize(model, out, "Q4_0", rotate=True)
    with pytest.raises(OptionError, match="rotated already"):
        imatrix.quantize(made, out, "Q4_0", rotate=True, allow_requantize=True, **QUICK)
    with pytest.raises(OptionError, match="it is rotated"):
        imatrix.quantize(made, out, "COPY", prune_layers=[1])
    imatrix.quantize(model, tmp_path / "q8", "Q8_0")
    with pytest.raises(OptionError, match="quantized already"):
        imatrix.quantize(tmp_path / "q8", out, "Q4_0", rotate=True, allow_requantize=True, **QUICK)
    assert not out.exists()


def test_an_interrupted_run_turns_nothing_again_and_gives_the_same_bytes(
    model, made, text_file, tmp_path, monkeypatch, caplog
):
    interrupt(model, tmp_path / "out", 2, files=text_file, rotate=True)
    jobs = watch_jobs(monkeypatch)
    with caplog.at_level(logging.WARNING):
        imatrix.quantize(model, tmp_path / "out", "Q4_0", rotate=True, files=text_file, **QUICK)
    assert "put 'rotated' in its name" in caplog.text
    assert not any(each.change for job in jobs for each in job.conversions)
    assert (tmp_path / "out").read_bytes() == made.read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_several_types_are_named_as_rotated_and_may_be_split(peer, model, text_file, tmp_path):
    options = QUICK | {"files": text_file, "split_max_size": "500K"}
    results = imatrix.quantize(model, tmp_path, ["Q4_0", "Q5_0", "F16"], rotate=True, **options)
    names = [result.outputs[0].name.partition("-00001")[0] for result in results]
    assert names == ["loud-Q4_0_rotated", "loud-Q5_0_rotated", "loud-F16"]
    found, expected = (
        peer.measure_perplexity(each.outputs[0], text_file, *SCORED) for each in results[1:]
    )
    assert found == pytest.approx(expected, rel=0.05)


def test_a_planned_model_keeps_its_size_with_the_added_keys(model, text_file, tmp_path):
    result = imatrix.quantize(
        model, tmp_path / "rotated", size=900_000, rotate=True, files=text_file, **QUICK
    )
    assert 0.98 * 900_000 < result.file_bytes <= 900_000
    assert result.plan.check or result.plan.is_stock
    assert "prism.hadamard.version" in gguf.GGUFReader(tmp_path / "rotated").fields


def test_a_release_names_it_and_its_card_says_what_it_needs(model, text_file, tmp_path):
    config = tmp_path / "release.toml"
    files = '[[file]]\ntype = "Q4_0"\n'
    config.write_text(f"{files}{files}refine = true\nrotate = true\n")
    small = {"files": text_file, "ctx_size": 64, "chunks": 8, "test_chunks": 2, "generate": 0}
    release = imatrix.release(model, tmp_path / "out", config=config, **small)
    standard, rotated = release.models
    assert (standard.tag, rotated.tag) == ("Q4_0", "Q4_0_rotated")
    assert rotated.rotated
    assert rotated.standard.kld == standard.kld
    card = release.card.read_text()
    assert "refined, rotated" in card
    assert "A rotated file needs a recent llama.cpp" in card
    assert "rotated" not in card.partition("## How to run")[2].partition("\n## ")[0]
    assert "rotate = true" in release.settings.read_text()

    config.write_text(f'{files}refine = true\nrotate = true\nname = "mine"\n')
    with pytest.raises(OptionError, match="put 'rotated' in"):
        imatrix.release(model, tmp_path / "other", config=config, **small)
