"""Compares each attention head's importances with those that PyTorch's hooks give.

It needs a second Python that has torch and transformers, and the model in the Hub's cache.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import imatrix
from tests.support.real_models import prepare
from tests.support.text import write_text

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The engine rounds the cached keys and values to 16 bits, and PyTorch does not.
WITHIN = 5e-3
HOOKS = """
import sys
import numpy as np
import torch
import transformers

repository, tokens, output = sys.argv[1:]
model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32)
inputs = []
for layer in model.layers:
    layer.self_attn.o_proj.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
with torch.no_grad():
    model(torch.from_numpy(np.load(tokens)))
means = torch.stack(inputs).double().square().mean(dim=(1, 2))
np.save(output, means.reshape(len(inputs), model.config.num_attention_heads, -1).numpy())
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.torch_heads", description=__doc__)
    parser.add_argument("python", help="the Python that has torch")
    python = parser.parse_args().python
    model = prepare("smollm2-bf16")
    options = {"ctx_size": 256, "chunks": 2, "threads": 1, "matmul": "blas"}
    with tempfile.TemporaryDirectory() as folder:
        text = write_text(Path(folder, "text.txt"), 8000)
        matrix = imatrix.collect(model, text, **options)
        batches = imatrix.activations(model, text, filter="blk.0.attn_q", **options)
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, [batch.token for batch in batches])
        output = Path(folder, "theirs.npy")
        subprocess.run([python, "-c", HOOKS, REPOSITORY, tokens, output], check=True)
        theirs = np.load(output)
    ours = np.stack([matrix.by_head(f"blk.{n}.attn_output.weight") for n in range(len(theirs))])
    distances = np.abs(ours - theirs).sum(axis=2) / theirs.sum(axis=2)
    print(
        f"{distances.size} heads: the median distance is {np.median(distances):.1e}, "
        f"and the largest {distances.max():.1e}."
    )
    return 0 if distances.max() < WITHIN else 1


if __name__ == "__main__":
    sys.exit(main())
