"""From the config's `data`, `model` and `task` groups to a task and its batches."""

import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import hydra
from torch import nn

from fa_modules.training import lora
from fa_modules.training.attention import Attention
from fa_modules.training.batches import Batches
from fa_modules.training.data.own import OwnData
from fa_modules.training.data.samples import Samples
from fa_modules.training.errors import InputError, blaming, describe_error, require
from fa_modules.training.optimizer import Optimizer
from fa_modules.training.seeding import CPU, reseed
from fa_modules.training.task import Task

log = logging.getLogger(__name__)


def build_task(config: dict[str, Any], attention: Attention) -> tuple[Task, Batches]:
    """Fills in the config's null defaults, so that the run's record has their values."""
    reseed(CPU, config["seed"], "weights")
    source = dict(config["data"])
    loading = {key: source.pop(key, None) for key in ("batch_size", "num_workers", "validation_size")}
    data = _build_data(source, for_diffusion=_is_diffusion(config))
    task = build_for_data(config, data, attention)
    if config["optimizer"]["lr"] is None:
        config["optimizer"]["lr"] = task.default_lr if task.lora is None else lora.DEFAULT_LR
    task.configure(
        seed=config["seed"],
        optimizer=call("optimizer", Optimizer, **config["optimizer"]),
        ema_decay=config["ema"]["decay"],
        gradient_checkpointing=config["gradient_checkpointing"],
        compile=config["compile"],
    )
    return task, Batches(data, config["seed"], **loading)


def build_for_data(config: dict[str, Any], data: Any, attention: Attention) -> Task:
    """The task with its network, which is all that sampling needs."""
    builder, settings = _split("model", config["model"])
    is_own = not _takes_data_and_attention(builder, settings)
    adapters = config["lora"]
    if adapters["rank"] is not None and not is_own and settings.get("pretrained") is None:
        raise InputError("lora.rank: LoRA adapts weights that are trained already. Add model.pretrained=...")
    if is_own:
        reseed(CPU, config["seed"], "weights")  # whatever the data drew, since sampling builds it without the data
        model = _build_own_model(builder, settings, data, attention, for_diffusion=_is_diffusion(config))
    else:
        model = call("model", builder, data, attention, **settings)
    task_class, settings = _split("task", config["task"])
    task = call("task", task_class, model, data, **settings)
    if adapters["rank"] is not None:
        if adapters["alpha"] is None:
            adapters["alpha"] = adapters["rank"]
        task.adapt(lora.Lora(task.network, **adapters))
    return task


def _is_diffusion(config: dict[str, Any]) -> bool:
    task_class, _ = _split("task", config["task"])
    return getattr(task_class, "data_class", None) is Samples


def _build_data(group: dict[str, Any], *, for_diffusion: bool) -> Any:
    builder, settings = _split("data", group)
    if group["_target_"].startswith("fa_modules."):
        return call("data", builder, **settings)
    data = _call_users("data", builder, settings)
    return OwnData(data) if for_diffusion and not isinstance(data, Samples) else data


def _takes_data_and_attention(builder: Callable[..., Any], settings: dict[str, Any]) -> bool:
    """As `unet`, `dit` and `evoformer` do."""
    second = list(inspect.signature(builder).parameters.values())[1:2]
    wants_attention = any(each.name == "attention" and each.default is each.empty for each in second)
    return wants_attention and "attention" not in settings


def _build_own_model(
    builder: Callable[..., Any], settings: dict[str, Any], data: Any, attention: Attention, *, for_diffusion: bool
) -> Any:
    ours = {key: settings.pop(key, None) for key in ("text_encoder", "condition_argument") if for_diffusion}
    network = _call_users("model", builder, settings)
    require(isinstance(network, nn.Module), "model._target_", "one that makes an nn.Module", type(network).__name__)
    if not network.training:  # as from_pretrained leaves it
        network.train()
    model = network
    if for_diffusion:
        from fa_modules.training.diffusion.own import own_model

        model = call("model", own_model, network, data, **ours)
    if report := attention.swap(network, quietly=True):
        log.info(report)
    return model


def _split(group: str, settings: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A group's `_target_`, imported, and its other keys."""
    require("_target_" in settings, group, "a _target_ among its keys", list(settings))
    settings = dict(settings)
    return import_target(group, settings.pop("_target_")), settings


def import_target(group: str, target: Any) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(str(target))
    except Exception as error:
        raise InputError(
            f"{group}._target_: cannot import {target}: {describe_error(error)}. "
            "Its module must be installed, on PYTHONPATH or in the current folder"
        ) from error
    require(callable(found), f"{group}._target_", "a class or a function", target)
    return found


def _call_users(group: str, builder: Callable[..., Any], settings: dict[str, Any]) -> Any:
    """Its settings may have a `_target_` of their own, such as a data set's transform."""
    with blaming(f"{group}: {builder.__name__}"):
        built = hydra.utils.instantiate(settings, _convert_="all") if settings else {}
    _check_settings(group, builder, (), built)
    with blaming(f"{group}: {builder.__name__}"):
        return builder(**built)


def call(group: str, function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    """Like Hydra's `instantiate`, but the arguments stay as they are and errors keep their type."""
    _check_settings(group, function, arguments, settings)
    parameters = inspect.signature(function).parameters.values()
    for parameter, argument in zip(parameters, arguments, strict=False):  # what other groups built
        kind = parameter.annotation
        if isinstance(kind, type) and kind not in (parameter.empty, Any) and not isinstance(argument, kind):
            raise InputError(
                f"{group}: {function.__name__} does not go with this {parameter.name}: expected {kind.__name__}, "
                f"got {type(argument).__name__}. For proteins, experiment=msa sets data, model and task together"
            )
    return function(*arguments, **settings)


def _check_settings(group: str, function: Callable[..., Any], arguments: tuple, settings: dict[str, Any]) -> None:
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
