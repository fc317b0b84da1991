"""The shipped corpus is well formed, varied, unrepeated and evenly mixed."""

import json
import re
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "data"
FILES = sorted(DATA.glob("corpus-*.jsonl"))
RECORDS = [json.loads(line) for path in FILES for line in path.read_bytes().splitlines()]
CONVERSATIONS = [record for record in RECORDS if record["kind"] == "conversation"]
TRACES = [json.loads(line) for line in (DATA / "reasoning.jsonl").read_bytes().splitlines()]
EVALUATION = (DATA / "evaluation.txt").read_text(encoding="utf-8")
HELD_OUT = [
    json.loads(line)
    for path in [*DATA.glob("evaluation-*.jsonl"), DATA / "prompts.jsonl"]
    for line in path.read_bytes().splitlines()
]

# Percent of UTF-8 bytes, which need no tokenizer. English has more bytes to a token than the
# rest, so its share here is above its share of tokens.
SHARES = {"english": 63, "languages": 10, "code": 12, "math": 4.5, "data": 3.2, "conversation": 7.3}
DATA_KINDS = {"table", "csv", "json", "yaml", "toml", "xml", "log"}
SCRIPTS = {
    "ar": "ARABIC",
    "bn": "BENGALI",
    "el": "GREEK",
    "fa": "ARABIC",
    "he": "HEBREW",
    "hi": "DEVANAGARI",
    "ja": "HIRAGANA",
    "ko": "HANGUL",
    "ru": "CYRILLIC",
    "th": "THAI",
    "uk": "CYRILLIC",
    "zh": "CJK",
}
PASSAGE_WORDS = 8


def text_of(record):
    if "text" in record:
        return record["text"]
    parts = [json.dumps(tool["function"], ensure_ascii=False) for tool in record.get("tools", [])]
    for message in record["messages"]:
        parts += filter(None, [message.get("reasoning_content"), message["content"]])
        parts += [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    return "\n".join(parts)


def size(record):
    return len(text_of(record).encode())


def broad_kind(record):
    kind = record["kind"]
    if kind.startswith("prose/"):
        return "english" if kind == "prose/en" else "languages"
    return "data" if kind in DATA_KINDS else kind.partition("/")[0]


def subkinds(family):
    kinds = (record["kind"].partition("/") for record in RECORDS)
    return {name for prefix, _, name in kinds if prefix == family}


def passages(text):
    # Thai, kana and Chinese characters have no spaces between words: each counts as one.
    # So does a path, which a diff's header has to repeat.
    words = re.findall(r"[\u0e00-\u0e7f\u3040-\u9fff]|(?:[^\W\d_]|/)+", text.casefold())
    return [" ".join(words[i : i + PASSAGE_WORDS]) for i in range(len(words) - PASSAGE_WORDS + 1)]


def records_between(start, end):
    """The records that begin between two fractions of the corpus's length."""
    total, position = sum(map(size, RECORDS)), 0
    for record in RECORDS:
        if start <= position / total < end:
            yield record
        position += size(record)


def test_the_corpus_is_over_200_kb_of_short_documents():
    sizes = [size(record) for record in RECORDS]
    assert sum(sizes) > 200_000
    assert min(sizes) > 300
    assert max(sizes) < 2_000


def test_each_record_is_a_text_or_a_conversation_of_a_known_kind():
    for record in RECORDS:
        assert broad_kind(record) in SHARES
        if record["kind"] == "conversation":
            assert set(record) - {"tools"} == {"kind", "messages"}
        else:
            assert set(record) == {"kind", "text"}


def test_texts_hold_no_control_codes_or_damaged_characters():
    for text in [*map(text_of, RECORDS + TRACES + HELD_OUT), EVALUATION]:
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]", text), text[:60]


def test_turns_alternate_as_chat_templates_demand():
    for record in CONVERSATIONS + TRACES:
        turns = " ".join(m["role"] + "!" * ("tool_calls" in m) for m in record["messages"]) + " "
        assert re.fullmatch(r"(system )?(user (assistant! (tool )+)*assistant )+", turns)
        for message in record["messages"]:
            assert isinstance(message["content"], str)
            assert bool(message["content"]) != ("tool_calls" in message)


def test_tool_calls_fit_their_declarations_and_are_answered():
    for record in CONVERSATIONS + TRACES:
        messages = record["messages"]
        declared = {tool["function"]["name"]: tool["function"] for tool in record.get("tools", [])}
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        assert {call["function"]["name"] for call in calls} == set(declared)
        answered = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
        assert answered == [call["id"] for call in calls]
        for call in calls:
            schema = declared[call["function"]["name"]]["parameters"]
            arguments = json.loads(call["function"]["arguments"])
            assert set(schema["required"]) <= set(arguments) <= set(schema["properties"])
            # Mistral's chat templates refuse any other form of id.
            assert re.fullmatch(r"[A-Za-z0-9]{9}", call["id"])


def test_every_answer_in_the_traces_has_its_reasoning():
    answers = [m for record in TRACES for m in record["messages"] if m["role"] == "assistant"]
    assert len(answers) >= len(TRACES) > 10
    assert all(len(answer["reasoning_content"]) > 100 for answer in answers)


def test_about_half_of_the_conversations_use_tools():
    assert 0.4 <= sum("tools" in record for record in CONVERSATIONS) / len(CONVERSATIONS) <= 0.6


def test_many_languages_and_formats_are_present():
    assert len(subkinds("prose")) >= 20
    assert subkinds("prose") >= set(SCRIPTS)
    assert len(subkinds("code")) >= 20
    assert {record["kind"] for record in RECORDS} >= DATA_KINDS


def test_prose_is_written_in_the_script_of_its_language():
    for record in RECORDS:
        family, _, language = record["kind"].partition("/")
        if family == "prose":
            scripts = [unicodedata.name(c).split()[0] for c in record["text"] if c.isalpha()]
            assert scripts.count(SCRIPTS.get(language, "LATIN")) > 0.4 * len(scripts), language


def test_no_passage_occurs_twice():
    # Tool declarations share JSON Schema's keywords by necessity.
    texts = (text_of({**record, "tools": []}) for record in RECORDS + TRACES)
    counts = Counter(passage for text in texts for passage in passages(text))
    assert [passage for passage, count in counts.items() if count > 1] == []


@pytest.mark.parametrize(
    ("start", "end"), [(0, 0.125), (0, 0.2), (0.2, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 1)]
)
def test_each_part_has_every_kind_in_about_its_share(start, end):
    sizes = Counter()
    for record in records_between(start, end):
        sizes[broad_kind(record)] += size(record)
    shares = {kind: 100 * amount / sizes.total() for kind, amount in sizes.items()}
    assert shares == pytest.approx(SHARES, rel=0.4)


def test_the_evaluation_text_shares_no_passage_with_the_corpus():
    held_out = set(passages(EVALUATION))
    held_out.update(p for record in HELD_OUT for p in passages(text_of({**record, "tools": []})))
    assert len(held_out) > 7_000
    assert held_out & {p for record in RECORDS + TRACES for p in passages(text_of(record))} == set()
