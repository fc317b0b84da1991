"""The default text: its kinds, and the tokens of it that count."""

import re
from dataclasses import replace

import numpy as np
import pytest

from imatrix.errors import TextError
from imatrix.evaluation import noise, report
from imatrix.evaluation.scores import Score
from imatrix.options.text import TextOptions
from imatrix.stages.evaluate import built_in, figures
from imatrix.stages.evaluate.passages import Passages, Text
from imatrix.stages.evaluate.run import evaluate
from imatrix.text.tokenizer import Tokenizer
from tests.evaluate.results import evaluation
from tests.support import random_models as models

KINDS = list(built_in.KINDS)


def tokenizer(template=models.CHAT_TEMPLATE):
    """That of the random models: a token for each byte."""
    markers = {name: (256 + n, False, False) for n, name in enumerate(models.CONTROL_TOKENS)}

    def tokenize(text, parse_special):
        tokens = []
        for part in re.split(r"(<\|im_\w+\|>)", text):
            tokens += [markers[part][0]] if parse_special and part in markers else part.encode()
        return np.array(tokens, np.int32)

    templates = {"default": template} if template else {}
    return Tokenizer(tokenize, 512, models.BOS, [models.BOS], (), markers, templates)


def cut(size=512, **options):
    return Text((), None, TextOptions()).cut(tokenizer(**options), size, False, 0, 1000)


def spelled(tokens):
    return b"".join(bytes([t]) if t < 256 else b"\0" for t in tokens).decode(errors="ignore")


@pytest.mark.parametrize("size", [24, 512, 1500])
@pytest.mark.parametrize("preamble", ["", "A long system prompt. " * 40])
def test_only_the_assistants_tokens_count_in_a_conversation(size, preamble):
    passages = cut(size, template=preamble + models.CHAT_TEMPLATE)
    records = built_in.records(built_in.KINDS[KINDS[-1]])
    messages = [m for record in records for m in record["messages"] if m["role"] == "assistant"]
    said = [message["content"] + "\0" for message in messages]
    for call in (call["function"] for m in messages for call in m.get("tool_calls", ())):
        said.append(f'{call["name"]}", "arguments": {call["arguments"]}')
    chunks = passages.by_source()[KINDS[-1]]
    for tokens, marks in zip(passages.tokens[chunks], passages.marks[chunks], strict=True):
        edges = np.flatnonzero(np.diff([0, *marks, 0])).reshape(-1, 2)
        stretches = [spelled(tokens[-len(marks) :][start:stop]) for start, stop in edges]
        assert stretches and all(any(each in words for words in said) for each in stretches)


def test_the_kinds_take_turns_and_every_language_gets_its_share():
    passages = cut()
    assert passages.origins.tolist() == [0, 1, 2, 3] * 4
    assert len(Text((), None, TextOptions()).cut(tokenizer(), 512, False, 0, None)) == 8
    text = spelled(passages.tokens[passages.origins == 2].ravel())
    for record in built_in.records(built_in.KINDS[KINDS[2]]):
        assert record["text"][1:20] in text


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No.') }}", "{% if %}"])
def test_a_model_without_a_working_template_gets_the_other_kinds(template):
    assert list(cut(template=template).by_source()) == KINDS[:3]


def test_a_chunk_longer_than_any_kind_is_refused():
    with pytest.raises(TextError, match="give a longer text with -f"):
        cut(50_000)


def test_tokens_that_do_not_count_are_in_no_figure():
    marks = np.array([[1, 1, 1], [0, 0, 1]], bool)
    passages = Passages(np.zeros((2, 8), np.int32), np.zeros(2, np.int32), ["a"], 0, (), marks)
    values = np.ones((2, 3, 3))
    values[:, figures.KLD] = [[1, 2, 3], [99, 99, 6]]
    score = figures.score(Score("m", 1), values, np.ones((2, 3)), passages, False)
    assert (score.kld, score.kld_max, score.tokens) == (3, 6, 4)
    # The error of a ratio: the sums miss 3 a token by -3 and 3, and the mean chunk has 2 tokens.
    assert score.kld_error == pytest.approx(np.std([-3, 3], ddof=1) / np.sqrt(2) / 2)


def test_each_kind_is_reported_apart_and_a_saved_base_gives_the_same(
    dense_model, quantized, tmp_path
):
    how = {"ctx_size": 128, "chunks": 4, "threads": 1}
    found = evaluate(dense_model, quantized[0], save_base=tmp_path / "base", **how)
    [score] = found.models
    assert [each.source for each in score.sources] == found.texts == KINDS
    assert [each.tokens for each in score.sources[:3]] == [95] * 3
    assert 0 < score.sources[3].tokens < 95
    assert found.tokens == sum(each.tokens for each in score.sources)
    for shown in (report.markdown_table(found), report.page(found)):
        assert all(f"Q4_0.gguf on {kind}" in shown for kind in KINDS)
    assert evaluate(tmp_path / "base", quantized[0], threads=1).models == found.models


def test_neighbours_that_cannot_be_told_apart_are_shown_as_equal():
    klds = {"b": [0.21, 0.29, 0.42], "far": [0.5, 0.61, 0.7], "a": [0.2, 0.3, 0.4]}
    result = evaluation([(name, 1e6, np.mean(each)) for name, each in klds.items()])
    scores = [replace(score, chunk_klds=klds[score.path]) for score in result.models]
    result = replace(result, models=scores, ties=noise.ties(scores))
    assert result.ties == [["a", "b"]]
    rows = [line.strip("| ").split(" | ") for line in report.markdown_table(result).splitlines()]
    assert [row[-1] for row in rows[3:6]] == ["a", "-", "b"]
