"""--generate, on tiny models whose next token follows from the last alone."""

import contextlib
import itertools
import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from imatrix.errors import FormatError, ModelError, OptionError
from imatrix.evaluation import report
from imatrix.evaluation.scores import Evaluation
from imatrix.options.answers import MOST_PROMPTS
from imatrix.stages.evaluate import bases, calls, prompts, verdicts
from imatrix.stages.evaluate.records import Records
from imatrix.stages.evaluate.run import evaluate
from imatrix.stages.evaluate.transcripts import Exchange, Question, Reply
from tests.support import random_models as models

VERSION_2 = Path(__file__).with_name("version-2.base")
HOW = {"ctx_size": 16, "chunks": 4, "threads": 1}
WORDS = "Thequick, brown"  # No letter occurs twice.
TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + models.CHAT_TEMPLATE


def reciting(path, words=WORDS, end=models.IM_END, template=TEMPLATE, eos=models.IM_END):
    """After a line's end it says `words`, and then the token `end`."""

    def recite(tensors):
        for name, weights in tensors.items():
            weights[:] = 1 if "norm" in name else 0
        tensors["token_embd.weight"][:, 0] = 1
        for place, (token, following) in enumerate(
            itertools.pairwise([*f"\n{words}".encode(), end]), 1
        ):
            tensors["token_embd.weight"][token] = np.eye(32)[place]
            tensors["output.weight"][following, place] = 2

    options = {"chat_template": template, "settings": {"eos_token_id": eos}}
    return models.dense(path, width=32, layers=1, alter=recite, **options)


FILES = {
    "same": ({}, None),
    "reworded": ({"words": "Thequick, frown"}, None),
    "mended": ({"template": "Be brief.\n" + TEMPLATE}, None),
    "ruined": ({"words": "xyz"}, "would choose only 0%"),
    "looping": ({"end": ord("T")}, "loops in 3 of 3"),
    "other-end": ({"eos": models.IM_START}, "does not give '<|im_end|>'"),
    "invalid": ({"template": "{% if %}"}, "not valid Jinja"),
    "no-template": ({"template": None}, "is missing"),
    "no-tools": ({"template": models.CHAT_TEMPLATE}, "leaves the tools out"),
    "no-words": ({"template": TEMPLATE.replace("'content'", "'text'")}, "leaves messages out"),
    "no-turn": ({"template": TEMPLATE.replace("add_generation", "no")}, "hands the turn"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("answers")


@pytest.fixture(scope="module")
def judged(folder):
    base = reciting(folder / "base.gguf")
    files = [reciting(folder / f"{name}.gguf", **how) for name, (how, _) in FILES.items()]
    return evaluate(base, *files, generate=3, save_base=folder / "saved", **HOW)


@pytest.mark.parametrize("name", FILES)
def test_each_fault_is_named_and_a_sound_file_passes(judged, name):
    score = judged.models[list(FILES).index(name)]
    reason = FILES[name][1]
    assert reason in score.broken if reason else score.broken is None


def test_the_figures_are_those_of_the_answers(judged):
    assert [each.text for each in judged.base.answers.each] == [WORDS] * 3
    same, reworded = (score.answers for score in judged.models[:2])
    assert (same.identical, same.followed, same.agreement) == (3, len(WORDS) + 1, 1)
    assert (reworded.identical, reworded.followed) == (0, WORDS.index("b"))
    assert reworded.agreement == 14 / 16  # It would choose neither the b nor what follows a b.
    assert reworded.each[0].text == "Thequick, frown"


def test_the_reports_give_the_verdicts(judged):
    for shown in (report.markdown_table(judged), report.page(judged), report.csv_table(judged)):
        assert "it loops in 3 of 3 answers" in shown
    again = Evaluation.from_json(json.loads(json.dumps(asdict(judged))))
    assert again.models == judged.models


def test_the_command_takes_the_answers_from_a_saved_base(cli, judged, folder):
    done = cli("evaluate", folder / "saved", folder / "looping.gguf", "-t", 1, "--generate", 2)
    assert "looping.gguf is broken: it loops in 2 of 2 answers." in done.stdout


def test_the_second_version_stays_readable(judged, folder):
    [score] = evaluate(VERSION_2, folder / "reworded.gguf", threads=1).models
    assert (score.answers.count, score.answers.followed) == (2, WORDS.index("b"))
    assert [each.tokens for each in score.sources] == [2, 2, 2, 1]


def test_what_cannot_answer_is_refused(judged, folder, saved):
    with pytest.raises(ModelError, match="chat template is missing; give one with"):
        evaluate(folder / "no-template.gguf", generate=1, **HOW)
    with pytest.raises(OptionError, match="holds 3 answers; save the base again with --generate 4"):
        evaluate(folder / "saved", folder / "same.gguf", generate=4)
    with pytest.raises(OptionError, match="holds no answers"):
        evaluate(saved, folder / "same.gguf", generate=1)


def test_a_given_template_serves_the_base_alone(judged, folder, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    bare = folder / "no-template.gguf"
    found = evaluate(bare, bare, generate=1, chat_template_file=template, **HOW)
    assert found.base.answers.each[0].text == WORDS
    assert found.models[0].broken == "its chat template is missing"


@settings(max_examples=60)
@given(st.data(), st.sampled_from([None, -1, 1 << 40, 0.5, "", [], [[]], {}]))
def test_saved_answers_that_make_no_sense_are_refused_or_harmless(folder, data, value):
    old = Records.open(VERSION_2)
    holder = old.header
    key = "answers"
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4)):
        holder = holder[key]
        key = data.draw(st.sampled_from(range(len(holder)) if type(holder) is list else [*holder]))
    holder[key] = value
    Records.resume(folder / "odd", old.header, old.table, old.record_bytes, 2)
    with contextlib.suppress(FormatError):
        for each in bases.SavedBase.open(folder / "odd").transcript.exchanges:
            assert verdicts.of_prompt(each, each.prompt) is None
            assert verdicts.answer(each, each.reply, 1).followed == len(each.reply.tokens)


JSON_CALL = '<tool_call>\n{"name": "find", "arguments": {"a": 1, "b": "x y"}}\n</tool_call>'
REORDERED = 'Sure.<tool_call>{"arguments":{"b":"x y","a":1},"name":"find"}</tool_call>'
XML_CALL = "<function=find>\n<parameter=a>\n1\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("base", "other", "outcome"),
    [
        (JSON_CALL, REORDERED, "same"),
        (JSON_CALL, JSON_CALL.replace("x y", "xy"), "other"),
        (JSON_CALL, JSON_CALL.replace("}}", "}"), "malformed"),
        (JSON_CALL, JSON_CALL.replace("arguments", "args"), "malformed"),
        (JSON_CALL, JSON_CALL.removesuffix("</tool_call>"), "malformed"),
        (JSON_CALL, "You could use find for that.", "none"),
        (XML_CALL, XML_CALL.replace("\n", ""), "same"),
        (XML_CALL, XML_CALL.replace("1", "2"), "other"),
        (XML_CALL, XML_CALL.replace("</parameter>", ""), "malformed"),
        ('[TOOL_CALLS]find[ARGS]{"a": 1}', '[TOOL_CALLS]find[ARGS]{"b": 1}', "other"),
        ('[TOOL_CALLS]find[ARGS]{"a": 1}', '[TOOL_CALLS]find[ARGS]{"a": 1', "malformed"),
    ],
)  # fmt: skip
def test_a_call_is_judged_by_the_bases(base, other, outcome):
    assert calls.compared(calls.find(base, ["find"]), calls.find(other, ["find"])) == outcome


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (Reply([1, 2], "No.", True), "malforms or omits 3 of the base's 4"),
        (Reply(list(range(99)), JSON_CALL, False), "does not end 3 of the 4 turns"),
    ],
)
def test_a_verdict_takes_most_of_the_answers(odd, reason):
    question = Question([{"role": "user", "content": "Go."}], [{"function": {"name": "find"}}])
    exchange = Exchange(question, "Go.", Reply([1, 2, 3], JSON_CALL, True))

    def verdict(faulty):
        replies = [odd] * faulty + [exchange.reply] * (4 - faulty)
        each = [verdicts.answer(exchange, reply, 3) for reply in replies]
        return verdicts.of_answers(verdicts.summary(each, [exchange] * 4), [exchange] * 4)

    assert verdict(2) is None
    assert reason in verdict(3)


def test_there_are_as_many_prompts_as_may_be_asked_for():
    questions = list(prompts.questions())
    assert len({question.words for question in questions}) == MOST_PROMPTS
    assert sum(bool(question.tools) for question in questions[:4]) == 2


def test_a_streamed_model_is_refused_before_any_chunk(dense_model):
    with pytest.raises(OptionError, match="smallest --max-memory") as refusal:
        evaluate(dense_model, generate=1, max_memory="1M", **HOW)
    least = re.search(r"works is (\w+)", str(refusal.value))[1]
    with pytest.raises(ModelError, match="does not fit in memory"):
        evaluate(dense_model, generate=1, max_memory=least, on_score=pytest.fail, **HOW)
