"""What the users of llama.cpp call the build that this process runs on."""

import ctypes
import re
import subprocess
from importlib import metadata

from imatrix.builds import Build

# CMake counts the commits of whatever repository holds the source. A shallow clone has a few.
_LOWEST_NUMBER = 1000


def public_name(build: Build, commit: str) -> str | None:
    """Words that follow "llama.cpp", such as b9222. `commit` is the one that ggml reports."""
    if number := _conda_number(build) or _compiled_number(build) or _tag_number(build, commit):
        return f"b{number}"
    if build.packaged:
        return f"from llama-cpp-python {metadata.version('llama-cpp-python')}"
    return f"at commit {commit}" if re.fullmatch(r"[0-9a-f]{7,}(-dirty)?", commit) else None


def _conda_number(build: Build) -> int | None:
    """conda-forge compiles in its recipe's repository, so its libraries have that one's count."""
    for prefix in build.libraries.parents[:2]:
        for record in prefix.glob("conda-meta/llama.cpp-*.json"):
            found = re.match(r"llama\.cpp-(\d+)-", record.name)
            if found and build.libraries in (prefix / "lib", prefix / "Library/bin"):
                return int(found[1])
    return None


def _compiled_number(build: Build) -> int | None:
    path = build.library("llama-common")
    if path is None:
        return None
    try:
        number = ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "LLAMA_BUILD_NUMBER").value
    except (OSError, ValueError):
        return None
    return number if number >= _LOWEST_NUMBER else None


def _tag_number(build: Build, commit: str) -> int | None:
    """Of the commit that was compiled, which the checkout may have left since."""
    checkout = build.headers[0].parent
    if not ((checkout / ".git").exists() and re.fullmatch(r"[0-9a-f]+", commit)):
        return None
    command = ["git", "-C", str(checkout), "tag", "--points-at", commit]
    try:
        tags = subprocess.run(command, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"^b(\d+)\s*$", tags, re.MULTILINE)
    return int(found[1]) if found else None
