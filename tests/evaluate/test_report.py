import csv
import io
import json
from dataclasses import asdict, replace
from xml.etree import ElementTree

from hypothesis import given, settings, strategies as st
from markdown_it import MarkdownIt

from imatrix.cli.common import print_json
from imatrix.evaluation import report
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.report.text import printable
from tests.evaluate.results import evaluation

NAMES = st.text("a_1|*`[]()<>&;~#!=\n\x1b\udcff", max_size=12).map(lambda text: f"{text}x")


@settings(max_examples=60)
@given(NAMES)
def test_a_name_stays_text_in_markdown(name):
    table = report.markdown_table(replace(evaluation([(name, 4e6, 0.25)]), texts=[name]))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    texts = [cell[0].content for cell in cells]
    assert texts[24:27] == [printable(name), "4.0 MB", "0.25 ± 0.013"]
    assert f"on {printable(name)};" in texts[-1]


def test_the_csv_has_a_row_for_each_source_and_no_formula():
    result = evaluation([("=1+1", 4e6, 0.25)])
    sources = [Score("=1+1", 4, kld, source=name) for name, kld in (("@a", 0.2), ("b,c", 0.3))]
    result.models[:] = [replace(result.models[0], sources=sources), Score("bad", 0, error="Why.")]
    rows = csv.DictReader(io.StringIO(report.csv_table(result)))
    assert [(row["model"], row["role"], row["source"], row["kld"]) for row in rows] == [
        ("base-bf16.gguf", "base", "", "0"),
        ("'=1+1", "model", "", "0.25"),
        ("'=1+1", "model", "'@a", "0.2"),
        ("'=1+1", "model", "b,c", "0.3"),
        ("bad", "failed", "", ""),
    ]


def test_the_line_joins_the_best_models_for_their_size():
    models = [("a", 2e6, 0.5), ("worse", 3e6, 0.6), ("b", 4e6, 0.1), ("tied", 4e6, 0.2)]
    svg = ElementTree.fromstring(report.chart_svg(evaluation([*models, ("c\0", 8e6, 0.001)])))
    dots = {f"{c.get('cx')},{c.get('cy')}": c[0].text[0] for c in svg.findall(".//{*}circle")}
    corners = svg.find(".//{*}polyline").get("points").split()
    assert [dots[corner] for corner in corners] == ["a", "b", "c"]


@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(st.integers(1, 10**12), st.sampled_from([-1e-7, 0, 3e-9, 0.02, 40])), max_size=3
    )
)
def test_any_figures_give_a_chart_with_plain_decimals(points):
    svg = ElementTree.fromstring(report.chart_svg(evaluation([("m", *p) for p in points])))
    ticks = [text.text for text in svg.findall(".//{*}text[@class='y']")]
    assert len(svg.findall(".//{*}circle")) == len(points)
    assert len(set(ticks)) == len(ticks) >= 2 * bool(points)
    assert all(tick.replace(".", "").isdecimal() for tick in ticks)


def test_a_result_is_read_back_from_its_json(result, capsys):
    print_json(asdict(result) | {"html": None})
    assert Evaluation.from_json(json.loads(capsys.readouterr().out)) == result
