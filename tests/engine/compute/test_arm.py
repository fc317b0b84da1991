"""The kernel with ARM's own instructions, cross-compiled and run under qemu."""

import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from imatrix.engine.compute import kernel

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="No tools for ARM.")
@pytest.mark.parametrize(
    ("arithmetic", "name", "within"),
    [("PLAIN", "F32", 1e-5), ("BF16", "BF16", 5e-3), ("INT8", "Q8_0", 1e-2)],
)
def test_the_product_is_right(arithmetic, name, within, tmp_path):
    source = kernel.SOURCE + Path(__file__).with_name("product.c").read_bytes()
    flags = "-O3", "-march=armv8.6-a", "-fno-math-errno", "-static", f"-D{arithmetic}"
    subprocess.run([COMPILER, *flags, "-xc", "-", "-o", tmp_path / "run"], input=source, check=True)

    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weight = gguf.quantize(random.standard_normal((70, 4192), np.float32), kind)
    x = random.standard_normal((13, 4192), np.float32)
    sizes = np.array([13, 70, 4192, *gguf.GGML_QUANT_SIZES[kind]], np.int64)
    given = b"".join(array.tobytes() for array in (sizes, weight, x))
    # It ends with 1 if the arithmetic was compiled without its instruction.
    printed = subprocess.check_output([EMULATOR, "-cpu", "max", tmp_path / "run"], input=given)
    expected = x @ gguf.dequantize(weight, kind).astype(float).T
    gap = np.frombuffer(printed, np.float32).reshape(13, 70) - expected
    assert np.linalg.norm(gap) < within * np.linalg.norm(expected)
