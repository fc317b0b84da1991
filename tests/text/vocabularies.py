"""Real vocabularies in this process, and llama_tokenize itself as the reference."""

import ctypes
from functools import cache

import numpy as np

from imatrix.engine.abi.library import llama, start
from imatrix.engine.model.vocabulary import Vocabulary
from imatrix.text.tokenizer import Tokenizer
from tests.support import llama_tools
from tests.support.real_models import prepare


class Reference:
    def __init__(self, path):
        start()
        parameters = llama.llama_model_default_params()
        parameters.vocab_only = True
        self.model = llama.llama_model_load_from_file(bytes(path), parameters)
        assert self.model, path
        self.vocabulary = Vocabulary(self.model)
        self.facts = self.vocabulary.facts()

    def tokenizer(self, **facts):
        return Tokenizer(tokenize=self.vocabulary.tokenize, **self.facts | facts)

    def whole(self, text, parse_special=False, add_special=False):
        """One call over the whole text."""
        data = text.encode()
        tokens = (ctypes.c_int32 * (4 * len(data) + 8))()
        vocabulary = llama.llama_model_get_vocab(self.model)
        count = llama.llama_tokenize(
            vocabulary, data, len(data), tokens, len(tokens), add_special, parse_special
        )
        assert count >= 0
        return tokens[:count]


@cache
def reference(name):
    """The vocabulary of a real model, of the zoo, or one of those that llama.cpp tests with."""
    if name == "zoo":
        return Reference(llama_tools.zoo()["llama-dense"])
    if name.endswith("f16"):
        return Reference(prepare(name))
    return Reference(llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf")


def flat(parts):
    return np.concatenate([np.empty(0, np.int32), *parts]).tolist()
