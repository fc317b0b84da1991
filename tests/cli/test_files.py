"""merge, convert, inspect and compare, as a user runs them."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

from imatrix import OutputError, compare
from imatrix.cli import app
from imatrix.formats.imatrices import load
from imatrix.matrix import Imatrix
from tests.support.imatrices import EXPERTS, K, Q, entry, full, plain


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    full().save("full.gguf")
    plain(Q, K, chunk_count=1, chunk_size=10).save("a.gguf")
    plain(Q, K, mean=12, chunk_count=2, chunk_size=10).save("b.dat")


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if status == 0 else result.stderr


def run_json(*arguments):
    return json.loads(run(*arguments, "--json"), parse_constant=pytest.fail)


def test_merge_may_write_over_one_of_its_inputs():
    result = run_json("merge", "a.gguf", "b.dat", "-o", "a.gguf")
    assert (result["output"], result["entries"], result["chunks"]) == ("a.gguf", 2, 3)
    assert load("a.gguf")[Q].importance.tolist() == [[7, 3]]


@pytest.mark.parametrize("weights", [("0.7", "0.3"), ("7", "3"), ("70%", "30%")])
def test_weights_may_be_fractions_parts_or_percentages(weights):
    run("merge", "a.gguf", "b.dat", "-o", "c.gguf", *(f"--weight={w}" for w in weights))
    assert load("c.gguf")[Q].importance[0].tolist() == pytest.approx([5, 3])


@pytest.mark.parametrize("weights", [("0,7", "0,3"), ("70%", "0.3")])
def test_ambiguous_weights_are_wrong_usage(weights):
    options = (f"--weight={weight}" for weight in weights)
    assert "--weight" in run("merge", "a.gguf", "b.dat", "-o", "c.gguf", *options, status=2)


def test_convert_reports_what_it_lost():
    result = run_json("convert", "full.gguf", "-o", "c.imatrix", "--output-format", "dat")
    assert "the sums of x" in result["lost"]
    assert load("c.imatrix").format == result["format"] == "dat"


def test_inspect_gives_the_promised_json():
    report = run_json("inspect", "full.gguf")
    assert (report["format"], report["chunk_count"], report["chunk_size"]) == ("gguf", 2, 64)
    assert report["datasets"] == ["código.txt", "chat.jsonl"]
    entries = {entry["name"]: entry for entry in report["entries"]}
    expected = {"columns": 2, "matrices": 3, "min_count": 0, "max_count": 100, "guessed": [1]}
    assert entries[EXPERTS].items() >= expected.items()
    assert entries["cls.weight"]["neutral"] and entries["cls.weight"]["mean"] is None


def test_inspect_shows_origin_neutral_entries_and_guesses():
    lines = [" ".join(line.split()) for line in run("inspect", "full.gguf").splitlines()]
    for start in (
        "Model: Tiny, llama",
        "Shards: 1/2",
        "Experts: 2/3 experts seen, 1 rarely",
        "cls 2 neutral",
        "blk.0.ffn_up_exps 3e x 2 guess-100",
        f"warning: {EXPERTS}: 1 of 3 experts (1) is guessed",
    ):
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        (["--sort", "energy"], ["ffn_up_exps", "attn_k_b", "attn_q", "cls"]),
        (["--sort", "energy", "--reverse", "--top", "1"], ["attn_q"]),
        (["--filter", "attn"], ["attn_k_b", "attn_q"]),
        (["--filter", "blk.*.ffn", "--filter", "cls"], ["ffn_up_exps", "cls"]),
    ],
)
def test_inspect_sorts_and_filters(options, kinds):
    entries = run_json("inspect", "full.gguf", *options)["entries"]
    assert [entry["name"].split(".")[-2] for entry in entries] == kinds


def test_a_filter_hides_other_tensors_warnings_but_no_error():
    Imatrix({Q: entry([0], 1), K: entry([np.nan], 1), "x.y": entry([0], 1)}).save("c.gguf")
    problems = run_json("inspect", "c.gguf", "--filter", "x.y")["problems"]
    assert [problem["tensor"] for problem in problems] == [K, "x.y"]
    assert len(run_json("inspect", "c.gguf", "--top", "1")["problems"]) == 3  # That hides none.


@pytest.mark.parametrize("width", [60, 80, 120])
def test_inspect_fits_the_terminal_and_keeps_the_sorted_figure(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    text = run("inspect", "full.gguf", "--sort", "covariance")
    assert max(map(len, text.splitlines())) <= width
    assert "Rows  Covariance" in text


def test_names_reach_the_terminal_as_text():
    name = "\x1b[2J[red]:x:\x9b\u202e\n"
    Imatrix({name: entry([0, 1], 1)}, datasets=[name.replace(":", "")]).save("odd.gguf")
    Imatrix({name: entry([1, 1], 1)}).save("even.gguf")
    for command in (["inspect"], ["compare", "even.gguf"], ["compare", "a.gguf"]):
        text = run(*command, "odd.gguf")
        assert r"\x1b[2J[red]:x:\x9b\u202e\n" in text
        assert text.replace("\n", "").isprintable()


def test_inspect_writes_a_page(tmp_path):
    assert "Wrote page.html" in run("inspect", "full.gguf", "--html", "page.html")
    assert "<title>full.gguf</title>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_compare_writes_a_page_and_replaces_only_a_page(tmp_path):
    assert "Wrote page.html" in run("compare", "a.gguf", "full.gguf", "--html", "page.html")
    assert run_json("compare", "a.gguf", "b.dat", "--html", "page.html")["html"] == "page.html"
    assert "a.gguf with b.dat</title>" in (tmp_path / "page.html").read_text(encoding="utf-8")
    for victim in ("b.dat", "full.gguf"):
        before = (tmp_path / victim).read_bytes()
        with pytest.raises(OutputError):
            compare("a.gguf", "b.dat", html=victim)
        assert (tmp_path / victim).read_bytes() == before


def test_compare_gives_distances_and_null_for_the_undefined():
    assert "median 0.6667, largest 0.6667" in run("compare", "a.gguf", "b.dat")
    Imatrix({Q: entry([np.nan, 1], 1)}).save("nan.gguf")
    result = run_json("compare", "a.gguf", "nan.gguf")
    assert (result["max_distance"], result["only_in_first"]) == (None, [K])


@pytest.mark.parametrize(
    "command",
    ["merge a.gguf b.dat -o c", "convert a.gguf -o c", "inspect a.gguf", "compare a.gguf b.dat"],
)
def test_file_commands_print_only_json_and_never_load_the_engine(cli, command):
    done = cli(*command.split(), "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and json.loads(done.stdout)
    assert "imatrix.matrix" in done.stderr and "llama_cpp" not in done.stderr
