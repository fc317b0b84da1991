"""Puts the questions of --generate to the base and to each model."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from imatrix.errors import FormatError, ModelError, OptionError
from imatrix.evaluation.scores import Answers
from imatrix.pipeline.model import ModelSpec
from imatrix.pipeline.session import Session
from imatrix.stages.evaluate import built_in, prompts, verdicts
from imatrix.stages.evaluate.prompts import TemplateFault
from imatrix.stages.evaluate.records import Records
from imatrix.stages.evaluate.scorer import Scorer
from imatrix.stages.evaluate.subjects import Reference, scoring_key
from imatrix.stages.evaluate.transcripts import (
    LONGEST_ANSWER,
    Exchange,
    Question,
    Reply,
    Transcript,
)
from imatrix.stages.evaluate.workspace import Workspace
from imatrix.store import digests
from imatrix.store.keys import Key
from imatrix.text.tokenizer import Tokenizer, Tokens

log = logging.getLogger(__name__)

METHOD = "answers 1"
_SLACK = 48  # Tokens that a model has to end its turn, beyond twice the base's.


def count_of(name: str, saved: Transcript | None, asked: int | None) -> int:
    """How many of a saved base's answers are used."""
    held = len(saved.exchanges) if saved else 0
    if asked and asked > held:
        raise OptionError(
            f"{name} holds {held or 'no'} answers; save the base again with --generate {asked}."
        )
    return held if asked is None else asked


class Examiner:
    """What a model has answered waits in the workspace until the run is over."""

    def __init__(
        self,
        reference: Reference,
        scorer: Scorer,
        space: Workspace,
        count: int,
        template: str | None,
    ) -> None:
        """Lets the base answer, with `template` if one is given, unless its file has answers."""
        self._scorer = scorer
        self._space = space
        if reference.file and reference.file.transcript:
            self.transcript = reference.file.transcript.first(count)
            return
        key = Key(METHOD, options={"count": count, "template": template})
        values = self._kept(key, lambda: self._hear_base(reference, count, template))
        self.transcript = Transcript.from_json(values, reference.facts.vocabulary_size)

    def of_base(self) -> Answers:
        exchanges = self.transcript.exchanges
        each = [verdicts.answer(e, e.reply, len(e.reply.tokens)) for e in exchanges]
        return verdicts.summary(each, exchanges)

    def judge(self, model: ModelSpec) -> tuple[Answers | None, str | None]:
        """A model's answers, unless its template gives no prompts, and why it is broken."""
        key = scoring_key(model.header, model.options.engine, self._scorer.build)
        key = key.extended({METHOD: digests.of_value(dataclasses.asdict(self.transcript))})
        values = self._kept(key, lambda: self._hear(model))
        answers = values["answers"]
        return Answers.from_json(answers) if answers else None, values["broken"]

    def _kept(self, key: Key, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self._space.file(key)
        with contextlib.suppress(FormatError):
            return Records.open(path).header
        return Records.resume(path, make(), b"", 0).header

    def _hear_base(self, reference: Reference, count: int, template: str | None) -> dict[str, Any]:
        assert reference.model
        if reference.facts.embeds:
            raise OptionError(f"{reference.name} writes no answers; leave out --generate.")
        self._scorer.bar.show("base's answers")
        with self._scorer.speaking(reference.model) as session:
            tokenizer = session.tokenizer.forgiving()
            if template:
                tokenizer = dataclasses.replace(tokenizer, templates={"default": template})
            exchanges = []
            used: set[int] = set()
            for question, prompt in _base_prompts(reference.name, tokenizer, count):
                tokens = built_in.templated_tokens(tokenizer, prompt)
                reply = self._reply(session, tokens, LONGEST_ANSWER)
                exchanges.append(Exchange(question, prompt, reply))
                used.update(tokens[1:].tolist(), reply.tokens)
            ends = session.speak(lambda speaker: speaker.declared_ends())
        return dataclasses.asdict(Transcript(exchanges, ends, sorted(used.intersection(ends))))

    def _hear(self, model: ModelSpec) -> dict[str, Any]:
        exchanges = self.transcript.exchanges
        with self._scorer.speaking(model) as session:
            tokenizer = session.tokenizer.forgiving()
            try:
                texts = [prompts.prompt(exchange.question, tokenizer) for exchange in exchanges]
            except TemplateFault as fault:
                return {"answers": None, "broken": f"its chat template {fault}"}
            faults = [self._fault_of_ends(session), *map(verdicts.of_prompt, exchanges, texts)]
            each = []
            for exchange, text in zip(exchanges, texts, strict=True):
                tokens = built_in.templated_tokens(tokenizer, text)
                base = exchange.reply
                limit = 2 * len(base.tokens) + _SLACK if base.ended else LONGEST_ANSWER
                reply = self._reply(session, tokens, limit)
                each.append(verdicts.answer(exchange, reply, _agreed(session, tokens, base, reply)))
        found = verdicts.summary(each, exchanges)
        faults.append(verdicts.of_answers(found, exchanges))
        return {"answers": dataclasses.asdict(found), "broken": next(filter(None, faults), None)}

    def _reply(self, session: Session, prompt: Tokens, limit: int) -> Reply:
        tokens, ended = session.speak(lambda speaker: speaker.answer(prompt, limit))
        bar = self._scorer.bar
        bar.total = (bar.total or 0) + len(tokens)
        bar.advance(len(tokens))
        return Reply(tokens, _spelled(session, tokens[:-1] if ended else tokens), ended)

    def _fault_of_ends(self, session: Session) -> str | None:
        """llama.cpp hides a wrong token where it knows the right one's name, and others do not."""
        declared = session.speak(lambda speaker: speaker.declared_ends())
        if lost := [token for token in self.transcript.used_ends if token not in declared]:
            expected = _spelled(session, lost[:1])
            return f"its header does not give {expected!r} as an end-of-turn token"
        known = session.tokenizer.special.union(self.transcript.declared_ends)
        if ordinary := [token for token in declared if token not in known]:
            text = _spelled(session, ordinary[:1])
            return f"its header gives the ordinary text {text!r} as an end-of-turn token"
        return None


def _base_prompts(name: str, tokenizer: Tokenizer, count: int) -> list[tuple[Question, str]]:
    try:
        found = prompts.first_prompts(tokenizer, count)
    except TemplateFault as fault:
        raise ModelError(
            f"{name} cannot answer, since its chat template {fault}; give one with "
            "--chat-template-file, or leave out --generate."
        ) from None
    if len(found) < count:
        log.info("The chat template takes no tools, which leaves %d prompts.", len(found))
    return found


def _agreed(session: Session, prompt: Tokens, base: Reply, reply: Reply) -> int:
    if reply.tokens == base.tokens:
        return len(base.tokens)
    tokens = base.tokens
    return session.speak(lambda speaker: speaker.agreement(prompt, tokens))


def _spelled(session: Session, tokens: list[int]) -> str:
    return session.speak(lambda speaker: speaker.spell(tokens))
