"""Images and sound, through the engine and a tiny projector."""

import base64
import json
import random
from functools import partial

import numpy as np
import pytest

import imatrix
from imatrix.errors import ModelError, OptionError, TextError
from imatrix.formats.model import read_model
from imatrix.media import EMBEDDED
from imatrix.options.run import RunOptions
from imatrix.pipeline.projector import Projector
from imatrix.text.chunks import Corpus, TextOptions
from imatrix.text.clips import Clips
from tests.support import llama_tools, projectors, random_models as models, rpc
from tests.support.projectors import png, wav
from tests.support.runs import smallest_budget
from tests.text.shapes import answer, text, user

rpc_server = rpc.rpc_server

PNG = png()
ENCODED = base64.b64encode(PNG).decode()
ONE = {"threads": 1, "device": "none"}
STREAMED = {}
SEEING = {"settings": projectors.vocabulary()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "seer.gguf", layers=1, **SEEING)


@pytest.fixture(scope="module")
def mmproj(tmp_path_factory):
    return projectors.tiling(tmp_path_factory.mktemp("projector") / "mmproj.gguf")


@pytest.fixture(scope="module")
def seeing(by_bytes, model, mmproj):
    """Makes tokenizers that have the projector."""
    projector = Projector.of(model, RunOptions.of({"mmproj": mmproj, **ONE}))
    yield partial(by_bytes.tokenizer, project=projector.project)
    projector.close()


@pytest.fixture
def tokens(seeing, mmproj):
    def tokens(*files, texts=None, **options):
        corpus = Corpus(files, texts, TextOptions(mmproj=mmproj, **options))
        passages = corpus.passages(seeing(), 64, False, whole=True)
        return [token for _, passage in passages for token in passage.tokens.tolist()]

    return tokens


def chat(part, **columns):
    return {"messages": [user([part, text("Q")]), answer("A")], **columns}


def named(name):
    return chat({"type": "image", "image": name})


def lines(*records):
    return "\n".join(map(json.dumps, records))


def llama(path):
    return models.dense(path, **SEEING), projectors.tiling(path.with_name("p.gguf")), [PNG]


def scaled(path):
    """Gemma scales its tokens' rows, and not an image's."""
    shapes = models.ATTENTION | dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (256, 256))
    sizes = {"head_count_kv": 2, "feed_forward_length": 256}
    model = models.build(path, "gemma", sizes, lambda _: shapes, tied=True, **SEEING)
    return model, projectors.tiling(path.with_name("p.gguf")), [PNG]


def stacked(path):
    """Qwen3-VL has coordinates, and adds the second half of an image's rows to a later layer."""
    shapes = models.ATTENTION | dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (256, 256))
    shapes |= {"attn_q_norm": (64,), "attn_k_norm": (64,)}
    sizes = {"head_count_kv": 2, "feed_forward_length": 256, "num_deepstack_layers": 1}
    sizes["rope_dimension_sections"] = [12, 10, 10, 0]
    model = models.build(path, "qwen3vl", sizes, lambda _: shapes)
    projector = projectors.with_coordinates(path.with_name("p.gguf"), 512)
    return model, projector, [png(40, 24), png(24, 32, 1)]


def hearing(path):
    return models.dense(path), projectors.hearing(path.with_name("p.gguf")), [wav()]


@pytest.mark.parametrize(
    ("make", "ways"),
    [
        (llama, [{"ubatch_size": 3}]),
        (scaled, [STREAMED]),
        (stacked, [{"matmul": "kernel"}, STREAMED]),
        (hearing, [{}]),
    ],
)
def test_predictions_are_those_of_llama_cpps_own_way(make, ways, tmp_path):
    model, projector, files = make(tmp_path / "m.gguf")
    prompt = "<s><|im_start|>user\n" + "<__media__>" * len(files)
    prompt += "Q<|im_end|>\n<|im_start|>assistant\n"
    length, _ = projectors.surprises(model, projector, prompt, files, "")
    # The answer is exactly what a chunk of this size scores.
    size = 2 * (length - 1)
    said = "".join(random.Random(0).choices("abcdefgh", k=size - length))
    _, expected = projectors.surprises(model, projector, prompt, files, said)
    record = {"images": files, "question": "Q", "answer": said}
    how = {"texts": [record], "mmproj": projector, "ctx_size": size, "chunks": 1, **ONE}
    for way in ways:
        if way is STREAMED:
            way = {"max_memory": smallest_budget(model, (), ppl=True, **how)}
        matrix = imatrix.collect(model, ppl=True, **how, **{"matmul": "ggml"} | way)
        assert np.log(matrix.metadata["run"]["perplexity"]) == pytest.approx(
            expected.mean(), abs=2e-4
        ), way
    if make is llama:
        other = {**record, "images": [png(seed=9)]}
        changed = imatrix.collect(model, ppl=True, **how | {"texts": [other]})
        assert np.log(changed.metadata["run"]["perplexity"]) != pytest.approx(
            expected.mean(), abs=2e-3
        )


@pytest.mark.parametrize(
    "record",
    [
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}),
        chat({"type": "image_url", "image_url": {"url": "pictures/a.png"}}),
        chat({"type": "input_image", "image_url": "pictures/a.png"}),
        chat({"type": "image", "source": {"type": "base64", "data": ENCODED}}),
        chat({"type": "image", "path": "./pictures/../pictures/a.png"}),
        chat({"type": "image", "text": None, "index": 0}, images=["pictures/a.png"]),
        {"messages": json.dumps(named("pictures/a.png")["messages"])},
        {"image": "pictures/a.png", "conversations": [user("<image>Q"), answer("A")]},
        {"image": ENCODED, "question": "Q", "answer": "A"},
        {"img": "pictures/a.png", "image_url": "https://a.invalid", "query": "Q", "answer": "A"},
        {"file_name": "pictures/a.png", "question": "Q", "answer": "A"},
    ],
)
def test_every_shape_gives_the_same_tokens(record, tokens, write):
    write("pictures/a.png", PNG)
    file = write("a.jsonl", lines(record))
    found = tokens(file)
    assert found == tokens(file.parent) == tokens(texts=[named(PNG)])
    assert bytes(t for t in found if 0 <= t < 256) == b"user\nQ\nassistant\nA\n"
    assert min(found) < 0


def test_a_program_may_give_a_path_or_samples(tmp_path):
    def source(value):
        clips = Clips({}, None)
        clips.of_part({"type": "audio", "audio": value}, "here")
        return clips.found[0].read()[1]

    (tmp_path / "a.wav").write_bytes(wav())
    samples = np.frombuffer(wav()[44:], "<i2") / 32767
    assert source({"array": samples, "sampling_rate": 16_000}) == wav()
    assert source(tmp_path / "a.wav") == wav()


def test_a_tables_image_is_captioned_by_its_text(tokens, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"photo": {"bytes": PNG, "path": "/gone/a.png"}, "caption": "A grey cat"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [user([{"type": "image", "image": PNG}]), answer("A grey cat")]
    assert tokens(tmp_path / "a.parquet") == tokens(texts=[expected])


def test_a_record_stays_in_its_folder(tokens, write, tmp_path):
    secret = write("secret.png", PNG)
    write("data/a.jsonl", "")
    (tmp_path / "data/link.png").symlink_to(secret)
    (tmp_path / "data/up").symlink_to(tmp_path)
    for name in ("../secret.png", str(secret), f"file://{secret}", "link.png", "up/secret.png"):
        file = write("data/a.jsonl", lines(*[{"text": "Fine."}] * 9, named(name)))
        with pytest.raises(TextError, match=r"a.jsonl, line 10, message 1 names a file outside"):
            Corpus([file], None, TextOptions(mmproj=projectors.tiling(tmp_path / "p.gguf")))
    with pytest.raises(TextError, match="has no folder"):
        tokens(texts=[named(str(secret))])


def cut_jpeg():
    return (llama_tools.source() / "tools/mtmd/test-1.jpeg").read_bytes()[:60_000]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.invalid/a.png", "is never fetched"),
        (PNG[:200], "an image that is damaged"),
        (cut_jpeg, "an image that is damaged"),
        (png(claimed=(9000, 9000)), "more than 50,000,000 pixels"),
        (lambda: PNG + bytes(50_000_000), "more than 50 MB"),
        (b"#EXTM3U\n", "is no PNG"),
        (wav(99), "a sound, and the projector takes none"),
        (None, "an empty part"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_unless_it_may_be_skipped(source, cause, tokens):
    bad = named(source() if callable(source) else source)
    good = [named(PNG)] * 40
    for place in (1, 40):  # Before the run, and when it gets there.
        with pytest.raises(TextError, match=rf"texts\[{place}\].*{cause}.*--max-faulty 1"):
            tokens(texts=[*good[:place], bad])
    assert tokens(texts=[named(PNG), bad], max_faulty=1) == tokens(texts=[named(PNG)])


def test_without_a_projector_the_loss_is_told(read, caplog):
    assert read(texts=[{"image": {"bytes": PNG, "path": None}, "text": "Cat"}]) == "^Cat"
    assert 'has some in "image"; give --mmproj' in caplog.text
    with pytest.raises(TextError, match="give --mmproj"):
        read(texts=[named(PNG)] * 9)


@pytest.mark.parametrize("bos", [None, models.BOS])
def test_each_row_stays_in_its_place_however_the_text_is_cut(bos, seeing, mmproj):
    rng = random.Random(0)
    records = [
        {"images": [png(seed=rng.randrange(3)) for _ in range(count)], "text": "x" * (count + 9)}
        for count in rng.choices(range(3), k=8)
    ]
    corpus = Corpus((), records, TextOptions(mmproj=mmproj))

    def cut(size):
        for chunk in corpus.chunks(seeing(bos=bos), size):
            inputs = corpus.media.inputs if corpus.media else None
            fed = (inputs.tokens if inputs else chunk).tolist()
            assert fed[0] >= 0
            for place, token in enumerate(fed):
                yield inputs.rows[place].tobytes() if token == EMBEDDED else token

    whole = list(cut(700))
    assert any(isinstance(each, bytes) for each in whole)
    for size in (2, 7, 50):
        for place, (ours, expected) in enumerate(zip(cut(size), whole, strict=False)):
            assert ours == expected or place % size == 0


def test_the_projector_and_the_images_identify_the_text(mmproj, tokens, write, tmp_path):
    file = write("a.jsonl", lines(named("a.png")))
    other = projectors.tiling(tmp_path / mmproj.name, seed=1)
    seen = []
    for image, projector in [(PNG, mmproj), (PNG, other), (png(seed=1), mmproj)]:
        write("a.png", image)
        seen.append(json.dumps(Corpus([file], None, TextOptions(mmproj=projector)).particulars()))
    assert len(set(seen)) == 3
    assert tokens(file) != tokens(texts=[named(PNG)])


def test_what_cannot_be_fed_rightly_is_refused(model, dense_model, zoo, tmp_path):
    def refused(model, projector, cause):
        with pytest.raises(ModelError, match=cause):
            Projector.of(model, RunOptions.of({"mmproj": projector, **ONE}))

    refused(model, model, "is no projector")
    refused(model, projectors.tiling(tmp_path / "a.gguf", 64), "n_embd = 64")
    refused(model, projectors.looking_ahead(tmp_path / "b.gguf"), "attend to later ones")
    refused(dense_model, projectors.tiling(tmp_path / "d.gguf"), "lacks the tokens")
    apart = zoo["cogvlm-dense"]
    width = read_model(apart).metadata["cogvlm.embedding_length"]
    refused(apart, projectors.with_coordinates(tmp_path / "c.gguf", width), "in one batch")
    with pytest.raises(OptionError, match="built-in corpus has no images"):
        Corpus((), None, TextOptions(mmproj=tmp_path / "a.gguf"))


def test_every_command_takes_images(model, mmproj, cli, write, tmp_path):
    records = [{"image": f"{n}.png", "question": "Q", "answer": "abc " * 20} for n in range(3)]
    for n in range(3):
        write(f"{n}.png", png(seed=n))
    file = write("a.jsonl", lines(*records))
    seen = tmp_path / "seen.txt"
    other = write("b.txt", "Words. " * 30)
    done = cli("corpus", "-m", model, "-f", file, "--mmproj", mmproj, "-f", other, "-o", seen)
    assert done.returncode == 0, done.stderr
    assert seen.read_text().count("<row_1_col_2><__media__>") == 3

    how = {"files": file, "mmproj": mmproj, "ctx_size": 256, **ONE}
    refined = tmp_path / "refined.gguf"
    imatrix.quantize(model, refined, "Q4_0", refine=True, token_embedding_type="q4_0", **how)
    base = tmp_path / "base"
    result = imatrix.evaluate(model, refined, save_base=base, **how)
    assert 0 < result.models[0].kld < 1
    assert 0 < result.tokens < 127 * result.chunks
    assert imatrix.evaluate(base, refined, **how).models[0].kld == result.models[0].kld
    with pytest.raises(imatrix.ImatrixError, match="give that text and --mmproj again"):
        imatrix.evaluate(base, refined, **ONE)


def test_a_collector_takes_images(model, mmproj):
    records = [named(png(seed=n)) for n in range(2)]
    how = {"mmproj": mmproj, "ctx_size": 64, "matmul": "ggml", **ONE}
    with imatrix.Collector(model, **how) as collector:
        for record in records:
            collector.add_text(record)
    for name, entry in imatrix.collect(model, texts=records, **how).items():
        assert np.allclose(collector.result()[name].squares, entry.squares, rtol=1e-6)


def test_a_device_gives_the_same_sums(rpc_server, tmp_path):
    model, projector, files = stacked(tmp_path / "m.gguf")
    records = [{"images": files, "text": "abc " * 40}] * 2
    how = {"texts": records, "mmproj": projector, "ctx_size": 64, "matmul": "ggml", "threads": 1}
    expected = imatrix.collect(model, device="none", **how)
    found = imatrix.collect(model, rpc=rpc_server, device="RPC0", ubatch_size=128, **how)
    for name, entry in expected.items():
        assert np.allclose(found[name].squares, entry.squares, rtol=2e-3), name
    with pytest.raises(imatrix.ImatrixError, match="token embeddings on the CPU"):
        imatrix.collect(
            model, rpc=rpc_server, override_tensor=f"token_embd=RPC0[{rpc_server}]", **how
        )
