import tracemalloc
from dataclasses import replace

import pytest

from imatrix.errors import OptionError
from imatrix.options.recipe import Recipe

RULES = "attn_q=q8_0  blk\\.1\\.ffn=Q5_K\n# The rest.\n\noutput=f16 # Large.\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_of_rules_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "rules").write_text(RULES, encoding, newline=newline)
    recipe = Recipe("Q4_0", tensor_type="first=q4_1", tensor_type_file=path)
    typed = ["first=q4_1", "attn_q=q8_0", r"blk\.1\.ffn=q5_k", "output=f16"]
    assert recipe == replace(recipe) == Recipe("Q4_0", tensor_type=typed)


@pytest.mark.parametrize(
    "fault", ["attn_k = q8_0", "attn_k=q4_k_m", "a=q8_0,b=q8_0", '"a=q8_0"', "attn\u200b_k=q8_0"]
)
def test_a_faulty_rule_is_named_with_its_line(tmp_path, fault):
    (path := tmp_path / "rules").write_text(f"attn_q=q8_0\n{fault}\n", "utf-8")
    with pytest.raises(OptionError, match="rules, line 2: expected"):
        Recipe("Q4_0", tensor_type_file=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_type_file": "absent.txt"}, "absent.txt cannot be read"),
        ({"include_weights": "a", "exclude_weights": "b"}, "not both"),
        ({"keep_split": True, "split_max_size": "1G"}, "not both"),
        ({"split_max_size": "0.1"}, "a size such as"),
        ({"prune_layers": "1-3"}, "with commas"),
        ({"override_kv": "a.b=int:-1"}, "unsigned"),
        ({"override_kv": "general.alignment=int:64"}, "layout"),
    ],
)
def test_a_faulty_option_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        Recipe("Q4_0", **options)


def test_an_empty_file_of_rules_draws_a_warning(tmp_path, caplog):
    (tmp_path / "rules").touch()
    assert Recipe("Q4_0", tensor_type_file=tmp_path / "rules") == Recipe("Q4_0")
    assert "holds no rule" in caplog.text


def test_a_parts_size_is_decimal_unless_it_says_otherwise():
    sizes = [Recipe("Q4_0", split_max_size=s).split_max_size for s in ("48G", "4.1 GB", "2MiB", 9)]
    assert sizes == [48 * 10**9, 4_100_000_000, 2 << 20, 9]


def test_only_what_changes_the_file_enters_a_key():
    assert (
        Recipe("Q4_0", max_buffer_size=1).affecting_results() == Recipe("Q4_0").affecting_results()
    )
    assert Recipe("Q4_0", split_max_size=5).affecting_results()["split_max_size"] == 5


def test_a_huge_file_of_rules_is_refused_without_being_read(tmp_path):
    with (tmp_path / "rules").open("wb") as file:
        file.truncate(120_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(OptionError, match=r"rules cannot be read: .* limit of 1 MiB"):
            Recipe("Q4_0", tensor_type_file=tmp_path / "rules")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
