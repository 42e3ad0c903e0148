"""The versions and hardware that a measurement or a bug report should name."""

import importlib.metadata
import platform

import torch


def version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {"device": device.type}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts = {"device": gpu.name, "architecture": f"sm{gpu.major}{gpu.minor}"}
        facts |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    facts |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    return facts | {name: version_of(name) for name in ("triton", "fa-modules")}
