import logging
import re
import shlex
import shutil

import numpy as np
import pytest
import typer
from hypothesis import given, strategies as st

import tests.support.llama_tools
from imatrix.cli import app
from imatrix.cli.dropin import translate
from imatrix.cli.dropin_flags import BY_SPELLING, FLAGS, Fate
from imatrix.errors import OptionError
from imatrix.formats.imatrices import load
from tests.support import random_models as models

RUN = ["collect", "--model=m", "--file=t"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An environment in which this user's own llama.cpp settings are out of sight."""
    return dict.fromkeys(["XDG_CONFIG_HOME", "APPDATA"], str(tmp_path_factory.mktemp("config")))


@pytest.fixture(scope="module")
def peers_flags(peer):
    """(spellings, number of values, environment variable) of each entry in llama-imatrix's help."""
    flags = []
    for entry in re.split(r"^(?=-{1,2}[a-zA-Z])", peer.run("imatrix", "--help").stdout, flags=re.M):
        if head := re.match(r"((?:-[\w-]+, +)*--?\w[\w-]*)((?: \S+)*)", entry):
            variable = re.search(r"\(env: (LLAMA_ARG_\w+)\)", entry)
            values = 2 if head[2] == " START END" else bool(head[2])
            flags.append((re.split(", +", head[1]), values, variable and variable[1]))
    assert len(flags) > 120
    return flags


def test_every_flag_of_llama_imatrix_is_classified(peers_flags):
    for spellings, values, variable in peers_flags:
        flag = BY_SPELLING[spellings[0]]
        assert (set(flag.names + flag.opposites), flag.values) == (set(spellings), values)
        if flag.fate not in (Fate.HARMLESS, Fate.NOTED):
            assert flag.variable == variable


def test_every_flag_that_is_kept_is_an_option_of_collect():
    options = typer.main.get_command(app).commands["collect"].params
    by_name = {name: option for option in options for name in option.opts}
    for flag in FLAGS:
        if flag.fate is Fate.KEPT:
            assert by_name[flag.name].is_flag == (not flag.values), flag.name
            assert by_name[flag.name].multiple or not flag.repeats, flag.name


def test_no_flag_is_dropped_unless_it_is_known_to_be_harmless(home, caplog):
    plain = ["-m", "m", "-f", "t", "--no-ppl"]
    for flag in FLAGS:
        line = [*plain, flag.names[-1], *["7"] * flag.values]
        caplog.clear()
        if flag.fate is Fate.REFUSED:
            with pytest.raises(OptionError, match=f"^{flag.names[-1]} is not supported: "):
                translate(line, dict(home))
        elif flag.fate is Fate.KEPT:
            assert flag.name + "=7" * flag.values in translate(line, dict(home))
        elif flag.fate is not Fate.READ:
            assert translate(line, dict(home)) == RUN
            assert (flag.names[-1] in caplog.text) == (flag.fate is Fate.NOTED)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-ppl", ""),
        ("--ppl", "--ppl"),
        ("--ppl --no-ppl -e --no-escape", ""),
        (
            "--output_file a_b --chunk 5 -ofreq 2",
            "--output=a_b --from-chunk=5 --output-frequency=2",
        ),
        ("-c 64 --ctx-size=128", "--ctx-size=128"),
        ("--chunks -1 -t -1 --save-frequency 0 --chunk 0 -ub 0", ""),
        ("-tb 8 -t 2", "--threads=8"),
        ("-lv 3", ""),
        ("-lv 4", "--verbose"),
        ("-fa -ngl -1", "--flash-attn=on --n-gpu-layers=-1"),
        ("-fa -1", "--flash-attn=-1"),
        ("-fit off", "--n-gpu-layers=all"),
        ("-fit off -ngl 3", "--n-gpu-layers=3"),
        ("-nkvo --no-op-offload", "--no-op-offload --no-kv-offload"),
        ("-nkvo -kvo", ""),
        ("--rope-freq-scale 3 --rope-scale 4", "--rope-freq-scale=0.25"),
        ("--no-mmap", "--load-mode=none"),
        ("--mlock", "--load-mode=mmap+mlock"),
        ("--no-mmap --mlock", "--load-mode=mlock"),
        ("-dio", "--load-mode=dio"),
        ("-ot a=CPU -ot b=CPU", "--override-tensor=a=CPU --override-tensor=b=CPU"),
        ('--in-file a,"b,c" --in-file d', "--in-file=a --in-file=b,c --in-file=d"),
        ("--matmul ggml --json --shard 1/4", "--matmul=ggml --json --shard=1/4"),
    ],
)
def test_flags_mean_what_they_mean_to_llama_imatrix(home, flags, expected):
    assert translate(["-m", "m", "-f", "t", *flags.split()], dict(home)) == RUN + expected.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--in-file a,b", "merge --union --output=imatrix.gguf -- a b"),
        ("-m m -ngl 9 --in-file a -o b -c 64", "merge --union --output=b --ctx-size=64 -- a"),
        ("-m m --in-file a --show-statistics --json", "inspect --json -- a"),
        ("-m m --usage", "collect --help"),
        ("-hf o/r:BF16 -hff x.gguf -f t", "collect --file=t --model=hf://o/r:BF16/x.gguf"),
        ("-hf o/r -f t", "collect --file=t --model=hf://o/r:latest"),
    ],
)
def test_the_flags_choose_the_command(home, line, expected):
    assert translate(line.split(), dict(home)) == expected.split()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m m", "Give a text with -f"),
        ("-hf o/r -m m -f t", "-m or -hf, not both"),
        ("--show-statistics --in-file a,b", "takes one file"),
        ("-m m -f t --shard extra.gguf", "--shard is not supported"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_refused(home, line, message):
    with pytest.raises(OptionError, match=message):
        translate(line.split(), dict(home))


@pytest.mark.parametrize("wrong", ["-foo", "--foo", "-c", "stray", "--chunks x", "--nextn=0"])
def test_wrong_usage_is_named_and_ends_with_status_2(cli, wrong):
    done = cli("-m", "m", "-f", "t", *wrong.split())
    assert done.returncode == 2
    assert wrong.split()[0] in done.stderr


def test_differences_that_a_script_could_miss_are_pointed_out(home, caplog):
    caplog.set_level(logging.INFO)
    assert translate(["-m", "m", "-f", "t", "-f", "u"], dict(home)) == [*RUN, "--file=u"]
    assert "reads only the last" in caplog.text
    assert "add --ppl" in caplog.text


def test_hub_flags_become_the_hubs_variables_and_the_token_is_not_shown(home, caplog):
    caplog.set_level(logging.INFO)
    environment = dict(home)
    assert translate(["-m", "m", "-f", "t", "-hft", "made-up", "--offline"], environment) == RUN
    assert environment == home | {"HF_TOKEN": "made-up", "HF_HUB_OFFLINE": "1"}
    assert "made-up" not in caplog.text


def test_the_line_overrides_variables_which_override_llama_cpps_config(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text(
        "c = 1\n  ub = 1 ; a comment\nport = 80\n[*]\nub = 9\nLLAMA_ARG_BATCH = 1\n"
        "no-op-offload = true\ncpu-moe = false\n[some-model]\nngl = 5\n"
    )
    environment = dict.fromkeys(["XDG_CONFIG_HOME", "APPDATA"], str(tmp_path)) | {
        "LLAMA_ARG_CTX_SIZE": "2",
        "LLAMA_ARG_BATCH": "2",
        "LLAMA_ARG_NO_KV_OFFLOAD": "",
        "LLAMA_ARG_NO_HOST": "0",
    }
    assert set(translate(["-m", "m", "-f", "t", "-c", "3"], environment)) == {
        *RUN,
        *("--ubatch-size=1", "--batch-size=2", "--ctx-size=3"),
        *("--no-op-offload", "--no-kv-offload"),
    }
    assert "Taking --batch-size from LLAMA_ARG_BATCH" in caplog.text


def test_a_variable_that_cannot_be_honoured_is_refused_by_its_name(home):
    with pytest.raises(OptionError, match="LLAMA_ARG_MODEL_URL is not supported"):
        translate(["-f", "t"], home | {"LLAMA_ARG_MODEL_URL": "x"})


@given(st.one_of(st.text(), st.sampled_from(sorted(BY_SPELLING))))
def test_a_value_is_never_taken_for_a_flag(home, path):
    assert translate(["-m", "m", "-f", "t", "-o", path], dict(home)) == [*RUN, f"--output={path}"]


def assert_same_sums(ours, theirs):
    ours, theirs = load(ours), load(theirs)
    assert set(ours) == set(theirs)
    assert ours.chunk_count == theirs.chunk_count
    for name, entry in theirs.items():
        np.testing.assert_allclose(ours[name].importance, entry.importance, 2e-4, err_msg=name)


@pytest.mark.parametrize(
    "flags",
    [
        "-ngl 99 --chunk 2 -fa off -ub 32 -b 64 -ctk q8_0 --no-repack --temp 0 -lv 0",
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32 --rope-freq-base 500 "
        "--override-kv llama.expert_used_count=int:3,tokenizer.ggml.add_bos_token=bool:false",
    ],
)
def test_one_line_gives_both_programs_the_same_sums(
    cli, peer, moe_model, text_file, tmp_path, flags
):
    line = ["-m", moe_model, "-f", text_file, "-c", 128, "--chunks", 3, "-t", 1, "--no-ppl"]
    line += flags.split()
    peer.run("imatrix", *line, "--output-file", tmp_path / "theirs.gguf")
    done = cli(*line, "--output-file", tmp_path / "ours.gguf", "--matmul", "ggml")
    assert done.returncode == 0, done.stderr
    assert_same_sums(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def readme_examples():
    readme = (tests.support.llama_tools.source() / "tools/imatrix/README.md").read_text(
        encoding="utf-8"
    )
    lines = re.findall(r"^\./llama-imatrix (-.*)", readme, re.M)
    assert len(lines) >= 9
    return [shlex.split(line) for line in lines]


def keep_a_nextn_layer(tensors):
    for name in [name for name in tensors if name.startswith(("blk.0.", "blk.1."))]:
        del tensors[name]
    tensors["blk.2.nextn.eh_proj.weight"] = np.tile(np.eye(models.WIDTH, dtype=np.float32), 2)
    for norm in ("enorm", "hnorm"):
        tensors[f"blk.2.nextn.{norm}.weight"] = np.ones(models.WIDTH, np.float32)


def test_the_examples_of_llama_imatrixs_readme_run(cli, peer, mla_model, text_file, tmp_path):
    shutil.copy(mla_model, tmp_path / "ggml-model-f16.gguf")
    settings = {"nextn_predict_layers": 1}
    models.mla(tmp_path / "draft.gguf", layers=3, settings=settings, alter=keep_a_nextn_layer)
    text = tmp_path / "calibration-data.txt"
    text.write_bytes(text_file.read_text(encoding="utf-8")[:4200].encode())
    for name in ("imatrix-prev-0.gguf", "imatrix-prev-1.gguf", "imatrix-legacy-format.dat"):
        options = ["--output-format", name.rpartition(".")[2], "--chunks", 1, "-t", 1]
        peer.collect(mla_model, text, tmp_path / name, *options)
    for example in readme_examples():
        output = tmp_path / (
            example[example.index("-o") + 1] if "-o" in example else "imatrix.gguf"
        )
        if "--show-statistics" not in example:
            output.unlink(missing_ok=True)
        done = cli(*example, cwd=tmp_path)
        assert done.returncode == 0, (example, done.stderr)
        assert "blk.0.ffn_down.weight" in load(output)
        assert ("blk.2.nextn.eh_proj.weight" in load(output)) == ("--model-draft" in example)
        assert (output.read_bytes()[:4] == b"GGUF") == (output.suffix == ".gguf")
    assert "ffn_down" in done.stdout


def test_a_huge_config_is_refused(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("c = 1\n" * 200_000)
    environment = dict.fromkeys(["XDG_CONFIG_HOME", "APPDATA"], str(tmp_path))
    with pytest.raises(OptionError, match=r"config\.ini: it is larger than the limit of 1 MiB"):
        translate(["-m", "m", "-f", "t"], environment)
