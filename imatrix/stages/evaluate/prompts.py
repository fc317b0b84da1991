"""The questions of --generate, and the prompts that a model's own chat template makes of them."""

from collections.abc import Iterator

from imatrix.errors import TextError
from imatrix.stages.evaluate import built_in
from imatrix.stages.evaluate.transcripts import Question
from imatrix.text.tokenizer import Tokenizer

_LONGEST = 16_000  # Characters. The longest usual system prompts have a third of that.


class TemplateFault(Exception):
    """Its message follows the words "its chat template"."""


def questions() -> Iterator[Question]:
    """Those with tools are spread among the others."""
    for record in built_in.records("prompts.jsonl"):
        yield Question(record["messages"], record.get("tools", []))


def prompt(question: Question, tokenizer: Tokenizer) -> str:
    """With thinking turned off where a template allows that, since answers must be short."""
    from imatrix.text.chat.dialect import RejectedError, learn  # jinja2 is slow to import.

    source = tokenizer.templates.get("default")
    if question.tools:
        source = tokenizer.templates.get("tool_use", source)
    if not source:
        raise TemplateFault("is missing")
    switches = {"add_generation_prompt": True, "enable_thinking": False}
    try:
        dialect = learn(source, tuple(tokenizer.token_names.items()))
        text = dialect.run(question.messages, question.tools or None, False, **switches)
    except TextError:
        raise TemplateFault("is not valid Jinja") from None
    except RejectedError as error:
        raise TemplateFault(f"fails ({error!s:.100})") from None
    if len(text) > _LONGEST:
        raise TemplateFault(f"makes a prompt of {len(text):,} characters from a short question")
    if any(message["content"] not in text for message in question.messages):
        raise TemplateFault("leaves messages out")
    if any(name not in text for name in question.tool_names):
        raise TemplateFault("leaves the tools out")
    return text


def first_prompts(tokenizer: Tokenizer, count: int) -> list[tuple[Question, str]]:
    """Questions with tools are passed over if the template has no place for them."""
    found = []
    for question in questions():
        try:
            found.append((question, prompt(question, tokenizer)))
        except TemplateFault:
            if not question.tools:
                raise
        if len(found) == count:
            break
    return found


def handover(question: Question, text: str) -> str:
    """What a prompt has after the user's last words, to end that turn and open the assistant's."""
    return text.rpartition(question.words)[2].strip()
