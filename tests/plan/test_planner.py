import dataclasses
import random

import gguf
import numpy as np
import pytest

import imatrix
from imatrix import families
from imatrix.formats import sensitivities
from imatrix.formats.model import read_model
from imatrix.options.plan import PlanOptions, Size
from imatrix.options.recipe import Recipe
from imatrix.options.run import RunOptions
from imatrix.stages.allocate.planner import Planner
from imatrix.store.keys import Key
from imatrix.workflows.batch import Request, quantize_all
from tests.plan.test_run import QUICK_TYPES, followed, types
from tests.quantize.test_refine import contents
from tests.support import random_models as models
from tests.support.runs import with_other_costs

OPTIONS = RunOptions(threads=1)
NARROW = {"width": 128, "weight_type": "BF16"}  # As in SmolLM2, only ffn_down has rows of 256.


@pytest.fixture(scope="module")
def narrow(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("narrow")
    model = models.dense(folder / "model.gguf", **NARROW)
    options = quick | {"chunks": 2, "check": False}
    imatrix.plan(model, None, "5bpw", sensitivities=folder / "s.json", **options)
    return model, folder / "s.json"


def loaded(file, header):
    return sensitivities.load(file, header, Key("", header.fingerprint), [])


def planner_of(model, file, *sizes):
    header = read_model(model)
    planner = Planner(header, Recipe("Q4_0"), families.ALL, list(map(Size.of, sizes)), OPTIONS)
    return planner, loaded(file, header)


def label(path):
    number = gguf.GGUFReader(path).fields["general.file_type"].contents()
    return gguf.LlamaFileType(number).name.removeprefix("MOSTLY_")


def bits(kind):
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return 8 * nbytes / values


@pytest.mark.parametrize(("size", "head"), [("4.5bpw", True), ("4.5bpw", False), ("Q2_K", False)])
def test_a_file_whose_rows_fall_back_calls_itself_what_it_holds(
    narrow, peer, peer_imatrix, tmp_path, size, head
):
    model, file = narrow
    matrix = peer_imatrix(model, "--process-output") if head else peer_imatrix(model)
    wish = {"size": size, "sensitivities": file, "only_types": "IQ4_NL,Q3_K,Q4_K,Q8_0"}
    plan = imatrix.quantize(model, tmp_path / "ours", imatrix=matrix, check=False, **wish).plan
    (tmp_path / "recipe").write_text(plan.text)
    theirs = followed(peer, model, matrix, tmp_path / "recipe", plan.type)
    tensors = gguf.GGUFReader(theirs).tensors
    in_iq4_nl = sum(t.n_elements for t in tensors if t.tensor_type.name == "IQ4_NL")
    assert in_iq4_nl > 0.6 * sum(t.n_elements for t in tensors)
    assert label(tmp_path / "ours") == label(theirs) == plan.type == "IQ4_NL"
    np.testing.assert_equal(contents(tmp_path / "ours"), contents(theirs))


@pytest.mark.parametrize("fixture", ["narrow", "measured"])
def test_the_type_has_about_the_files_bits_at_every_size(request, fixture):
    planner, measured = planner_of(*request.getfixturevalue(fixture))
    for tenths in range(42 if fixture == "narrow" else 20, 90, 3):
        plan = planner.plan(Size.of(f"{tenths / 10}bpw"), measured, False)
        named = bits(plan.type.replace("_K_M", "_K"))
        assert 1 / 1.16 < named / plan.bits_per_weight < 1.16


def test_a_file_that_is_hardly_quantized_says_so(narrow, peer, peer_imatrix, cli, tmp_path):
    (model, file), matrix = narrow, peer_imatrix(narrow[0])
    wish = {"size": "15bpw", "sensitivities": file, "check": False}
    imatrix.quantize(model, tmp_path / "ours", imatrix=matrix, **wish)
    recipe = tmp_path / "recipe"
    said = cli("plan", model, "--size", "15bpw", "--sensitivities", file, "-o", recipe).stdout
    override = "--override-kv", "general.file_type=int:32"
    assert "the type Q8_0" in said and " ".join(override) in said
    rules = "--imatrix", matrix, "--tensor-type-file", recipe
    peer.run("quantize", *override, *rules, model, tmp_path / "theirs", "Q8_0")
    assert label(tmp_path / "ours") == label(tmp_path / "theirs") == "BF16"
    assert "Q8_0" in types(tmp_path / "ours").values()
    np.testing.assert_equal(contents(tmp_path / "ours"), contents(tmp_path / "theirs"))


def test_no_plan_is_held_against_a_mixture_that_falls_back(narrow):
    planner, measured = planner_of(*narrow)
    with_blocks_of_32 = {"Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"}
    assert {each.name for each in planner.ladder(measured)} == with_blocks_of_32
    assert planner.plan(Size.of("4.3bpw"), measured, False).stock.name in ("Q4_0", "IQ4_NL")


def test_the_mixture_to_beat_is_the_best_that_fits_and_not_the_largest(measured):
    planner, found = planner_of(*measured)
    favouring = {
        name: {kind: cost if kind in ("IQ4_XS", "Q6_K") else 1.0 for kind, cost in row.items()}
        for name, row in found.standard.items()
    }
    found = dataclasses.replace(found, standard=favouring)
    assert planner.plan(Size.of("5.5bpw"), found, False).stock.name == "IQ4_XS"
    assert planner.plan(Size.of("4bpw"), found, False).stock.file_bytes < (
        planner.mixtures["IQ4_XS"].nbytes
    )


def test_a_tensor_that_no_text_reaches_gets_an_allowed_type_of_usual_bits(measured, tmp_path):
    model, file = measured

    def forget_one(content):
        for table in ("standard", "refined"):
            del content[table]["blk.2.ffn_down.weight"]

    without = with_other_costs(file, tmp_path / "without.json", forget_one)
    for size, only, expected in [
        ("4.5bpw", "K-quants", ("Q3_K", "Q4_K", "Q5_K")),
        ("1.9bpw", None, ("Q2_K",)),  # The smaller types need an imatrix entry.
    ]:
        plan = imatrix.plan(model, None, size, sensitivities=without, only_types=only)
        assert plan.types["blk.2.ffn_down.weight"] in expected


@pytest.mark.parametrize("seed", range(8))
def test_the_files_together_are_never_larger_than_the_size(
    narrow, peer, peer_imatrix, tmp_path, seed
):
    draw = random.Random(seed)
    alignment = draw.choice([8, 32, 4096])
    model = models.dense(tmp_path / "m.gguf", settings={"custom_alignment": alignment}, **NARROW)
    pins = {"override_kv": {f"{n}".ljust(127, "k"): "é" * 63 for n in range(draw.choice([0, 20]))}}
    if seed % 4 == 1:
        pins["split_max_size"] = draw.choice([1, 9000, 30_000])
    if seed % 4 == 2:
        peer.run("split", "--split-max-tensors", 1, narrow[0], tmp_path / "part")
        model, pins["keep_split"] = min(tmp_path.glob("part-*")), True

    names = [f"{n}".ljust(200, "n") for n in range(draw.choice([1, 30, 120]))]
    sources = [{"name": name, "content": [f"1:{n:016}" for n in range(8)]} for name in names]
    entries = dict(imatrix.load(peer_imatrix(narrow[0])))
    matrix = imatrix.Imatrix(entries, chunk_count=8, chunk_size=128, datasets=names)
    matrix.metadata["sources"] = sources
    imatrix.save(matrix, file := tmp_path / f"{'i' * 200}.gguf")

    header, size = (
        read_model(model),
        Size.of(draw.choice([draw.randrange(420_000, 480_000), "Q5_0"])),
    )
    allowed, recipe = PlanOptions(only_types=QUICK_TYPES).only_types, Recipe("Q4_0", **pins)
    if size.mixture and len(names) > 30:
        size = Size.of("Q8_0")  # The names alone would take what Q5_0 has over the smallest plan.
    planner = Planner(header, recipe, allowed, [size], OPTIONS, sources=len(names))
    plan = planner.plan(size, loaded(narrow[1], read_model(narrow[0])), False)
    request = Request(plan.recipe, tmp_path / "out.gguf", plan.keys)
    quantize_all(header, [request], OPTIONS, imatrix=file)
    limit = size.file_bytes
    if size.mixture:
        peer.run("quantize", "--imatrix", file, narrow[0], tmp_path / "stock", size.mixture)
        limit = (tmp_path / "stock").stat().st_size
    taken = sum(path.stat().st_size for path in tmp_path.glob("out*"))
    assert taken <= min(limit, plan.file_bytes)
    assert size.mixture or plan.file_bytes <= limit


@pytest.mark.parametrize("refine", [False, True])
def test_thirty_texts_fit_in_the_size_whatever_they_are_called(narrow, text_file, tmp_path, refine):
    texts = [tmp_path / f"{n}{'x' * 150}.txt" for n in range(30)]
    for number, path in enumerate(texts):
        path.write_text(text_file.read_text("utf-8")[100 * number :][:100], "utf-8")
    wish = {"size": 300_000, "sensitivities": narrow[1], "only_types": QUICK_TYPES, "check": False}
    options = {"files": texts, "ctx_size": 64, "threads": 1, "refine": refine}
    result = imatrix.quantize(narrow[0], tmp_path / "out", **wish, **options)
    assert "quantize.imatrix.dataset.29" in gguf.GGUFReader(tmp_path / "out").fields
    assert (tmp_path / "out").stat().st_size <= result.plan.file_bytes <= 300_000


def test_a_limit_for_parts_that_is_far_above_the_size_changes_nothing(narrow):
    wish = {"size": 300_000, "sensitivities": narrow[1], "dry_run": True}
    whole, limited = (
        imatrix.quantize(narrow[0], None, split_max_size=limit, **wish).plan
        for limit in (None, "48G")
    )
    assert (whole.types, whole.file_bytes) == (limited.types, limited.file_bytes)
