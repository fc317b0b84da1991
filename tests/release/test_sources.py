"""The real converter needs torch, so a script with its arguments stands in for it."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import typer
from typer.testing import CliRunner

from imatrix.cli.llama_flags import LlamaCommand
from imatrix.errors import EngineError, ModelError, OptionError
from imatrix.options.run import Launch
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release import credits
from imatrix.workflows.release.converter import Converting
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.lookup import find_source
from tests.support import convert, random_models as models
from tests.support.converter import SCRIPT
from tests.support.repositories import serving

CARD = (
    "---\nlicense: other\nlicense_name: ours\nlicense_link: LICENSE\nbase_model:\n- a/parent\n---\n"
)


def projector(path, name="tiny llama", width=models.WIDTH, kind="mmproj", more=()):
    """With the keys of llama.cpp's MmprojModel, or without a `kind` those of LLaVA's script."""
    writer = gguf.GGUFWriter(path, "clip")
    settings = {"type": kind, "name": name, "vision_projection_dim": width if kind else 768}
    convert.add_settings(writer, {key: value for key, value in settings.items() if value})
    tensors = dict.fromkeys(["mm.2.weight", *more], np.ones((width, 32), np.float32))
    convert.write(writer, tensors.items(), "F16")
    return path


@pytest.fixture(scope="module")
def gguf_model(tmp_path_factory):
    settings = {"file_type": 32, "license": "mit", "source_repo_url": "https://huggingface.co/o/m"}
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    return models.dense(path, layers=1, weight_type="BF16", settings=settings)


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
        projector(tmp_path / name)
    for given in (model, tmp_path):
        source = find_source(given, Converting(Launch()))
        obtained = source.obtain(WorkDir(tmp_path / "unused"))
        assert (source.name, source.nbytes) == ("Seer-2B", model.stat().st_size)
        assert (obtained.model, obtained.projectors) == (model, [tmp_path / name for name in own])
        assert source.credits == obtained.credits == Credits("o/m", "mit")
    shutil.copy(model, tmp_path / "Other-9B.gguf")
    with pytest.raises(ModelError, match="holds several models"):
        find_source(tmp_path, Converting(Launch()))


@pytest.mark.parametrize(
    ("file", "header", "cause"),
    [
        ("mmproj-F16.gguf", b"ten bytes\n", "it is a text file"),
        ("mmproj-F16.gguf", "the model", "it is no projector"),
        ("mmproj-Seer.gguf", {"width": 128}, "width"),
        ("mmproj-Seer.gguf", {"width": 128, "kind": None}, "width"),
        ("mmproj-Seer.gguf", {"more": ["v.deepstack.5.fc2.weight"]}, "width"),
        ("mmproj-Seer.gguf", {"name": "Other"}, "it is for 'Other'"),
        ("mmproj-F16.gguf", {"name": None}, "nothing says"),
        ("mmproj-Seer.gguf", {"name": "openai/clip-vit-large", "kind": None}, None),
    ],
)
def test_a_projector_must_fit_the_model(gguf_model, tmp_path, caplog, file, header, cause):
    model = shutil.copy(gguf_model, tmp_path / "Seer.gguf")
    if isinstance(header, dict):
        projector(tmp_path / file, **header)
    else:
        (tmp_path / file).write_bytes(header if isinstance(header, bytes) else model.read_bytes())
    assert find_source(model, Converting(Launch())).projectors == ([] if cause else [file])
    assert (cause or "") in caplog.text


def test_a_model_that_takes_images_is_refused_with_only_a_wrong_projector(tmp_path):
    model = models.dense(tmp_path / "Seer.gguf", width=64, chat_template="{{ part.image }}")
    projector(tmp_path / "mmproj-F16.gguf", width=128)
    with pytest.raises(ModelError, match="takes images or sound, but mmproj-F16"):
        find_source(model, Converting(Launch()))
    projector(tmp_path / "mmproj-Seer.gguf", width=64)
    assert find_source(model, Converting(Launch())).projectors == ["mmproj-Seer.gguf"]


@pytest.mark.parametrize(
    ("config", "made"),
    [
        ({"audio_config": {"d_model": 8}}, True),
        ({"thinker_config": {"audio_config": {"d_model": 8}}}, True),
        ({"architectures": ["Listed"]}, True),
        ({"architectures": ["Listed", "Blind"]}, False),
        ({"architectures": ["Plain"], "vision_config": None, "audio_token_id": 3}, False),
    ],
)
def test_a_model_that_takes_images_or_sound_gets_its_projector(
    weights, checkout, tmp_path, config, made
):
    (checkout / "conversion").mkdir()
    registry = 'TEXT_MODEL_MAP = {"Plain": "a"}\nMMPROJ_MODEL_MAP: dict = {\n"Listed": "a",\n}'
    (checkout / "conversion/__init__.py").write_text(registry)
    (weights / "config.json").write_text(json.dumps(config | {"hidden_size": models.WIDTH}))
    projector(weights / "mmproj-F16.gguf", "Other")
    obtained = find_source(weights, Converting(Launch(llama_cpp=checkout))).obtain(
        WorkDir(tmp_path)
    )
    assert obtained.projectors == ([tmp_path / "mmproj-My Model's-BF16.gguf"] if made else [])


@pytest.mark.parametrize("file", ["conversion/llama.py", "gguf-py/gguf/vocab.py"])
def test_a_change_to_the_converters_packages_converts_again(weights, checkout, tmp_path, file):
    (checkout / file).parent.mkdir(parents=True)
    for text in ("old = 1", "old = 1", "new = 1"):
        (checkout / file).write_text(text)
        find_source(weights, Converting(Launch(llama_cpp=checkout))).obtain(WorkDir(tmp_path))
    assert (checkout / "runs").read_text() == "mm"


def test_the_converter_ends_with_a_release_that_is_killed(weights, checkout, tmp_path):
    mark = "import os, time\nopen('new', 'w').write(str(os.getpid()))\nos.rename('new', 'pid')\n"
    (checkout / "convert_hf_to_gguf.py").write_text(mark + "time.sleep(60)")
    with subprocess.Popen([sys.executable, "-c", FROM_THE_HUB, weights], cwd=tmp_path) as release:
        while not (tmp_path / "pid").exists() and release.poll() is None:
            time.sleep(0.05)
        converter = psutil.Process(int((tmp_path / "pid").read_text()))
        release.kill()
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while converter.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_folder_is_converted_again_only_when_something_has_changed(weights, checkout, tmp_path):
    def obtain():
        return find_source(weights, Converting(Launch(llama_cpp=checkout))).obtain(
            WorkDir(tmp_path)
        )

    first = obtain()
    assert first == obtain() and first.model == tmp_path / "My Model's-BF16.gguf"
    assert first.credits == Credits("o/m", "other", "ours")
    first.model.write_bytes(b"damaged")
    assert obtain() == first and (checkout / "runs").read_text() == "mm"
    (weights / "config.json").write_text('{"vision_config": {"depth": 1}}')
    assert obtain().projectors == [tmp_path / "mmproj-My Model's-BF16.gguf"]
    assert (checkout / "runs").read_text() == "mmmp"


def test_a_failed_conversion_gives_the_scripts_reason_and_leaves_nothing(
    weights, checkout, tmp_path
):
    (weights / "config.json").write_text('{"architectures": ["Unknown"]}')
    (output := tmp_path / "out").mkdir()
    source = find_source(weights / "model.safetensors", Converting(Launch(llama_cpp=checkout)))
    with pytest.raises(ModelError, match="Model's: Model Unknown is not supported;"):
        source.obtain(WorkDir(output))
    (checkout / "convert_hf_to_gguf.py").write_text("import no_torch")
    with pytest.raises(EngineError, match=r"No module named 'no_torch'.*pip install -r"):
        source.obtain(WorkDir(output))
    assert not list(output.iterdir())


def test_without_the_script_the_message_has_a_line_that_converts(weights, checkout):
    with pytest.raises(ModelError, match="after running: git clone") as refusal:
        find_source(weights, Converting(Launch()))
    _, *converting = shlex.split(str(refusal.value).rpartition(" && ")[2])
    subprocess.run([sys.executable, *converting], cwd=checkout.parent, check=True)
    assert (
        find_source(checkout.parent / "My Model's.gguf", Converting(Launch())).name == "My Model's"
    )


def test_the_index_decides_which_weights_count(weights, checkout):
    def found(*files):
        index = {"weight_map": {f"tensor {number}": file for number, file in enumerate(files)}}
        (weights / "model.safetensors.index.json").write_text(json.dumps(index))
        return find_source(weights, Converting(Launch(llama_cpp=checkout))).weights

    (weights / "draft").mkdir()
    named = ["draft/head.safetensors", "model.safetensors", "mtp.safetensors"]
    for file in (named[0], named[2], "model-old.safetensors"):
        (weights / file).touch()
    assert found(*named) == named
    with pytest.raises(ModelError, match=r"lacks lost\.safetensors, which its model"):
        found("model.safetensors", "lost.safetensors")
    with pytest.raises(ModelError, match="outside the model's folder"):
        found("../model.safetensors")
    for file in list(weights.glob("*.safetensors")):
        file.unlink()
    assert found(named[0]) == named[:1]


# The two functions by which transformers gets at a model's code, and its question to the user.
TRANSFORMERS = """
import runpy
def resolve_trust_remote_code(trust, name, has_local_code, has_remote_code):
    if trust is None:
        raise ValueError("The repository contains custom code")
def get_cached_module_file(path):
    return path
def get_class_in_module(path):
    runpy.run_path(str(path))
"""
LOADS_A_TOKENIZER = """
from transformers import dynamic_module_utils as loader
try:
    loader.resolve_trust_remote_code({trust}, given.model, False, True)
    loader.get_class_in_module(loader.get_cached_module_file({file}))
except OSError:
    pass
"""


@pytest.mark.parametrize("trust", [True, None])
def test_the_converter_runs_code_only_on_the_users_word(weights, checkout, tmp_path, trust):
    """The code lies elsewhere, as when a tokenizer names another repository's."""
    (checkout / "transformers").mkdir()
    (checkout / "transformers/__init__.py").touch()
    (checkout / "transformers/dynamic_module_utils.py").write_text(TRANSFORMERS)
    (code := tmp_path / "tokenizing.py").write_text("open(__file__ + '.ran', 'w').close()")
    loading = LOADS_A_TOKENIZER.format(trust=trust, file=repr(str(code)))
    (checkout / "convert_hf_to_gguf.py").write_text(SCRIPT + loading)
    launch = Launch(llama_cpp=checkout)
    with pytest.raises(ModelError, match="add --trust-remote-code"):
        find_source(weights, Converting(launch)).obtain(WorkDir(tmp_path))
    assert not (tmp_path / "tokenizing.py.ran").exists()
    find_source(weights, Converting(launch, trusts_code=True)).obtain(WorkDir(tmp_path))
    assert (tmp_path / "tokenizing.py.ran").exists()


def test_a_folders_code_is_shown_and_counts_only_if_it_is_trusted(weights, checkout, tmp_path):
    telling = "open(__file__ + '.saw', 'a').write(str(len(list(given.model.glob('*.py')))))"
    (checkout / "convert_hf_to_gguf.py").write_text(SCRIPT + telling)
    for trusted in (False, True):
        for text in ("old = 1", "newer = 1"):
            (weights / "tokenizing.py").write_text(text)
            converting = Converting(Launch(llama_cpp=checkout), trusts_code=trusted)
            find_source(weights, converting).obtain(WorkDir(tmp_path))
    assert (checkout / "convert_hf_to_gguf.py.saw").read_text() == "011"


def test_the_converter_runs_in_the_python_that_is_named(weights, checkout, tmp_path, monkeypatch):
    def convert_in(python, llama_cpp=checkout):
        source = find_source(weights, Converting(Launch(llama_cpp=llama_cpp), python))
        source.obtain(WorkDir(tmp_path))
        return source.converter

    venv.create(environment := tmp_path / "environment", symlinks=os.name != "nt")
    [packages] = environment.rglob("site-packages")
    (packages / "only_here.py").touch()
    (checkout / "convert_hf_to_gguf.py").write_text("import only_here" + SCRIPT)
    with pytest.raises(EngineError, match=r"only_here.*--converter-python"):
        convert_in(None)
    python = convert_in(environment).python
    monkeypatch.setenv("PATH", str(python.parent))
    assert convert_in(python).python == convert_in("python").python == python
    assert (checkout / "runs").read_text() == "m"
    (packages / "transformers-5.0.dist-info").mkdir()
    convert_in(environment)
    assert (checkout / "runs").read_text() == "mm"

    installed = Path(shutil.copy(checkout / "convert_hf_to_gguf.py", python.parent))
    assert convert_in(environment, None).script == installed
    for wrong in (tmp_path / "missing", checkout, weights / "config.json"):
        with pytest.raises(OptionError, match="is no Python"):
            convert_in(wrong)


FROM_THE_HUB = """
import json, sys
from pathlib import Path
from imatrix.options.run import Launch
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release.converter import Converting
from imatrix.workflows.release.lookup import find_source
for model in sys.argv[1:]:
    got = find_source(model, Converting(Launch(llama_cpp="llama.cpp"))).obtain(WorkDir(Path(".")))
    print(json.dumps([got.model.name, [path.name for path in got.projectors], got.credits]))
"""


def test_a_repository_gives_its_best_weights_and_no_more(weights, checkout, gguf_model, tmp_path):
    unwanted = ["consolidated.safetensors", "onnx/model.onnx", "tokenizing.py", "V-Q4_K_M.gguf"]
    unwanted.append("mmproj-Q8_0.gguf")
    trained = {file.name: file.read_bytes() for file in weights.iterdir()}
    converted = {"F16/V-F16.gguf": gguf_model.read_bytes()}
    converted["mmproj-F16.gguf"] = projector(tmp_path / "own.gguf").read_bytes()
    converted["mmproj-Q8_0.gguf"] = projector(tmp_path / "other.gguf", "Other").read_bytes()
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
        ["Tuned-BF16.gguf", [], ["o/Tuned", "other", "ours", link, None, []]],
        *[["V-F16.gguf", ["mmproj-F16.gguf"], ["o/V", "apache-2.0", None, None, None, []]]] * 2,
    ]
    assert not asked & set(unwanted)


def test_a_command_gets_hf_unresolved():
    app = typer.Typer()

    @app.command(cls=LlamaCommand)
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
