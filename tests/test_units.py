import subprocess

import pytest

from imatrix.options.recipe import Recipe
from imatrix.shell import command_line
from imatrix.units import parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("300MB", 300_000_000),
        ("1.1 gb", 1_100_000_000),
        ("300MiB", 314_572_800),
        ("2Gi", 2_147_483_648),
        ("300M", 314_572_800),
        ("7B", 7),
        (1234, 1234),
    ],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


def test_a_bare_prefix_is_decimal_for_the_parts_of_a_model_as_in_llama_cpp():
    assert Recipe("Q8_0", split_max_size="48G").split_max_size == 48_000_000_000


@pytest.mark.parametrize("word", ["it's", "a\xa0b", "\x1b[2J$(x)\n", "\u202egguf", "", "-*"])
def test_a_command_is_safe_to_print_and_gives_the_shell_its_very_words(word):
    line = command_line([["printf", "%s", word]])
    assert line.replace("\xa0", " ").isprintable()
    assert subprocess.check_output(["bash", "-c", line]) == word.encode()
