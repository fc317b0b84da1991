"""`imatrix quantize --refine` against llama-quantize with a standard imatrix from the same text.

    python -m scripts.compare_refining wiki.valid.raw wiki.test.raw zipfile.py

Prints the tables of docs/refining.md, and ends with status 1 if a target is missed. Each finished
step is kept in the development cache's folder `refining`: delete it after a change to the code.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from scripts import peer
from scripts.cache import cached
from scripts.measure import measure
from scripts.models import prepare

TYPES = {
    "smollm2-bf16": ("IQ4_NL", "Q4_0"),
    "gpt2-f16": ("Q3_K_M", "Q4_K_M"),
    "granite-bf16": ("Q3_K_M", "Q4_K_M"),
}
JUDGED_CHUNKS = {"smollm2-bf16": 12, "gpt2-f16": 12, "granite-bf16": 6}
SKIPPED_CHUNKS = 16  # The damping was chosen on the start of wiki.test.raw, and on argparse.py.
BUILT_IN_GAIN, OWN_TEXT_GAIN = 0.15, 0.25
MEMORY, EXTRA_SECONDS = 2 << 30, 600
IMATRIX = sys.executable, "-m", "imatrix"


def step(make, *facts):
    """The folder that `make` fills, once for these facts. A file counts by its content."""
    known = [fact.read_bytes() if isinstance(fact, Path) else fact for fact in facts]

    def fill(folder):
        folder.mkdir()
        make(folder)

    return cached(f"refining/{hashlib.sha256(repr(known).encode()).hexdigest()[:16]}", fill)


def measured(command, *facts):
    """Runs `command(output)`. Returns the output, the seconds, and a refining run's memory.

    That counts from when the model is loaded, which is when the output is begun.
    """

    def make(folder):
        cost = measure(command(folder / "output.gguf"), lambda: any(folder.glob("*/part-*")))
        (folder / "cost.json").write_text(json.dumps(asdict(cost)))

    folder = step(make, *facts)
    return folder / "output.gguf", json.loads((folder / "cost.json").read_text())


def calibration(text, chunks):
    return ["--chunks", chunks, *(["-f", text] if text else [])]


def collected(name, text, chunks):
    command = [*IMATRIX, "collect", "-m", prepare(name), *calibration(text, chunks)]
    return measured(lambda output: [*command, "-o", output], "collect", name, text, chunks)


def standard(name, kind, text, chunks):
    matrix, _ = collected(name, text, chunks)
    command = [peer.tool("llama-quantize"), "--imatrix", matrix, prepare(name)]
    return measured(lambda output: [*command, output, kind], "standard", name, kind, text, chunks)


def refined(name, kind, text, chunks):
    command = [*IMATRIX, "quantize", prepare(name), "--type", kind, "--refine"]
    command += ["--max-memory", MEMORY, *calibration(text, chunks)]
    return measured(lambda output: [*command, "-o", output], "refined", name, kind, text, chunks)


def evaluated(name, models, text):
    def make(folder):
        command = [*IMATRIX, "evaluate", prepare(name), *models, "-f", text, "--json"]
        with (folder / "result.json").open("w") as file:
            command += ["--from-chunk", SKIPPED_CHUNKS, "--chunks", JUDGED_CHUNKS[name]]
            words = map(str, command)
            subprocess.run(list(words), stdout=file, check=True)

    folder = step(make, "evaluate", [model.parent.name for model in models], text)
    return json.loads((folder / "result.json").read_text())


def pair_in(result, first, second):
    """The two divergences, the error of their difference, and whether noise explains it."""
    klds = {model["path"]: model["kld"] for model in result["models"]}
    paths = str(first), str(second)
    [paired] = (d for d in result["differences"] if (d["first"], d["second"]) == paths)
    return klds[paths[0]], klds[paths[1]], paired["kld_error"], paired["within_noise"]


def compare(name, text, arguments):
    """For each type: the figures on prose and on code, and the costs."""
    made = [
        [way(name, kind, text, arguments.chunks) for way in (standard, refined)]
        for kind in TYPES[name]
    ]
    models = [model for pair in made for model, _ in pair]
    results = [evaluated(name, models, judge) for judge in (arguments.prose, arguments.code)]
    for kind, ((first, _), (second, cost)) in zip(TYPES[name], made, strict=True):
        extra = cost["seconds"] - collected(name, text, arguments.chunks)[1]["seconds"]
        figures = [pair_in(result, first, second) for result in results]
        yield text, name, kind, figures, {**cost, "extra": extra}


def print_gains(rows):
    """Returns the mean gain on prose and on code, and whether any loss is beyond the noise."""
    print("| Model | Type | Prose | Change | Code | Change |\n|---|---|--:|--:|--:|--:|")
    gains, worse = [], False
    for _, name, kind, figures, _ in rows:
        cells = []
        for before, after, error, noise in figures:
            change = f"{after / before - 1:+.0%} ± {error / before:.0%}" + " (noise)" * noise
            cells += [f"{before:.4f} → {after:.4f}", change]
            worse |= after > before and not noise
        gains.append([1 - after / before for before, after, _, _ in figures])
        print("|", " | ".join([name, kind, *cells]), "|")
    prose, code = map(statistics.mean, zip(*gains, strict=True))
    print(f"| Mean | | | {-prose:+.1%} | | {-code:+.1%} |\n")
    return prose, code, worse


def print_costs(rows):
    print("| Model | Type | Seconds | Beyond `collect` | Peak once loaded |\n|---|---|--:|--:|--:|")
    for _, name, kind, _, cost in rows:
        peak = f"{cost['peak_bytes'] / 2**20:,.0f} MiB" if cost["peak_bytes"] else "unknown"
        print(f"| {name} | {kind} | {cost['seconds']:.0f} | {cost['extra']:.0f} | {peak} |")
    costs = [(cost["extra"], cost["peak_bytes"] or 0) for *_, cost in rows]
    return all(extra <= EXTRA_SECONDS and 0 < peak <= MEMORY for extra, peak in costs)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("calibration", type=Path, help="prose, beside the built-in corpus")
    parser.add_argument("prose", type=Path, help="to judge on, of the same kind as that")
    parser.add_argument("code", type=Path, help="to judge on")
    parser.add_argument("--chunks", type=int, default=16, help="to calibrate on (%(default)s)")
    parser.add_argument("--models", nargs="+", choices=TYPES, default=list(TYPES))
    arguments = parser.parse_args()
    studies = itertools.product((None, arguments.calibration), arguments.models)
    rows = [row for text, name in studies for row in compare(name, text, arguments)]

    print("Calibrated on the built-in corpus:\n")
    prose, code, worse = print_gains([row for row in rows if row[0] is None])
    met = (prose + code) / 2 >= BUILT_IN_GAIN and not worse
    print(f"Calibrated on {arguments.calibration.name}:\n")
    met &= print_gains([row for row in rows if row[0]])[0] >= OWN_TEXT_GAIN
    met &= print_costs([row for row in rows if row[0] and row[1] == "granite-bf16"])
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
