"""What cannot work gets one clear message, and nothing is written."""

import pytest

import imatrix
from imatrix.options.collect import CollectOptions
from imatrix.pipeline.checkpoint import Checkpoint
from imatrix.stages.collect.saver import Saver
from imatrix.store.keys import Key
from imatrix.store.workdir import WorkDir
from imatrix.units import parse_size
from tests.support import random_models as models
from tests.support.runs import QUICK


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"-m": "absent.gguf"}, "absent.gguf"),
        ({"-m": "cut.gguf"}, "cut.gguf"),
        ({"-m": "short.txt"}, "is a text file"),
        ({"-f": "absent.txt"}, "absent.txt"),
        ({"-f": "empty.txt"}, "empty"),
        ({"-f": "short.txt"}, "for one chunk of 512"),
        ({"--from-chunk": "9999"}, "--from-chunk leaves none"),
        ({"-c": "0"}, "--ctx-size takes"),
        ({"-c": "99999999"}, "--ctx-size takes"),
        ({"-o": "no/folder/out.gguf"}, "folder does not exist"),
        ({"-o": "short.txt", "-f": "short.txt"}, "it would be lost"),
        ({"--shard": "3/2"}, "--shard takes"),
        ({"--max-memory": "lots"}, "--max-memory takes"),
        ({"--in-file": "short.txt"}, "short.txt"),
    ],
)
def test_the_command_refuses_in_one_line(change, words, cli, dense_model, text_file, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(dense_model.read_bytes()[:-1000])
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("Hello there.")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    flags = {"-m": dense_model, "-f": text_file, "-t": 1} | change
    done = cli("collect", *(word for pair in flags.items() for word in pair), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) == 1
    assert words in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 3},
        {"chunks": 0},
        {"chunks": 2.5},
        {"workers": 0},
        {"matmul": "fast"},
        {"until_converged": 2},
        {"until_converged": "soon"},
        {"until_converged": True, "shard": "1/2"},
        {"resume": True},
        {"output_format": "json"},
        {"rpc": "127.0.0.1:1", "workers": 2},
    ],
)
def test_bad_options_are_option_errors(options):
    with pytest.raises(imatrix.OptionError):
        imatrix.collect("absent.gguf", **options)


@pytest.mark.parametrize(
    ("text", "size"),
    [("600M", 600 << 20), ("24g", 24 << 30), ("1.5 GiB", 3 << 29), ("2T", 2 << 40), (4096, 4096)],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


def test_a_chunk_longer_than_the_table_of_positions_is_refused(gpt2, text_file):
    with pytest.raises(imatrix.OptionError, match="positions for only 1024 tokens"):
        imatrix.collect(gpt2, text_file, ctx_size=2048)


def test_a_name_that_the_file_cannot_hold_is_refused_before_the_run(tmp_path):
    given = (
        CollectOptions(output=tmp_path / "out.gguf"),
        Checkpoint(WorkDir(tmp_path), Key("")),
        None,
    )
    Saver(*given, imatrix.Imatrix, ["n" * 55])
    with pytest.raises(imatrix.OutputError, match="too long a name"):
        Saver(*given, imatrix.Imatrix, ["n" * 56])


def test_an_encoder_has_no_perplexity(minilm, text_file):
    with pytest.raises(imatrix.OptionError, match="leave out --ppl"):
        imatrix.collect(minilm, text_file, ppl=True, **QUICK)


def test_the_engines_reason_for_refusing_a_model_is_passed_on(text_file, tmp_path):
    model = models.dense(tmp_path / "m.gguf", alter=lambda t: t.pop("blk.1.ffn_up.weight"))
    with pytest.raises(imatrix.ModelError, match=r"blk\.1\.ffn_up\.weight"):
        imatrix.collect(model, text_file, **QUICK)


def test_an_in_file_of_another_model_is_refused_before_the_run(mla_model, dense_model, tmp_path):
    imatrix.collect(mla_model, chunks=1, output=tmp_path / "other.gguf", **QUICK)
    with pytest.raises(imatrix.MismatchError, match="--in-file"):
        imatrix.collect(dense_model, in_file=tmp_path / "other.gguf", **QUICK)
