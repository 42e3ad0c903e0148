"""Which checkpoint a run continues from, and whether the config still describes the same model."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fa_modules.training import checkpoints
from fa_modules.training.errors import InputError, listing

log = logging.getLogger(__name__)


class ResumePoint:
    """An intact checkpoint. It keeps no tensor, which would hold the file's space on the disk after it is pruned."""

    def __init__(self, path: Path) -> None:
        checkpoint = checkpoints.read(path)
        self.path = path
        self.step: int = checkpoint["global_step"]
        self.config: dict[str, Any] = checkpoint["fa_modules"]["config"]
        self.objective: dict[str, str] = checkpoint["fa_modules"]["objective"]
        self.shapes = _shapes(checkpoint["state_dict"])
        self.damaged: list[Path] = []  # newer checkpoints of the same run, which were passed over


def newest_intact(paths: list[Path]) -> ResumePoint:
    """`paths` are the checkpoints of one run, oldest first."""
    faults: dict[Path, str] = {}
    for path in reversed(paths):
        try:
            found = ResumePoint(path)
        except checkpoints.DamagedError as error:
            faults[path] = str(error)
            continue
        for fault in faults.values():
            log.warning(f"{fault}. Going on from {path.name}.")
        found.damaged = list(faults)
        return found
    raise InputError(
        f"no checkpoint is intact. Restore one from a backup, or start again in a new output_dir:"
        f"{listing(list(faults.values()))}"
    )


def choose(ckpt_path: str | None, output_dir: Path) -> ResumePoint | None:
    """A folder that holds a run only ever continues it from its newest intact checkpoint, so nothing is overwritten."""
    own = checkpoints.saved_in(output_dir)
    try:
        if ckpt_path == "last":
            return newest_intact(own) if own else None
        named = None if ckpt_path is None else _named(Path(str(ckpt_path)).expanduser())
        if not own:
            return named
        if named is not None and named.path.samefile(own[-1]):
            return named
        if named is not None and named.path.samefile((newest := newest_intact(own)).path):
            return newest
    except InputError as error:
        raise InputError(f"ckpt_path: {error}") from error
    raise InputError(
        f"output_dir: {output_dir} already holds a run, up to {own[-1].name}. "
        "Continue it with ckpt_path=last, or choose another output_dir."
    )


def _named(path: Path) -> ResumePoint:
    if path.is_file():
        try:
            return ResumePoint(path)
        except checkpoints.DamagedError as error:
            if len(checkpoints.saved_in(path.parent)) > 1:
                raise InputError(f"{error}. ckpt_path={path.parent} takes the newest intact one") from error
            raise
    if not (found := checkpoints.saved_in(path)):
        raise InputError(f"expected a checkpoint, a run's folder or 'last'; found none at {path}")
    return newest_intact(found)


def changed_settings(
    resume: ResumePoint, config: dict[str, Any], objective: dict[str, str], weights: Mapping[str, Any]
) -> list[str]:
    """The settings that have changed since the checkpoint was written. Raises if they make it another model."""
    # A config from before LoRA existed has no such key.
    before = {"lora.rank": None} | dict(_flatten(resume.config)) | resume.objective
    now = dict(_flatten(config)) | objective
    changes = {
        key: f"{key} was {before[key]!r}, is {now[key]!r}"
        for key in before
        if key in now and before[key] != now[key] and key not in ("ckpt_path", "output_dir")
    }
    # These change what the weights mean without changing their shapes.
    meaning = {"task._target_", "model.heads", "model.head_dim", "lora.alpha", *objective}
    if _place(before.get("model.text_encoder")) != _place(now.get("model.text_encoder")):
        meaning.add("model.text_encoder")
    if (before.get("model.pretrained") is None) != (now.get("model.pretrained") is None):
        meaning.add("model.pretrained")  # it brings the architecture, but its folder may move
    if resume.shapes != _shapes(weights) or meaning & changes.keys():
        raise InputError(
            "ckpt_path: the checkpoint holds another model than the config describes. "
            f"Repeat the settings of its run:{listing(list(changes.values()))}"
        )
    return list(changes.values())


def _place(name: Any) -> Any:
    return Path(name).resolve() if isinstance(name, str) else name


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in weights.items()}  # a module's extra state has none


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
