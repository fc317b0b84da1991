import random

import gguf
import pytest

import imatrix
from imatrix.errors import TextError
from imatrix.workers.process import Remote
from tests.support import llama_tools, random_models as models
from tests.text.vocabularies import Reference, reference


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "bert-bge"])
def test_tokens_are_those_of_the_models_original_tokenizer(name):
    folder = llama_tools.source() / "models"
    cases = (folder / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    answers = (folder / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    texts = cases.split("\n__ggml_vocab_test__\n")[:-1]
    assert [reference(name).vocabulary.tokenize(text).tolist() for text in texts] == [
        list(map(int, answer.split())) for answer in answers
    ]


def test_a_text_may_have_more_tokens_than_bytes():
    text = "㎯" * 100  # Normalized to rad/s2.
    assert len(reference("t5-f16").whole(text)) > 400 > len(text.encode())
    assert reference("t5-f16").vocabulary.tokenize(text).tolist() == reference("t5-f16").whole(text)


def test_facts_describe_the_vocabulary(dense_model):
    facts = Reference(dense_model).facts
    assert (facts["size"], facts["bos"], facts["opening"]) == (512, models.BOS, [models.BOS])
    assert facts["markers"]["<|im_end|>"] == (models.IM_END, False, False)
    assert facts["templates"] == {"default": models.CHAT_TEMPLATE}
    assert facts["token_names"]["eos_token"] == "</s>"


def test_a_closing_token_is_not_mistaken_for_an_opening_one(tmp_path):
    path = models.dense(tmp_path / "m.gguf", add_bos=False, settings={"add_eos_token": True})
    facts = Reference(path).facts
    assert (facts["bos"], facts["opening"], facts["closing"]) == (None, [], [models.EOS])


class Tokenizing:
    def tokenize(self, path, texts):
        vocabulary = Reference(path).vocabulary
        return [vocabulary.tokenize(text).tolist() for text in texts]


@pytest.mark.parametrize("rules", ["gpt-4o", "tekken", "deepseek-v3"])
def test_one_endless_word_is_tokenized(rules, tmp_path):
    path = models.dense(tmp_path / "m.gguf", layers=1, settings={"tokenizer_pre": rules})
    word = "".join(random.Random(0).choices("ACGT", k=330_000))
    with Remote(f"{__name__}:Tokenizing") as worker:
        found = worker.call(lambda it: it.tokenize(path, [word, word.lower()]))
    assert found == [list(word.encode()), list(word.lower().encode())]


@pytest.fixture(scope="module")
def ascii_model(tmp_path_factory):
    """SentencePiece, with byte tokens up to 0x7F, and é as a token."""
    kinds = gguf.TokenType
    tokens = [*(f"<0x{byte:02X}>" for byte in range(128)), "▁", "é"]
    tokens += [f"filler{index}" for index in range(len(tokens), 256)] + [*models.CONTROL_TOKENS]
    settings = {
        "tokenizer_model": "llama",
        "tokenizer_pre": "default",
        "token_list": tokens,
        "token_types": [kinds.BYTE] * 128 + [kinds.NORMAL] * 128 + [kinds.CONTROL] * 4,
    }
    path = tmp_path_factory.mktemp("model") / "ascii.gguf"
    return models.dense(path, vocabulary_size=260, settings=settings)


def test_a_character_that_a_vocabulary_cannot_spell_is_named(ascii_model):
    text = "un café " * 20 + "Ж" + " noir" * 20
    with pytest.raises(TextError, match=r"cannot spell 'Ж' \(U\+0416\).*remove"):
        imatrix.collect(ascii_model, texts=[text], ctx_size=64, chunks=2)
    mended = imatrix.collect(ascii_model, texts=[text.replace("Ж", "")], ctx_size=64, chunks=2)
    assert mended.chunk_count == 2


def test_the_built_in_corpus_works_with_a_vocabulary_that_cannot_spell_all_of_it(ascii_model):
    assert imatrix.collect(ascii_model, chunks=40).chunk_count == 40
