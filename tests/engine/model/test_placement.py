import gguf
import pytest

import tests.support.rpc
from imatrix.errors import EngineError, OptionError
from tests.support import random_models as models
from tests.support.rpc import inspector, layer_devices, mebibytes, serving

rpc_server = tests.support.rpc.rpc_server

MIB = 2**20


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return models.moe(tmp_path_factory.mktemp("model") / "deep.gguf", layers=6, experts=4)


@pytest.fixture(scope="module")
def engine(rpc_server):
    with inspector() as remote:
        remote.call(lambda it: it.free({"rpc": rpc_server}))  # The devices stay known from here on.
        yield remote


@pytest.fixture(scope="module")
def cpu_engine():
    with inspector() as remote:
        yield remote


def place(engine, path, size=64, **options):
    """The placement, and the log of really loading the model that way."""
    placement = engine.call(lambda it: it.resolve(path, options, size))
    return placement, engine.call(lambda it: it.log(path, placement.options.given(), size))


def leaving(engine, *budgets):
    """The fit_target that leaves each device so many MiB."""
    free = engine.call(lambda it: it.free({}))
    return [free[f"RPC{index}"] / MIB - budget for index, budget in enumerate(budgets)]


def weights(path, wanted):
    tensors = gguf.GGUFReader(path).tensors
    return sum(tensor.n_bytes for tensor in tensors if wanted(tensor.name)) / MIB


def test_a_model_that_fits_is_offloaded_whole_and_the_note_says_where(engine, deep_model):
    placement, log = place(engine, deep_model, device="RPC1")
    assert placement.offloading
    assert layer_devices(log) == ["RPC1"] * 7
    assert placement.notes[0].startswith("Offloading 7 of 7 layers to RPC1 (127.0.0.1:")


@pytest.mark.parametrize(("budget", "size"), [(8, 64), (15, 64), (22, 64), (22, 512), (26, 1024)])
def test_the_default_is_the_most_layers_that_fit(engine, tmp_path, budget, size):
    deep_model = models.dense(tmp_path / "dense.gguf", layers=12)
    options = {"device": "RPC0", "fit_target": leaving(engine, budget)}
    placement, log = place(engine, deep_model, size, **options)
    layers = placement.options.n_gpu_layers
    assert 0 < layers < 13
    assert "as many as fit" in placement.notes[0]
    _, one_more = place(engine, deep_model, size, device="RPC0", n_gpu_layers=layers + 1)
    assert mebibytes(log, "RPC0") <= budget < mebibytes(one_more, "RPC0")


@pytest.mark.parametrize("budget", [8, 15, 22])
def test_dense_weights_come_first_and_then_the_most_experts_that_fit(engine, deep_model, budget):
    placement, log = place(engine, deep_model, device="RPC0", fit_target=leaving(engine, budget))
    kept = placement.options.n_cpu_moe
    assert placement.options.n_gpu_layers == 7 and 0 < kept <= 6
    _, more = place(engine, deep_model, device="RPC0", n_gpu_layers=7, n_cpu_moe=kept - 1)
    assert mebibytes(log, "RPC0") <= budget < mebibytes(more, "RPC0")


def test_no_room_is_kept_for_logits_that_are_never_computed(engine, tmp_path):
    model = models.dense(tmp_path / "wide.gguf", vocabulary_size=8192, tied=True)
    options = {"device": "RPC0", "fit_target": leaving(engine, 27)}
    placement = engine.call(lambda it: it.resolve(model, options, 512, head=False, summing=True))
    assert placement.options.n_gpu_layers == 3


def test_room_is_kept_for_the_logits_of_a_large_vocabulary(engine, tmp_path):
    model = models.dense(tmp_path / "wide.gguf", vocabulary_size=8192, tied=True)
    # All weights take 13 MiB, but 16 of logits and 8 of head leave no room for a block of 2.5.
    options = {"device": "RPC0", "fit_target": leaving(engine, 27)}
    placement, log = place(engine, model, 512, **options)
    assert placement.options.n_gpu_layers == 1
    assert 24 <= mebibytes(log, "RPC0") <= 27


def test_unequal_devices_each_stay_within_their_room(engine, deep_model):
    placement, log = place(engine, deep_model, fit_target=leaving(engine, 7, 15))
    assert placement.options.n_gpu_layers >= 4
    assert 0 < mebibytes(log, "RPC0", "model") < mebibytes(log, "RPC0") <= 7
    assert 7 < mebibytes(log, "RPC1") <= 15


def test_experts_kept_on_the_cpu_make_room_for_every_layer(engine, deep_model):
    options = {"device": "RPC0", "fit_target": leaving(engine, 8), "cpu_moe": True}
    placement, log = place(engine, deep_model, **options)
    assert placement.options.n_gpu_layers == 7
    assert mebibytes(log, "RPC0") <= 8


def test_the_parts_of_a_split_model_all_count(engine, deep_model, peer, tmp_path):
    peer.run("split", "--split-max-tensors", 30, deep_model, tmp_path / "part")
    options = {"device": "RPC0", "fit_target": leaving(engine, 15)}
    whole, _ = place(engine, deep_model, **options)
    split, _ = place(engine, min(tmp_path.glob("part-*")), **options)
    assert split.options.n_cpu_moe == whole.options.n_cpu_moe > 0


def test_room_is_kept_for_a_draft(engine, deep_model, dense_model):
    options = {"device": "RPC0", "fit_target": leaving(engine, 22)}
    placement = engine.call(lambda it: it.resolve(deep_model, options, draft=str(dense_model)))
    log = engine.call(lambda it: it.log(deep_model, placement.options.given()))
    assert 0 < mebibytes(log, "RPC0") <= 22 - weights(dense_model, bool)


def test_a_full_device_is_left_alone(engine, deep_model):
    placement, log = place(engine, deep_model, fit_target=leaving(engine, 0, 0))
    assert not placement.offloading
    assert "too little is free on RPC0" in placement.notes[0]
    assert "RPC" not in log


def test_without_layers_a_device_takes_part_only_if_it_has_work(engine, deep_model, rpc_server):
    idle, _ = place(engine, deep_model, n_gpu_layers=0)
    assert (idle.offloading, idle.notes) == (False, ())
    rule = f"attn_q=RPC0[{rpc_server}]"
    busy, log = place(engine, deep_model, n_gpu_layers=0, override_tensor=rule)
    assert busy.offloading
    assert mebibytes(log, "RPC0", "model") == 1.5  # Six matrices of 256 × 256 floats.


def test_a_placement_stays_the_same_when_free_memory_changes(engine, deep_model):
    first, _ = place(engine, deep_model, fit_target=leaving(engine, 7, 15))
    again, _ = place(engine, deep_model, **first.options.given() | {"fit_target": 0})
    assert again.options.n_gpu_layers == first.options.n_gpu_layers
    assert again.options.tensor_split == first.options.tensor_split


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"n_gpu_layers": 3, "device": "RPC0"}, "CCCC000"),
        ({"n_gpu_layers": "99", "device": "RPC0", "fit_target": 1e9}, "0000000"),
        ({"n_gpu_layers": "all", "device": "RPC0", "fit_target": 1e9}, "0000000"),
        ({"n_gpu_layers": 0}, "CCCCCCC"),
        ({"device": "none", "n_gpu_layers": 99}, "CCCCCCC"),
        ({}, "0000111"),
        ({"device": "RPC1,RPC0"}, "1111000"),
        ({"tensor_split": "1,4"}, "0011111"),
        ({"tensor_split": "1"}, "0000000"),
        ({"split_mode": "none", "main_gpu": 1}, "1111111"),
        ({"split_mode": "none", "main_gpu": -1}, "CCCCCCC"),
    ],
)
def test_layers_go_where_the_options_say(engine, deep_model, options, expected):
    _, log = place(engine, deep_model, **options)
    assert layer_devices(log) == ["CPU" if mark == "C" else f"RPC{mark}" for mark in expected]


@pytest.mark.parametrize(
    ("options", "stays"),
    [
        ({"cpu_moe": True}, lambda name: "_exps" in name),
        ({"n_cpu_moe": 2}, lambda name: "_exps" in name and name[:6] in ("blk.0.", "blk.1.")),
        (
            {"override_tensor": r"attn_q=CPU,blk\.[3]{1,2}\.=CPU"},
            lambda name: "attn_q" in name or name.startswith("blk.3."),
        ),
    ],
)
def test_the_named_weights_stay_on_the_cpu(engine, deep_model, options, stays):
    _, log = place(engine, deep_model, device="RPC0", **options)
    expected = weights(deep_model, lambda name: "token_embd" not in name and not stays(name))
    assert mebibytes(log, "RPC0", "model") == pytest.approx(expected, abs=0.02)


def test_dense_feed_forward_weights_and_the_cache_can_stay_on_the_cpu(engine, dense_model):
    _, plain = place(engine, dense_model, device="RPC0")
    _, log = place(engine, dense_model, device="RPC0", n_cpu_ffn=1, no_kv_offload=True)
    saved = mebibytes(plain, "RPC0", "model") - mebibytes(log, "RPC0", "model")
    assert saved == pytest.approx(1.5, abs=0.02)  # Three matrices of 256 × 512 floats.
    assert mebibytes(log, "RPC0", "KV") == 0 < mebibytes(plain, "RPC0", "KV")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "CUDA7"}, "no device CUDA7; choose from .*RPC0, RPC1, none"),
        ({"override_tensor": "exps=CUDA7"}, r"no buffer CUDA7; choose from .*CPU, RPC0\["),
        ({"split_mode": "none", "main_gpu": 2}, "--main-gpu counts from 0 to 1"),
    ],
)
def test_a_device_that_is_not_there_is_refused_with_the_choices(
    engine, dense_model, options, message
):
    with pytest.raises(OptionError, match=message):
        engine.call(lambda it: it.resolve(dense_model, options))


def test_a_server_that_is_not_running_is_named(engine, dense_model):
    with serving() as stopped:
        pass
    with pytest.raises(EngineError, match=f"No RPC server answers at {stopped}"):
        engine.call(lambda it: it.resolve(dense_model, {"rpc": stopped}))


def test_asking_for_layers_without_a_gpu_costs_only_a_note(cpu_engine, dense_model, tmp_path):
    absent = str(tmp_path / "nvidia0")
    asked = cpu_engine.call(lambda it: it.unused_gpu(dense_model, {"n_gpu_layers": 99}, absent))
    assert (asked.offloading, asked.options.n_gpu_layers) == (False, 0)
    assert asked.notes == ("Running on the CPU: the engine has no GPU.",)
    assert cpu_engine.call(lambda it: it.unused_gpu(dense_model, {}, absent)).notes == ()


def test_a_gpu_that_the_engine_cannot_use_is_mentioned(cpu_engine, dense_model, tmp_path):
    (driver := tmp_path / "nvidia0").touch()
    (note,) = cpu_engine.call(lambda it: it.unused_gpu(dense_model, {}, str(driver))).notes
    assert "NVIDIA" in note
    assert "CMAKE_ARGS=-DGGML_CUDA=on" in note
    assert not cpu_engine.call(
        lambda it: it.unused_gpu(dense_model, {"n_gpu_layers": 0}, str(driver))
    ).notes
