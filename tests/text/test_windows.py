import itertools
import random

import pytest
from hypothesis import given, settings, strategies as st

from imatrix.text.tokenizer import WindowSizes, in_windows
from tests.text.vocabularies import flat, reference

# Byte-level BPE with four ways to find words, BPE on whole lines, SentencePiece without and with
# markers that eat blanks, WordPiece, unigram, and the zoo's, which hashes every five bytes.
VOCABULARIES = [
    *("smollm2-bf16", "llama-bpe", "gpt-neox", "deepseek-coder", "gemma-4"),
    *("llama-spm", "phi-3", "minilm-f16", "t5-f16", "zoo"),
]
ATOMS = [
    *(" ", "  ", "\n", "\n\n", "\t", " \n", "\u00a0", "\u200b", "\u3000", "\x00"),
    *("the ", " quick", "a", "ab", "Ab", "it's", "'", "naïve", "e\u0301", "ﬁ", "слово "),
    *("1", "12", "3.14", ",", ".", "-", "=", "!?", "_", "▁", "##"),
    *("的", "日本語", "。", "한국어", "ภาษาไทย", "🙂", "👩\u200d💻", "𒀀"),
    *("<s>", "</s>", "<unk>", "[SEP]", "<|im_end|>", "<|eot_id|>", "<|end|>", "<bos>", "<|"),
]
SMALL = WindowSizes(first=64, largest=200, overlap=64)


def streamed(vocabulary, pieces, parse_special=False, sizes=None):
    return in_windows(
        lambda text: vocabulary.vocabulary.tokenize(text, parse_special), pieces, sizes
    )


@st.composite
def texts(draw):
    """Hypothesis picks the ingredients; drawing each word too would keep the texts short."""
    atoms = draw(st.lists(st.sampled_from(ATOMS) | st.text(max_size=3), min_size=1, max_size=12))
    longest_run = draw(st.sampled_from([1, 4, 150]))
    rng = random.Random(draw(st.integers(0, 1000)))
    runs = (rng.choice(atoms) * rng.choice([1, rng.randint(1, longest_run)]) for _ in range(600))
    return "".join(runs)[:3000]


@pytest.mark.parametrize("name", VOCABULARIES)
@settings(max_examples=30)
@given(text=texts(), parse_special=st.booleans(), piece=st.integers(1, 500))
def test_windows_give_the_tokens_of_one_call(name, text, parse_special, piece):
    vocabulary = reference(name)
    pieces = [text[start : start + piece] for start in range(0, len(text), piece)]
    tokens = flat(streamed(vocabulary, pieces, parse_special, SMALL))
    assert tokens == vocabulary.whole(text, parse_special)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_real_text_gives_the_tokens_of_one_call(name, text_file):
    vocabulary, text = reference(name), text_file.read_text(encoding="utf-8")
    parts = list(streamed(vocabulary, [text]))
    assert len(parts) >= 3
    assert flat(parts) == vocabulary.whole(text)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "minilm-f16", "t5-f16", "zoo"])
def test_text_without_blanks_or_punctuation_is_still_spliced(name):
    vocabulary = reference(name)
    text = "".join(random.Random(0).choices("的一是不了人我在有他这中大来上国个到说们", k=6000))
    parts = list(streamed(vocabulary, [text], sizes=WindowSizes(64, 200, 64, longest_word=100)))
    assert flat(parts) == vocabulary.whole(text)
    assert len(parts) > 10


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm"])
@pytest.mark.parametrize("unit", ["a", "7", "=", "ab"])
def test_an_endless_run_is_spliced_in_step(name, unit):
    vocabulary, text = reference(name), "So " + unit * 6001
    sizes = WindowSizes(601, 701, 512, longest_word=100)
    assert flat(streamed(vocabulary, [text], sizes=sizes)) == vocabulary.whole(text)


def test_a_word_that_its_last_letter_makes_unknown_is_not_cut():
    vocabulary, text = reference("minilm-f16"), "one " + "ab" * 2000 + "𒀀 two"
    assert len(vocabulary.whole(text)) == 3
    assert flat(streamed(vocabulary, [text], sizes=SMALL)) == vocabulary.whole(text)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "t5-f16", "zoo"])
@pytest.mark.parametrize("unit", ["Some words. ", "Größe", "a"])
def test_an_endless_text_is_read_only_a_little_ahead(name, unit):
    taken = itertools.count()
    endless = (unit * (1000 // len(unit)) for _ in taken)
    assert len(next(streamed(reference(name), endless))) > 0
    assert next(taken) < 400


def test_windows_that_never_agree_stay_bounded_and_lose_nothing(by_bytes):
    lengths = []

    def backwards(text):  # Every token depends on where the excerpt ends.
        lengths.append(len(text))
        return by_bytes.vocabulary.tokenize(text[::-1])

    text = "".join(random.Random(0).choices("abcdefgh", k=5000))
    tokens = flat(in_windows(backwards, [text], WindowSizes(64, 200, 64, longest_word=100)))
    assert sorted(tokens) == sorted(text.encode())
    assert max(lengths) < 1000
