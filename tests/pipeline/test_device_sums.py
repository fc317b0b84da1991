"""Sums on a real GPU backend, against the host's sums of the same run and against the CPU's."""

import functools
import logging

import pytest

import imatrix
import tests.support.vulkan
from imatrix.pipeline.session import Session
from imatrix.workers.launchers import Local
from scripts import gpu_check
from tests.pipeline import faulty
from tests.support import random_models as models
from tests.support.runs import assert_same, chunked_text, distances, poison, smallest_budget

vulkan = tests.support.vulkan.vulkan

KINDS = ["dense", "moe", "mla", "mamba"]  # The last two multiply per head, and strided rows.
SMALL = {"ctx_size": 32, "chunks": 4, "threads": 1, "matmul": "ggml"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    return functools.cache(lambda kind: getattr(models, kind)(folder / f"{kind}.gguf", width=64))


@pytest.fixture(scope="module")
def collect(vulkan, text_file):
    @functools.cache
    def run(model, text=text_file, **options):
        return imatrix.collect(model, text, llama_cpp=vulkan, **SMALL | options)

    return run


def assert_right(collect, model, **options):
    found = collect(model, sums="device", **options)
    assert_same(found, collect(model, sums="host", **options), 1e-4)
    assert max(distances(found, collect(model, device="none"))) < 3e-2
    return found


@pytest.mark.parametrize(("kind", "layers"), [*((kind, "all") for kind in KINDS), ("moe", 2)])
def test_offloaded_layers(collect, model, kind, layers):
    assert_right(collect, model(kind), n_gpu_layers=layers)


@pytest.mark.parametrize("kind", ["moe", "mla"])
def test_experts_in_the_hosts_memory(collect, model, kind):
    assert_right(collect, model(kind), cpu_moe=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_larger_than_the_hosts_memory_goes_in_windows(
    collect, model, vulkan, text_file, caplog, kind
):
    caplog.set_level(logging.INFO)
    options = {"n_gpu_layers": 1}
    budget = smallest_budget(model(kind), text_file, llama_cpp=vulkan, **SMALL, **options)
    assert_right(collect, model(kind), max_memory=budget, **options)
    assert "a window at a time" in caplog.text


def test_a_model_larger_than_the_card_goes_in_windows(collect, vulkan, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    deep = models.dense(tmp_path / "deep.gguf", width=64, layers=12)
    [free] = (
        d["free_bytes"] for d in imatrix.doctor(llama_cpp=vulkan).devices if "Vulk" in d["name"]
    )
    found = collect(deep, fit_target=(free - deep.stat().st_size) / 2**20, sums="device")
    assert "a window at a time" in caplog.text
    assert max(distances(found, collect(deep, device="none"))) < 3e-2


@pytest.mark.parametrize("kind", ["moe", "mla"])
def test_refining_on_a_gpu_gains_as_on_the_cpu(vulkan, model, text_file, tmp_path, caplog, kind):
    caplog.set_level(logging.INFO)
    base, text = model(kind), {"files": text_file, "ctx_size": 64, "chunks": 4, "threads": 1}
    paths = [tmp_path / f"{name}.gguf" for name in ("gpu", "cpu")]
    ways = {"device": "Vulkan0", "sums": "device"}, {"device": "none"}
    for path, way in zip(paths, ways, strict=True):
        imatrix.quantize(base, path, "Q4_0", refine=True, llama_cpp=vulkan, **way, **text)
    assert "Vulkan0" in caplog.text
    gpu, cpu = imatrix.evaluate(base, *paths, **text | {"chunks": 64}).models
    assert gpu.kld == pytest.approx(cpu.kld, rel=0.2)


def test_refining_keeps_experts_off_the_gpu_if_asked(vulkan, model, text_file, tmp_path):
    text = {"files": text_file, "ctx_size": 32, "chunks": 16, "threads": 1, "llama_cpp": vulkan}
    held = []
    with pytest.MonkeyPatch.context() as patch:
        load = Session.load
        patch.setattr(Session, "load", lambda it, *a: (load(it, *a), held.append(it.setup)))
        made = imatrix.quantize(
            model("moe"), tmp_path / "a", "Q4_0", refine=True, cpu_moe=True, **text
        )
    assert held[0].offloading and held[0].streaming
    assert {name.split(".")[2] for name in held[0].on_host} == {
        f"ffn_{part}_exps" for part in ("gate", "up", "down")
    }
    assert "blk.1.ffn_down_exps.weight" in made.refinement.refined


def test_measuring_on_a_gpu_predicts_what_it_does_on_the_cpu(vulkan, model, tmp_path, monkeypatch):
    start, worker = Local.start, "tests.plan.counting:Sending"
    monkeypatch.setattr(Local, "start", lambda self, _, *rest: start(self, worker, *rest))
    monkeypatch.setenv("COUNTS", str(tmp_path / "sent"))
    options = {"ctx_size": 32, "chunks": 2, "threads": 1, "llama_cpp": vulkan, "check": False}
    cpu, gpu = (
        imatrix.plan(model("moe"), None, "Q4_0", device=device, **options)
        for device in ("none", "Vulkan0")
    )
    # Each weight but the embeddings once, and its probe once.
    assert 0.8 < int((tmp_path / "sent").read_text()) / model("moe").stat().st_size < 1.3
    assert gpu.predicted_kld == pytest.approx(cpu.predicted_kld, rel=0.3)


def test_fifty_times_fewer_bytes_come_back(collect, tmp_path):
    """The host reads the same bytes for each chunk, so it is spared 15 of them."""
    path = models.moe(tmp_path / "model.gguf", width=64, layers=1)  # It has the least to spare.
    options = {"ctx_size": 512, "ubatch_size": 512}
    device, host = (
        collect(path, chunks=chunks, sums=sums, **options).metadata["run"]["device_bytes"]
        for sums, chunks in (("auto", 16), ("host", 1))
    )
    print(f"{16 * host / device:.0f} times fewer")
    assert 0 < 50 * device <= 16 * host


def test_wide_batches_leave_the_sums_as_they_are(collect, model):
    wide = collect(model("moe"), chunks=11)
    assert wide.metadata["settings"]["chosen"]["offload"]["ubatch_size"] == 8 * 32
    assert_same(wide, collect(model("moe"), chunks=11, ubatch_size=32), 2e-3)


def test_shards_of_wide_batches_add_up(collect, model):
    shards = [collect(model("dense"), chunks=12, shard=f"{n}/2") for n in (1, 2)]
    assert_same(imatrix.merge(shards), collect(model("dense"), chunks=12), 1e-5)


def test_an_interrupted_run_resumes_to_the_same_sums(collect, model, vulkan, text_file, tmp_path):
    options = SMALL | {"llama_cpp": vulkan, "chunks": 24, "output": tmp_path / "out.gguf"}

    def stop(report):
        if report.done > 16 * 32:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imatrix.collect(model("dense"), text_file, progress=stop, **options)
    assert 0 < imatrix.load(options["output"]).chunk_count < 24
    resumed = imatrix.collect(model("dense"), text_file, resume=True, **options)
    assert_same(resumed, collect(model("dense"), chunks=24))


def test_only_the_chunk_that_is_not_finite_is_left_out(collect, tmp_path):
    bad = models.dense(tmp_path / "bad.gguf", width=64, alter=poison, add_bos=False)
    text = chunked_text(tmp_path / "text.txt", [2, 5], 8)
    found, expected = (
        collect(bad, text, ctx_size=64, chunks=8, device=device) for device in ("Vulkan0", "none")
    )
    assert [number for number, _ in found.metadata["run"]["left_out"]] == [2, 5]
    assert_same(found, expected, 3e-2)


def test_a_run_on_the_cpu_opens_no_gpu(cli, vulkan, model, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("VK_LOADER_DEBUG", "layer")
    job = "collect", "-m", model("dense"), "-f", text_file, "-c", 32, "--chunks", 1, "--verbose"
    opened = [
        "vkCreateDevice"
        in cli(*job, "-o", tmp_path / "o", "--llama-cpp", vulkan, "--device", device).stderr
        for device in ("Vulkan0", "none")
    ]
    assert opened == [True, False]


def test_splitting_by_rows_is_refused_with_the_reason(collect, model):
    with pytest.raises(imatrix.OptionError, match="Vulkan backend does not cut weights by rows"):
        collect(model("dense"), split_mode="row")


def test_sums_on_a_device_need_one(collect, model):
    with pytest.raises(imatrix.OptionError, match="--sums device needs a GPU"):
        collect(model("dense"), device="none", sums="device")


def test_the_gpu_check_prints_its_table(vulkan, capsys):
    words = f"--llama-cpp {vulkan} --size 1 --kinds dense -c 16 --chunks 16 --work collect"
    assert gpu_check.main(words.split()) == 0
    assert "| dense, on the card | Vulkan0 | right |" in (printed := capsys.readouterr().out)
    assert "Speed-up" in printed


def test_windows_go_to_every_card(collect, model, vulkan, text_file, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    text = {"files": text_file, "ctx_size": 32, "chunks": 4, "llama_cpp": vulkan, "threads": 2}
    cards = []
    load = Session.load

    def load_and_ask(session, *arguments):
        load(session, *arguments)
        cards.append([worker.call(lambda it: it.card()) for worker in session.group.workers])

    faulty.install(monkeypatch, "none")
    monkeypatch.setattr(Session, "load", load_and_ask)
    for name, visible in (("one", "0"), ("two", "0,0")):  # The driver's device, listed twice.
        monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", visible)
        imatrix.quantize(model("dense"), tmp_path / name, "Q4_0", refine=True, **text)
    assert cards[0] == ["Vulkan0"]
    assert sorted(cards[1]) == ["Vulkan0", "Vulkan1"]
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "disagrees with the host"), ("lacking", "lacks the operation SUM_ROWS")],
)
def test_a_device_that_cannot_sum_leaves_that_to_the_host(
    collect, vulkan, model, text_file, monkeypatch, caplog, fault, reason
):
    options = {"n_gpu_layers": "all"}
    expected, options = collect(model("dense"), sums="host", **options), SMALL | options
    faulty.install(monkeypatch, fault)
    assert_same(imatrix.collect(model("dense"), text_file, llama_cpp=vulkan, **options), expected)
    assert "Summing on the host" in caplog.text and reason in caplog.text
    with pytest.raises(imatrix.EngineError, match=f"--sums device cannot work.*{reason}"):
        imatrix.collect(model("dense"), text_file, llama_cpp=vulkan, sums="device", **options)
