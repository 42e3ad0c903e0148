"""Which releases of a library its adapter can serve."""

import importlib
import re

_OLDEST = {
    "transformers": (5, 4),  # earlier ones describe a mask with other arguments
    "diffusers": (0, 37),  # earlier ones lack parts of the attention dispatcher
}


def why_too_old(library: str) -> str | None:
    if library not in _OLDEST:
        return None
    installed = importlib.import_module(library).__version__
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) >= _OLDEST[library]:
        return None
    return f"fa_modules needs {library} {'.'.join(map(str, _OLDEST[library]))} or later, and this is {installed}"
