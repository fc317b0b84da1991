import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.imatrices import Q, plain, written


def test_a_refusal_is_one_line_of_text_and_status_1(cli, tmp_path):
    plain(Q).save(tmp_path / "a")
    plain(Q, "\x1b[2J\n").save(tmp_path / "b")
    old = (tmp_path / "a").read_bytes()
    done = cli("merge", "a", "b", "-o", written(tmp_path / "out", old), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith(r"error: b does not match a: it alone has \x1b[2J\n;")
    assert (tmp_path / "out").read_bytes() == old


def test_warnings_go_to_standard_error(cli, tmp_path):
    plain(Q).save(tmp_path / "a")
    done = cli("merge", "a", "a", "-o", "out", cwd=tmp_path)
    assert done.stdout == "Wrote out: 1 entry from 0 chunks.\n"
    assert "warning: a holds the same data as a" in done.stderr


def test_names_that_the_terminal_cannot_encode_are_spelled_out(cli, tmp_path):
    plain("名").save(tmp_path / "a")
    done = cli("inspect", tmp_path / "a", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"\u540d" in done.stdout


@pytest.mark.parametrize("arguments", [[], ["inspect"], ["nonsense"]])
def test_wrong_usage_has_status_2(cli, arguments):
    assert cli(*arguments).returncode == 2


def test_the_version_is_the_distributions(cli):
    assert cli("--version").stdout == f"imatrix {version('imatrix')}\n"


def test_help_imports_no_heavy_library(cli):
    done = cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "merge" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "rich", "gguf", "llama_cpp", "tqdm", "jinja2"}


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_during_a_save_has_its_status_and_leaves_no_file(tmp_path, name, status):
    plain(Q).save(tmp_path / "a")
    script = (
        "import os, signal, imatrix.cli;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"os.fsync = lambda _: signal.raise_signal(signal.{name});"
        "imatrix.cli.main()"
    )
    command = [sys.executable, "-c", script, "convert", "a", "-o", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "")
    assert [file.name for file in tmp_path.iterdir()] == ["a"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("flags", ["", "--json"])
@pytest.mark.parametrize(("redirect", "cause"), [(">/dev/full", "No space"), (">&-", "closed")])
def test_standard_output_that_fails_is_one_line_and_costs_no_work(tmp_path, redirect, cause, flags):
    plain(Q).save(tmp_path / "a")
    for command in ("convert a -o out", "inspect a"):
        line = f'"$0" -m imatrix {command} {flags} {redirect}'
        done = subprocess.run(
            ["sh", "-c", line, sys.executable], cwd=tmp_path, capture_output=True, text=True
        )
        (message,) = done.stderr.splitlines()
        assert (done.returncode, cause in message) == (1, True)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("command", ["quantize", "collect"])
def test_work_is_finished_though_nobody_reads_standard_error(cli, dense_model, tmp_path, command):
    arguments = {
        "quantize": [dense_model, "--type", "Q8_0", "--tensor-type", "nothing=f16"],
        "collect": ["-m", dense_model, "--chunks", 1, "-c", 64],
    }[command]
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": writer}
    done = cli(command, *arguments, "--verbose", "-o", tmp_path / "out", **streams)
    os.close(writer)
    assert (done.returncode, (tmp_path / "out").read_bytes()[:4]) == (0, b"GGUF")


def test_no_line_is_cut_off_at_80_columns(cli, tmp_path):
    plain(Q).save(tmp_path / "a")
    assert "whether it will do well." in " ".join(cli("--help").stdout.split())
    dumb = os.environ | {"TERM": "dumb", "FORCE_COLOR": "1"}
    shown = cli("inspect", tmp_path / "a", env=dumb).stdout
    assert "blk.0.attn_q " in shown and "Covariance" in shown
