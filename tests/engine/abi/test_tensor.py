from unittest import mock

import numpy as np
import pytest

from imatrix.engine.abi import tensor
from imatrix.engine.abi.library import llama
from imatrix.errors import EngineError
from imatrix.ggml_types import F32
from tests.support.tensors import Workshop

Q8_0 = 8


def test_a_copy_from_a_device_has_exactly_the_tensors_bytes():
    with (
        Workshop() as made,
        mock.patch.object(llama, "ggml_backend_buffer_is_host", lambda buffer: False),
    ):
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
    with llama.arena() as context, pytest.raises(EngineError, match="has no data"):
        tensor.rows(tensor.new_tensor(context, F32, 4, 4))


def test_an_unsupported_type_is_named():
    with Workshop() as made, pytest.raises(EngineError, match="Q8_0"):
        tensor.rows(made.holding(Q8_0, np.ones((2, 32))))
