import numpy as np
import pytest

from imatrix.engine.abi import devices
from imatrix.engine.abi.library import llama
from imatrix.engine.abi.operations import Operations, Unfit
from imatrix.engine.abi.tensor import rows
from imatrix.ggml_types import F32


@pytest.fixture
def ops():
    [cpu] = (device for device in devices.available() if device.kind == devices.CPU)
    with Operations(cpu.handle) as operations:
        yield operations


def test_a_product_asks_to_be_added_in_float32(ops):
    x = ops.given(F32, np.ones((2, 4), np.float32))
    assert ops.product(x, x).op_params[0] == llama.GGML_PREC_F32


def test_a_build_that_cannot_ask_for_that_is_unfit(ops, monkeypatch):
    has = llama.has
    monkeypatch.setattr(llama, "has", lambda name: "prec" not in name and has(name))
    x = ops.given(F32, np.ones((2, 4), np.float32))
    with pytest.raises(Unfit, match="lacks ggml_prec_set_acc"):
        ops.product(x, x)


def test_a_backend_other_than_vulkan_is_made_only_once(ops, monkeypatch):
    monkeypatch.setattr(llama, "ggml_backend_dev_init", lambda *_: pytest.fail("made anew"))
    for size in (4, 4096):  # The buffer of results grows.
        ops.begin()
        ops.compute(squares := ops.sqr(ops.given(F32, np.full((2, size), 3, np.float32))))
        assert (rows(squares) == 9).all()
        ops.renew()
