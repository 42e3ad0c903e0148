"""The experiment's results as one JSON object, a table and a plot."""

import json
from pathlib import Path
from typing import Any

import numpy

from fa_modules.training.errors import InputError

FORMAT_VERSION = 1
MODES = ("reference", "auto", "fp32", "bf16", "plain-fp16")
MODELS = {"unet": ("model=unet", "model.widths=[32,64,64]"), "dit": ("model=dit",)}  # and their settings


def merge(paths: list[Path]) -> dict[str, Any]:
    results = [_read(path) for path in paths]
    for path, result in zip(paths, results, strict=True):
        if result["settings"] != results[0]["settings"]:
            raise InputError(f"{path}: was run with other settings than {paths[0]}")
    runs = {(MODES.index(run["mode"]), run["seed"]): run for result in results for run in result["runs"]}
    return {**results[0], "runs": [runs[key] for key in sorted(runs)]}


def _read(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: is not JSON: {error}") from None
    if not isinstance(result, dict) or result.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path}: expected a result of this experiment, in format {FORMAT_VERSION}")
    return result


def _curves(result: dict[str, Any], name: str) -> dict[str, numpy.ndarray]:
    """For each mode `[seed, point]`, as far as every run got."""
    length = min(len(run["points"]) for run in result["runs"])
    rows: dict[str, list[list[float]]] = {}
    for run in result["runs"]:
        rows.setdefault(run["mode"], []).append([point[name] for point in run["points"][:length]])
    return {mode: numpy.array(values) for mode, values in rows.items()}


def summary(result: dict[str, Any]) -> str:
    steps, losses, errors, sizes = (
        _curves(result, name) for name in ("step", "validation_loss", "gradient_error", "incoming_gradient")
    )
    lines = [
        f"At step {next(iter(steps.values()))[0, -1]}, on {result['device']}:",
        "",
        "| Attention | Seeds | Validation loss | Lowest to highest | `to_q` gradient error | Incoming gradient |",
        "|---|---|---|---|---|---|",
    ]
    for mode, loss in losses.items():
        last = loss[:, -1]
        lines.append(
            f"| {mode} | {len(last)} | {last.mean():.5f} | {last.min():.5f} to {last.max():.5f} "
            f"| {errors[mode][:, -1].mean():.1e} | {sizes[mode][:, -1].mean():.1e} |"
        )
    return "\n".join(lines)


def plot(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    titles = {"validation_loss": "Validation loss", "gradient_error": "Error of the to_q gradients against float64"}
    steps = _curves(result, "step")
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for mode, values in _curves(result, name).items():
            colour = f"C{MODES.index(mode)}"
            axes.plot(steps[mode][0], values.mean(0), ".-", color=colour, label=mode)
            axes.fill_between(steps[mode][0], values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
        axes.set(title=title, xlabel="step", yscale="log")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(f"Mean and range over seeds, on {result['device']}", fontsize=10)
    figure.savefig(path, dpi=100)
