import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

from imatrix.errors import OptionError, OutputError
from imatrix.formats.imatrices import load
from imatrix.matrix import Entry, Imatrix
from tests.support.imatrices import (
    EXPERTS,
    HEADS,
    Q,
    dat_bytes,
    entry,
    full,
    gguf_bytes,
    plain,
    text_value,
    written,
)


def test_a_file_with_metadata_of_version_1_opens_whole():
    matrix, expected = load(Path(__file__).with_name("version-1.gguf")), full()
    assert (matrix.chunk_count, matrix.chunk_size) == (2, 64)
    assert matrix.datasets == ["código.txt", "chat.jsonl"]
    assert matrix.metadata == expected.metadata
    assert matrix.neutral == {"cls.weight"}
    assert matrix.keys() == expected.keys()
    for name, wanted in expected.items():
        for field in ("squares", "sums", "counts", "per_head", "importance", "guessed"):
            assert np.array_equal(getattr(matrix[name], field), getattr(wanted, field))


def test_another_reader_sees_llama_cpps_layout(tmp_path):
    full().save(tmp_path / "a.gguf")
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    tensors = {tensor.name: tensor.data.tolist() for tensor in reader.tensors}
    assert tensors[Q + ".in_sum2"] == [[128, 256, 512]]
    assert tensors[Q + ".in_sum"] == [[64, -128, 0]]
    assert tensors[HEADS + ".in_sum2"] == [[128, 256, 384, 512]]
    assert tensors[HEADS + ".counts"] == [[128]]
    assert tensors[EXPERTS + ".in_sum2"][1] == [4, 6]
    assert tensors[EXPERTS + ".counts"] == [[100], [1], [28]]
    assert tensors["cls.weight.counts"] == [[0]]
    assert reader.fields["general.type"].contents() == "imatrix"
    for key, value in {"chunk_count": 2, "chunk_size": 64, "n_layer_nextn": 1}.items():
        field = reader.fields["imatrix." + key]
        assert (field.contents(), field.types) == (value, [gguf.GGUFValueType.UINT32])


def test_a_dat_file_holds_means_times_calls(tmp_path):
    entries = {Q: entry([1, 2], 129), EXPERTS: entry([[3, 4], [0, 0]], [64, 0])}
    Imatrix(entries, chunk_count=3, chunk_size=64, datasets=["a"]).save(tmp_path / "a.dat")
    expected = dat_bytes([(Q, 3, [3, 6]), (EXPERTS, 1, [3, 4, 1, 1])], (3, b"a"))
    assert (tmp_path / "a.dat").read_bytes() == expected


@pytest.mark.parametrize("trailer", [None, (3, b""), (3, b"C:\\caf\xe9.txt")])
@pytest.mark.parametrize(("calls", "means", "count"), [(2, [2, 4], 1024), (0, [4, 8], 512)])
def test_dat_values_are_divided_by_their_calls(tmp_path, trailer, calls, means, count):
    matrix = load(written(tmp_path / "a", dat_bytes([(Q, calls, [4, 8])], trailer)))
    assert matrix[Q].importance.tolist() == [means]
    assert matrix[Q].counts.tolist() == [count]
    assert (matrix.format, matrix.chunk_count) == ("dat", 3 if trailer else 0)


def test_a_neutral_entry_stays_neutral_in_a_dat_file(tmp_path):
    full().save(tmp_path / "a.dat")
    assert load(tmp_path / "a.dat").neutral == {"cls.weight"}


def test_counts_are_rounded_and_sums_without_a_count_ignored(tmp_path):
    tensors = {
        EXPERTS + ".in_sum2": [[6, 9], [np.nan, 5]],
        EXPERTS + ".counts": [[2.5], [0.4]],
        EXPERTS + ".stats": [np.nan] * 12,
    }
    loaded = load(written(tmp_path / "a", gguf_bytes(tensors)))[EXPERTS]
    assert loaded.counts.tolist() == [3, 0]
    assert loaded.squares.tolist() == [[6, 9], [0, 0]]


def test_an_older_builds_count_per_head_is_not_taken_for_experts(tmp_path):
    tensors = {}
    for name in (HEADS, EXPERTS):
        tensors |= {name + ".in_sum2": [[1, 2], [3, 4]], name + ".counts": [[8], [8]]}
    matrix = load(written(tmp_path / "a", gguf_bytes(tensors)))
    assert matrix[HEADS].per_head and matrix[EXPERTS].has_experts


@pytest.mark.parametrize("name", ["a.gguf", "a.dat"])
def test_nan_infinity_and_zeros_survive_so_that_they_can_be_named(tmp_path, name):
    values = [[np.nan, np.inf, 0, -1]]
    Imatrix({Q: entry(values, 4)}).save(tmp_path / name)
    assert np.array_equal(load(tmp_path / name)[Q].importance, values, equal_nan=True)


def test_faulty_standard_keys_are_noted_and_the_sums_kept(tmp_path):
    keys = {"imatrix.datasets": None, "imatrix.chunk_size": text_value("128")}
    matrix = load(written(tmp_path / "a", gguf_bytes(keys=keys)))
    assert matrix.flaws == ["imatrix.datasets is missing", "imatrix.chunk_size is not a uint32"]
    assert matrix[Q].importance.tolist() == [[2, 4]]


@settings(max_examples=30)
@given(
    means=arrays(
        float, st.tuples(st.integers(1, 4), st.integers(1, 9)), elements=st.floats(1, 1e9)
    ),
    counts=st.lists(st.integers(0, 10**9), min_size=4, max_size=4),
    name=st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=13),
    suffix=st.sampled_from(["gguf", "dat"]),
)
def test_importances_survive_a_file(tmp_path_factory, means, counts, name, suffix):
    path = tmp_path_factory.mktemp("round-trip") / f"a.{suffix}"
    counts = np.array(counts[: len(means)])
    Imatrix({name: entry(means, counts)}, chunk_size=512).save(path)
    expected = np.where(counts[:, None] > 0, means, 1)
    np.testing.assert_allclose(load(path)[name].importance.ravel(), expected.ravel(), rtol=2e-7)


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_the_same_matrix_gives_the_same_bytes_in_any_order(tmp_path, suffix):
    first, second = full(), full()
    second.entries = dict(reversed(second.entries.items()))
    second.metadata = dict(reversed(second.metadata.items()))
    first.save(a := tmp_path / f"a.{suffix}")
    second.save(b := tmp_path / f"b.{suffix}")
    assert a.read_bytes() == b.read_bytes()


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [("a.dat", None, "dat"), ("A.DAT", None, "dat"), ("a.imatrix", None, "gguf"),
     ("a.dat", "gguf", "gguf"), ("a.gguf", "dat", "dat")],
)  # fmt: skip
def test_the_suffix_decides_the_format_unless_one_is_asked_for(tmp_path, name, asked, expected):
    plain(Q).save(tmp_path / name, asked)
    assert (tmp_path / name).read_bytes().startswith(b"GGUF") == (expected == "gguf")
    assert load(tmp_path / name).format == expected


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(OptionError, match="gguf or dat"):
        plain(Q).save(tmp_path / "a", "json")


def test_datasets_are_saved_without_their_folders(tmp_path):
    plain(Q, datasets=["/home/a/x.txt", "C:\\Users\\a\\y.txt", "z/", "\udce9"]).save(tmp_path / "a")
    assert load(tmp_path / "a").datasets == ["x.txt", "y.txt", "z", "?"]


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (Imatrix(), "no entries"),
        (plain("é" * 28), "over 55 bytes"),
        (plain("a\0b"), "not a tensor's name"),
        (plain(Q, mean=1e38), "too large for float32"),
        (plain(Q, chunk_count=1 << 32), "not a uint32"),
        (plain(Q, metadata={"a": object()}), "not JSON serializable"),
        (plain(Q, metadata={"shard": {"index": 3, "count": 2, "run": ""}}), "'shard' is malformed"),
        (Imatrix({Q: Entry([[1]], None, [-1])}), "negative count"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(tmp_path, matrix, cause):
    old = gguf_bytes()
    path = written(tmp_path / "a.gguf", old)
    with pytest.raises(OutputError, match=f"a.gguf cannot hold this imatrix: .*{cause}"):
        matrix.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_llama_cpp_loads_the_longest_name_and_a_file_without_datasets(tmp_path, peer):
    plain("n" * 55).save(ours := tmp_path / "a.gguf")
    peer.run("imatrix", "-m", "none", "--in-file", ours, "-o", tmp_path / "b.gguf")
    assert load(tmp_path / "b.gguf")["n" * 55].importance.tolist() == [[2, 3]]


def test_reading_imports_neither_the_gguf_package_nor_the_engine():
    script = (
        "import sys, imatrix.formats.model, imatrix.formats.imatrices as files;"
        "files.load(sys.argv[1]); print(sys.modules.keys() & {'gguf', 'llama_cpp'})"
    )
    command = [sys.executable, "-c", script, Path(__file__).with_name("version-1.gguf")]
    assert subprocess.check_output(command, text=True).strip() == "set()"
