import re

import pytest

from imatrix.engine.abi import params
from imatrix.options import engine as options
from scripts import peer


@pytest.mark.parametrize(
    ("name", "header", "prefix"),
    [
        ("SPLIT_MODES", "include/llama.h", "LLAMA_SPLIT_MODE"),
        ("LOAD_MODES", "include/llama.h", "LLAMA_LOAD_MODE"),
        ("LAZY_MODES", "include/llama.h", "LLAMA_LAZY_MODE"),
        ("FLASH_ATTN", "include/llama.h", "LLAMA_FLASH_ATTN_TYPE"),
        ("ROPE_SCALING", "include/llama.h", "LLAMA_ROPE_SCALING_TYPE"),
        ("NUMA", "ggml/include/ggml-cpu.h", "GGML_NUMA_STRATEGY"),
    ],
)
def test_enum_values_are_those_of_the_engines_headers(name, header, prefix):
    text = (peer.source() / header).read_text(encoding="utf-8")
    declared = {
        name.lower(): int(n) for name, n in re.findall(rf"{prefix}_(\w+) *= *(-?\d+)", text)
    }
    aliases = {"mmap+mlock": "mmap_mlock", "dio": "direct_io", "on": "enabled", "off": "disabled"}
    expected = {n: declared[n if n in declared else aliases[n]] for n in getattr(options, name)}
    assert getattr(params, name) == expected
