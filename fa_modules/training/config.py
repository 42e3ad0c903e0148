"""Composes a run's config, and checks the settings that belong to no group."""

from collections.abc import Mapping, Sequence
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from fa_modules.training.errors import InputError, require, require_choice, require_int, require_number

NO_LORA = {"rank": None, "alpha": None, "dropout": 0.0, "target_modules": None}
# The keys that no group checks. Hydra's advice on a mistyped one is to add it with +, where it would do nothing.
SECTIONS = {
    "lora": list(NO_LORA),
    "ema": ["decay"],
    "checkpoint": ["every_n_steps", "keep"],
    "evaluation": ["every_n_steps"],
    "audit": ["every_n_steps"],
}
GROUPS = ("attention", "data", "model", "task", "trainer", "optimizer")
TOP_KEYS = [
    *GROUPS,
    *SECTIONS,
    *("seed", "output_dir", "ckpt_path", "gradient_checkpointing", "compile", "matmul_precision"),
]
TEXT_KEYS = ("output_dir", "ckpt_path", "data.root", "data.caption_column", "model.pretrained", "model.text_encoder")
# Lightning would accept these, but a run is one endless epoch with its own validation.
EPOCH_KEYS = {
    **dict.fromkeys(("max_epochs", "min_epochs", "limit_train_batches"), "trainer.max_steps"),
    **dict.fromkeys(("val_check_interval", "check_val_every_n_epoch"), "evaluation.every_n_steps"),
    "overfit_batches": "data=folder on a few images",
    "limit_val_batches": "data.validation_size",
}


def compose(overrides: Sequence[str]) -> DictConfig:
    require(not isinstance(overrides, str), "overrides", 'a list, such as ["model=dit", "seed=1"]', overrides)
    try:
        with _our_configs():
            return hydra.compose("train", [with_text_quoted(override) for override in overrides])
    except HydraException as error:
        if advice := missing_option(error):
            raise InputError(advice) from None
        raise


def missing_option(error: BaseException | None) -> str | None:
    """What to say if Hydra's `error` is about a key of an option that wasn't chosen. Its own advice is a useless +."""
    if error is None or not isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
        return None
    group, _, key = str(error.__cause__.full_key).partition(".")
    if group not in ("attention", "data", "model", "task"):  # + is right for the trainer, which takes Lightning's keys
        return None
    with _our_configs():
        choices = [f"{group}={option}" for option in GlobalHydra.instance().config_loader().get_group_options(group)]
        owners = [choice for choice in choices if key in list(hydra.compose("train", [choice])[group])]
    return f"{group}.{key}: is a setting of another {group}=. Choose {' or '.join(owners)}" if owners else None


def _our_configs() -> hydra.initialize_config_module:
    return hydra.initialize_config_module("fa_modules.configs", version_base="1.3")


def with_text_quoted(argument: str) -> str:
    """Hydra's grammar rejects paths such as `café` and `photos (1)`, and reads `2024_01` as the number 202401."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") not in TEXT_KEYS:
        return argument
    try:
        override = OverridesParser.create().parse_overrides([argument])[0]
        if override.is_sweep_override() or isinstance(override.value(), str | None):
            return argument
    except HydraException:
        pass
    return f"{key}=" + ",".join(QuotedString(part, Quote.single).with_quotes() for part in value.split(","))


def inherits(hydra_config: DictConfig, group: str, key: str) -> bool:
    """Whether the user has left this key to its inherited default."""
    as_written: Any = OmegaConf.to_container(hydra_config[group])
    return f"inherited.{key}" in str(as_written.get(key))


def checked(hydra_config: DictConfig, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The config as plain containers, which a checkpoint can hold. Each group checks its own keys.

    A default written as `${oc.select:inherited.NAME,VALUE}` is `inherited[NAME]` where that exists. This is how a
    resumed run or a pretrained model supplies a default, while a value that the user gives always wins.
    """
    if key := min(OmegaConf.missing_keys(hydra_config), default=None):
        raise InputError(f"{key} has no default: add {key}=... to the command")
    as_written: Any = OmegaConf.to_container(hydra_config)
    as_written.setdefault("lora", dict(NO_LORA))  # the config.yaml of an earlier release's run has none
    _check_keys("", as_written, TOP_KEYS)
    for name in GROUPS:
        require(isinstance(as_written[name], dict), name, "a group of settings", as_written[name])
    for name, keys in SECTIONS.items():
        _check_keys(f"{name}.", as_written[name], keys)
    if as_written["ckpt_path"] == "last" and "FA_TRAIN_RUN" in str(as_written["output_dir"]):
        raise InputError("ckpt_path: 'last' looks in output_dir, which by default is a new folder. Add output_dir=...")
    config: Any = OmegaConf.to_container(OmegaConf.create({**as_written, "inherited": inherited or {}}), resolve=True)
    del config["inherited"]
    require(bool(config["output_dir"]), "output_dir", "a folder", config["output_dir"])
    require_int("seed", config["seed"], 0)
    require_choice("matmul_precision", config["matmul_precision"], ("highest", "high", "medium"))
    require_int("audit.every_n_steps", config["audit"]["every_n_steps"], optional=True)
    for key in ("gradient_checkpointing", "compile"):
        require_choice(key, config[key], (True, False))
    if config["lora"]["rank"] is None and config["lora"] != NO_LORA:
        raise InputError("lora.rank: the other lora keys do nothing without it. Add lora.rank=16")
    trainer = config["trainer"]
    for key in ("max_steps", "accumulate_grad_batches", "log_every_n_steps", "num_nodes"):
        require_int(f"trainer.{key}", trainer[key])
    for key, ours in EPOCH_KEYS.items():
        if key in trainer:
            raise InputError(f"trainer.{key}: a run has steps and no epochs. Use {ours}")
    max_time = trainer["max_time"]
    require(isinstance(max_time, str | dict | None), "trainer.max_time", "DD:HH:MM:SS or null", max_time)
    require_number("trainer.gradient_clip_val", trainer["gradient_clip_val"], optional=True)
    require_choice("trainer.precision", str(trainer["precision"]), ("32-true", "32", "bf16-mixed", "16-mixed"))
    return config


def _check_keys(prefix: str, section: Any, keys: list[str]) -> None:
    require(isinstance(section, dict), prefix.rstrip("."), f"the keys {', '.join(keys)}", section)
    if key := min(set(section) ^ set(keys), default=None):
        problem = "cannot be removed" if key in keys else f"is no setting. Expected one of {', '.join(keys)}"
        raise InputError(f"{prefix}{key}: {problem}")
