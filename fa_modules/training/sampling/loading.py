"""A trained diffusion model from wherever it is stored. Its data is not needed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fa_modules.training import checkpoints, exports, resuming
from fa_modules.training.attention import Attention
from fa_modules.training.building import build_for_data, import_target
from fa_modules.training.config import NO_LORA, checked, compose
from fa_modules.training.data.idx import CLASSES
from fa_modules.training.data.images import DIGIT_NAMES
from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion import Diffusion, dit, unet
from fa_modules.training.diffusion.pretrained import native_shape
from fa_modules.training.errors import InputError, require
from fa_modules.training.files import holds_a_run

CAPTIONS_OF = {"fa_modules.training.data.digits": DIGIT_NAMES, "fa_modules.training.data.fashion_mnist": CLASSES}

log = logging.getLogger(__name__)


@dataclass
class Stored:
    description: str
    config: dict[str, Any]
    data: Samples
    weights: dict[str, Tensor] | None = None  # None where diffusers loads them
    objective: dict[str, str] | None = None


def load(source: str, attention: Attention, overrides: dict[str, Any], *, trust_code: bool) -> Diffusion:
    """`overrides` replace keys of the config's `task` group."""
    stored = _find(source)
    config = {"lora": dict(NO_LORA)} | stored.config
    if not trust_code:
        _refuse_functions(config)
    config["task"] |= overrides
    log.info(f"Model: {stored.description}")
    task = build_for_data(config, stored.data, attention)
    assert isinstance(task, Diffusion)
    if stored.objective not in (None, task.objective()):
        raise InputError(
            f"{source} was trained with {stored.objective}, and its config now gives {task.objective()}. "
            "The model that it started from has changed: restore that, or sample the run's export/"
        )
    if stored.weights is not None:
        frozen = task.lora.frozen_names if task.lora else set()
        kept = {name: weight for name, weight in task.network.state_dict().items() if name in frozen}
        try:
            task.network.load_state_dict(kept | stored.weights)
        except RuntimeError as error:
            raise InputError(f"{source} does not fit the model that its config builds today. {error}") from None
    return task.eval()


def _find(source: str) -> Stored:
    path = Path(source).expanduser()
    if path.is_file():
        return _from_checkpoint(checkpoints.read(path), path)
    if saved := checkpoints.saved_in(path):
        record = exports.read_record(path / "export")
        if record and checkpoints.path_for(path, record["step"]) == saved[-1]:
            return _from_export(path / "export")  # the same weights, with no need for the model that they started from
        newest = resuming.newest_intact(saved).path
        return _from_checkpoint(checkpoints.load(newest), newest)
    if (path / "export").is_dir():
        return _from_export(path / "export")
    if holds_a_run(path):
        raise InputError(f"the run in {path} has saved no checkpoint yet")
    return _from_export(path) if path.is_dir() else _from_diffusers(source, None)


def _from_checkpoint(checkpoint: dict[str, Any], path: Path) -> Stored:
    record = checkpoint["fa_modules"]
    config = record["config"]
    task_class = import_target("task", config["task"]["_target_"])
    is_diffusion = isinstance(task_class, type) and issubclass(task_class, Diffusion)
    require(is_diffusion, str(path), "a diffusion model", config["task"]["_target_"])
    if "data" in record:
        data = Samples(**record["data"])
    else:  # release 0.1.0 recorded only the settings
        channels, size, kind = (config["data"][key] for key in ("channels", "image_size", "_target_"))
        data = Samples((channels, size, size), "captions", CAPTIONS_OF.get(kind, []))
    return Stored(str(path), config, data, checkpoints.final_weights(checkpoint), record["objective"])


def _from_export(folder: Path) -> Stored:
    record = exports.read_record(folder)
    if record is None or (folder / "unet").is_dir():
        return _from_diffusers(str(folder), record)
    return Stored(
        str(folder), record["config"], Samples(**record["data"]), exports.load_tensors(folder / exports.WEIGHTS)
    )


def _from_diffusers(name: str, record: dict[str, Any] | None) -> Stored:
    config = checked(compose([]))
    config["model"]["pretrained"] = name
    if record is not None:
        config["task"] = record["config"]["task"]
        return Stored(name, config, Samples(**record["data"]))
    shape = native_shape(name, ["channels", "image_size"])
    if len(shape) < 2:
        raise InputError(f"found no run, checkpoint, export or diffusers UNet with a sample_size at {name!r}")
    return Stored(name, config, Samples((shape["channels"], shape["image_size"], shape["image_size"]), "captions", []))


def _refuse_functions(config: dict[str, Any]) -> None:
    """A file from elsewhere could name any function, with any arguments."""
    for group in ("model", "task"):
        for target in _targets(config[group]):
            found = import_target(group, target)
            if found not in (unet, dit) and not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise InputError(f"its config calls {target}, which is no nn.Module. If it is yours, add --trust-code")


def _targets(settings: Any) -> Iterator[Any]:
    if isinstance(settings, dict) and "_target_" in settings:
        yield settings["_target_"]
    if isinstance(settings, dict | list | tuple):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _targets(value)
