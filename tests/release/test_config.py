"""A release from a TOML file, and the one that it writes."""

import json
import shutil
import tomllib
from pathlib import Path

import gguf
import pytest

import imatrix
from imatrix.workflows.release.order import take_order
from tests.release.test_run import contents, tiny
from tests.support.text import write_text

TEMPLATE = "{# " + "long " * 200 + "#}{% for m in messages %}<{{ m.content }}>{% endfor %}"
CONFIG = """\
model = "../Tiny-BF16.gguf"
output = "out"
chat-template-file = "mended.jinja"
files = [{ path = "text.txt", shuffle = 3 }]
ctx-size = 64
chunks = 4
test-chunks = 2
threads = 1
generate = 0

[[file]]
type = "Q4_0"

[[file]]
type = "Q4_K_L"

[[file]]
type = "Q4_0"
refine = true

[[file]]
size = "5.5bpw"
only-types = "legacy"

[[file]]
type = "Q5_0"
tensor-type = ["attn_v=q8_0"]

[[file]]
type = "Q5_0"
pure = true
name = "small"
"""


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("configured") / "settings").mkdir()
    tiny(folder.parent / "Tiny-BF16.gguf")
    write_text(folder / "text.txt", 900)
    (folder / "mended.jinja").write_text(TEMPLATE)
    (folder / "release.toml").write_text(
        CONFIG, "utf-8-sig", newline="\r\n"
    )  # As Notepad saves it.
    return folder / "release.toml"


@pytest.fixture(scope="module")
def made(cli, config):
    done = cli("release", "--config", config, "--json")
    assert done.returncode == 0, done.stderr
    return {each["tag"]: each for each in json.loads(done.stdout)["models"]}


def test_each_file_has_its_own_settings(made):
    assert {tag: each["refined"] for tag, each in made.items()} == {
        **dict.fromkeys(["Q4_0", "Q4_K_L", "5_5bpw", "Q5_0_custom", "small"], False),
        "Q4_0_refined": True,
    }
    found = {tag: types(each["path"]) for tag, each in made.items()}
    assert found["Q4_K_L"]["token_embd.weight"] == "Q8_0"
    assert found["Q4_0"]["token_embd.weight"] == "Q4_0"
    assert found["Q5_0_custom"]["blk.0.attn_v.weight"] == "Q8_0"
    assert set(found["small"].values()) == {"F32", "Q5_0"}
    for each in made.values():
        fields = gguf.GGUFReader(each["path"]).fields
        assert fields["tokenizer.chat_template"].contents() == TEMPLATE
        assert ("quantize.refined.run" in fields) == each["refined"]


def test_a_refined_or_planned_file_has_the_standard_one_beside_it(made, config, tmp_path):
    assert made["Q4_0_refined"]["standard"]["kld"] == made["Q4_0"]["kld"]
    assert made["Q4_0"]["standard"] is None
    planned, model = made["5_5bpw"], config.parent.parent / "Tiny-BF16.gguf"
    matrix = config.with_name("out") / "Tiny.imatrix"
    imatrix.quantize(model, tmp_path / "stock.gguf", planned["standard_type"], imatrix=matrix)
    [stock] = imatrix.evaluate(model, tmp_path / "stock.gguf", ctx_size=64, chunks=2).models
    assert planned["standard"]["kld"] == pytest.approx(stock.kld)


def test_its_own_settings_repeat_a_release_elsewhere(made, config, tmp_path):
    out = config.with_name("out")
    text = (out / "Tiny-release.toml").read_text("utf-8")
    assert "/" not in text and len(tomllib.loads(text)["file"]) == 6
    published = out / "Tiny-release.toml", out / "Tiny-chat.jinja"
    for path in (*published, config.with_name("text.txt"), config.parent.parent / "Tiny-BF16.gguf"):
        shutil.copy(path, tmp_path)
    again = imatrix.release(
        output=tmp_path / "again", config=tmp_path / published[0].name, threads=1
    )
    assert (again.settings.read_text("utf-8"), len(again.models)) == (text, 6)
    for model in again.models:
        assert model.kld == made[model.tag]["kld"]
        assert Path(model.path).name == Path(made[model.tag]["path"]).name


def test_a_new_name_makes_nothing_again(made, config, tmp_path):
    folder = shutil.copytree(config.with_name("out"), tmp_path / "out")
    other = config.with_name("renamed.toml")
    other.write_text(CONFIG.replace("refine = true", 'refine = true\nname = "best"'))
    before, stages = contents(folder), set()
    imatrix.release(output=folder, config=other, progress=lambda r: stages.add(r.description))
    assert contents(folder)["Tiny-Q4_0_refined-best.gguf"] == before["Tiny-Q4_0_refined.gguf"]
    assert "Tiny-Q4_0_refined.gguf" not in contents(folder) and not stages


def test_the_command_line_wins(config, tmp_path):
    def foreseen(**options):
        result = imatrix.release(output=tmp_path, config=config, dry_run=True, **options)
        return {model.tag for model in result.models}

    assert foreseen(types="Q8_0") == {"Q8_0"}
    assert "Q4_0_refined" not in foreseen(refine=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("refine =", "refin =", r"line 19, in \[\[file\]\] 3: .*'refin'.*Did you mean 'refine'"),
        ("test-chunks", "test_chunks", r"line 7: .*Did you mean 'test-chunks'"),
        ('"Q4_K_L"', '"Q4_KL"', r"line 15, in \[\[file\]\] 2: .*Did you mean 'Q4_K_L'"),
        ('"legacy"', '"legasy"', r"line 23, .*Did you mean 'legacy'"),
        ("attn_v=q8_0", "attn_v=q80", r"line 27, .*Did you mean 'Q8_0'"),
        ("threads = 1", 'flash-attn = "of"', r"line 8: .*Did you mean 'off'"),
        ("chunks = 4", "chunks = true", r"line 6: --chunks takes a whole number"),
        ("refine = true", 'refine = "yes"', r"line 19, .*True or False"),
        ("5.5bpw", "5.5 bits", r"line 22, .*--size takes"),
        ("mended.jinja", "mendd.jinja", r"line 3: .*Did you mean 'mended.jinja'"),
        ("shuffle", "shufle", r"line 4: .*Did you mean 'shuffle'"),
        ("pure = true", "chunks = 3", r"line 31, .*above the first"),
        ("threads = 1", 'name = "x"', r"line 8: .*belongs in a \[\[file\]\]"),
        ('type = "Q4_K_L"', "", r"line 14, .*either a type or a size"),
        ('only-types = "legacy"', "pure = true", r"in \[\[file\]\] 4: --size takes no --pure"),
        ('"small"', '"Q8_0"', r"line 32, .*claims the type Q8_0"),
        ('"small"', '"../small"', r"line 32, .*would have no tag"),
        ('"small"', '"Q4_0_refined"', r"would answer to one tag"),
        ('output = "out"', "", r"There is no output"),
        ("chunks = 4", "chunks = = 4", r"cannot be read: .*line 6"),
    ],
)
def test_a_wrong_key_or_value_is_refused_with_its_place(config, old, new, message):
    wrong = config.with_name("wrong.toml")
    wrong.write_text(CONFIG.replace(old, new, 1).replace('"out"', '"never"'))
    with pytest.raises(imatrix.OptionError, match=message):
        imatrix.release(config=wrong)
    assert not config.with_name("never").exists()


def test_each_file_has_its_own_memory_and_speed(tmp_path):
    (path := tmp_path / "release.toml").write_text(
        'model = "m.gguf"\noutput = "out"\nfit-context = 4096\nfit-in = ["8G"]\n'
        '[[file]]\nfit-in = "12G"\nfit-context = 32768\nas-fast-as = "q4_k_m"\n'
        '[[file]]\nsize = "4bpw"\n[[file]]\ntype = "Q8_0"\n'
    )
    order = take_order({"config": path}, None)
    assert [size.keywords() for size in order.sizes] == [
        {"fit_in": "8G", "fit_context": 4096},
        {"fit_in": "12G", "fit_context": 32768, "as_fast_as": "Q4_K_M"},
        {"size": "4bpw"},
    ]
    assert len(order.wanted) == 4
