import json
import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

import imatrix
from imatrix import builds
from tests.support import altered


def test_a_sound_engine_is_described(cli):
    done = cli("doctor")
    assert done.returncode == 0 and "FAILED" not in done.stdout
    libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
    for words in (version("llama-cpp-python"), str(libraries), "CPU (", "works, compiled by"):
        assert words in done.stdout


def test_stale_headers_fail_their_proof_and_the_command(cli, tmp_path):
    altered.prefix(tmp_path, ("ggml.h", "GGML_OP_DUP,", "GGML_OP_NEW, GGML_OP_DUP,"))
    done = cli("doctor", "--llama-cpp", tmp_path, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["ok"]) == (1, False)
    assert found["proofs"] == {"parameters": True, "tensors": False}
    assert done.stderr == f"error: {found['error']}\n" and "rebuild it" in done.stderr


def test_a_missing_compiler_is_told_but_is_no_failure(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    found = imatrix.doctor()
    assert found.ok and not found.compiler and "no-such-compiler" in found.kernel_error


@pytest.mark.skipif(sys.platform != "linux", reason="The libraries are built for Linux.")
@pytest.mark.parametrize(
    ("signal", "words"),
    [("SIGILL", "built for another CPU.*cmake"), ("SIGSEGV", "crashed before any model.*cmake")],
)
def test_a_build_that_dies_is_named_with_its_remedy(signal, words, dense_model, tmp_path):
    build = altered.dying(tmp_path, signal)
    with pytest.raises(imatrix.EngineError, match=f"^The llama.cpp in {build} .*{words}") as raised:
        imatrix.quantize(dense_model, None, "Q4_0", dry_run=True, llama_cpp=build)
    assert imatrix.doctor(llama_cpp=build).error == str(raised.value)


def test_the_package_is_not_needed_beside_a_build(cli, dense_model, tmp_path):
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp/__init__.py").write_text("raise ImportError")  # As when uncompiled.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    refusal = cli("doctor", env=environment)
    assert refusal.returncode == 1 and "no llama.cpp to run on" in refusal.stderr
    environment[builds.VARIABLE] = str(altered.prefix(tmp_path / "build"))
    arguments = "-m", dense_model, "-c", 32, "--chunks", 1, "-o", tmp_path / "out.gguf"
    assert cli("collect", *arguments, env=environment).returncode == 0
    assert imatrix.load(tmp_path / "out.gguf").chunk_count == 1
