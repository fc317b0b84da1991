import ctypes
import subprocess

import pytest

from imatrix.engine.abi import headers, parsing
from imatrix.engine.abi.library import llama


def test_every_offset_size_and_constant_is_what_a_compiler_finds(tmp_path):
    claims = dict(llama.declared.constants)
    for name, (kind, *_) in llama.declared.types.items():
        if kind == "struct" and not name.endswith("_t"):  # Those have no tag.
            for field, of in llama.type(name)._fields_:
                if not field.startswith("_"):
                    offset = getattr(llama.type(name), field).offset
                    claims[f"offsetof(struct {name}, {field})"] = offset
                    claims[f"sizeof(((struct {name} *)0)->{field})"] = ctypes.sizeof(of)
    claims["offsetof(struct llama_model_kv_override, val_str)"] = (
        llama.llama_model_kv_override.val_str.offset
    )
    assert {"offsetof(struct llama_context_params, cb_eval)", "GGML_OP_MUL_MAT"} < claims.keys()
    lines = [f'_Static_assert({what} == {value}, "");' for what, value in claims.items()]
    (tmp_path / "claims.c").write_text("\n".join(['#include "llama.h"', *lines]))
    includes = [f"-I{folder}" for folder in llama.build.headers]
    command = ["cc", "-fsyntax-only", *includes, tmp_path / "claims.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]


def test_a_declaration_that_cannot_be_expressed_costs_only_itself():
    text = "struct bits { int a : 3; }; long double f(void); enum { A = 1 << 2, B }; int g(float);"
    constants, types, functions = parsing.parse({"a.h": text}, "a.h")
    assert (constants, types) == ({"A": 4, "B": 5}, {})
    assert functions == {"g": ["function", "c_int", ["c_float"]]}


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"constants": {}}'])
def test_headers_are_parsed_once_and_again_if_the_cache_is_damaged(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("IMATRIX_CACHE", str(tmp_path))
    headers.read(llama.build)
    next(tmp_path.glob("headers-*")).write_bytes(damage)
    assert headers.read(llama.build) == llama.declared
    monkeypatch.delattr(parsing, "parse")
    assert headers.read(llama.build) == llama.declared
