"""Real runs that were killed, as zip files in the folder killed-runs, with what resumes them.

For a new version of the checkpoint, run this file with the version's number. `imatrix` is taken
from PYTHONPATH: version 1's files were written by the source of 1075cce, and version 2's by that
of ace269d.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import imatrix
from imatrix.pipeline import checkpoint

FOLDER = Path(__file__).with_name("killed-runs")
KINDS = ("collecting", "streaming", "refining")


def prepare(folder):
    """The model and the text, with the same bytes on every machine."""
    from tests.support import random_models as models

    def level(tensors):  # Their exponentials may differ in the last bit.
        tensors.update({n: np.ones_like(t) for n, t in tensors.items() if t.ndim == 1})

    models.dense(folder / "model.gguf", layers=1, weight_type="F16", alter=level)
    (folder / "text.txt").write_text("".join(f"{n * n % 97} bottles, " for n in range(20)))


def run(kind, folder, output="out.gguf", **options):
    model, text = folder / "model.gguf", folder / "text.txt"
    options |= {"ctx_size": 16, "chunks": 6, "threads": 1}
    if kind == "refining":
        return imatrix.quantize(model, folder / output, "Q4_0", refine=True, files=text, **options)
    options |= {"matmul": "ggml", "output": folder / output, "output_frequency": 2}
    if kind == "streaming":
        try:
            imatrix.collect(
                model, text, **options | {"max_memory": "1M", "output": None, "resume": False}
            )
        except imatrix.OptionError as refusal:
            options["max_memory"] = str(refusal).split()[-1].rstrip(".")
    return imatrix.collect(model, text, in_file=folder / "earlier.gguf", **options)


def _die_at_a_checkpoint(kind, folder):
    replace, saves = Path.replace, itertools.count()
    checkpoint.SHARE_OF_TIME = 1e9

    def replacing(self, target):
        replace(self, target)
        # The first window of a streamed run holds only the embeddings, and has no sums.
        if target.name in ("state.json", "state.npz", "refining.json") and next(saves) >= (
            kind == "streaming"
        ):
            os._exit(0)

    if kind != "refining":
        options = {"ctx_size": 16, "chunks": 1, "output": folder / "earlier.gguf"}
        imatrix.collect(folder / "model.gguf", texts=["Some earlier text."], **options)
    Path.replace = replacing
    run(kind, folder)
    sys.exit("The run ended without a checkpoint.")


def _write(version):
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as name:
            prepare(folder := Path(name))
            subprocess.run([sys.executable, "-P", __file__, kind, name], check=True)
            for path in (folder / "model.gguf", folder / "text.txt", *folder.rglob(".*")):
                with contextlib.suppress(OSError):
                    path.unlink()
            shutil.make_archive(FOLDER / f"{kind}-{version}", "zip", folder)


if __name__ == "__main__":
    if sys.argv[2:]:
        _die_at_a_checkpoint(sys.argv[1], Path(sys.argv[2]))
    _write(sys.argv[1])
