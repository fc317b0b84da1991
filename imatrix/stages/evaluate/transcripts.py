"""The base's answers to the prompts of --generate, as a saved base keeps them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self, get_origin

from imatrix.options.answers import MOST_PROMPTS

#: Tokens of the base's answer. The prompts ask for short ones.
LONGEST_ANSWER = 96


@dataclass(frozen=True)
class Question:
    messages: list[dict[str, str]]
    """The last is the user's."""
    tools: list[dict[str, Any]]

    @property
    def words(self) -> str:
        return self.messages[-1]["content"]

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str
    """Without the token that ended it."""
    ended: bool


@dataclass(frozen=True)
class Exchange:
    question: Question
    prompt: str
    """The question as the base's template put it."""
    reply: Reply


@dataclass(frozen=True)
class Transcript:
    exchanges: list[Exchange]
    declared_ends: list[int]
    """The tokens at which the base's header says to stop."""
    used_ends: list[int]
    """Those of them that ended a turn, in a prompt or in an answer."""

    def first(self, count: int) -> Self:
        return dataclasses.replace(self, exchanges=self.exchanges[:count])

    @classmethod
    def from_json(cls, values: Any, vocabulary: int) -> Self:
        """Raises ValueError for what no release wrote."""
        try:
            exchanges = [
                Exchange(Question(**each["question"]), each["prompt"], Reply(**each["reply"]))
                for each in values["exchanges"]
            ]
            found = cls(exchanges, values["declared_ends"], values["used_ends"])
            found._require_sound(vocabulary)
        except (KeyError, TypeError, IndexError) as error:
            raise ValueError from error
        return found

    def _require_sound(self, vocabulary: int) -> None:
        parts: list[Any] = [self]
        tokens = [*self.declared_ends, *self.used_ends]
        texts = []
        for each in self.exchanges:
            parts += [each, each.question, each.reply]
            tokens += each.reply.tokens
            texts += [each.question.words, *each.question.tool_names]
            texts += [m[key] for m in each.question.messages for key in ("role", "content")]
        sound = (
            all(map(_has_its_types, parts))
            and 0 < len(self.exchanges) <= MOST_PROMPTS
            and all(0 < len(each.reply.tokens) <= LONGEST_ANSWER for each in self.exchanges)
            and all(type(token) is int and 0 <= token < vocabulary for token in tokens)
            and all(isinstance(text, str) and text for text in texts)
        )
        if not sound:
            raise ValueError


def _has_its_types(part: Any) -> bool:
    fields = dataclasses.fields(part)
    return all(type(getattr(part, f.name)) is (get_origin(f.type) or f.type) for f in fields)
