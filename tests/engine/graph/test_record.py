import numpy as np
import pytest

from imatrix.engine.abi.tensor import COMPUTE
from imatrix.engine.graph.plan import NodePlan
from imatrix.engine.graph.record import Recorder
from imatrix.ggml_types import F32
from tests.support.tensors import Workshop


@pytest.mark.parametrize("order", ["made view product", "made product view"])
def test_what_reaches_another_backend_through_a_view_is_computed_in_any_order(order):
    """Vulkan's backend gives the second order to models with hyper-connections."""
    with Workshop() as shop:
        given, weight, copy = (shop.holding(F32, np.ones((2, 4))) for _ in range(3))
        made = shop.node("ggml_sqr", given)
        nodes = {"made": made, "view": shop.node("ggml_reshape_2d", made, 4, 2)}
        weight.name, nodes["view"].name, copy.name = b"w", b"flat", b"Vulkan0#flat#0"
        nodes["product"] = shop.node("ggml_mul_mat", weight, copy)
        recorder = Recorder({"w": (4, 2, 1, 1)})
        for name in order.split():
            nodes[name].flags |= COMPUTE
            recorder.record(nodes[name])
    steps = NodePlan(recorder.nodes, lambda *_: True, None).steps(range(3), {}, {})
    assert steps[0].compute
