"""Every output replaces a file of its own kind, and no other."""

import shutil

import pytest

import imatrix
from imatrix.errors import OutputError
from imatrix.formats import file_kinds
from imatrix.formats.model import read_model
from imatrix.store.outputs import Kind
from tests.support import random_models as models

SMALL = {"ctx_size": 32, "chunks": 1, "threads": 1}
KINDS = {name: kind for name, kind in vars(file_kinds).items() if isinstance(kind, Kind)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "Tiny.gguf", width=64, layers=1)


@pytest.fixture(scope="module")
def made(model, peer_imatrix, tmp_path_factory):
    """A real file of each kind, under a name that starts with the kind's."""
    to = tmp_path_factory.mktemp("made")
    matrix = imatrix.collect(model, output=to / "IMATRIX", **SMALL)
    matrix.save(to / "IMATRIX.dat")
    shutil.copy(peer_imatrix(model), to / "IMATRIX.theirs")
    imatrix.quantize(model, to / "MODEL", "Q8_0")
    imatrix.write_corpus(model, to / "TEXT", chunks=1)
    pages = {"html": "PAGE", "svg": "CHART", "markdown": "MARKDOWN", "csv": "CSV"}
    outputs = {option: to / name for option, name in pages.items()}
    imatrix.evaluate(model, to / "MODEL", save_base=to / "SAVED_BASE", **outputs, **SMALL)
    imatrix.plan(
        model, to / "RECIPE", "6bpw", sensitivities=to / "SENSITIVITIES", check=False, **SMALL
    )
    return to


def test_each_file_is_of_its_own_kind_alone(made):
    for path in made.iterdir():
        assert [name for name, kind in KINDS.items() if kind.recognizes(path)] == [path.stem]


@pytest.mark.parametrize(
    ("victim", "command"),
    [
        ("MODEL", lambda model, out: imatrix.write_corpus(model, out)),
        ("MODEL", lambda model, out: imatrix.collect(model, output=out)),
        ("MODEL", lambda model, out: imatrix.load(out.with_name("IMATRIX")).save(out)),
        ("MODEL", lambda model, out: imatrix.convert(out.with_name("IMATRIX"), out)),
        ("MODEL", lambda model, out: imatrix.fix(out.with_name("IMATRIX"), model, out)),
        ("SAVED_BASE", lambda model, out: imatrix.evaluate(model, csv=out)),
        ("TEXT", lambda model, out: imatrix.evaluate(model, markdown=out)),
        ("TEXT", lambda model, out: imatrix.evaluate(model, save_base=out)),
        ("IMATRIX", lambda model, out: imatrix.quantize(model, out, "Q8_0")),
        ("IMATRIX.dat", lambda model, out: imatrix.quantize(model, out, "Q4_0", refine=True)),
        ("SENSITIVITIES", lambda model, out: imatrix.plan(model, out, "6bpw")),
    ],
)
def test_another_kind_of_file_is_refused_and_kept(model, made, victim, command):
    before = (made / victim).read_bytes()
    with pytest.raises(OutputError, match=f"{victim} exists and is not"):
        command(model, made / victim)
    assert (made / victim).read_bytes() == before


@pytest.mark.parametrize("command", ["collect", "corpus"])
def test_text_that_is_piped_in_is_an_input(cli, model, made, command):
    with (made / "TEXT").open() as text:
        done = cli(command, "-m", model, "-f", "-", "-o", made / "TEXT", "-c", 32, stdin=text)
    assert done.returncode == 1 and "also an input" in done.stderr


def test_only_the_very_same_model_is_removed_for_another_split(model, tmp_path):
    def other_matrix(tensors):
        tensors["blk.0.ffn_up.weight"] *= -1

    variant = models.dense(tmp_path / "variant", width=64, layers=1, alter=other_matrix)
    assert read_model(variant).lineage == read_model(model).lineage
    imatrix.quantize(model, output := tmp_path / "X.gguf", "Q8_0")
    imatrix.quantize(variant, output, "Q8_0", split_max_size="50K")
    assert output.exists()
    imatrix.quantize(model, output, "Q8_0", split_max_size="50K")
    assert not output.exists()


def test_a_refined_model_is_not_replaced_under_a_name_that_the_user_did_not_give(model, tmp_path):
    imatrix.quantize(model, tmp_path, ["Q4_0"], refine=True, **SMALL)
    with pytest.raises(OutputError, match=r"Tiny-Q4_0\.gguf is planned or refined"):
        imatrix.quantize(model, tmp_path, ["Q4_0", "Q8_0"])
