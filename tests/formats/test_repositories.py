import subprocess
import sys

import pytest

from imatrix.errors import ModelError
from imatrix.formats import names
from imatrix.formats.hub import Address, Repository
from tests.support.repositories import serving

FILES = [
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "imatrix-Q4_K_M.gguf",
    "mmproj-M-f16.gguf",
    "M-Q4_K_M.gguf.sha256",
    "M-Q8_0.gguf",
    "M.f16.gguf",
    "M-q4_k_m.gguf",
]


def chosen(kind, files):
    return Repository(Address("o/r", None, kind), "", dict.fromkeys(files, 1)).model_file()


@pytest.mark.parametrize(
    ("kind", "available", "expected"),
    [("latest", 8, 7), ("latest", 7, 5), ("latest", 5, 1), ("F16", 8, 6), ("bf16", 8, 1),
     ("q8_0", 8, 5)],
)  # fmt: skip
def test_the_file_is_chosen_by_llama_cpps_rules(kind, available, expected):
    assert chosen(kind, FILES[:available]) == FILES[expected]


def test_without_a_type_the_most_precise_file_is_chosen():
    assert chosen(None, FILES) == FILES[1]
    sizes = {"M-IQ2_M.gguf": 3, "M-Q4_K_M.gguf": 5}
    sizes |= {"M-Q6_K-00001-of-00002.gguf": 4, "M-Q6_K-00002-of-00002.gguf": 3}
    assert Repository(Address("o/r"), "", sizes).model_file() == "M-Q6_K-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("hf://o/r/", ("o/r", None, None, None)),
        ("HF:/o/r@refs/pr/12:Q8_0", ("o/r", "refs/pr/12", "Q8_0", None)),
        ("hf://o/r@refs/pr/12", ("o/r", "refs/pr/12", None, None)),
        ("hf:\\o\\r@v1\\a\\m.gguf", ("o/r", "v1", None, "a/m.gguf")),
        ("hf://o/r/a/i.dat@v1", ("o/r", "v1", None, "a/i.dat")),
        ("hf://o/r/../m.gguf", None),
        ("o/r", None),
    ],
)
def test_every_form_of_address(given, expected):
    assert Address.parse(given) == expected


def test_a_type_that_is_not_there_is_answered_with_those_that_are():
    with pytest.raises(ModelError, match=r"no model of the type Q4_K; it has .*M-Q8_0\.gguf"):
        chosen("Q4_K", FILES)
    with pytest.raises(ModelError, match="no GGUF model"):
        chosen(None, ["model.safetensors"])


@pytest.mark.parametrize(
    "file", ["M-7B-BF16.gguf", "M-7B.fp16.gguf", "M-7B.gguf", "M-7B-Q4_K_M-00001-of-00003.gguf"]
)
def test_a_models_name_is_its_files_without_the_type(file):
    assert names.model_name(file) == "M-7B"


COMMANDS = """
import sys
from typer.testing import CliRunner
from imatrix.cli import app
from imatrix.cli.dropin import translate
for line in sys.argv[1:]:
    done = CliRunner().invoke(app, translate(line.split()) if line[0] == "-" else line.split())
    print(done.exception)
"""


def test_every_command_takes_hf_and_then_works_offline(tmp_path, peer_imatrix, thin_model):
    """The files are no models, so that each command says which one it was given."""
    files = dict.fromkeys(
        ["M-F16.gguf", "M-Q4_K_M.gguf", "M-Q8_0.gguf", "other.gguf"], b"Some text."
    )
    (tmp_path / "i").symlink_to(peer_imatrix(thin_model))
    (tmp_path / "t").write_text("Some text.")
    lines = {
        "quantize -hf o/r:q8_0 Q4_0": "M-Q8_0.gguf is a text file",
        "evaluate --hf-repo=o/r quant.gguf -f t": "M-F16.gguf is a text file",
        "check i -hf o/r:Q8_0 -hff other.gguf": "other.gguf is a text file",
        "convert i -o out -m hf://o/r:Q8_0": "M-Q8_0.gguf is a text file",
        "-hf o/r -f t": "M-Q4_K_M.gguf is a text file",
        "collect -hf o/typo": "Cannot fetch hf://o/typo",
    }
    with serving({"o/r": files}, tmp_path / "home") as (environment, _):
        for offline in ("0", "1"):
            done = subprocess.run(
                [sys.executable, "-c", COMMANDS, *lines],
                **{"env": environment | {"HF_HUB_OFFLINE": offline}, "cwd": tmp_path},
                **{"capture_output": True, "text": True, "check": True},
            )
            for expected, said in zip(lines.values(), done.stdout.splitlines(), strict=True):
                assert expected in said
