import gzip
import json
import random

import numpy as np
import pytest
from hypothesis import given, strategies as st

import imatrix
from imatrix.errors import OptionError, TextError
from imatrix.text.chunks import Corpus, TextOptions
from imatrix.text.cutter import Feed
from imatrix.text.tokenizer import Tokenizer
from tests.support.random_models import BOS
from tests.text.vocabularies import flat, reference


def lists(chunks):
    return [chunk.tolist() for chunk in chunks]


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize(
    ("name", "bos"), [("llama-spm", 1), ("llama-bpe", 128000), ("gpt-2", None), ("zoo", None)]
)
def test_one_file_is_cut_as_llama_imatrix_cuts_it(write, text_file, name, bos, parse_special):
    text = "<s> starts <|endoftext|> it \\n\n" + text_file.read_text(encoding="utf-8") + "\n"
    tokens = reference(name).whole(text, parse_special, add_special=True)
    expected = [tokens[start : start + 100] for start in range(0, len(tokens) - 99, 100)]
    if bos is not None:
        expected = [[bos, *chunk[1:]] for chunk in expected]
    corpus = Corpus([write("a.txt", text + "\n")], options=TextOptions(parse_special=parse_special))
    assert lists(corpus.chunks(reference(name).tokenizer(), 100)) == expected


@pytest.mark.parametrize(
    ("name", "opening", "closing"), [("minilm-f16", [101], [102]), ("t5-f16", [], [1])]
)
def test_an_encoders_chunks_are_framed_and_its_documents_parted(name, opening, closing):
    texts = ["The first of two documents.", "And here comes the second one."]
    tokens = reference(name).whole(texts[0]) + closing + reference(name).whole(texts[1])
    size = 4 + len(opening + closing)
    chunks = Corpus(texts=texts).chunks(reference(name).tokenizer(), size, framed=True)
    assert lists(chunks) == [
        opening + tokens[start : start + 4] + closing for start in range(0, len(tokens) - 3, 4)
    ]


def test_a_frame_must_leave_room_for_text():
    with pytest.raises(OptionError, match="--ctx-size"):
        Feed(reference("minilm-f16").tokenizer(), 2, framed=True)


def test_documents_get_the_closing_token_where_the_vocabulary_adds_one():
    vocabulary = reference("t5-f16")
    tokens = [token for text in ("One", "two") for token in vocabulary.whole(text, False, True)]
    assert lists(Corpus(texts=["One", "two"]).chunks(vocabulary.tokenizer(), 4)) == [tokens]


def test_too_little_text_is_refused_with_its_size(by_bytes, write):
    with pytest.raises(TextError, match=r"a\.txt has too few tokens \(6\) for one chunk of 7"):
        next(Corpus([write("a.txt", "short")]).chunks(by_bytes.tokenizer(), 7))


def test_a_source_too_short_to_count_is_named_once(by_bytes, write, caplog):
    corpus = Corpus([write("long.txt", "a" * 99), write("short.txt", "b")])
    assert len(list(corpus.chunks(by_bytes.tokenizer(), 10))) == 10
    assert caplog.text.count("short.txt has too few tokens (2)") == 1


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz"])
def test_the_total_is_estimated_from_the_start_of_the_text(by_bytes, write, name):
    rng = random.Random(0)
    texts = ["é" * 100 + rng.randbytes(400).hex() for _ in range(3000)]
    records = "".join(json.dumps({"text": text, "id": text[:300]}) + "\n" for text in texts)
    content = ("\n".join(texts) if name == "a.txt" else records).encode()
    corpus = Corpus([write(name, gzip.compress(content, 1) if "gz" in name else content)])
    assert corpus.estimate_chunks() is None
    next(corpus.chunks(by_bytes.tokenizer(), 1000))
    assert corpus.estimate_chunks() == pytest.approx(3000, rel=0.15)


@given(st.lists(st.lists(st.integers(0, 255), max_size=20)), st.integers(1, 9))
def test_added_tokens_are_cut_as_if_added_at_once(by_bytes, calls, size):
    cutter = Feed(by_bytes.tokenizer(), size)
    chunks = [chunk for ids in calls for chunk in lists(cutter.add_tokens(ids))]
    tokens = [token for ids in calls for token in ids]
    assert chunks == [
        [BOS, *tokens[i + 1 : i + size]] for i in range(0, len(tokens) - size + 1, size)
    ]


def test_a_remainder_waits_for_the_next_text(by_bytes):
    cutter = Feed(by_bytes.tokenizer(), 4)
    assert lists(cutter.add_text("a")) == []
    assert lists(cutter.add_text("bcd")) == [[BOS, ord("a"), BOS, ord("b")]]
    assert lists(cutter.add_tokens(np.array([1, 2], np.uint8))) == [[BOS, ord("d"), 1, 2]]


@pytest.mark.parametrize(
    "ids",
    [[1, 512], [1, -1], [1, 2**32 + 1], [2**70], [1.0], [True], [[1, 2]], [[1], 2], "12", b"1", 1],
)
def test_invalid_ids_are_refused_and_none_is_added(by_bytes, ids):
    cutter = Feed(by_bytes.tokenizer(), 2)
    with pytest.raises(TextError, match="Token id"):
        cutter.add_tokens(ids)
    assert lists(cutter.add_tokens(iter([5, 511]))) == [[BOS, 511]]


def test_llama_imatrix_sees_the_same_tokens(peer, dense_model, text_file, write, tmp_path):
    text = "<|im_end|>\\n" + text_file.read_text(encoding="utf-8")[:6000]
    # Tokens are bytes. With its final newline, the text would fill one more chunk.
    text += "." * (-(len(text.encode()) + 2) % 512) + "\n"
    path = write("a.txt", text)
    # With three chunks in a batch, llama-imatrix would not count the last rows of each.
    theirs = imatrix.load(peer.collect(dense_model, path, tmp_path / "p.gguf", "-b", 512, "-t", 1))
    ours = imatrix.collect(dense_model, path, matmul="ggml", workers=1, threads=1)
    assert ours.chunk_count == theirs.chunk_count == len(text.encode()) // 512
    # The first layer's input depends on nothing but the tokens.
    name = "blk.0.attn_q.weight"
    np.testing.assert_allclose(ours[name].squares, theirs[name].squares, rtol=1e-4)


@pytest.mark.parametrize("parse_special", [False, True])
def test_short_records_are_tokenized_together_and_give_the_same_tokens(by_bytes, parse_special):
    rng = random.Random(0)
    words = ["a", " b", "<s>", "<|im_end|>", "é", "\n", "x" * 2000]

    def said():
        return "".join(rng.choices(words, [9, 9, 1, 1, 3, 3, 0.1], k=rng.randrange(9)))

    def chat():
        return [{"role": role, "content": f"{said()}."} for role in ("user", "assistant")]

    records = [rng.choice([said, chat])() for _ in range(600)]
    calls = []

    def tokenize_all(requests):
        calls.append(len(requests))
        return by_bytes.vocabulary.tokenize_all(requests)

    together = Tokenizer.remote(tokenize_all, **by_bytes.facts)
    corpus = Corpus(texts=records, options=TextOptions(parse_special=parse_special))
    assert flat(corpus.chunks(together, 16)) == flat(corpus.chunks(by_bytes.tokenizer(), 16))
    assert len(calls) < 20
