"""Builds whose headers are not their libraries', each loaded in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support import builds
from tests.support.altered import prefix

PROGRAM = """
from imatrix.errors import EngineError
try:
    from imatrix.engine.abi import blocks, devices, library
    print(*(device.name for device in devices.available()))
    {}
except EngineError as error:
    print(error)
"""


def outcome(build, then="", cwd=None):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"IMATRIX_LLAMA_CPP": str(build), "PYTHONPATH": path}
    command = [sys.executable, "-c", PROGRAM.format(then)]
    return subprocess.check_output(command, env=environment, cwd=cwd, text=True).strip()


def before(header, text, added):
    return header, text, added + text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (before("ggml.h", "int64_t ne[GGML_MAX_DIMS];", "int64_t backend;"), "ggml_tensor.size"),
        (("ggml.h", "GGML_MAX_NAME        64", "GGML_MAX_NAME 128"), "ggml_tensor.size"),
        (before("ggml.h", "GGML_OP_DUP,", "GGML_OP_NEW,"), "ggml_tensor.op"),
        (("ggml.h", "GGML_TYPE_COUNT   = ", "GGML_TYPE_COUNT = 1 + "), "output_tensor_type"),
        (before("ggml.h", "int64_t                  blck_size;", "int64_t new;"), "GGML_TYPE_F32"),
        (("ggml.h", "FLAG_COMPUTE = 16", "FLAG_COMPUTE = 1024"), "told to skip"),
        (before("llama.h", "bool vocab_only;", "bool new;"), "llama_model_params"),
        (("llama.h", "const float * tensor_split;", ""), "llama_model_params"),
        (before("llama.h", "uint32_t n_ctx;", "uint32_t seed;"), "llama_context_params"),
        (before("llama.h", "bool embeddings;", "bool logits_all;"), "llama_context_params"),
        (before("llama.h", "bool allow_requantize;", "bool new;"), "llama_model_quantize_params"),
        (("ggml.h", "GGML_TENSOR_FLAG_COMPUTE", "OTHER"), "too old, or a fork"),
        (("llama.h", '"gguf.h"', '"gone.h"'), "lacks the header gone.h"),
        (before("llama.h", "struct llama_vocab;", "<<<<<<< HEAD\n"), "cannot be read"),
    ],
)
def test_headers_that_do_not_fit_get_one_message(change, words, tmp_path):
    message = outcome(prefix(tmp_path, change))
    assert words in message and str(tmp_path) in message and "\n" not in message


def test_a_last_field_that_the_headers_do_not_know_keeps_its_default(tmp_path, dense_model):
    build = prefix(tmp_path, ("llama.h", "struct llama_context * ctx_other;", ""))
    then = (
        "from imatrix.engine.model.loading import EngineOptions, Model; "
        f"print(bool(Model({str(dense_model)!r}, EngineOptions()).new_context(64, 1).pointer))"
    )
    assert outcome(build, then).split() == ["CPU", "True"]


def test_a_library_that_cannot_be_loaded_is_named(tmp_path):
    (prefix(tmp_path) / "libllama.so").write_bytes(b"for another platform" * 9)
    assert "cannot be loaded" in outcome(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="The plug-ins are built for Linux.")
class TestPlugIns:
    @pytest.fixture
    def download(self, tmp_path):
        """A folder with a plug-in that would announce itself."""
        source = b'int puts(const char *); int ggml_backend_score(void) { return puts("loaded"); }'
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libggml-cpu-new.so"]
        subprocess.run(command, input=source, check=True)
        return tmp_path

    def test_they_come_from_the_build_and_bring_their_fast_conversions(self, download):
        then = "print(blocks.Blocks(1).to_float == library.llama.address('{}'))"
        found = outcome(builds.with_plug_ins(), then.format("ggml_cpu_fp16_to_fp32"), download)
        assert found.split() == ["CPU", "True"]

    def test_the_current_folders_are_not_tried_even_if_the_build_has_none(self, download):
        (bare := download / "bare").mkdir()
        for part in ("lib", "include"):
            (bare / part).symlink_to(builds.with_plug_ins() / part)
        message = outcome(bare, cwd=download)
        assert "has no CPU backend" in message and "loaded" not in message
