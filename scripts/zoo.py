"""Collects from a model of every architecture, and checks the results against llama.cpp's tools.

Usage: python -m scripts.zoo [--only STEP]... [--vulkan] [NAME]...
With --vulkan it checks only the sums on a device, on Mesa's software driver.
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import imatrix
from imatrix.encode.verdict import check
from imatrix.formats.model import read_model
from imatrix.tools.compare import distance
from scripts.gpu_check import FROM_CPU, FROM_HOST, pooled_distance
from tests.support import builds, llama_tools
from tests.support.real_models import prepare
from tests.support.text import write_text

SIZE, CHUNKS = 64, 2
STEPS = ("peer", "reference", "matmul", "streaming", "quantize")
ROOT = Path(__file__).resolve().parent.parent
_ENTRY_FAILURES = re.compile(
    r"[Mm]issing importance matrix|imatrix size .* is different|requires an imp"
)
# The architectures on which llama-imatrix aborts, and what it says then.
_PEER_ABORTS = dict.fromkeys(["bert", "t5"], "GGML_ASSERT(!llama_vocab_get_add_eos(vocab))")


def models() -> dict[str, Path]:
    return llama_tools.zoo() | {"minilm": prepare("minilm-f16"), "t5": prepare("t5-f16")}


def smallest_budget(model: Path, text: Path, **options) -> str:
    try:
        imatrix.collect(model, text, max_memory="1M", **options)
    except imatrix.OptionError as refusal:
        return re.search(r"works is (\w+)", str(refusal))[1]
    raise AssertionError("1M was accepted")


def largest_distance(ours: imatrix.Imatrix, theirs: imatrix.Imatrix) -> float:
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    return np.max([distance(ours[name], theirs[name]) for name in theirs])  # `max` can skip a NaN.


class Trial:
    """One model. Each step returns what it saw, and fails an assertion where that is wrong."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.text = write_text(folder / "text.txt", 4000)
        self.options = {"ctx_size": SIZE, "chunks": CHUNKS, "threads": 1}
        self.ours = self._collect(matmul="ggml", output=folder / "ours.gguf")
        self._peer_file = folder / "peer.gguf"
        self._peer = self._tool(
            *("llama-imatrix", "-m", model, "-f", self.text, "-o", self._peer_file, "--no-ppl"),
            *("-c", SIZE, "-b", SIZE, "--chunks", CHUNKS, "-t", 1),
        )

    def llama_tools(self) -> str:
        if not self._peer_ran():
            return "peer aborts"
        theirs, distances, notes = imatrix.load(self._peer_file), [], set()
        shapes = {name: tensor.shape for name, tensor in read_model(self.model).tensors.items()}
        for name, entry in theirs.items():
            if name not in shapes:
                notes.add("peer names a view")
            elif entry.squares.size != shapes[name][0] * shapes[name][2] * shapes[name][3]:
                notes.add("peer has a wrong size")
            else:
                assert name in self.ours, f"no entry for {name}"
                assert (self.ours[name].counts == entry.counts).all(), f"counts of {name}"
                distances.append(distance(self.ours[name], entry))
                assert distances[-1] < 1e-4, f"{name} is {distances[-1]:.1e} from the peer"
        assert distances, "no entry was compared with the peer"
        if self.ours.keys() - self.ours.neutral - theirs.keys():
            notes.add("peer lacks entries")
        return ", ".join([f"peer {max(distances):.0e}", *sorted(notes)])

    def reference(self) -> str:
        """On random tokens, so that nothing is shared with how text is cut."""
        vocabulary = read_model(self.model).array_lengths.get("tokenizer.ggml.tokens", 128)
        tokens = np.random.default_rng(0).integers(0, vocabulary, (CHUNKS, SIZE))
        with imatrix.Collector(self.model, ctx_size=SIZE, threads=1, matmul="ggml") as collector:
            tokenizer = collector._runner.tokenizer
            if collector._runner.survey.encoder:
                tokens[:, 0], tokens[:, -1] = (
                    (tokenizer.opening or tokens[:, :1].T)[0],
                    tokenizer.closing[0],
                )
                collector.add_tokens(tokens[:, len(tokenizer.opening) : -1].ravel())
            else:
                tokens[:, 0] = tokens[:, 0] if tokenizer.bos is None else tokenizer.bos
                collector.add_tokens(tokens.ravel())
            ours = collector.result()
        np.save(self.folder / "tokens.npy", tokens)
        files = self.model, self.folder / "tokens.npy", self.folder / "reference.npz"
        command = [sys.executable, "-m", "tests.support.reference", *files]
        subprocess.run(command, check=True, capture_output=True, cwd=ROOT)
        with np.load(files[2]) as found:
            names = set(found) - {"output.weight", "token_embd.weight"}
            assert names == ours.keys() - ours.neutral, names ^ (ours.keys() - ours.neutral)
            for name in names:
                assert (ours[name].counts == found[name][:, -1]).all(), f"counts of {name}"
                assert np.allclose(ours[name].squares, found[name][:, :-1], 1e-4, 0), name
        return f"{len(ours.neutral)} neutral" if ours.neutral else ""

    def matmul(self) -> str:
        medians = []
        for way in ("auto", "blas", "kernel"):
            other = self._collect(matmul=way)
            assert other.keys() == self.ours.keys()
            medians.append(np.median([distance(other[name], self.ours[name]) for name in other]))
            assert medians[-1] < 2e-3, f"--matmul {way} is {medians[-1]:.1e} from ggml"
        return f"matmul {max(medians):.0e}"

    def streaming(self) -> str:
        budget = smallest_budget(self.model, self.text, **self.options)
        streamed = self._collect(matmul="ggml", max_memory=budget)
        worst = largest_distance(streamed, self.ours)
        assert worst < 1e-6, f"streamed, it is {worst:.1e} away"
        assert all((streamed[name].counts == self.ours[name].counts).all() for name in self.ours)
        return f"streamed {worst:.0e}"

    def quantize(self) -> str:
        notes = []
        files = {"ours": self.folder / "ours.gguf", "peer's": self._peer_ran() and self._peer_file}
        for whose, file in ((whose, file) for whose, file in files.items() if file):
            quantized = self.folder / "quantized.gguf"
            done = self._tool(
                "llama-quantize", "--imatrix", file, self.model, quantized, "Q2_K_S", 1
            )
            predicted = check(file, self.model, type="Q2_K_S").ok
            assert predicted == (not done.returncode), f"check says {predicted} of {whose}"
            if done.returncode:
                # Only the peer's file may fail, and only for an entry that it lacks or has wrong.
                expected = whose != "ours" and _ENTRY_FAILURES.search(done.stderr)
                assert expected, f"{whose} fails Q2_K_S: {done.stderr[-300:]}"
                notes.append(f"{whose} fails Q2_K_S")
        return ", ".join(notes)

    def _peer_ran(self) -> bool:
        """It must abort exactly where, and why, it is known to."""
        cause = _PEER_ABORTS.get(read_model(self.model).architecture)
        aborted, log = self._peer.returncode != 0, self._peer.stderr
        assert aborted == bool(cause), f"the peer exits with {self._peer.returncode}: {log[-300:]}"
        assert not cause or cause in log, f"the peer aborts for another cause: {log[-300:]}"
        return not aborted

    def _collect(self, **options) -> imatrix.Imatrix:
        return imatrix.collect(self.model, self.text, **self.options, **options)

    def _tool(self, name: str, *arguments: object) -> subprocess.CompletedProcess:
        command = [llama_tools.tool(name), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")


def examine(model: Path, steps=STEPS) -> str:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(model, Path(folder))
        return ", ".join(filter(None, (getattr(trial, step)() for step in steps)))


def examine_on_vulkan(model: Path, steps: object) -> str:
    """On few tokens, since the driver is slow."""
    options = {"ctx_size": 16, "chunks": 1, "threads": 1, "matmul": "ggml"}
    with tempfile.TemporaryDirectory() as folder:
        text = write_text(Path(folder, "text.txt"), 4000)
        found, host = (imatrix.collect(model, text, sums=s, **options) for s in ("device", "host"))
        cpu = imatrix.collect(model, text, device="none", **options)
    gaps = largest_distance(found, host), np.max([pooled_distance(found[n], cpu[n]) for n in cpu])
    assert gaps[0] < FROM_HOST and gaps[1] < FROM_CPU, f"{gaps} from the host and the CPU"
    return f"host {gaps[0]:.0e}, CPU {gaps[1]:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="models (all)")
    parser.add_argument("--only", action="append", choices=STEPS, help="a step (all)")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--vulkan", action="store_true")
    arguments, known = parser.parse_args(), models()
    way = examine_on_vulkan if arguments.vulkan else examine
    if arguments.vulkan:
        os.environ.update(builds.software_vulkan(), GGML_BACKEND_PATH=str(builds.vulkan_backend()))

    def attempt(name: str) -> str:
        try:
            print(f"ok     {name}: {way(known[name], arguments.only or STEPS)}", flush=True)
        except (AssertionError, imatrix.ImatrixError, subprocess.CalledProcessError) as error:
            print(f"FAILED {name}: {error}", flush=True)
            return "failed"
        return "passed"

    with ThreadPoolExecutor(arguments.jobs) as pool:
        counts = collections.Counter(pool.map(attempt, arguments.names or known))
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
