import re

import pytest

from imatrix.engine.abi import log
from imatrix.engine.abi.quantizer import Quantizer
from imatrix.engine.model import footprint
from imatrix.errors import EngineError
from imatrix.options.engine import EngineOptions
from imatrix.options.recipe import Recipe


def said_during(work):
    texts = []
    with log.listening(texts.append):
        work()
    return "".join(texts)


@pytest.mark.parametrize("words", ["compute buffer size", ": size ="])
def test_a_size_that_is_no_longer_logged_is_an_error(dense_model, words):
    demand = footprint.Demand(512)
    text = said_during(lambda: footprint.measure(str(dense_model), EngineOptions(), demand))
    # Two layers of 512 keys and values, each of 128 halves.
    assert log.buffers(text, has_cache=True).cache == 2 * 512 * 2 * 128 * 2
    with pytest.raises(EngineError, match="does not give the sizes"):
        log.buffers(text.replace(words, "other words"), has_cache=True)


@pytest.mark.parametrize("words", [r" \(q8_0\)", r"size =", r".*attn_q\.weight +- .*"])
def test_a_type_that_is_no_longer_logged_is_an_error(dense_model, words):
    text = said_during(lambda: Quantizer().choose(dense_model, Recipe("Q8_0"), False))
    assert {planned.type for planned in log.dry_run(text)} == {"Q8_0", "F32"}
    with pytest.raises(EngineError, match="does not give every tensor's type"):
        log.dry_run(re.sub(words, "", text))
