"""`imatrix quantize --refine` against the best that llama.cpp's own tools do with the same text.

    python -m scripts.compare_refining wiki.test.raw zipfile.py

Prints the table of docs/refining.md, and ends with status 1 unless refining gains in every cell.
The columns that --without can leave out are `layers` and `words`.
"""

import itertools
import json
import shutil
import statistics
import sys

import gguf
import numpy as np
from llama_cpp import Llama

from scripts import judging
from scripts.judging import Bench, percent, seconds, step
from tests.support.real_models import prepare

MODELS = "granite4-bf16", "smollm2-bf16", "granite-bf16"
TYPES = "IQ2_M", "Q2_K", "IQ3_M", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"
WORD_CHUNKS = 8


def with_the_head_of(standard, refined):
    """The refined layers under the standard embeddings and head."""

    def splice(path):
        shutil.copyfile(refined, path)
        theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(standard).tensors}
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if tensor.name in judging.ENDS:
                tensor.data[:] = theirs[tensor.name].data

    return step("layers.gguf", splice, standard, refined)


def words_right(model, text, threads):
    """For each word, whether greedy decoding writes all of it. llama-cpp-python runs the model."""

    def score(path):
        size, right = judging.CALIBRATION_SIZE, []
        llama = Llama(str(model), n_ctx=size, n_threads=threads, logits_all=True, verbose=False)
        tokens = llama.tokenize(text.read_bytes()[: 1 << 18], add_bos=False)
        for chunk in np.reshape(tokens[-size * WORD_CHUNKS :], (WORD_CHUNKS, size)):
            llama.reset()
            llama.eval(chunk.tolist())
            hits = llama.scores[: size - 1].argmax(axis=1) == chunk[1:]
            pieces = [llama.detokenize([token]) for token in chunk[1:]]
            starts = [place for place, piece in enumerate(pieces) if piece[:1].isspace()]
            spans = (slice(*ends) for ends in itertools.pairwise(starts))
            right += [bool(hits[s].all()) for s in spans if b"".join(pieces[s]).strip().isalpha()]
        path.write_text(json.dumps(right))

    return np.array(json.loads(step("words.json", score, model, text).read_bytes()), float)


def row(bench, kind):
    """Its columns, and its cells for the whole model."""
    arguments = bench.arguments
    [width] = {t.shape[0] for t in gguf.GGUFReader(bench.model).tensors if t.name in judging.ENDS}
    head = "q8_0" if width % 256 else "q6_k"
    standard = bench.standard(kind, "--token-embedding-type", head, "--output-tensor-type", head)
    refined = bench.refined(type=kind, token_embedding_type=head)
    spliced = [] if "layers" in arguments.without else [with_the_head_of(standard, refined)]
    whole, *layers = bench.cells(standard, refined, *spliced)
    words = ""
    if "words" not in arguments.without:
        before, after = (
            words_right(m, arguments.prose, bench.threads) for m in (standard, refined)
        )
        error = (after - before).std() / len(before) ** 0.5
        words = f"{before.mean():.1%} → {after.mean():.1%} ± {error:.1%}"
    columns = [
        f"{judging.layers_bits(refined):.1f}",
        *(f"{cell.standard:#.3g} → {cell.ours:#.3g} ({cell})" for cell in whole),
        ", ".join(percent(cell.change) for cells in layers for cell in cells),
        words,
        f"{seconds(refined) / (seconds(bench.matrix) + seconds(standard)):.1f}×",
    ]
    return columns, whole


def main(words=None):
    arguments, changes = judging.parse(__doc__, words, MODELS, TYPES, 32), []
    print("| Model | Type | Bits | Prose | Code | Layers alone | Words right | Time |")
    print("|---|---|" + "--:|" * 6)
    for name in arguments.models:
        bench = Bench(prepare(name), arguments)
        for kind in arguments.types:
            columns, cells = row(bench, kind)
            print(f"| {name} | {kind} | {' | '.join(columns)} |", flush=True)
            changes += [cell.change for cell in cells]
    mean, least, most = (percent(way(changes)) for way in (statistics.mean, max, min))
    print(f"\nMean: {mean}, from {least} to {most}.")
    return 0 if max(changes) < 0 else 1


if __name__ == "__main__":
    sys.exit(main())
