import re
import shutil

import gguf
import pytest

from imatrix.errors import ModelError
from imatrix.formats.model import read_model
from imatrix.ggml_types import BLOCKS
from tests.support import random_models as models
from tests.support.imatrices import dat_bytes, gguf_bytes, written


@pytest.fixture(scope="module")
def split(peer, dense_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    peer.run("split", "--split-max-tensors", 8, dense_model, folder / "m")
    return folder


@pytest.fixture
def parts(split, tmp_path):
    return sorted(shutil.copytree(split, tmp_path / "parts").iterdir())


def test_the_header_agrees_with_the_gguf_package(mla_model):
    header, reader = read_model(mla_model), gguf.GGUFReader(mla_model)
    assert [(t.name, t.shape, t.type, t.offset, t.nbytes) for t in header.tensors.values()] == [
        (t.name, (*t.shape, 1, 1, 1)[:4], t.tensor_type, t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    assert header.architecture == "deepseek2"
    assert header.metadata["deepseek2.expert_count"] == 4
    tokens = "tokenizer.ggml.tokens"
    assert header.array_lengths[tokens] == len(reader.fields[tokens].data)


def test_block_sizes_agree_with_the_gguf_package():
    theirs = dict(gguf.GGML_QUANT_SIZES)
    del theirs[gguf.GGMLQuantizationType.Q8_1]  # In no file, and the package's size is outdated.
    assert {kind: BLOCKS[kind] for kind in theirs} == theirs


def test_the_weights_needing_entries_are_those_that_the_quantizer_converts(peer, mla_model):
    log = peer.run("quantize", "--dry-run", "--pure", mla_model, "Q8_0")
    converted = set(re.findall(r"\] +(\S+) +- \[.*->", log.stdout + log.stderr))
    spared = {"token_embd.weight", "output.weight"}
    assert set(read_model(mla_model).needing_entries()) == converted - spared


def test_the_head_is_the_embeddings_where_they_are_tied(dense_model, smollm2):
    assert read_model(dense_model).head_names == ("output.weight",)
    assert read_model(smollm2).head_names == ("token_embd.weight",)


def test_another_precision_changes_the_fingerprint_but_not_the_lineage(peer, dense_model, tmp_path):
    peer.run("quantize", dense_model, tmp_path / "q8.gguf", "Q8_0")
    exact, rounded = read_model(dense_model), read_model(tmp_path / "q8.gguf")
    assert exact.fingerprint != rounded.fingerprint
    assert exact.lineage == rounded.lineage


def test_other_weights_change_both_digests(dense_model, tmp_path):
    header = read_model(dense_model)
    data = bytearray(dense_model.read_bytes())
    norm = header.tensors["blk.0.attn_norm.weight"]
    data[norm.offset + norm.nbytes // 2] ^= 1
    other = read_model(written(tmp_path / "other.gguf", data))
    assert other.fingerprint != header.fingerprint and other.lineage != header.lineage


def test_a_split_model_is_the_same_model(parts, dense_model):
    header, whole = read_model(parts[0]), read_model(dense_model)
    assert header.paths == tuple(parts) and len(parts) == 3
    assert (header.identity(), header.nbytes) == (whole.identity(), whole.nbytes)


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    with pytest.raises(ModelError, match=f"{parts[1].name} is missing"):
        read_model(parts[0])


def test_a_later_part_points_to_the_first(parts):
    with pytest.raises(ModelError, match=f"part 2 of 3; give the first part, {parts[0].name}"):
        read_model(parts[1])


def test_a_part_under_anothers_name_is_refused(parts):
    shutil.copy(parts[2], parts[1])
    with pytest.raises(ModelError, match="is not part 2"):
        read_model(parts[0])


def test_a_renamed_first_part_is_explained(parts):
    with pytest.raises(ModelError, match="call it NAME-00001-of-00003"):
        read_model(parts[0].rename(parts[0].with_name("model.gguf")))


@pytest.mark.parametrize("length", [10, 2000, -100])
def test_a_cut_off_model_is_refused(dense_model, tmp_path, length):
    with pytest.raises(ModelError, match="is cut off"):
        read_model(written(tmp_path / "cut.gguf", dense_model.read_bytes()[:length]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gguf_bytes(), "is an imatrix, not a model"),
        (gguf_bytes(keys={"general.type": None}), "no architecture"),
        (dat_bytes(), "not a GGUF model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_something_else_in_place_of_a_model_is_named(tmp_path, data, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(written(tmp_path / "model.gguf", data))


def test_a_change_to_any_one_tensor_changes_the_fingerprint(tmp_path):
    path = models.dense(tmp_path / "deep.gguf", layers=8, weight_type="F16")
    header, seen = read_model(path), {read_model(path).fingerprint}
    for tensor in header.tensors.values():
        with path.open("r+b") as file:
            file.seek(tensor.offset)
            file.write(bytes(tensor.nbytes))
        seen.add(read_model(path).fingerprint)
    assert len(seen) == len(header.tensors) + 1 > 64
