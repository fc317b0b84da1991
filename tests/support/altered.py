"""The installed engine as a prefix of its own, with changes to its headers or libraries."""

import shutil
import subprocess

from imatrix import builds


def prefix(root, *changes):
    """Each change is a header's name, a text in it, and that text's replacement."""
    installed = builds.find()
    shutil.copytree(installed.headers[0], root / "include")
    (root / "lib").symlink_to(installed.libraries)
    for name, old, new in changes:
        text = (root / "include" / name).read_text(encoding="utf-8")
        assert old in text
        (root / "include" / name).write_text(text.replace(old, new, 1), encoding="utf-8")
    return root


def renamed(root, old, new):
    """A build that calls a type or an architecture by another name of the same length."""
    prefix(root).joinpath("lib").unlink()
    shutil.copytree(
        builds.find().libraries, root / "lib", ignore=shutil.ignore_patterns("*common*")
    )
    for path in (*root.glob("lib/lib*"), *root.glob("include/*.h")):
        data = path.read_bytes()
        if path.suffix == ".h":
            data = data.replace(f"_{old.upper()} ".encode(), f"_{new.upper()} ".encode())
        elif f"\0{old}\0".encode() in data:
            data = data.replace(f"\0{old}\0".encode(), f"\0{new}\0".encode())
        path.write_bytes(data)
    return root


def dying(root, signal):
    """A build whose library ends the process with a signal as soon as it is loaded."""
    source = (
        f"#include <signal.h>\n__attribute__((constructor)) void f(void) {{ raise({signal}); }}"
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", prefix(root) / "libllama.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return root
