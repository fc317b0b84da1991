import contextlib
import json
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from imatrix.errors import FormatError, MismatchError, OptionError, TextError
from imatrix.stages.evaluate import bases
from imatrix.stages.evaluate.records import Records
from imatrix.stages.evaluate.run import evaluate
from tests.support import random_models as models
from tests.support.llama_tools import perplexity_figures as their_figures, perplexity_log as logged

VERSION_1 = Path(__file__).with_name("version-1.base")


def wide_model(path):
    """Its vocabulary is odd, and too large to be kept whole. Its predictions have a long tail."""

    def sharpen(tensors):
        tensors["output.weight"] *= 1.8

    return models.dense(path, width=64, layers=1, vocabulary_size=6001, alter=sharpen)


@pytest.fixture(scope="module")
def wide(peer, text_file, tmp_path_factory):
    """A base, its Q4_0, and llama-perplexity's file, with its options."""
    folder = tmp_path_factory.mktemp("wide")
    base, quantized, logits = (
        wide_model(folder / "base.gguf"),
        folder / "q4.gguf",
        folder / "logits",
    )
    peer.run("quantize", base, quantized, "Q4_0")
    options = "-t", 1, "-c", 101, "-b", 101, "--kl-divergence-base", logits
    logged("Final estimate", "-m", base, "-f", text_file, "--chunks", 6, *options)
    return base, quantized, logits, options


def test_the_figures_are_llama_perplexitys_from_its_file_and_from_ours(wide, text_file, tmp_path):
    base, quantized, logits, options = wide
    log = logged("Same top p:", "-m", quantized, *options, "--kl-divergence")
    ours, how = tmp_path / "ours", {"threads": 1}
    evaluate(base, files=text_file, ctx_size=101, chunks=6, save_base=ours, **how)
    for file, tolerance in ((logits, 1e-4), (ours, 0.02)):
        [score] = evaluate(file, quantized, **how).models
        for key, (value, last_digit) in their_figures(log).items():
            assert getattr(score, key) == pytest.approx(value, tolerance, last_digit), key


def test_the_caches_type_is_under_test_and_the_base_keeps_its_own(wide, text_file):
    base, _, _, options = wide
    model = models.dense(base.with_name("heads.gguf"), layers=1)  # Q4_0 needs heads of 32.
    options = *options[:-1], base.with_name("other-logits")
    logged("Final estimate", "-m", model, "-f", text_file, "--chunks", 3, *options)
    log = logged("Same top p:", "-m", model, *options, "-ctk", "q4_0", "--kl-divergence")
    how = {"ctx_size": 101, "chunks": 3, "threads": 1, "cache_type_k": "q4_0"}
    [score] = evaluate(model, model, files=text_file, **how).models
    assert 1e-5 < score.kld == pytest.approx(their_figures(log)["kld"][0], rel=0.02, abs=1e-6)


def test_a_saved_base_stands_in_for_the_model_and_the_text(result, saved, quantized, text_file):
    again = evaluate(saved, *quantized, files=text_file, threads=1)
    assert (again.models, again.differences) == (result.models, result.differences)
    assert (again.base.perplexity, again.base.bytes) == (result.base.perplexity, result.base.bytes)
    assert (again.base_name, again.texts) == ("dense.gguf", ["text.txt"])


def test_some_of_a_files_chunks_can_be_taken(saved, dense_model, quantized, text_file):
    some = {"from_chunk": 3, "chunks": 1, "threads": 1}
    direct = evaluate(dense_model, quantized[0], files=text_file, ctx_size=64, **some)
    assert evaluate(saved, quantized[0], **some).models == direct.models


def test_the_first_version_stays_readable(tmp_path):
    model = wide_model(tmp_path / "base.gguf")
    found = evaluate(VERSION_1, model, threads=1)
    assert (found.chunks, found.tokens, found.base_name) == (2, 4, "base.gguf")
    assert found.models[0].kld < 1e-4
    assert found.models[0].perplexity == pytest.approx(found.base.perplexity, rel=0.01)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"texts": ["Another text. " * 30]}, MismatchError, "another text"),
        ({"ctx_size": 128}, OptionError, "chunks of 64"),
        ({"from_chunk": 5}, TextError, "lower --from-chunk"),
        ({"save_base": "again"}, OptionError, "saved base already"),
    ],
)
def test_what_a_file_cannot_do_is_refused(saved, quantized, options, error, message):
    with pytest.raises(error, match=message):
        evaluate(saved, quantized[0], **options)


def read_whole(path):
    base = bases.open_base(path)
    return [base.own(index) for index in range(len(base.passages))]


@settings(max_examples=60)
@given(st.integers(8, 1500) | st.integers(8, 20_000), st.integers(0, 255))
def test_any_change_to_our_file_is_noticed(tmp_path_factory, place, change):
    data = bytearray(VERSION_1.read_bytes())
    data[place] ^= change
    (path := tmp_path_factory.getbasetemp() / "changed").write_bytes(
        data if change else data[:place]
    )
    with pytest.raises(FormatError, match="changed is"):
        read_whole(path)


@settings(max_examples=60)
@given(st.data(), st.sampled_from([None, -1, 0, 2, 1 << 70, 0.5, "", [], [1], {}]))
def test_a_header_that_makes_no_sense_is_refused_or_harmless(tmp_path_factory, data, value):
    old, path = Records.open(VERSION_1), tmp_path_factory.getbasetemp() / "odd"
    key = data.draw(st.sampled_from(sorted(old.header)))
    new = Records.resume(path, old.header | {key: value}, old.table, old.record_bytes)
    for index in range(new.count, old.count):
        new.append(old.read(index))
    with contextlib.suppress(FormatError):
        assert json.dumps(read_whole(path), default=lambda a: a.tolist()) == json.dumps(
            read_whole(VERSION_1), default=lambda a: a.tolist()
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:12], "ends within its header"),  # Its text was too short.
        (lambda data: data[:-1], "ends within chunk 6 of 6"),
        (lambda data: data + data, "goes on after"),
        (lambda data: data[:16] + struct.pack("<i", 1 << 30) + data[20:], "limit"),
        (lambda data: data[:20] + struct.pack("<i", 6001) + data[24:], "outside its vocabulary"),
        (lambda data: data[:3000] + b"\xff" * (len(data) - 3000), "other than probabilities"),
    ],
)
def test_a_damaged_file_of_llama_perplexity_is_refused(wide, tmp_path, change, message):
    (tmp_path / "logits").write_bytes(change(wide[2].read_bytes()))
    with pytest.raises(FormatError, match=message):
        read_whole(tmp_path / "logits")
