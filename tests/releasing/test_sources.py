"""The real converter needs torch, so a script with its arguments stands in for it."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from imatrix.cli.llama_flags import LlamaCommand, reads_repositories
from imatrix.errors import EngineError, ModelError
from imatrix.options.run import Launch
from imatrix.releasing import credits
from imatrix.releasing.credits import Credits
from imatrix.releasing.sources import find_source
from scripts import random_models as models
from tests.repositories import serving

CARD = (
    "---\nlicense: other\nlicense_name: ours\nlicense_link: LICENSE\nbase_model:\n- a/parent\n---\n"
)
SCRIPT = """
import argparse, pathlib, shutil, sys
parser = argparse.ArgumentParser()
parser.add_argument("model", type=pathlib.Path)
parser.add_argument("--mmproj", action="store_true")
for flag in ("--outfile", "--outtype", "--model-name"):
    parser.add_argument(flag)
given = parser.parse_args()
with pathlib.Path(__file__).with_name("runs").open("a") as runs:
    runs.write("p" if given.mmproj else "m")
shutil.copyfile(given.model / "model.safetensors", given.outfile)
if "Unknown" in (given.model / "config.json").read_text():
    sys.exit("ERROR:hf-to-gguf:Model Unknown is not supported")
"""


@pytest.fixture(scope="module")
def gguf_model(tmp_path_factory):
    settings = {"file_type": 32, "license": "mit", "source_repo_url": "https://huggingface.co/o/m"}
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    return models.dense(path, layers=1, weight_type="BF16", settings=settings)


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "llama.cpp").mkdir()
    (folder / "convert_hf_to_gguf.py").write_text(SCRIPT)
    return folder


@pytest.fixture
def weights(tmp_path, gguf_model):
    (folder := tmp_path / "My Model's").mkdir()
    shutil.copy(gguf_model, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    (folder / "README.md").write_text(CARD)
    return folder


def test_a_gguf_stays_as_it_is_with_its_own_projectors(gguf_model, tmp_path):
    model = shutil.copy(gguf_model, tmp_path / "Seer-2B-BF16.gguf")
    own = ["Seer-2B.mmproj-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-model-f16.gguf"]
    own.append("mmproj-seer-2b-f16.gguf")
    for name in (*own, "mmproj-Other-9B-f16.gguf"):
        (tmp_path / name).touch()
    for given in (model, tmp_path):
        source = find_source(given, Launch())
        obtained = source.obtain(tmp_path / "unused")
        assert (source.name, source.nbytes) == ("Seer-2B", model.stat().st_size)
        assert (obtained.model, obtained.projectors) == (model, [tmp_path / name for name in own])
        assert source.credits == obtained.credits == Credits("o/m", "mit")
    shutil.copy(model, tmp_path / "Other-9B.gguf")
    with pytest.raises(ModelError, match="holds several models"):
        find_source(tmp_path, Launch())


def test_a_folder_is_converted_again_only_when_something_has_changed(weights, checkout, tmp_path):
    def obtain():
        return find_source(weights, Launch(llama_cpp=checkout)).obtain(tmp_path)

    first = obtain()
    assert first == obtain() and first.model == tmp_path / "My Model's-BF16.gguf"
    assert first.credits == Credits("o/m", "other", "ours")
    first.model.write_bytes(b"damaged")
    assert obtain() == first and (checkout / "runs").read_text() == "mm"
    (weights / "config.json").write_text('{"vision_config": {}}')
    assert obtain().projectors == [tmp_path / "mmproj-My Model's-BF16.gguf"]
    assert (checkout / "runs").read_text() == "mmmp"


def test_a_failed_conversion_gives_the_scripts_reason_and_leaves_nothing(
    weights, checkout, tmp_path
):
    (weights / "config.json").write_text('{"architectures": ["Unknown"]}')
    (output := tmp_path / "out").mkdir()
    source = find_source(weights / "model.safetensors", Launch(llama_cpp=checkout))
    with pytest.raises(ModelError, match="Model's: Model Unknown is not supported;"):
        source.obtain(output)
    (checkout / "convert_hf_to_gguf.py").write_text("import no_torch")
    with pytest.raises(EngineError, match=r"No module named 'no_torch'.*pip install -r"):
        source.obtain(output)
    assert not list(output.iterdir())


def test_without_the_script_the_message_has_a_line_that_converts(weights, checkout):
    with pytest.raises(ModelError, match="after running: git clone") as refusal:
        find_source(weights, Launch())
    _, *converting = shlex.split(str(refusal.value).rpartition(" && ")[2])
    subprocess.run([sys.executable, *converting], cwd=checkout.parent, check=True)
    assert find_source(checkout.parent / "My Model's.gguf", Launch()).name == "My Model's"


FROM_THE_HUB = """
import json, sys
from imatrix.options.run import Launch
from imatrix.releasing.sources import find_source
for model in sys.argv[1:]:
    got = find_source(model, Launch(llama_cpp="llama.cpp")).obtain(".")
    print(json.dumps([got.model.name, [path.name for path in got.projectors], got.credits]))
"""


def test_a_repository_gives_its_best_weights_and_no_more(weights, checkout, gguf_model, tmp_path):
    unwanted = ["consolidated.safetensors", "onnx/model.onnx", "tokenizing.py", "V-Q4_K_M.gguf"]
    trained = {file.name: file.read_bytes() for file in weights.iterdir()}
    converted = dict.fromkeys(["F16/V-F16.gguf", "mmproj-F16.gguf"], gguf_model.read_bytes())
    converted |= {"README.md": b"---\nlicense: apache-2.0\nbase_model: o/V\n---\n"}
    repositories = {
        "o/Tuned": trained | dict.fromkeys(unwanted, b"x"),
        "o/V-GGUF": converted | {"V-Q4_K_M.gguf": b"x"},
    }
    given = "o/Tuned", "hf://o/V-GGUF", "hf://o/V-GGUF/F16/V-F16.gguf"
    with serving(repositories, tmp_path / "home") as (environment, asked):
        command = [sys.executable, "-c", FROM_THE_HUB, *given]
        printed = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    link = "https://huggingface.co/o/Tuned/blob/main/LICENSE"
    assert list(map(json.loads, printed.splitlines())) == [
        ["Tuned-BF16.gguf", [], ["o/Tuned", "other", "ours", link]],
        *[["V-F16.gguf", ["mmproj-F16.gguf"], ["o/V", "apache-2.0", None, None]]] * 2,
    ]
    assert not asked & set(unwanted)


def test_a_command_that_reads_repositories_gets_hf_unresolved():
    app = typer.Typer()

    @app.command(cls=LlamaCommand)
    @reads_repositories
    def command(model: str = typer.Argument(metavar="MODEL")):
        print(model)

    assert CliRunner().invoke(app, ["-hf", "o/r:F16"]).output == "hf://o/r:F16\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_is_read_however_it_was_saved(tmp_path, encoding):
    (card := tmp_path / "README.md").write_text(CARD.replace("\n", " \n"), encoding, newline="\r\n")
    assert credits.of_card(card, None) == Credits("a/parent", "other", "ours")


def test_a_card_that_cannot_be_read_costs_only_its_licence(tmp_path, caplog):
    (card := tmp_path / "README.md").write_text("---\nlicense: [mit\n---\n")
    assert credits.of_card(card, None) == Credits()
    assert "README.md cannot be read for a licence" in caplog.text


def test_a_clone_or_a_cached_folder_tells_its_repository(tmp_path):
    assert credits.repository_of(tmp_path / "models--a-b--c-1.5/snapshots/123") == "a-b/c-1.5"
    (tmp_path / ".git").mkdir()
    for url, name in {
        "https://me:secret@huggingface.co/a/b": "a/b",
        "git@hf.co:a/b.git": "a/b",
        "https://example.org/a/b": None,
    }.items():
        (tmp_path / ".git/config").write_text(f'[remote "origin"]\n\turl = {url}\n')
        assert credits.repository_of(tmp_path) == name
