"""Columns as turns, records that cannot be used, and how sources are mixed."""

import logging
from collections import Counter

import pytest
from hypothesis import given, strategies as st

from imatrix import TextSource
from imatrix.errors import OptionError, TextError
from imatrix.text.chunks import Corpus, TextOptions, in_turns, shuffled
from tests.text.shapes import IMAGE, SHAPES, answer, text, user
from tests.text.test_chat import published
from tests.text.test_fields import lines
from tests.text.test_files import table
from tests.text.test_sources import letters
from tests.text.vocabularies import flat

QA = "^«user\nQ»\n«assistant\nA»\n"
CHAT = {"messages": [user("Q"), answer("A")]}
PICKY = (
    "{% for m in messages %}{{ raise_exception('No') if 'bad' in m.content }}"
    "{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "input": "", "output": "A"},
        {"Question": "Q", "Answer": "A", "id": 7},
        {"prompt": [user("Q")], "completion": [answer("A")]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": CHAT["messages"], "rejected": [user("Q"), answer("B")]},
        {"conversations": [user("Q")], "chosen": {"from": "gpt", "value": "A"}},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"question": "Q", "context": None, "answers": {"text": ["A", "a"]}},
    ],
)
def test_known_columns_become_turns(read, write, tmp_path, record):
    assert read(write("a.jsonl", lines(record))) == QA
    assert read(table(tmp_path / "a.parquet", [record])) == QA


def test_other_columns_are_named_as_the_refusal_advises(read, write):
    path = write("a.jsonl", lines({"rules": "S", "ask": "Q", "more": "?", "reply": 4, "why": "R"}))
    with pytest.raises(TextError, match="--column user=NAME --column assistant=NAME"):
        read(path)
    named = {"system": "rules", "user": ["ask", "more"], "assistant": "reply", "reasoning": "why"}
    assert read(path, column=named) == (
        "^«system\nS»\n«user\nQ\n\n?»\n«assistant\n<think>\nR\n</think>\n\n4»\n"
    )
    with pytest.raises(TextError, match=r'no column "typo" \(it has "rules"'):
        read(path, column=["user=ask", "assistant=typo"])
    with pytest.raises(OptionError, match="ROLE=NAME"):
        read(path, column="ask")


def test_columns_are_a_script_for_a_model_without_a_template(by_bytes):
    corpus = Corpus(texts=[{"question": "Q", "answer": "A"}])
    tokens = flat(corpus.chunks(by_bytes.tokenizer(templates={}, bos=None, opening=[]), 1))
    assert bytes(tokens) == b"User: Q\n\nAssistant: A\n\n"


def test_python_types_of_parameters_become_a_schema(read):
    assert (
        '{"type": "object", "properties": {"city": {"description": "Where", "type": "string"}}'
        in (read(texts=[SHAPES["xLAM"]]))
    )


def test_odd_records_are_skipped_and_counted(by_bytes, write, caplog):
    pictured = {"messages": [user([IMAGE, text("P")]), answer("A")]}
    odd = [{"messages": 5}, {"txet": "b"}, {"messages": [user("bad")]}, pictured]
    corpus = Corpus([write("a.jsonl", lines(*[CHAT] * 10, *odd, *odd[2:], *[CHAT] * 20))])
    tokens = flat(corpus.chunks(by_bytes.tokenizer(templates={"default": PICKY}, bos=None), 1))
    assert Counter(tokens) == {256: 32, ord("Q"): 30, ord("P"): 2, ord("A"): 32}
    [report] = corpus.reports
    assert (report.documents, report.skipped) == (32, 4)
    assert report.dropped == {"a part that is not text": 2}
    assert "line 13 is rejected by the chat template (No)" in caplog.text
    assert "line 15" not in caplog.text
    assert "Of 36 records read from a.jsonl: 1 skipped" in caplog.text


@pytest.mark.parametrize("odd", [{"messages": [user("bad")]}, {"messages": [user([IMAGE])]}])
def test_many_odd_records_are_refused_before_the_first_chunk(by_bytes, read, write, odd):
    files = write("a.txt", "first"), write("b.jsonl", lines(*[CHAT] * 20, *[odd] * 10))
    with pytest.raises(TextError, match=r"line 21.* 10 of the first 30 .* add --max-faulty 1"):
        next(Corpus(files).chunks(by_bytes.tokenizer(templates={"default": PICKY}), 1))
    assert read(files[1], template=PICKY, max_faulty=1) == "^QA" * 20


def test_an_odd_first_record_does_not_decide_for_the_file(read):
    assert read(texts=[{"question": "Alone"}, *[{"question": "Q", "answer": "A"}] * 3]) == QA * 3


def test_sources_have_options_of_their_own(by_bytes, write):
    record = '{"a": "é", "b": "<s>"}'
    first = TextSource(write("a.jsonl", record.encode("cp1252")), field="a", encoding="cp1252")
    second = TextSource(write("b.jsonl", record), parse_special=True)
    corpus = Corpus([first, second], options=TextOptions(field="b"))
    assert flat(corpus.chunks(by_bytes.tokenizer(bos=None), 1)) == [256, 256, 0xC3, 256, 0xA9]
    with pytest.raises(OptionError, match="no option 'chunks'"):
        TextSource("a", chunks=1)


def test_weights_share_the_chunks_until_a_source_runs_out(by_bytes, write, caplog):
    caplog.set_level(logging.INFO, "imatrix")
    files = TextSource(write("a.txt", "a" * 60), weight=3), write("b.txt", "b" * 200)
    assert letters(by_bytes, Corpus([*files, write("c.txt", "c")]), 10) == "aabaaaba"
    assert "ends with a.txt" in caplog.text and "c.txt has too few" in caplog.text


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(1, 80))
def test_any_number_of_turns_has_about_the_shares(weights, count):
    turns = in_turns([iter(range(99)) for _ in weights], weights)
    taken = Counter(next(turns)[0] for _ in range(count))
    for index, weight in enumerate(weights):
        assert abs(taken[index] - count * weight / sum(weights)) <= len(weights) / 2


@given(st.lists(st.text(max_size=3), max_size=30), st.integers(0, 9), st.integers(0, 9000))
def test_shuffling_loses_nothing(texts, seed, room):
    assert sorted(shuffled(texts, seed, room)) == sorted(texts)


def test_the_seed_decides_the_order_in_every_format(read, write, tmp_path):
    records = [{"text": f"line {n} of many\n" * 25} for n in range(90)]
    plain = write("a.txt", "".join(record["text"] for record in records) + "\n")
    rows = table(tmp_path / "a.parquet", records, row_group_size=7)
    for path in (write("a.jsonl", lines(*records)), rows, plain):
        orders = [read(path, shuffle=seed).replace("^", "") for seed in (None, 0, True, 5)]
        assert orders[1] == orders[2] and orders[0] != orders[3] != orders[1]
        assert sorted(orders[3].splitlines()) == sorted(orders[0].splitlines())


def test_documents_are_parted_where_the_vocabulary_adds_nothing(by_bytes, write, tmp_path):
    def tokens(*files, **facts):
        return flat(Corpus(files).chunks(by_bytes.tokenizer(bos=None, opening=[], **facts), 1))

    records = write(
        "a.jsonl", lines({"text": "a"}, {"text": ""}, {"text": "b"}, CHAT, {"text": "c"})
    )
    chat = [258, *b"user\nQ", 259, 10, 258, *b"assistant\nA", 259, 10]
    assert tokens(records) == [*b"a", 257, *b"b", *chat, *b"c"]
    assert tokens(records, token_names={})[:4] == [*b"a\n\nb"]
    write("f/a.txt", "a"), write("f/b.txt", "b"), write("f/c.json", '["c"]')
    assert tokens(tmp_path / "f") == [*b"ab", 257, *b"c"]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("unsloth-mistral-Devstral-Small-2507", "[INST]%[/INST]#$"),
        ("HuggingFaceTB-SmolLM3-3B", "«user\n%»\n«assistant\n#»\n"),
    ],
)
def test_a_long_default_system_prompt_gets_a_small_share(read, name, turn):
    question, reply = "Why is it so? " * 10 + "Well?", "It is so because. " * 30 + "See?"
    chats = [[user(question), answer(reply)]] * 100
    documents = read(texts=chats, template=published(name)).split("^")[1:]
    bare = turn.replace("%", question).replace("#", reply)
    assert all(document.endswith(bare) for document in documents)
    assert len(documents[0]) > 2 * len(bare) and documents[1] == bare
    assert 0.05 < 1 - 100 * len(bare) / sum(map(len, documents)) < 0.17


@pytest.mark.parametrize(
    ("content", "message"), [("", "prints nothing"), ("{{ a }}{% if %}", "not valid Jinja")]
)
def test_a_bad_template_file_is_refused_at_once(write, content, message):
    with pytest.raises(TextError, match=rf"a\.jinja.*{message}"):
        Corpus(options=TextOptions(chat_template_file=write("a.jinja", content)))


def test_a_template_file_may_come_from_windows(read, write):
    source = "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}"
    path = write("a.jinja", source.encode("utf-8-sig"))
    assert read(texts=[CHAT], chat_template_file=path) == "^Q\nA\n"
