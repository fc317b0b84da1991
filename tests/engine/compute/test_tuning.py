import pytest

from imatrix.engine.compute import kernel, matmul, tuning
from imatrix.engine.compute.tuning import Sample
from imatrix.ggml_types import BF16, F16

DENSE, EXPERTS = Sample(F16, 64, 32, 0, 8), Sample(BF16, 64, 32, 2, 8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IMATRIX_CACHE", str(tmp_path))


def choose(monkeypatch, dense, experts, repack=True):
    """Without a kernel, so that attention is the engine's."""
    monkeypatch.setattr(kernel, "load", lambda *defines: None)
    monkeypatch.setattr(
        tuning, "timings", lambda sample: dict(experts if sample.experts else dense)
    )
    work = 64 * 32 * 8
    return tuning.choose([(DENSE, work), (EXPERTS, 2 * work)], "auto", repack)


def test_each_kind_of_weight_gets_its_fastest_backend(monkeypatch):
    found = choose(monkeypatch, {"ggml": 1, "blas": 2}, {"ggml": 3, "blas": 2, "kernel": 1})
    assert found == ({"F16": "ggml", "BF16 experts": "kernel"}, False)


def test_the_engine_wins_a_near_tie(monkeypatch):
    backends, _ = choose(monkeypatch, {"ggml": 1, "blas": 0.98}, {"ggml": 1})
    assert backends["F16"] == "ggml"


@pytest.mark.parametrize(("seconds", "backend"), [(0.5, "kernel"), (0.98, "ggml"), (2, "ggml")])
def test_attention_goes_to_the_kernel_only_where_that_is_clearly_faster(
    monkeypatch, seconds, backend
):
    monkeypatch.setattr(tuning, "_time_attention", lambda bench: {"ggml": 1, "kernel": seconds})
    assert tuning.choose([], "auto", False) == ({"attention": backend}, False)


def test_only_narrow_and_the_clock_choose_attention_in_16_bits(monkeypatch):
    monkeypatch.setattr(matmul, "_is_native", lambda backend: True)
    seconds = {"ggml": 3, "kernel": 2, "int16": 1}
    monkeypatch.setattr(tuning, "_time_attention", lambda bench: seconds)
    chosen = [tuning.choose([], way, False)[0] for way in ("auto", "narrow", "kernel")]
    assert [each["attention"] for each in chosen] == ["int16", "int16", "kernel"]
    monkeypatch.setattr(matmul, "_is_native", lambda backend: False)
    assert tuning.choose([], "narrow", False)[0] == {"attention": "kernel"}


def test_repacking_is_chosen_where_it_beats_the_rest_together(monkeypatch):
    dense, experts = {"ggml": 2, "blas": 1}, {"ggml": 9, "repacked": 1, "blas": 5}
    assert choose(monkeypatch, dense, experts) == ({"F16": "ggml", "BF16 experts": "ggml"}, True)
    assert not choose(monkeypatch, dense, experts, repack=False)[1]
    assert not choose(monkeypatch, {"ggml": 9, "blas": 1}, experts)[1]


@pytest.mark.parametrize("sample", [DENSE, EXPERTS, Sample(2, 256, 32, 0, 8)])
def test_timings_are_measured_once_and_remembered(sample, monkeypatch):
    first = tuning.timings(sample)
    assert first.keys() >= {"ggml", "blas", "kernel"}
    monkeypatch.setattr(tuning, "Bench", None)
    assert tuning.timings(sample) == first


def test_a_damaged_cache_is_measured_again(tmp_path):
    tuning.timings(DENSE)
    for path in tmp_path.glob("timings-*"):
        path.write_text('{"ggml": [')
    assert "blas" in tuning.timings(DENSE)


def test_a_backend_that_gives_wrong_numbers_is_never_offered(monkeypatch):
    monkeypatch.setattr(matmul._Product, "by_blas", lambda self: None)
    assert "blas" not in tuning.timings(DENSE)
