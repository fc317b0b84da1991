import pytest

from imatrix import builds
from imatrix.errors import EngineError

CHECKOUT = "include/llama.h", "ggml/include/ggml.h"
SOURCES = "include", "ggml/include"


def lay_out(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("library", "others", "given", "headers"),
    [
        ("build/bin/libllama.so", CHECKOUT, ".", SOURCES),
        ("build/bin/libllama.so", (*CHECKOUT, "build-old/bin/libllama.so"), ".", SOURCES),
        ("build/bin/libllama.dylib", CHECKOUT, "build", SOURCES),
        ("build/bin/libllama.so", CHECKOUT, "build/bin", SOURCES),
        ("build-cuda/bin/Release/llama.dll", CHECKOUT, ".", SOURCES),
        ("lib/libllama.so", ["include/llama.h"], ".", ["include"]),
        ("lib64/libllama.so", ["include/llama.h"], "lib64", ["include"]),
        ("lib/x86_64-linux-gnu/libllama.so", ["include/llama.h"], ".", ["include"]),
        ("Library/bin/llama.dll", ["Library/include/llama.h"], ".", ["Library/include"]),
        ("llama_cpp/lib/libllama.so", ["include/llama.h"], "llama_cpp", ["include"]),
        ("libllama.so", ["include/llama.h"], ".", ["include"]),
    ],
)
def test_each_usual_layout_is_found(library, others, given, headers, tmp_path):
    build = builds.find(lay_out(tmp_path, library, *others) / given)
    assert build.library("llama") == tmp_path / library
    assert build.headers == tuple(tmp_path / folder for folder in headers)


@pytest.mark.parametrize(("folder", "source"), [("apart", "named"), ("moved/build", "moved")])
def test_cmakes_cache_leads_to_the_source_unless_the_checkout_has_moved(folder, source, tmp_path):
    lay_out(tmp_path / "named", *CHECKOUT)
    lay_out(tmp_path / "moved", *CHECKOUT)
    build = lay_out(tmp_path / folder, "bin/libllama.so")
    (build / "CMakeCache.txt").write_text(f"A:B=c\nllama.cpp_SOURCE_DIR:STATIC={tmp_path}/named\n")
    found = builds.find(build)
    assert found.headers[0] == tmp_path / source / "include"
    assert f"cmake -S {tmp_path / source} -B {build} -DGGML_RPC=on" in found.rebuilding(
        "-DGGML_RPC=on"
    )


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        ((), "nowhere", "is no folder"),
        ((), "x" * 300, "--llama-cpp and IMATRIX_LLAMA_CPP take"),
        ((), "a\0b", "--llama-cpp and IMATRIX_LLAMA_CPP take"),
        (("notes.txt",), ".", "holds no shared library"),
        (CHECKOUT, ".", "has not been built; run cmake"),
        ((*CHECKOUT, "build/src/libllama.a"), ".", "static build.*BUILD_SHARED_LIBS=ON"),
        (("b9000/libllama.so", "include/llama.h"), "b9000", "has no headers"),
        ((*CHECKOUT, "build-a/bin/libllama.so", "build-b/bin/libllama.so"), ".", "several.*-a.*-b"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_with_a_remedy(files, given, words, tmp_path):
    with pytest.raises(EngineError, match=words):
        builds.find(lay_out(tmp_path, *files) / given)


def test_the_argument_comes_before_the_variable_and_that_before_the_package(tmp_path, monkeypatch):
    for name in "ab":
        lay_out(tmp_path / name, "lib/libllama.so", "include/llama.h")
    monkeypatch.chdir(tmp_path / "a")
    monkeypatch.setenv("IMATRIX_LLAMA_CPP", "")
    assert builds.find().packaged  # And not the current folder's.
    monkeypatch.setenv("IMATRIX_LLAMA_CPP", "../b")
    assert builds.find().libraries == tmp_path / "b/lib"
    assert builds.find(".").libraries == tmp_path / "a/lib"
