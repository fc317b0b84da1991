"""A converted model must still do what it was trained for."""

import numpy as np
import pytest

from tests.support.real_models import prepare

# Too predictable for a working language model to be surprised, and a broken one scores thousands.
WEEK = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
)


@pytest.mark.parametrize("name", ["smollm2-bf16", "gpt2-f16"])
def test_language_models_predict_a_repeated_sentence(name, peer, tmp_path):
    text = tmp_path / "week.txt"
    text.write_text(WEEK * 20)
    assert peer.measure_perplexity(prepare(name), text, "-c", 128, "-b", 128, "--chunks", 1) < 1.5


def test_the_chat_template_is_kept(smollm2):
    import llama_cpp

    metadata = llama_cpp.Llama(str(smollm2), vocab_only=True, verbose=False).metadata
    assert "<|im_start|>assistant" in metadata["tokenizer.chat_template"]


def test_minilm_puts_paraphrases_close_and_other_topics_far(minilm):
    import llama_cpp

    model = llama_cpp.Llama(str(minilm), embedding=True, verbose=False)
    sentences = [
        "The weather is lovely today.",
        "It's so sunny outside!",
        "He drove to the stadium.",
    ]
    weather, sun, stadium = np.array(model.embed(sentences, normalize=True))
    model.close()
    assert weather @ sun > 0.6
    assert weather @ stadium < 0.2


def test_t5_translates(t5):
    import llama_cpp

    model = llama_cpp.Llama(str(t5), verbose=False)

    def feed(step, tokens):
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert step(model.ctx, llama_cpp.llama_batch_get_one(ids, len(tokens))) == 0

    request = b"translate English to German: The house is wonderful."
    feed(llama_cpp.llama_encode, model.tokenize(request))
    tokens = [llama_cpp.llama_model_decoder_start_token(model.model)]
    while tokens[-1] != model.token_eos() and len(tokens) < 12:
        feed(llama_cpp.llama_decode, tokens[-1:])
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        tokens.append(int(np.argmax(logits[: model.n_vocab()])))
    translation = model.detokenize(tokens)
    model.close()
    assert translation.strip() == b"Das Haus ist wunderbar."
