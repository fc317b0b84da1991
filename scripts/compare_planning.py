"""`imatrix quantize --size` against the stock mixture of that size, with the best imatrix.

    python -m scripts.compare_planning wiki.test.raw zipfile.py

Prints the table of docs/planning.md, and ends with status 1 unless the plan gains in every cell.
The columns that --without can leave out are `fixed`, `refined` and `alike`.
"""

import json
import statistics
import sys

import gguf

import imatrix
from scripts import judging
from scripts.judging import Bench, percent, seconds, step
from tests.support.real_models import prepare

MODELS = "granite4-bf16", "granite-bf16"
SIZES = "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M"
MEASURED_CHUNKS = 4


def sensitivities(bench, **text):
    def measure(path):
        imatrix.plan(bench.model, None, "8bpw", sensitivities=path, check=False, **options)

    options = bench.text | {"chunks": MEASURED_CHUNKS, "threads": bench.threads} | text
    return step("sensitivities.json", measure, bench.model, *options.values(), judging.PACKAGE)


def predicted(bench, plan, text):
    """The plan's divergence on a judging text, from measuring a part of it that is not judged."""
    size = judging.JUDGED_SIZE
    chunks = MEASURED_CHUNKS * judging.CALIBRATION_SIZE // size
    file = sensitivities(bench, files=text, ctx_size=size, chunks=chunks)
    costs = json.loads(file.read_bytes())["standard"]
    return sum(row.get(plan.types[name], 0) for name, row in costs.items())


def planned(bench, size, **pins):
    """llama-quantize makes it from the recipe, with the stock mixture's imatrix."""
    plan = imatrix.plan(bench.model, None, size, sensitivities=sensitivities(bench), **pins)
    recipe = step("recipe.txt", lambda path: path.write_text(plan.text), plan.text)
    return plan, bench.standard(plan.type, "--tensor-type-file", recipe)


def row(bench, size):
    """Its columns, and its cells by the names of theirs."""
    stock, (plan, model) = bench.standard(size), planned(bench, size)
    models, without = {"types": model}, bench.arguments.without
    if "fixed" not in without:
        tensors = (t for t in gguf.GGUFReader(stock).tensors if t.name in judging.ENDS)
        pins = {f"^{tensor.name}$": tensor.tensor_type.name for tensor in tensors}
        models["fixed"] = planned(bench, size, tensor_type=pins)[1]
    if "refined" not in without:
        models["refined"] = bench.refined(
            size=size, sensitivities=sensitivities(bench), check=False
        )
    if any(path.stat().st_size > stock.stat().st_size for path in models.values()):
        sys.exit(f"A plan for {size} is larger than that mixture.")
    cells = dict(zip(models, bench.cells(stock, *models.values()), strict=True))
    columns = [
        ", ".join(f"{cell.standard:#.3g}" for cell in cells["types"]),
        *(", ".join(map(str, cells.get(name, ()))) for name in ("types", "fixed", "refined")),
        percent(plan.predicted_kld / statistics.mean(cell.ours for cell in cells["types"]) - 1),
        "",
    ]
    if "alike" not in without:
        pairs = zip((bench.arguments.prose, bench.arguments.code), cells["types"], strict=True)
        columns[-1] = ", ".join(percent(predicted(bench, plan, t) / c.ours - 1) for t, c in pairs)
    return columns, cells


def main(words=None):
    arguments, changes = judging.parse(__doc__, words, MODELS, SIZES, 16), {}
    gains = "Types alone | Ends fixed | With `--refine`"
    print(f"| Model | Size | Stock | {gains} | Prediction | From like text |")
    print("|---|---|" + "--:|" * 6)
    notes = []
    for name in arguments.models:
        bench = Bench(prepare(name), arguments)
        notes.append(f"Measuring {name} took {seconds(sensitivities(bench)):.0f} s.")
        for size in arguments.types:
            columns, cells = row(bench, size)
            print(f"| {name} | {size} | {' | '.join(columns)} |", flush=True)
            for column, pair in cells.items():
                changes.setdefault(column, []).extend(cell.change for cell in pair)
    means = (f"Mean of {name}: {percent(statistics.mean(of))}." for name, of in changes.items())
    print("", *means, *notes, sep="\n")
    return 0 if max(changes["types"]) < 0 else 1


if __name__ == "__main__":
    sys.exit(main())
