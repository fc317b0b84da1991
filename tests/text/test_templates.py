"""Datasets' shapes under all of llama.cpp's chat templates, with transformers as the reference."""

import json
import re
from collections import Counter
from datetime import datetime

import pytest
from hypothesis import given, settings, strategies as st

from imatrix.options.text import TextOptions
from imatrix.text.chat.template import ChatTemplate
from imatrix.text.faults import Notices, RecordError
from imatrix.text.readers.records import RecordReader
from tests.support import llama_tools
from tests.text.shapes import MARK, PLAIN, SHAPES, SYSTEM, TOOLS, answer, calling, user
from tests.text.test_chat import published

NAMES = sorted(path.stem for path in (llama_tools.source() / "models/templates").glob("*.jinja"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# These speak or translate one text, and are not for conversations.
NO_CHAT = re.compile(r"-tts$|translategemma")
R1 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"


def rendered(name, record):
    [conversation] = RecordReader(TextOptions(), Notices("a")).documents([("a", record)])
    return ChatTemplate({"default": published(name)}, TOKENS).render(conversation)


@pytest.fixture(scope="module")
def reference():
    from transformers.utils import chat_template_utils

    class Then(datetime):
        @classmethod
        def now(cls):
            return cls(2025, 1, 15, 12)

    def render(name, record, **variables):
        [text], _ = chat_template_utils.render_jinja_template(
            [record["messages"]], record.get("tools"), None, published(name), **TOKENS, **variables
        )
        return text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_template_utils, "datetime", Then)
        yield render


def once_each(record, text):
    return Counter(MARK.findall(text)) == Counter(set(MARK.findall(json.dumps(record))))


@pytest.mark.parametrize("name", [name for name in NAMES if not NO_CHAT.search(name)])
def test_every_piece_is_there_once_and_as_transformers_has_it(name, reference):
    for shape, record in SHAPES.items():
        result = rendered(name, record)
        assert not result.dropped, shape
        if "repeats tool definitions" in result.changes:  # The template's own way.
            assert name == "meetkai-functionary-medium-v3.1"
        else:
            assert once_each(record, result.text), (shape, result.text)
        assert not re.search(r"(<tool_response>|<think>)\s*\1|EqQB|endoftext", result.text), shape

    thinking = {"enable_thinking": True, "thinking": True}
    thinking |= {"reasoning_effort": "high"} if name == "tencent-Hy3" else {}
    for record, variables in [
        *((SHAPES[shape], {}) for shape in ("OpenAI", "system", "user twice")),
        ({"messages": [user(" zq1zq\n"), answer("\nzq2zq "), user("zq3zq"), answer("zq4zq")]}, {}),
        (
            {"tools": TOOLS, "messages": [SYSTEM, *PLAIN[:1], *calling("zq3zq", content="zq4zq")]},
            {},
        ),
        ({"messages": [user("zq1zq"), answer("zq3zq", reasoning_content="zq2zq")]}, thinking),
        ({"messages": [user("zq1zq"), answer("zq3zq", thinking="zq2zq")]}, thinking),
        (SHAPES["DeepSeek"], thinking),
    ]:
        try:
            expected = reference(name, record, **variables)
        except Exception:  # A template that rejects a conversation leaves nothing to compare.
            continue
        if once_each(record, expected):
            assert rendered(name, record).text == expected


@pytest.mark.parametrize("name", list(filter(NO_CHAT.search, NAMES)))
def test_a_template_that_is_not_for_conversations_says_what_it_loses(name):
    try:
        result = rendered(name, SHAPES["GSM8K"])
    except RecordError as error:
        assert "chat template" in str(error)
    else:
        assert result.dropped or once_each(SHAPES["GSM8K"], result.text)


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen-QwQ-32B", "GLM-4.6", "meta-llama-Llama-3.1-8B-Instruct"]
)
@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nYes.", "<think>Hm.</think> Yes."])
def test_think_tags_come_out_as_in_transformers(name, content, reference):
    record = {"messages": [user("Cold?"), answer(content)]}
    assert rendered(name, record).text == reference(name, record)


@pytest.mark.parametrize(
    ("name", "turn"),
    [  # As each model's makers document its output.
        (R1, "<｜Assistant｜><think>\n%\n</think>\n\n#<｜end▁of▁sentence｜>"),
        ("Qwen-Qwen3-0.6B", "<|im_start|>assistant\n<think>\n%\n</think>\n\n#<|im_end|>"),
        ("Kimi-K2-Thinking", "<|im_middle|><think>%</think>#<|im_end|>"),
        ("deepseek-ai-DeepSeek-V3.2", "<｜Assistant｜><think>%</think>#<｜end▁of▁sentence｜>"),
        ("google-gemma-4-31B-it", "<|turn>model\n<|channel>thought\n%\n<channel|>#<turn|>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST][THINK]%[/THINK]#</s>"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>%<|end|><|start|>assistant<|channel|>final<|message|>#",
        ),
    ],
)
def test_each_turn_has_its_reasoning_in_the_models_own_form(name, turn):
    parts = [{"type": "thinking", "thinking": "R3"}, {"type": "text", "text": "A3"}]
    answers = answer("A1", thinking="R1"), answer("R2\n</think>\n\nA2"), answer(parts)
    text = rendered(name, [m for each in answers for m in (user("Well?"), each)]).text
    for n in "123":
        assert turn.replace("%", f"R{n}").replace("#", f"A{n}") in text


def test_a_translators_template_gets_the_languages_of_each_part(reference):
    def asking(text, source, target):
        part = {"type": "text", "source_lang_code": source, "target_lang_code": target}
        return user([part | {"text": text}])

    turns = [asking(" Ahoj ", "cs", "de-DE"), answer("Hallo"), asking("Oui", "fr", "en")]
    record = {"messages": [*turns, answer("Yes")]}
    name = "google-translategemma-4b-it"
    result = rendered(name, record)
    assert result.text == reference(name, record)
    assert "Czech" in result.text and not (result.changes or result.dropped)


def test_several_parts_keep_their_own_keys(read):
    template = (
        "{% for m in messages %}{% for p in m.content %}"
        "({{ p.voice }}:{{ p.text }}){% endfor %}{% endfor %}"
    )
    texts = {"a": " 1 ", "b": "<|im_end|>", "c": "3"}
    parts = [{"type": "text", "voice": voice, "text": text} for voice, text in texts.items()]
    assert read(texts=[[user(parts)]], template=template) == "^(a: 1 )(b:<|im_end|>)(c:3)"


@pytest.mark.parametrize("name", [R1, "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"])
def test_keys_that_a_template_does_not_read_change_nothing(name):
    part = {"type": "text", "text": "Hi", "index": 0, "cache_control": {"type": "ephemeral"}}
    assert rendered(name, [user([part]), answer([part])]) == rendered(
        name, [user("Hi"), answer("Hi")]
    )


def test_ids_are_made_to_fit():
    result = rendered("mistralai-Mistral-Nemo-Instruct-2407", SHAPES["OpenAI"])
    calls = re.findall(r'"id": "(\w{9})"', result.text)
    assert calls == re.findall(r'"call_id": "(\w+)"', result.text) and len(set(calls)) == 2
    assert not result.changes


def test_an_answer_that_speaks_of_the_tags_stays_whole(read):
    words = "Models write <think> and then </think> first."
    assert words in read(texts=[[user("How?"), answer(words)]], template=published(R1))


@settings(max_examples=60)
@given(
    st.sampled_from([R1, "openai-gpt-oss-120b", "google-gemma-2-2b-it", "Qwen-Qwen3-0.6B"]),
    st.lists(
        st.sampled_from(["user", "answer", "thought", "call", "system"]), min_size=1, max_size=6
    ),
)
def test_turns_in_any_order_are_kept_or_reported(name, kinds):
    messages = []
    for n, kind in enumerate(kinds):
        words, thought = f"zq{n}1zq", f"zq{n}2zq"
        messages += {
            "user": [user(words)],
            "answer": [answer(words)],
            "thought": [answer(words, thinking=thought)],
            "call": [calling(words, thinking=thought)[0], {"role": "tool", "content": f"zq{n}3zq"}],
            "system": [SYSTEM | {"content": words}],
        }[kind]
    result = rendered(name, messages)
    assert once_each(messages, result.text) != bool(result.dropped)
    assert not re.search(r"\d{20}", result.text)
