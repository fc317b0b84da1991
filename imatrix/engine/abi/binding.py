"""A build's functions, structures and constants, under their names in C."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from imatrix.builds import Build
from imatrix.engine.abi import headers, linking

# The libraries fill these in. With room at the end, fields that the headers do not know
# overwrite nothing of ours, and go back with their defaults.
_GROWING = (
    "llama_model_params",
    "llama_context_params",
    "llama_model_quantize_params",
    "ggml_backend_dev_props",
    "mtmd_context_params",
)
_SPARE = ("_spare", ctypes.c_uint64 * 64)
# No command can do without these. The first lets us skip a node.
_ESSENTIAL = ("GGML_TENSOR_FLAG_COMPUTE", "llama_model_params.no_alloc", "llama_init_from_model")


class Binding:
    """Pointers are integers or None, except that a `char *` is bytes.

    Asking for a name that the build lacks raises EngineError.
    """

    def __init__(self, build: Build, library: str = "llama") -> None:
        self.build = build
        self._types: dict[str, Any] = {}
        self.declared = headers.read(build, library)
        for name in _ESSENTIAL:  # Before any of its code runs.
            if not self._declares(name):
                raise build.unusable(f"is too old, or a fork with another ABI: it lacks {name}")
        self.libraries = linking.load(build, library)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not self.has(name):
            raise self.build.unusable(f"lacks {name}")
        if name in self.declared.constants:
            found: Any = self.declared.constants[name]
        elif name in self.declared.functions:
            found = self._ctype(self.declared.functions[name])(self.address(name))
        else:
            found = self.type(name)
        setattr(self, name, found)
        return found

    def has(self, name: str) -> bool:
        """Of a constant, a type, a function, or a field written as `structure.field`."""
        return self._declares(name) and (
            name not in self.declared.functions or bool(self.address(name))
        )

    def require(self, purpose: str, *names: str) -> None:
        for name in names:
            if not self.has(name):
                raise self.build.unusable(f"lacks {name}, which {purpose} needs")

    def address(self, name: str) -> int | None:
        for library in self.libraries:
            if hasattr(library, name):
                return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        return None

    def type(self, name: str) -> Any:
        """Needed only for a structure that has the name of a function."""
        if name not in self._types:
            self._types[name] = self._ctype(self.declared.types[name], name)
        return self._types[name]

    def extension(self, backend: int, name: str, signature: str) -> Any:
        """A backend's own function, of the named callback type. None if it has none."""
        address = self.ggml_backend_reg_get_proc_address(backend, name.encode())
        return getattr(self, signature)(address) if address else None

    @contextlib.contextmanager
    def arena(self, size: int = 1 << 20, *, with_data: bool = False) -> Iterator[int]:
        """A ggml context for a few tensors of our own."""
        context = self.ggml_init(self.ggml_init_params(mem_size=size, no_alloc=not with_data))
        try:
            yield context
        finally:
            self.ggml_free(context)

    def _declares(self, name: str) -> bool:
        structure, _, field = name.partition(".")
        if field:
            return field in dict(self.declared.types.get(structure, ("", ()))[1])
        return any(name in names for names in self.declared)

    def _ctype(self, kind: Any, name: str = "anonymous") -> Any:
        match kind:
            case None:
                return None
            case str():
                return getattr(ctypes, kind)
            case ["named", other]:
                return self.type(other)
            case ["array", element, length]:
                return self._ctype(element) * length
            case ["function", result, parameters]:
                return ctypes.CFUNCTYPE(self._ctype(result), *map(self._ctype, parameters))
        members = list(enumerate(kind[1]))
        fields = [(field or f"_{index}", self._ctype(of)) for index, (field, of) in members]
        if name in _GROWING:
            fields.append(_SPARE)
        anonymous = [f"_{index}" for index, (field, _) in members if not field]
        attributes = {"_anonymous_": anonymous, "_fields_": fields}
        return type(name, (ctypes.Union if kind[0] == "union" else ctypes.Structure,), attributes)
