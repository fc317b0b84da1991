"""Checks each GPU's sums against the CPU's, and times imatrix against llama.cpp's tools there.

It makes its own models, with random weights, and needs no network. The table that it prints can go
into a bug report. The exit status is 1 if any sums are wrong, or were not made on the device.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import imatrix
from imatrix import builds
from imatrix.units import parse_size
from tests.support import random_models
from tests.support.distances import FROM_CPU, FROM_HOST, pooled_distance
from tests.support.text import write_text

KINDS = "dense", "moe", "mla"
LAYERS = 8
EXPERTS = 32
USED = 4
BATCHES = 1, 4, 8  # In chunks.
PLACEMENTS = {"on the card": ("-ngl", 99), "experts on the CPU": ("-ngl", 99, "--cpu-moe")}


def generate(kind: str, size: int, path: Path) -> Path:
    """An F16 model of about `size` bytes: the widest that fits, and as deep as then fits."""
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


@dataclass
class Trial:
    """One model, placed one way."""

    model: Path
    text: Path
    placement: tuple[object, ...]
    options: argparse.Namespace

    def job(self, chunks: int, size: int) -> tuple[object, ...]:
        return "-m", self.model, "-f", self.text, "-c", size, "--chunks", chunks

    def collect(self, chunks: int, size: int, *more: object) -> tuple[float, dict, imatrix.Imatrix]:
        output = self.model.with_name("ours.gguf")
        command = [sys.executable, "-m", "imatrix", "collect", *self.job(chunks, size), *more]
        if self.options.llama_cpp:
            command += ["--llama-cpp", self.options.llama_cpp]
        # A trial that failed may have left its checkpoint.
        seconds, printed = timed(*command, "-o", output, "--no-resume", "--json")
        return seconds, json.loads(printed), imatrix.load(output)

    def check(self) -> tuple[bool, dict[str, str]]:
        """On few tokens, since the CPU has to compute them too."""
        shape = 4, min(self.options.ctx_size, 256)
        *_, device = self.collect(*shape, *self.placement, "--sums", "device")
        *_, host = self.collect(*shape, *self.placement, "--sums", "host")
        *_, cpu = self.collect(*shape, "--device", "none", "--matmul", "blas")
        from_host = imatrix.compare(device, host).max_distance
        from_cpu = max(pooled_distance(device[name], entry) for name, entry in cpu.items())
        cells = {"From the host's sums": f"{from_host:.0e}", "From the CPU's": f"{from_cpu:.0e}"}
        return from_host < FROM_HOST and from_cpu < FROM_CPU, cells

    def race(self, peer: Path, inference: Path) -> dict[str, str]:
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
        ours, summary, _ = self.collect(chunks, size, *self.placement)
        return {
            "Chunks": str(chunks),
            "Seconds, ours / llama-imatrix / inference": f"{ours:.1f} / {theirs:.1f} / {plain:.1f}",
            "Speed-up": f"{theirs / ours:.2f}×",
            "Time over inference's": f"{ours / plain:.2f}×",
            "Its -b and -ub": str(batch * size),
            "MB read back": f"{summary['device_bytes'] / 1e6:,.1f}",
        }


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", metavar="DIR", help="the build, as for imatrix")
    add("--size", type=parse_size, default="1G", help="of each model (1G)")
    add("--kinds", nargs="+", choices=KINDS, default=KINDS)
    add("-c", "--ctx-size", type=int, default=512)
    add("--seconds", type=float, default=20, help="roughly, of llama-imatrix's timed run (20)")
    add("--chunks", type=int, help="to time, in place of --seconds")
    add("--no-timing", action="store_true", help="only check the sums")
    return parser.parse_args(words)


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
    tools = [tool(build, name) for name in ("llama-imatrix", "llama-perplexity")]
    timing = all(tools) and not options.no_timing
    print(f"Build: {report.build}. Devices: {'; '.join(map(' is '.join, described.items()))}.")
    print(f"Models of about {options.size / 1e6:,.1f} MB. Times are of whole processes.")
    if not all(tools):
        print("Nothing is timed, since the build lacks llama-imatrix or llama-perplexity.")
    failed = False
    heading = True
    with tempfile.TemporaryDirectory() as scratch:
        chunks = max(options.chunks or 0, 64 * max(BATCHES))
        text = write_text(Path(scratch, "text.txt"), (chunks + 1) * options.ctx_size)
        for kind in options.kinds:
            model = generate(kind, options.size, Path(scratch, "model.gguf"))
            places = list(PLACEMENTS) if kind == "moe" else ["on the card"]
            for device, place in itertools.product(devices, places):
                trial = Trial(model, text, ("--device", device, *PLACEMENTS[place]), options)
                try:
                    right, cells = trial.check()
                    if timing:
                        cells |= trial.race(*tools)
                except RuntimeError as error:
                    print(f"| {kind}, {place} | {device} | {' '.join(str(error).split())} |")
                    failed = True
                    continue
                row = {"Model": f"{kind}, {place}", "Device": device}
                row |= {"Sums": "right" if right else "WRONG"} | cells
                if heading:
                    print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
                print(f"| {' | '.join(row.values())} |", flush=True)
                failed |= not right
                heading = False
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except imatrix.ImatrixError as refusal:
        sys.exit(str(refusal))
