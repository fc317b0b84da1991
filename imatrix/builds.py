"""Where a build of llama.cpp keeps its libraries and headers. Nothing is loaded here."""

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from imatrix.errors import EngineError

VARIABLE = "IMATRIX_LLAMA_CPP"

# Under a folder of libraries, a build folder, a prefix, or a checkout.
_PLACES = (
    ".", "bin", "bin/*", "lib", "lib64", "lib/*-linux-*", "Library/bin", "llama_cpp/lib",
    "build/bin", "build/bin/*", "build*/bin", "build*/bin/*",
)  # fmt: skip
_STATIC_PLACES = ("src", "src/*", "lib", "lib64", "build*/src", "build*/src/*")
_FILE_NAMES = ("lib{}.so", "lib{}.dylib", "{}.dll", "lib{}.dll")
_REINSTALL = "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python"
_SOURCE = re.compile(r"^llama\.cpp_SOURCE_DIR:STATIC=(.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    """All paths are absolute."""

    libraries: Path
    headers: tuple[Path, ...]
    packaged: bool = False  # Whether it is llama-cpp-python's.

    def __str__(self) -> str:
        if self.packaged:
            return f"llama-cpp-python {_packaged_version()}"
        return f"The llama.cpp in {self.libraries}"

    def library(self, name: str) -> Path | None:
        """The file of a library such as `ggml-base`."""
        return _library(self.libraries, name)

    def headers_of(self, library: str) -> tuple[Path, ...]:
        """A checkout keeps those of libmtmd among its tools."""
        return (*self.headers, self.headers[0].parent / "tools" / library)

    def rebuilding(self, option: str = "") -> str:
        """The command that compiles it again on this machine, with a CMake option."""
        if self.packaged:
            version = _packaged_version()
            command = f"{_REINSTALL}=={version}"
            return f"CMAKE_ARGS={option} {command}" if option else command
        folder = _cmake_folder(self.libraries)
        source = self.headers[0].parent
        where = f"-S {source} -B {folder}" if folder else "-B build"
        return (
            f"cmake {where} {option or '-DGGML_NATIVE=ON'} && "
            f"cmake --build {folder or 'build'} --config Release --clean-first"
        )

    def unusable(self, why: str, remedy: str = "") -> EngineError:
        newer = "upgrade llama-cpp-python" if self.packaged else "update and rebuild it"
        return EngineError(
            f"{self} {why}; {remedy or newer}, or name another build with --llama-cpp."
        )

    def crashed(self, how: str) -> EngineError:
        return self.unusable(
            f"crashed before any model was loaded: {how}",
            f"if its headers are newer than its libraries, rebuild it ({self.rebuilding()})",
        )

    def for_another_cpu(self) -> EngineError:
        return EngineError(
            f"{self} was built for another CPU, and uses an instruction that this one lacks; "
            f"rebuild it on this machine with: {self.rebuilding()}"
        )


def without_digest(name: str) -> str:
    """A build's name, as it is wherever the same source is compiled."""
    return name.partition(", library")[0]


def find(given: str | os.PathLike[str] | None = None) -> Build:
    """The build that is given, or else named in the environment, or else llama-cpp-python's."""
    given = given or os.environ.get(VARIABLE)
    if not given:
        return _packaged()
    try:
        root = Path(os.path.realpath(given))
        if root.is_dir():
            libraries = _libraries(root)
            return Build(libraries, _headers(libraries))
        problem = f"{root} is no folder"
    except (OSError, ValueError) as error:
        problem = f"{given} cannot be read: {getattr(error, 'strerror', None) or error}"
    raise EngineError(
        f"{problem}; --llama-cpp and {VARIABLE} take a built checkout of llama.cpp, "
        "its build folder, or the prefix that it is installed in."
    )


def _packaged() -> Build:
    spec = importlib.util.find_spec("llama_cpp")  # Which does not import it.
    libraries = Path(spec.origin).absolute().with_name("lib") if spec and spec.origin else None
    if not libraries or not _library(libraries, "llama"):  # It can be installed uncompiled.
        raise EngineError(
            f"There is no llama.cpp to run on; name a build with --llama-cpp or {VARIABLE}, "
            f"or compile one with: {_REINSTALL}"
        )
    return Build(libraries, _headers(libraries), packaged=True)


def _library(folder: Path, name: str) -> Path | None:
    return next(filter(Path.is_file, (folder / each.format(name) for each in _FILE_NAMES)), None)


def _folders(root: Path, pattern: str) -> list[Path]:
    return [root] if pattern == "." else sorted(filter(Path.is_dir, root.glob(pattern)))


def _libraries(root: Path) -> Path:
    for place in _PLACES:
        found = [folder for folder in _folders(root, place) if _library(folder, "llama")]
        if len(found) > 1:
            raise EngineError(
                f"{root} holds several builds of llama.cpp; "
                f"give --llama-cpp one of {', '.join(map(str, found))}."
            )
        if found:
            return found[0]
    folders = (folder for place in _STATIC_PLACES for folder in _folders(root, place))
    if any((folder / name).exists() for folder in folders for name in ("libllama.a", "llama.lib")):
        raise EngineError(
            f"The llama.cpp in {root} is a static build, which cannot be loaded; "
            "build it again with -DBUILD_SHARED_LIBS=ON."
        )
    if _is_checkout(root):
        raise EngineError(
            f"The llama.cpp in {root} has not been built; run "
            "cmake -B build -DBUILD_SHARED_LIBS=ON && cmake --build build --config Release there."
        )
    raise EngineError(
        f"{root} holds no shared library of llama.cpp; give --llama-cpp a built checkout, "
        "its build folder, or the prefix that it is installed in."
    )


def _headers(libraries: Path) -> tuple[Path, ...]:
    for root in _homes(libraries):
        if _is_checkout(root):
            return root / "include", root / "ggml/include"
        if (root / "include/llama.h").is_file():
            return (root / "include",)
    raise EngineError(
        f"The llama.cpp in {libraries} has no headers, and its structures are read from them; "
        f"copy that release's include/*.h and ggml/include/*.h into {libraries / 'include'}."
    )


def _homes(libraries: Path) -> Iterator[Path]:
    """Where the headers that belong to these libraries may be, the likeliest first."""
    yield libraries
    if folder := _cmake_folder(libraries):
        # The cache of a checkout that has been moved still names the old place.
        if _is_checkout(folder.parent):
            yield folder.parent
        text = (folder / "CMakeCache.txt").read_text(encoding="utf-8", errors="replace")
        yield from map(Path, _SOURCE.findall(text))
    yield from filter(_is_checkout, libraries.parents[:3])
    # Not any folder above: an archive unpacked in /usr/local does not own /usr/local/include.
    if libraries.name in ("lib", "lib64", "bin"):
        yield libraries.parent
    if libraries.parent.name in ("lib", "llama_cpp"):
        yield libraries.parent.parent


def _is_checkout(folder: Path) -> bool:
    return (folder / "include/llama.h").is_file() and (folder / "ggml/include").is_dir()


def _cmake_folder(libraries: Path) -> Path | None:
    return next((up for up in libraries.parents[:2] if (up / "CMakeCache.txt").is_file()), None)


def _packaged_version() -> str:
    from importlib import metadata  # Slow to import, and needed only for messages.

    return metadata.version("llama-cpp-python")
