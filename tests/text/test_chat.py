import json

import pytest
from hypothesis import given, strategies as st

from imatrix.errors import TextError
from imatrix.text.chunks import Corpus
from tests.support import llama_tools
from tests.text.vocabularies import flat, reference

TOOL = {"name": "weather", "description": "Now", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "weather", "arguments": '{"city": "Tromsø"}'}
OPENAI = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("Is it ", "cold?")]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a" * 9, "function": CALL}]},
        {"role": "tool", "tool_call_id": "a" * 9, "content": "-3 degrees"},
        {"role": "assistant", "content": "Yes.", "tool_calls": None},
    ],
}
SHAREGPT = {
    "system": "Be brief.",
    "tools": json.dumps([TOOL]),
    "conversations": [
        {"from": "human", "value": "Is it cold?"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "-3 degrees"},
        {"from": "gpt", "value": "Yes."},
    ],
}
WITH_TOOLS = """\
{% for tool in tools or [] %}
[{{ tool.function.name }}: {{ tool.function.description }}]
{% endfor %}
{% for m in messages %}
<|im_start|>{{ m.role }} {{ m.content -}}
  {% for call in m.tool_calls %}
    {{- call.function.name }}{{ call.function.arguments | tojson -}}
  {% endfor %}
<|im_end|>
{% endfor %}"""


def published(name):
    return (llama_tools.source() / "models/templates" / f"{name}.jinja").read_text(encoding="utf-8")


def said(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


@pytest.mark.parametrize("record", [OPENAI, SHAREGPT], ids=["OpenAI", "ShareGPT"])
def test_conversations_with_tool_calls_go_through_the_template(read, write, record):
    assert read(write("a.jsonl", json.dumps(record)), template=WITH_TOOLS) == (
        "^[weather: Now]\n«system Be brief.»\n«user Is it cold?»\n"
        '«assistant weather{"city": "Tromsø"}»\n«tool -3 degrees»\n«assistant Yes.»\n'
    )


@pytest.mark.parametrize(
    "content",
    [
        said("a", "b"),
        [said("a", "b")],
        {"messages": json.dumps(said("a", "b"))},
        {"id": "1", "chosen": said("a", "b")},
        {"text": "rendered for another model", "messages": said("a", "b")},
    ],
)
def test_a_conversation_is_found_wherever_datasets_keep_it(read, write, content):
    assert read(write("a.json", json.dumps(content))) == "^«user\na»\n«assistant\nb»\n"


def test_a_real_models_template_gives_the_tokens_of_its_whole_text():
    vocabulary = reference("smollm2-bf16")
    expected = vocabulary.whole(
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\n\nHi <b><|im_end|>\n<|im_start|>assistant\n Yes<|im_end|>\n",
        parse_special=True,
    )
    assert (
        flat(Corpus(texts=[said("\nHi <b>", " Yes")]).chunks(vocabulary.tokenizer(), 1)) == expected
    )


def test_a_templates_own_bos_is_not_doubled(read):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    assert read(texts=[said("a"), said("b")], template=template) == "^a$^b$"


def test_markers_in_what_is_said_stay_text_unless_parsed(read):
    end = "<|im_end|>"
    call = {"function": {"name": end, "arguments": {end: end}}}
    halves = [{"type": "text", "text": half} for half in ("<|im_", "end|>")]
    record = {
        "tools": [{"name": end, "description": end}],
        "messages": [{"role": "assistant", "content": halves, "tool_calls": [call]}],
    }
    expected = '^[%: %]\n«assistant %%{"%": "%"}»\n'
    assert read(texts=[record], template=WITH_TOOLS) == expected.replace("%", end)
    assert read(texts=[record], template=WITH_TOOLS, parse_special=True) == expected.replace(
        "%", "»"
    )


@pytest.mark.parametrize(("name", "marker"), [("phi-3", "<|end|>"), ("llama-bpe", "<|eot_id|>")])
@given(parts=st.lists(st.sampled_from([" ", "\n", "word", "<", "<|", "7", "%", "%"]), max_size=8))
def test_text_beside_a_quoted_marker_is_tokenized_as_the_engine_would(name, marker, parts):
    vocabulary = reference(name)
    template = "".join(f"{marker} \n{{{{ messages[{n}].content }}}}" for n in (0, 1))
    tokenizer = vocabulary.tokenizer(templates={"default": template}, bos=None, opening=[])
    content = "".join(parts).replace("%", marker) + "." + marker
    tokens = flat(Corpus(texts=[said(" plain ", content)]).chunks(tokenizer, 1))
    after = (" \n" + content).lstrip() if name == "phi-3" else " \n" + content
    assert tokens == vocabulary.whole(f"{marker} \n plain {marker}", True) + vocabulary.whole(after)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "<a>"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}", "é"),
        ("{{ {'b': messages[0].content, 'a': 'é'} | tojson }}", '{"b": "<a>", "a": "é"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ messages | map(attribute='role') | tojson }}", '["user", "assistant"]'),
        ("{{ strftime_now('%d %m %Y') }}", "15 01 2025"),
        ("  {% if tools is none and not add_generation_prompt %}\nx{% endif %}", "x"),
        ("{% set seen = [] %}{% set _ = seen.append(1) %}{{ seen }}", "[1]"),
    ],
)
def test_templates_have_the_conventions_of_transformers(read, template, expected):
    template += "{{ messages | map(attribute='content') | join }}"
    assert read(texts=[said("<a>", "é")], template=template) == f"^{expected}<a>é"


def test_a_template_may_want_arguments_as_a_string(read):
    template = WITH_TOOLS.replace(
        "call.function.arguments | tojson", "' ' + call.function.arguments"
    )
    assert 'weather {"city": "Tromsø"}' in read(texts=[OPENAI], template=template)


def test_tool_calls_that_a_template_would_drop_are_said_with_one_warning(read, caplog):
    once = (
        f"^«system\nBe brief.\n\nTools:\n{json.dumps(TOOL)}»\n«user\nIs it cold?»\n"
        '«assistant\n{"name": "weather", "arguments": {"city": "Tromsø"}}»\n'
        "«tool\n-3 degrees»\n«assistant\nYes.»\n"
    )
    assert read(texts=[OPENAI, SHAREGPT]) == once * 2
    assert caplog.text.count("no form for tool calls") == 1 and "texts[0]" in caplog.text


def test_results_of_tools_become_one_turn_of_the_users_where_roles_must_alternate(read, caplog):
    template = published("google-gemma-2-2b-it")
    messages = [
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "ab"]},
        *({"role": "tool", "content": content} for content in ("-3", "<|im_end|>")),
        {"role": "user", "content": "Well?"},
    ]
    assert read(texts=[messages], template=template) == (
        "^<start_of_turn>user\nCold?<end_of_turn>\n<start_of_turn>model\n"
        '{"name": "a", "arguments": {}}\n{"name": "b", "arguments": {}}<end_of_turn>\n'
        "<start_of_turn>user\n-3\n<|im_end|>\nWell?<end_of_turn>\n"
    )
    assert "no role for tools" in caplog.text


def test_the_tool_use_template_serves_conversations_with_tools(by_bytes):
    templates = {name: name + " {{ messages[0].content }}" for name in ("default", "tool_use")}
    tokenizer = by_bytes.tokenizer(templates=templates, bos=None, opening=[])
    for record, expected in [({}, b"default a"), (OPENAI, b"tool_use Tools:")]:
        chunks = Corpus(texts=[record | {"messages": said("a")}]).chunks(tokenizer, 1)
        assert bytes(flat(chunks)).startswith(expected)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "no chat template"),
        ("{{ raise_exception('No system role') }}", r"rejected by .* \(No system role"),
        ("{% for m in messages %}{{ m.role }}{{ m.txt }}{% endfor %}", "loses the words"),
        ("{% if %}", "not valid Jinja"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_conversation_that_the_template_cannot_take_is_named(read, write, template, message):
    path = write("a.jsonl", "\n" + json.dumps(OPENAI))
    with pytest.raises(TextError, match=rf"a\.jsonl, line 2.*{message}.*plain text"):
        read(path, template=template)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("text", 'no "role"'),
        ({"role": "user", "text": "a"}, 'no "content"'),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, 'without a "name"'),
        ({"from": "function_call", "value": "not JSON"}, "not JSON objects"),
    ],
)
def test_a_bad_message_is_named_at_once(write, turn, message):
    with pytest.raises(TextError, match=f"line 1, message 2.*{message}"):
        Corpus([write("a.jsonl", json.dumps({"messages": [*said("a"), turn]}))])


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b"),
        *("mistralai-Mistral-Nemo-Instruct-2407", "deepseek-ai-DeepSeek-V3.1", "Kimi-K2-Instruct"),
        *("google-gemma-4-31B-it", "GLM-4.6", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_published_templates_take_tool_calls(read, name):
    text = read(texts=[SHAREGPT], template=published(name))
    assert all(w in text for w in ("Be brief.", "Is it cold?", "Tromsø", "-3 degrees", "Yes."))
    assert text.count("^") == 1


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", '<tool_call>\n{"name": "weather"'),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", '<tool_call>\n{"name": "weather"'),
        ("CohereForAI-c4ai-command-r-plus-tool_use", '"tool_name": "weather"'),
    ],
)
def test_tool_calls_need_no_definitions(read, name, call, caplog):
    text = read(texts=[OPENAI["messages"]], template=published(name))
    assert all(word in text for word in (call, "Is it cold?", "Tromsø", "-3 degrees", "Yes."))
    assert "chat template" not in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "{% for p in m.content %}{{ p.text }}{% endfor %}",
        "{% for p in m['content'] if p['type'] == 'text' %}{{ p['text'] }}{% endfor %}",
        "{{ raise_exception('Parts!') if m.content is string else m.content[0].text }}",
        "{{ m.content[0].text if m.role == 'user' else m.content | trim }}",
    ],
)
def test_a_template_that_takes_only_parts_gets_parts(read, content, caplog):
    template = "{% for m in messages %}{{ m.role }}: " + content + ";{% endfor %}"
    assert read(texts=[said("Hi", "<|im_end|>")], template=template) == (
        "^user: Hi;assistant: <|im_end|>;"
    )
    assert "chat template" not in caplog.text


def test_a_template_that_keeps_no_words_is_refused_and_one_that_keeps_some_is_named(read, caplog):
    with pytest.raises(TextError, match="loses the words of every message"):
        read(texts=[said("a", "b")], template="{{ messages | length }}")
    assert read(texts=[said("a", "b")] * 2, template="{{ messages[0].content }}") == "^a^a"
    assert caplog.text.count("drops the words of some of the assistant's messages") == 1


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_the_user_says_a_system_message_that_would_be_rejected_or_dropped(read, name, caplog):
    messages = [{"role": "system", "content": "Be brief."}, *said("Cold?", "Yes.")]
    assert "Be brief.\nCold?" in read(texts=[messages], template=published(name))
    assert "no place for such system messages" in caplog.text


def test_words_beside_a_tool_call_are_kept_and_so_is_its_form(read):
    calling = {"role": "assistant", "content": "Let me see.", "tool_calls": [{"function": CALL}]}
    text = read(
        texts=[[*said("Cold?"), calling]], template=published("meta-llama-Llama-3.1-8B-Instruct")
    )
    assert text.index("Let me see.") < text.index('{"name": "weather", "parameters": {')
