from imatrix.engine.graph.plan import NodePlan
from imatrix.engine.graph.record import Node, WeightUse


def chain(*steps):
    """A graph in which each node multiplies the one before by a weight: (its cost, bytes made)."""
    nodes = []
    for index, (_, size) in enumerate(steps):
        use = WeightUse(f"w{index}", "F16", False, True, (0,), (index,))
        nodes.append(Node(1, 0, {index - 1}, index, size, weights={use.weight}, use=use))
    costs = {f"w{index}": cost for index, (cost, _) in enumerate(steps)}
    return NodePlan(nodes, lambda name, stage: True, None), costs


def test_windows_fall_into_step_with_the_layers_though_that_takes_a_short_one():
    layer = [(7, 8), (3, 1)]  # Eight times as much is carried inside a layer as out of it.
    planner, costs = chain((3, 1), *layer * 4)
    stops = [window.stop for window in planner.windows(costs, room=12)]
    assert stops == [1, 3, 5, 7, 9]


def test_windows_are_as_long_as_fits_where_all_cuts_cost_the_same():
    planner, costs = chain(*[(3, 1)] * 10)
    assert planner.windows(costs, room=12) == [range(4), range(4, 8), range(8, 10)]
