"""Ratios between the rows of a result file."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, Any]

# Summed up beside each group of workloads.
OTHER_SETS: dict[str, Callable[[Row], bool]] = {
    "dense, head dim ≤ 256": lambda shape: shape["group"] == "dense" and shape["head_dim"] <= 256,
    "dense, head dim ≤ 128": lambda shape: shape["group"] == "dense" and shape["head_dim"] <= 128,
    "dense and masked": lambda shape: shape["group"] in ("dense", "masked"),
    "pair and MSA": lambda shape: shape["group"] == "pair" or shape["name"].startswith("msa"),
    "all, head dim ≤ 256": lambda shape: shape["head_dim"] <= 256,
    "all": lambda shape: True,
}


class Comparison(NamedTuple):
    """One of our rows beside the peers that had the same inputs, and use TF32 only if ours is no more exact."""

    row: Row
    fastest: Row
    leanest: Row | None  # among fused peers

    @property
    def speedup(self) -> float:
        return milliseconds(self.fastest) / milliseconds(self.row)

    @property
    def memory_ratio(self) -> float | None:
        return self.leanest and self.row["peak_mib"] / self.leanest["peak_mib"]  # type: ignore[return-value]


def milliseconds(row: Row) -> float:
    """Forward + backward: by graph replay, or by plain calls where no graph could be captured."""
    return row.get("step_ms") or row["step_plain_ms"]


def measured(results: Row, part: str) -> list[Row]:
    return [row for row in results["rows"] if row["part"] == part and "failure" not in row]


def compare(rows: list[Row], row: Row) -> Comparison | None:
    alike = [other for other in rows if (other["workload"], other["inputs"]) == (row["workload"], row["inputs"])]
    fair = [other for other in alike if row.get("tf32") or not other.get("tf32")]
    rivals = [other for other in fair if other["role"] in ("fused", "eager")]
    fused = [other for other in rivals if other["role"] == "fused" and other["peak_mib"]]
    if not rivals:
        return None
    return Comparison(row, min(rivals, key=milliseconds), min(fused, key=lambda x: x["peak_mib"], default=None))


def _against_stock(row: Row) -> Comparison:
    """A model's row holds both sides."""
    ours = row | {"step_plain_ms": row["ms"], "errors": {"from stock": row["difference"]}}
    stock = {"contender": "stock", "step_plain_ms": row["stock_ms"], "peak_mib": row["stock_peak_mib"]}
    return Comparison(ours, stock, stock if stock["peak_mib"] else None)


def our_comparisons(results: Row, part: str = "layers") -> dict[str, dict[str, Comparison]]:
    """By contender and workload."""
    rows = measured(results, part)
    found: dict[str, dict[str, Comparison]] = {}
    for row in rows:
        if row["role"] == "ours" and (comparison := _against_stock(row) if part == "models" else compare(rows, row)):
            found.setdefault(row["contender"], {})[row["workload"]] = comparison
    return found


def names_in(results: Row, part: str) -> list[str]:
    """The workloads, blocks or models that have a row, measured or not."""
    return list(dict.fromkeys(row["workload"] for row in results["rows"] if row["part"] == part))


def _sets(results: Row, part: str) -> dict[str, list[str]]:
    if part == "models":
        return {"whole models": names_in(results, part)}
    shapes = results["workloads"] if part == "layers" else results.get("blocks", [])
    sets: dict[str, list[str]] = {}
    for shape in shapes:
        sets.setdefault(shape["group"], []).append(shape["name"])
    if part == "layers":
        sets |= {name: [shape["name"] for shape in shapes if belongs(shape)] for name, belongs in OTHER_SETS.items()}
    return sets


def summarise(results: Row) -> list[Row]:
    """For each of our modes and each set of workloads, blocks or models: geometric means, and the worst cases."""
    summary = []
    for part in ("layers", "blocks", "models"):
        for contender, by_workload in our_comparisons(results, part).items():
            for name, wanted in _sets(results, part).items():
                if present := [by_workload[workload] for workload in wanted if workload in by_workload]:
                    counts = {"measured": len(present), "of": len(wanted)}
                    summary.append({"contender": contender, "set": name} | counts | _figures(present))
    return summary


def _figures(comparisons: list[Comparison]) -> Row:
    worst = min(comparisons, key=lambda comparison: comparison.speedup)
    memory_ratios = [ratio for comparison in comparisons if (ratio := comparison.memory_ratio)]
    return {
        "speedup": statistics.geometric_mean(comparison.speedup for comparison in comparisons),
        "worst_speedup": worst.speedup,
        "worst_workload": worst.row["workload"],
        "memory_ratio": statistics.geometric_mean(memory_ratios) if memory_ratios else None,
        "worst_memory_ratio": max(memory_ratios, default=None),
        "worst_error": max(max(comparison.row["errors"].values()) for comparison in comparisons),
    }


def cost_of_auto(results: Row) -> dict[str, float]:
    """The time of `auto` over that of `fp16`, by workload."""
    times = {(row["contender"], row["workload"]): milliseconds(row) for row in measured(results, "layers")}
    return {
        workload: time / times["ours-fp16", workload]
        for (contender, workload), time in times.items()
        if contender == "ours-auto" and ("ours-fp16", workload) in times
    }
