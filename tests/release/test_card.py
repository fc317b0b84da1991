"""The card, as a Markdown parser and huggingface_hub read it."""

import hashlib
import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import imatrix
from imatrix.builds import Build
from imatrix.engine.abi.version import public_name
from imatrix.errors import OptionError
from imatrix.evaluation.scores import Evaluation, Score
from imatrix.store.keys import Key
from imatrix.store.workdir import Record, WorkDir
from imatrix.workflows.release import credits, readme
from imatrix.workflows.release.card import Calibration, Contents, Extra, chart
from imatrix.workflows.release.card_template import OURS, CardTemplate
from imatrix.workflows.release.credits import Credits
from imatrix.workflows.release.inventory import Inventory
from imatrix.workflows.release.marked_card import MarkedCard
from imatrix.workflows.release.results import ReleasedModel
from imatrix.workflows.release.summary import warn_of_poor_plans
from imatrix.workflows.release.usage import Usage, prompt_format
from tests.support import convert, random_models
from tests.support.text import write_text

MARKUP = "a|b <script>x</script> [c](https://example.com) ![d](e) *f* {{ 7*7 }}\n---\n# g"
CHAT = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
KEYS = {"license": "mit", "pipeline_tag": "text-generation", "tags": ["gguf"]}


def model(tag, gigabytes, kld, name="M", **more):
    path = f"/private/{name}-{tag}.gguf"
    more = {"label": tag, "tag": tag, "parts": [path], "bits_per_weight": 4} | more
    return ReleasedModel(path, int(gigabytes * 1e9), kld, **more)


def contents(models=None, text="wiki.txt", **changes):
    usual = Contents(
        name="M",
        repo=None,
        credits=Credits(),
        usage=Usage(),
        models=models or [model("Q4_0", 4, 0.1)],
        evaluation=Evaluation(Score("base", 16 * 10**9), [], [], 4, 512, 1020, 1, text, [text]),
        builds=["b1"],
        calibration=Calibration([text], 100, 512),
        refining=None,
        options=[],
        custom={},
        chart="c.svg",
        extras=[Extra("settings", "M-release.toml", 100)],
    )
    return replace(usual, **changes)


def card(given, template=None):
    return MarkedCard().updated(*CardTemplate(template).render(given)).to_bytes().decode()


def parsed(text):
    """Every token of the text under the front matter, and the cells of each table's rows."""
    blocks = MarkdownIt("commonmark").enable("table").parse(ModelCard(text).text)
    rows, inside = [], False
    for block in blocks:
        if block.type in ("tr_open", "tr_close"):
            inside = block.type == "tr_open"
            if inside:
                rows.append([])
        elif inside and block.type == "inline":
            rows[-1].append("".join(child.content for child in block.children))
    return [token for block in blocks for token in (block, *(block.children or ()))], rows


def code(text, language):
    tokens, _ = parsed(text)
    return "".join(t.content for t in tokens if t.type == "fence" and t.info == language)


def test_a_models_own_text_adds_no_markup_and_no_link():
    def made(text, name):
        stated = Credits("o/m", "other", text, "javascript:alert(1)")
        usage = Usage(prompt=f"```\n{text}\n````\n<!-- imatrix:end -->")
        models = [model("Q4_0", 4, 0.1, name)]
        return card(contents(models, text, name=text, credits=stated, options=[text], usage=usage))

    name = "a|b [c](d) <b>*e*```"
    text = made(MARKUP, name)
    plain, _ = parsed(made("t", "n"))
    tokens, rows = parsed(text)
    assert [t.type for t in tokens if t.type != "text"] == [
        t.type for t in plain if t.type != "text"
    ]
    assert rows[1][:4] == [f"{name}-Q4_0.gguf", "Q4_0", "standard", "4.00 GB"]
    assert "{{ 7*7 }}" in "".join(token.content for token in tokens if token.type == "text")
    assert "javascript" not in text and "/private" not in text
    assert shlex.split(code(text, "sh"))[:3] == ["llama-cli", "-m", f"{name}-Q4_0.gguf"]
    assert MARKUP in code(text, "text")
    assert MarkedCard.read(text.encode()).own is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("Apache 2.0",), ("apache-2.0", None, None)),
        (("Our Own Terms",), ("other", "our-own-terms", "https://huggingface.co/o/m")),
        (
            ("qwen-research", None, "https://q.example"),
            ("other", "qwen-research", "https://q.example"),
        ),
        (("other", "ours", "https://example.com/l"), ("other", "ours", "https://example.com/l")),
        ((), (None, None, None)),
    ],
)
def test_the_licence_is_spelled_as_the_hub_wants_it(given, expected):
    data = ModelCard(card(contents(credits=Credits("o/m", *given)))).data
    assert (data.license, data.license_name, data.license_link) == expected


@pytest.mark.parametrize(
    ("usage", "stated", "expected"),
    [
        (Usage(), "translation", "translation"),
        (Usage(), "image-text-to-text", "text-generation"),
        (Usage(sees=True), "any-to-any", "image-text-to-text"),
        (Usage(hears=True), "null", "audio-text-to-text"),
        (Usage("embedding"), "sentence-similarity", "sentence-similarity"),
        (Usage("embedding"), "fill-mask", "feature-extraction"),
    ],
)
def test_the_sources_task_and_languages_stay_where_they_hold(tmp_path, usage, stated, expected):
    source = tmp_path / "README.md"
    source.write_text(f"---\npipeline_tag: {stated}\nlanguage: [no, zh-CN, EN, Klingon]\n---\n")
    data = ModelCard(card(contents(credits=credits.of_card(source, None), usage=usage))).data
    assert (data.pipeline_tag, data.language) == (expected, ["no", "zh", "en"])


def test_the_commands_fit_the_model():
    def commands(models=None, **changes):
        return code(card(contents(models, **changes)), "sh").splitlines()[:-1]

    planned = model("4_5bpw", 4, 0.1, "M-Q4_K_M_planned")
    assert commands([planned], repo="o/r") == [
        "llama-cli -hf o/r:4_5bpw",
        "llama-server -hf o/r:4_5bpw",
        "ollama run hf.co/o/r:Q4_K_M_PLANNED",
        "hf download o/r M-Q4_K_M_planned-4_5bpw.gguf --local-dir .",
    ]
    split = model("Q8_0", 4, 0.1, parts=["a.gguf", "b.gguf"])
    assert commands([split], repo="o/r", usage=Usage("embedding")) == [
        "llama-embedding -hf o/r:Q8_0 -p 'Your text'",
        "llama-server -hf o/r:Q8_0 --embeddings",
        "hf download o/r a.gguf b.gguf --local-dir .",
    ]
    [_, with_sound, _] = commands(usage=Usage(projector="p.gguf", hears=True))
    assert with_sound.startswith("llama-mtmd-cli -m M-Q4_0.gguf --mmproj p.gguf --audio ")


def test_the_prompt_has_a_system_message_only_if_the_template_takes_one():
    names = {"bos_token": "<s>"}
    assert prompt_format(CHAT, names) == "<s><system>{system_prompt}\n<user>{prompt}\n<assistant>"
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + CHAT
    assert prompt_format(strict, names) == "<s><user>{prompt}\n<assistant>"
    assert prompt_format("{% if", names) is None
    assert "Prompt format" not in card(contents())


def test_a_memory_gets_the_best_file_that_fits():
    standard = Score("", 47 * 10**8, 0.06)
    refined = model(
        "Q4_0_refined", 4.7, 0.04, label="Q4_0", standard=standard, standard_type="Q4_0"
    )
    planned = model("5G", 5, 0.02, standard=standard, standard_type="Q4_0")
    given = contents([model("Q2_K", 3, 0.3), model("Q4_0", 4.7, 0.06), refined, planned])
    beside = {each.tag: {4096: 10**9, 32768: 16 * 10**8} for each in given.models}
    _, rows = parsed(card(replace(given, beside=beside)))
    assert [row for row in rows if row[0].endswith("GiB")] == [
        ["4 GiB", "Q2_K", "-"],  # 4.29 GB
        ["6 GiB", "5G", "Q4_0_refined"],  # 6.44 GB
        ["8 GiB", "5G", "5G"],
    ]
    assert "For Q4_0, a file that is no larger" in card(given)
    assert [row[5:7] for row in rows[:5]] == [
        ["KL divergence", "Standard file"],
        ["0.3", "-"],
        ["0.06", "-"],
        ["0.04", "Q4_0: 0.06"],
        ["0.02", "Q4_0 at 4.70 GB: 0.06"],
    ]
    assert ">Q4_0_refined<" in chart(given)


@pytest.mark.parametrize(
    ("of_the_smaller", "equal"),
    [([0.09, 0.23, 0.29], True), ([0.11, 0.21, 0.31], False), ([0.1, 0.2, 3.0], False)],
    ids=["noise", "steadily worse", "far worse on a short text"],
)
def test_of_two_equal_files_the_smaller_is_taken(of_the_smaller, equal):
    models = [
        model(tag, gigabytes, np.mean(chunks), chunk_klds=chunks)
        for tag, gigabytes, chunks in [("S", 4, of_the_smaller), ("L", 4.1, [0.1, 0.2, 0.3])]
    ]
    text = card(contents(models, beside={"S": {512: 0}, "L": {512: 0}}))
    assert ("take them as equal: L and S." in text) == equal
    assert [row for row in parsed(text)[1] if "GiB" in row[0]] == [["4 GiB", "S" if equal else "L"]]


def test_each_kind_of_text_has_its_column_and_a_broken_file_only_its_reason():
    kinds = [Score("", 0, 0.25, source="built-in code"), Score("", 0, 0.5, source="a|b.txt")]
    broken = model("Q2_K", 2, 9, broken=f"it says {MARKUP}")
    text = card(contents([model("Q4_0", 4, 0.1, sources=kinds)], left_out=[broken]))
    tokens, rows = parsed(text)
    assert rows[rows.index(["File", "Code", "a|b.txt"]) + 1] == ["Q4_0", "0.25", "0.5"]
    assert text.count("Q2_K") == 1 and "html_inline" not in {token.type for token in tokens}


def test_a_plan_is_warned_of_only_if_a_stock_file_that_is_no_larger_beats_it(caplog):
    stock = [model("Q4_0", 4, 0.05), model("Q8_0", 8, 0.001)]
    planned = [model(f"{g}G", g, kld, planned=True) for g, kld in ((3, 0.2), (5, 0.06), (6, 0.02))]
    warn_of_poor_plans([*stock, *planned])
    [warning] = caplog.messages
    assert "M-5G.gguf measures worse than M-Q4_0.gguf" in warning


def test_a_template_of_the_publishers_replaces_ours(tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text(
        "---\nquantized_by: me\ntags: null\n---\n{% macro row(f) %}{{ name }} {{ f.tag }}"
        "{% endmacro %}{% for file in files %}{{ loop.index }}: {{ row(file) }}{% endfor %}"
    )
    text = card(contents(name="*M*"), template)
    assert ModelCard(text).data.to_dict() == {
        "pipeline_tag": "text-generation",
        "quantized_by": "me",
    }
    assert [t.content for t in parsed(text)[0] if t.type == "text"] == ["1: *M* Q4_0"]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        ("{% if repo %}{{ nmae }}{% endif %}", "'nmae' is undefined .did you mean 'name'"),
        ("{% for f in files %}{{ f.sise }}{% endfor %}", "'sise' is undefined"),
        ("{{ name.__class__ }}", "'__class__' is undefined"),
        ("{% include 'other' %}", "cannot use another file"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(tmp_path, second_line, cause):
    template = tmp_path / "mine.jinja"
    template.write_text(f"# Title\n{second_line}\n")
    with pytest.raises(OptionError, match=f"mine.jinja, line 2: .*{cause}"):
        imatrix.release(
            tmp_path / "no.gguf", tmp_path / "out", card_template=template, dry_run=True
        )


def test_a_template_that_fails_on_the_real_values_names_its_line(tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("# Title\n{{ name['__class__'] }}\n")
    with pytest.raises(OptionError, match=r"line 2: .*unsafe"):
        card(contents(), template)


def test_our_template_describes_every_variable():
    from imatrix.workflows.release.card import Example, File, OtherFile, Variables

    described = OURS.read_text("utf-8").partition("#}")[0]
    assert re.findall(r"^(\w+)  ", described, re.MULTILINE) == list(Variables.__annotations__)
    fields = {name for kind in (Example, File, OtherFile) for name in kind.__annotations__}
    assert set(re.findall(r" \.(\w+)", described)) == fields


class Hub:
    """Stands in for a `Destination`."""

    name = "o/r"

    def __init__(self):
        self.files = {}

    def digest(self, name):
        return hashlib.sha256(self.files[name].encode()).hexdigest() if name in self.files else None

    def fetch(self, name, folder):
        (folder / name).write_bytes(self.files[name].encode())
        return folder / name

    def put(self, files):
        for name, (path, digest) in files.items():
            self.files[name] = path.read_bytes().decode()
            assert self.digest(name) == digest


@pytest.fixture
def inventory(tmp_path):
    with WorkDir.locked(tmp_path / ".imatrix") as work:
        yield Inventory(work, destination=Hub())


def publish(inventory, text, keys=KEYS):
    path = readme.write(inventory, keys, text)
    readme.upload(inventory, path)
    return path


def edit(path, old, new):
    text = path.read_bytes().decode()
    assert old in text
    path.write_bytes(text.replace(old, new).encode())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_publishers_text_and_keys_survive_every_rerun(inventory, newline, caplog):
    path = readme.write(inventory, KEYS, "First.")
    edit(path, "license: mit\n", "# Asked for.\nlicense: gemma\nlanguage: [no]\n")
    edit(path, "tags:\n- gguf\n", "")
    edit(path, "<!-- imatrix:begin", "Above.\n\n<!-- imatrix:begin")
    path.write_bytes((path.read_text() + "\nBelow.\n").replace("\n", newline).encode())
    for task in ("translation", "summarization"):
        readme.write(inventory, KEYS | {"pipeline_tag": task, "base_model": "o/m"}, f"For {task}.")
        assert re.sub("<!--.*-->", "MARK", path.read_bytes().decode()).split(newline) == [
            *("---", "# Asked for.", "license: gemma", "language: [no]", f"pipeline_tag: {task}"),
            *("base_model: o/m", "---", "", "Above.", "", "MARK", "", f"For {task}.", "", "MARK"),
            *("", "Below.", ""),
        ]
    assert not caplog.messages


def test_an_edit_between_the_marks_is_kept_or_saved(inventory, caplog):
    path = readme.write(inventory, KEYS, "First.")
    edit(path, "First.", "Mine.")
    readme.write(inventory, KEYS, "First.")
    assert "Mine." in path.read_text()
    readme.write(inventory, KEYS, "Second.")
    assert "Second." in path.read_text()
    [warning] = caplog.messages
    assert "Mine." in Path(re.search(r"from (.*), and put", warning)[1]).read_text()


def test_a_readme_without_marks_stays_and_is_not_uploaded_until_it_has_them(inventory):
    path = inventory.folder / "README.md"
    path.write_text("Private.\n")
    second = publish(inventory, "First.")
    assert (path.read_text(), second.name) == ("Private.\n", "README.imatrix.md")
    assert inventory.destination.files == {"README.md": second.read_text()}
    path.write_text("Public.\n<!-- imatrix:begin -->\n<!-- imatrix:end -->\n")
    assert publish(inventory, "First.") == path and not second.exists()
    assert re.search(r"(?s)license: mit.*Public.*First", inventory.destination.files["README.md"])


def test_a_card_from_before_the_marks_is_replaced_here_and_on_the_hub(inventory):
    hub = inventory.destination
    hub.files["README.md"] = "Old."
    (inventory.folder / "README.md").write_text("Old.")
    outputs = {"README.md": hub.digest("README.md")}
    inventory.work.commit("card", Record(Key("write 1"), outputs=outputs))
    readme.write(inventory, KEYS, "First.")
    path = publish(inventory, "First.")
    assert hub.files == {"README.md": path.read_text()} and "Old." not in path.read_text()


def test_text_that_was_written_on_the_hub_stays(inventory, caplog):
    files = inventory.destination.files
    files["README.md"] = "---\nlicense: gemma\n---\n"
    path = publish(inventory, "First.")
    files["README.md"] += "There.\n"
    publish(inventory, "Second.")
    assert re.search(r"(?s)license: gemma.*Second.*There", path.read_text())
    edit(path, "There.", "Here.")
    publish(inventory, "Third.")
    path.unlink()
    publish(inventory, "Fourth.")
    assert re.search(r"(?s)Fourth.*Here", path.read_text())
    assert files == {"README.md": path.read_text()} and not caplog.messages

    files["README.md"] += "One.\n"
    edit(path, "Here.", "Another.")
    for text in ("Fifth", "Sixth"):
        publish(inventory, text)
        assert re.search(rf"(?s){text}.*Here.*One", files["README.md"])
        assert re.search(rf"(?s){text}.*Another", path.read_text())
    assert caplog.text.count("has changed in both") == 2

    files["README.md"] = "All mine."
    publish(inventory, "Seventh.")
    assert files == {"README.md": "All mine.", "README.imatrix.md": path.read_text()}


def test_a_build_is_named_by_its_package_or_its_tag(tmp_path):
    build = Build(tmp_path / "lib", (tmp_path / "include",))
    assert public_name(build, "unknown") is None
    git = ["git", "-C", tmp_path, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init"], ["commit", "--allow-empty", "-m", "One"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
    assert public_name(build, commit) == f"at commit {commit}"
    subprocess.run([*git, "tag", "b8000"], check=True)
    assert public_name(build, commit) == "b8000"
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/llama.cpp-9222-cpu_mkl_h261e0c4_0.json").touch()
    assert public_name(build, commit) == "b9222"


def test_a_whole_release_tells_of_its_projector_prompt_and_standard_file(cli, tmp_path):
    settings = {"name": "Tiny", "languages": ["no", "en"], "chat_template": CHAT}
    source = tmp_path / "Tiny-BF16.gguf"
    random_models.dense(source, width=96, layers=1, weight_type="BF16", settings=settings)
    writer = gguf.GGUFWriter(tmp_path / "mmproj-Tiny-F16.gguf", "clip")
    settings = {"type": "mmproj", "name": "Tiny", "vision_projection_dim": 96}
    convert.add_settings(writer, settings | {"clip_has_vision_encoder": True})
    convert.write(writer, [("mm.2.weight", np.ones((96, 32), np.float32))], "F16")
    write_text(tmp_path / "text.txt", 600)
    (tmp_path / "mended.jinja").write_text(CHAT.replace("<assistant>", "<mended>"))
    (tmp_path / "release.toml").write_text(
        'files = ["text.txt"]\ntest-file = ["text.txt"]\nchat-template-file = "mended.jinja"\n'
        '[[file]]\ntype = "Q4_0"\nrefine = true\n'
        '[[file]]\ntype = "Q4_0"\ntoken-embedding-type = "F16"\n'
    )
    small = "-c", 64, "--chunks", 4, "--test-chunks", 4, "-t", 1, "--mmproj-type", "F16"
    out = tmp_path / "out"
    words = "release", source, "-o", out, "--config", tmp_path / "release.toml", "--repo", "o/r"
    done = cli(*words, *small)
    assert done.returncode == 0, done.stderr
    text = (out / "README.md").read_text("utf-8")
    data = ModelCard(text).data
    assert (data.pipeline_tag, data.language) == ("image-text-to-text", ["no", "en"])
    assert code(text, "text") == "<s><system>{system_prompt}\n<user>{prompt}\n<mended>\n"
    assert "llama-mtmd-cli -hf o/r:Q4_0_" in code(text, "sh")
    assert "The calibration text included text.txt" in text
    assert re.search(r"custom\.gguf\): --token-embedding-type", text)
    assert "llama.cpp from llama-cpp-python 0." in text
    links = set(re.findall(r"\]\((.+?)\)", text))
    assert links == {path.name for path in out.iterdir()} - {".imatrix", "README.md"}

    again = cli(*words, *small, "--json")
    [refined] = [each for each in json.loads(again.stdout)["models"] if each["refined"]]
    for shown in (text, done.stdout):
        figure = re.search(r"Q4_0_refined .* Q4_0(?: at [^:]+)?: (\S+)", shown)[1]
        assert float(figure) == pytest.approx(refined["standard"]["kld"], rel=1e-3)
    assert (out / "README.md").read_text("utf-8") == text
