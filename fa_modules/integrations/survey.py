"""What a layer's code can reach. It tells which layers are worth watching, and never what they compute."""

import dis
import functools
import inspect
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fa_modules.integrations.callers import is_our_module
from fa_modules.integrations.layer import Swapped

OTHER_KERNELS = {"flash_attn", "flash_attn_interface", "xformers", "sageattention", "natten"}
_NOT_READ = {"torch", "einops", "numpy", "scipy", "triton", *OTHER_KERNELS, *sys.stdlib_module_names}
_LARGEST_TABLE = 32  # of functions to choose from; a longer list or dict holds data


def names_used(owner: Any, method: str) -> frozenset[str]:
    """The names in a method of an object or class, and in all the code that it calls, apart from child modules.

    A function that isn't read adds its real name and that of its package. Ours add "fa_modules" alone.
    """
    survey = _Survey()
    survey.read_method(owner, method)
    return frozenset(survey.names)


class _Survey:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.seen: set[tuple[int, int]] = set()

    def read_method(self, owner: Any, name: str) -> None:
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if name in vars(cls) and cls is not nn.Module and not issubclass(cls, Swapped):
                definition = vars(cls)[name]
                if isinstance(definition, FunctionType | staticmethod | classmethod):
                    self.read(definition, owner)
                code = getattr(inspect.unwrap(definition), "__code__", None) if callable(definition) else None
                if code is None or "super" not in code.co_names:
                    return

    def read(self, value: Any, owner: Any = None) -> None:
        """Anything that the code might call. `owner` is its `self`."""
        if isinstance(value, MethodType):
            self.read(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.read(value.__func__, owner)
        elif isinstance(value, functools.partial):
            self.read(value.func, owner)
        elif isinstance(value, FunctionType | BuiltinFunctionType):
            self._read_function(value, owner)
        elif type(value) in (dict, list, tuple) and len(value) <= _LARGEST_TABLE:
            for item in value.values() if type(value) is dict else value:
                if callable(item):
                    self.read(item)
        elif callable(value) and not isinstance(value, nn.Module | type):
            self.read_method(value, "__call__")
            if (wrapped := _attribute(value, "__wrapped__")) is not None:
                self.read(wrapped, owner)

    def _read_function(self, function: Any, owner: Any) -> None:
        if (id(function), id(owner)) in self.seen:
            return
        self.seen.add((id(function), id(owner)))
        if hasattr(function, "__wrapped__"):
            self.read(function.__wrapped__, owner)
            return
        module = function.__module__ or "builtins"
        package = module.partition(".")[0]
        if is_our_module(module):
            self.names.add(package)
        elif package in _NOT_READ or isinstance(function, BuiltinFunctionType):
            self.names.update((function.__name__, package))
        else:
            self._read_code(function, owner)

    def _read_code(self, function: FunctionType, owner: Any) -> None:
        references = _references(function.__code__)
        self.names.update(references.names)
        scope = {**_closure(function), **({} if owner is None else {"self": owner})}
        for name in references.names if owner is not None else ():
            self.read_method(owner, name)  # which covers `super().name`, and `self` under another name
        for is_global, first, *attributes in references.paths:
            parent, value = None, (function.__globals__ if is_global else scope).get(first)
            for attribute in attributes:
                if value is None or (attribute == "forward" and isinstance(value, nn.Module)):
                    break
                parent, value = value, _attribute(value, attribute)
            self.read(value, owner if parent is None and not is_global else _as_owner(parent))


class _References(NamedTuple):
    names: frozenset[str]
    paths: frozenset[tuple[Any, ...]]  # whether the first name is global, then such as "ops", "attend"


@functools.lru_cache(maxsize=8192)
def _references(code: CodeType) -> _References:
    """Only what can't change is cached, so a class that is patched after one swap is read anew by the next."""
    names = {*code.co_names, *(name.partition(".")[0] for name in code.co_names)}
    paths: list[list[Any]] = []
    continues = False
    for op in dis.get_instructions(code):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and continues:
            paths[-1].append(op.argval)
        elif op.opname != "EXTENDED_ARG":
            continues = op.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op.opname
            if continues:
                paths.append([op.opname == "LOAD_GLOBAL", op.argval[-1] if type(op.argval) is tuple else op.argval])
            if op.argrepr in ("@", "@=") or "MATRIX_MULTIPLY" in op.opname:
                names.add("matmul")
    inner = [_references(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return _References(
        frozenset(names.union(*(x.names for x in inner))), frozenset(map(tuple, paths)).union(*(x.paths for x in inner))
    )


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def _as_owner(parent: Any) -> Any:
    return None if isinstance(parent, ModuleType) else parent


def _attribute(parent: Any, name: str) -> Any:
    """`getattr` that runs no code: no property, and no lazy import."""
    if isinstance(parent, nn.Module) and name in parent._modules:
        return parent._modules[name]
    return inspect.getattr_static(parent, name, None)
