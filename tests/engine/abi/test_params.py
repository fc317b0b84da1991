import pytest

from imatrix.engine.abi import params
from imatrix.engine.abi.library import llama
from imatrix.errors import EngineError
from imatrix.options.engine import EngineOptions


@pytest.mark.parametrize("mode", ["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"])
def test_a_load_mode_is_the_one_that_llama_cpp_knows_by_that_name(mode):
    found = params.for_model(EngineOptions(load_mode=mode), [], []).load_mode
    assert llama.llama_load_mode_name(found).decode() == mode


@pytest.mark.parametrize(("mode", "name"), [("on", b"enabled"), ("off", b"disabled")])
def test_flash_attention_is_switched_as_asked(mode, name):
    found = params.for_context(EngineOptions(flash_attn=mode), 64, 64, 1).flash_attn_type
    assert llama.llama_flash_attn_type_name(found) == name


def test_a_field_that_the_build_lacks_is_an_error():
    with pytest.raises(EngineError, match=r"lacks llama_model_params\.colour"):
        params.for_model(EngineOptions(), [], [], colour=1)
