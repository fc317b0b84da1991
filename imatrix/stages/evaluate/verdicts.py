"""How a model's answers compare with the base's, and whether they show it to be broken.

A good quantization often words an answer otherwise, and a small model may then ramble. So a verdict
rests on a fault in the file's header, or on most of the answers, and never on one of them.
"""

import math
from collections.abc import Sequence

from imatrix.evaluation.scores import Answer, Answers
from imatrix.stages.evaluate import calls, prompts
from imatrix.stages.evaluate.transcripts import Exchange, Reply

_LEAST_LOOP = 24  # Tokens, in at least three rounds.


def answer(exchange: Exchange, reply: Reply, agreed: int) -> Answer:
    """`agreed` is how many of the base's tokens the model would have chosen."""
    base = exchange.reply
    pairs = enumerate(zip(base.tokens, reply.tokens, strict=False))
    shorter = min(len(base.tokens), len(reply.tokens))
    names = exchange.question.tool_names
    call = calls.find(base.text, names) if base.ended else None
    return Answer(
        question=exchange.question.words,
        text=reply.text,
        base_tokens=len(base.tokens),
        followed=next((place for place, (a, b) in pairs if a != b), shorter),
        agreed=agreed,
        call=calls.compared(call, calls.find(reply.text, names)) if call else None,
        ended=reply.ended,
        loops=loops(reply),
    )


def loops(reply: Reply) -> bool:
    """Whether it was cut off while it repeated itself."""
    tokens = reply.tokens
    for period in range(1, len(tokens) // 3 + 1):
        tail = tokens[-max(3 * period, _LEAST_LOOP) :]
        if len(tail) >= _LEAST_LOOP and tail[period:] == tail[:-period]:
            return not reply.ended
    return False


def summary(each: Sequence[Answer], exchanges: Sequence[Exchange]) -> Answers:
    pairs = [(own, exchange.reply) for own, exchange in zip(each, exchanges, strict=True)]
    return Answers(
        count=len(each),
        followed=sum(own.followed for own in each) / len(each),
        identical=sum(own.followed == own.base_tokens for own in each),
        agreement=sum(own.agreed for own in each) / sum(own.base_tokens for own in each),
        calls=sum(own.call is not None for own in each),
        same_calls=sum(own.call == "same" for own in each),
        failed_calls=sum(own.call in ("malformed", "none") for own in each),
        loops=sum(own.loops and not loops(base) for own, base in pairs),
        unended=sum(base.ended and not own.ended for own, base in pairs),
        each=list(each),
    )


def of_prompt(exchange: Exchange, prompt: str) -> str | None:
    """A mended template may say more than the base's, or say it with other blanks."""
    expected = prompts.handover(exchange.question, exchange.prompt)
    found = prompts.handover(exchange.question, prompt)
    if "".join(found.split()).startswith("".join(expected.split())):
        return None
    return (
        f"its chat template hands the turn to the assistant with {found[:80]!r}, "
        f"and the base's with {expected[:80]!r}"
    )


def of_answers(found: Answers, exchanges: Sequence[Exchange]) -> str | None:
    tokens = sum(own.base_tokens for own in found.each)
    ended = sum(exchange.reply.ended for exchange in exchanges)
    # Less than half, by two standard deviations.
    if found.agreement < 0.5 - 1 / math.sqrt(tokens):
        return f"it would choose only {found.agreement:.0%} of the tokens in the base's answers"
    if found.loops >= max(2, found.count / 2):
        return f"it loops in {found.loops} of {found.count} answers"
    if found.unended >= 2 and found.unended > ended / 2:
        return f"it does not end {found.unended} of the {ended} turns that the base ends"
    if found.failed_calls >= 2 and found.failed_calls > found.calls / 2:
        return f"it malforms or omits {found.failed_calls} of the base's {found.calls} tool calls"
    return None
