"""The reference throughout is the engine, left alone."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type, GGUFReader, dequantize, quantize

from imatrix.engine.abi import library
from imatrix.engine.abi.kernel import Product
from imatrix.engine.compute import kernel, mirror
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor
from imatrix.ggml_types import TENSOR_TYPES
from imatrix.options.engine import EngineOptions
from imatrix.stages.evaluate.run import evaluate
from tests.evaluate.results import SMALL
from tests.support import random_models as models
from tests.support.logits import scored_logits

TYPES = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL"
TOKENS = np.random.default_rng(0).integers(0, 256, 64, np.int32)


@pytest.fixture(autouse=True)
def nothing_proven(monkeypatch):
    library.start()
    if b"AVX2 = 1" not in library.llama.llama_print_system_info():
        pytest.skip("The mirror is for x86 with AVX2.")
    assert mirror.library()
    monkeypatch.setattr(mirror, "proven", {})
    monkeypatch.setattr(mirror, "_WORK_FOR_THREADS", 0)


@pytest.fixture
def taken(monkeypatch):
    """The weights whose products the engine has left to the mirror."""
    labels, ask = set(), mirror.Mirror.ask

    def watched(self, node):
        answer = ask(self, node)
        if answer == (False, True):
            labels.add(node.source(0).label)
        return answer

    monkeypatch.setattr(mirror.Mirror, "ask", watched)
    return labels


@pytest.fixture(scope="module")
def quantized(peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")

    @functools.cache
    def make(kind, build=models.dense, **options):
        path = folder / f"{len(list(folder.iterdir()))}.gguf"
        source = build(folder / "source.gguf", **options)
        peer.run("quantize", "--pure", source, path, kind)
        return path

    return make


def logits(path, mirrored, repack=True, threads=1, tokens=TOKENS, originals=None):
    if mirrored and originals is None:
        originals = {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}
    with Model(path, EngineOptions(), repack=repack) as model:
        predictor = Predictor(model, len(tokens), len(tokens) // 2, threads, {}, {}, originals)
        scored_logits(predictor, tokens[::-1].copy(), threads)  # Then the head is proven too.
        return scored_logits(predictor, tokens, threads)


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize("kind", [*TYPES, "BF16"])
def test_each_type_is_taken_over_and_changes_no_bit(quantized, kind, repack):
    if not mirror.ways(TENSOR_TYPES[kind]):
        pytest.skip("This processor leaves the type to the engine.")
    path = quantized(kind)
    assert np.array_equal(logits(path, True, repack), logits(path, False, repack))
    assert mirror.proven
    assert all(mirror.proven.values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Q5_0", {"width": 320, "vocabulary_size": 300}),
        ("Q4_0", {"width": 320, "vocabulary_size": 301}),
        ("BF16", {"width": 320, "vocabulary_size": 300}),
        ("BF16", {"build": models.mamba}),
        ("Q6_K", {"vocabulary_size": 301}),
        ("Q4_K", {"build": models.moe}),
        ("Q4_0", {"build": models.mla}),
        ("Q8_0", {"build": models.mamba}),
    ],
)
@pytest.mark.parametrize(("count", "threads"), [(64, 3), (47, 1)])
def test_uneven_sizes_and_other_architectures(quantized, taken, kind, options, count, threads):
    if not mirror.ways(TENSOR_TYPES[kind]):
        pytest.skip("This processor leaves the type to the engine.")
    path, how = quantized(kind, **options), {"threads": threads, "tokens": TOKENS[:count]}
    assert np.array_equal(logits(path, True, **how), logits(path, False, **how))
    assert mirror.proven
    if count % 4 == 0:  # The engine sums the rest of a repacked weight's tokens in its own order.
        assert any(label.startswith("blk.") for label in taken)


def test_an_order_that_rounds_otherwise_is_not_used(quantized, monkeypatch):
    path, (_, repacked) = quantized("Q4_K"), mirror.ways(TENSOR_TYPES["Q4_K"])
    monkeypatch.setattr(mirror, "ways", lambda kind: [repacked] * (kind == TENSOR_TYPES["Q4_K"]))
    assert np.array_equal(logits(path, True, False), logits(path, False, False))
    assert set(mirror.proven.values()) == {None}


def test_a_weight_of_zeros_proves_nothing(quantized, taken):
    def alter(tensors):
        tensors["blk.0.ffn_down.weight"][:] = 0

    path = quantized("Q4_K", alter=alter)
    assert np.array_equal(logits(path, True), logits(path, False))
    assert "blk.1.ffn_down.weight" in taken


def test_repacked_weights_without_their_originals_are_left_to_the_engine(quantized):
    path = quantized("Q4_K")
    assert np.array_equal(logits(path, True, originals={}), logits(path, False))


def test_the_code_for_processors_without_vnni_agrees_too(quantized, taken, monkeypatch):
    monkeypatch.setenv("CC", f"{kernel.compiler()[0]} -mno-avx512f -mno-avxvnni")
    monkeypatch.setattr(mirror, "library", functools.cache(mirror.library.__wrapped__))
    monkeypatch.setattr(mirror, "ways", mirror.ways.__wrapped__)
    assert not mirror.ways(TENSOR_TYPES["Q8_0"])
    for path in map(quantized, ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0")):
        taken.clear()
        assert np.array_equal(logits(path, True), logits(path, False))
        assert "blk.1.ffn_down.weight" in taken
    assert all(mirror.proven.values())


@pytest.mark.parametrize(("features", "length", "tokens"), [(16, 8, 6), (37, 263, 17), (5, 3, 1)])
def test_bf16_of_any_size_is_the_product_of_the_rounded_inputs(features, length, tokens):
    """Small whole numbers sum exactly in any order, so numpy can be the reference."""
    if not mirror.ways(TENSOR_TYPES["BF16"]):
        pytest.skip("This processor leaves the type to the engine.")
    random, sizes = np.random.default_rng(1), mirror.library()
    weight = random.integers(-8, 9, (features, length)).astype(np.float32)
    x = random.integers(-600, 600, (tokens, length)).astype(np.float32)  # Many are ties.
    stored, y = quantize(weight, Type.BF16), np.empty((tokens, features), np.float32)
    inputs = np.full(sizes.input_bytes(tokens, length), 255, np.uint8)
    panels = np.full(sizes.panel_bytes(length), 255, np.uint8)
    job = Product(*(a.ctypes.data for a in (stored, x, inputs, y)), features, length, tokens)
    (way,) = mirror.ways(TENSOR_TYPES["BF16"])
    way(job, 0, tokens, None)
    way(job, 0, features, panels.ctypes.data)
    assert np.array_equal(y, dequantize(quantize(x, Type.BF16), Type.BF16) @ weight.T)


WATCHING = """
from imatrix.engine.compute.mirror import Mirror
ask = Mirror.ask
def watched(self, node):
    answer = ask(self, node)
    if answer == (False, True):
        with open({log!r}, "a") as log:
            print(node.source(0).type, file=log)
    return answer
Mirror.ask = watched
"""


def test_evaluate_gives_the_figures_of_the_engine_alone(
    dense_model, quantized, text_file, tmp_path, monkeypatch
):
    paths, log = (dense_model, quantized("Q4_K"), quantized("Q5_0")), tmp_path / "taken"
    # The models run in workers, which import this as they start.
    (tmp_path / "sitecustomize.py").write_text(WATCHING.format(log=str(log)))
    monkeypatch.syspath_prepend(tmp_path)
    plain = evaluate(*paths, files=text_file, matmul="ggml", **SMALL)
    assert not log.exists()
    ours = evaluate(*paths, files=text_file, matmul="auto", **SMALL)
    assert set(map(int, log.read_text().split())) == {Type.Q4_K, Type.Q5_0}
    assert ours.models == plain.models
