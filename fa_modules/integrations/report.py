"""What `swap_attention` did, and what `track_attention` saw."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

MOST_NAMES_SHOWN = 3


@dataclass(frozen=True)
class LayerReport:
    """One layer: its path in the model, its class, and why it was left alone, if it was.

    `certain` is false for a layer that keeps its own code: only a call shows whether that computes attention.
    """

    name: str
    kind: str
    reason: str | None = None
    certain: bool = True

    def __str__(self) -> str:
        return f"{self.name or '(the model)'} ({self.kind})" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True, repr=False)
class SwapReport:
    """The layers that were swapped, and the attention layers that were left alone."""

    swapped: tuple[LayerReport, ...]
    skipped: tuple[LayerReport, ...]

    def __repr__(self) -> str:
        certain = [layer for layer in self.swapped if layer.certain]
        watched = [layer for layer in self.swapped if not layer.certain]
        total = len(certain) + len(self.skipped)
        lines = []
        if total or not watched:
            lines.append(f"Swapped {len(certain)} of {_count(total, 'attention layer')}")
            lines += _grouped(("swapped", layer.name, layer.kind, None) for layer in certain)
            lines += _grouped(("left alone", layer.name, layer.kind, layer.reason) for layer in self.skipped)
        if watched:
            lines.append(f"Watching {_count(len(watched), 'layer')} for attention; track_attention shows what runs")
            lines += _grouped(("watched", layer.name, layer.kind, None) for layer in watched)
        return "\n".join(lines)


@dataclass(frozen=True)
class LayerUsage:
    """The attention calls of one layer that took one route: "kernels", "fallback", "reference" or "stock"."""

    name: str
    kind: str
    calls: int
    route: str
    reason: str


class AttentionUsage:
    """What ran under `track_attention`. A layer whose calls took several routes has an entry for each."""

    def __init__(self) -> None:
        self._calls: Counter[tuple[str, str, str, str]] = Counter()

    @property
    def layers(self) -> tuple[LayerUsage, ...]:
        return tuple(
            LayerUsage(name, kind, calls, route, reason) for (name, kind, route, reason), calls in self._calls.items()
        )

    @property
    def missed(self) -> tuple[LayerUsage, ...]:
        """The entries whose attention never reached fa_modules."""
        return tuple(layer for layer in self.layers if layer.route == "stock")

    def __repr__(self) -> str:
        layers = self.layers
        names = {layer.name for layer in layers}
        on_kernels = names - {layer.name for layer in layers if layer.route != "kernels"}
        rows = [(x.route, x.name, x.kind, None if x.route == "kernels" else x.reason) for x in layers]
        return "\n".join([f"{len(on_kernels)} of {_count(len(names), 'layer')} ran on the kernels", *_grouped(rows)])


def _grouped(rows: Iterable[tuple[str, str, str, str | None]]) -> list[str]:
    """One line for all the layers that share a verdict, a class and a reason."""
    groups: dict[tuple[str, str, str | None], list[str]] = {}
    for verdict, name, kind, reason in rows:
        groups.setdefault((verdict, kind, reason), []).append(name or "(the model)")
    lines = []
    for (verdict, kind, reason), names in groups.items():
        layers = f"{names[0]} ({kind})" if len(names) == 1 else f"{_patterns(names)} ({len(names)} × {kind})"
        lines.append(f"  {verdict:<10}  {layers}" + (f": {reason}" if reason else ""))
    return lines


def _patterns(names: list[str]) -> str:
    if len(names) > MOST_NAMES_SHOWN:
        names = list(dict.fromkeys(re.sub(r"\d+", "*", name) for name in names))
    return ", ".join(names[:MOST_NAMES_SHOWN]) + (", ..." if len(names) > MOST_NAMES_SHOWN else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
