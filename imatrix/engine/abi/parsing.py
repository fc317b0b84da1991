"""C headers -> their constants, structures and functions, in the notation of headers.py."""

import contextlib
import io
import operator
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import pcpp
from pycparser import CParser, c_ast
from pycparser.c_parser import ParseError

# The standard headers are not read: these names stand for them.
_STANDARD = {
    "bool": "c_bool",
    "size_t": "c_size_t",
    "uintptr_t": "c_size_t",
    "intptr_t": "c_ssize_t",
    "ptrdiff_t": "c_ssize_t",
    "FILE": None,
    "va_list": "c_void_p",
    **{f"{u}int{bits}_t": f"c_{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv,
    "<<": operator.lshift, ">>": operator.rshift, "|": operator.or_, "&": operator.and_,
}  # fmt: skip
_SIZES = {"c_int32": 4, "c_uint32": 4, "c_float": 4, "c_int64": 8, "c_uint64": 8}


def parse(
    texts: Mapping[str, str], first: str
) -> tuple[dict[str, int], dict[str, Any], dict[str, Any]]:
    """`texts` are by file name. Raises LookupError for a missing header, or SyntaxError."""
    preprocessor = _Preprocessor(texts)
    output = io.StringIO()
    standard = "".join(f"typedef int {name};" for name in _STANDARD)
    preprocessor.parse(f'#include "{first}"\n')
    preprocessor.write(output)
    try:
        tree = CParser().parse(f"{standard}\n{output.getvalue()}")
    except ParseError as error:
        raise SyntaxError(str(error)) from None
    reader = _Reader()
    for name, macro in preprocessor.macros.items():
        with contextlib.suppress(ValueError):
            if not name.startswith("_"):
                reader.constants[name] = _integer("".join(token.value for token in macro.value))
    for declaration in tree.ext[len(_STANDARD) :]:
        # One that we cannot express is left out, and missed only if it is used.
        with contextlib.suppress(LookupError, ValueError):
            reader.declare(declaration)
    return reader.constants, reader.types, reader.functions


class _Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__()
        self._texts = texts
        self.line_directive = None
        self.define("__attribute__(x)")

    def on_file_open(self, is_system_include: bool, path: str) -> io.StringIO:
        if (text := self._texts.get(PurePath(path).name)) is None:
            raise FileNotFoundError
        return io.StringIO(text)

    def on_include_not_found(self, malformed: bool, system: bool, _: str, path: str) -> None:
        if not system:
            raise LookupError(path)
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)

    def on_error(self, file: str, line: int, message: str) -> None:
        raise SyntaxError(f"{PurePath(file).name}:{line}: {message}")


class _Reader:
    def __init__(self) -> None:
        self.constants: dict[str, int] = {}
        self.types: dict[str, Any] = {}
        self.functions: dict[str, Any] = {}
        self._aliases: dict[str, Any] = dict(_STANDARD)

    def declare(self, node: Any) -> None:
        if isinstance(node, c_ast.Typedef):
            kind = self._aliases[node.name] = self._type(node.type)
            if isinstance(node.type, c_ast.PtrDecl) and isinstance(node.type.type, c_ast.FuncDecl):
                self.types[node.name] = self._type(node.type.type)
            elif isinstance(kind, list) and kind[0] in ("struct", "union"):
                self.types[node.name] = kind
        elif isinstance(node, c_ast.Decl):
            kind = self._type(node.type)
            if isinstance(node.type, c_ast.FuncDecl):
                self.functions[node.name] = kind

    def _type(self, node: Any) -> Any:
        match node:
            case c_ast.TypeDecl() | c_ast.Typename() | c_ast.Decl(bitsize=None):
                return self._type(node.type)
            case c_ast.PtrDecl(type=c_ast.TypeDecl(type=c_ast.IdentifierType(names=["char"]))):
                return "c_char_p"
            case c_ast.PtrDecl():
                return "c_void_p"
            case c_ast.ArrayDecl():
                return ["array", self._type(node.type), self._value(node.dim)]
            case c_ast.FuncDecl():
                given = node.args.params if node.args else []
                parameters = [self._parameter(each) for each in given]
                return ["function", self._type(node.type), list(filter(None, parameters))]
            case c_ast.Enum():
                value = -1
                for each in node.values.enumerators if node.values else ():
                    value = self._value(each.value) if each.value else value + 1
                    self.constants[each.name] = value
                return "c_int"
            case c_ast.Struct() | c_ast.Union():
                if node.decls is not None:
                    kind = "union" if isinstance(node, c_ast.Union) else "struct"
                    layout = [kind, [[field.name, self._type(field)] for field in node.decls]]
                    if not node.name:
                        return layout
                    self.types[node.name] = layout
                return ["named", node.name]
            case c_ast.IdentifierType(names=[name]) if name in self._aliases:
                return self._aliases[name]
            case c_ast.IdentifierType():
                return _builtin(node.names)
        raise ValueError(node)

    def _parameter(self, node: Any) -> Any:
        """None for `void` and for `...`."""
        if isinstance(node, c_ast.EllipsisParam):
            return None
        is_address = isinstance(node.type, c_ast.ArrayDecl | c_ast.FuncDecl)
        return "c_void_p" if is_address else self._type(node)

    def _value(self, node: Any) -> int:
        match node:
            case c_ast.Constant():
                return _integer(node.value)
            case c_ast.ID():
                return self.constants[node.name]
            case c_ast.UnaryOp(op="-"):
                return -self._value(node.expr)
            case c_ast.UnaryOp(op="sizeof"):
                return _SIZES[str(self._type(node.expr))]
            case c_ast.BinaryOp():
                return int(_OPERATORS[node.op](self._value(node.left), self._value(node.right)))
        raise ValueError(node)


def _integer(text: str) -> int:
    return int(text.rstrip("uUlL"), 0)


def _builtin(words: list[str]) -> str | None:
    name = "".join(word for word in words if word not in ("signed", "unsigned", "int")) or "int"
    if name not in ("void", "char", "short", "int", "long", "longlong", "float", "double"):
        raise ValueError(words)
    if "unsigned" in words:
        return "c_ubyte" if name == "char" else f"c_u{name}"
    return None if name == "void" else f"c_{name}"
