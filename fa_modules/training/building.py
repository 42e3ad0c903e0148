"""From the config's `data`, `model` and `task` groups to a task and its batches."""

import inspect
from collections.abc import Callable
from typing import Any

import hydra

from fa_modules.training.attention import Attention
from fa_modules.training.batches import Batches
from fa_modules.training.errors import InputError, require
from fa_modules.training.optimizer import Optimizer
from fa_modules.training.seeding import CPU, reseed
from fa_modules.training.task import Task


def build_task(config: dict[str, Any], attention: Attention) -> tuple[Task, Batches]:
    reseed(CPU, config["seed"], "weights")
    source = dict(config["data"])
    loading = {key: source.pop(key, None) for key in ("batch_size", "num_workers", "validation_size")}
    data = _build("data", source)
    task = _build("task", config["task"], _build("model", config["model"], data, attention), data)
    if config["optimizer"]["lr"] is None:
        config["optimizer"]["lr"] = task.default_lr  # in the config, so that the run's record has the value
    task.configure(
        seed=config["seed"],
        optimizer=call("optimizer", Optimizer, **config["optimizer"]),
        ema_decay=config["ema"]["decay"],
        gradient_checkpointing=config["gradient_checkpointing"],
        compile=config["compile"],
    )
    return task, Batches(data, config["seed"], **loading)


def _build(group: str, settings: dict[str, Any], *arguments: Any) -> Any:
    """Like Hydra's `instantiate`, but the arguments stay as they are and errors keep their type."""
    require("_target_" in settings, group, "a _target_ among its keys", list(settings))
    settings = dict(settings)
    return call(group, hydra.utils.get_object(settings.pop("_target_")), *arguments, **settings)


def call(group: str, function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    signature = inspect.signature(function)
    known = list(signature.parameters)[len(arguments) :]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    if not takes_any and (key := min(settings.keys() - known, default=None)):
        raise InputError(
            f"{group}.{key}: is no setting of {function.__name__}, which has {', '.join(known)}. "
            f"--help lists the choices for {group}="
        )
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        raise InputError(f"{group}: {error}") from None
    for parameter, argument in zip(signature.parameters.values(), arguments, strict=False):  # what other groups built
        kind = parameter.annotation
        if isinstance(kind, type) and kind not in (parameter.empty, Any) and not isinstance(argument, kind):
            raise InputError(
                f"{group}: {function.__name__} does not go with this {parameter.name}: expected {kind.__name__}, "
                f"got {type(argument).__name__}. For proteins, experiment=msa sets data, model and task together"
            )
    return function(*arguments, **settings)
