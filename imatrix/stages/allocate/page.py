"""A plan as a page: each tensor's bits, and the divergence to expect at every size."""

import math

from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.matrix import Place
from imatrix.report import charts, scatter
from imatrix.report.page import plan_page
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import Plan


def page(model: ModelHeader, plan: Plan, planner: Planner, measured: Sensitivities) -> str:
    bits = {
        name: (plan.types[name], 8 * plan.tensor_bytes[name] / math.prod(model.tensors[name].shape))
        for name in planner.measurable
    }
    points = [
        scatter.Point(name, file_bytes, kld)
        for name, file_bytes, kld in (
            ("THIS PLAN", plan.file_bytes, plan.predicted_kld),
            *planner.curve(measured, plan.refined),
            *planner.ladder(measured),
        )
        if kld is not None
    ]
    text = f"{measured.chunks} chunks of {', '.join(measured.datasets)}"
    facts = {
        "Size": f"{plan.file_bytes / 1e6:,.1f} MB, {plan.bits_per_weight:.2f} bits per weight",
        "Measured on": text,
        "Encoding": "refined" if plan.refined else "standard, with an imatrix",
    }
    if plan.predicted_kld is not None:
        facts["Predicted divergence"] = scatter.decimal(plan.predicted_kld, 3)
    if check := plan.check:
        planned, stock = (scatter.decimal(kld, 3) for kld in (check.kld, check.stock_kld))
        facts["On held-out text"] = f"{planned}, against {stock} for {plan.stock.name}"
    caption = "Plans are labelled with their bits per weight, and stock mixtures with their names."
    return plan_page(
        f"{model.paths[0].name} planned for {plan.size}",
        facts,
        charts.type_map(bits),
        scatter.chart(points, "Predicted KL divergence", caption),
        [[n, kind, f"{b:.2f}"] for n, (kind, b) in bits.items() if Place.of(n).layer is None],
    )
