"""The commands on builds of llama.cpp other than the installed one."""

import logging
import sys

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.formats import header
from imatrix.formats.model import read_model
from imatrix.pipeline.session import Session
from tests.support import altered, builds, random_models as models
from tests.support.builds import Engine
from tests.support.distances import largest_distance
from tests.support.llama_tools import run
from tests.support.runs import smallest_budget

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The builds are for Linux.")

SMALL = {"ctx_size": 32, "chunks": 4, "threads": 1}


@pytest.fixture(scope="module")
def conda():
    if not builds.conda_program():
        pytest.skip("Neither micromamba nor conda is installed.")
    return builds.conda_llama_cpp(builds.CONDA_NEWEST)


def interrupted(model, text, output, **options):
    """Collects until two chunks are saved."""

    def stop(report):
        if report.done > 2 * SMALL["ctx_size"]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imatrix.collect(model, text, output=output, progress=stop, **SMALL, **options)
    assert 0 < imatrix.load(output).chunk_count < SMALL["chunks"]


@pytest.mark.parametrize(
    "line",
    [
        "collect -m MODEL -o OUT",
        "collect --llama-cpp NOWHERE --list-devices",
        "-m MODEL -f TEXT -o OUT",
        "check IMATRIX -m MODEL",
        "quantize MODEL --type Q4_0 -o OUT",
        "evaluate MODEL MODEL -f TEXT",
    ],
)
def test_every_command_that_loads_the_engine_takes_the_option(
    line, cli, dense_model, text_file, tmp_path
):
    imatrix.Imatrix({"a": imatrix.Entry(np.ones((1, 2)), None, np.ones(1, int))}).save(
        tmp_path / "i"
    )
    paths = {"MODEL": dense_model, "TEXT": text_file, "IMATRIX": "i", "NOWHERE": "nowhere"}
    words = [paths.get(word, word) for word in line.split()]
    done = cli(*words, "--llama-cpp", "nowhere", cwd=tmp_path)
    assert done.returncode == 1 and f"{tmp_path / 'nowhere'} is no folder" in done.stderr


def test_the_sums_are_those_of_the_builds_own_tool(conda, moe_model, text_file, tmp_path):
    assert Engine.named(str(conda)).distance_from_tool(moe_model, text_file, tmp_path) < 1e-4


def test_our_kernel_and_streaming_work_beside_the_builds_blas(conda, mla_model, text_file):
    options = SMALL | {"llama_cpp": conda}
    expected = imatrix.collect(mla_model, text_file, matmul="ggml", **options)
    options |= {"matmul": "kernel"}
    budget = smallest_budget(mla_model, text_file, **options)
    found = imatrix.collect(mla_model, text_file, max_memory=budget, **options)
    assert largest_distance(found, expected) < 1e-3


def test_quantizing_gives_the_bytes_of_the_builds_own_tool(conda, moe_model, tmp_path):
    imatrix.quantize(moe_model, tmp_path / "ours", "Q4_K_M", llama_cpp=conda)
    run(conda / "bin/llama-quantize", moe_model, tmp_path / "theirs", "Q4_K_M")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_refined_model_records_its_build(conda, dense_model, text_file, tmp_path):
    output = tmp_path / "out.gguf"
    imatrix.quantize(
        dense_model, output, "Q4_0", refine=True, files=text_file, llama_cpp=conda, **SMALL
    )
    recorded = gguf.GGUFReader(output).fields["quantize.refined.build"].contents()
    assert recorded == imatrix.doctor(llama_cpp=conda).build != imatrix.doctor().build


def test_what_the_build_lacks_is_named_only_when_it_is_asked_for(conda, dense_model, text_file):
    assert imatrix.doctor(llama_cpp=conda).lacking == ["a NextN layer"]
    with pytest.raises(imatrix.EngineError, match="which --lazy-mode on needs"):
        imatrix.collect(dense_model, text_file, lazy_mode="on", llama_cpp=conda, **SMALL)


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_goes_on_with_another_build_and_says_so(
    finished, conda, dense_model, text_file, tmp_path, caplog
):
    output, options = tmp_path / "out.gguf", {"matmul": "ggml"}
    if finished:
        imatrix.collect(dense_model, text_file, output=output, **SMALL | options | {"chunks": 2})
    else:
        interrupted(dense_model, text_file, output, **options)
    caplog.set_level(logging.INFO, "imatrix")
    options |= SMALL
    imatrix.collect(dense_model, text_file, output=output, resume=True, llama_cpp=conda, **options)
    found, names = imatrix.load(output), [imatrix.doctor(llama_cpp=b).build for b in (None, conda)]
    assert found.metadata["settings"]["chosen"]["builds"] == names
    assert "another build" in caplog.text and all(name in caplog.text for name in names)
    assert largest_distance(found, imatrix.collect(dense_model, text_file, **options)) < 1e-3


def test_a_run_does_not_go_on_with_other_weights(dense_model, text_file, tmp_path, monkeypatch):
    interrupted(dense_model, text_file, output := tmp_path / "out.gguf")
    load = Session.load

    def load_with_one_more(runner):
        load(runner)
        owners = runner.graph.owners | {"output.weight": "output.weight"}
        runner.graph = runner.graph._replace(owners=owners)

    monkeypatch.setattr(Session, "load", load_with_one_more)
    with pytest.raises(imatrix.MismatchError, match="multiplies by other weights"):
        imatrix.collect(dense_model, text_file, output=output, resume=True, **SMALL)


def test_an_architecture_that_only_the_build_knows_is_collected(mla_model, text_file, tmp_path):
    build, model = altered.renamed(tmp_path, "deepseek2", "tomorrow9"), tmp_path / "new.gguf"
    model.write_bytes(mla_model.read_bytes().replace(b"deepseek2", b"tomorrow9"))
    options = SMALL | {"matmul": "ggml"}
    with pytest.raises(imatrix.ModelError, match="tomorrow9"):
        imatrix.collect(model, text_file, **options)
    found = imatrix.collect(model, text_file, llama_cpp=build, **options)
    assert largest_distance(found, imatrix.collect(mla_model, text_file, **options)) < 1e-6


def test_a_type_that_only_the_build_names_is_written(dense_model, peer, tmp_path):
    build, ours, theirs = altered.renamed(tmp_path, "q5_1", "z5_1"), tmp_path / "a", tmp_path / "b"
    with pytest.raises(imatrix.OptionError, match=r"'Z5_1' is no quantization type.*Q5_1"):
        imatrix.quantize(tmp_path / "not read", ours, "Z5_1")
    imatrix.quantize(dense_model, ours, "Z5_1", output_tensor_type="z5_1", llama_cpp=build)
    peer.run("quantize", "--output-tensor-type", "q5_1", dense_model, theirs, "Q5_1")
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_model_of_a_type_newer_than_our_table_runs(text_file, peer, tmp_path, monkeypatch):
    model, options = tmp_path / "new.gguf", SMALL | {"matmul": "kernel"}
    peer.run("quantize", "--pure", models.dense(tmp_path / "source.gguf"), model, "Q2_0")
    expected, sizes = imatrix.collect(model, text_file, **options), read_model(model).tensors
    monkeypatch.setattr(header, "BLOCKS", {n: size for n, size in header.BLOCKS.items() if n < 40})
    assert max(tensor.type for tensor in sizes.values()) > max(header.BLOCKS)
    assert read_model(model).tensors == sizes
    assert largest_distance(imatrix.collect(model, text_file, **options), expected) < 1e-6
    imatrix.quantize(model, tmp_path / "ours", "Q8_0", allow_requantize=True)
    peer.run("quantize", "--allow-requantize", model, tmp_path / "theirs", "Q8_0")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_type_that_the_build_does_not_know_either_is_refused(dense_model, text_file, tmp_path):
    field = gguf.GGUFReader(dense_model).tensors[-1].field
    at, data = field.offset + sum(part.nbytes for part in field.parts[:4]), dense_model.read_bytes()
    (model := tmp_path / "fork.gguf").write_bytes(data[:at] + bytes([200]) + data[at + 1 :])
    with pytest.raises(imatrix.ModelError, match="invalid ggml type 200"):
        imatrix.collect(model, text_file, **SMALL)
