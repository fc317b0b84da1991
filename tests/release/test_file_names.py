"""A release's names, as llama.cpp's own lookup and the Hub's own parser read them."""

import random

import pytest

from imatrix.ggml_types import DERIVED_TYPES, FILE_TYPES
from imatrix.options.plan import Size
from imatrix.options.recipe import Recipe
from imatrix.workflows.release import file_names
from imatrix.workflows.release.file_names import Wanted
from tests.support import llama_tools, mock_hub

TYPES = sorted({Recipe(name).type for name in (*FILE_TYPES, *DERIVED_TYPES)} - {"COPY"})
SIZES = ["5bpw", "4.5bpw", "0.5G", "5G", "360M", "300MB", "Q4_K_M", "Q2_K_S", "BF16"]


def everything(model):
    """Names for every type and for many sizes, each standard, refined and with its own pins."""
    prefix, draw, named = file_names.prefix(model), random.Random(0), {}
    qualities = [{"refined": a, "custom": b} for a in (False, True) for b in (False, True)]
    wanted = [Wanted(Recipe(kind), **how) for kind in TYPES for how in qualities]
    wanted += [Wanted(Recipe("Q8_0"), Size.of(size), **how) for size in SIZES for how in qualities]
    wanted += [Wanted(Recipe("Q4_K_M"), name=name) for name in ("small", "UD-Q4_K_XL", "my-best")]
    for each in sorted(wanted, key=lambda each: file_names.needs_label(each, prefix)):
        kind = draw.choice(["Q2_K_S", "Q4_K_M", "IQ4_NL"]) if each.size else each.label
        name = file_names.first_free(file_names.candidates(each, prefix, kind), (), named)
        named[name] = each, kind
    file_names.require_distinct(list(named))
    return named


def test_each_file_has_a_label_of_its_own_that_tells_the_truth():
    named = everything("gemma-3-qat-q4_0-unquantized")
    labels = llama_tools.hub_labels(list(named))
    assert len(set(labels.values()) - {None}) == len(named)
    for name, (wanted, kind) in named.items():
        assert file_names.hub_label(name) == labels[name]
        assert ("refined" in name.lower()) == wanted.refined
        assert ("planned" in name.lower()) == bool(wanted.size)
        if not wanted.name:
            assert labels[name].startswith((kind, DERIVED_TYPES.get(kind, kind)))
        if labels[name] in TYPES:
            assert (labels[name], wanted.size, wanted.qualities) == (kind, None, [])


@pytest.mark.parametrize("model", ["SmolLM2-360M", "gemma-qat-q4_0-unquantized", "Q8_0.mtp-x"])
def test_llama_cpp_finds_each_file_by_its_tag_and_by_its_label(model, tmp_path):
    (folder := tmp_path / "files").mkdir()
    interesting = ("Q4_0", "Q8_0", "Q4_K_M", "Q4_K_L", "Q2_K_S", "5bpw", "4.5bpw", "360M")
    everything_named = everything(model)
    for name in (*everything_named, file_names.imatrix_name(file_names.prefix(model))):
        (folder / name).write_text(name)
    names = [n for n, (w, _) in everything_named.items() if w.label in interesting and not w.custom]
    with mock_hub.serving(tmp_path / "hub") as hub:
        hub.preload("me/M", folder)
        environment = hub.environment(tmp_path / "home")
        for name in names:
            for word in {file_names.tag_of(name).upper(), file_names.hub_label(name)}:
                assert llama_tools.hf_lookup(f"me/M:{word}", environment)[0] == name, word
        assert llama_tools.hf_lookup("me/M:4.5bpw", environment)[0].endswith("-4_5bpw.gguf")
    tags = sorted(f"me/M:{file_names.tag_of(name).upper()}" for name in names)
    assert llama_tools.cache_list(environment) == tags


def test_a_file_keeps_its_label_when_another_of_that_type_joins_it():
    first, second = (Wanted(Recipe("Q8_0"), Size.of(size)) for size in ("4.5bpw", "4.6bpw"))
    kept = "M-Q4_K_M_plannedB-4_5bpw.gguf"
    assert file_names.first_free(file_names.candidates(first, "M", "Q4_K_M"), [kept], []) == kept
    name = file_names.first_free(file_names.candidates(second, "M", "Q4_K_M"), [], [kept])
    assert name == "M-Q4_K_M_planned-4_6bpw.gguf"
