"""release-1.zip holds a real release of a tiny model, with a state of version 1."""

import json
import zipfile
from pathlib import Path

import pytest

from imatrix.errors import FormatError
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.releasing.inventory import Inventory


@pytest.fixture
def folder(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("release-1.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_a_release_of_version_1_is_still_known(folder):
    inventory = Inventory(folder)
    names = ["README.md", "Tiny-Q4_0.gguf", "Tiny-divergence.svg", "Tiny-imatrix.gguf"]
    assert inventory.leftovers([]) == names and all(map(inventory.is_ours, names))
    score = Score.from_json(inventory.records["Tiny score Q4_0"].facts)
    assert score.bytes == (folder / "Tiny-Q4_0.gguf").stat().st_size
    assert f"| {score.kld:.4g} ± " in (folder / "README.md").read_text("utf-8")
    assert Evaluation.from_json(inventory.records["Tiny base"].facts).chunk_size == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2, .* upgrade imatrix"),
        ({"format": "other"}, "damaged, or another program's"),
        ({"steps": []}, "damaged"),
        ({"steps": {"s": {"inputs": "", "files": {"../x": ""}, "facts": {}}}}, "outside the"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(folder, change, message):
    path = folder / ".imatrix/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(FormatError, match=message):
        Inventory(folder)
