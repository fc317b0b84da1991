"""The manual's examples run, on a tiny model, and its links and command reference are current."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import imatrix
from scripts import commands
from tests.support import altered, random_models as models

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The Hub and Ray have tests of their own, and no example may publish anything.
NEEDS_A_SERVER = re.compile(r"hf://|--upload|--ray auto")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def command_lines(page):
    text = "".join(blocks(page, "(?:sh|console)")).replace("\\\n", " ")
    lines = (line.removeprefix("$ ") for line in text.splitlines())
    runnable = (line for line in lines if line.startswith("imatrix "))
    return [line for line in runnable if not NEEDS_A_SERVER.search(line)]


@pytest.fixture(scope="module")
def files(tmp_path_factory, text_file):
    """Every file that an example reads."""
    folder = tmp_path_factory.mktemp("examples")
    model = models.moe(folder / "model.gguf", layers=1, experts=4, used=1, weight_type="F16")
    shutil.copy(model, folder / "model-bf16.gguf")
    imatrix.quantize(model, folder / "model-q4_0.gguf", "Q4_0")
    text = text_file.read_text("utf-8")[:3000]
    (folder / "code").mkdir()
    altered.prefix(folder / "llama.cpp")
    for name in ("corpus.txt", "text.txt", "test.txt", "wiki.txt", "code/main.py"):
        (folder / name).write_text(text, "utf-8")
    chat = {"messages": [{"role": "user", "content": text}]}
    (folder / "chats.jsonl.gz").write_bytes(gzip.compress(json.dumps(chat).encode()))
    pq.write_table(pa.table({"article": [text]}), folder / "train.parquet")
    matrix = imatrix.collect(model, folder / "text.txt")
    stems = "part-1 part-2 code chat new reference imatrix model.imatrix"
    for name in [*(f"{stem}.gguf" for stem in stems.split()), "old.dat", "other.dat"]:
        matrix.save(folder / name)
    return folder


@pytest.mark.parametrize(
    "page", [p for p in PAGES if command_lines(p) or blocks(p, "python")], ids=lambda p: p.name
)
def test_the_examples_run(page, files, tmp_path):
    folder = shutil.copytree(files, tmp_path / "here", symlinks=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for config in blocks(page, "toml"):
        (folder / "release.toml").write_text(config, "utf-8")
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    script = "\n".join(command_lines(page))
    program = "\n".join(blocks(page, "python"))
    for command in (["bash", "-exc", script], [sys.executable, "-c", program]):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    known = [
        f"/{path.relative_to(ROOT).as_posix()}"
        for folder in ("imatrix", "scripts", "tests")
        for path in (ROOT / folder).rglob("*")
    ]
    named = re.findall(r"`([a-z_]+/[a-z_/.]+\.(?:py|h|jinja))`", page.read_text("utf-8"))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in known)] == []


def test_the_manual_stays_short():
    written = [page for page in PAGES if page != commands.PAGE]
    assert sum(len(page.read_text("utf-8").split()) for page in written) <= 22_000


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_command_reference_is_current():
    assert commands.PAGE.read_text("utf-8") == commands.page(), "python -m scripts.commands"


def test_the_keywords_types_are_current():
    assert commands.KEYWORDS.read_text("utf-8") == commands.keywords(), "python -m scripts.commands"
