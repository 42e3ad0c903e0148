"""The modules of earlier releases under their old names, which programs import and pickles record."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# Old name to new name, within `fa_modules`. A package takes along those of its modules that have no row.
MOVED = {
    "accuracy": "reporting.accuracy",
    "block_base": "blocks.base",
    "blockwise": "backends.derivatives",
    "checks": "core.checks",
    "chunked": "backends.chunked",
    "dispatch": "backends.dispatch",
    "explanation": "backends.explanation",
    "fallback": "backends.fallback",
    "flash": "backends.flash",
    "flash.launch": "backends.flash.operators",
    "flash.layout": "backends.flash.folding",
    "gated": "blocks.gated",
    "kernels.dropout_mask": "kernels.prepass.dropout_mask",
    "kernels.parts.units": "kernels.parts.scales",
    "kernels.passes": "kernels.host.families",
    "kernels.portable.around": "kernels.portable.pre_and_post",
    "kernels.portable.launch": "kernels.portable.family",
    "kernels.problem": "core.problem",
    "kernels.readable": "kernels.host.alignment",
    "kernels.readback": "kernels.host.readback",
    "kernels.routines": "kernels.host.entry_points",
    "kernels.saved": "kernels.host.saved",
    "kernels.spans": "kernels.prepass.spans",
    "kernels.staging": "kernels.cast",
    "kernels.staging.launch": "kernels.cast.host",
    "kernels.staging.settle": "kernels.cast.recast",
    "kernels.wide.launch": "kernels.wide.family",
    "limits": "core.limits",
    "machine": "reporting.machine",
    "modes": "core.torch_internals",
    "msa": "blocks.msa",
    "observers": "functional.observers",
    "request": "core.problem",
    "rotary": "blocks.rotary",
    "schema": "core.schema",
    "sdpa": "functional.sdpa",
    "tables": "reporting.markdown",
    "values": "core.value_checks",
    "weights": "functional.maps",
}


def new_name(module: str) -> str | None:
    """The full name that a module has today, or None if it has not moved."""
    package, *parts = module.split(".")
    if package == "fa_modules":
        for count in range(len(parts), 0, -1):
            if target := MOVED.get(".".join(parts[:count])):
                return ".".join([package, target, *parts[count:]])
    return None


def moved_module(name: str) -> ModuleType:
    """`fa_modules.__getattr__`, since `import fa_modules` alone used to make `fa_modules.msa` available."""
    if name not in MOVED:
        raise AttributeError(f"module 'fa_modules' has no attribute {name!r}")
    return importlib.import_module(f"fa_modules.{name}")


class _Aliases(MetaPathFinder, Loader):
    """Importing an old name gives the very module that the new name does, so its classes exist only once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved_to = new_name(name)
        return ModuleSpec(name, self, origin=moved_to) if moved_to and find_spec(moved_to) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None and module.__spec__.origin is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)


sys.meta_path.insert(0, _Aliases())
