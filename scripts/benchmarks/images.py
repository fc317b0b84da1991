"""The divergence of answers about images, and on text, when calibrated with images and without.

The answers are the model's own, to pictures from scikit-image's wheel. For speed, an image is
given as one tile and its overview, where SmolVLM would enlarge it to as many as sixteen tiles.
"""

import argparse
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gguf

import imatrix
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Bench
from scripts.benchmarks.measure import measure
from scripts.benchmarks.steps import step
from tests.support import llama_tools
from tests.support.cache import cached

WHEEL = "scikit-image==0.26.0"
# Each with the credit that skimage.data gives it.
CALIBRATION = {
    "camera.png": "Lav Varshney, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "hubble_deep_field.jpg": "NASA, public domain",
    "horse.png": "Andreas Preuss, CC0",
    "brick.png": "CC0Textures, CC0",
    "cell.png": "Paul Müller and others, CC0",
}
HELD_OUT = {
    "astronaut.png": "NASA, public domain",
    "chelsea.png": "Stefan van der Walt, CC0",
    "rocket.jpg": "SpaceX, public domain",
    "retina.jpg": "Mikael Häggström, CC0",
    "text.png": "Wikipedia's Corner.png, public domain",
    "clock_motion.png": "Stefan van der Walt, public domain",
    "gravel.png": "CC0Textures, CC0",
}
QUESTION = "Describe this image in detail."
ANSWER_TOKENS = 190
JUDGED_SIZE = 320  # The image and the question fill the first half, which is not scored.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=harness.existing_file, help="such as SmolVLM-256M-Instruct in BF16")
    add("mmproj", type=harness.existing_file, help="its projector")
    add("--type", default="Q4_0", help="(%(default)s)")
    add("--chunks", type=harness.positive, default=12, help="a third have images (%(default)s)")
    add("--judged", type=harness.positive, default=7, help="chunks of each kind (%(default)s)")


def run(bench: Bench, options: argparse.Namespace) -> None:
    projector = with_one_tile(options.mmproj)
    pictured = dataset(bench, "calibration", list(CALIBRATION) * 2, projector)
    corpus = bench.trees[0].root / "data/corpus-1.jsonl"
    mixture = ["-f", corpus, "--weight", 2, "-f", pictured, "--mmproj", projector]
    files = quantized(bench, "text", []) | quantized(bench, "text and images", mixture)

    # A source for each image, so that each begins a chunk. It has two turns, to fill that chunk.
    names = list(HELD_OUT)[: options.judged]
    sources = [dataset(bench, name, [name, name], projector) for name in names]
    texts = {"answers about images": {"files": sources, "mmproj": projector}, "text": {}}
    for text, how in texts.items():
        sizes = {"ctx_size": JUDGED_SIZE, "chunks": len(names), "threads": bench.threads}
        result = imatrix.evaluate(options.model, *files.values(), **how, **sizes)
        first = result.models[0]
        errors = {each.second: each.kld_error for each in result.differences[: len(files) - 1]}
        for (case, contender), score in zip(files, result.models, strict=True):
            row = {"case": case, "contender": contender, "text": text, "kld": score.kld}
            if error := errors.get(score.path):
                row |= {"change": score.kld / first.kld - 1, "error": error / first.kld}
            bench.rows.append(row)


def quantized(bench: Bench, case: str, text: list[object]) -> dict[tuple[str, str], Path]:
    """The standard file and the refined one."""
    options = bench.options
    tree = bench.trees[0]

    def made(*job: object) -> Path:
        def make(path: Path) -> None:
            measure(tree.imatrix(*job, "-o", path, "-t", bench.threads))

        return step("made.gguf", make, tree.root / "imatrix", *job)

    text = [*text, "--chunks", options.chunks, "--matmul", "narrow"]
    matrix = made("collect", "-m", options.model, *text)
    job = ["quantize", "-m", options.model, "--type", options.type]
    standard = made(*job, "--imatrix", matrix)
    return {(case, "standard"): standard, (case, "refined"): made(*job, "--refine", *text)}


def with_one_tile(projector: Path) -> Path:
    def make(path: Path) -> None:
        shutil.copy(projector, path)
        fields = gguf.GGUFReader(path, "r+").fields
        if longest := fields.get("clip.vision.preproc_image_size"):
            longest.parts[-1][0] = fields["clip.vision.image_size"].contents()

    return step("mmproj.gguf", make, projector)


def dataset(bench: Bench, label: str, names: list[str], projector: Path) -> Path:
    path = bench.scratch / f"{label}.jsonl"
    with path.open("w") as file:
        for name in names:
            shutil.copy(picture(name), bench.scratch)
            said = answer(bench.options.model, projector, picture(name), bench.threads)
            print(json.dumps({"image": name, "question": QUESTION, "answer": said}), file=file)
    return path


def answer(model: Path, projector: Path, image: Path, threads: int) -> str:
    job = ["-m", model, "--mmproj", projector, "--image", image, "-p", QUESTION]
    job += ["-n", ANSWER_TOKENS, "--temp", 0, "-c", 1024, "--no-warmup"]

    def make(path: Path) -> None:
        command = [str(word) for word in (llama_tools.mtmd_cli(), *job, "-t", threads)]
        path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)

    return step("answer.txt", make, *job).read_text("utf-8", "ignore").strip()


def picture(name: str) -> Path:
    def download(path: Path) -> None:
        wanted = ["--no-deps", "--only-binary", ":all:", WHEEL]
        llama_tools.run(sys.executable, "-m", "pip", "download", "--dest", path.parent, *wanted)
        path.mkdir()
        with zipfile.ZipFile(next(path.parent.glob("scikit_image*.whl"))) as wheel:
            for each in CALIBRATION | HELD_OUT:
                (path / each).write_bytes(wheel.read(f"skimage/data/{each}"))

    return cached("pictures", download) / name
