"""What every released version left behind when it was killed goes on to its end."""

import shutil

import numpy as np
import pytest

from imatrix.formats.model import read_model
from tests.pipeline import killed
from tests.quantize.test_refine import weights
from tests.support.runs import assert_same, checkpoint_in

pytestmark = pytest.mark.parametrize("version", [1, 2, 3])


def unpacked(kind, version, folder):
    killed.prepare(folder)
    shutil.unpack_archive(killed.FOLDER / f"{kind}-{version}.zip", folder)
    return checkpoint_in(folder / "out.gguf.checkpoint")


@pytest.mark.parametrize("kind", ["collecting", "streaming"])
def test_collecting_resumes(kind, version, tmp_path):
    checkpoint = unpacked(kind, version, tmp_path)
    state = checkpoint.state
    saved = state.pending.stats if kind == "streaming" else state.total
    assert (state.total.taken, bool(state.pending)) == ((0, True) if state.pending else (2, False))
    resumed = killed.run(kind, tmp_path)
    assert resumed.chunk_count == 7 and not checkpoint.folder.exists()
    assert_same(resumed, killed.run(kind, tmp_path, "whole.gguf"), 2e-3)

    # The saved sums are used, not computed again: a change to them shows in the result.
    checkpoint = unpacked(kind, version, tmp_path)
    name = next(iter(saved.matrix))
    with np.load(checkpoint.folder / checkpoint.work.records["run"].facts["sums"]) as file:
        arrays = dict(file)
    if version < 3:
        arrays[f"{'pass' if state.pending else 'total'}.matrix.0.squares"] += 1000
        np.savez(checkpoint.folder / "state.npz", **arrays)
    else:
        saved.matrix[name].squares += 1000
        checkpoint.state = state
        checkpoint.save()
    changed = killed.run(kind, tmp_path)
    np.testing.assert_allclose(changed[name].squares - resumed[name].squares, 1000, 1e-6)


def test_refining_resumes(version, tmp_path):
    checkpoint = unpacked("refining", version, tmp_path)
    state = checkpoint.state
    part, output = checkpoint.folder / state.files["part 0"], tmp_path / "out.gguf"
    done, size = weights(part, state.notes["outcomes"]), part.stat().st_size
    result = killed.run("refining", tmp_path)
    assert 0 < len(done) < len(result.refinement.refined) == 8
    assert output.stat().st_size == size and not checkpoint.folder.exists()
    np.testing.assert_equal(weights(output, done), done)
    names = read_model(output).tensors
    source, refined = weights(tmp_path / "model.gguf", names), weights(output, names)
    for name in names:
        # Sixteen levels over ±2.4σ leave a normal weight an error of 0.09σ.
        assert np.linalg.norm(refined[name] - source[name]) < 0.15 * np.linalg.norm(source[name])
