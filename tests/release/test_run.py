"""Whole releases of tiny models, judged by llama.cpp's own tools."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

import imatrix
from imatrix.errors import FormatError, ImatrixError, ModelError, OutputError
from imatrix.store.workdir import WorkDir
from imatrix.workflows.release import batches
from tests.evaluate.test_embeddings import bert
from tests.support import random_models as models
from tests.support.converter import SCRIPT
from tests.support.llama_tools import perplexity_log
from tests.support.repositories import serving
from tests.support.runs import flip_a_bit
from tests.support.text import write_text

SMALL = {"ctx_size": 64, "chunks": 4, "test_chunks": 4, "threads": 1, "generate": 0}
SMALL_FLAGS = ("-c", 64, "--chunks", 4, "--test-chunks", 4, "-t", 1, "--generate", 0)
TYPES = ["Q4_0", "Q8_0"]
Q4_0 = "Tiny-Q4_0.gguf"
# Kills itself at the second report of a stage, or just before a file of a name takes its place.
DYING = """
import json, os, pathlib, signal, sys
import imatrix
model, folder, options, stage = json.loads(sys.argv[1])
replace, reports = pathlib.Path.replace, []

def die():
    os.killpg(0, signal.SIGKILL)

def watch(report):
    if report.done and f"{report.description} {report.total:.0f}".startswith(stage):
        reports.append(report)
        if reports[1:]:
            die()

def replacing(path, target):
    return die() if pathlib.Path(target) == pathlib.Path(folder, stage) else replace(path, target)

pathlib.Path.replace = replacing
imatrix.release(model, folder, progress=watch, **options)
"""


def tiny(path, **options):
    """Its rows are too short for the types that are slow to encode."""
    return models.dense(path, **{"width": 96, "layers": 2, "weight_type": "BF16"} | options)


def visible(folder):
    return [path for path in sorted(folder.iterdir()) if path.name != ".imatrix"]


def contents(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in visible(folder)}


def written(folder, *arguments, **options):
    """Runs a release, and gives the names of the files that it wrote."""
    before = {path: path.stat().st_mtime_ns for path in visible(folder)}
    imatrix.release(arguments[0], folder, *arguments[1:], **SMALL | options)
    return {path.name for path in visible(folder) if before.get(path) != path.stat().st_mtime_ns}


def tensors(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


def uploaded(command, folder):
    """The files that the command's first `hf upload` takes, by the Hub's own filter."""
    words = shlex.split(command.split(" && hf")[0])
    assert words[:2] + words[3:5] == ["hf", "upload", str(folder), "."]
    assert set(words[5::2]) == {"--include"}
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sorted(filter_repo_objects(files, allow_patterns=words[6::2]))


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("model") / "Tiny-BF16.gguf")


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    return imatrix.release(model, tmp_path_factory.mktemp("release"), TYPES, **SMALL)


@pytest.fixture
def folder(finished, tmp_path):
    """A copy in which every file has a new time, as after `cp -r`."""
    return shutil.copytree(finished.card.parent, tmp_path / "copy", copy_function=shutil.copy)


def test_llama_cpp_loads_every_file_and_measures_what_the_card_says(cli, peer, model, tmp_path):
    out, test = tmp_path / "it's out", write_text(tmp_path / "test.txt", 600)
    wanted = "--type", "q4_0", "--type", "Q8_0", "--size", "6bpw", "--split-max-size", "200K"
    done = cli(
        "release", "-m", model, "-o", out, *wanted, "--test-file", test, *SMALL_FLAGS, "--json"
    )
    assert done.returncode == 0, done.stderr
    result, card = json.loads(done.stdout), (out / "README.md").read_text("utf-8")
    assert [(m["label"], len(m["parts"])) for m in result["models"]] == [
        *(("Q4_0", 1), ("6bpw", 1), ("Q8_0", 2))
    ]
    logits = "--kl-divergence-base", tmp_path / "logits", "-c", 64, "-b", 64, "-t", 1
    peer.run("perplexity", "-m", model, "-f", test, "--chunks", 4, *logits)
    for each in result["models"]:
        log = perplexity_log("Same top p:", "-m", each["path"], *logits, "--kl-divergence")
        kld, perplexity = (
            float(re.search(rf"Mean +{name} *: +(\S+)", log)[1]) for name in ("KLD", r"PPL\(Q\)")
        )
        row = next(line for line in card.splitlines() if f"[{Path(each['path']).name}]" in line)
        _, _, _, _, size, bits, divergence, _standard, *rest, _ = row.split("|")
        figures = size, bits, divergence, *rest
        cells = [float(cell.split()[0].rstrip("%")) for cell in figures]
        assert cells[0] == pytest.approx(sum(map(os.path.getsize, each["parts"])) / 1e3, abs=0.06)
        for ours in (cells[2], each["kld"]):  # llama-perplexity prints six decimals.
            assert ours == pytest.approx(kld, rel=0.02, abs=1e-6)
        assert cells[-1] == pytest.approx(perplexity, rel=0.02)

    planned, theirs = next(out.glob("Tiny-*_planned-6bpw.gguf")), tmp_path / "theirs.gguf"
    guided = "--imatrix", out / "Tiny.imatrix"
    peer.run("quantize", *guided, model, theirs, "Q4_0")
    assert tensors(out / Q4_0) == tensors(theirs)
    recipe = "--tensor-type-file", out / "Tiny-6bpw.recipe.txt"
    peer.run("quantize", *guided, *recipe, model, theirs, "Q8_0")
    assert tensors(planned) == tensors(theirs)
    assert key(planned, "quantize.planned.size") == "6bpw"
    assert (out / "Tiny-sensitivities.json").exists()

    assert uploaded(result["upload"], out) == list(contents(out))
    assert not [path for path in visible(out) if os.fsencode(tmp_path) in path.read_bytes()]


@pytest.mark.skipif(os.name != "posix", reason="It needs SIGKILL.")
@pytest.mark.parametrize(
    ("options", "stages"),
    [
        (
            {"types": TYPES, "sizes": "6bpw", "split_max_size": "200K", "chunks": 18},
            [
                *("Evaluating 256", "Measuring", "Collecting", "Tiny-6bpw.recipe.txt"),
                *("Quantizing", "Tiny-Q8_0-00002-of-00002.gguf", "Evaluating 512", "README.md"),
            ],
        ),
        ({"types": ["Q4_0", "BF16"], "refine": True}, ["Refining"]),
    ],
    ids=["planned", "refined"],
)
def test_killed_at_each_stage_it_equals_an_unbroken_release(model, tmp_path, options, stages):
    whole, broken, options = tmp_path / "whole", tmp_path / "broken", SMALL | options
    imatrix.release(model, whole, **options)
    for stage in stages:
        given = json.dumps([str(model), str(broken), options, stage])
        done = subprocess.run(
            [sys.executable, "-c", DYING, given], start_new_session=True, capture_output=True
        )
        assert done.returncode == -signal.SIGKILL, (stage, done.stderr)
        assert contents(broken).items() < contents(whole).items(), stage
    imatrix.release(model, broken, **options)
    assert contents(broken) == contents(whole)
    private = sorted(path.name.split("-")[0] for path in (broken / ".imatrix").rglob("*"))
    assert private == ["predictions", "state.copy.json", "state.json"]
    if "refine" in options:
        assert key(whole / "Tiny-Q4_0_refined.gguf", "quantize.refined.run")
        assert imatrix.load(whole / "Tiny.imatrix").chunk_count == 4
        assert "| refined |" in (whole / "README.md").read_text("utf-8")


def test_only_what_is_missing_is_made_again(model, folder):
    before, stages = contents(folder), set()
    assert written(folder, model, TYPES, progress=lambda r: stages.add(r.description)) == set()
    (folder / Q4_0).unlink()
    assert written(folder, model, TYPES, progress=lambda r: stages.add(r.description)) == {Q4_0}
    assert stages == {"Quantizing to Q4_0"}
    assert contents(folder) == before


def test_only_what_depends_on_a_change_is_made_again(model, folder, tmp_path, caplog):
    card = {"README.md", "Tiny-divergence.svg", "Tiny-release.toml"}
    assert written(folder, model, [*TYPES, "Q5_0"]) == {"Tiny-Q5_0.gguf", *card}
    assert written(folder, model, "Q4_0", test_chunks=2) == card
    assert "Tiny-Q5_0.gguf, Tiny-Q8_0.gguf, which this command did not ask for" in caplog.text
    assert "Q8_0" not in (folder / "README.md").read_text("utf-8")

    text, calibrated = write_text(tmp_path / "text.txt", 600), {"Tiny.imatrix", Q4_0, *card}
    assert written(folder, model, "Q4_0", files=text) == calibrated
    changed = shutil.copy(model, tmp_path)

    def kept(**options):
        result = imatrix.release(
            changed, folder, "Q4_0", files=text, dry_run=True, **SMALL | options
        )
        return [file.done for file in result.schedule.files]

    assert kept(threads=2) == [True, True]
    assert kept(token_embedding_type="q8_0") == [True, False]
    assert kept(chunks=3) == [False, False]
    text.write_text((words := text.read_text("utf-8")).swapcase(), "utf-8")
    assert kept() == [False, False]
    text.write_text(words, "utf-8")
    assert kept() == [True, True]
    reader = gguf.GGUFReader(changed, "r+")
    next(t for t in reader.tensors if "ffn_up" in t.name).data.reshape(-1)[0] ^= np.uint8(1)
    reader.data.flush()
    assert kept() == [False, False]


def test_the_parts_of_an_earlier_split_are_removed(model, folder):
    before = contents(folder)
    written(folder, model, TYPES, split_max_size="200K")
    assert [path.name for path in sorted(folder.glob("Tiny-Q*"))] == [
        *(Q4_0, "Tiny-Q8_0-00001-of-00002.gguf", "Tiny-Q8_0-00002-of-00002.gguf")
    ]
    assert Q4_0 not in written(folder, model, TYPES)
    assert contents(folder) == before


def test_nothing_of_the_users_is_lost(model, folder, caplog):
    before, readme = contents(folder), folder / "README.md"
    readme.write_text("Mine.")
    (folder / Q4_0).write_text("Changed.")
    assert written(folder, model, TYPES) == {Q4_0, "README.imatrix.md"}
    assert contents(folder)[Q4_0] == before[Q4_0]
    moved = re.search(r"was moved to (.*)\.", caplog.text)[1]
    assert Path(moved).read_text() == "Changed."

    result = imatrix.release(model, folder, "Q4_0", **SMALL)
    assert (readme.read_text(), result.card.name) == ("Mine.", "README.imatrix.md")
    assert uploaded(result.upload, folder) == [
        Q4_0,
        "Tiny-divergence.svg",
        "Tiny-release.toml",
        "Tiny.imatrix",
    ]
    assert shlex.split(result.upload)[-2:] == [str(result.card), "README.md"]
    readme.unlink()
    written(folder, model, TYPES)
    assert contents(folder) == before

    for name in ("Tiny-Q5_0.gguf", "Tiny-Q5_0-00002-of-00003.gguf"):
        (folder / name).write_text("Mine.")
        with pytest.raises(OutputError, match=f"{name} is in the way"):
            imatrix.release(model, folder, "Q5_0", **SMALL)
        (folder / name).unlink()
    with pytest.raises(OutputError, match="also an input"):
        imatrix.release(folder / "Tiny-Q8_0.gguf", folder, "Q8_0", **SMALL)


def test_another_models_release_in_the_folder_stays(model, folder, finished, tmp_path):
    before = contents(folder)
    other = shutil.copy(model, tmp_path / "Other-BF16.gguf")
    matrix = imatrix.load(finished.imatrix)
    matrix.save(given := tmp_path / "given.dat")
    made = written(folder, other, "Q4_0", imatrix=given)
    assert made == {
        "Other-Q4_0.gguf",
        "Other-imatrix.dat",
        "Other-divergence.svg",
        "Other-release.toml",
        "README.md",
    }
    assert {name for name in before if contents(folder)[name] != before[name]} == {"README.md"}
    assert (folder / "Other-imatrix.dat").read_bytes() == given.read_bytes()


def test_a_dry_run_shows_the_ladder_with_its_sizes_and_writes_nothing(
    cli, model, finished, tmp_path
):
    done = cli("release", model, "-o", tmp_path / "out", "--dry-run", "--json")
    foreseen = {each["label"]: each for each in json.loads(done.stdout)["models"]}
    assert {"IQ2_M", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"} < foreseen.keys()
    for made in finished.models:
        assert 0 <= foreseen[made.label]["bytes"] - Path(made.path).stat().st_size < 2048
        assert foreseen[made.label]["kld"] is None
    assert list(json.loads(done.stdout)["estimated_seconds"]) == ["collect", "quantize", "evaluate"]
    assert "This machine needs about" in done.stderr
    assert "Tiny-Q4_K_M.gguf" in done.stderr and not list(tmp_path.iterdir())


def test_the_disk_that_is_asked_for_is_about_what_is_used(finished):
    used = sum(path.stat().st_size for path in finished.card.parent.rglob("*") if path.is_file())
    assert finished.schedule.disk_bytes == pytest.approx(used, rel=0.1)


def test_what_cannot_fit_is_shown_and_refused(model, tmp_path, monkeypatch):
    usage, shown = shutil.disk_usage(tmp_path), []
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=300_000))
    with pytest.raises(OutputError, match=r"needs .* free; make room"):
        imatrix.release(model, tmp_path / "out", TYPES, on_schedule=shown.append, **SMALL)
    assert shown[0].free_bytes == 300_000 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": "Q4_X"}, "Q4_X"),
        ({"sizes": "1K"}, "cannot be made as small as 1K"),
        ({"sizes": "5bpw", "pure": True}, "--size takes no --pure"),
        ({"refine": True, "include_weights": "ffn"}, "--refine takes no --include-weights"),
        ({"files": "-"}, "Standard input can be read only once"),
        ({"test_files": "missing.txt"}, "missing.txt"),
        ({"test_chunks": 0}, "--test-chunks takes"),
        ({"imatrix": "missing.gguf"}, "missing.gguf"),
        ({"prune_layers": 1}, "A release takes no --prune-layers"),
        ({"only_types": "legacy"}, "--only-types is only for --size"),
        ({"imatrix": "any.gguf", "until_converged": True}, "--until-converged is for collecting"),
        ({"refine": True, "load_mode": "none"}, "cannot be combined with --load-mode none"),
        ({"mmproj_types": "F16"}, "has no projector"),
        ({"public": True}, "are for --upload"),
        ({"ctx_size": 100_000}, "too few tokens"),
    ],
)
def test_refusals_come_before_any_work(model, tmp_path, options, message):
    with pytest.raises(ImatrixError, match=message):
        imatrix.release(model, tmp_path / "out", **{"types": "Q4_0"} | options)
    assert not list(tmp_path.iterdir())


def test_a_file_that_predicts_nan_fails_the_release(model, folder, monkeypatch):
    def spoiling(*arguments, **options):
        [made] = quantize_all(*arguments, **options)
        reader = gguf.GGUFReader(made.outputs[0], "r+")
        next(t for t in reader.tensors if t.name == "output_norm.weight").data[:] = np.nan
        reader.data.flush()
        return [made]

    quantize_all = batches.quantize_all
    monkeypatch.setattr(batches, "quantize_all", spoiling)
    with pytest.raises(ModelError, match=r"Tiny-Q5_0\.gguf predicts NaN"):
        imatrix.release(model, folder, [*TYPES, "Q5_0"], **SMALL)
    assert "Q5_0" not in (folder / "README.md").read_text("utf-8")


def test_a_folder_takes_one_run_at_a_time(model, folder):
    with WorkDir.locked(folder / ".imatrix"), pytest.raises(OutputError, match="another run"):
        imatrix.release(model, folder, TYPES, **SMALL)


@pytest.mark.parametrize("damage", ["digit", "cut", "predictions"])
def test_what_is_damaged_is_made_again(model, folder, damage):
    before, state = contents(folder), folder / ".imatrix/state.json"
    if damage == "digit":
        state.write_text(state.read_text().replace('"kld": 0.0', '"kld": 0.9'))
    elif damage == "cut":
        state.write_text(state.read_text()[:500])
    else:
        flip_a_bit(next(state.parent.glob("predictions-*")))
    assert written(folder, model, [*TYPES, "Q5_0"]).isdisjoint([Q4_0, "Tiny.imatrix"])
    (folder / "Tiny-Q5_0.gguf").unlink()
    written(folder, model, TYPES)
    assert contents(folder) == before


def test_a_state_without_a_sound_copy_is_named(model, folder):
    for state in folder.glob(".imatrix/state*.json"):
        state.write_text("{")
    with pytest.raises(FormatError, match=r"\.imatrix is damaged.*choose another output"):
        imatrix.release(model, folder, TYPES, **SMALL)


def test_only_its_own_files_are_uploaded_and_none_names_a_folder(model, peer, tmp_path):
    folder = tmp_path / "no\N{NO-BREAK SPACE}break"
    (folder / "secrets").mkdir(parents=True)
    text = write_text(folder / "secrets/cal.txt", 600)
    for name in (".env", "README.md", "secrets/README.md", "Other-Q4_0.gguf"):
        (folder / name).write_text("Mine.")
    source = shutil.copy(model, tmp_path / "Ti\N{NO-BREAK SPACE}ny[1].gguf")
    given = peer.collect(source, text, tmp_path / "given.gguf", "-c", 64, "--chunks", 2)
    assert b"secrets" in given.read_bytes()
    result = imatrix.release(source, folder, "Q4_0", imatrix=given, test_files=text, **SMALL)
    names = uploaded(result.upload, folder)
    assert names == [
        source.stem + end for end in ("-Q4_0.gguf", "-divergence.svg", "-release.toml", ".imatrix")
    ]
    card = result.card.read_text("utf-8")
    assert sorted({unquote(link) for link in re.findall(r"\]\((.+?)\)", card)}) == names
    assert "The calibration text included cal.txt" in card
    assert not [name for name in names if b"secrets" in (folder / name).read_bytes()]
    inside = shutil.copy(given, result.imatrix)
    with pytest.raises(OutputError, match="names private folders"):
        imatrix.release(source, folder, "Q4_0", imatrix=inside, **SMALL)


def test_no_kind_of_model_replaces_another_and_unfinished_work_stays(model, folder):
    def interrupt(report):
        begun = report.description.startswith("Refining") and any(folder.rglob("part-*"))
        if begun and any(folder.rglob("*.checkpoint/state.json")):
            raise KeyboardInterrupt

    standard = contents(folder)[Q4_0]
    with pytest.raises(KeyboardInterrupt):
        written(folder, model, "Q4_0", refine=True, progress=interrupt)
    written(folder, model, "Q8_0")
    assert any(folder.rglob("part-*"))
    dropped = shutil.copytree(folder, folder.with_name("dropped"))
    written(dropped, model, "Q8_0", resume=False)
    assert not any(dropped.rglob("part-*"))

    assert "Tiny-Q4_0_refined.gguf" in written(folder, model, "Q4_0", refine=True)
    assert not any(folder.rglob("part-*")) and contents(folder)[Q4_0] == standard
    assert not [name for name in written(folder, model, "Q4_0") if name.endswith(".gguf")]


def test_refined_files_share_a_call_and_none_is_lost_before_it_is_published(
    model, folder, monkeypatch, caplog
):
    def stopped_once(header, requests, *arguments, **options):
        calls.append((len(requests), options["corpus"] is not None))
        made = quantize_all(header, requests, *arguments, **options)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return made

    calls = []
    quantize_all = batches.quantize_all
    monkeypatch.setattr(batches, "quantize_all", stopped_once)
    caplog.set_level("INFO")
    with pytest.raises(KeyboardInterrupt):
        imatrix.release(model, folder, ["Q4_1", "Q5_0"], refine=True, **SMALL)
    written(folder, model, TYPES)
    result = imatrix.release(model, folder, ["Q4_1", "Q5_0"], refine=True, **SMALL)
    assert calls == [(2, True), (2, True), (2, False)]
    assert caplog.text.count("is finished already") == 2
    assert all(each.refined and each.standard.bytes for each in result.models)
    assert result.step_seconds.keys() == result.schedule.estimated_seconds.keys()
    assert result.step_seconds.keys() == {"refine", "evaluate", "compare"}


def test_a_planned_file_is_the_one_that_quantize_makes(model, folder, tmp_path):
    [name] = (n for n in written(folder, model, sizes="Q4_1") if n.endswith("-sizeQ41.gguf"))
    options = {"ctx_size": 64, "chunks": 4, "threads": 1, "check": False}
    imatrix.quantize(model, tmp_path / "alone", size="Q4_1", **options)
    assert (folder / name).read_bytes() == (tmp_path / "alone").read_bytes()
    assert "Tiny.imatrix" not in written(folder, model, "Q8_0")


def test_nothing_is_recorded_of_a_model_that_was_replaced_meanwhile(model, finished, tmp_path):
    source, other = shutil.copy(model, tmp_path), tiny(tmp_path / "other.gguf", seed=1)

    def replace(report):
        if report.description.startswith("Quantizing") and other.exists():
            other.replace(source)

    with pytest.raises(ModelError, match="changed while it was in use"):
        imatrix.release(source, tmp_path / "out", TYPES, progress=replace, **SMALL)
    shutil.copy(model, source)
    imatrix.release(source, tmp_path / "out", TYPES, **SMALL)
    assert contents(tmp_path / "out") == contents(finished.card.parent)


def test_a_release_within_its_folder_of_text_runs_twice(model, tmp_path):
    write_text(tmp_path / "text.txt", 600)
    imatrix.release(model, tmp_path / "out", "Q8_0", files=tmp_path, **SMALL)
    assert written(tmp_path / "out", model, "Q8_0", files=tmp_path) == set()
    with pytest.raises(OutputError, match="also a folder of text"):
        imatrix.release(model, tmp_path, "Q8_0", files=tmp_path, **SMALL)


def test_an_embedding_model_is_judged_by_its_embeddings(tmp_path):
    texts = iter(["Some words to calibrate on. " * 20])
    result = imatrix.release(bert(tmp_path / "Bert.gguf"), tmp_path, TYPES, texts=texts, **SMALL)
    coarse, fine = result.models
    assert 0.9 < coarse.cosine < fine.cosine < 1
    card = ModelCard.load(result.card)
    assert card.data.pipeline_tag == "feature-extraction" and "| Cosine |" in card.text


def test_safetensors_on_the_hub_become_a_folder(cli, model, tmp_path):
    (checkout := tmp_path / "llama.cpp").mkdir()
    (checkout / "convert_hf_to_gguf.py").write_text(SCRIPT)
    files = {"model.safetensors": model.read_bytes(), "config.json": b"{}"}
    files |= {"README.md": b"---\nlicense: mit\n---\n"}
    out = tmp_path / "out"
    command = "release", "-hf", "owner/Seer", "-o", out, "--type", "Q4_0", "--llama-cpp", checkout
    with serving({"owner/Seer": files}, tmp_path / "hub") as (environment, asked):
        dry = cli(*command, "--dry-run", env=environment)
        assert "The sizes are rough" in dry.stdout, dry.stderr
        assert "model.safetensors" not in asked and not out.exists()
        first, second = (cli(*command, *SMALL_FLAGS, env=environment) for _ in range(2))
    assert "Made 1 model." in first.stdout, first.stderr
    assert "Made 0 models and kept 1." in second.stdout
    assert (checkout / "runs").read_text().endswith("m")
    data = ModelCard.load(out / "README.md").data
    assert (data.base_model, data.license) == ("owner/Seer", "mit")
    assert data.get("base_model_relation") == "quantized"


def test_a_release_passes_on_the_options_of_its_steps(model, tmp_path):
    file = tmp_path / "kept.json"
    options = SMALL | {"sizes": "6bpw", "only_types": "Q4_0,Q8_0", "sensitivities": file}
    options |= {"chunks": 12, "until_converged": 0.9, "cpu_moe": True, "flash_attn": "off"}
    result = imatrix.release(model, tmp_path / "out", **options)
    matrix = imatrix.load(result.imatrix)
    assert (matrix.chunk_count, matrix.metadata["settings"]["flash_attn"]) == (8, "off")
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(result.models[0].path).tensors}
    assert kinds == {"F32", "Q4_0", "Q8_0"}
    assert file.read_bytes() == (tmp_path / "out/Tiny-sensitivities.json").read_bytes()
    assert written(tmp_path / "out", model, **options) == set()

    stages = set()
    imatrix.release(model, tmp_path / "next", progress=lambda r: stages.add(r[0]), **options)
    assert "Collecting" in stages and "Measuring tensors" not in stages
