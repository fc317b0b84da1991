import re

import pytest

from imatrix.errors import EngineError, ModelError
from tests.support import random_models as models
from tests.support.rpc import inspector, mebibytes

# Lines of llama.cpp's log that show how a model and its context are set up.
SETUP = (
    r"\b(n_ctx|n_batch|n_ubatch|n_seq_max|causal_attn|flash_attn|kv_unified|freq_base|freq_scale"
    r"|f_norm_rms_eps|n_expert_used|load_mode) += ([^\s)]+)"
)
CACHES = r"llama_kv_cache: size = .*"


@pytest.fixture(scope="module")
def engine():
    with inspector() as remote:
        yield remote


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, ""),
        ({"flash_attn": "off", "cache_type_k": "f32"}, "-fa off -ctk f32"),
        ({"ubatch_size": 64, "load_mode": "none"}, "-ub 64 -lm none"),
        ({"rope_freq_base": 500, "rope_freq_scale": 0.5}, "--rope-freq-base 500 --rope-scale 2"),
        ({"override_kv": "gemma2.attention.layer_norm_rms_epsilon=float:0.25"}, None),
    ],
)
def test_the_setup_is_llama_imatrixs(engine, peer, zoo, text_file, tmp_path, options, flags):
    model = zoo["gemma2-dense"]  # It has a sliding window, whose cache the tools keep small.
    flags = f"--override-kv {options['override_kv']}" if flags is None else flags
    arguments = ["-m", model, "-f", text_file, "-o", tmp_path / "out.gguf", "--chunks", 1, "-t", 1]
    done = peer.run("imatrix", *arguments, "-b", 512, "-fit", "off", "-lv", 4, *flags.split())
    ours = engine.call(lambda it: it.log(model, options, 512))
    assert dict(re.findall(SETUP, ours)) == dict(re.findall(SETUP, done.stderr))
    assert len(dict(re.findall(SETUP, ours))) >= 11
    assert re.findall(CACHES, ours) == re.findall(CACHES, done.stderr) != []


def test_weights_are_mapped_from_the_file_and_not_repacked(engine, peer, dense_model, tmp_path):
    peer.run("quantize", dense_model, tmp_path / "q4.gguf", "Q4_0", 1)
    log = engine.call(lambda it: it.log(tmp_path / "q4.gguf", {}))
    assert mebibytes(log, "CPU_Mapped", "model") == mebibytes(log, "CPU", "model") > 0


def test_each_type_of_override_reaches_the_engine(engine, moe_model):
    overrides = {
        "llama.expert_used_count": 3,
        "llama.attention.layer_norm_rms_epsilon": 0.25,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.pre": "qwen2",
    }
    log = engine.call(lambda it: it.log(moe_model, {"override_kv": overrides}))
    found = re.findall(r"Using metadata override \( *(\w+)\) '(\S+)' = (\S+)", log)
    assert set(found) == {
        ("int", "llama.expert_used_count", "3"),
        ("float", "llama.attention.layer_norm_rms_epsilon", "0.250000"),
        ("bool", "tokenizer.ggml.add_bos_token", "false"),
        ("str", "tokenizer.ggml.pre", "qwen2"),
    }


def test_the_batch_size_limits_the_step(engine, dense_model):
    assert dict(
        re.findall(SETUP, engine.call(lambda it: it.log(dense_model, {"batch_size": 32}, 128)))
    ).items() >= {
        ("n_batch", "128"),
        ("n_ubatch", "32"),
    }


@pytest.mark.parametrize("name", ["minilm", "t5"])
def test_an_encoder_always_gets_its_chunk_in_one_step(engine, request, name):
    log = engine.call(lambda it: it.log(request.getfixturevalue(name), {"ubatch_size": 32}, 128))
    assert dict(re.findall(SETUP, log))["n_ubatch"] == "128"


def test_a_model_that_cannot_load_is_refused_with_the_engines_reason(engine, tmp_path):
    model = models.dense(
        tmp_path / "m.gguf", alter=lambda tensors: tensors.pop("blk.1.attn_q.weight")
    )
    with pytest.raises(ModelError, match=r"m\.gguf: .*blk\.1\.attn_q\.weight"):
        engine.call(lambda it: it.log(model, {}))


def test_checking_tensors_finds_an_invalid_weight(engine, tmp_path):
    model = models.dense(tmp_path / "m.gguf", alter=lambda each: each["output.weight"].fill("nan"))
    engine.call(lambda it: it.log(model, {}))
    with pytest.raises(ModelError, match="invalid data"):
        engine.call(lambda it: it.log(model, {"check_tensors": True}))


def test_a_context_that_cannot_be_made_is_refused_with_the_engines_reason(engine, dense_model):
    with pytest.raises(EngineError, match=r"64-token context .*flash"):
        engine.call(lambda it: it.log(dense_model, {"cache_type_v": "q8_0", "flash_attn": "off"}))
