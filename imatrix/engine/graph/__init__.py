"""Recording a model's graph, planning what happens at each node, and following that plan."""
