"""Checkpoint files: Lightning's dictionary, plus our record of the run under "fa_modules"."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fa_modules.training.errors import InputError
from fa_modules.training.files import replacing

FORMAT_VERSION = 1


class DamagedError(InputError):
    """The file is not what was written: it is cut short, or its checksums do not match."""


class CheckpointWriter(TorchCheckpointIO):
    def __init__(self, record: Mapping[str, Any]) -> None:
        super().__init__()
        self.record = {"format_version": FORMAT_VERSION, **record}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save({**checkpoint, "fa_modules": self.record}, file)


class Pruner:
    """Deletes a checkpoint only when both this run's `keep` and that of the run which saved it allow."""

    def __init__(self, output_dir: Path, keep: int | None) -> None:
        self.output_dir, self.keep = output_dir, keep
        self._keep_when_saved: dict[Path, int | None] = {}

    def prune(self) -> None:
        for partial in self.output_dir.glob("checkpoints/.*.partial"):  # left by a kill during a save
            partial.unlink()
        if self.keep is None:
            return
        newest_first = saved_in(self.output_dir / "checkpoints")[::-1]  # a copy beside that folder is the user's
        for newer_count, path in enumerate(newest_first[self.keep :], self.keep):
            promised = self._promised(path)
            if promised is not None and newer_count >= promised:
                path.unlink()

    def _promised(self, path: Path) -> int | None:
        if path not in self._keep_when_saved:
            try:
                self._keep_when_saved[path] = load(path)["fa_modules"]["config"]["checkpoint"]["keep"]
            except InputError:  # what we cannot read is not ours to delete
                self._keep_when_saved[path] = None
        return self._keep_when_saved[path]


def path_for(output_dir: Path, step: int) -> Path:
    return output_dir / "checkpoints" / f"step-{step:07d}.ckpt"


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints of a run, oldest first. `folder` is the run's, or its checkpoints folder."""
    paths = [*folder.glob("step-*.ckpt"), *folder.glob("checkpoints/step-*.ckpt")]
    steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)", path.stem))}
    return sorted(steps, key=steps.__getitem__)


def read(path: Path) -> dict[str, Any]:
    verify(path)
    return load(path)


def verify(path: Path) -> None:
    """Checks the CRC-32 that torch.save stores with each tensor, and that torch.load ignores."""
    try:
        file = path.open("rb")
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except FileNotFoundError as error:  # a broken link, or rank 0 has just set it aside
        raise DamagedError(f"{path} is missing") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            failed_entry = archive.testzip()
    except Exception as error:  # a damaged archive fails in many ways
        raise DamagedError(f"{path} is damaged, or is no checkpoint ({error})") from error
    if failed_entry is not None:
        raise DamagedError(f"{path} is damaged (its content does not match its checksums)")


def load(path: Path) -> dict[str, Any]:
    """Like `read`, but quick: it maps the tensors without checking them."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise InputError(f"{path} is damaged, or is no checkpoint ({type(error).__name__})") from error
    if not isinstance(checkpoint, dict) or "fa_modules" not in checkpoint:
        raise InputError(f"{path} was not written by this trainer. For a diffusers model use model.pretrained")
    version = checkpoint["fa_modules"]["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade fa-modules"
        )
    return checkpoint


def final_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The network's state dict: its moving average, where the run kept one."""
    state = checkpoint["state_dict"]
    prefix = "ema." if any(key.startswith("ema.") for key in state) else "network."
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
