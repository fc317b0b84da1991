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
from hypothesis import example, given, settings, strategies as st

from imatrix.engine.abi import tensor
from imatrix.engine.compute import kernel, matmul
from imatrix.engine.graph import routing
from imatrix.errors import EngineError
from imatrix.ggml_types import BF16, F32, I32
from tests.support.tensors import Workshop

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4"]
BACKENDS = ["blas", "kernel", "bf16", "int16", "int8"]
# Of the largest result. The narrow ones round the activations, as the engine does.
ERRORS = {"blas": 1e-5, "kernel": 1e-5, "bf16": 1e-2, "int16": 1e-3, "int8": 3e-2}
X86 = platform.machine() == "x86_64"


def decoded(weight):
    data = tensor.memory(weight).reshape(*weight.shape[:0:-1], -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType(weight.type)).astype(float)


def ours(backend, node, threads=1):
    tensor.elements(node)[:] = np.nan
    x = tensor.rows(node.source(1))
    matmul.Multiplier(threads).multiply(backend, node, x, routing.route(node))
    return tensor.elements(node).copy()


def assert_close(found, expected, backend):
    assert np.abs(found - expected).max() <= ERRORS[backend] * max(np.abs(expected).max(), 10)


def check_dense(backend, name, units, features, tokens, heads=1, repeats=1):
    """Without the second try in float32, which would hide a narrow arithmetic's faults."""
    if backend == "bf16" or (backend, name) in (("int16", "F32"), ("int8", "F32")):
        name = "BF16"
    kind, narrow = gguf.GGMLQuantizationType[name], backend in matmul.NARROW
    columns = units * max(gguf.GGML_QUANT_SIZES[kind][0], 32 * narrow)
    trusting = {way: each._replace(tolerance=None) for way, each in matmul.NARROW.items()}
    random = np.random.default_rng(features)
    values = random.normal(size=(heads * repeats, tokens, columns)).astype(np.float32)
    with Workshop() as made, mock.patch.object(matmul, "NARROW", trusting):
        weight = made.holding(kind, random.normal(size=(heads, features, columns)))
        node = made.node("ggml_mul_mat", weight, made.holding(F32, values))
        assert matmul.can_replace(node)
        expected = values @ np.repeat(decoded(weight)[0], repeats, 0).transpose(0, 2, 1)
        assert_close(ours(backend, node)[0], expected, backend)


@settings(max_examples=250)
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
@example("bf16", "BF16", 67, 70, 7, 1, 1)
@example("int16", "F16", 67, 70, 7, 1, 1)
@example("int16", "BF16", 67, 70, 7, 1, 1)
@example("int16", "BF16", 9, 140, 50, 1, 1)  # So many rows take several panels at a time.
@example("int8", "Q8_0", 131, 70, 7, 1, 1)
@example("int8", "Q4_K", 19, 70, 7, 1, 1)
@example("kernel", "Q8_0", 257, 300, 7, 1, 1)  # Several jobs.
@example("blas", "Q8_0", 257, 300, 7, 1, 1)
def test_every_backend_gives_the_product(backend, name, units, features, tokens, heads, repeats):
    check_dense(backend, name, units, features, tokens, heads, repeats)


def check_built_with(command, backend, monkeypatch, *defines):
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr(kernel, "load", functools.cache(functools.partial(kernel.build, *defines)))
    check_dense(backend, "Q8_0", 140, 150, 13)
    check_dense(backend, "F16", 70, 70, 5)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("lanes", [4, 16])
def test_the_kernel_is_right_at_other_vector_widths(backend, lanes, monkeypatch):
    check_built_with("cc", backend, monkeypatch, f"LANES={lanes}")


@pytest.mark.skipif(not X86, reason="The instructions are x86's.")
@pytest.mark.parametrize("backend", ["int16", "int8"])
@pytest.mark.parametrize("without", ["avx512vnni", "avx512f", "avx512f avxvnni"])
def test_the_kernel_is_right_with_fewer_of_this_cpus_instructions(backend, without, monkeypatch):
    check_built_with(f"cc {' '.join(f'-mno-{n}' for n in without.split())}", backend, monkeypatch)


@pytest.mark.skipif(not shutil.which("clang"), reason="Clang is not installed.")
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_kernel_is_right_under_clang(backend, monkeypatch):
    check_built_with("clang -Wall -Werror -Wno-unused-function", backend, monkeypatch)


def with_outliers(backend, their_weights):
    """The error of a product whose fourth row has two columns 10,000 times the others."""
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(9, 512)).astype(np.float32), random.normal(size=(64, 512))
    x[3, [5, 300]] *= 1e4
    weights[:, [5, 300]] *= their_weights
    with Workshop() as made:
        weight = made.holding(gguf.GGMLQuantizationType.Q8_0, weights)
        node = made.node("ggml_mul_mat", weight, made.holding(F32, x))
        found, expected = ours(backend, node)[0, 0], x @ decoded(weight)[0, 0].T
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("backend", ["int16", "int8"])
def test_a_product_that_outliers_would_spoil_is_done_in_float32(backend):
    assert with_outliers(backend, their_weights=0) < 1e-5
    # Where they rule the result too, rounding the rest does no harm, and so it is kept.
    assert 1e-5 < with_outliers(backend, their_weights=1) < ERRORS[backend]


@pytest.mark.parametrize("backend", BACKENDS[2:])
@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_rounding_keeps_what_is_not_finite_and_what_is_zero(backend, value):
    x = np.ones((8, 64), np.float32)
    x[2] = 0
    x[2, 7] = value
    with Workshop() as made:
        weight, given = made.holding(BF16, np.ones((4, 64))), made.holding(F32, np.zeros(x.shape))
        tensor.fill(given, x)
        found = ours(backend, made.node("ggml_mul_mat", weight, given))[0, 0]
    assert (found[2] == 0).all() if value == 0 else not np.isfinite(found[2]).any()
    np.testing.assert_allclose(found[3], 64, 1e-3)


def test_a_compiler_in_the_current_folder_is_never_run(tmp_path, monkeypatch):
    (tmp_path / "cc").touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(["", "."]))
    with pytest.raises(EngineError, match="there is no cc"):
        kernel.compiler()


@pytest.mark.skipif(not X86, reason="The instructions are x86's.")
@pytest.mark.parametrize(
    ("cpu", "arithmetic", "instruction"),
    [
        ("cooperlake", "BF16", "vdpbf16ps"),
        ("cascadelake", "INT16", "vpdpwssd"),
        ("cascadelake", "INT8", "vpdpbusd"),
        ("alderlake", "INT8", "vpdpbusd"),
        ("haswell", "INT8", "vpmaddubsw"),
    ],
)
def test_each_arithmetic_uses_the_cpus_own_instruction(cpu, arithmetic, instruction):
    command = ["cc", "-O1", f"-march={cpu}", f"-D{arithmetic}", "-S", "-o-", "-xc", "-"]
    assert instruction.encode() in subprocess.check_output(command, input=kernel.SOURCE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shared", [True, False])
def test_experts_match_the_engine_with_any_number_of_threads(backend, shared):
    random = np.random.default_rng(1)
    ids = np.array([random.permutation(5)[:3] for _ in range(11)])
    ids[4, 1] = -1
    with Workshop() as made:
        weight = made.holding(BF16, random.normal(size=(6, 150, 64)))
        x = made.holding(F32, random.normal(size=(11, 1 if shared else 3, 64)) * 10 // 1)
        node = made.node("ggml_mul_mat_id", weight, x, made.holding(I32, ids))
        expected, found = made.compute(node), ours(backend, node)
        assert_close(found, expected, backend)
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
    assert matmul.backends(BF16) == ["blas"]
    with pytest.raises(EngineError, match="needs a C compiler"):
        matmul.require_kernel()
