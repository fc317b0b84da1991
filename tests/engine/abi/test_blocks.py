import gguf
import numpy as np
import pytest

from imatrix.engine.abi.blocks import Blocks
from imatrix.ggml_types import TENSOR_TYPES

VALUES = np.random.default_rng(0).standard_normal((3, 512), np.float32)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0"])
def test_encoding_without_importances_gives_the_gguf_packages_bytes(name):
    expected = gguf.quants.quantize(VALUES, gguf.GGMLQuantizationType[name])
    assert Blocks(TENSOR_TYPES[name]).encode(VALUES, None).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["BF16", "Q4_1", "Q3_K", "Q6_K", "IQ4_XS", "IQ3_S"])
def test_decoding_gives_the_gguf_packages_values(name):
    codec = Blocks(TENSOR_TYPES[name])
    data = codec.encode(VALUES, np.linspace(0.1, 9, 512, dtype=np.float32))
    expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(codec.decode(data), expected, 1e-6, 1e-6)


@pytest.mark.parametrize(("name", "value"), [("IQ3_S", np.nan), ("Q4_K", np.inf), ("Q4_0", 1e9)])
def test_a_value_that_the_type_cannot_hold_is_an_error_and_no_abort(name, value):
    values = VALUES.copy()
    values[1, 5] = value
    with pytest.raises(FloatingPointError):
        Blocks(TENSOR_TYPES[name]).encode(values, np.ones(512, np.float32))
