"""A plan as a page: each tensor's bits, and the divergence to expect at every size."""

import math

from imatrix.formats.model import ModelHeader
from imatrix.formats.sensitivities import Sensitivities
from imatrix.matrix import Place
from imatrix.report import charts, page as pages
from imatrix.report.scatter import Point, Scatter
from imatrix.report.tables import Table
from imatrix.report.text import counted, decimal
from imatrix.stages.allocate.planner import Planner
from imatrix.stages.allocate.plans import Estimate, Plan
from imatrix.units import byte_size


def page(model: ModelHeader, plan: Plan, planner: Planner, measured: Sensitivities) -> str:
    bits = {
        name: (plan.types[name], 8 * plan.tensor_bytes[name] / math.prod(model.tensors[name].shape))
        for name in planner.measurable
    }
    series = {
        "This plan": [Estimate("THIS PLAN", plan.file_bytes, plan.predicted_kld)],
        "Plans of other sizes": planner.curve(measured, plan.refined),
        "Stock mixtures": planner.ladder(measured),
    }
    points = [
        Point(name, file_bytes, kld, series=label)
        for label, estimates in series.items()
        for name, file_bytes, kld in estimates
        if kld is not None
    ]
    facts = {
        "Size": f"{byte_size(plan.file_bytes)}, {plan.bits_per_weight:.2f} bits per weight",
        "Measured on": f"{counted(measured.chunks, 'chunk')} of {', '.join(measured.datasets)}",
    }
    if plan.predicted_kld is not None:
        facts["Predicted divergence on that text"] = decimal(plan.predicted_kld, 3)
    facts["Encoding"] = "refined" if plan.refined else "standard, with an imatrix"
    if fit := plan.fit:
        facts["Memory"] = f"{byte_size(fit.memory_bytes)} at a context of {fit.context:,} tokens"
    if speed := plan.speed:
        facts["Expected speed"] = f"{speed.ratio:.0%} of {speed.mixture}'s, on {speed.place}"
    if plan.check and plan.check.replaced:
        worse = f"{decimal(plan.check.kld, 3)} for the plan that {plan.stock.name} replaced"
        facts["On held-out text"] = f"{decimal(plan.check.stock_kld, 3)}, against {worse}"
    elif plan.check:
        stock = f"{decimal(plan.check.stock_kld, 3)} for {plan.stock.name}"
        facts["On held-out text"] = f"{decimal(plan.check.kld, 3)}, against {stock}"
    note = (
        "Lower and further left is better. Plans are labelled with their bits per weight. The "
        "figures hold only for the text that was measured on."
    )
    others = [[n, kind, f"{b:.2f}"] for n, (kind, b) in bits.items() if Place.of(n).layer is None]
    return pages.page(
        f"{model.paths[0].name} planned for {plan.size}",
        facts,
        [charts.type_map(bits), Scatter(points, "Predicted KL divergence", note)],
        Table(["Tensor", "Type", "Bits per weight"], others, left=2),
        "Outside the layers",
    )
