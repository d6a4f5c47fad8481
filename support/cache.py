"""Cache keys, and load-or-compute.

Only slow calls are cached: capturing activations, training SAEs and running patched passes.
Everything between them runs every time. A call's key covers

    its arguments     by content
    its code          the source of the files that define it, and the bytecode that is loaded
    the libraries     the versions of Python, torch and transformers
    a probe           its output on a tiny input

No analysis of Python source finds everything that a call depends on. The probe observes the rest,
such as a helper in another file. A probe that is not deterministic costs only a cache miss.
"""

import ast
import dis
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from support import files, parallel
from support.files import Tensors


def load_or_compute(
    directory: Path, name: str, key: Any, compute: Callable[[], Tensors]
) -> Tensors:
    """compute(), or its stored result for the same `key`, which is anything for `hash_values`."""
    digest = parallel.gather(hash_values(key))[0]  # all torchrun ranks must take the same branch
    path = directory / f"{name}-{digest}.safetensors"
    tensors = files.load_if_valid(path)
    if any(parallel.gather(tensors is None)) or tensors is None:
        tensors = compute()
        files.write_atomic(path, files.serialize_tensors(tensors))
    return tensors


def hash_values(*values: Any) -> str:
    """A digest of tensors, bytes and JSON values, in any nesting. Other types raise TypeError."""

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            return [str(value.dtype), value.shape, encode(files.get_bytes(value))]
        return hashlib.sha256(value).hexdigest()

    return encode(json.dumps(values, default=encode).encode())[:16]


def hash_code(*definitions: ModuleType | type | Callable) -> str:
    """A digest of modules, classes and functions, and of the library versions.

    A module or class counts with its whole source file. The bytecode matters where that file does
    not exist, as in a notebook, or was edited after the import.
    """
    libraries = [sys.version_info[:2], version("torch"), version("transformers")]
    sources = [parse_source(each) for each in definitions if isinstance(each, ModuleType | type)]
    return hash_values(libraries, sources, [describe_loaded_code(each) for each in definitions])


def parse_source(definition: ModuleType | type) -> str | None:
    """The syntax tree of the file that holds `definition`, without docstrings."""
    try:
        tree = ast.parse(Path(inspect.getfile(definition)).read_bytes())
    except OSError, TypeError, SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return ast.dump(tree)


def describe_loaded_code(definition: Any) -> Any:
    """The bytecode and constants inside `definition`. This follows no call or import."""
    if isinstance(definition, ModuleType | type):
        members = {name: describe_loaded_code(each) for name, each in list_members(definition)}
        return [members, select_constants(vars(definition))]
    function = inspect.unwrap(definition)
    used_globals = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return [disassemble(function.__code__), select_constants(used_globals)]


def list_members(owner: ModuleType | type) -> Iterator[tuple[str, Any]]:
    """A class's methods, or the functions and classes that a module or a script put in a module."""
    for name, member in vars(owner).items():
        if isinstance(member, property):
            member = member.fget
        elif callable(member) or isinstance(member, classmethod):
            member = inspect.unwrap(member)  # the function under any decorators
        if isinstance(owner, type):
            if isinstance(member, FunctionType):
                yield name, member
        elif isinstance(member, FunctionType | type):
            if member.__module__ in (owner.__name__, "__main__"):
                yield name, member


def select_constants(namespace: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in namespace.items()
        if isinstance(value, int | float | str) and not name.startswith("__")
    }


def disassemble(code: CodeType) -> list[Any]:
    """The instructions of `code`, which hold no line number, comment or docstring."""
    instructions: list[Any] = []
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = disassemble(argument)
        elif isinstance(argument, frozenset):  # its order differs between processes
            argument = sorted(argument, key=repr)
        instructions.append([instruction.opname, repr(argument)])
    return instructions
