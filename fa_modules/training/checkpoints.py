"""Checkpoints: Lightning's dictionary, plus our format version, the config and the objective under "fa_modules"."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fa_modules.training.errors import InputError, listing
from fa_modules.training.files import replacing

FORMAT_VERSION = 1


class CheckpointWriter(TorchCheckpointIO):
    def __init__(self, config: dict[str, Any], objective: dict[str, str]) -> None:
        super().__init__()
        self.record = {"format_version": FORMAT_VERSION, "config": config, "objective": objective}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save({**checkpoint, "fa_modules": self.record}, file)


def path_for(output_dir: Path, step: int) -> Path:
    return output_dir / "checkpoints" / f"step-{step:07d}.ckpt"


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints of a run, oldest first. `folder` is the run's, or its checkpoints folder."""
    paths = [*folder.glob("step-*.ckpt"), *folder.glob("checkpoints/step-*.ckpt")]
    steps = {path: int(match[1]) for path in paths if (match := re.fullmatch(r"step-(\d+)", path.stem))}
    return sorted(steps, key=steps.__getitem__)


def prune(output_dir: Path, keep: int | None) -> None:
    """Delete all but the newest `keep` checkpoints, and what a killed save has left behind."""
    old = saved_in(output_dir)[:-keep] if keep else []
    for path in [*old, *output_dir.glob("checkpoints/.*.partial")]:
        path.unlink()


def choose(ckpt_path: str | None, output_dir: Path) -> Path | None:
    """The checkpoint to resume from. A folder that holds a run only ever continues it, so nothing is overwritten."""
    own = saved_in(output_dir)
    if ckpt_path == "last":
        return own[-1] if own else None
    path = None if ckpt_path is None else Path(str(ckpt_path)).expanduser()
    if path is not None and not path.is_file():
        found = saved_in(path)
        if not found:
            raise InputError(f"ckpt_path: expected a checkpoint, a run's folder or 'last'; found none at {path}")
        path = found[-1]
    if own and (path is None or not path.samefile(own[-1])):
        raise InputError(
            f"output_dir: {output_dir} already holds a run, up to {own[-1].name}. "
            "Continue it with ckpt_path=last, or choose another output_dir."
        )
    return path


def read(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(f"ckpt_path: {path} is damaged, or is no checkpoint ({type(error).__name__})") from error
    if not isinstance(checkpoint, dict) or "fa_modules" not in checkpoint:
        raise InputError(
            f"ckpt_path: {path} was not written by this trainer. For a diffusers model use model.pretrained"
        )
    version = checkpoint["fa_modules"]["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"ckpt_path: {path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade fa-modules"
        )
    return checkpoint


def changed_settings(
    checkpoint: dict[str, Any], config: dict[str, Any], objective: dict[str, str], weights: dict[str, torch.Tensor]
) -> list[str]:
    """The settings that have changed since the checkpoint was written. Raises if they make it another model."""
    record = checkpoint["fa_modules"]
    before, now = dict(_flatten(record["config"])) | record["objective"], dict(_flatten(config)) | objective
    changes = {
        key: f"{key} was {before[key]!r}, is {now[key]!r}"
        for key in before
        if key in now and before[key] != now[key] and key not in ("ckpt_path", "output_dir")
    }
    # These change what the weights mean without changing their shapes.
    meaning = {"task._target_", "model.heads", "model.head_dim", *objective}
    if _place(before.get("model.text_encoder")) != _place(now.get("model.text_encoder")):
        meaning.add("model.text_encoder")
    if (before.get("model.pretrained") is None) != (now.get("model.pretrained") is None):
        meaning.add("model.pretrained")  # it brings the architecture, but its folder may move
    if _shapes(checkpoint["state_dict"]) != _shapes(weights) or meaning & changes.keys():
        raise InputError(
            "ckpt_path: the checkpoint holds another model than the config describes. "
            f"Repeat the settings of its run:{listing(list(changes.values()))}"
        )
    return list(changes.values())


def final_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The network's state dict: its moving average, where the run kept one."""
    state = checkpoint["state_dict"]
    prefix = "ema." if any(key.startswith("ema.") for key in state) else "network."
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _place(name: str | None) -> Path | None:
    return None if name is None else Path(name).resolve()


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in weights.items()}


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
