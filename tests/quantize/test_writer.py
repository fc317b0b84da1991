import pytest

from imatrix.encode.targets import Target
from imatrix.encode.tensor_types import choose_types
from imatrix.encode.writer import Writer
from imatrix.formats.model import read_model
from imatrix.ggml_types import FILE_TYPES
from imatrix.options.recipe import Recipe
from imatrix.options.run import Launch
from imatrix.workflows.quantize import quantize


def test_several_targets_are_llama_quantizes_and_share_what_is_encoded(peer, moe_model, tmp_path):
    model, kinds, done = read_model(moe_model), ("Q4_K_S", "Q4_K_M", "Q8_0"), []
    plans = choose_types(model, list(map(Recipe, kinds)), with_imatrix=False, launch=Launch())
    with Writer(model, 2, Launch(), done.append) as writer:
        writer.lay_out(
            Target([tmp_path / kind], plan, FILE_TYPES[kind], {})
            for kind, plan in zip(kinds, plans, strict=True)
        )
        writer.write([writer.job([name], {}) for name in reversed(model.tensors)])
    for kind in kinds:
        peer.run("quantize", moe_model, tmp_path / "theirs", kind)
        assert (tmp_path / kind).read_bytes() == (tmp_path / "theirs").read_bytes()
    distinct = {(choice.name, choice.type) for plan in plans for choice in plan}
    assert sum(done) == sum(model.tensors[name].nbytes for name, _ in distinct) < 2.5 * model.nbytes


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ("/home/secret/cal.txt", "cal.txt"),
        (r"C:\Users\secret\cal.txt", "cal.txt"),
        (("/home/" + "secret" * 30)[:127], ""),  # Cut inside a folder's name.
    ],
    ids=["posix", "windows", "cut"],
)
def test_the_folders_in_a_sources_header_stay_out(peer, thin_model, tmp_path, recorded, expected):
    source, output = tmp_path / "source.gguf", tmp_path / "out.gguf"
    keys = "quantize.imatrix.file", "quantize.imatrix.dataset"
    flags = [word for key in keys for word in ("--override-kv", f"{key}=str:{recorded}")]
    peer.run("quantize", *flags, thin_model, source, "BF16")
    assert source.read_bytes().count(recorded.encode()) == 2
    quantize(source, output, "Q8_0")
    assert b"secret" not in output.read_bytes()
    assert [read_model(output).metadata[key] for key in keys] == [expected, expected]
