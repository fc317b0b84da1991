import pytest

from scripts import peer
from tests import models
from tests.corpus.vocabularies import Reference, reference


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "bert-bge"])
def test_tokens_are_those_of_the_models_original_tokenizer(name):
    folder = peer.source() / "models"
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
