"""`imatrix corpus`, the options of each -f, and what an output records of its sources."""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import imatrix
from imatrix.cli import app
from imatrix.cli.dropin import translate
from imatrix.errors import FormatError, OptionError
from imatrix.formats import provenance
from imatrix.formats.model import read_model
from imatrix.text.chunks import Corpus, TextOptions
from tests.text.shapes import SHAPES, answer, user
from tests.text.test_chat import published
from tests.text.test_fields import lines
from tests.text.vocabularies import reference

SMALL = {"ctx_size": 16, "threads": 1, "workers": 1, "matmul": "ggml"}
WORDS = "Some words of calibration text."
# With the one source a.txt, which holds WORDS.
FIXTURE = Path(__file__).with_name("sources-1.gguf")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(lines({"x": "ax", "y": "ay"}))
    Path("b.jsonl").write_text(lines({"x": "bx", "y": "by"}))
    Path("c.jsonl").write_text(lines({"text": "c"}, {"text": 5}))


def test_the_command_writes_all_of_the_text_and_counts_it(cli, thin_model):
    Path("chat.json").write_text(json.dumps(SHAPES["DeepSeek"]))
    Path("qwen.jinja").write_text(published("Qwen-Qwen3-0.6B"), "utf-8")
    line = "-f c.jsonl -f chat.json --chat-template-file qwen.jinja -o out.txt --json"
    done = cli("corpus", "-m", thin_model, *line.split())
    turn = "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n"
    turn += "<think>\n%s\n</think>\n\n%s<|im_end|>\n"
    chat = (2 * turn) % tuple(f"zq{n}zq" for n in range(1, 7))
    assert Path("out.txt").read_text() == f"<s>c\n\n<s>{chat}", done.stderr
    tokens = 1 + len(chat.replace("<|im_start|>", ".").replace("<|im_end|>", "."))
    counts = [
        (s["documents"], s["tokens"], s["skipped"]) for s in json.loads(done.stdout)["sources"]
    ]
    assert counts == [(1, 2, 1), (1, tokens, 0)]
    assert "c.jsonl, line 2 holds int" in done.stderr


def test_the_written_text_gives_the_sums_of_its_source(thin_model):
    chats = [[user("Why so?"), answer("Because.", thinking=f"Hm {n}.")] for n in range(9)]
    report = imatrix.write_corpus(thin_model, "out.txt", texts=chats, ctx_size=16, chunks=6)
    assert (report.tokens, report.sources[0].documents) == (96, 2)
    direct = imatrix.collect(thin_model, texts=chats, chunks=6, **SMALL)
    text = Path("out.txt").read_text().removeprefix("<s>")
    again = imatrix.collect(thin_model, texts=[text], parse_special=True, **SMALL)
    for name in direct:
        np.testing.assert_array_equal(direct[name].squares, again[name].squares)


@pytest.mark.parametrize(
    ("name", "text"), [("llama-spm", "<s>Två  ord 🙂</s> x"), ("gpt-2", " Två 🙂<|endoftext|> x")]
)
def test_tokens_are_spelled_as_the_text_was(name, text):
    vocabulary = reference(name).vocabulary
    assert vocabulary.spell(vocabulary.tokenize(text, True)).decode() == text


@pytest.fixture
def texts_of(monkeypatch):
    """What a command line reads of each source, without starting a process for the engine."""
    found, gpt2 = [], reference("gpt-2")

    def write_corpus(model, output, files, progress, **options):
        corpus = Corpus(files, None, TextOptions(**options))
        for _, passage in corpus.passages(gpt2.tokenizer(), 99, False, whole=True):
            found.append(gpt2.vocabulary.spell(passage.tokens).decode())
        raise SystemExit

    def run(line):
        CliRunner().invoke(app, f"corpus -m m -o o {line}", catch_exceptions=False)
        return found

    monkeypatch.setattr("imatrix.tools.corpus.write_corpus", write_corpus)
    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-f a.jsonl --field x -f b.jsonl --field y", "ax by"),
        ("-fa.jsonl --field=y --file=b.jsonl --field x --shuffle", "ay bx"),
        ("-f a.jsonl -f b.jsonl --field y", "ay by"),
        ("--field x -f a.jsonl -f b.jsonl", "ax bx"),
        ("-f a.jsonl --field x -f b.jsonl -f c.jsonl", "ax bx c"),
        ("-f a.jsonl --field x -f a.jsonl --field y", "ax ay"),
    ],
)
def test_options_belong_to_the_file_before_them(texts_of, line, expected):
    assert texts_of(line) == expected.split()


@pytest.mark.parametrize(
    "line",
    [
        "--field x -f a.jsonl --field y -f b.jsonl",
        "-f a.jsonl -f b.jsonl --weight 3 --weight 1",
        "--weight 3 -f a.jsonl -f b.jsonl",
        "-f a.jsonl --encoding cp1252 --encoding utf-8",
        "-f a.jsonl --field x --column user=y",
    ],
)
def test_no_option_is_silently_overridden(texts_of, line):
    with pytest.raises(OptionError, match="put each after the -f"):
        texts_of(line)


def test_llama_imatrixs_command_line_keeps_them_in_place(tmp_path):
    line = "--encoding e -f a --field x -m m -f b --weight 2 --shuffle --json"
    assert translate(line.split(), {"XDG_CONFIG_HOME": str(tmp_path)}) == [
        *("collect", "--encoding=e", "--file=a", "--field=x", "--file=b", "--weight=2"),
        *("--shuffle", "--model=m", "--json"),
    ]


def test_only_the_sources_that_gave_a_chunk_are_recorded(thin_model):
    for name in "abc":
        Path(f"{name}.txt").write_text(name * 40)
    Path("short.txt").write_text("x")
    files = ["short.txt", "a.txt", "b.txt", "c.txt"]
    imatrix.collect(thin_model, files, from_chunk=1, chunks=2, output="out.gguf", **SMALL)
    found = imatrix.load("out.gguf")
    assert found.datasets == ["b.txt", "c.txt"]
    assert found.metadata["sources"] == [
        {"name": f"{n}.txt", "content": ["1:" + hashlib.sha256(n.encode() * 40).hexdigest()[:16]]}
        for n in "bc"
    ]


def test_the_calibration_text_is_known_by_its_content(thin_model):
    def seen(model, *files):
        corpus = Corpus(files)
        return provenance.calibrated_on(read_model(model), corpus.names, corpus.records())

    matrix = imatrix.collect(thin_model, texts=[WORDS[::-1]], **SMALL)
    other = imatrix.load(FIXTURE)
    both = matrix.copy()
    both.datasets += other.datasets
    both.metadata["sources"] = provenance.joined(
        matrix.metadata["sources"], other.metadata["sources"]
    )
    imatrix.quantize(thin_model, "q.gguf", "Q8_0", imatrix=both, threads=1)
    Path("a.txt").write_text("Other words under the same name.")
    Path("copy.txt.gz").write_bytes(gzip.compress(WORDS.encode("utf-16")))
    Path("folder").mkdir()
    shutil.copy("copy.txt.gz", "folder")
    assert seen("q.gguf", "a.txt", "copy.txt.gz", "folder") == ["copy.txt.gz", "folder"]


@pytest.mark.parametrize(
    ("name", "known"), [("a.txt", True), ("train-00000-of-00001.parquet", False)]
)
def test_a_name_decides_only_if_it_says_something_and_is_all_there_is(thin_model, name, known):
    header = read_model(thin_model)
    header.metadata["quantize.imatrix.dataset"] = f"/data/{name}"
    sources = [{"name": name, "content": ["1:0"]}]
    assert provenance.calibrated_on(header, [name], sources) == [name] * known


def test_merging_keeps_the_sources_of_all_inputs():
    first, second = imatrix.load(FIXTURE), imatrix.load(FIXTURE)
    second.metadata["sources"] = [{"name": "a.txt", "content": ["1:0"]}]
    merged = imatrix.merge([first, second, first])
    assert merged.metadata["sources"] == first.metadata["sources"] + second.metadata["sources"]
    Path("bad.gguf").write_bytes(FIXTURE.read_bytes().replace(b'"content"', b'"kontent"'))
    with pytest.raises(FormatError, match="'sources' is malformed"):
        imatrix.load("bad.gguf")
