"""Checks imatrix's results on a GPU, and times it beside llama.cpp's tools there.

It makes its own models, with random weights, and needs no network. The tables that it prints can go
into a bug report. The exit status is 1 if any result is wrong, or was not made on the device.
Where a command's time is limited, take one of --kinds and of --work at a time.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import imatrix
from imatrix import builds
from imatrix.units import parse_size
from tests.support import random_models
from tests.support.distances import FROM_CPU, FROM_HOST, pooled_distance
from tests.support.text import write_text

KINDS = "dense", "moe", "mla"
LARGE = "llama-8b"  # Another kind, of 16 GB.
WORK = "collect", "refine", "plan", "evaluate"
TOOLS = "llama-imatrix", "llama-perplexity", "llama-quantize"
LAYERS = 8
EXPERTS = 32
USED = 4
BATCHES = 1, 4, 8  # In chunks.
PLACEMENTS = {"on the card": ("-ngl", 99), "experts on the CPU": ("-ngl", 99, "--cpu-moe")}
MIXTURE = "Q4_K_M"
CHUNKS = 16  # To refine, to plan and to evaluate.
MOST_OVER_STOCK = 1.2  # In divergence. Random weights leave little to gain, and this is noise.
FROM_PEER = 0.05  # Of a divergence, from llama-perplexity's.
FEWEST_SCORED = 100  # Tokens. With fewer, it prints none.

Row = dict[str, str]


def generate(kind: str, size: int, path: Path) -> Path:
    """An F16 model of about `size` bytes: the widest that fits, and as deep as then fits."""
    if kind == LARGE:
        return random_models.llama_8b(path)
    experts = {} if kind == "dense" else {"experts": EXPERTS, "used": USED}

    def layer_bytes(width: int) -> int:
        inner = 2 * width if kind == "dense" else EXPERTS * min(width, 512)
        return 2 * width * (3 * width + 3 * inner)

    widths = [64, 128, *range(256, 8193, 256)]
    width = max((w for w in widths if LAYERS * layer_bytes(w) <= size), default=widths[0])
    layers = max(2, size // layer_bytes(width))
    make = getattr(random_models, kind)
    return make(path, width=width, layers=layers, weight_type="F16", **experts)


def tool(build: builds.Build, name: str) -> Path | None:
    places = build.libraries, build.libraries.parent / "bin"
    files = (place / f"{name}{ending}" for place in places for ending in ("", ".exe"))
    return next(filter(Path.is_file, files), None)


def timed(*command: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stderr[-400:]}")
    return time.perf_counter() - started, done.stdout


def ours(options: argparse.Namespace, *words: object) -> tuple[float, dict]:
    build = ("--llama-cpp", options.llama_cpp) if options.llama_cpp else ()
    # A run that failed may have left its checkpoint.
    command = sys.executable, "-m", "imatrix", *words, *build, "--no-resume", "--json"
    seconds, printed = timed(*command)
    return seconds, json.loads(printed)


def verdict(right: bool) -> str:
    return "right" if right else "WRONG"


@dataclass
class Trial:
    """Collecting from one model, placed one way."""

    model: Path
    text: Path
    placement: tuple[object, ...]
    options: argparse.Namespace

    def job(self, chunks: int, size: int) -> tuple[object, ...]:
        return "-m", self.model, "-f", self.text, "-c", size, "--chunks", chunks

    def collect(self, chunks: int, size: int, *more: object) -> tuple[float, dict, imatrix.Imatrix]:
        output = self.model.with_name("ours.gguf")
        seconds, summary = ours(
            self.options, "collect", *self.job(chunks, size), *more, "-o", output
        )
        return seconds, summary, imatrix.load(output)

    def check(self) -> Row:
        """On few tokens, since the CPU has to compute them too."""
        shape = 4, min(self.options.ctx_size, 256)
        *_, device = self.collect(*shape, *self.placement, "--sums", "device")
        *_, host = self.collect(*shape, *self.placement, "--sums", "host")
        *_, cpu = self.collect(*shape, "--device", "none", "--matmul", "blas")
        from_host = imatrix.compare(device, host).max_distance
        from_cpu = max(pooled_distance(device[name], entry) for name, entry in cpu.items())
        return {
            "Sums": verdict(from_host < FROM_HOST and from_cpu < FROM_CPU),
            "From the host's sums": f"{from_host:.0e}",
            "From the CPU's": f"{from_cpu:.0e}",
        }

    def race(self, peer: Path, inference: Path) -> Row:
        size = self.options.ctx_size
        output = self.model.with_name("peer.gguf")

        def run(program: Path, chunks: int, batch: int) -> float:
            more = ("--no-ppl", "-o", output) if program == peer else ()
            sizes = "-b", batch * size, "-ub", batch * size
            return timed(program, *self.job(chunks, size), *self.placement, *sizes, *more)[0]

        short = 2 * max(BATCHES)
        seconds, batch = min((run(peer, short, batch), batch) for batch in BATCHES)
        times = min(32, max(1, round(self.options.seconds / seconds)))
        chunks = self.options.chunks or short * times
        theirs = run(peer, chunks, batch)
        plain = run(inference, chunks, max(BATCHES))
        own, summary, _ = self.collect(chunks, size, *self.placement)
        return {
            "Chunks": str(chunks),
            "Seconds, ours / llama-imatrix / inference": f"{own:.1f} / {theirs:.1f} / {plain:.1f}",
            "Speed-up": f"{theirs / own:.2f}×",
            "Time over inference's": f"{own / plain:.2f}×",
            "Its -b and -ub": str(batch * size),
            "MB read back": f"{summary['device_bytes'] / 1e6:,.1f}",
        }


@dataclass
class Ladder:
    """Quantized files of one model, made on all GPUs and judged by llama-perplexity."""

    model: Path
    text: Path
    tools: dict[str, Path]
    options: argparse.Namespace

    @property
    def job(self) -> tuple[object, ...]:
        chunks = self.options.chunks or CHUNKS
        return "-f", self.text, "-c", self.options.ctx_size, "--chunks", chunks

    def peer(self, name: str, model: Path, *more: object) -> tuple[float, str]:
        return timed(self.tools[name], "-m", model, *self.job, "-ngl", 99, *more)

    @cached_property
    def stock(self) -> tuple[float, Path]:
        """The seconds in which llama.cpp's tools make a file, and that file."""
        matrix = self.model.with_name("peer.gguf")
        output = self.model.with_name("stock.gguf")
        collecting, _ = self.peer("llama-imatrix", self.model, "--no-ppl", "-o", matrix)
        quantize = self.tools["llama-quantize"]
        quantizing, _ = timed(quantize, "--imatrix", matrix, self.model, output, MIXTURE)
        return collecting + quantizing, output

    @cached_property
    def base(self) -> tuple[float, Path]:
        logits = self.model.with_name("base.kld")
        seconds, _ = self.peer("llama-perplexity", self.model, "--kl-divergence-base", logits)
        return seconds, logits

    def judge(self, path: Path) -> tuple[float, float]:
        """llama-perplexity's seconds for the base and this file, and the file's divergence."""
        first, logits = self.base
        for _ in range(10):  # It may end before its log is written.
            more = "--kl-divergence-base", logits, "--kl-divergence"
            seconds, printed = self.peer("llama-perplexity", path, *more)
            if found := re.search(r"Mean +KLD: *(\S+)", printed):
                return first + seconds, float(found[1])
        raise RuntimeError(f"llama-perplexity printed no divergence for {path.name}")

    @cached_property
    def stock_judged(self) -> tuple[float, float]:
        return self.judge(self.stock[1])

    def refine(self) -> Row:
        return self._make("--type", MIXTURE, "--refine")

    def plan(self) -> Row:
        return self._make("--size", MIXTURE, "--no-check")

    def evaluate(self) -> Row:
        seconds, result = ours(self.options, "evaluate", self.model, self.stock[1], *self.job)
        theirs, expected = self.stock_judged
        found = result["models"][0]["kld"]
        right = abs(found - expected) <= FROM_PEER * expected
        return self._row(right, found, seconds, theirs, "llama-perplexity")

    def _make(self, *how: object) -> Row:
        output = self.model.with_name("made.gguf")
        words = "quantize", self.model, *how, *self.job, "--sums", "device", "-o", output
        seconds, _ = ours(self.options, *words)
        _, found = self.judge(output)
        right = found <= MOST_OVER_STOCK * self.stock_judged[1]
        return self._row(right, found, seconds, self.stock[0], "llama-imatrix and llama-quantize")

    def _row(self, right: bool, found: float, seconds: float, theirs: float, tools: str) -> Row:
        return {
            "Result": verdict(right),
            "Divergence, ours / theirs": f"{found:.3g} / {self.stock_judged[1]:.3g}",
            "Seconds, ours / theirs": f"{seconds:.1f} / {theirs:.1f}",
            "Their tools": tools,
        }


def failure(error: RuntimeError) -> Row:
    return {"Result": "FAILED", "Cause": " ".join(str(error).split())}


def rows(
    kind: str, text: Path, devices: list[str], tools: dict[str, Path], options: argparse.Namespace
) -> Iterator[Row]:
    """Without `tools`, only the sums are checked."""
    model = generate(kind, options.size, text.with_name("model.gguf"))
    places = list(PLACEMENTS) if kind == "moe" else ["on the card"]
    for device, place in itertools.product(devices if "collect" in options.work else (), places):
        trial = Trial(model, text, ("--device", device, *PLACEMENTS[place]), options)
        try:
            cells = trial.check()
            if tools:
                cells |= trial.race(tools["llama-imatrix"], tools["llama-perplexity"])
        except RuntimeError as error:
            cells = failure(error)
        yield {"Model": f"{kind}, {place}", "Device": device} | cells
    ladder = Ladder(model, text, tools, options)
    for work in options.work:
        if tools and work != "collect":
            try:
                cells = getattr(ladder, work)()
            except RuntimeError as error:
                cells = failure(error)
            yield {"Model": kind, "Work": work} | cells


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", metavar="DIR", help="the build, as for imatrix")
    add("--size", type=parse_size, default="1G", help="of each model (1G)")
    add("--kinds", nargs="+", choices=(*KINDS, LARGE), default=KINDS)
    add("-c", "--ctx-size", type=int, default=512)
    add("--seconds", type=float, default=20, help="roughly, of llama-imatrix's timed run (20)")
    add("--chunks", type=int, help=f"to time (by --seconds to collect, else {CHUNKS})")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--work", nargs="+", choices=WORK, default=WORK)
    either("--no-timing", action="store_true", help="only check the sums")
    options = parser.parse_args(words)
    scored = (options.chunks or CHUNKS) * (options.ctx_size // 2 - 1)
    if scored < FEWEST_SCORED and set(options.work) != {"collect"} and not options.no_timing:
        parser.error(f"llama-perplexity needs {FEWEST_SCORED} scored tokens; raise -c or --chunks.")
    return options


def main(words: list[str] | None = None) -> int:
    options = parse(words)
    report = imatrix.doctor(llama_cpp=options.llama_cpp)
    if not report.ok:
        sys.exit(report.error)
    described = {str(each["name"]): each["description"] for each in report.devices}
    devices = [name for name in described if name not in ("CPU", "BLAS", "Accelerate")]
    if not devices:
        sys.exit("This build of llama.cpp sees no GPU; `imatrix doctor` shows what it sees.")
    build = builds.find(options.llama_cpp)
    tools = {name: path for name in TOOLS if (path := tool(build, name))}
    print(f"Build: {report.build}. Devices: {'; '.join(map(' is '.join, described.items()))}.")
    print(f"--size is {options.size / 1e6:,.1f} MB. Times are of whole processes.")
    if missing := " and ".join(name for name in TOOLS if name not in tools):
        if "collect" not in options.work:
            sys.exit(f"That work is judged by llama.cpp's tools; build {missing}.")
        print(f"Only the sums are checked, since the build lacks {missing}.")
    if missing or options.no_timing:
        tools = {}
    failed = False
    heading: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        chunks = max(options.chunks or 0, 64 * max(BATCHES))
        text = write_text(Path(scratch, "text.txt"), (chunks + 1) * options.ctx_size)
        for kind in options.kinds:
            for row in rows(kind, text, devices, tools, options):
                if heading != list(row):
                    heading = list(row)
                    print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                print(f"| {' | '.join(row.values())} |", flush=True)
                failed |= "right" not in row.values()
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except imatrix.ImatrixError as refusal:
        sys.exit(str(refusal))
