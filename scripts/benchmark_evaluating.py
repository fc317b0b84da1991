"""Times `imatrix evaluate` against llama-perplexity, on eight quantized models of Granite 4.0 350M.

    python -m scripts.benchmark_evaluating [--chunks N] [--text TEXT] [--from-their-base]

Each side runs the base, saves its predictions, and scores the eight. The tables give the times, the
base files' sizes, and each shared figure's largest gap. The status is 1 if a target is missed.
"""

import argparse
import hashlib
import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

from scripts.benchmark import busy, cores, processor, say
from scripts.compare_quantizing import LAST, ours, perplexity_log, theirs, timed
from tests.support.cache import cached
from tests.support.llama_tools import tools
from tests.support.real_models import prepare
from tests.support.text import DATA

TYPES = ("q2_k", "q3_k_m", "q4_0", "q4_k_m", "q5_0", "q5_k_m", "q6_k", "q8_0")
SPEED_UP, SIZE, TOLERANCE = 1.5, 0.1, 0.02
# Our keys, for the value and the error on each of llama-perplexity's lines.
LINES = {
    r"Mean PPL\(Q\)": ("perplexity", "perplexity_error"),
    r"Mean PPL\(Q\)/PPL\(base\)": ("perplexity_ratio",),
    r"Mean +KLD": ("kld", "kld_token_error"),
    r"Median +KLD": ("kld_median",),
    r"99\.0% +KLD": ("kld_p99",),
    r"99\.9% +KLD": ("kld_p999",),
    r"Maximum KLD": ("kld_max",),
    r"Mean +Δp": ("delta_p", "delta_p_error"),
    r"RMS Δp": ("delta_p_rms",),
    r"Same top p": ("same_top",),
}


def their_figures(log):
    """By our keys: each figure, and what its last digit is worth."""
    found = {}
    for label, keys in LINES.items():
        line = re.search(label + r" *:(.*)", log)[1]
        unit = 0.01 if "%" in line else 1
        for key, number in zip(keys, re.findall(r"-?\d+\.\d+", line), strict=False):
            found[key] = float(number) * unit, unit / 10 ** len(number.partition(".")[2])
    return found


def best_settings(model, text):
    """The fastest on two chunks, of the changes that leave a model's weights as users run them."""

    def search(path):
        def trial(settings):
            words = [word for pair in settings.items() for word in pair]
            job = "-m", model, "-f", text, "--chunks", 2, "--no-warmup"
            seconds = timed(theirs, "llama-perplexity", *job, *words)[1]
            say(f"  trial of llama-perplexity {shlex.join(words)}: {seconds:.1f} s")
            return seconds, words, settings

        best = trial({"-b": "512", "-ub": "512", "-fa": "on", "-t": str(cores()), "-fit": "off"})
        for change in ({"-fa": "off"}, {"-b": "1024", "-ub": "1024"}, {"-ub": "256"}):
            best = min(best, trial(best[2] | change))
        path.write_text(json.dumps(best[1]))

    machine = hashlib.sha256(f"{processor()} {cores()} {tools().name}".encode()).hexdigest()[:12]
    return json.loads(cached(f"trials/perplexity-{machine}.json", search).read_text())


def largest_gaps(scores, logs):
    """For each figure, the largest relative gap beyond the rounding of its print, and its type."""
    gaps = {}
    for kind, score, log in zip(TYPES, scores, logs, strict=True):
        for key, (value, digit) in their_figures(log).items():
            gap = max(0, abs(score[key] - value) - digit / 2) / max(abs(value), digit)
            gaps[key] = max(gaps.get(key, (0, kind)), (gap, kind))
    return gaps


def compare(arguments, folder):
    base, models = prepare("granite4-bf16"), [prepare(f"granite4-{kind}") for kind in TYPES]
    if busy():
        sys.exit("Other work is using this machine; run this when it is idle.")
    for model in (base, *models):
        model.read_bytes()  # Into the page cache.
    settings = best_settings(prepare("granite4-q4_k_m"), arguments.text)
    # Another kind of attention is other arithmetic, so we take the one that llama-perplexity does.
    attention = settings[settings.index("-fa") :][:2]
    ours("evaluate", models[0], "--chunks", 1)  # Compiles our kernels, once for a machine.
    files = {"theirs": folder / "logits", "ours": folder / "base"}
    text = "-f", arguments.text, "--chunks", arguments.chunks
    options = *settings, "--no-warmup", "--kl-divergence-base", files["theirs"]

    def nine_runs():
        theirs("llama-perplexity", "-m", base, *text, *options)
        return [theirs("llama-perplexity", "-m", m, *options, "--kl-divergence") for m in models]

    job = *models, *attention, "--no-resume"
    matmul = "--matmul", arguments.matmul
    result, our_time = timed(
        ours, "evaluate", base, *job, *text, *matmul, "--save-base", files["ours"]
    )
    logs, their_time = timed(nine_runs)
    logs = [  # A second try is not timed.
        log if LAST in log else perplexity_log(LAST, "-m", model, *options, "--kl-divergence")
        for log, model in zip(logs, models, strict=True)
    ]
    gaps = {"From our base": largest_gaps(result["models"], logs)}
    if arguments.from_their_base:
        scores = ours("evaluate", files["theirs"], *job)["models"]
        gaps["From its base"] = largest_gaps(scores, logs)

    our_size, their_size = (files[side].stat().st_size / 1e6 for side in ("ours", "theirs"))
    speed_up, share = their_time / our_time, our_size / their_size
    print(f"{processor()}, {cores()} cores, {result['chunks']} chunks, {shlex.join(settings)}\n")
    print("| | imatrix | llama-perplexity | Ratio |\n|---|--:|--:|--:|")
    print(f"| Seconds | {our_time:.1f} | {their_time:.1f} | {speed_up:.2f} times as fast |")
    print(f"| Base file, MB | {our_size:.1f} | {their_size:.1f} | {share:.1%} |\n")
    print(f"| Largest gap | {' | '.join(gaps)} |\n|---|{'--:|' * len(gaps)}")
    for key in gaps["From our base"]:
        cells = ("{:.2%} ({})".format(*each[key]) for each in gaps.values())
        print(f"| `{key}` | {' | '.join(cells)} |")
    worst = max(gap for each in gaps.values() for gap, _ in each.values())
    return speed_up >= SPEED_UP and share <= SIZE and worst <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, default=DATA / "evaluation.txt")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--matmul", default="auto", help="for our base")
    parser.add_argument("--from-their-base", action="store_true", help="score the eight again")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if compare(parser.parse_args(), Path(folder)) else 1)


if __name__ == "__main__":
    main()
