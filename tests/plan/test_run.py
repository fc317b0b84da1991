import json
import re

import gguf
import numpy as np
import pytest

import imatrix
from imatrix.errors import OptionError, OutputError
from tests.quantize.test_refine import contents
from tests.report import test_page
from tests.support import random_models as models
from tests.support.runs import with_other_costs

browser, show = test_page.browser, test_page.show

QUICK_TYPES = "K-quants,IQ4_XS"  # Each process takes seconds to set up the codebooks of the others.


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def followed(peer, model, matrix, recipe, kind):
    output = recipe.with_suffix(".gguf")
    peer.run("quantize", "--imatrix", matrix, "--tensor-type-file", recipe, model, output, kind)
    return output


@pytest.mark.parametrize(
    ("size", "only"), [("Q3_K_M", None), ("4.5bpw", QUICK_TYPES), ("1500K", QUICK_TYPES)]
)
def test_llama_quantize_follows_the_recipe_to_a_file_that_just_fits(
    measured, matrix, peer, tmp_path, size, only
):
    model, file = measured
    plan = imatrix.plan(model, tmp_path / "recipe.txt", size, sensitivities=file, only_types=only)
    output = followed(peer, model, matrix, tmp_path / "recipe.txt", plan.type)
    tensors = gguf.GGUFReader(output).tensors
    assert types(output) == plan.types
    assert sum(tensor.n_bytes for tensor in tensors) == plan.nbytes
    taken, limit = output.stat().st_size, 1500 << 10
    assert taken <= plan.file_bytes
    if size == "4.5bpw":
        taken, limit = 8 * plan.nbytes / sum(tensor.n_elements for tensor in tensors), 4.5
    elif size == "Q3_K_M":
        peer.run("quantize", "--imatrix", matrix, model, tmp_path / "stock.gguf", size)
        limit = (tmp_path / "stock.gguf").stat().st_size
    assert 0.99 * limit <= taken <= limit
    for layer in range(3):
        assert (
            plan.types[f"blk.{layer}.ffn_gate.weight"] == plan.types[f"blk.{layer}.ffn_up.weight"]
        )
    assert plan.tensor_bytes["blk.1.ffn_up.weight"] < plan.tensor_bytes["blk.0.ffn_up.weight"]


def test_quantizing_to_a_size_beats_the_stock_mixture_as_predicted(
    measured, matrix, peer, quick, tmp_path, caplog
):
    (model, file), output = measured, tmp_path / "out.gguf"
    wish = {"size": "Q4_K_M", "sensitivities": file, "only_types": QUICK_TYPES}
    result = imatrix.quantize(model, output, imatrix=matrix, **wish)
    assert list(tmp_path.iterdir()) == [output] and not caplog.text
    assert gguf.GGUFReader(output).fields["quantize.planned.size"].contents() == "Q4_K_M"
    assert result.plan.check.kld < result.plan.check.stock_kld
    (recipe := tmp_path / "recipe.txt").write_text(result.plan.text)
    np.testing.assert_equal(
        contents(output), contents(followed(peer, model, matrix, recipe, "Q8_0"))
    )

    peer.run("quantize", "--imatrix", matrix, model, tmp_path / "stock.gguf", "Q4_K_M")
    wish |= quick | {"chunks": 24, "refine": True, "check": False}
    refined = imatrix.quantize(model, tmp_path / "refined", **wish)
    paths = tmp_path / "stock.gguf", output, *refined.outputs
    stock, ours, best = imatrix.evaluate(model, *paths, **quick | {"from_chunk": 100}).models
    assert best.kld < ours.kld < 0.8 * stock.kld
    assert result.plan.predicted_kld == pytest.approx(ours.kld, rel=0.3)
    assert result.plan.stock.kld == pytest.approx(stock.kld, rel=0.3)


@pytest.fixture(scope="module")
def misled(measured, tmp_path_factory):
    """Sensitivities that make for a poor plan."""

    def belittle_attention(content):
        for name, costs in (*content["standard"].items(), *content["refined"].items()):
            costs.update({kind: cost * 1e-4 for kind, cost in costs.items() if "attn" in name})

    path = tmp_path_factory.mktemp("misled") / "wrong.json"
    return with_other_costs(measured[1], path, belittle_attention)


@pytest.mark.parametrize("refine", [False, True])
def test_a_plan_that_does_worse_gives_way_to_the_stock_mixture(
    measured, misled, matrix, quick, peer, tmp_path, caplog, refine
):
    model = measured[0]
    options = quick | {"refine": True, "chunks": 2} if refine else {"imatrix": matrix}
    options |= {"sensitivities": misled, "only_types": QUICK_TYPES}
    plan = imatrix.quantize(model, tmp_path / "ours", size="Q5_K_M", **options).plan
    assert plan.check.replaced and "did worse than Q5_K_M on held-out text" in caplog.text
    peer.run("quantize", "--imatrix", matrix, model, tmp_path / "stock", "Q5_K_M")
    assert types(tmp_path / "ours") == types(tmp_path / "stock") == plan.types
    if not refine:
        np.testing.assert_equal(contents(tmp_path / "ours"), contents(tmp_path / "stock"))


def test_a_plan_that_does_worse_stays_if_the_stock_mixture_breaks_a_pin(
    measured, misled, matrix, tmp_path, caplog
):
    options = {"sensitivities": misled, "imatrix": matrix, "only_types": QUICK_TYPES}
    options["output_tensor_type"] = "q8_0"
    plan = imatrix.plan(measured[0], tmp_path / "recipe", "Q5_K_M", check=True, **options)
    assert plan.check.worse and not plan.is_stock and "so the plan stays" in caplog.text
    assert r"^output\.weight$=q8_0" in (tmp_path / "recipe").read_text()


def test_pins_and_limits_hold(measured):
    model, file = measured
    pins = {"tensor_type": {"blk.0.ffn_up": "q8_0", "attn_k": "f16"}, "output_tensor_type": "q5_1"}
    found = imatrix.plan(model, None, "5bpw", sensitivities=file, only_types="k-quants", **pins)
    assert found.bits_per_weight <= 5 and not any(t.startswith("IQ") for t in found.types.values())
    names = "blk.0.ffn_up", "blk.0.ffn_gate", "blk.2.attn_k", "output"
    assert [found.types[f"{name}.weight"] for name in names] == ["Q8_0", "Q8_0", "F16", "Q5_1"]


@pytest.mark.parametrize("only", [None, "Q4_K,Q6_K"])
def test_a_size_that_cannot_be_reached_is_refused_with_the_least_that_can(measured, only):
    model, options = measured[0], {"sensitivities": measured[1], "only_types": only}
    with pytest.raises(OptionError, match="cannot be made as small as 1bpw") as refusal:
        imatrix.plan(model, None, "1bpw", **options)
    least, bits = re.search(r"least is (\w+), or ([\d.]+)bpw", str(refusal.value)).groups()
    for size in (least, f"{bits}bpw"):
        assert imatrix.plan(model, None, size, **options).filled <= 1
    with pytest.raises(OptionError, match="cannot be made as small"):
        imatrix.plan(model, None, f"{float(bits) - 0.01:.2f}bpw", **options)


def test_a_size_above_the_models_own_gives_the_model_itself(measured, caplog):
    plan = imatrix.plan(measured[0], None, "1G", sensitivities=measured[1])
    assert plan.types == types(measured[0]) and "fills only" in caplog.text


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.dense, {"width": 96, "tied": True}),
        (models.moe, {"width": 64}),
        (models.mla, {"width": 64}),
    ],
)
def test_narrow_rows_tied_heads_and_experts_get_types_that_fit(
    peer, quick, tmp_path, make, options
):
    model = make(tmp_path / "model.gguf", weight_type="BF16", **options)
    result = imatrix.quantize(model, tmp_path / "out", size="7.5bpw", check=False, **quick)
    assert types(tmp_path / "out") == result.plan.types and not result.fallbacks
    assert 7.4 < result.bits_per_weight <= 7.5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "out"]
    (tmp_path / "recipe.txt").write_text(result.plan.text)
    peer.run(
        "quantize", "--tensor-type-file", tmp_path / "recipe.txt", model, tmp_path / "t", "Q4_0"
    )
    assert types(tmp_path / "t") == result.plan.types


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "big"}, "--size takes bytes such as 22G"),
        ({"only_types": "Q4_K_M"}, "--only-types takes"),
        ({"pure": True}, "--size takes no --pure"),
        ({"type": "Q4_0"}, "either a type or a size"),
        ({"type": "Q4_0", "size": None, "sensitivities": "s"}, "only for --size"),
        ({"fit_in": "1G"}, "one --size or one --fit-in"),
        ({"size": None, "fit_in": ["1G", "2G"]}, "one --size or one --fit-in"),
        ({"size": None, "fit_in": "4bpw"}, "--fit-in takes a size"),
        ({"fit_context": 4096}, "--fit-context is only for --fit-in"),
        ({"as_fast_as": "fast"}, "--as-fast-as takes a stock mixture"),
        ({"type": "Q4_0", "size": None, "as_fast_as": "Q4_0"}, "only for --size"),
        ({"dry_run": True}, "needs --sensitivities that exist"),
    ],
)
def test_what_cannot_work_is_refused_by_name(measured, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        imatrix.quantize(measured[0], tmp_path / "out", **{"size": "4bpw"} | options)
    assert not list(tmp_path.iterdir())


def test_models_that_cannot_be_measured_are_refused(minilm, measured, tmp_path):
    with pytest.raises(OptionError, match="does not predict the next token, which is what a plan"):
        imatrix.plan(minilm, tmp_path / "recipe", "9bpw")
    imatrix.quantize(measured[0], tmp_path / "small", "Q4_0")
    with pytest.raises(OptionError, match="already; use a BF16"):
        imatrix.plan(tmp_path / "small", tmp_path / "recipe", "3bpw")
    assert list(tmp_path.iterdir()) == [tmp_path / "small"]


def test_no_input_or_model_is_overwritten(measured, dense_model, tmp_path):
    model, file = measured
    for output in (model, file, dense_model):
        with pytest.raises(OutputError, match=r"also an input|would be lost"):
            imatrix.plan(model, output, "4bpw", sensitivities=file)
    for other in ("html", "sensitivities"):
        with pytest.raises(OutputError, match="two outputs"):
            imatrix.plan(model, tmp_path / "new", "4bpw", **{other: tmp_path / "new"})


def test_the_commands(cli, measured, matrix, show, tmp_path):
    given, page = (measured[0], "--size", "4bpw", "--sensitivities", measured[1]), tmp_path / "page"
    given += "--only-types", QUICK_TYPES
    done = cli("plan", *given, "-o", tmp_path / "recipe", "--html", page, "--json", check=True)
    found = json.loads(done.stdout)
    assert found["bytes"] == sum(tensor["bytes"] for tensor in found["tensors"])
    assert found["check"] is None and found["predicted_kld"] < found["stock"]["kld"]
    assert "was not checked" in cli("plan", *given, "-o", tmp_path / "recipe").stdout
    dry = json.loads(cli("quantize", *given, "--dry-run", "--json").stdout)
    assert (dry["bytes"], dry["outputs"]) == (found["bytes"], [])
    made = cli("quantize", *given, "--imatrix", matrix, "-o", tmp_path / "out").stdout
    assert "On held-out text" in made and "planned for 4bpw" in made
    assert "Predicted divergence, on text.txt only" in made and "Expected speed: about" in made
    assert cli("quantize", *given, "--type", "Q4_0", "--dry-run").returncode == 2

    shown = show(page.read_text("utf-8"))
    cells = test_page.on_hovering(shown, "Types")
    planned = types(tmp_path / "out")
    for kind in shown.locator("span.row").all_text_contents():
        for n in range(3):
            assert cells[f"{kind}, layer {n}"].split()[0] == planned[f"blk.{n}.{kind}.weight"]
    assert cells
    assert {"THIS PLAN", "Q4_K_M", "6bpw"} <= set(shown.locator(".label").all_text_contents())


def test_a_generator_gives_the_same_model_as_a_list(text_file, tmp_path):
    model = models.dense(tmp_path / "model.gguf", width=96, layers=1)
    texts = text_file.read_text("utf-8")[:2000].split(". ")
    options = {"size": "5bpw", "only_types": "legacy", "ctx_size": 64, "chunks": 3, "check": False}
    imatrix.quantize(model, tmp_path / "list.gguf", texts=texts, **options)
    imatrix.quantize(model, tmp_path / "generator.gguf", texts=iter(texts), **options)
    assert (tmp_path / "list.gguf").read_bytes() == (tmp_path / "generator.gguf").read_bytes()


def test_a_plan_for_refining_is_checked_like_with_like(measured, matrix, quick, tmp_path):
    """Refining only the planned model would give it a third less divergence than it has."""
    (model, file), output = measured, tmp_path / "plain.gguf"
    wish = {"size": "Q4_0", "sensitivities": file, "only_types": "Q4_0", **quick}
    refined = imatrix.quantize(model, tmp_path / "refined.gguf", refine=True, **wish).plan.check
    plain = imatrix.quantize(model, output, **wish).plan.check
    assert (refined.refined, plain.refined) == (True, False)
    assert refined.kld != plain.kld
    assert refined.kld / refined.stock_kld == pytest.approx(plain.kld / plain.stock_kld, rel=0.2)


def test_an_interrupted_run_does_not_refine_for_its_check_again(
    measured, quick, tmp_path, monkeypatch
):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    model, file = measured
    wish = {"size": "5bpw", "sensitivities": file, "refine": True, **quick}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("imatrix.workflows.quantize.quantize_all", interrupted)
        imatrix.quantize(model, tmp_path / "out", **wish)
    monkeypatch.setattr("imatrix.workflows.plan.compared", None)
    assert imatrix.quantize(model, tmp_path / "out", **wish).plan.check.refined
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
