"""A release of a model that takes images, on texts with them and without."""

import base64
import json

import gguf
import numpy as np
import pytest

import imatrix
from tests.release.test_run import SMALL
from tests.support import projectors, random_models as models


def seer(folder, make_projector):
    """Beside a projector that has its name."""
    model = models.dense(folder / "Seer.gguf", layers=1, settings=projectors.vocabulary())
    path = make_projector(folder / "mmproj-Seer-F32.gguf")
    assert "general.name" not in gguf.GGUFReader(path).fields
    return model, path


@pytest.fixture
def records(tmp_path):
    lines = []
    for seed in range(8):
        image = base64.b64encode(projectors.png(seed=seed)).decode()
        lines.append(json.dumps({"image": image, "text": f"This is picture {seed}. " * 4}))
    (path := tmp_path / "pictures.jsonl").write_text("\n".join(lines))
    return path


def test_records_with_images_get_the_models_projector(tmp_path, records, caplog):
    model, projector = seer(tmp_path, projectors.tiling)
    options = SMALL | {"files": records, "test_files": records, "mmproj_types": "F32"}
    result = imatrix.release(model, tmp_path / "out", "Q4_0", refine=True, **options)
    assert "Leaving out images" not in caplog.text
    assert "mmproj =" not in result.settings.read_text("utf-8")
    assert "| 1 GiB |" in result.card.read_text("utf-8")

    how = {"files": records, "mmproj": projector, "ctx_size": 64, "chunks": 4, "threads": 1}
    name = "blk.0.attn_q.weight"
    expected = imatrix.collect(model, **how)
    assert np.allclose(
        imatrix.load(result.imatrix)[name].squares, expected[name].squares, rtol=0.01
    )
    [alone] = imatrix.evaluate(model, result.models[0].path, **how).models
    assert result.models[0].kld == pytest.approx(alone.kld)


def test_a_projector_that_cannot_be_fed_is_only_counted(tmp_path, records, caplog):
    model, _ = seer(tmp_path, projectors.looking_ahead)
    options = SMALL | {"chunks": 1, "test_chunks": 1, "mmproj_types": "F32"}
    result = imatrix.release(model, tmp_path / "out", "Q8_0", **options)
    assert "| 1 GiB |" in result.card.read_text("utf-8") and "cannot be used" not in caplog.text
    imatrix.release(model, tmp_path / "out", "Q8_0", files=records, dry_run=True, **options)
    assert "attend to later ones, which imatrix cannot do; only the words" in caplog.text
