"""What `audit` answers."""

import math
from dataclasses import dataclass

from fa_modules.reporting.markdown import format_table

RESULTS = ("out", "dq", "dk", "dv")
DAMAGED = 0.05  # an error that nobody would accept


@dataclass(frozen=True)
class LayerAudit:
    """One attention call. Errors are ‖x − exact‖ / ‖exact‖ against float64, and inf where a result is not finite."""

    name: str  # of the module that made the call; "name #2" for its second call
    backend: str  # "flash" or "reference"
    precision: str
    heads: int  # over all samples
    split_share: float  # of those heads, which ran as hi + lo
    largest_score: float  # |scale · q·k|
    errors: dict[str, float]  # of "out", and of "dq", "dk" and "dv" if a gradient reaches the layer
    plain_cast_errors: dict[str, float]  # from rounding inputs and results to fp16 alone; a real kernel adds more
    ok: bool

    @property
    def worst_error(self) -> float:
        return max(self.errors.values())


@dataclass(frozen=True)
class AuditReport:
    """Prints as a table and a verdict."""

    layers: tuple[LayerAudit, ...]

    @property
    def ok(self) -> bool:
        return all(layer.ok for layer in self.layers)

    @property
    def worst_error(self) -> float:
        return max(layer.worst_error for layer in self.layers)

    @property
    def split_share(self) -> float:
        return sum(layer.split_share * layer.heads for layer in self.layers) / sum(x.heads for x in self.layers)

    @property
    def verdict(self) -> str:
        count = len(self.layers)
        failed = [layer for layer in self.layers if not layer.ok]
        worst = max(failed or self.layers, key=lambda layer: layer.worst_error)
        where = f"{_percent(worst.worst_error)}, in {max(worst.errors, key=worst.errors.__getitem__)} of {worst.name}"
        if failed:
            sentences = [f"Attention is inaccurate in {len(failed)} of {count} layers: the largest error is {where}."]
            sentences.append(_advice(worst))
        else:
            sentences = [f"Attention is accurate in every layer: the largest error is {where}."]
        damaged = [error for layer in self.layers if (error := max(layer.plain_cast_errors.values())) > DAMAGED]
        if damaged:
            sentences.append(
                f"A plain fp16 cast would spoil {len(damaged)} of {count}, by up to {_percent(max(damaged))}."
            )
        if self.split_share:
            sentences.append(f"{self.split_share:.0%} of the heads ran as hi + lo, which is slower and exact to fp32.")
        if on_reference := sum(layer.backend == "reference" for layer in self.layers):
            sentences.append(f"{on_reference} of {count} ran in PyTorch and not in the kernels; `explain` says why.")
        return " ".join(sentences)

    def __str__(self) -> str:
        header = ["Layer", "Backend", "Precision", "hi + lo", "Largest score", *(f"{x} (plain cast)" for x in RESULTS)]
        return f"{format_table([*header, 'OK'], map(_row, self.layers))}\n\n{self.verdict}"


def _row(layer: LayerAudit) -> list[str]:
    errors = [f"{layer.errors[x]:.1e} ({layer.plain_cast_errors[x]:.1e})" if x in layer.errors else "" for x in RESULTS]
    facts = [layer.name, layer.backend, layer.precision, f"{layer.split_share:.0%}", f"{layer.largest_score:.3g}"]
    return [*facts, *errors, "yes" if layer.ok else "NO"]


def _percent(error: float) -> str:
    return "inf or NaN" if error == math.inf else f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%"


def _advice(layer: LayerAudit) -> str:
    if layer.worst_error == math.inf:
        return "Look for inf or NaN in that layer's inputs and incoming gradient, or for values too large for fp16."
    if layer.precision in ("fp16", "bf16"):
        return (
            f'{layer.precision} is too coarse there. Keep that layer\'s inputs in fp32 under precision="auto", or set'
            ' precision="fp32"; with fp16 tensors, scale the loss too.'
        )
    return 'Set precision="fp32" for that layer.' if layer.precision == "auto" else "Please report this as a bug."
