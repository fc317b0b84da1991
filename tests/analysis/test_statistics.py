import math
import re

import gguf
import numpy as np
import pytest

from imatrix.analysis.statistics import statistics
from imatrix.formats.imatrices import load
from imatrix.matrix import Imatrix
from tests.support.imatrices import Q, entry

# llama-imatrix's names, in the files that it writes, for our figures.
STORED = {
    "sum_sq": "energy", "mean": "mean", "std_deviation": "std", "skewness": "skewness",
    "kurtosis": "kurtosis", "gain": "gain", "h_norm": "entropy", "l2_dist": "l2_distance",
    "cossim": "cosine", "pearson": "pearson", "covariance": "covariance",
}  # fmt: skip


def awkward():
    """Unseen experts, a tensor that skips a layer, zeros, constants and two NextN layers."""
    random, entries = np.random.default_rng(0), {}

    def add(name, counts):
        x = random.standard_t(4, (len(counts), 48))
        entries[name + ".weight"] = entry(x * x + 1, counts, mean_x=x)

    for layer in range(6):
        add(f"blk.{layer}.attn_q", [512])
        add(f"blk.{layer}.ffn_up_exps", [512, 100 * (layer % 2), 7])
    for name in ("blk.0.ssm_in", "blk.3.ssm_in", "output"):
        add(name, [512])
    for layer, value in enumerate([0, 0, 2, 2]):
        entries[f"blk.{layer}.flat.weight"] = entry([value] * 8, 512, mean_x=[value / 2] * 8)
    return Imatrix(entries, chunk_count=1, chunk_size=512, metadata={"n_layer_nextn": 2})


@pytest.fixture(scope="module", params=["collected", "awkward.gguf", "awkward.dat"])
def file(request, peer, mla_model, text_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("statistics") / request.param
    if request.param == "collected":
        return peer.collect(mla_model, text_file, path, "-c", 64, "--chunks", 2, "-t", 1)
    awkward().save(path)
    return path


def test_each_tensors_figures_equal_those_that_llama_imatrix_stores(file, peer, tmp_path):
    peer.run("imatrix", "-m", "none", "--in-file", file, "-o", tmp_path / "peer.gguf")
    reader, ours = gguf.GGUFReader(tmp_path / "peer.gguf"), statistics(load(file)).tensors
    schema = reader.fields["imatrix.stats_schema"].contents()
    stored = {t.name[:-6]: t.data.tolist() for t in reader.tensors if t.name.endswith(".stats")}
    assert stored.keys() == ours.keys()
    for name, values in stored.items():
        theirs = {STORED[k]: v for k, v in zip(schema, values, strict=True) if k in STORED}
        figures = {key: ours[name][key] for key in theirs}
        assert figures == pytest.approx(theirs, rel=1e-5, abs=1e-6, nan_ok=True), name


def test_each_layers_figures_equal_those_that_llama_imatrix_shows(file, peer):
    shown = peer.run("imatrix", "-m", "none", "--in-file", file, "--show-statistics").stdout
    table = shown.split("Computing layer statistics")[1]
    keys = ["energy", "gain", "l2_distance", "cosine", "pearson", "covariance"]
    if "L2 Dist" not in table:
        keys.remove("l2_distance")
    rows = dict(re.findall(r"^ *((?:mtp)?\d+) \|(.*)", table, re.MULTILINE))
    ours = statistics(load(file)).layers
    assert list(ours) == list(rows) != []
    for layer, row in rows.items():
        for key, printed in zip(keys, row.replace("|", " ").split(), strict=True):
            rounding = 0.0051 if key == "gain" else 0.000051
            expected = pytest.approx(float(printed), rel=1e-6, abs=rounding, nan_ok=True)
            assert ours[layer][key] == expected, (layer, key)


@pytest.mark.filterwarnings("error")
def test_values_that_are_not_finite_are_left_out():
    matrix = Imatrix({Q: entry([1, np.nan, 3, np.inf], 4), "unseen": entry([0], 0)})
    tensors = statistics(matrix).tensors
    assert (tensors[Q]["energy"], tensors[Q]["mean"], tensors[Q]["std"]) == (4, 2, 1)
    assert all(map(math.isnan, tensors["unseen"].values()))


def test_an_encoders_layers_stay_apart_from_the_decoders():
    means = {"enc.blk.0": 1, "enc.blk.1": 4, "dec.blk.0": 100, "dec.blk.1": 900}
    layers = statistics(Imatrix({f"{k}.q.weight": entry([v], 1) for k, v in means.items()})).layers
    assert (layers["enc.1"]["gain"], layers["dec.1"]["gain"]) == (2, 3)
