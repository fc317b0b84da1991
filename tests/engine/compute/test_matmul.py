"""Our backends, against the gguf package's decoding and float64 arithmetic."""

import functools
import os
import platform
import shutil
import subprocess
from unittest import mock

import gguf
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from imatrix.engine.abi import tensor
from imatrix.engine.compute import kernel, matmul
from imatrix.engine.graph import routing
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F32, I32
from tests.engine.tensors import Workshop

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4"]
BACKENDS = ["blas", "kernel", "bf16"]


def decoded(weight):
    data = tensor.memory(weight).reshape(*weight.shape[:0:-1], -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType(weight.type)).astype(float)


def ours(backend, node, threads=1):
    tensor.elements(node)[:] = np.nan
    x = tensor.rows(node.source(1))
    matmul.Multiplier(threads).multiply(backend, node, x, routing.route(node))
    return tensor.elements(node).copy()


def assert_close(found, expected, backend):
    # The BF16 backend rounds the activations, as the engine does.
    assert np.abs(found - expected).max() <= (1e-2 if backend == "bf16" else 1e-5) * max(
        np.abs(expected).max(), 10
    )


def check_dense(backend, name, units, features, tokens, heads=1, repeats=1):
    kind = gguf.GGMLQuantizationType["BF16" if backend == "bf16" else name]
    columns = units * (2 if backend == "bf16" else gguf.GGML_QUANT_SIZES[kind][0])
    random = np.random.default_rng(features)
    values = random.normal(size=(heads * repeats, tokens, columns)).astype(np.float32)
    with Workshop() as made:
        weight = made.holding(kind, random.normal(size=(heads, features, columns)))
        node = made.node("ggml_mul_mat", weight, made.holding(F32, values))
        assert matmul.can_replace(node)
        expected = values @ np.repeat(decoded(weight)[0], repeats, 0).transpose(0, 2, 1)
        assert_close(ours(backend, node)[0], expected, backend)


@settings(max_examples=150)
@given(
    st.sampled_from(BACKENDS),
    st.sampled_from(TYPES),
    st.integers(1, 9),
    st.integers(1, 140),
    st.integers(1, 14),
    st.integers(1, 2),
    st.integers(1, 2),
)
@example("kernel", "F16", 2051, 70, 7, 1, 1)  # Several slices of the rows, and a ragged end.
@example("bf16", "BF16", 1031, 70, 7, 1, 1)
@example("kernel", "Q8_0", 257, 300, 7, 1, 1)  # Several jobs.
@example("blas", "Q8_0", 257, 300, 7, 1, 1)
def test_every_backend_gives_the_product(backend, name, units, features, tokens, heads, repeats):
    check_dense(backend, name, units, features, tokens, heads, repeats)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lanes", [4, 16])
def test_the_kernel_is_right_at_other_vector_widths(backend, lanes):
    load = kernel.load
    with mock.patch.object(kernel, "load", lambda *defines: load(*defines, f"LANES={lanes}")):
        check_dense(backend, "F16", 1100, 150, 13)


@pytest.mark.skipif(not shutil.which("clang"), reason="Clang is not installed.")
@pytest.mark.parametrize("backend", ["kernel", "bf16"])
def test_the_kernel_is_right_under_clang(backend, monkeypatch):
    monkeypatch.setenv("CC", "clang -Wall -Werror")
    monkeypatch.setattr(kernel, "load", functools.cache(kernel.build))
    check_dense(backend, "Q8_0", 40, 150, 13)


def test_a_compiler_in_the_current_folder_is_never_run(tmp_path, monkeypatch):
    (tmp_path / "cc").touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(["", "."]))
    with pytest.raises(EngineError, match="there is no cc"):
        kernel.compiler()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The instructions are x86's.")
def test_the_bf16_build_uses_the_cpus_own_instruction():
    command = ["cc", "-O3", "-march=cooperlake", "-DPAIRS", "-S", "-o-", kernel.SOURCE]
    assert "vdpbf16ps" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shared", [True, False])
def test_experts_match_the_engine_with_any_number_of_threads(backend, shared):
    random = np.random.default_rng(1)
    ids = np.array([random.permutation(5)[:3] for _ in range(11)])
    ids[4, 1] = -1
    with Workshop() as made:
        weight = made.holding(BF16 if backend == "bf16" else F32, random.normal(size=(6, 19, 34)))
        x = made.holding(F32, random.normal(size=(11, 1 if shared else 3, 34)))
        node = made.node("ggml_mul_mat_id", weight, x, made.holding(I32, ids))
        expected, found = made.compute(node), ours(backend, node)
        assert_close(found, expected, "blas")
        assert not found[0, 4, 1].any()
        assert (ours(backend, node, threads=3) == found).all()


def test_a_weight_with_gaps_between_its_rows_is_left_to_the_engine():
    with Workshop() as made:
        weight = made.strided(F32, np.ones((3, 4)), gaps=(1, 0, 0))
        assert not matmul.can_replace(
            made.node("ggml_mul_mat", weight, made.holding(F32, np.ones((2, 4))))
        )


def test_without_a_compiler_blas_is_the_only_backend(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernel, "load", kernel.load.__wrapped__)
    assert matmul.backends(BF16, 64) == ["blas"]
    with pytest.raises(EngineError, match="needs a C compiler"):
        matmul.require_kernel()
