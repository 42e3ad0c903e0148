"""What a program can name: signatures, config keys and command-line flags, as plain data."""

import argparse
import dataclasses
import importlib
import inspect
import runpy
import warnings
from importlib.resources import files
from unittest.mock import patch

PUBLIC_MODULES = [
    "fa_modules",
    "fa_modules.compat",
    "fa_modules.integrations.diffusers",
    "fa_modules.training",
    "fa_modules.training.data",
    "fa_modules.training.diffusion",
    "fa_modules.training.msa",
]
COMMANDS = ["fa_modules.bench", "fa_modules.doctor", "fa_modules.kernels.tuning", "fa_modules.training.convergence"]


def public_names():
    """Every exported name, and the public members that our own code gives the exported classes."""
    for module in PUBLIC_MODULES:
        for name in importlib.import_module(module).__all__:
            yield f"{module}:{name}"
            value = resolve(f"{module}:{name}")
            # The methods of the trainer's classes are Lightning's hooks, which no user calls.
            if inspect.isclass(value) and not module.startswith("fa_modules.training"):
                ours = [cls for cls in value.__mro__ if cls.__module__.startswith("fa_modules")]
                members = {member for cls in ours for member in vars(cls) if not member.startswith("_")}
                if dataclasses.is_dataclass(value):
                    members |= {field.name for field in dataclasses.fields(value)}
                yield from (f"{module}:{name}.{member}" for member in sorted(members))


def resolve(path):
    module, _, names = path.partition(":")
    value = importlib.import_module(module)
    for name in names.split("."):
        fields = getattr(value, "__dataclass_fields__", {})
        value = fields[name] if name in fields else getattr(value, name)
    return value


def parameters(value):
    """`{name: [kind, default]}` in order, or None for what can't be called. A required parameter's default is None."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return {
        name: [parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(value).parameters.items()
    }


def config_choices():
    """Each `group=option` of `fa-train`."""
    groups = [folder for folder in files("fa_modules.configs").iterdir() if folder.is_dir()]
    options = [(group.name, file.name) for group in groups for file in group.iterdir() if file.name.endswith(".yaml")]
    return sorted(f"{group}={file.removesuffix('.yaml')}" for group, file in options)


def config_keys(choice):
    """The dotted keys that can be set under `choice`. Checkpoints compare a `_target_` as text, so it is included."""
    import hydra
    from omegaconf import OmegaConf

    def flatten(section, prefix):
        for key, value in section.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}={value}" if key == "_target_" else f"{prefix}{key}"

    with hydra.initialize_config_module("fa_modules.configs", version_base="1.3"):
        keys = sorted(flatten(OmegaConf.to_container(hydra.compose("train", [choice])), ""))
    group = choice.partition("=")[0]
    return keys if group == "experiment" else [key for key in keys if key.startswith(f"{group}.")]


class _ParserFound(BaseException):
    """Stops a command before it does anything."""


def flags(command):
    """The flags, subcommands and listed choices of `python -m command`, such as `run --modes flash`."""

    def stop(parser, *args, **kwargs):
        raise _ParserFound(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_args", stop), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*found in sys.modules")
            runpy.run_module(command, run_name="__main__")
    except _ParserFound as found:
        return sorted(_flags_of(found.args[0]))
    raise AssertionError(f"python -m {command} parsed no arguments")


def _flags_of(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict) and not action.option_strings:
            yield from (f"{name} {flag}" for name, child in action.choices.items() for flag in _flags_of(child))
            continue
        for flag in action.option_strings or [action.dest]:
            yield flag
            yield from (f"{flag} {choice}" for choice in action.choices or ())
