"""A model that comes with MXFP4 or NVFP4 tensors has the same bytes of them in every file."""

import gguf
import pytest

import imatrix
from tests.support import random_models as models

SMALL = {"ctx_size": 32, "chunks": 2, "test_chunks": 1, "threads": 1}


def in_four_bits(folder, kind, pattern):
    whole = models.moe(folder / "whole.gguf", width=64, layers=2, experts=2, weight_type="F16")
    rules = {pattern: kind, ".": "F16"}
    imatrix.quantize(whole, folder / "Model.gguf", "Q8_0", tensor_type=rules)
    return folder / "Model.gguf"


def tensors_of(path, kind):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: each.data.tobytes() for each in tensors if each.tensor_type.name == kind}


def test_experts_stay_in_standard_refined_and_planned_files(tmp_path):
    model = in_four_bits(tmp_path, "MXFP4", "_exps")
    (config := tmp_path / "release.toml").write_text(
        '[[file]]\ntype = "Q8_0"\n[[file]]\ntype = "Q4_0"\nrefine = true\n[[file]]\nsize = "Q5_0"\n'
    )
    result = imatrix.release(model, tmp_path / "out", config=config, **SMALL)
    experts = tensors_of(model, "MXFP4")
    assert len(experts) == 6 and len(result.models) == 3
    foreseen = {file.name: file.bytes for file in result.schedule.files}
    for each in result.models:
        assert tensors_of(each.path, "MXFP4") == experts
        assert each.bytes < model.stat().st_size and each.kld < 0.1
        assert each.standard or each.label == "Q8_0"
    assert tensors_of(tmp_path / "out/Model-Q8_0.gguf", "Q8_0")
    real = (tmp_path / "out/Model-Q8_0.gguf").stat().st_size
    assert foreseen["Model-Q8_0.gguf"] == pytest.approx(real, abs=2000)
    assert "some tensors in MXFP4. The files keep those" in result.card.read_text()
    assert "MXFP4" not in result.settings.read_text()


def test_a_head_stays_too_unless_requantizing_is_allowed(tmp_path):
    def size(**options):
        result = imatrix.release(model, tmp_path / "out", "Q4_K_L", dry_run=True, **SMALL | options)
        return result.models[0].bytes

    model = in_four_bits(tmp_path, "NVFP4", r"^output\.")
    blocks = 512 * 64 // 64
    assert size(allow_requantize=True) - size() == blocks * (2 * 34 - 36)
