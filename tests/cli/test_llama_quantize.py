"""llama-quantize's command lines, with `imatrix quantize` in its place."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from imatrix.cli import app
from imatrix.cli.dropin import translate
from imatrix.errors import MismatchError, OptionError
from imatrix.workflows.quantize import quantize
from tests.support import random_models as models


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.dense(tmp_path_factory.mktemp("model") / "m.gguf", layers=4, weight_type="F16")


def run(line):
    return CliRunner().invoke(app, shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "--imatrix i --include-weights attn_v --include-weights blk.1 m.gguf words q4_k_m 1",
        "--imatrix i --prune-layers 2 --prune-layers 0,2 --tensor-type blk.0.ffn=q5_k m.gguf 15",
        "--tensor-type-file rules --tensor-type attn=q5_0 --max-buffer-size 1 m.gguf o.gguf Q4_0 0",
        "--tensor-type attn=q5_0 --tensor-type-file rules --keep-split m.gguf Q4_0",
        "--override-kv 'general.name=str:a, \"b\"' --override-kv llama.rope.freq_base=float:5e4 "
        "--override-kv tokenizer.ggml.add_bos_token=bool:false --override-kv x.y=int:7 "
        "--override-kv llama.attention.head_count_kv=int:1 m.gguf o.gguf Q2_K 1",
    ],
)
def test_a_line_writes_the_same_files(peer, peer_imatrix, model, tmp_path, monkeypatch, line):
    folders = tmp_path / "ours", tmp_path / "theirs"
    for folder in folders:
        folder.mkdir()
        (folder / "m.gguf").symlink_to(model)
        (folder / "i").symlink_to(peer_imatrix(model))
        (folder / "rules").write_text("attn_q=q8_0 blk\\.1\\.attn_[kv]=Q4_1\n\nffn_up=f16\n")
    monkeypatch.chdir(folders[0])
    done = run(f"quantize {line}")
    assert done.exit_code == 0, (done.output, done.exception)
    peer.run("quantize", *shlex.split(line), cwd=folders[1])
    ours, theirs = ({f.name: f.read_bytes() for f in folder.iterdir()} for folder in folders)
    assert ours.keys() == theirs.keys() and len(ours) == 4
    assert ours == theirs


@pytest.mark.parametrize(
    "line",
    [
        "m",
        "m out.gguf",
        "m out.gguf Q4_0 two",
        "m Q4_0 --type Q8_0",
        "m a.gguf Q4_0 -o b.gguf",
        "-m m -hf owner/repo Q4_0",
        "-hff f.gguf m Q4_0",
        "-hf repo Q4_0",
    ],
)
def test_a_line_that_says_too_little_or_too_much_is_wrong_usage(line):
    assert run(f"quantize {line}").exit_code == 2


def test_commands_take_their_model_with_m(model, text_file):
    sized = json.loads(run(f"quantize --dry-run -m {model} Q8_0 --json").stdout)
    assert (sized["type"], sized["outputs"]) == ("Q8_0", [])
    done = run(f"evaluate missing.gguf --model=base.gguf -f {text_file}")
    assert "base.gguf does not exist" in str(done.exception)


def test_ik_llamas_flags_are_named_as_its_own():
    with pytest.raises(OptionError, match=r"--custom-q is a flag of ik_llama\.cpp.*--tensor-type"):
        raise run("quantize --custom-q attn=iq4_k m o IQ4_K").exception
    with pytest.raises(OptionError, match=r"-mla is a flag of ik_llama\.cpp"):
        translate(["-m", "m", "-f", "t", "-mla", "1"], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include_weights": "atn"}, "no entry left after --include-weights"),
        ({"exclude_weights": "attn_q", "type": "IQ2_XS"}, "attn_q.*keep its entry"),
        ({"prune_layers": "0,1,2,3"}, "leaves no layer"),
        ({"prune_layers": 1, "refine": True, "imatrix": None}, "prune with --type COPY first"),
    ],
)
def test_what_cannot_work_is_refused(model, peer_imatrix, tmp_path, options, message):
    options = {"type": "Q4_0", "imatrix": peer_imatrix(model)} | options
    with pytest.raises((OptionError, MismatchError), match=message):
        quantize(model, tmp_path / "out.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_what_has_no_effect_is_named_once_and_briefly(model, caplog):
    idle = {"prune_layers": [1, 9], "exclude_weights": "attn", "split_max_size": "100K"}
    rules = [f"nothing{number}=q8_0" for number in range(50)]
    quantize(model, None, ["Q4_0", "Q8_0"], dry_run=True, tensor_type=rules, **idle)
    for words in ("--prune-layers 9 has no", "--exclude-weights has no", "45 more of the rules"):
        assert caplog.text.count(words) == 1
    assert "is larger than --split-max-size" in caplog.text
