"""What was released stays. released.json lists the names, keywords and flags of 1075cce."""

import inspect
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

import imatrix
from imatrix.cli import app

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def test_every_released_name_is_exported_and_so_are_the_results_classes():
    results = "Quantized Refinement Choice Verdict Problem Mended Evaluation Score Comparison"
    for name in (*RELEASED["names"], *results.split()):
        assert name in imatrix.__all__ and getattr(imatrix, name).__name__ == name
    assert imatrix.__version__ == version("imatrix")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert set(RELEASED["flags"][command].split()) <= flags


@pytest.mark.parametrize("name", RELEASED["keywords"])
def test_every_released_keyword_is_taken_and_shown_by_help(name):
    function, keywords = getattr(imatrix, name), RELEASED["keywords"][name].split()
    documented = function.__init__ if name == "Collector" else function
    assert set(keywords) <= inspect.signature(function).parameters.keys()
    assert "verbose: Show llama.cpp's log." in documented.__doc__


def test_a_type_checker_sees_the_keywords(tmp_path):
    program = (
        "import imatrix\n"
        "imatrix.collect('m', chunks=3, max_memory='2G').chunk_count + 1\n"
        "imatrix.collect('m', chunk=3)\n"
        "imatrix.quantize('m', 'o', 'Q4_0', pure='yes')\n"
    )
    (path := tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    errors = [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line]
    assert errors == ["3", "4"], done.stdout


@pytest.mark.parametrize("step", ["plan", "quantize", "evaluate"])
def test_a_release_has_every_flag_of_its_steps(step):
    commands = typer.main.get_command(app).commands
    release, own = (
        {flag for p in commands[n].params for flag in p.opts} for n in ("release", step)
    )
    for_one_output = "--check --html --svg --markdown --csv --save-base --scratch-dir"
    assert {flag for flag in own - release if flag[0] == "-"} <= {
        *for_one_output.split(),
        "--list-devices",
    }


def test_the_reports_of_an_evaluation_are_where_the_manual_shows_them():
    from imatrix.evaluation import report

    assert all(map(callable, (report.markdown_table, report.chart_svg, report.page)))


def test_the_caller_never_loads_the_engine():
    """It may not be installed at all, where `llama_cpp` names another build for the workers."""
    program = """
import sys, imatrix, imatrix.cli
for name in imatrix.__all__:
    getattr(imatrix, name)
assert "imatrix.engine.abi.library" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
