"""Finding the user's files, and writing ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fa_modules.training.errors import InputError

_CONFIG_HEADER = b"# The settings of this fa-train run."


def write_config(folder: Path, yaml: str) -> None:
    with replacing(folder / "config.yaml") as file:
        file.write(_CONFIG_HEADER + b"\n" + yaml.encode())


def holds_a_run(folder: Path) -> bool:
    """A run writes its config before any result. Names alone prove nothing: other trainers use the same ones."""
    try:
        with (folder / "config.yaml").open("rb") as file:
            return _CONFIG_HEADER in file.readline(200)
    except OSError:
        return False


def walk(top: Path) -> list[Path]:
    """The files at any depth, in a fixed order, without hidden ones and without the samples of our own runs."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    files, seen = [], set()
    for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        if holds_a_run(Path(parent)):
            folders[:] = set(folders) - {"samples"}
            names = [name for name in names if name != "samples.png"]
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash leaves the old one or the new one, never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
