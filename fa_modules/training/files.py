"""Finding the user's files, and writing ours."""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import ftfy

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


def decode(content: bytes, encoding: str | None = None) -> tuple[str, str]:
    """The text without byte-order marks, and its encoding: the one given, or else a guess."""
    text, encoding = (content.decode(encoding), encoding) if encoding else ftfy.guess_bytes(content)
    return text.replace("\ufeff", ""), encoding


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
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Without this, a power cut could undo the rename and keep the deletion of older checkpoints that follows it."""
    with suppress(OSError):  # Windows and some network file systems cannot open or sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def numbered(path: Path) -> Iterator[Path]:
    """`path`, and then names to try if it is taken: a.png, a-2.png, a-3.png."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def write_new(path: Path, content: bytes) -> Path:
    """Write under `path`, or under the next free name. Two processes cannot take the same one."""
    for name in numbered(path):
        try:
            file = name.open("xb")
        except FileExistsError:
            continue
        try:
            with file:
                file.write(content)
        except BaseException:
            name.unlink()
            raise
        break
    return name


def why_disk_full(error: BaseException | None) -> str | None:
    """The system's words, if a full disk or quota led to `error`. torch.save and safetensors raise their own types."""
    reasons = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    while error is not None:
        if reason := next((reason for reason in reasons if reason in str(error)), None):
            return reason
        error = error.__context__
    return None
