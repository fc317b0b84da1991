"""Times `imatrix collect` against `llama-imatrix --no-ppl`: same engine, text and cores."""

import argparse
import hashlib
import json
import platform
import re
import shlex
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from imatrix.formats.imatrices import load
from imatrix.formats.model import read_model
from imatrix.tools.compare import compare
from scripts.floor import flops_per_token, peak_flops
from scripts.measure import measure
from tests.support import llama_tools
from tests.support.cache import cached, folder
from tests.support.real_models import prepare
from tests.support.text import DATA, write_text

CASES = {
    "smollm2-bf16": 32,
    "smollm2-f16": 32,
    "granite-bf16": 12,
    "granite-q8_0": 12,
    "granite4-bf16": 16,
}
CHUNK_SIZE = 512
CHARACTERS_PER_CHUNK = 5 * CHUNK_SIZE
TRIAL_CHUNKS = 2
IMATRIX = [sys.executable, "-m", "imatrix"]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def processor() -> str:
    if sys.platform == "linux":
        described = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"model name\s*: (.*)", described):
            features = re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16)\b", described)
            return " ".join([name[1], *sorted(set(features))])
    return platform.processor() or platform.machine()


def busy() -> bool:
    return psutil.cpu_percent(interval=0.5) > 20


def job(model: Path, text: Path, output: Path, chunks: int, size: int = CHUNK_SIZE) -> list[object]:
    """The arguments that both sides share."""
    return ["-m", model, "-f", text, "-o", output, "-c", size, "--chunks", chunks]


def peer_command() -> list[object]:
    return [llama_tools.tool("llama-imatrix"), "--no-ppl"]


def best_peer_settings(model: Path, text: Path, scratch: Path) -> list[str]:
    """Tries one change at a time, and keeps each that makes a short run faster."""
    changes = [{"-fa": "off"}, {"-b": "1024", "-ub": "1024"}]
    if (physical := psutil.cpu_count(logical=False) or cores()) < cores():
        changes.append({"-t": str(physical)})

    def search(path: Path) -> None:
        def trial(settings: dict[str, str]) -> tuple[float, list[str], dict[str, str]]:
            words = [word for pair in settings.items() for word in pair]
            arguments = job(model, text, path.with_suffix(".gguf"), TRIAL_CHUNKS)
            seconds = measure([*peer_command(), *arguments, *words]).seconds
            say(f"  trial of llama-imatrix {shlex.join(words)}: {seconds:.1f} s")
            return seconds, words, settings

        best = trial({"-b": "512", "-ub": "512", "-t": str(cores()), "-fa": "on"})
        for change in changes:
            best = min(best, trial(best[2] | change))
        path.write_text(json.dumps(best[1]))

    setting = f"{processor()} {cores()} {llama_tools.tools().name} {changes}"
    name = f"trials/{model.stem}-{hashlib.sha256(setting.encode()).hexdigest()[:12]}.json"
    if busy() and not (folder() / name).exists():
        # A choice that other work has skewed must not handicap the peer in later runs.
        search(found := scratch / "trial.json")
    else:
        found = cached(name, search)
    return json.loads(found.read_text())


def chunk_count(name: str, options: argparse.Namespace) -> int:
    """By default as many tokens whatever the chunks' size, and a chunk for each core."""
    usual = CASES[name] * options.times * CHUNK_SIZE // options.ctx_size
    return options.chunks or max(usual, cores())


def run_case(name: str, text: Path, scratch: Path, options: argparse.Namespace) -> dict[str, Any]:
    say(name)
    model, chunks = prepare(name), chunk_count(name, options)
    with model.open("rb") as file:  # Into the page cache.
        while file.read(1 << 24):
            pass
    settings = options.peer or best_peer_settings(model, text, scratch)
    commands = {
        "ours": [*IMATRIX, "collect", *options.ours],
        "peer": [*peer_command(), *settings],
    }
    outputs = {side: options.json.with_name(f"{name}-{side}.gguf") for side in commands}
    # The first run on a machine measures for `--matmul auto`, and later ones remember.
    measure([*commands["ours"], *job(model, text, outputs["ours"], min(chunks, cores()))])

    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in commands}
    for index in range(options.rounds):
        for side in sorted(commands, reverse=index % 2 == 1):
            outputs[side].unlink(missing_ok=True)
            run = measure(
                [*commands[side], *job(model, text, outputs[side], chunks, options.ctx_size)]
            )
            say(f"  round {index + 1}, {side}: {run.seconds:.1f} s")
            runs[side].append(asdict(run))

    ours, theirs = load(outputs["ours"]), load(outputs["peer"])
    if (ours.chunk_count, theirs.chunk_count) != (chunks, chunks):
        sys.exit(
            f"{text} gave {ours.chunk_count} chunks to imatrix and {theirs.chunk_count} to "
            f"llama-imatrix, not {chunks}: give a longer --text or fewer --chunks."
        )
    comparison = compare(ours, theirs)
    if comparison.only_in_second:
        sys.exit(f"Only llama-imatrix wrote {', '.join(comparison.only_in_second)}.")
    return {
        "case": name,
        "chunks": chunks,
        "size": options.ctx_size,
        "peer_settings": settings,
        "runs": runs,
        "median_distance": comparison.median_distance,
        "max_distance": comparison.max_distance,
        "flops": flops_per_token(read_model(model)) * chunks * options.ctx_size,
    }


def table_row(case: dict[str, Any], peak: float) -> dict[str, str]:
    ours, theirs = ([run["seconds"] for run in case["runs"][side]] for side in ("ours", "peer"))
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    floor = case["flops"] / peak

    def memory(side: str) -> str:
        most = max(run["peak_bytes"] or 0 for run in case["runs"][side])
        return f"{most / 1e6:,.0f}" if most else "unknown"

    return {
        "Model": case["case"],
        "Chunks": f"{case['chunks']} × {case['size']:,}",
        "Speed-up (range)": f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
        "Seconds, ours / peer": f"{median(ours):.1f} / {median(theirs):.1f}",
        "Peak MB, ours / peer": f"{memory('ours')} / {memory('peer')}",
        "Distance, median / largest": f"{case['median_distance']:.1e} / {case['max_distance']:.1e}",
        "Ours / floor": f"{median(ours) / floor:.2f}× of {floor:.1f} s",
        "Peer's settings": f"`{shlex.join(case['peer_settings'])}`",
    }


def report(results: dict[str, Any]) -> str:
    rows = [table_row(case, results["peak_flops"]) for case in results["cases"]]
    table = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            f"{results['cores']} cores of {results['processor']}; float32 matmul peaks at "
            f"{results['peak_flops'] / 1e9:.0f} GFLOPS.",
            f"Rounds: {results['rounds']}. Text: {results['text']}. "
            f"Our options: {shlex.join(results['options']) or 'the defaults'}.",
            f"`imatrix --help` takes {results['help_seconds']:.2f} s.",
        ]
    )


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description=__doc__,
        epilog="Arguments after `--` go to `imatrix collect`: -- --matmul ggml",
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (all)")
    add("--text", type=Path, help="a plain text file (documents of the built-in corpus)")
    add("--rounds", type=positive, default=3, help="runs of each side (%(default)s)")
    add("--chunks", type=positive, help="in place of each case's own number")
    add("--times", type=positive, default=1, help="multiplies each case's own number of chunks")
    add("-c", "--ctx-size", type=positive, default=CHUNK_SIZE, help="(%(default)s)")
    add("--peer", type=shlex.split, metavar="'ARGS'", help="llama-imatrix's settings (by trial)")
    add("--json", type=Path, default=DATA.parent / "out/benchmark.json", help="(%(default)s)")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_intermixed_args(words[:cut], argparse.Namespace(ours=words[cut + 1 :]))
    options.cases = options.cases or list(CASES)
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"{unknown[0]} is none of {', '.join(CASES)}")
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is no file")
    return options


def main() -> None:
    options = parse_arguments()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    if busy():
        say("Other work is running on this machine, so the times will mislead.")
    results = {
        "processor": processor(),
        "cores": cores(),
        "engine": llama_tools.RELEASE,
        "rounds": options.rounds,
        "text": options.text.name if options.text else "the built-in corpus",
        "options": options.ours,
        "help_seconds": median(measure([*IMATRIX, "--help"]).seconds for _ in range(5)),
        "peak_flops": peak_flops(),
        "cases": [],
    }
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        most = max(chunk_count(name, options) for name in options.cases)
        longest = max(most * options.ctx_size // CHUNK_SIZE + 1, TRIAL_CHUNKS)
        text = options.text or write_text(scratch / "text.txt", longest * CHARACTERS_PER_CHUNK)
        for name in options.cases:
            results["cases"].append(run_case(name, text, scratch, options))
            # A busy moment can only lower a reading of the peak.
            results["peak_flops"] = max(results["peak_flops"], peak_flops())
            options.json.write_text(json.dumps(results, indent=2))
    print(report(results))
    say(f"Every run is in {options.json}")


if __name__ == "__main__":
    main()
