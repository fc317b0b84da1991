import json
import logging

import pytest

from imatrix.errors import OptionError, TextError
from imatrix.text.chunks import Corpus, TextOptions
from imatrix.text.cutter import Feed

PROSE = "It was a dark and stormy night, and the rain fell in torrents."


@pytest.fixture(autouse=True)
def with_notes(caplog):
    caplog.set_level(logging.INFO, "imatrix")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "stamp",
    [
        *("2024-03-01T10:00:00Z", "2024-03-01 10:00:00.5+01:00", "1/3/2024", "March 1, 2024"),
        *("Fri, 01 Mar 2024 10:00:00 GMT", "https://example.org/a", "text/html"),
        "123e4567-e89b-12d3-a456-426614174000",
    ],
)
@pytest.mark.parametrize("beside", ["created_at", "conversation"])
def test_dates_and_addresses_are_never_taken_for_the_text(read, write, stamp, beside, caplog):
    for record, field in [({"page": {"body": "a"}}, "page.body"), ({"story": "a"}, "story")]:
        path = write("a.jsonl", lines({beside: stamp} | record) * 3)
        assert read(path) == "^a^a^a"
        assert caplog.messages.pop() == f'Reading the field "{field}" of {path}.'
    assert read(texts=[{beside: stamp, "body": "a"}]) == "^a"
    assert read(texts=[{"created_at": stamp, "data": [{"text": "a"}]}]) == "^a"


@pytest.mark.parametrize(
    "about",
    [
        {"title": "A tale of some length", "id": "a1"},
        {"meta": {"set": "Books", "kind": "short story"}, "tags": ["night", "bad weather"]},
        {"words": PROSE.split(), "spans": [{"start": 1, "kind": "time"}], "notes": None},
    ],
)
def test_what_is_only_about_the_text_is_passed_over(read, about):
    assert read(texts=[about | {"story": PROSE}] * 30) == f"^{PROSE}" * 30


@pytest.mark.parametrize(
    ("records", "names", "expected"),
    [
        ([{"ask": "a", "reply": None}, {"ask": "b", "reply": "c"}], "ask reply", "^a^b^c"),
        ([{"ask": "a"}, {"ask": "b", "reply": "c"}], "ask reply", "^a^b^c"),
        ([{"ask": None, "reply": "a"}, {"ask": "b", "reply": "c"}], "reply ask", "^a^c^b"),
        ([{"source": PROSE, "target": "a"}], "source target", f"^{PROSE}^a"),
        ([{"genre": "a", "page": {"story": "b c"}}], "genre page.story", "^a^b c"),
        ([{"genre": "a", "paragraphs": ["b c", "d"]}], "genre paragraphs", "^a^b c^d"),
        ([{"about": "a", "data": [{"text": "b c"}]}], "about data", "^a^b c"),
        ([{"exported_by": "a"}, {"text": "b"}], "exported_by text", "^a^b"),
        ([{"key": "doc-17", "input_ids": [1, 2]}], "key", "^doc-17"),
        ([{"mood": mood, "input_ids": [1, 2]} for mood in "ab" * 20], "mood", "^a^b" * 20),
        ([{"created_at": "2024-03-01"}], "created_at", "^2024-03-01"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_doubt_is_refused_with_names_that_work(read, write, records, names, expected):
    path = write("a.jsonl", lines(*records))
    with pytest.raises(TextError, match=r"line 1 has no obvious.*--field for each") as refusal:
        Corpus([path])
    assert ", ".join(f'"{name}"' for name in names.split()) in str(refusal.value)
    assert read(path, field=names.split()) == expected


@pytest.mark.parametrize(
    ("usual", "label", "other"),
    [("content", "news", "article"), ("text", "A title", "body"), ("content", ["a", "b"], "story")],
)
@pytest.mark.parametrize("first", [PROSE, None])
def test_a_label_with_a_usual_name_is_not_read_in_place_of_prose(
    read, write, usual, label, other, first
):
    path = write("a.jsonl", lines(*({usual: label, other: text} for text in [first, PROSE, PROSE])))
    with pytest.raises(TextError, match=f'line 1 has no obvious .*"{usual}", "{other}".*--field'):
        Corpus([path])
    assert read(path, field=other).endswith(f"^{PROSE}" * 2)


def test_a_usual_field_of_prose_is_read_beside_a_longer_one(read):
    records = [{"text": text, "html": PROSE * 20} for text in ("Hi", PROSE, PROSE)]
    assert read(texts=records) == f"^Hi^{PROSE}^{PROSE}"


def test_a_second_text_field_is_refused_however_late_it_shows(read, write):
    records = [{"ask": "a a", "reply": None}] * 1000 + [{"ask": "b", "reply": "c"}]
    path = write("a.jsonl", lines(*records))
    with pytest.raises(TextError, match=r'line 1001 has a second .*"ask", "reply"'):
        read(path)
    assert read(path, field=["ask", "reply"]) == "^a a" * 1000 + "^b^c"


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(("key", "field"), [("text", None), ("story", None), ("story", "story")])
def test_a_record_with_only_labels_is_left_out(read, write, caplog, position, key, field):
    records = [{"id": "1", key: "a"}, {"id": "2", key: "b"}]
    records.insert(position, {"id": "3", "created_at": "2024-03-01"})
    assert read(write("a.jsonl", lines(*records)), field=field) == "^a^b"
    assert caplog.text.count(f"a.jsonl, line {position + 1} has no text field") == 1


def test_blank_records_at_the_start_do_not_decide(read):
    assert read(texts=[{"id": "1", "story": None}] * 600 + [{"id": "2", "story": "a"}]) == "^a"


def test_judging_by_many_records_changes_none_and_delays_a_fault(by_bytes):
    def texts():
        record = {}
        for record["story"] in "ab":
            yield record
        raise LookupError

    chunks = Corpus(texts=texts()).chunks(by_bytes.tokenizer(), 2)
    assert [next(chunks)[1], next(chunks)[1]] == [*b"ab"]
    with pytest.raises(LookupError):
        next(chunks)


def test_several_fields_are_read_in_the_order_given(read, write, caplog):
    path = write(
        "a.jsonl", lines({"a": "1", "b": "2", "c": "3"}, {"a": "4"}, {"a": None, "b": "5"})
    )
    assert read(path, field=["b", "a", "b"]) == "^2^1^4^5"
    assert caplog.messages == [f'Reading the fields "b", "a" of {path}.']
    assert read(path, field=("a", "typo")) == "^1^4"
    assert f'--field "typo" finds no text at the start of {path}' in caplog.text


def test_a_field_that_cannot_apply_is_named(read, write, caplog):
    assert read(write("a.txt", "prose"), field="text") == "^prose"
    assert '--field "text" finds no text' in caplog.text


@pytest.mark.parametrize(
    ("given", "kept"), [("ab", "ab"), (["ab"], "ab"), ([], None), (["a", "b"], ["a", "b"])]
)
def test_one_field_is_kept_as_released_checkpoints_hold_it(given, kept):
    held = TextOptions(field=given).affecting_results()
    assert (held["parse_special"], held["field"], held["encoding"]) == (False, kept, None)


@pytest.mark.parametrize("field", [5, [5], {"a"}, b"a"])
def test_a_field_is_a_name(field):
    with pytest.raises(OptionError, match="--field takes"):
        TextOptions(field=field)


def test_the_field_is_told_once_for_each_source(read, write, tmp_path, by_bytes, caplog):
    for number in range(250):
        write(f"f/{number:03}.jsonl", lines({"text" if number < 249 else "body": "a"}))
    read(tmp_path / "f", write("a.txt", "plain"), texts=["plain", {"content": "a"}] * 3)
    assert sorted(caplog.messages) == [
        f'Reading the field "body" of {tmp_path / "f"}.',
        'Reading the field "content" of texts.',
        f'Reading the field "text" of {tmp_path / "f"}.',
    ]
    caplog.clear()
    next(Corpus().chunks(by_bytes.tokenizer(), 8))
    cutter = Feed(by_bytes.tokenizer(), 8)
    for _ in range(2):
        cutter.add_text({"story": "a"})
    assert caplog.messages == ['Reading the field "story" of the added records.']


def test_judging_does_not_skew_the_estimate(by_bytes, write, tmp_path):
    for number in range(64):
        write(f"{number}.jsonl", lines({"story": "word " * 200}) * 300)
    corpus = Corpus([tmp_path])
    next(corpus.chunks(by_bytes.tokenizer(), 1000))
    assert corpus.estimate_chunks() == pytest.approx(64 * 300, rel=0.15)
