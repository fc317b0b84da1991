import bz2
import codecs
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from imatrix.errors import OptionError, TextError
from imatrix.text.chunks import Corpus, TextOptions
from imatrix.text.readers import json_values
from imatrix.text.readers.streams import BLOCK, zstd

TEXT = "Café crème\n\n\tsecond line\n"
LINES = '{"id": "a", "text": "Café"}\n{"id": "b", "text": "two\\nlines"}\n'
RECORDS = [json.loads(line) for line in LINES.splitlines()]
FORMATS = {
    "a.txt": (TEXT, "^Café crème\n\n\tsecond line"),
    "a.jsonl": (LINES, "^Café^two\nlines"),
    "a.json": (json.dumps(RECORDS, indent=2, ensure_ascii=False), "^Café^two\nlines"),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16le"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16be"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
POINTING = ("a.txt", "a.jsonl.gz", "a.csv", "a.parquet", "a.md")
REVIEWS = [
    f"Review {number} says that the rain fell in torrents all night." for number in range(30)
]
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, write, name, saved):
    content, expected = FORMATS[name]
    assert read(write(f"Mön fichier {name.upper()}", SAVED[saved](content))) == expected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("suffix", "packer"), [(".GZ", gzip), (".xz", lzma), (".bz2", bz2), (".zst", zstd)]
)
def test_packed_files_are_unpacked(read, write, name, suffix, packer):
    content, expected = FORMATS[name]
    assert read(write(name + suffix, packer.compress(SAVED["PowerShell"](content)))) == expected


@pytest.mark.parametrize("length", range(BLOCK - 5, BLOCK + 1))
def test_line_ends_and_characters_may_straddle_blocks(read, write, length):
    path = write("a.txt", "a" * length + "é\r\n\r\n")
    assert read(path) == "^" + "a" * length + "é\n"


@pytest.mark.parametrize("encoding", ["windows-1252", "Latin-1", "cp850", "utf-16le"])
def test_another_encoding_is_named_by_the_option(read, write, encoding):
    assert read(write("a.txt", TEXT.encode(encoding)), encoding=encoding) == FORMATS["a.txt"][1]


@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16le", "gb18030"])
@pytest.mark.parametrize("length", [5, BLOCK - 1, BLOCK])
def test_a_file_that_ends_in_half_a_character_is_read(read, write, caplog, length, encoding, cut):
    path = write("a.txt", ("a" * length + "🙂").encode(encoding)[:-cut])
    assert read(path, encoding=encoding) == "^" + "a" * length
    assert caplog.text.count("a.txt is cut off inside") == 1


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(OptionError, match=encoding):
        Corpus(options=TextOptions(encoding=encoding))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"line\n" * 9000 + b"caf\xe9 noir", r"line 9001: byte 0xe9 .* --encoding"),
        ("a.txt", "é".encode()[:1], "line 1: byte 0xc3 is half a character"),
        ("a.txt", b"", "no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "no text"),
        ("a.png", PNG, "binary"),
        ("a.txt", "text".encode("utf-16le"), "--encoding utf-16le"),
        ("a.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "cut off"),
        ("a.parquet", "<html>Not found</html>", "not a whole Parquet"),
        *((name, POINTER, "Git LFS pointer.*git lfs pull") for name in POINTING),
        ("a.txt", POINTER.replace("\n", "\r\n"), "Git LFS pointer"),
        ("a.txt", "/annex/objects/SHA256E-s31390--f50d7a.txt\n", "git annex get"),
        ("a.json", "[]", "no text"),
        ("a.jsonl", LINES + '\n{"text": "cut', "line 4: not valid JSON"),
        ("a.jsonl", '{"text": "no end"\n' + LINES, "line 1: not valid JSON"),
        ("a.jsonl", LINES + "{'text': 'Python'}\n", "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: .* ends inside a list"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "comma"),
        ("a.json", "[null, null, 5]", "line 1, record 3 holds int"),
        ("a.json", "[" * 100_000, "nesting"),
        ("a.jsonl", '{"ask": "a", "reply": ""}', r'"ask", "reply".* --field'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_at_once_with_its_name_and_place(write, name, content, message):
    with pytest.raises(TextError, match=message) as refusal:
        Corpus([write(name, content)])
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["", "a\0b"])
def test_an_impossible_name_is_refused(name):
    with pytest.raises(TextError, match="not a file's name"):
        Corpus([name])


def test_a_missing_file_is_refused_at_once(tmp_path):
    with pytest.raises(TextError, match=r"absent\.txt does not exist"):
        Corpus([tmp_path / "absent.txt"])


@pytest.mark.parametrize(
    "content",
    [
        '\n{"text": "one"}\n\n  \n{"text": "two"}',
        '{"text": "one"}\n\ufeff{"text": "two"}\n',
        '{\n  "text": "one"\n}\n{\n  "text": "two"\n}\n',
        '[{"text": "one"}, {"text": "two"},]',
        '["one", "two"]',
        '{"text": ["one", "two"]}',
        '{"version": 2, "data": [{"text": "one"}, {"text": "two"}]}',
        '{"Text": "one", "score": NaN}\n{"text": NaN}\n{"text": null}\n{}\n{"TEXT": "two"}',
        '{"content": "one", "repo": "r"}\n{"content": "two", "repo": "r"}',
        '{"doc_id": "1", "story": null}\n{"doc_id": "2", "story": "one"}\n{"story": "two"}',
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
def test_records_are_found_in_any_layout(read, write, name, content):
    assert read(write(name, content)) == "^one^two"


def test_the_field_option_chooses_among_fields_and_inside_them(read, write):
    path = write("a.jsonl", '{"text": "a", "answer": "b", "page": {"body": "c"}}')
    assert [read(path, field=field) for field in ("answer", "page.body")] == ["^b", "^c"]
    with pytest.raises(TextError, match=r'no field "nope" \(it has "text", "answer", "page"\)'):
        read(path, field="nope")


def test_a_txt_file_is_plain_text_unless_a_field_is_named(read, write):
    path = write("a.txt", '{"text": "a"}')
    assert read(path) == '^{"text": "a"}'
    assert read(path, field="text") == "^a"
    assert read(write("b.txt", "prose"), field="text") == "^prose"


def test_the_text_itself_is_never_tidied(read, write):
    text = " e\u0301\u00a0stray\0 \x1b[32m<b>trailing \n\n"
    assert read(write("a.txt", text + "\n")) == "^" + text


def test_half_a_surrogate_pair_does_not_end_the_run(read, write):
    assert read(write("a.jsonl", r'{"text": "cut \ud83d"}')) == "^cut ?"


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(1, 9),
)
def test_json_may_be_cut_into_pieces_anywhere(records, indent, as_array, piece):
    tops = [records] if as_array else records
    text = "\n".join(json.dumps(top, indent=indent) for top in tops)
    pieces = [text[start : start + piece] for start in range(0, len(text), piece)]
    assert [record for _, record in json_values.values(pieces, "a")] == records


@pytest.mark.parametrize("start", ["", "["])
def test_an_endless_record_is_refused_at_the_limit(monkeypatch, start):
    monkeypatch.setattr(json_values, "RECORD_LIMIT", 10_000)
    pieces = iter([start + '{"text": "', *["a" * 100] * 1000])
    with pytest.raises(TextError, match="more than 10,000 characters"):
        list(json_values.values(pieces, "a"))
    assert len(list(pieces)) > 890


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("a.txt", "", "words "), ("a.jsonl", "", LINES), ("a.json", "[", '{"text": "some words"},')],
)
def test_the_rest_of_a_large_file_is_never_read(by_bytes, write, name, start, unit):
    content = (start + unit * (3_000_000 // len(unit))).encode() + b"\xff"
    chunks = Corpus([write(name, content)]).chunks(by_bytes.tokenizer(), 512)
    assert [len(next(chunks)) for _ in range(4)] == [512] * 4


def table(path, records, **options):
    pq.write_table(pa.Table.from_pylist(records), path, **options)
    return path


def test_parquet_rows_are_records(read, tmp_path):
    records = [{"id": n, "text": None if n == 3 else f"row {n}"} for n in range(200)]
    path = table(tmp_path / "A.PQ", records, row_group_size=70)
    assert read(path) == "".join(f"^row {n}" for n in range(200) if n != 3)


def test_parquet_conversations_lose_the_nulls_that_their_schema_added(read, tmp_path):
    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    user = {"role": "user", "content": "Hi"}
    path = table(tmp_path / "a.parquet", [{"messages": [user, calling(a=1), calling(b=2)]}])
    template = (
        "{% for m in messages %}{{ m.content }}{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"
    )
    assert read(path, template=template) == (
        '^Hi{"name": "f", "arguments": {"a": 1}}{"name": "f", "arguments": {"b": 2}}'
    )


def test_a_parquet_row_may_have_40_million_characters(by_bytes, tmp_path):
    path = table(tmp_path / "a.parquet", [{"text": "word " * 8_000_000}])
    assert bytes(next(Corpus([path]).chunks(by_bytes.tokenizer(), 10))[1:].tolist()) == b"word word"


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_rows_are_records_and_a_saved_datasets_notes_are_not(read, write, tmp_path, writer):
    rows = pa.table({"text": [f"row {n}" for n in range(150)]})
    with writer(path := tmp_path / "data-00000-of-00001.arrow", rows.schema) as file:
        file.write_table(rows, max_chunksize=100)
    write("dataset_info.json", '{"description": "Not the text"}')
    write("state.json", '{"_fingerprint": "abc", "_split": "train"}')
    assert read(path) == read(tmp_path) == "".join(f"^row {n}" for n in range(150))
    with pytest.raises(TextError, match="not a whole Arrow file"):
        read(write("cut.arrow", path.read_bytes()[:-200]))


def test_zstd_may_have_several_frames_but_not_half_of_one(read, write):
    frames = b"".join(zstd.compress(line.encode()) for line in LINES.splitlines(True))
    assert read(write("a.jsonl.zst", frames)) == FORMATS["a.jsonl"][1]
    with pytest.raises(TextError, match="cut off"):
        read(write("a.jsonl.zst", frames[:-5]))


@given(
    st.lists(st.text(' a,;"\n\té', max_size=9).map("x{}".format), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "An export\n\n", "sep=;\n"]),
)
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
def test_what_the_csv_module_writes_is_read_back(read, write, texts, delimiter, title):
    rows = [["id", " Text"], *enumerate(texts), []]
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert read(write("a.csv", title + content.getvalue())) == "".join(f"^{t}" for t in texts)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x,y\n1,2", {}, "^x,y\n1,2"),
        ('id, text\n1, "a, b"', {}, "^a, b"),
        ("x,y\n1,2", {"field": "y"}, "^2"),
        ("stars,review\n5," + "so good " * 9, {}, "^" + "so good " * 9),
        ("question,answer\nWhy?,So.", {}, "^«user\nWhy?»\n«assistant\nSo.»\n"),
        ('text,id\na,1\nb,c,2\n"d"e,3\nf', {}, "^a^f"),
    ],
)
def test_csv_is_records_only_with_a_text_column(read, write, content, options, expected):
    assert read(write("a.csv", content), **options) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", ["", "An export\n", "Exported, by me\n\n"])
@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
@pytest.mark.parametrize("row", [0, 1])
def test_a_cell_is_not_taken_for_the_header(read, write, delimiter, title, end, row):
    rows = [["ann", "text" if n == row else "video", text] for n, text in enumerate(REVIEWS)]
    content = title + "".join(delimiter.join(r) + end for r in [["id", "format", "review"], *rows])
    assert read(write("a.csv", content)) == "^" + "^".join(REVIEWS)


@pytest.mark.parametrize("review", ["Fine plot, text, and cast", "First:\n\nquestion,answer\ntext"])
def test_words_in_a_cell_are_not_taken_for_the_header(read, write, review):
    rows = [["id", "review"], *enumerate([review, *REVIEWS])]
    csv.writer(content := io.StringIO(), delimiter=";").writerows(rows)
    assert read(write("a.csv", content.getvalue())) == "^" + "^".join([review, *REVIEWS])


@pytest.mark.parametrize("form", ["{0}\t{1}\n", "{1}\t{0}\n"])
@pytest.mark.parametrize("name", ["text", "review"])
@pytest.mark.parametrize("first", ['"Never closed', '"Hello," she said.'])
@pytest.mark.parametrize("last", ["No quote", 'It is 27"', 'A "quoted" word'])
def test_a_quote_in_a_tsv_is_an_ordinary_character(read, write, form, name, first, last):
    texts = [first, *REVIEWS, last]
    content = form.format("id", name) + "".join(form.format(*row) for row in enumerate(texts))
    assert read(write("a.tsv", content)) == "^" + "^".join(texts)


@pytest.mark.parametrize("names", [["id", "text"], ["text", "id"], ["text"], ["a", "text", "b"]])
def test_a_tsv_may_have_quotes_around_its_cells(read, write, names):
    texts = ['"Hello," she said.', "Two\n\nparagraphs", "def f():\n\treturn 1", "a\tb"]
    writer = csv.DictWriter(content := io.StringIO(), names, "1", delimiter="\t")
    writer.writeheader()
    writer.writerows({"text": text} for text in texts)
    assert read(write("a.tsv", content.getvalue())) == "^" + "^".join(texts)


def test_a_stray_quote_in_a_csv_costs_only_its_own_row(read, write, caplog):
    assert read(write("a.csv", 'id,text\n1,"open\n2,b\n3,c\n4,"d, e"\n')) == "^b^c^d, e"
    assert "line 2 has a stray quote" in caplog.text


def test_a_quote_that_swallows_the_rest_of_a_csv_is_named(read, write):
    with pytest.raises(TextError, match="line 3: a quote is never closed"):
        read(write("a.csv", 'text\na\n"b\nc\n'))


def test_a_null_inside_a_parquet_field_is_skipped(read, tmp_path):
    pages = [{"body": "a"}, {"body": None}, None, {"body": "b"}]
    path = table(tmp_path / "a.parquet", [{"page": page} for page in pages])
    assert read(path, field="page.body") == read(path) == "^a^b"


def saved_table(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(rows, path)
    else:
        with pa.ipc.new_file(path, rows.schema) as file:
            file.write_table(rows)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize(
    "times",
    [
        *(pa.array([1], kind("ns")) for kind in (pa.timestamp, pa.duration, pa.time64)),
        pa.array([1 << 50], pa.timestamp("ms")),
        pa.array([1 << 30], pa.date32()),
        pa.array([1], pa.timestamp("ms", "Nowhere/Town")),
    ],
    ids=lambda times: str(times.type),
)
def test_a_time_that_python_cannot_hold_costs_no_text(read, tmp_path, name, times):
    turn = pa.StructArray.from_arrays([["user"], ["Hi"], times], ["role", "content", "at"])
    columns = {
        "page": pa.StructArray.from_arrays([times, ["words"]], ["at", "body"]),
        "edits": pa.LargeListArray.from_arrays([0, 1], times),
        "by_name": pa.MapArray.from_arrays([0, 1], ["a"], times),
        "coded": times.dictionary_encode(),
        "messages": pa.ListArray.from_arrays([0, 1], turn),
    }
    path = saved_table(tmp_path / name, pa.table(columns))
    assert read(path) == "^«user\nHi»\n"
    assert read(path, field="page.body") == "^words"


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columns_of_one_name_are_told_apart(read, write, tmp_path, name):
    page = pa.StructArray.from_arrays([["c"], ["d"]], ["body", "body"])
    rows = pa.table([["a"], ["b"], [1], [2], page], ["text", "text", "id", "id", "page"])
    path = saved_table(tmp_path / name, rows)
    assert read(path) == read(write("a.csv", "text,text\na,b")) == "^a"
    assert read(path, field=["text.1", "page.body", "page.body.1"]) == "^b^c^d"
