"""The reference is a model that was built without the layers, or one in which they do nothing."""

import gguf
import numpy as np
import pytest

from imatrix.engine.abi import library
from imatrix.engine.model.loading import Model
from imatrix.engine.model.scoring import Predictor
from imatrix.errors import OptionError
from imatrix.options.engine import EngineOptions
from imatrix.workflows.quantize import quantize
from tests.collect.test_architectures import add_nextn
from tests.support import random_models as models
from tests.support.logits import scored_logits

TOKENS = np.arange(5, 37, dtype=np.int32)


def logits(path):
    library.start()
    with Model(path, EngineOptions()) as model:
        return scored_logits(Predictor(model, len(TOKENS), len(TOKENS) // 2, 1, {}, {}), TOKENS, 1)


def silencing(layers, alter=None):
    """These layers add nothing to the residual, so leaving them out must change nothing."""

    def silence(tensors):
        if alter:
            alter(tensors)
        for name, values in tensors.items():
            in_layer = name.startswith(tuple(f"blk.{layer}." for layer in layers))
            if in_layer and ("attn_output" in name or "ffn_down" in name):
                values[:] = 0

    return silence


def assert_unchanged_without(layers, source):
    output = source.with_name("pruned.gguf")
    quantize(source, output, "COPY", prune_layers=layers)
    np.testing.assert_allclose(logits(output), logits(source), atol=1e-5)
    return gguf.GGUFReader(output).fields


@pytest.mark.parametrize(
    ("layers", "nextn", "leading"), [([2], 0, 1), ([1], 1, 1), ([0], 1, 0), ([0, 2], 0, 0)]
)
def test_nextn_and_leading_dense_layers_are_recounted(tmp_path, layers, nextn, leading):
    options = {"settings": {"nextn_predict_layers": 1}, "alter": silencing(layers, add_nextn)}
    fields = assert_unchanged_without(layers, models.mla(tmp_path / "m", layers=3, **options))
    assert fields["deepseek2.nextn_predict_layers"].contents() == nextn
    assert fields["deepseek2.leading_dense_block_count"].contents() == leading


@pytest.mark.parametrize("layers", [[0], [1], [0, 2]])
def test_values_for_each_layer_go_with_their_layers(tmp_path, layers):
    heads = [1, 2, 4]

    def shapes(layer):
        own = dict.fromkeys(("attn_k", "attn_v"), (64 * heads[layer], 256))
        return (
            models.ATTENTION | own | dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (256, 256))
        )

    sizes = {"head_count_kv": heads, "feed_forward_length": [256] * 3}
    source = models.build(tmp_path / "m", "deci", sizes, shapes, layers=3, alter=silencing(layers))
    fields = assert_unchanged_without(layers, source)
    expected = [count for layer, count in enumerate(heads) if layer not in layers]
    assert fields["deci.attention.head_count_kv"].contents() == expected


def gemma2(path, silent, **settings):
    """llama.cpp gives every other layer a window, unless a key says otherwise."""
    norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (256,))
    shapes = (
        models.ATTENTION | norms | dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (256, 256))
    )
    sizes = {"head_count_kv": 2, "feed_forward_length": 256, "sliding_window": 4} | settings
    options = {"layers": 4, "tied": True, "alter": silencing(silent)}
    return models.build(path, "gemma2", sizes, lambda layer: shapes, **options)


@pytest.mark.parametrize(
    ("layers", "settings"),
    [([1, 2], {}), ([3], {}), ([0], {"sliding_window_pattern": [True, False, True, False]})],
)
def test_each_layer_keeps_its_window(tmp_path, layers, settings):
    assert_unchanged_without(layers, gemma2(tmp_path / "m", layers, **settings))


@pytest.mark.parametrize(
    ("layers", "settings", "words"),
    [
        ([1], {}, "repeat every 2 layers; prune 2 in a row"),
        ([0, 1], {"sliding_window_pattern": 3}, "repeat every 3 layers"),
        ([0, 1], {"full_attention_interval": 4}, "repeat every 4 layers"),
        ([3], {"shared_kv_layers": 2}, "attention.shared_kv_layers would no longer be true"),
        ([3], {"embedding_length_per_layer_input": 8}, "per_layer_input would no longer be true"),
        ([0, 1], {"num_deepstack_layers": 1}, "take in images"),
        ([0, 1], {"rescale_every_n_layers": 2}, "prune the last ones"),
    ],
)
def test_what_no_header_can_say_is_refused_in_a_dry_run(tmp_path, layers, settings, words):
    with pytest.raises(OptionError, match=words):
        quantize(
            gemma2(tmp_path / "m", [], **settings), None, "COPY", prune_layers=layers, dry_run=True
        )


def test_a_model_keeps_a_layer_of_each_kind(tmp_path, zoo):
    windows = gemma2(tmp_path / "m", [], sliding_window_pattern=[True, False, True, False])
    for source, layers in (
        (windows, [0, 2]),
        (zoo["jamba-dense"], [1]),
        (zoo["qwen3next-moe"], [1]),
    ):
        with pytest.raises(OptionError, match="no layer of one of its kinds would be left"):
            quantize(source, None, "COPY", prune_layers=layers, dry_run=True)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("llama-moe", 0), ("qwen3vl-dense", 1), ("deepseek2-moe", 0), ("mamba2-dense", 0)],
)
def test_a_model_that_llama_cpp_wrote_runs_after_pruning(tmp_path, zoo, name, layer):
    """Its header has every key that llama.cpp knows."""
    quantize(zoo[name], tmp_path / "pruned.gguf", "COPY", prune_layers=layer)
    assert np.isfinite(logits(tmp_path / "pruned.gguf")).all()
