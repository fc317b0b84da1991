import json
import pickle
from dataclasses import fields

import pytest
from hypothesis import given, strategies as st

from imatrix.errors import OptionError
from imatrix.options.engine import EngineOptions
from imatrix.options.engine_values import ALL_LAYERS

NAMES = [field.name for field in fields(EngineOptions)]


@pytest.mark.parametrize(
    ("name", "value", "normal"),
    [
        ("n_gpu_layers", "99", 99),
        ("n_gpu_layers", 0, 0),
        ("n_gpu_layers", "auto", None),
        ("n_gpu_layers", -1, None),
        ("n_gpu_layers", "all", ALL_LAYERS),
        ("n_gpu_layers", "-5", ALL_LAYERS),
        ("flash_attn", True, "on"),
        ("flash_attn", "disabled", "off"),
        ("cache_type_k", "Q8_0", "q8_0"),
        ("tensor_split", "3/1", (3.0, 1.0)),
        ("tensor_split", [3, 1], (3.0, 1.0)),
        ("fit_target", 512, (512.0,)),
        ("device", "CUDA0, CUDA1", ("CUDA0", "CUDA1")),
        ("override_tensor", ["a=CPU,b{1,2}=CUDA0", "c=CPU"], ("a=CPU", "b{1,2}=CUDA0", "c=CPU")),
        ("override_kv", 'a=int:3,"b=str:x,y:z"', (("a", 3), ("b", "x,y:z"))),
        ("override_kv", {"a": False, "b": 0.5}, (("a", False), ("b", 0.5))),
        ("cpu_moe", None, False),
    ],
)
def test_llama_cpps_texts_and_python_values_are_both_read(name, value, normal):
    assert getattr(EngineOptions(**{name: value}), name) == normal


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n_gpu_layers", "most", "--n-gpu-layers takes a number of layers, auto or all"),
        ("n_gpu_layers", 2**31, "--n-gpu-layers"),
        ("n_cpu_moe", 10**9, "from 0 to 4,096"),
        ("ubatch_size", 0, "from 1 up"),
        ("split_mode", "rows", "one of none, layer, row, tensor, not 'rows'"),
        ("tensor_split", "1,-1", "not negative"),
        ("tensor_split", [1] * 17, "at most 16"),
        ("override_tensor", "exps", "PATTERN=BUFFER"),
        ("override_tensor", "blk.(1=CPU", "regular expression"),
        ("override_kv", "a=bool:yes", "KEY=TYPE:VALUE"),
        ("override_kv", "a=int:1.5", "KEY=TYPE:VALUE"),
        ("override_kv", "a=str:" + "é" * 64, "127 bytes"),
        ("device", "none,CUDA0", "not both"),
        ("rpc", "somewhere", "HOST:PORT"),
        ("rope_freq_base", "nan", "a number"),
        ("cpu_moe", "false", "True or False"),
    ],
)
def test_a_wrong_value_is_refused_by_the_options_name(name, value, message):
    with pytest.raises(OptionError, match=message):
        EngineOptions(**{name: value})


SCALARS = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text('ab1-,=:/"\n(', max_size=8),
    st.sampled_from(["all", "on", "none", "a=CPU", "k=float:2", "k=bool:true", "h:1", "f32"]),
)


@given(st.one_of(SCALARS, st.lists(SCALARS, max_size=3), st.dictionaries(SCALARS, SCALARS)))
def test_any_value_is_refused_or_survives_being_recorded(value):
    for name in NAMES:
        try:
            options = EngineOptions(**{name: value})
        except OptionError:
            continue
        assert EngineOptions(**json.loads(json.dumps(options.given()))) == options
        assert pickle.loads(pickle.dumps(options)) == options


def test_only_what_changes_the_computation_counts_as_affecting_results():
    options = EngineOptions(n_gpu_layers=3, ubatch_size=8, rope_freq_base=5, override_kv="a=int:1")
    assert options.affecting_results() == {"rope_freq_base": 5.0, "override_kv": [["a", 1]]}


def test_a_group_takes_only_its_own_keywords():
    assert EngineOptions.of({"cpu_moe": True, "chunks": 3}) == EngineOptions(cpu_moe=True)
