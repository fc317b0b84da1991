"""Activations in a device's own memory give the sums that those in the host's give."""

import functools
import logging

import numpy as np
import pytest

import imatrix
import tests.support.rpc
from imatrix.errors import OptionError
from tests.pipeline import faulty
from tests.support.runs import distances

rpc_server = tests.support.rpc.rpc_server

PLACEMENTS = {
    "whole": {"device": "RPC0"},
    "partly": {"device": "RPC0", "n_gpu_layers": 2},
    "two devices": {"tensor_split": "1,2"},
    "experts on the CPU": {"device": "RPC0", "cpu_moe": True},
    "single tensors on the CPU": {"device": "RPC1", "override_tensor": "attn_(q|v)=CPU,_down=CPU"},
}


def collect(model, text, **options):
    return imatrix.collect(model, text, ctx_size=64, chunks=3, threads=1, matmul="ggml", **options)


@functools.cache
def on_the_cpu(model, text, **options):
    return collect(model, text, device="none", **options)


def assert_same(result, expected):
    assert list(result) == list(expected)
    for name, entry in expected.items():
        np.testing.assert_array_equal(result[name].counts, entry.counts, name)
        np.testing.assert_allclose(result[name].squares, entry.squares, 1e-5, err_msg=name)
        np.testing.assert_allclose(result[name].sums, entry.sums, 1e-5, 1e-4, err_msg=name)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", ["dense", "moe", "mla"])
def test_sums_do_not_depend_on_where_the_weights_lie(
    request,
    rpc_server,
    text_file,
    caplog,
    kind,
    placement,
):
    caplog.set_level(logging.INFO)
    model = request.getfixturevalue(f"{kind}_model")
    result = collect(model, text_file, rpc=rpc_server, **PLACEMENTS[placement])
    assert f"Offloading {2 if placement == 'partly' else 3} of 3 layers to RPC" in caplog.text
    assert_same(result, on_the_cpu(model, text_file))


def test_the_output_head_is_collected_on_a_device_too(rpc_server, dense_model, text_file):
    result = collect(dense_model, text_file, rpc=rpc_server, process_output=True)
    assert result["output.weight"].counts.tolist() == [3 * 64]
    assert_same(result, on_the_cpu(dense_model, text_file, process_output=True))


def test_default_options_use_a_device_and_agree_with_the_cpu(rpc_server, moe_model, text_file):
    result = imatrix.collect(
        moe_model, text_file, ctx_size=64, chunks=3, rpc=rpc_server, cpu_moe=True
    )
    for name, entry in on_the_cpu(moe_model, text_file).items():
        np.testing.assert_allclose(result[name].importance, entry.importance, 1e-2, err_msg=name)


def test_tensor_parallelism_is_refused_since_its_sums_would_be_wrong(
    rpc_server, dense_model, text_file
):
    with pytest.raises(OptionError, match="--split-mode tensor"):
        collect(dense_model, text_file, rpc=rpc_server, split_mode="tensor")


@pytest.mark.parametrize("fault", ["none", "mixing"])
def test_chunks_share_a_batch_only_where_that_changes_nothing(
    moe_model, text_file, monkeypatch, caplog, fault
):
    expected = on_the_cpu(moe_model, text_file)
    faulty.install(monkeypatch, fault)
    found = collect(moe_model, text_file, ubatch_size=128)
    assert ("A batch holds one chunk" in caplog.text) == (fault == "mixing")
    assert max(distances(found, expected)) < 1e-3


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_the_kernel_takes_several_chunks_in_a_batch(request, text_file, caplog, kind):
    model = request.getfixturevalue(f"{kind}_model")
    options = {"ctx_size": 64, "chunks": 4, "threads": 1, "matmul": "kernel"}
    wide, single = (imatrix.collect(model, text_file, ubatch_size=n, **options) for n in (256, 64))
    assert "A batch holds one chunk" not in caplog.text
    assert max(distances(wide, single)) < 1e-5  # In one cache, attention adds in another order.


def test_chunks_that_share_a_batch_take_one_graph(moe_model, text_file):
    options = {"ctx_size": 64, "chunks": 4, "threads": 1, "ubatch_size": 256, "filter": "0.attn_q"}
    [batch] = imatrix.activations(moe_model, text_file, **options)
    assert sorted(set(batch.chunk)) == [0, 1, 2, 3]


def test_a_long_chunk_is_computed_in_steps_with_the_same_sums(dense_model, text_file):
    options = {"ctx_size": 1100, "chunks": 1, "threads": 1, "matmul": "kernel"}
    stepped, whole = (
        imatrix.collect(dense_model, text_file, **options, **more)
        for more in ({}, {"ubatch_size": 1100})
    )
    assert stepped["blk.1.ffn_down.weight"].counts.tolist() == [1100]
    assert max(distances(stepped, whole)) < 1e-6
