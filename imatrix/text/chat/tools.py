"""Tool definitions and calls, from whatever way a dataset writes them to OpenAI's."""

import re
from collections.abc import Mapping
from typing import Any

from imatrix.text.chat.serialized import objects, parsed

Tool = dict[str, Any]

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {"list": "array", "tuple": "array", "set": "array", "dict": "object"}
_DEFINITIONS = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


def definitions(value: Any) -> list[Tool] | None:
    """None if `value` holds anything but definitions."""
    found = objects(value)
    if found is None:
        return None
    tools: list[Tool]
    tools = [t if "function" in t else {"type": "function", "function": t} for t in found]
    if not all(isinstance(tool["function"], Mapping) for tool in tools):
        return None
    return [tool | {"function": _with_schema(dict(tool["function"]))} for tool in tools]


def call(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if it names no function."""
    function = given.get("function") or given
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        return None
    arguments = function.get("arguments") or function.get("input") or function.get("parameters")
    return {
        "id": given.get("id"),
        "type": "function",
        "function": {"name": function["name"], "arguments": parsed(arguments or {})},
    }


def calls(value: Any) -> list[dict[str, Any]] | None:
    """None unless `value` is nothing but calls with a name and arguments."""
    found = objects(value) or []
    made = list(filter(None, (call(each) for each in found if "arguments" in each)))
    return made if made and len(made) == len(found) else None


def tagged_definitions(text: str) -> tuple[str, list[Tool]]:
    """A system message without the definitions that it holds in <tools>, and those."""
    found = _DEFINITIONS.search(text) if "</tools>" in text else None
    tools = definitions(found[1]) if found else None
    if not (found and tools):
        return text, []
    return (text[: found.start()].rstrip() + text[found.end() :]).strip(), tools


def tagged_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """An answer without the calls that it holds in <tool_call>, and those."""
    made: list[dict[str, Any]] = []

    def taken(found: re.Match[str]) -> str:
        # Some datasets have the line ends beside the tags as a backslash and an n.
        inside = calls(found[1].strip().removeprefix("\\n").removesuffix("\\n"))
        made.extend(inside or ())
        return "" if inside else found[0]

    rest = _CALL.sub(taken, text)
    return rest.strip() if made else text, made


def tagged_results(text: str) -> list[str]:
    """The results in a message that consists of <tool_response> blocks."""
    whole = text.rstrip().endswith("</tool_response>") and not _RESULT.sub("", text).strip()
    return _RESULT.findall(text) if whole else []


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """Templates walk through the parameters, and expect a JSON Schema."""
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        parameters = function["parameters"] = parsed(function["parameters"])
        if (
            isinstance(parameters, dict)
            and parameters
            and "properties" not in parameters
            and all(isinstance(each, dict) for each in parameters.values())
        ):
            function["parameters"] = _schema(parameters)
    return function


def _schema(parameters: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Of parameters that are listed by name, with types as Python has them: "int, optional"."""
    properties = {}
    required = []
    for name, about in parameters.items():
        kind = str(about.get("type", "string")).lower()
        word = re.split(r"\W", kind)[0]
        properties[name] = about | {"type": _TYPES.get(word, word)}
        if about.get("required", "optional" not in kind and "default" not in about):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}
