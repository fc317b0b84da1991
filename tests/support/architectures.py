"""The checks of a model of any architecture, against llama.cpp and a naive collector."""

import functools
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import imatrix
from imatrix.formats.model import read_model
from imatrix.matrix import PER_HEAD, Place
from imatrix.tools.compare import distance
from tests.support import llama_tools, rows
from tests.support.distances import largest_distance
from tests.support.real_models import prepare
from tests.support.runs import smallest_budget
from tests.support.text import write_text

SIZE = 64
CHUNKS = 2
SHARED = 23  # Tokens.
TOKEN_BYTES = 5  # In the zoo.
STEPS = ("peer", "reference", "matmul", "streaming", "quantize", "activations", "heads")
ROOT = Path(__file__).resolve().parents[2]
_ENTRY_FAILURES = re.compile(
    r"[Mm]issing importance matrix|imatrix size .* is different|requires an imp"
)
# The architectures on which llama-imatrix aborts, and what it says then.
_PEER_ABORTS = dict.fromkeys(["bert", "t5"], "GGML_ASSERT(!llama_vocab_get_add_eos(vocab))")


def models() -> dict[str, Path]:
    return llama_tools.zoo() | {"minilm": prepare("minilm-f16"), "t5": prepare("t5-f16")}


class Trial:
    """One model. Each step returns what it saw, and fails an assertion where that is wrong."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.model = model
        self.folder = folder
        self.text = write_text(folder / "text.txt", 4000)
        # For the zoo's models, the two chunks then begin alike.
        text = self.text.read_bytes().decode("ascii", "ignore")
        end = SIZE * TOKEN_BYTES
        self.text.write_bytes((text[:end] + text[: SHARED * TOKEN_BYTES] + text[end:]).encode())
        self.options = {"ctx_size": SIZE, "chunks": CHUNKS, "threads": 1}
        self.ours = self._collect(matmul="ggml", output=folder / "ours.gguf")
        self._peer_file = folder / "peer.gguf"

    @functools.cached_property
    def _peer(self) -> subprocess.CompletedProcess:
        files = ["-m", self.model, "-f", self.text, "-o", self._peer_file]
        settings = ["--no-ppl", "-c", SIZE, "-b", SIZE, "--chunks", CHUNKS, "-t", 1]
        return self._tool("llama-imatrix", *files, *settings)

    def peer(self) -> str:
        if not self._peer_ran():
            return "peer aborts"
        theirs = imatrix.load(self._peer_file)
        distances = []
        notes = set()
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
            tokenizer = collector._session.tokenizer
            if collector._session.survey.encoder:
                if tokenizer.opening:
                    tokens[:, 0] = tokenizer.opening[0]
                tokens[:, -1] = tokenizer.closing[0]
                collector.add_tokens(tokens[:, len(tokenizer.opening) : -1].ravel())
            else:
                if tokenizer.bos is not None:
                    tokens[:, 0] = tokenizer.bos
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
        files = {"ours": self.folder / "ours.gguf"}
        if self._peer_ran():
            files["peer's"] = self._peer_file
        for whose, file in files.items():
            quantized = self.folder / "quantized.gguf"
            done = self._tool(
                "llama-quantize", "--imatrix", file, self.model, quantized, "Q2_K_S", 1
            )
            predicted = imatrix.check(file, self.model, type="Q2_K_S").ok
            assert predicted == (not done.returncode), f"check says {predicted} of {whose}"
            if done.returncode:
                # Only the peer's file may fail, and only for an entry that it lacks or has wrong.
                expected = whose != "ours" and _ENTRY_FAILURES.search(done.stderr)
                assert expected, f"{whose} fails Q2_K_S: {done.stderr[-300:]}"
                notes.append(f"{whose} fails Q2_K_S")
        return ", ".join(notes)

    def activations(self) -> str:
        batches = list(imatrix.activations(self.model, self.text, matmul="ggml", **self.options))
        worst = rows.assert_sums_equal(batches, self.ours)
        notes = [f"rows {worst:.0e}"]
        if placed := rows.count_placed(batches):
            notes.append(f"{placed} placed")
        if unplaced := {batch.name for batch in batches if (batch.position < 0).any()}:
            notes.append(f"{len(unplaced)} unplaced")
        return ", ".join(notes)

    def heads(self) -> str:
        """A head's width must be one that the model's header gives."""
        header = read_model(self.model)
        keys = re.compile(r"\.(value_length\w*|head_dim)$")
        widths = {value for key, value in header.metadata.items() if keys.search(key)}
        for row in imatrix.inspect(self.ours)["heads"]:
            found = self.ours.by_head(row["name"])
            tensor = header.tensors[row["name"]]
            if Place.of(row["name"]).kind in PER_HEAD:
                assert found.shape == (tensor.matrices, tensor.shape[0]), row["name"]
            else:
                assert not widths or found.shape[1] in widths, f"{row['name']}: {found.shape}"
        return ""

    def _peer_ran(self) -> bool:
        """It must abort exactly where, and why, it is known to."""
        cause = _PEER_ABORTS.get(read_model(self.model).architecture)
        aborted = self._peer.returncode != 0
        log = self._peer.stderr
        assert aborted == bool(cause), f"the peer exits with {self._peer.returncode}: {log[-300:]}"
        assert not cause or cause in log, f"the peer aborts for another cause: {log[-300:]}"
        return not aborted

    def _collect(self, **options) -> imatrix.Imatrix:
        return imatrix.collect(self.model, self.text, **self.options, **options)

    def _tool(self, name: str, *arguments: object) -> subprocess.CompletedProcess:
        command = [llama_tools.tool(name), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")


def examine(model: Path, steps: Sequence[str] = STEPS) -> str:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(model, Path(folder))
        return ", ".join(filter(None, (getattr(trial, step)() for step in steps)))
