import errno
import gzip
import io
import itertools
import json
import os
import random
import sys
import threading
from importlib import resources
from pathlib import Path

import pytest

import imatrix
from imatrix.errors import TextError
from imatrix.formats.sensitivities import FORMAT
from imatrix.stages.evaluate.records import MAGIC
from imatrix.store.outputs import replacing
from imatrix.text.chunks import Corpus
from tests.text.test_files import PNG, POINTER, table
from tests.text.vocabularies import flat, reference

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or limits")


def letters(by_bytes, corpus, size):
    """The last character of each chunk."""
    return "".join(chr(chunk[-1]) for chunk in corpus.chunks(by_bytes.tokenizer(), size))


def test_sources_take_turns_and_each_drops_its_remainder(by_bytes, write):
    corpus = Corpus([write("x/a.txt", "a" * 45), write("b.txt", "b" * 15)], ["c" * 25])
    assert letters(by_bytes, corpus, 10) == "abcacaa"
    assert corpus.names == ["a.txt", "b.txt", "texts"]


def test_a_folder_joins_its_small_files_in_order_of_name(read, write, tmp_path, caplog):
    kept = [write("a.txt", "1"), write("b/c.jsonl", '{"text": "2"}'), write("d.py", "3\n")]
    for name in (".DS_Store", ".git/config", "README.md", "LICENSE"):
        write(name, "not calibration text")
    write("photo.png", PNG)
    write("info.json", '{"citation": "a", "homepage": "b"}')
    write("empty.txt", "")
    assert read(tmp_path) == "^1^2^3"
    assert "Leaving out 3 of the files" in caplog.text
    corpus = Corpus([tmp_path])
    assert (corpus.names, corpus.paths) == ([tmp_path.name], kept)


@pytest.mark.parametrize(
    ("read_files", "others"),
    [
        ("train.jsonl", "test.jsonl validation.jsonl README.md load.py"),
        ("data/train-0.jsonl data/train-1.jsonl", "data/test-0.jsonl extra.jsonl"),
        ("train/a.txt train/b.txt", "dev/a.txt"),
        ("a.txt b.txt c.txt test-match.txt train-travel.txt", ""),
        ("test.py train.py", ""),
        ("notes.txt training.txt", ""),
        ("test.jsonl validation.jsonl", ""),
    ],
)
def test_of_a_datasets_splits_only_train_is_read(write, tmp_path, read_files, others):
    for name in f"{read_files} {others}".split():
        write(f"train-test/{name}", '{"text": "a"}')
    folder = tmp_path / "train-test"
    assert Corpus([folder]).paths == [folder / name for name in read_files.split()]


def test_a_folder_needs_its_data_but_not_its_pictures(read, write, tmp_path):
    write("a.txt", "a")
    write("b.png", POINTER)
    assert read(tmp_path) == "^a"
    write("c.txt", POINTER)
    with pytest.raises(TextError, match=r"c\.txt is a Git LFS pointer"):
        Corpus([tmp_path])


def test_a_folder_is_the_same_text_with_our_outputs_in_it(dense_model, write, tmp_path):
    folder = tmp_path / "data"
    # Only the first 200 files are looked into before the run, which would find these binary.
    texts = [write(f"data/{number:03}.txt", "GGUF is a format. ") for number in range(200)]
    matrix = imatrix.collect(dense_model, folder, output=folder / "z.gguf", ctx_size=64, chunks=2)
    matrix.save(folder / "z.dat")
    write("data/z.dat.at_2", (folder / "z.dat").read_bytes())
    write("data/z.base", MAGIC + bytes(100))
    write("data/z.json", json.dumps({"format": FORMAT, "texts": ["a"]}, indent=1))
    for name in ("out/.imatrix/state.json", "out/chart.svg", "z.checkpoint/a", "z.planning/a"):
        write(f"data/{name}", "ours")
    with replacing(folder / "z.txt") as temporary:
        temporary.write_text("ours")
        assert Corpus([folder]).paths == texts


def test_no_name_is_that_of_a_folder_that_the_user_did_not_name(write, tmp_path, monkeypatch):
    home = write("alice/a.txt", "a").parent
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    for name in (".", "..", "~/", home):
        corpus = Corpus([name])
        assert corpus.names == [corpus.records()[0]["name"]] == ["a folder"]


def test_a_folders_large_files_share_its_turns(by_bytes, write, tmp_path):
    write("f/a.txt", "a" * 25_000)
    write("f/b.txt", "b" * 37_000)
    corpus = Corpus([tmp_path / "f", write("c.txt", "c" * 30_000)])
    # The last chunk is made of the two files' remainders.
    assert letters(by_bytes, corpus, 10_000) == "acbcacbbb"


def test_a_binary_file_deep_in_a_large_folder_is_left_out(read, write, tmp_path, caplog):
    for number in range(300):
        write(f"{number:03}.txt", PNG if number == 250 else "x")
    assert read(tmp_path) == "^x" * 299
    assert "250.txt is binary" in caplog.text


@pytest.mark.parametrize("number", [0, 250])
def test_an_unreadable_file_anywhere_in_a_folder_is_refused_at_once(
    read, write, tmp_path, monkeypatch, number
):
    paths = [write(f"{n:03}.txt", "x") for n in range(300)]
    real_open = Path.open

    def opening(path, *arguments, **options):  # Modes would not stop the root user.
        if path == paths[number]:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", opening)
    with pytest.raises(TextError, match=rf"{number:03}\.txt cannot be read: Perm.* leave it out"):
        Corpus([tmp_path])
    paths[number].unlink()
    assert read(tmp_path) == "^x" * 299


def test_a_file_that_goes_away_during_a_run_is_named(by_bytes, write, tmp_path):
    texts = [random.Random(n).randbytes(500).hex() for n in range(2000)]
    rows = table(tmp_path / "a.parquet", [{"text": text} for text in texts], row_group_size=100)
    for path in (write("a.txt", " ".join(texts)), rows):
        next(chunks := Corpus([path]).chunks(by_bytes.tokenizer(), 512))
        path.unlink()
        with pytest.raises(TextError, match=f"{path.name} does not exist"):
            list(chunks)


@posix_only
def test_a_link_to_itself_in_a_folder_is_named(write, tmp_path):
    write("a.txt", "a")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    with pytest.raises(TextError, match="loop cannot be read"):
        Corpus([tmp_path])


def test_a_folder_without_text_is_refused(write, tmp_path):
    with pytest.raises(TextError, match="has no text files"):
        Corpus([tmp_path])
    write("a.jsonl", '{"ask": "a", "reply": "b"}')
    with pytest.raises(TextError, match=r"a\.jsonl.* --field"):
        Corpus([tmp_path])


def test_text_in_the_wrong_encoding_is_not_left_out_of_a_folder(write, tmp_path):
    write("a.txt", "fine")
    write("b.txt", b"caf\xe9 noir")
    with pytest.raises(TextError, match=r"b\.txt, line 1.* --encoding"):
        Corpus([tmp_path])


def test_a_file_that_is_given_twice_is_read_once(read, write, tmp_path, caplog):
    path = write("f/a.txt", "once")
    assert read(path, tmp_path / "f/../f/a.txt") == "^once"
    assert read(path, path.parent) == read(path.parent, path) == "^once"
    assert caplog.text.count("more than once") == 3


@posix_only
def test_links_in_a_folder_are_followed_but_not_in_circles(read, write, tmp_path):
    write("f/a.txt", "1")
    (tmp_path / "f/b.jsonl").symlink_to(write("blob", '{"text": "2"}'))
    (tmp_path / "f/circle").symlink_to(tmp_path / "f")
    (tmp_path / "f/dangling").symlink_to(tmp_path / "gone")
    assert read(tmp_path / "f") == "^1^2"


@posix_only
def test_files_that_take_turns_hold_no_descriptors(by_bytes, write):
    import psutil

    paths = [write(f"{n}.gz", gzip.compress(b"words " * 20_000)) for n in range(20)]
    before = psutil.Process().num_fds()
    chunks = Corpus(paths).chunks(by_bytes.tokenizer(), 64)
    assert len([next(chunks) for _ in paths]) == 20
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"plain\r\n", "^plain"), (gzip.compress(b'{"text": "a"}\n{"text": "b"}\n', mtime=0), "^a^b")],
    ids=["text", "packed records"],
)
def test_standard_input_takes_any_format(read, monkeypatch, data, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read("-") == expected


def test_standard_input_is_read_as_needed_and_can_be_cut_again(by_bytes, monkeypatch):
    stream = io.BytesIO(b"many words " * 500_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    corpus = Corpus(["-"])
    for _ in range(2):
        assert next(corpus.chunks(by_bytes.tokenizer(), 5)).tolist() == [256, *b"many"]
    assert stream.tell() < 200_000
    assert (corpus.names, corpus.paths, corpus.estimate_chunks()) == (["stdin"], [], None)


@posix_only
def test_a_named_pipe_is_opened_once(read, tmp_path):
    os.mkfifo(pipe := tmp_path / "63")
    writer = threading.Thread(target=pipe.write_text, args=["piped"])
    writer.start()
    assert read(pipe) == "^piped"
    writer.join()


def test_texts_are_strings_records_or_conversations(read):
    hello = [{"role": "user", "content": "Hi"}]
    assert read(texts=iter(["a\n", {"text": "b"}, "", hello])) == "^a\n^b^«user\nHi»\n"
    assert read(texts="one text") == "^one text"
    assert read(texts=hello) == "^«user\nHi»\n"
    with pytest.raises(TextError, match=r"texts\[0\] holds bytes"):
        read(texts=[b"a", b"b"])


def test_the_digest_tells_pipes_and_texts_apart_by_their_text(monkeypatch, write):
    def piped(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return Corpus(["-"]).content_digest()

    def given(*texts):
        return Corpus(texts=iter(texts)).content_digest()

    start = b"word " * 200_000
    chats = ([{"role": "user", "content": content}] for content in "ab")
    digests = [piped(start + b"a"), piped(start + b"b"), given("a", "b"), given("ab")]
    assert len({"", *digests, *map(given, chats)}) == 7
    assert piped(gzip.compress(b"a", mtime=1)) == piped(gzip.compress(b"a", mtime=2))
    assert given({"text": "a", "image": object()}, "b") == given("a", "b")
    assert Corpus([write("a.txt", "a")]).content_digest() == Corpus().content_digest() == ""


@pytest.mark.parametrize("text", ["", "a", "word " * 1000], ids=len)
def test_the_digest_reads_a_bounded_way_and_loses_nothing(by_bytes, text):
    numbers = itertools.count()
    corpus = Corpus(texts=(text if n > 2 else str(n) for n in numbers))
    assert corpus.content_digest() == corpus.content_digest()
    assert next(numbers) * max(len(text), 100) < 1_100_000
    assert next(corpus.chunks(by_bytes.tokenizer(), 6))[1::2].tolist() == [*b"012"]


def test_a_generators_failure_waits_for_the_run_to_reach_it(by_bytes):
    def texts():
        yield from "ab"
        raise LookupError("mine")

    corpus = Corpus(texts=texts())
    corpus.content_digest()
    chunks = corpus.chunks(by_bytes.tokenizer(), 2)
    assert [next(chunks)[1], next(chunks)[1]] == [*b"ab"]
    with pytest.raises(LookupError, match="mine"):
        next(chunks)


def test_a_list_of_texts_starts_from_the_top_after_its_digest(by_bytes):
    corpus = Corpus(texts=["a", "b"])
    corpus.content_digest()
    assert [letters(by_bytes, corpus, 2) for _ in range(2)] == ["ab", "ab"]


def test_no_texts_is_not_the_built_in_corpus(read):
    with pytest.raises(TextError, match=r"texts has too few tokens \(0\)"):
        read(texts=[])


def test_the_built_in_corpus_keeps_everything_where_there_is_no_template(by_bytes):
    corpus = Corpus()
    assert corpus.names == ["built-in corpus"]
    tokens = flat(corpus.chunks(by_bytes.tokenizer(bos=None, templates={}), 64))
    documents = bytes(0 if token == 256 else token for token in tokens).split(b"\0")[1:-1]
    files = sorted(resources.files("imatrix.data").glob("corpus-*.jsonl"))
    records = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    traces = [document for document in documents if b"<think>" in document]
    assert len(traces) == 16 and documents.index(traces[0]) == 1
    assert documents.index(traces[-1]) > 0.85 * len(documents)
    documents = [document for document in documents if document not in traces]
    assert len(documents) == len(records) - 1  # The last one may have lost its end.
    for document, record in zip(map(bytes.decode, documents), records, strict=False):
        assert document == record.get("text", document)
        for message in record.get("messages", ()):
            assert (message.get("content") or "") in document
            assert all(c["function"]["name"] in document for c in message.get("tool_calls", ()))


@pytest.mark.parametrize("name", ["smollm2-bf16", "phi-3", "minilm-f16", "t5-f16", "zoo"])
def test_the_built_in_corpus_suits_any_model(name):
    corpus = Corpus()
    chunks = list(corpus.chunks(reference(name).tokenizer(), 512, framed=name.endswith("-f16")))
    assert len(chunks) > 10
    assert {len(chunk) for chunk in chunks} == {512}
