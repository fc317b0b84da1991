import pytest
from hypothesis import given, settings, strategies as st

from imatrix.report.labels import file_names, labels

CACHE = "/home/me/hub/models--{}--M-GGUF/snapshots/{}/M-Q4_0.gguf"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["out/Llama-3.1-8B-Q4_K_M.gguf", "out/Llama-3.1-8B-Q4_K_S.gguf"], ["Q4_K_M", "Q4_K_S"]),
        (["m_q4_0_imatrix.gguf", "m_q8_0_imatrix.gguf"], ["q4_0", "q8_0"]),
        (["M.Q8_0-00001-of-00002.gguf", "M.i1-IQ2_M.gguf"], ["Q8_0", "i1-IQ2_M"]),
        (["M-4.5bpw.gguf", "M-4.25bpw.gguf"], ["4.5bpw", "4.25bpw"]),
        (["M.gguf", "M-refined.gguf"], ["M", "refined"]),
        (["M-Q4_0.gguf"], ["M-Q4_0"]),
        (
            ["hf://ann/G/M-Q4_0.gguf", "hf://bo/G/M-Q4_0.gguf", "M-Q8_0.gguf"],
            ["ann/Q4_0", "bo/Q4_0", "Q8_0"],
        ),
        ([CACHE.format("ann", "1f"), CACHE.format("bo", "2e")], ["ann/M-Q4_0", "bo/M-Q4_0"]),
        ([r"C:\me\old\M.gguf", r"C:\me\new\M.gguf"], ["old/M", "new/M"]),
    ],
)
def test_labels_keep_only_what_tells_models_apart(paths, expected):
    assert labels(paths) == expected


@settings(max_examples=80)
@given(st.lists(st.text("ab-/.", min_size=1, max_size=6), max_size=6))
def test_no_two_models_get_one_name(paths):
    for names in (labels(paths), file_names(paths)):
        assert len(set(names)) == len(paths) and all(names)
