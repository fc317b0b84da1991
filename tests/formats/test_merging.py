import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import imatrix
from imatrix.errors import FormatError, MismatchError, OptionError
from imatrix.formats.imatrices import load
from imatrix.formats.merge import merge
from imatrix.matrix import Imatrix
from imatrix.tools.compare import compare
from tests.support.imatrices import EXPERTS, K, Q, dat_bytes, entry, full, plain, written

MODEL = {"name": "A", "architecture": "llama", "fingerprint": "bf16", "lineage": "a"}
both_orders = pytest.mark.parametrize("order", [1, -1])


def ours(*names, **model):
    return plain(*names, metadata={"model": MODEL | model})


def shard(index, count, run="r"):
    return plain(Q, mean=index, metadata={"shard": {"index": index, "count": count, "run": run}})


@pytest.fixture(scope="module")
def runs(peer, mla_model, text_file, tmp_path_factory):
    """llama-imatrix's files for the two parts of a text, and for the whole."""
    folder = tmp_path_factory.mktemp("runs")
    options = {
        "first.gguf": ["--chunks", 2],
        "second.gguf": ["--chunks", 3, "--from-chunk", 2],
        "second.dat": ["--chunks", 3, "--from-chunk", 2, "--output-format", "dat"],
        "whole.gguf": ["--chunks", 5],
    }
    for name, more in options.items():
        peer.collect(mla_model, text_file, folder / name, "-c", 64, "-b", 64, "-t", 1, *more)
    return folder


def assert_same_sums(matrix, expected, rtol):
    assert matrix.keys() == expected.keys()
    for name, wanted in expected.items():
        assert matrix[name].counts.tolist() == wanted.counts.tolist()
        np.testing.assert_allclose(matrix[name].squares, wanted.squares, rtol=rtol)
        assert (matrix[name].sums is None) == (wanted.sums is None)
        if wanted.sums is not None:
            scale = np.abs(wanted.sums).max()
            np.testing.assert_allclose(matrix[name].sums, wanted.sums, atol=rtol * scale)


def test_runs_over_parts_merge_into_the_run_over_the_whole(runs):
    total = merge([runs / "first.gguf", runs / "second.gguf"])
    assert_same_sums(total, load(runs / "whole.gguf"), rtol=1e-5)
    assert (total.chunk_count, total.chunk_size) == (5, 64)


@both_orders
@pytest.mark.parametrize("second", ["second.gguf", "second.dat"])
def test_the_merge_equals_llama_imatrixs_own(runs, peer, tmp_path, second, order):
    files = [runs / "first.gguf", runs / second][::order]
    inputs = ",".join(map(str, files))
    peer.run("imatrix", "-m", "none", "-c", 64, "--in-file", inputs, "-o", tmp_path / "peer.gguf")
    assert_same_sums(merge(files), load(tmp_path / "peer.gguf"), rtol=2e-7)


@both_orders
def test_a_collected_file_merges_with_llama_imatrixs(runs, mla_model, text_file, order):
    options = {"ctx_size": 64, "chunks": 3, "from_chunk": 2, "matmul": "ggml", "threads": 1}
    total = merge([runs / "first.gguf", imatrix.collect(mla_model, text_file, **options)][::order])
    assert compare(total, runs / "whole.gguf").max_distance < 1e-4
    assert total["blk.1.attn_k_b.weight"].per_head


@both_orders
def test_an_expert_that_a_dat_file_never_saw_adds_nothing(tmp_path, order):
    legacy = written(tmp_path / "a.dat", dat_bytes([(EXPERTS, 2, [8, 8, 2, 2])]))
    modern = Imatrix({EXPERTS: entry([[1, 1], [5, 5]], [10, 3])}, chunk_size=10)
    total = merge([legacy, modern][::order])
    assert total[EXPERTS].counts.tolist() == [30, 3]
    np.testing.assert_allclose(total[EXPERTS].importance, [[3, 3], [5, 5]])


def test_a_dat_files_chunk_size_can_be_given(tmp_path):
    legacy = written(tmp_path / "a.dat", dat_bytes([(Q, 2, [4, 8])]))
    assert merge([legacy, plain(Q, chunk_size=5)], chunk_size=100)[Q].counts.tolist() == [210]


def test_weights_are_shares_whatever_the_number_of_tokens():
    code = Imatrix({EXPERTS: entry([[10], [10], [0]], [1, 5, 0], mean_x=[[1], [1], [0]])})
    chat = Imatrix({EXPERTS: entry([[20], [0], [0]], [999, 0, 0], mean_x=[[2], [0], [0]])})
    total = merge([code, chat], weights=[0.7, 0.3])[EXPERTS]
    np.testing.assert_allclose(total.importance, [[13], [10], [1]])
    np.testing.assert_allclose(total.sums, [[1300], [5], [0]])
    assert total.counts.tolist() == [1000, 5, 0]
    assert chat[EXPERTS].importance[0, 0] == 20


@settings(max_examples=50)
@given(
    st.lists(
        st.tuples(st.floats(0.01, 100), st.floats(2, 100), st.sampled_from([0, 1, 7, 10**6])),
        min_size=1,
        max_size=5,
    )
)
def test_a_weighted_merge_is_the_weighted_mean_of_the_files_that_saw_the_expert(files):
    matrices = [Imatrix({Q: entry([mean], count)}, chunk_count=1) for _, mean, count in files]
    total = merge(matrices, weights=[weight for weight, _, _ in files])
    seen = [(weight, mean) for weight, mean, count in files if count]
    expected = sum(w * mean for w, mean in seen) / sum(w for w, _ in seen) if seen else 1
    assert total[Q].importance[0, 0] == pytest.approx(expected, rel=1e-12)
    assert (total[Q].counts[0], total.chunk_count) == (sum(file[2] for file in files), len(files))


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [1, 0], [1, -1], [1, np.nan], [1, np.inf]])
def test_weights_that_make_no_sense_are_refused(weights, container):
    with pytest.raises(OptionError, match="weight"):
        merge(container([plain(Q), plain(Q)]), weights=weights)


@pytest.mark.parametrize("items", [[], "a.gguf", plain(Q)])
def test_merge_wants_a_list_of_inputs(items):
    with pytest.raises(OptionError):
        merge(items)


@pytest.mark.parametrize("weights", [None, [1] * 6])
def test_only_the_total_and_one_input_are_in_memory(tmp_path, weights):
    names, paths = [f"blk.{i}.w" for i in range(20)], [tmp_path / str(i) for i in range(6)]
    for mean, path in enumerate(paths):
        Imatrix(dict.fromkeys(names, entry(np.full(10_000, mean), 1))).save(path)
    tracemalloc.start()
    try:
        total = merge(paths, weights=weights)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * (20 * 10_000 * 8)
    finally:
        tracemalloc.stop()
    assert total[names[0]].importance == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("first", "second", "difference", "union_allows"),
    [
        (plain(Q), Imatrix({Q: entry([1, 2, 3], 1)}), f"{Q} has 3 columns, not 2", False),
        (ours(Q), ours(Q, architecture="gemma"), "is 'gemma', not 'llama'", False),
        (ours(Q), ours(Q, name="B"), "name is 'B', not 'A'", True),
        (ours(Q), ours(Q, lineage="b"), "other weights", True),
        (plain(Q), plain(Q, K), f"alone has {K}", True),
        (ours(Q, K), ours(Q), f"lacks {K}", True),
        (ours(Q, "blk.1.attn_q.weight"), plain(Q), "lacks blk.1.attn_q", True),
        (ours(Q, "blk.1.other.weight"), plain(Q), "lacks blk.1.other", True),
        (ours("enc.blk.0.attn_q.weight"), plain("output.weight"), "lacks enc.blk.0", True),
    ],
)
def test_files_of_different_models_are_refused(first, second, difference, union_allows):
    with pytest.raises(MismatchError, match=f"input 2 does not match input 1: .*{difference}"):
        merge([first, second])
    if union_allows:
        assert merge([first, second], union=True).keys() == first.keys() | second.keys()
    else:
        with pytest.raises(MismatchError, match=difference):
            merge([first, second], union=True)


def test_one_model_at_two_precisions_merges():
    assert merge([ours(Q), ours(Q, fingerprint="q8_0")])[Q].counts.tolist() == [20]


def test_our_file_merges_with_what_llama_imatrix_leaves_of_the_same_model():
    nextn = "blk.1.nextn.eh_proj.weight"
    mine = ours(Q, "cls.output.weight", "blk.0.few_rows.weight")
    mine.entries |= {nextn: entry([0, 0], 0), "blk.9.unused.weight": entry([0, 0], 0)}
    mine.metadata["neutral"] = ["blk.9.unused.weight", nextn]
    theirs = plain(Q, nextn, "output.weight", "blk.0.few_rows.weight (reshaped)", mean=7)
    for files in itertools.permutations([mine, theirs, mine]):
        total = merge(files)
        assert total[nextn].importance.tolist() == [[7, 3]]
        assert total.metadata["neutral"] == ["blk.9.unused.weight"]
        assert total.keys() == mine.keys() | theirs.keys()


@pytest.mark.parametrize("bad", [entry([np.nan, 1], 1), entry([1, 1], 1, mean_x=[np.inf, -np.inf])])
def test_values_that_are_not_finite_are_refused(bad):
    with pytest.raises(FormatError, match=f"input 2 has NaN or infinite values in {Q}"):
        merge([plain(Q), Imatrix({Q: bad})])


def test_the_same_data_given_twice_draws_a_warning(tmp_path, caplog):
    for name, mean in {"a": 2, "b": 5, "copy": 2}.items():
        plain(Q, mean=mean).save(tmp_path / name)
    merge([tmp_path / "a", tmp_path / "b", tmp_path / "copy"])
    (warning,) = caplog.messages
    assert f"copy holds the same data as {tmp_path / 'a'}" in warning


def test_datasets_stay_in_order_and_metadata_stays_true():
    first, second = full(), full()
    second.datasets = ["z.txt", "chat.jsonl", "a.txt"]
    first.metadata["settings"]["threads"] = 2
    second.metadata |= {"settings": {"matmul": "blas", "threads": 2}, "shard": None}
    total = merge([first, second])
    assert total.datasets == ["código.txt", "chat.jsonl", "z.txt", "a.txt"]
    assert total.metadata["settings"] == {"threads": 2}
    assert total.metadata["model"] == first.metadata["model"]
    assert not total.metadata.keys() & {"run", "shard"}
    assert first.metadata["settings"] == {"matmul": "ggml", "threads": 2}
    assert total[EXPERTS].guessed == [1]


def test_missing_shards_are_named_and_can_be_merged_in_later(tmp_path, caplog):
    merge([shard(1, 4), shard(3, 4)]).save(tmp_path / "half.gguf")
    assert "shards 2/4, 4/4 are missing" in caplog.text
    caplog.clear()
    total = merge([shard(4, 4), tmp_path / "half.gguf", shard(2, 4)])
    assert caplog.messages == []
    with pytest.raises(MismatchError, match="Shard 3/4 in input 2 repeats"):
        merge([total, shard(3, 4)])


def test_shards_are_refused_exactly_if_they_share_chunks():
    shards = [(index, count) for count in (2, 3, 4) for index in range(1, count + 1)]
    for (i, n), (j, m) in itertools.product(shards, repeat=2):
        if set(range(i - 1, 12, n)) & set(range(j - 1, 12, m)):
            with pytest.raises(MismatchError, match="give each shard once"):
                merge([shard(i, n), shard(j, m)])
        else:
            assert merge([shard(i, n), shard(j, m)])[Q].counts.tolist() == [20]


def test_shards_of_different_runs_are_kept_apart(caplog):
    merge([shard(1, 2), shard(1, 2, run="other"), shard(2, 2)])
    assert caplog.text.count("shard 2/2 is missing") == 1


def test_a_dat_file_weighs_the_same_by_path_or_loaded_and_in_every_order(tmp_path):
    first = written(tmp_path / "a.dat", dat_bytes([(EXPERTS, 2, [8, 8, 2, 2])]))
    second = written(tmp_path / "b.dat", dat_bytes([(EXPERTS, 1, [1, 1, 6, 6])]))
    new = Imatrix({EXPERTS: entry([[1, 1], [3, 3]], [2048, 2048])}, chunk_size=2048)
    for dats in ([first, second], [load(first), load(second)]):
        for order in itertools.permutations([new, *dats]):
            total = merge(order)[EXPERTS]  # In .dat, a mean of 1 marks an expert never seen.
            assert total.counts.tolist() == [3 * 2048, 2 * 2048]
            np.testing.assert_allclose(total.importance, [[3, 3], [4.5, 4.5]])
    assert merge([new, load(first, chunk_size=10)])[EXPERTS].counts.tolist() == [2068, 2048]
    assert merge([new, load(first)], chunk_size=10)[EXPERTS].counts.tolist() == [2068, 2048]


@both_orders
def test_settings_that_one_input_does_not_record_are_not_the_merges(order):
    recorded = plain(Q, metadata={"settings": {"ctx_size": 64}})
    inputs = [recorded, plain(Q, mean=5), recorded][::order]
    for some in (inputs, inputs[:2], inputs[1:]):
        assert imatrix.inspect(merge(some))["settings"] is None
    assert imatrix.inspect(merge([recorded, recorded]))["settings"] == {"ctx_size": 64}


def test_other_weights_at_the_same_precision_are_another_model():
    model, variant = (ours(Q, precision="bf16", weights=digest) for digest in "ab")
    quantized, older = ours(Q, precision="q8", weights="c"), ours(Q)
    for inputs in ([model, variant], [older, model, variant]):
        with pytest.raises(MismatchError, match="its model has other weights"):
            merge(inputs)
    assert merge([model, model, quantized, older])[Q].counts == 40
