import itertools
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from imatrix.evaluation import report
from imatrix.formats import file_kinds
from imatrix.matrix import Imatrix
from imatrix.report import charts, page as pages
from imatrix.report.scatter import Point, Scatter
from imatrix.report.tables import Table
from imatrix.tools import inspect
from imatrix.tools.compare import compare
from tests.evaluate.results import evaluation, ladder
from tests.support.imatrices import EXPERTS, Q, entry, full

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome", "msedge")
MARKUP = '</script><b>x</b><a href="#y">&lt;%{z}'
WIDTHS = (1366, 390)

# Lists what is wrong with a page's text as the browser has laid it out.
FAULTS = """() => {
  const faults = [];
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
                      && a.top < b.bottom - 1 && b.top < a.bottom - 1;
  const legends = [...document.querySelectorAll(".legend")].filter(one => one.checkVisibility());
  const width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("the page is too wide");
  for (const one of document.querySelectorAll("body *:not(i, title)")) {
    const text = [...one.childNodes].map(node => node.nodeValue ?? "").join("").trim();
    if (!(text || one.matches(".map, circle")) || !one.checkVisibility()) continue;
    const box = one.getBoundingClientRect();
    const scale = one.getScreenCTM ? Math.hypot(one.getScreenCTM().a, one.getScreenCTM().b) : 1;
    const frame = one.closest("svg")?.getBoundingClientRect() ?? { left: 0, right: width };
    const outside = box.left < frame.left || box.right > frame.right;
    const covers = legend => !legend.contains(one) && meet(box, legend.getBoundingClientRect());
    if (parseFloat(getComputedStyle(one).fontSize) * scale < 11) faults.push(`small: ${text}`);
    if (outside && !one.closest(".scrolling")) faults.push(`outside: ${text}`);
    if (legends.some(covers)) faults.push(`on a legend: ${text}`);
    if (one.matches("td") && text.length > 20 && box.width < 100) faults.push(`squeezed: ${text}`);
  }
  return faults;
}"""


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
    page = browser.new_page(offline=True)
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or trouble.append(sent))

    def open_page(html, width=1366):
        page.set_viewport_size({"width": width, "height": 800})
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def imatrix_page(matrix, title):
    return inspect.page(matrix, title, inspect.inspect(matrix))


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def on_hovering(page, title):
    """What a heat map says of each cell, by the cell's place."""
    texts = section(page, title).locator("[title]").evaluate_all("all => all.map(a => a.title)")
    return dict(text.rsplit(": ", 1) for text in texts)


def colour(locator):
    return locator.evaluate("one => getComputedStyle(one).backgroundColor")


def test_the_charts_show_the_files_figures(show):
    matrix = full()
    matrix.metadata["model"]["heads"] = 2
    matrix.entries["blk.0.attn_output.weight"] = entry([1, 1, 2, 16], 128)
    page = show(imatrix_page(matrix, "tiny.gguf"))
    assert on_hovering(page, "Mean importance")["attn_output, layer mtp0"] == "5"
    assert list(on_hovering(page, "Experts").values()) == ["100", "0, dead", "28"]
    experts = section(page, "Experts")
    for expert, meaning in enumerate(["100", "never seen", "under 64"]):
        key = experts.locator("li", has_text=meaning).locator("i")
        assert colour(experts.locator(f"[title*='expert {expert}']")) == colour(key)
    assert page.locator(".bar").first.inner_text().split()[-3:] == ["column", "3", "80.0%"]
    assert list(on_hovering(page, "heads: attn_k_b").values()) == ["0.6", "1.4"]
    assert list(on_hovering(page, "heads: attn_output").values()) == ["0.2", "1.8"]
    assert "neutral entry" in page.inner_text("table")


def test_dead_and_dominant_heads_and_experts_are_marked_side_by_side(show):
    entries = {
        "blk.0.attn_output.weight": entry([1, 1, 0.01, 1, 30], 128),
        EXPERTS: entry(np.ones((5, 2)), [2000, 90, 2000, 20000, 2000]),
    }
    matrix = Imatrix(entries, metadata={"attention_heads": {"blk.0.attn_output.weight": 5}})
    page = show(imatrix_page(matrix, "tiny.gguf"))
    heads = section(page, "Attention heads")
    experts = section(page, "Experts")
    for chart, mark, title in (
        (heads, "dead", "layer 0, head 2: 0.01, dead"),
        (heads, "dominant", "layer 0, head 4: 30, dominant"),
        (experts, "dead", "blk.0, expert 1: 90, dead"),
        (experts, "dominant", "blk.0, expert 3: 20000, dominant"),
    ):
        cell = chart.locator(f".map .{mark}")
        assert cell.get_attribute("title") == title
        assert cell.evaluate("one => parseFloat(getComputedStyle(one, '::before').height)") > 10
    assert heads.bounding_box()["y"] == experts.bounding_box()["y"]


def test_names_stay_text_and_bad_values_leave_the_page_whole(show):
    entries = {
        f"blk.0.{MARKUP}.weight": entry([1, 0], 1),
        Q: entry([np.nan, np.inf], 1),
        EXPERTS: entry([[0], [0]], [0, 0]),
    }
    page = show(imatrix_page(Imatrix(entries, datasets=[MARKUP]), MARKUP))
    assert page.title() == page.inner_text("h1") == MARKUP
    assert MARKUP in page.inner_text("dl") and MARKUP in page.inner_text("table")
    assert MARKUP in page.locator(".row").all_text_contents()
    assert f"{MARKUP}, layer 0" in on_hovering(page, "Mean importance")
    assert f"blk.0.{MARKUP}" in page.inner_text(".bar")
    assert page.locator("b, a, script").count() == 0


def test_the_evaluation_page_says_what_was_measured_and_keeps_names_as_text(show):
    result = evaluation([("/home/me/<b>q4.gguf", 4e6, 0.25), ("q8.gguf", 8e6, 0.00002)])
    page = show(report.page(replace(result, texts=[MARKUP])))
    facts = page.inner_text("dl")
    assert all(fact in facts for fact in ("base-bf16.gguf", MARKUP, "512 tokens", "2,040"))
    assert sorted(page.locator(".label:visible").all_text_contents()) == ["<b>q4", "q8"]
    cells = page.locator("tr").nth(2).locator("td").all_text_contents()
    assert cells[:3] == ["<b>q4.gguf", "4.0 MB", "0.25 ± 0.013"]
    assert "0.0001" in page.locator("text.y").all_text_contents()
    assert page.locator("b, a, script").count() == 0 and "home" not in page.content()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("heaped", [False, True])
def test_the_labels_of_25_models_cover_nothing(show, heaped, width):
    models = [(path, 4e9, 0.1) if heaped else (path, *rest) for path, *rest in ladder()]
    page = show(report.page(evaluation(models)), width)
    measure = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    labels, dots = (
        page.locator(what).evaluate_all(measure) for what in (".label:visible", "circle:visible")
    )
    [picture] = page.locator("svg:visible").evaluate_all(measure)

    def meet(a, b):
        across = a["left"] < b["right"] and b["left"] < a["right"]
        return across and a["top"] < b["bottom"] and b["top"] < a["bottom"]

    assert len(set(page.locator(".label:visible").all_text_contents())) == len(dots) == 25
    pairs = [*itertools.combinations(labels, 2), *itertools.product(labels, dots)]
    assert not any(meet(*pair) for pair in pairs)
    assert all(picture["left"] < a["left"] and a["right"] < picture["right"] for a in labels)


def test_control_characters_are_spelled_out_in_every_part_of_a_page():
    raw, spelled = "a\x1b[2J\x00\x9b\u202e", r"a\x1b[2J\x00\x9b\u202e"
    types = charts.type_map({f"blk.0.{raw}.weight": (raw, 4.5)})
    scatter = Scatter([Point(raw, 10**6, 0.1)], raw, raw)
    page = pages.page(raw, {raw: raw}, [types, scatter], Table([raw], [[raw]]), raw)
    assert (page + scatter.svg(raw)).replace("\n", "").isprintable()
    assert f"<h1>{spelled}</h1>" in page
    assert f'"row">{spelled}<' in page


def large(seed, experts=256):
    """61 layers, with markup and a very long name among the tensors."""
    random = np.random.default_rng(seed)
    entries = {f"blk.0.{MARKUP}{'_long' * 30}.weight": entry([0, seed + 1], 1)}
    for layer in range(61):
        entries[f"blk.{layer}.attn_output.weight"] = entry(random.lognormal(size=128), 900)
        if experts:
            means = random.lognormal(size=(experts, 2))
            entries[f"blk.{layer}.ffn_up_exps.weight"] = entry(means, np.arange(experts) * 9)
    return Imatrix(entries, datasets=[MARKUP * 9])


def plan_page():
    types = {f"blk.{n}.{MARKUP}.weight": (f"Q{2 + n % 5}_K", 2.5 + n % 5) for n in range(61)}
    points = [
        Point(f"{MARKUP}{n}", 10**9 + n * 10**7, 0.5**n, series=f"{MARKUP[:9]}{n % 3}")
        for n in range(20)
    ]
    drawn = [charts.type_map(types), Scatter(points, "Predicted KL divergence", "")]
    return pages.page(MARKUP, {}, drawn, Table([MARKUP], [[MARKUP]]), MARKUP)


@pytest.mark.parametrize("kind", ["dense", "experts", "compare", "evaluate", "plan"])
def test_a_page_can_be_read_on_a_laptop_and_on_a_phone(show, tmp_path, kind):
    if kind == "compare":
        compare(large(0, experts=2), large(1, experts=2), html=tmp_path / "compared.html")
        html = (tmp_path / "compared.html").read_text("utf-8")
    elif kind == "evaluate":
        html = report.page(evaluation([*ladder(), (MARKUP.replace("/", "") * 4, 9e9, 1e-5)]))
    elif kind == "plan":
        html = plan_page()
    else:
        html = imatrix_page(large(0, experts=256 if kind == "experts" else 0), MARKUP * 9)
    page = show(html)
    assert page.locator(".legend:visible").count() and page.locator("b, a, script").count() == 0
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FAULTS) == []


def test_a_tap_shows_a_cells_value(browser):
    page = browser.new_page(has_touch=True, is_mobile=True)
    page.set_content(imatrix_page(full(), "tiny.gguf"))
    cell = page.locator("[title*='expert 2']")
    cell.tap()
    shown = cell.evaluate("one => getComputedStyle(one, '::after').content")
    page.close()
    assert shown == '"blk.0, expert 2: 28"'


def test_types_of_equal_bits_have_colours_of_their_own_in_the_legend(show):
    types = {"blk.0.a.weight": ("Q4_0", 4.5), "blk.1.a.weight": ("Q4_K", 4.5)}
    page = show(pages.page("", {}, [charts.type_map(types)], Table([], []), ""))
    assert on_hovering(page, "Types") == {"a, layer 0": "Q4_0 (4.50)", "a, layer 1": "Q4_K (4.50)"}
    keys = [colour(page.locator("li", has_text=name).locator("i")) for name in ("Q4_0", "Q4_K")]
    assert keys == [colour(cell) for cell in page.locator("[title]").all()]
    assert keys[0] != keys[1]


def test_the_comparison_page_shows_distances_and_what_has_none(show, tmp_path):
    first = {Q: entry([3, 1], 1), EXPERTS: entry([np.nan], 1), MARKUP: entry([1], 1)}
    second = {Q: entry([1, 7], 1), EXPERTS: entry([1], 1)}
    compare(Imatrix(first), Imatrix(second), html=tmp_path / "compared.html")
    page = show((tmp_path / "compared.html").read_text("utf-8"))
    assert on_hovering(page, "Distances") == {"attn_q, layer 0": "1"}
    assert page.locator("td").all_text_contents() == [Q, "1", "-", "1"]
    assert f"Only in the first {MARKUP}" in page.inner_text("dl")
    assert f"{EXPERTS} (values that are not finite)" in page.inner_text("dl")


def test_pages_and_charts_are_recognized_and_so_are_those_drawn_with_plotly(tmp_path):
    released = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta http-equiv="Content-Security-Policy"\n'
        """      content="default-src 'none'; script-src 'unsafe-inline'; style-src"""
    )
    for kind, text in (
        (file_kinds.PAGE, released),
        (file_kinds.PAGE, imatrix_page(full(), "tiny.gguf")),
        (file_kinds.CHART, report.chart_svg(evaluation([]))),
    ):
        (tmp_path / "file").write_text(text, encoding="utf-8")
        assert kind.recognizes(tmp_path / "file")
