import re

import pytest

import imatrix
from imatrix.errors import ModelError, OptionError
from imatrix.formats.model import read_model
from imatrix.options.run import Launch
from imatrix.stages.allocate import memory
from tests.support import projectors, random_models as models
from tests.support.llama_tools import perplexity_log

MIB = 1 << 20
CONTEXT = 4096


def allocated(model, context, folder):
    """What llama-perplexity logs of its buffers. It loads the model, and finds too little text."""
    (folder / "short.txt").write_text("Short.")
    sizes = "-c", context, "-b", min(context, 2048), "-t", 1, "-lv", 4, "--no-warmup"
    log = perplexity_log("you need at least", "-m", model, "-f", folder / "short.txt", *sizes)
    found = re.findall(r"(KV|RS|output|compute) buffer size = *([\d.]+) MiB", log)
    assert {"output", "compute"} < {kind for kind, _ in found}, log[-2000:]
    return sum(float(size) for _, size in found) * MIB


def hybrid(path, *, width, **options):
    """A Jamba, whose first layer is recurrent and whose second attends."""
    inner, state, rank = 2 * width, 16, 32
    sizes = {"ssm_conv_kernel": 4, "ssm_inner_size": inner, "ssm_state_size": state}
    sizes |= {"ssm_time_step_rank": rank, "head_count_kv": [0, 2]}
    recurrent = {"ssm_in": (2 * inner, width), "ssm_conv1d": (inner, 4), "ssm_dt": (inner, rank)}
    recurrent |= {"ssm_x": (rank + 2 * state, inner), "ssm_out": (width, inner)}
    recurrent |= {"ssm_dt_norm": (rank,), "ssm_b_norm": (state,), "ssm_c_norm": (state,)}
    dense = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}

    def finish(tensors):
        ones = tensors["blk.0.ssm_conv1d.weight"][:, 0] * 0 + 1
        tensors["blk.0.ssm_a"] = -ones[:, None].repeat(state, 1)
        tensors["blk.0.ssm_d"] = ones
        tensors["blk.0.ssm_conv1d.bias"] = tensors["blk.0.ssm_dt.bias"] = ones / 10

    def shapes(layer):
        return dense | (models.attention(width) if layer else recurrent)

    return models.build(path, "jamba", sizes, shapes, width=width, alter=finish, **options)


@pytest.mark.parametrize("make", [models.dense, models.moe, models.mla, hybrid])
def test_the_file_and_llama_cpps_buffers_just_fit(make, quick, tmp_path):
    model = make(tmp_path / "model.gguf", width=192, weight_type="BF16")
    # Too little for the model in 8 bits, by llama.cpp's own count.
    limit = int(1.04 * allocated(model, CONTEXT, tmp_path) + 0.45 * model.stat().st_size)
    options = quick | {"chunks": 1, "check": False, "fit_in": limit, "fit_context": CONTEXT}
    plan = imatrix.quantize(model, tmp_path / "out.gguf", **options).plan
    taken = (tmp_path / "out.gguf").stat().st_size
    taken += allocated(tmp_path / "out.gguf", CONTEXT, tmp_path)
    assert 0.9 * limit <= taken <= plan.fit.memory_bytes <= limit
    assert plan.bits_per_weight < 12


def test_a_recurrent_state_is_counted_for_each_of_the_servers_four_slots(tmp_path):
    model = models.mamba(tmp_path / "model.gguf", layers=60, width=64)
    state = 60 * 128 * (3 + 16) * 4  # Each layer's convolution and scan, in float32.
    counted = memory.bytes_beside(read_model(model), [512], Launch())[512]
    assert counted >= allocated(model, 512, tmp_path) + 2 * state


def test_a_memory_that_nothing_fits_is_refused_with_the_least_that_works(measured, tmp_path):
    model, file = measured
    with pytest.raises(OptionError, match="cannot be made to fit in 1M: a context of 2,048") as why:
        imatrix.quantize(model, tmp_path / "out", fit_in="1M")
    assert not list(tmp_path.iterdir())
    least = int(re.search(r"least is (\d+)K", str(why.value))[1])
    assert imatrix.plan(model, None, fit_in=f"{least}K", sensitivities=file).fit.context == 2048
    with pytest.raises(OptionError, match="cannot be made to fit"):
        imatrix.plan(model, None, fit_in=f"{least - 1}K", sensitivities=file)


def test_a_projector_takes_its_file_and_its_buffers(dense_model, tmp_path):
    model = read_model(dense_model)
    alone = memory.bytes_beside(model, [512, 1024], Launch())
    # The first cannot be fed. The second holds at least 3,000 frames of 128 floats.
    for make, least in ((projectors.looking_ahead, 1), (projectors.hearing, 3000 * 128 * 4)):
        path = make(tmp_path / "mmproj.gguf")
        both = memory.bytes_beside(model, [512, 1024], Launch(), projector=path)
        [more] = {both[size] - alone[size] for size in alone}
        assert more >= path.stat().st_size + least
    with pytest.raises(ModelError, match="as the projector of"):
        memory.bytes_beside(model, [512], Launch(), projector=dense_model)


def test_buffers_that_grow_with_the_planned_types_shrink_the_file(measured, monkeypatch):
    def bytes_beside(model, contexts, launch, types=None, **_):
        return dict.fromkeys(contexts, MIB + (200_000 if types else 0))

    monkeypatch.setattr(memory, "bytes_beside", bytes_beside)
    plan = imatrix.plan(measured[0], None, fit_in=MIB + 1_400_000, sensitivities=measured[1])
    assert 1_180_000 < plan.file_bytes <= 1_200_000
