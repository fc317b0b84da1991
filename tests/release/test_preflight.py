"""Whatever a release refuses, it refuses in a dry run, and before it fetches any weights."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.errors import ImatrixError, ModelError
from imatrix.formats.model import read_model
from imatrix.options.run import Launch
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release import hollow
from imatrix.workflows.release.converter import Converting
from imatrix.workflows.release.lookup import find_source
from imatrix.workflows.release.order import take_order
from tests.evaluate.test_embeddings import bert, pooled
from tests.release.test_sources import projector
from tests.support import random_models as models
from tests.support.converter import SCRIPT
from tests.support.repositories import serving

# Like llama.cpp's own, it computes a tensor only when that is written.
LAZY_SCRIPT = """
import sys, gguf, numpy as np
class Lazy:
    shape, dtype, nbytes = (4096, 4096), np.dtype("f4"), 4 << 24
    def tofile(self, file):
        raise OSError("\\nA weight was read.")
writer = gguf.GGUFWriter(sys.argv[3].removeprefix("--outfile="), "llama")
for name in ("a.weight", "b.weight"):
    writer.add_tensor(name, Lazy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file(progress=True)
writer.close()
"""


def tiny(path, **options):
    return models.dense(path, **{"width": 64, "layers": 1, "weight_type": "F16"} | options)


def reranker(path):
    return tiny(path, settings=pooled("RANK"))


def cross_encoder(path):
    """As llama.cpp converts ms-marco-MiniLM: with a classifier, and no word on pooling."""
    head = {"cls.output.weight": np.ones((1, 64), np.float32)}
    return tiny(path, alter=lambda tensors: tensors.update(head))


def unknown(path):
    return models.build(path, "unheard-of", {}, lambda layer: {}, width=64)


def incomplete(path):
    return tiny(path, alter=lambda tensors: tensors.pop("blk.0.ffn_up.weight"))


def quantized(path):
    imatrix.quantize(tiny(path.with_name("whole.gguf")), path, "Q8_0")
    return path


@pytest.fixture
def folder(tmp_path):
    """The stand-in for the converter takes a GGUF file for safetensors."""
    (path := tmp_path / "Model").mkdir()
    tiny(path / "model.safetensors")
    (path / "config.json").write_text("{}")
    return path


def dry_run(model, checkout, **options):
    options = {"types": "Q4_0", "ctx_size": 64, "llama_cpp": checkout} | options
    return imatrix.release(model, checkout.parent / "out", dry_run=True, **options)


@pytest.mark.parametrize(
    ("build", "options", "words"),
    [
        (reranker, {}, "Model predicts no next token and gives no embedding"),
        (cross_encoder, {}, "Model is a reranker or a classifier"),
        (bert, {"sizes": "6bpw"}, "Model does not predict the next token"),
        (bert, {"ctx_size": 128}, "Model has positions for only 64 tokens"),
        (unknown, {}, "unknown model architecture"),
        (incomplete, {}, "blk.0.ffn_up.weight"),
        (quantized, {}, "Q8_0 already"),
        (tiny, {"sizes": "1bpw"}, "Model cannot be made as small as"),
        (tiny, {"from_chunk": 500, "texts": ["words " * 99]}, "--from-chunk leaves none"),
        (tiny, {"texts": ["short"]}, "too few tokens"),
    ],
)
def test_a_model_that_is_yet_to_be_converted_is_judged(folder, checkout, build, options, words):
    build(folder.parent / "built.gguf").replace(folder / "model.safetensors")
    with pytest.raises(ImatrixError, match=words):
        dry_run(folder, checkout, **options)
    assert not (checkout / "runs").exists() and not (folder.parent / "out").exists()


def test_a_local_model_is_judged_too(tmp_path, checkout, t5):
    with pytest.raises(ModelError, match="predicts no next token and gives no embedding"):
        dry_run(t5, checkout)
    (short := tmp_path / "short.txt").write_text("A few words.")
    with pytest.raises(ImatrixError, match=r"short\.txt has too few tokens"):
        dry_run(tiny(tmp_path / "tiny.gguf"), checkout, test_files=short)


def test_the_imatrix_of_another_model_is_refused(folder, checkout, tmp_path):
    own, other = tmp_path / "own.gguf", tmp_path / "other.gguf"
    sources = {own: tiny(tmp_path / "a.gguf"), other: tiny(tmp_path / "b.gguf", width=96)}
    for output, model in sources.items():
        imatrix.collect(model, output=output, ctx_size=64, chunks=1, threads=1)
    schedule = dry_run(folder, checkout, imatrix=own).schedule
    assert schedule.rough and list(schedule.estimated_seconds) == ["quantize", "evaluate"]
    with pytest.raises(ImatrixError, match=r"other\.gguf is not for Model"):
        dry_run(folder, checkout, imatrix=other)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["Unknown"]}, "Model Unknown is not supported"),
        ({"architectures": ["Blind"], "audio_config": {"a": 1}}, "projector cannot be made"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized already \(gptq\)"),
        ({"text_config": {"quantization_config": {"quant_algo": "W4A8_AWQ"}}}, "quantized already"),
        ([], "config.json of Model cannot be read"),
    ],
)
def test_a_configuration_that_cannot_be_released_is_refused(folder, checkout, config, words):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ImatrixError, match=words):
        dry_run(folder, checkout)


def test_a_converter_is_refused_if_it_lacks_a_package_that_its_help_does_not_need(folder, checkout):
    (checkout / "convert_hf_to_gguf.py").write_text(SCRIPT + "import no_torch")
    with pytest.raises(ImatrixError, match=r"No module named 'no_torch'.*pip install -r"):
        dry_run(folder, checkout)


def test_a_trial_of_the_converter_gives_the_header_and_reads_no_weight(folder, checkout, tmp_path):
    (checkout / "convert_hf_to_gguf.py").write_text(LAZY_SCRIPT)
    source = find_source(folder, Converting(Launch(llama_cpp=checkout)))
    tensors = gguf.GGUFReader(source.stand_ins(tmp_path).model).tensors
    assert [(each.name, each.n_bytes) for each in tensors] == [
        ("a.weight", 4 << 24),
        ("b.weight", 4 << 24),
    ]
    with pytest.raises(ModelError, match="A weight was read"):
        source.obtain(WorkDir(tmp_path))


@pytest.mark.parametrize("file", ["Model-F16.gguf", "model.safetensors"])
def test_a_repository_is_judged_by_its_headers(cli, checkout, tmp_path, file):
    weights = bert(tmp_path / "bert.gguf").read_bytes()
    command = ["release", "o/Model", "-o", tmp_path / "out", "--llama-cpp", checkout]
    with serving({"o/Model": {file: weights, "config.json": b"{}"}}, tmp_path) as (env, asked):
        refused = cli(*command, "--size", "6bpw", env=env)
        passed = cli(*command, "--type", "Q8_0", "--dry-run", env=env)
    assert refused.returncode == 1 and "Model does not predict the next token" in refused.stderr
    assert passed.returncode == 0, passed.stderr
    header = gguf.GGUFReader(tmp_path / "bert.gguf").data_offset
    assert file not in asked and asked.starts[file] <= 2 * header < len(weights) / 4


def test_a_tokenizers_code_is_fetched_only_on_the_users_word(cli, folder, checkout, tmp_path):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    classes = {"auto_map": {"AutoTokenizer": ["tokenizing.Tokenizer", None]}}
    files |= {"tokenizer_config.json": json.dumps(classes).encode(), "tokenizing.py": b"a = 1"}
    script = SCRIPT + "assert (given.model / 'tokenizing.py').read_text()"
    (checkout / "convert_hf_to_gguf.py").write_text(script)
    command = ["release", "o/Model", "-o", tmp_path / "out", "--llama-cpp", checkout]
    with serving({"o/Model": files}, tmp_path) as (env, asked):
        refused = cli(*command, env=env)
        assert refused.returncode == 1 and "add --trust-remote-code" in refused.stderr
        assert asked == {"config.json", "tokenizer_config.json"} and not asked.starts
        passed = cli(*command, "--type", "Q8_0", "--trust-remote-code", "--dry-run", env=env)
    assert passed.returncode == 0, passed.stderr


def test_the_sizes_are_those_of_the_converted_model_and_its_projectors(folder, checkout, tmp_path):
    """The source is far smaller than what the converter makes of it, as with FP8."""
    model = (folder / "model.safetensors").replace(folder / "text.bin")
    (folder / "model.safetensors").write_bytes(b"weights")
    encoder = projector(folder / "encoder.bin", width=2048)
    script = SCRIPT.replace('"model.safetensors"', '"encoder.bin" if given.mmproj else "text.bin"')
    (checkout / "convert_hf_to_gguf.py").write_text(script)
    config = {"quantization_config": {"quant_method": "fp8"}, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    imatrix.quantize(model, tmp_path / "Q4_0.gguf", "Q4_0")
    real = {
        "Model-Q4_0.gguf": (tmp_path / "Q4_0.gguf").stat().st_size,
        "mmproj-Model-F16.gguf": 2048 * 64,
        "mmproj-Model-Q8_0.gguf": 2048 * 34,
    }
    schedule = dry_run(folder, checkout, test_chunks=1).schedule
    sizes = {file.name: file.bytes for file in schedule.files if file.kind != "imatrix"}
    assert sizes == pytest.approx(real, abs=3000)
    least = sum(real.values()) + model.stat().st_size + encoder.stat().st_size
    assert least < schedule.disk_bytes < 1.2 * least
    files = dry_run(folder, checkout, mmproj_types="F32").schedule.files
    assert [file.name for file in files if file.kind == "projector"] == ["mmproj-Model-F32.gguf"]


@pytest.mark.parametrize(
    ("quantization", "least", "most"),
    [
        ({"quant_method": "fp8"}, 1.06, 1.07),
        ({"config_groups": {"group_0": {"format": "nvfp4-pack-quantized"}}}, 1, 1),
    ],
)
def test_without_a_stand_in_the_configuration_tells_the_sizes(
    cli, checkout, tmp_path, quantization, least, most
):
    script = SCRIPT + "assert given.vocab_only or not pathlib.Path(given.outfile).unlink()\n"
    (checkout / "convert_hf_to_gguf.py").write_text(script)
    config = json.dumps({"quantization_config": quantization}).encode()
    files = {"model.safetensors": bytes(100_000), "config.json": config}
    command = ["release", "o/Model", "-o", tmp_path / "out", "--llama-cpp", checkout]
    with serving({"o/Model": files}, tmp_path) as (env, _):
        done = cli(*command, "--type", "Q8_0", "--dry-run", "--json", env=env)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert least <= printed["models"][0]["bytes"] / 100_000 <= most
    assert printed["download_bytes"] == 100_000


def test_a_hollow_copy_has_no_scale_of_zero(tmp_path):
    tensors = {
        "__metadata__": {"format": "pt"},
        "weight": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "k_scale": {"dtype": "F32", "shape": [], "data_offsets": [8, 12]},
    }
    header = json.dumps(tensors).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(12))
    hollow._fill_scalars(path)
    assert np.frombuffer(path.read_bytes()[-12:], "<f4").tolist() == [0, 0, 0.5]


def test_a_model_that_was_trained_for_a_grid_gets_a_refined_q4_0(tmp_path):
    def refined(model, **options):
        order = take_order({"model": model, "output": tmp_path} | options, None)
        return [each.label for each in order.wanted if each.refined]

    name = "google/gemma-3-1b-it-qat-q4_0-unquantized"
    assert refined(name) == refined(f"hf://{name}") == ["Q4_0"]
    assert refined(name, refine=False) == refined(name, types="Q4_0") == refined("o/Qatar") == []


def test_the_usual_q8_0_is_refined_only_if_it_is_named(tmp_path):
    def standard(**options):
        order = take_order({"model": "o/M", "output": tmp_path, "refine": True} | options, None)
        return [each.label for each in order.wanted if not each.refined]

    (config := tmp_path / "release.toml").write_text('[[file]]\ntype = "Q8_0"\n')
    assert standard() == ["Q8_0"]
    assert standard(types="Q8_0") == standard(config=config) == []


@pytest.fixture
def embedder(folder):
    """As EmbeddingGemma is laid out."""

    def add_dense(tensors):
        tensors["dense_2.weight"] = tensors["dense_3.weight"] = np.ones((64, 64), np.float32)

    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    settings = {"1_Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}}
    settings |= {"2_Dense": linear, "3_Dense": linear}
    for name, config in settings.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    tiny(folder / "model.safetensors", settings=pooled("MEAN"))
    tiny(folder / "2_Dense/model.safetensors", settings=pooled("MEAN"), alter=add_dense)
    (folder / "3_Dense/model.safetensors").write_bytes(b"weights")
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for name in (*settings, "4_Normalize"):
        listed.append({"path": name, "type": f"sentence_transformers.models.{name[2:]}"})
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def test_every_module_is_carried_and_counts_as_the_source(embedder, checkout, tmp_path):
    def obtain():
        return (
            find_source(embedder, Converting(Launch(llama_cpp=checkout)))
            .obtain(WorkDir(tmp_path))
            .model
        )

    assert {"dense_2.weight", "dense_3.weight"} <= read_model(obtain()).tensors.keys()
    obtain()
    for changed in ("1_Pooling/config.json", "3_Dense/model.safetensors"):
        (embedder / changed).write_bytes((embedder / changed).read_bytes() + b" ")
        obtain()
    assert (checkout / "runs").read_text() == "mmm"


@pytest.mark.parametrize(
    ("file", "content", "module"),
    [
        ("2_Dense/model.safetensors", None, "2_Dense"),
        ("3_Dense/config.json", {"activation_function": "torch.nn.Tanh"}, "3_Dense"),
        ("3_Dense/config.json", {"bias": True}, "3_Dense"),
        ("1_Pooling/config.json", {"pooling_mode_a": True, "pooling_mode_b": True}, "1_Pooling"),
        ("modules.json", [{"path": "1_LSTM", "type": "models.LSTM"}], "1_LSTM"),
    ],
)
def test_a_module_that_would_be_lost_is_refused(embedder, checkout, file, content, module):
    if content is None:  # The converter writes the model without it.
        shutil.copy(embedder / "model.safetensors", embedder / file)
    else:
        (embedder / file).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=f"has the module {module} "):
        dry_run(embedder, checkout)
