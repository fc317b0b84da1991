import itertools
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

from imatrix.matrix import Imatrix
from imatrix.report import charts, scatter
from imatrix.report.page import imatrix_page, plan_page
from imatrix.stages.evaluate import report
from tests.evaluate.results import evaluation, ladder
from tests.support.imatrices import EXPERTS, Q, entry, full

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
MARKUP = '</script><b>x</b><a href="#y">&lt;%{z}'


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome on the PATH")
    assert program, "CI must install Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. An error, or a request for anything else, fails the test."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or trouble.append(sent))

    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-drawn]", state="attached")
        return page

    yield open_page
    page.close()
    assert trouble == []


def plotted(page, title, field, trace=0):
    chart = page.locator("section", has_text=title).locator(".chart")
    assert chart.locator("svg .hm image, svg .point").count()
    return chart.evaluate(f"chart => chart.data[{trace}].{field}")


def test_the_charts_show_the_files_figures(show):
    matrix = full()
    matrix.metadata["model"]["heads"] = 2
    matrix.entries["blk.0.attn_output.weight"] = entry([1, 1, 2, 16], 128)
    page = show(imatrix_page(matrix, "tiny.gguf"))
    kinds, means = (plotted(page, "Layers × tensors", field) for field in ("y", "customdata"))
    assert dict(zip(kinds, means, strict=True))["attn_output"] == [5]
    assert plotted(page, "Layers × experts", "customdata") == [[100, 0, 28]]
    assert plotted(page, "Layers × experts", "z", trace=1) == [[None, 1, None]]
    assert plotted(page, "Strongest columns", "x")[0] == 0.8
    assert plotted(page, "Strongest columns", "text")[0] == "column 3"
    assert plotted(page, "Attention heads", "customdata") == [[0.6, 1.4]]
    page.locator("section", has_text="Attention heads").locator("select").select_option(index=1)
    assert plotted(page, "Attention heads", "customdata") == [[0.2, 1.8]]
    assert "neutral entry" in page.inner_text("table")


def test_names_stay_text_and_bad_values_leave_the_page_whole(show):
    entries = {
        f"blk.0.{MARKUP}.weight": entry([1, 0], 1),
        Q: entry([np.nan, np.inf], 1),
        EXPERTS: entry([[0], [0]], [0, 0]),
    }
    page = show(imatrix_page(Imatrix(entries, datasets=[MARKUP]), MARKUP))
    assert page.title() == page.inner_text("h1") == MARKUP
    assert MARKUP in page.inner_text("dl") and MARKUP in page.inner_text("table")
    ticks = [tick.strip() for tick in page.locator(".ytick text").all_text_contents()]
    assert MARKUP in ticks and f"blk.0.{MARKUP}" in ticks
    assert page.locator("b, svg a").count() == 0


def test_the_evaluation_page_says_what_was_measured_and_keeps_names_as_text(show):
    result = evaluation([("/home/me/<b>q4.gguf", 4e6, 0.25), ("q8.gguf", 8e6, 0.00002)])
    page = show(report.page(replace(result, texts=[MARKUP])))
    facts = page.inner_text("dl")
    assert all(fact in facts for fact in ("base-bf16.gguf", MARKUP, "512 tokens", "2,040"))
    assert sorted(page.locator(".label").all_text_contents()) == ["<b>q4", "q8"]
    cells = page.locator("tr").nth(2).locator("td").all_text_contents()
    assert cells[:3] == ["<b>q4.gguf", "4.0 MB", "0.25 ± 0.013"]
    assert "0.0001" in page.locator("text.y").all_text_contents()
    assert page.locator("b, a, script").count() == 0 and "home" not in page.content()


@pytest.mark.parametrize("heaped", [False, True])
def test_the_labels_of_25_models_cover_nothing(show, heaped):
    models = [(path, 4e9, 0.1) if heaped else (path, *rest) for path, *rest in ladder()]
    page = show(report.page(evaluation(models)))
    measure = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    labels, dots = (page.locator(what).evaluate_all(measure) for what in (".label", "circle"))
    [picture] = page.locator("svg").evaluate_all(measure)

    def meet(a, b):
        across = a["left"] < b["right"] and b["left"] < a["right"]
        return across and a["top"] < b["bottom"] and b["top"] < a["bottom"]

    assert len(set(page.locator(".label").all_text_contents())) == len(dots) == 25
    pairs = [*itertools.combinations(labels, 2), *itertools.product(labels, dots)]
    assert not any(meet(*pair) for pair in pairs)
    assert all(picture["left"] < a["left"] and a["right"] < picture["right"] for a in labels)


def test_control_characters_are_spelled_out_in_every_part_of_a_page():
    raw, spelled = "a\x1b[2J\x00\x9b\u202e", r"a\x1b[2J\x00\x9b\u202e"
    types = charts.type_map({f"blk.0.{raw}.weight": (raw, 4.5)})
    svg = scatter.chart([scatter.Point(raw, 10**6, 0.1)], raw, raw)
    page = plan_page(raw, {raw: raw}, types, svg, [[raw, raw, raw]]).replace(get_plotlyjs(), "")
    assert page.replace("\n", "").isprintable()
    assert f"<h1>{spelled}</h1>" in page
    assert types.views["Bits"]["data"][0]["y"] == [spelled]
