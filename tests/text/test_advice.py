"""Each piece of advice in a message is followed, and works. That about fields is in test_fields."""

import gzip
import json
import sys
import tomllib
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest

import imatrix
from imatrix.errors import OptionError, TextError
from imatrix.text import sources
from imatrix.text.chunks import Corpus, TextOptions
from imatrix.text.cutter import Feed
from imatrix.text.readers import json_values
from tests.text.test_chat import said
from tests.text.test_files import table
from tests.text.vocabularies import flat, reference

ONE = '{"text": "one"}\n'
PACKED = gzip.compress(b"one", mtime=0)
LATIN = "café noir".encode("cp1252")
WIDE = "one".encode("utf-16le")
CUT = "“one".encode()[1:]


def advising(advice, kind=TextError):
    return pytest.raises(kind, match=advice)


@pytest.mark.parametrize(
    ("name", "content", "advice", "mended", "expected"),
    [
        ("a.txt", LATIN, "or save it as UTF-8", "café noir", "^café noir"),
        ("a.txt", CUT, "cut inside a character, start at byte 3", CUT[3 - 1 :], "^one"),
        ("a.txt", b"\xc3", "fetch the file again", "é", "^é"),
        ("a.txt", "", "give a file that has", "one", "^one"),
        ("a.gz", PACKED[:-9], "fetch it again", PACKED, "^one"),
        ("a.jsonl", ONE + '{"text": ', "line 2.*mend", ONE + '{"text": "2"}', "^one^2"),
        ("a.jsonl", ONE + '{"text": ', "line 2.*remove that record", ONE, "^one"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mending_a_file(read, write, name, content, advice, mended, expected):
    with advising(advice):
        read(write(name, content))
    assert read(write(name, mended)) == expected


@pytest.mark.parametrize(
    ("name", "content", "advice", "options", "expected"),
    [
        ("a.txt", LATIN, r"--encoding \(windows-1252", {"encoding": "windows-1252"}, "^café noir"),
        ("a.txt", b"\x93a\x94", "else name .* --encoding", {"encoding": "windows-1252"}, "^“a”"),
        ("a.txt", WIDE, "--encoding utf-16le", {"encoding": "utf-16le"}, "^one"),
        ("a.json", '{"text": 1, "a": "b"}', "another field with --field", {"field": "a"}, "^b"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_giving_an_option(read, write, name, content, advice, options, expected):
    with advising(advice):
        read(write(name, content))
    assert read(write(name, content), **options) == expected


@pytest.mark.parametrize("options", [{}, {"field": "text"}])
@pytest.mark.parametrize("content", ['["Hello," she said.', '{"a" and "b"} are sets.', "Prose"])
def test_naming_plain_text_txt(read, write, content, options):
    with advising(r"name the file \.txt") as refusal:
        read(write("a.json", content), **options)
    assert "leave out --field" in str(refusal.value)
    assert read(write("a.txt", content)) == "^" + content


def test_using_a_suggested_encoding(read, write):
    with advising("use a name such as", OptionError) as refusal:
        Corpus(options=TextOptions(encoding="klingon"))
    first, second, _, third = str(refusal.value).partition("such as ")[2].split()
    for name in (first.strip(","), second, third.strip(".")):
        assert read(write("a.txt", "§1".encode(name)), encoding=name) == "^§1"


def test_unpacking_an_archive(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "one")
    with advising("unpack or export it first"):
        read(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert read(archive.extract("a.txt", tmp_path)) == "^one"


def test_fetching_parquet_again(read, write, tmp_path):
    whole = table(tmp_path / "a.parquet", [{"text": "one"}]).read_bytes()
    with advising("fetch it again"):
        read(write("a.parquet", whole[:-20]))
    assert read(write("a.parquet", whole)) == "^one"


def test_installing_pyarrow(read, tmp_path, monkeypatch):
    project = tomllib.loads((Path(imatrix.__file__).parents[1] / "pyproject.toml").read_text())
    [requirement] = project["project"]["optional-dependencies"]["parquet"]
    path = table(tmp_path / "a.parquet", [{"text": "one"}])
    with monkeypatch.context() as without, advising(f"pip install '{requirement}'"):
        without.setitem(sys.modules, "pyarrow", None)
        read(path)
    assert read(path) == "^one"


def test_splitting_a_large_record_or_saving_it_as_text(read, write, monkeypatch):
    def saved(*texts):
        return write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))

    monkeypatch.setattr(json_values, "RECORD_LIMIT", 40_000)
    half = "word " * 7000
    with advising("split it, or save its text as a plain text file"):
        read(saved(half * 2))
    assert read(saved(half, half)) == f"^{half}^{half}"
    assert read(write("a.txt", half * 2)) == f"^{half}{half}"


def test_naming_something_that_is_there(read, write, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    for name, advice in [
        ("", "give a file, a folder or -"),
        ("-", "name a file in place of -"),
        (tmp_path / "b.txt", "check the path"),
        (tmp_path, "put some in it"),
    ]:
        with advising(advice):
            read(name)
    assert read(write("a.txt", "one")) == read(tmp_path) == "^one"


def test_giving_text_where_the_built_in_corpus_is_missing(read, write, tmp_path, monkeypatch):
    monkeypatch.setattr(sources.resources, "files", lambda package: tmp_path)
    with advising("install imatrix again, or give -f TEXT"):
        read()
    assert read(write("a.txt", "one")) == "^one"
    write("corpus-a.jsonl", ONE)
    assert read() == "^one"


def test_giving_texts_as_strings(read):
    with advising("give an iterable of strings"):
        read(texts=5)
    assert read(texts=["5"]) == "^5"
    frame = pa.table({"text": ["one"]})
    with advising("give a list of the strings in one of its columns"):
        read(texts=frame)
    assert read(texts=frame["text"].to_pylist()) == "^one"


def test_more_text_a_smaller_chunk_or_a_folder(by_bytes, write, tmp_path):
    def count(files, size):
        return len(list(Corpus(files).chunks(by_bytes.tokenizer(), size)))

    files = [write("a.txt", "12345"), write("b.txt", "12345")]
    with advising("give more text, or lower --ctx-size"):
        count(files[:1], 8)
    with advising("put short files in a folder, whose files are joined, or lower --ctx-size"):
        count(files, 8)
    assert (count(files[:1], 6), count(files, 6), count([tmp_path], 8)) == (1, 2, 1)
    assert count([write("a.txt", "1234567")], 8) == 1


def test_raising_the_chunk_size():
    tokenizer = reference("minilm-f16").tokenizer()
    with advising("raise --ctx-size", OptionError):
        Feed(tokenizer, 2, framed=True)
    assert flat(Feed(tokenizer, 3, framed=True).add_tokens([2000])) == [101, 2000, 102]


def test_adding_text_as_text_and_tokens_of_this_model(by_bytes):
    cutter = Feed(by_bytes.tokenizer(bos=None), 1)
    with advising("use add_text"):
        cutter.add_tokens("a")
    assert flat(cutter.add_text("a")) == [256, *b"a"]
    with advising("use this model's own tokenizer"):
        cutter.add_tokens(reference("gpt-2").whole("Hello"))
    assert flat(cutter.add_tokens(by_bytes.whole("Hello"))) == [*b"Hello"]


def calling(call):
    return {"role": "assistant", "content": "b", "tool_calls": [call] if call else []}


@pytest.mark.parametrize(
    ("turn", "advice", "mended"),
    [
        ({"content": "b"}, '"role" or "from"; add it', {"role": "assistant", "content": "b"}),
        ({"content": "b"}, '"role" or "from"; add it', {"from": "gpt", "content": "b"}),
        ({"role": "gpt"}, '"content" or "value"; add it', {"role": "gpt", "content": "b"}),
        ({"role": "gpt"}, '"content" or "value"; add it', {"role": "gpt", "value": "b"}),
        ({"content": "b"}, "remove the message", None),
        ({"role": "gpt"}, "remove the message", None),
        (calling({"id": "1"}), '"name"; add it', calling({"id": "1", "name": "f"})),
        (calling({"id": "1"}), "remove the call", calling(None)),
        (calling("f()"), "not JSON objects; mend", calling('{"name": "f"}')),
        (calling("f()"), "or remove them", calling(None)),
    ],
)
def test_mending_a_message(read, turn, advice, mended):
    with advising(f"message 2.*{advice}"):
        read(texts=[[*said("a"), turn]])
    text = read(texts=[[*said("a"), mended] if mended else said("a")])
    assert text.startswith("^«user\na»\n«assistant\nb") if mended else text == "^«user\na»\n"


def test_removing_what_is_nested_too_deeply(read):
    deep = {}
    for _ in range(900):
        deep = {"a": deep}
    with advising(r"texts\[0\] is nested too deeply; remove it"):
        read(texts=[[said("a")[0] | {"extra": deep}]])
    assert read(texts=["one"]) == "^one"


@pytest.mark.parametrize(
    ("template", "advice"),
    [
        ("", "give one with --chat-template-file, or give plain text"),
        ("{% if %}", "give another with --chat-template-file, or give plain text"),
        ("{{ raise_exception('No') }}", "--chat-template-file, or save such .* as plain text"),
        ("nothing", "--chat-template-file, or save such .* as plain text"),
    ],
)
def test_doing_without_a_template(read, write, template, advice):
    with advising(advice):
        read(texts=[said("a")], template=template)
    other = write("other.jinja", "{{ messages[0].content }}!")
    assert read(texts=[said("a")], template=template, chat_template_file=other) == "^a!"
    assert read(texts=["one"], template=template) == "^one"
    assert read(write("a.txt", "User: a"), template=template) == "^User: a"
    assert read(texts=[said("a")]) == "^«user\na»\n"
