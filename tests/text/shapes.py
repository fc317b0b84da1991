"""Records in the shapes of well-known datasets. Each piece of them holds a mark such as zq1zq."""

import json
import re

MARK = re.compile(r"zq\d+zq")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Now zq90zq", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "zq91zq"}}
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def calling(*cities, content="", **more):
    """A call for each city, and then their results."""
    ids = [f"call_abc12345678{n}" for n in range(len(cities))]
    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for id, city in zip(ids, cities, strict=True)
    ]
    results = [
        {"role": "tool", "tool_call_id": id, "name": "weather", "content": f"zq8{n}zq"}
        for n, id in enumerate(ids)
    ]
    return [answer(content, tool_calls=calls, **more), *results]


def sharegpt(**turns):
    return [{"from": role.strip("_"), "value": value} for role, value in turns.items()]


SYSTEM = {"role": "system", "content": "zq0zq"}
PLAIN = [user("zq1zq"), answer("zq2zq")]
SHAPES = {
    "Alpaca": {"instruction": "zq1zq", "input": "zq2zq", "output": "zq3zq"},
    "GSM8K": {"question": "zq1zq", "answer": "zq2zq"},
    "OpenOrca": {"id": "a", "system_prompt": "zq0zq", "question": "zq1zq", "response": "zq2zq"},
    "TRL": {"prompt": "zq1zq", "completion": "zq2zq"},
    "preferences": {"prompt": "zq1zq", "chosen": PLAIN, "rejected": [user("No"), answer("No")]},
    "xLAM": {
        "query": "zq1zq",
        "answers": json.dumps([CALL, CALL | {"arguments": {"city": "zq2zq"}}]),
        "tools": json.dumps(
            [FUNCTION | {"parameters": {"city": {"description": "Where", "type": "str, optional"}}}]
        ),
    },
    "Glaive": {
        "system": f"SYSTEM: zq0zq Use them if required -\n{json.dumps(FUNCTION, indent=4)}\n",
        "chat": "USER: zq1zq\n\n\nASSISTANT: <functioncall> "
        """{"name": "weather", "arguments": '{"city": "zq91zq"}'} <|endoftext|>\n\n\n"""
        'FUNCTION RESPONSE: {"sky": "zq2zq"}\n\n\nASSISTANT: zq3zq <|endoftext|>\n\n\n',
    },
    "Hermes": {
        "tools": json.dumps(TOOLS),
        "conversations": sharegpt(
            system=f"zq0zq\n<tools>\n{TOOLS}\n</tools>",
            human="zq1zq",
            gpt=f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n",
            tool='<tool_response>\n{"sky": "zq2zq"}\n</tool_response>\n',
            gpt_="zq3zq",
        ),
    },
    "OpenR1": {"messages": [user("zq1zq"), answer("<think>\nzq2zq\n</think>\n\nzq3zq")]},
    "DeepSeek": {
        "messages": [
            *(user("zq1zq"), answer("zq3zq", reasoning_content="zq2zq")),
            *(user("zq4zq"), answer("zq6zq", reasoning_content="zq5zq")),
        ]
    },
    "gpt-oss": {
        "messages": [SYSTEM, user("zq1zq", thinking=None), answer("zq3zq", thinking="zq2zq")]
    },
    "Anthropic": {
        "system": [text("zq0zq")],
        "tools": [{"name": "weather", "description": "zq90zq", "input_schema": SCHEMA}],
        "messages": [
            user([text("zq1zq")]),
            answer(
                [
                    {"type": "thinking", "thinking": "zq2zq", "signature": "EqQB"},
                    text("zq3zq"),
                    {
                        "type": "tool_use",
                        "id": "toolu_01",
                        "name": "weather",
                        "input": {"city": "zq4zq"},
                    },
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "toolu_01", "content": [text("zq5zq")]}]),
            answer([{"type": "thinking", "thinking": "zq6zq"}, text("zq7zq")]),
        ],
    },
    "OpenAI": {
        "tools": TOOLS,
        "messages": [user("zq1zq"), *calling("zq2zq", "zq3zq"), answer("zq4zq")],
    },
    "assistant first": {"conversations": sharegpt(gpt="zq1zq", human="zq2zq", gpt_="zq3zq")},
    "user twice": {"messages": [user("zq3zq"), *PLAIN]},
    "image": {"messages": [user([IMAGE, text("zq1zq")]), answer("zq2zq")]},
    "system": {"messages": [SYSTEM, *PLAIN]},
}
