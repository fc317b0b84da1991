"""The card, as a Markdown parser and huggingface_hub read it."""

from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from imatrix.stages.evaluate.scores import Evaluation, Score
from imatrix.workflows.release.card import Calibration, Contents, card
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.results import ReleasedModel
from imatrix.workflows.release.summary import warn_of_poor_plans

MARKUP = "a|b <script>x</script> [c](https://example.com) ![d](e) *f* {{ 7*7 }}\n---\n# g"


def model(label, gigabytes, kld, name="M", **more):
    path = f"/private/{name}-{label}.gguf"
    return ReleasedModel(path, int(gigabytes * 1e9), kld, label=label, bits_per_weight=4, **more)


def contents(models, text="wiki.txt", **changes):
    evaluation = Evaluation(Score("base", 16 * 10**9), [], [], 4, 512, 1020, 1, text, [text])
    calibration = Calibration([text], 100, 512)
    usual = Contents("M", Credits(), models, evaluation, ["b1"], calibration, None, [], "c.svg", [])
    return replace(usual, **changes)


def parsed(text):
    """Every token of the text under the front matter, and the cells of each table's rows."""
    blocks = MarkdownIt("commonmark").enable("table").parse(ModelCard(text).text)
    rows, inside = [], False
    for block in blocks:
        if block.type in ("tr_open", "tr_close") and (inside := block.type == "tr_open"):
            rows.append([])
        elif inside and block.type == "inline":
            rows[-1].append("".join(child.content for child in block.children))
    return [token for block in blocks for token in (block, *(block.children or ()))], rows


def test_a_models_own_text_adds_no_markup_and_no_link():
    def made(text, name):
        credits = Credits("o/m", "other", text, "javascript:alert(1)")
        models = [model("Q4_0", 4, 0.1, name)]
        return card(contents(models, text, name=text, credits=credits, options=[text]))

    name = "a|b [c](d) <b>*e*"
    (plain, _), (tokens, rows) = parsed(made("t", "n")), parsed(text := made(MARKUP, name))
    assert [t.type for t in tokens if t.type != "text"] == [
        t.type for t in plain if t.type != "text"
    ]
    assert rows[1][:3] == [f"{name}-Q4_0.gguf", "standard", "4.00 GB"]
    assert "{{ 7*7 }}" in "".join(token.content for token in tokens if token.type == "text")
    assert "javascript" not in text and "/private" not in text
    assert ModelCard(text).data.license == "other"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("Apache-2.0",), ("apache-2.0", None, None)),
        (("Our Own Terms",), ("other", "our-own-terms", None)),
        (("other", "ours", "https://example.com/l"), ("other", "ours", "https://example.com/l")),
        ((), (None, None, None)),
    ],
)
def test_the_licence_is_spelled_as_the_hub_wants_it(given, expected):
    data = ModelCard(card(contents([model("Q4_0", 4, 0.1)], credits=Credits(None, *given)))).data
    assert (data.license, data.license_name, data.license_link) == expected


def test_a_memory_gets_the_best_file_that_fits():
    ladder = [model("Q2_K", 3, 0.3), model("IQ4_XS", 4.4, 0.03), model("Q4_0", 4.7, 0.06)]
    _, rows = parsed(text := card(contents([*ladder, model("Q8_0", 8.5, 0.001)])))
    assert [row for row in rows if row[0].endswith("or more")] == [
        ["3.00 GB or more", "M-Q2_K.gguf"],
        ["4.40 GB or more", "M-IQ4_XS.gguf"],
        ["8.50 GB or more", "M-Q8_0.gguf"],
    ]
    assert "This leaves out Q4_0," in text


def test_a_plan_is_warned_of_only_if_a_stock_file_that_is_no_larger_beats_it(caplog):
    stock = [model("Q4_0", 4, 0.05), model("Q8_0", 8, 0.001)]
    planned = [model(f"{g}G", g, kld, planned=True) for g, kld in ((3, 0.2), (5, 0.06), (6, 0.02))]
    warn_of_poor_plans([*stock, *planned])
    [warning] = caplog.messages
    assert "M-5G.gguf measures worse than M-Q4_0.gguf" in warning
