import ctypes
from unittest import mock

import numpy as np
import pytest

from imatrix.engine.abi import tensor
from imatrix.engine.abi.tensor import Tensor
from imatrix.errors import EngineError
from imatrix.ggml_types import F32
from tests.engine.tensors import Workshop

Q8_0 = 8


def test_the_mirror_matches_the_installed_engine():
    tensor.prove_layout()
    assert ctypes.sizeof(Tensor) % 16 == 0  # ggml aligns its objects so.


def changed(change):
    fields = list(Tensor._fields_)
    change(fields, [name for name, _ in fields].index)
    return type("Changed", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize(
    "change",
    [
        lambda fields, at: fields.insert(at("ne"), ("backend", ctypes.c_int64)),
        lambda fields, at: fields.insert(at("src"), ("grad", ctypes.c_void_p)),
        lambda fields, at: fields.insert(at("op"), fields.pop(at("flags"))),
        lambda fields, at: fields.insert(at("view_src"), fields.pop(at("data"))),
        lambda fields, at: fields.insert(at("name"), fields.pop(at("extra"))),
        lambda fields, at: fields.pop(at("padding")),
    ],
)
def test_another_layout_is_a_clear_error(change):
    with pytest.raises(EngineError, match="lays its tensors out differently"):
        tensor.prove_layout(changed(change))


def test_a_copy_from_a_device_has_exactly_the_tensors_bytes():
    with Workshop() as made, mock.patch.object(tensor, "_is_host", lambda buffer: False):
        view = made.strided(F32, np.ones((3, 5)), gaps=(2, 0, 0))
        copy = tensor.memory(view)
        assert copy.flags.owndata
        assert len(copy) == 4 * (7 + 7 + 5)  # Two rows with their gaps, and the last without.


def test_host_rows_with_gaps_are_read_in_place():
    with Workshop() as made:
        view = made.strided(F32, np.ones((3, 5)), gaps=(2, 0, 0))
        rows = tensor.rows(view)
        assert (rows.ctypes.data, rows.strides) == (view.data, (28, 4))


def test_null_data_is_never_read():
    with tensor.arena() as context, pytest.raises(EngineError, match="has no data"):
        tensor.rows(tensor.new_tensor(context, F32, 4, 4))


def test_an_unsupported_type_is_named():
    with Workshop() as made, pytest.raises(EngineError, match="Q8_0"):
        tensor.rows(made.holding(Q8_0, np.ones((2, 32))))
