"""What `export/` holds beside the task's own files: LoRA's adapters, and the record that `fa-sample` reads."""

import json
from pathlib import Path
from typing import Any

import torch

from fa_modules.training import checkpoints
from fa_modules.training.errors import InputError
from fa_modules.training.task import Task

FORMAT_VERSION = 1
RECORD, CONDITIONS, WEIGHTS = "fa_modules.json", "conditions.pt", "weights.pt"


def write(task: Task, checkpoint: dict[str, Any], folder: Path) -> None:
    weights = checkpoints.final_weights(checkpoint)
    if task.lora is not None:
        weights = task.lora.export(weights, folder / "lora", for_pipeline=task.has_lora_pipeline)
    task.export(weights, folder)
    if (data := task.data_record()) is None:
        return
    if (tensors := data.pop("tensors")) is not None:
        torch.save(tensors, folder / CONDITIONS)
    config = checkpoint["fa_modules"]["config"]
    record = {
        "format_version": FORMAT_VERSION,
        "step": checkpoint["global_step"],
        "config": {key: config[key] for key in ("seed", "model", "task")},
        "data": data,
    }
    (folder / RECORD).write_text(json.dumps(record, indent=2), encoding="utf-8")


def read_record(folder: Path) -> dict[str, Any] | None:
    """None for a model from elsewhere, or from before exports had a record."""
    if not (folder / RECORD).is_file():
        return None
    try:
        record = json.loads((folder / RECORD).read_bytes())
        version, _, _ = record["format_version"], record["step"], record["config"]
        record["data"]["tensors"] = load_tensors(folder / CONDITIONS) if (folder / CONDITIONS).exists() else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / RECORD} is damaged ({error})") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade fa-modules")
    return record


def load_tensors(path: Path) -> Any:
    checkpoints.verify(path)
    return torch.load(path, map_location="cpu", weights_only=True)
