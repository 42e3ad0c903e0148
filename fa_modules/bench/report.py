"""Tables and a plot from a result file. Needs no GPU."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fa_modules.bench import summary
from fa_modules.bench.summary import Row, measured
from fa_modules.reporting.markdown import format_table

PANELS = {"bf16 inputs": ["ours-bf16"], "fp32 inputs": ["ours-auto", "ours-fp32"]}


def _cell(value: object, style: str = "") -> str:
    return "" if value is None else format(value, style)


def _table(rows: list[Row], columns: dict[str, tuple[str, str]]) -> str:
    """`columns` maps a heading to a key and its format."""
    cells = ([_cell(row.get(key), style) for key, style in columns.values()] for row in rows)
    return format_table(list(columns), cells) if rows else ""


def _every_row(results: Row, part: str) -> str:
    rows = measured(results, part)
    extended = [
        row | {"error": max(row["errors"].values()), "ratio": (found := summary.compare(rows, row)) and found.speedup}
        for row in rows
    ]
    columns = {
        "Workload": ("workload", ""),
        "Contender": ("contender", ""),
        "Forward": ("forward_ms", ".3f"),
        "Step": ("step_ms", ".3f"),
        "Forward, plain": ("forward_plain_ms", ".3f"),
        "Step, plain": ("step_plain_ms", ".3f"),
        "MiB": ("peak_mib", ".0f"),
        "Error": ("error", ".1e"),
        "× fastest peer": ("ratio", ".2f"),
    }
    return _table(extended, columns)


def _against_peers(results: Row, inputs: str) -> str:
    """Each of our modes beside its own fastest rival, since not all may be compared with TF32."""
    header, columns = ["Workload"], []
    for contender, found in summary.our_comparisons(results).items():
        if next(iter(found.values())).row["inputs"] == inputs:
            header += [contender, "Fastest peer"]
            columns.append({name: _ours(x) for name, x in found.items()})
            columns.append({name: _fastest(x) for name, x in found.items()})
    names = [name for name in summary.names_in(results, "layers") if any(name in column for column in columns)]
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    return format_table(header, rows) if rows else ""


def _ours(found: summary.Comparison) -> str:
    return f"{summary.milliseconds(found.row):.2f} ({found.speedup:.2f} ×)"


def _fastest(found: summary.Comparison) -> str:
    return f"{summary.milliseconds(found.fastest):.2f} {found.fastest['contender'].removesuffix('-bf16')}"


def _blocks(results: Row) -> str:
    rows = [
        {"block": name, "contender": contender, "ours": _ours(found), "peer": _fastest(found)}
        | {"mib": found.row["peak_mib"], "leanest": found.leanest and found.leanest["peak_mib"]}
        for contender, by_block in summary.our_comparisons(results, "blocks").items()
        for name, found in by_block.items()
    ]
    columns = {
        "Block": ("block", ""),
        "Contender": ("contender", ""),
        "Ours": ("ours", ""),
        "Fastest peer": ("peer", ""),
        "MiB": ("mib", ".0f"),
        "Leanest peer, MiB": ("leanest", ".0f"),
    }
    return _table(rows, columns)


def _models(results: Row) -> str:
    rows = [row | {"speedup": row["stock_ms"] / row["ms"]} for row in measured(results, "models")]
    columns = {
        "Model": ("workload", ""),
        "Arithmetic": ("inputs", ""),
        "Stock, ms": ("stock_ms", ".1f"),
        "Swapped, ms": ("ms", ".1f"),
        "×": ("speedup", ".2f"),
        "Stock, MiB": ("stock_peak_mib", ".0f"),
        "Swapped, MiB": ("peak_mib", ".0f"),
        "Gradients from stock": ("difference", ".1e"),
    }
    return _table(sorted(rows, key=lambda row: row["inputs"]), columns)


def _means(results: Row) -> str:
    rows = [row | {"count": f"{row['measured']} of {row['of']}"} for row in summary.summarise(results)]
    columns = {
        "Contender": ("contender", ""),
        "Workloads": ("set", ""),
        "Measured": ("count", ""),
        "Mean ×": ("speedup", ".2f"),
        "Worst ×": ("worst_speedup", ".2f"),
        "On": ("worst_workload", ""),
        "Memory ×": ("memory_ratio", ".2f"),
        "Worst memory ×": ("worst_memory_ratio", ".2f"),
        "Worst error": ("worst_error", ".1e"),
    }
    text = _table(rows, columns)
    if costs := summary.cost_of_auto(results):
        worst = max(costs, key=costs.__getitem__)
        mean = statistics.geometric_mean(costs.values())
        text += f"\n\n`auto` takes {mean:.3f} × the time of `fp16`, and at most {costs[worst]:.3f} × ({worst})."
    return text


def _unet(results: Row) -> str:
    rows = [
        values | {"setting": name, "speedup": values["stock_ms"] / values["ms"]}
        for row in measured(results, "unet")
        for name, values in row["settings"].items()
    ]
    columns = {
        "Setting": ("setting", ""),
        "Stock, ms": ("stock_ms", ".1f"),
        "Ours, ms": ("ms", ".1f"),
        "×": ("speedup", ".2f"),
        "to_q error, stock": ("stock_to_q_error", ".1e"),
        "to_q error, ours": ("to_q_error", ".1e"),
        "Ours against stock": ("to_q_difference", ".1e"),
    }
    return _table(rows, columns)


def _masks(results: Row) -> str:
    columns = {
        "Workload": ("workload", ""),
        "Visible blocks": ("visible", ".0%"),
        "No mask": ("unmasked_ms", ".2f"),
        "SparseMask": ("sparse_ms", ".2f"),
        "Bool mask": ("bool_ms", ".2f"),
        "Building it": ("build_ms", ".1f"),
        "Building a BlockMask": ("flex_build_ms", ".1f"),
    }
    return _table(measured(results, "masks"), columns)


def _host(results: Row) -> str:
    rows = [
        {"inputs": row["inputs"], "call": call, "ours": ours, "sdpa": sdpa, "ratio": ours / sdpa}
        for row in measured(results, "host")
        for call in ("forward", "step")
        for ours, sdpa in [(row[f"{call}_us"], row[f"sdpa_{call}_us"])]
    ]
    columns = {"Inputs": ("inputs", ""), "Call": ("call", ""), "Ours": ("ours", ".0f"), "SDPA": ("sdpa", ".0f")}
    return _table(rows, columns | {"Ours / SDPA": ("ratio", ".2f")})


def _sections(results: Row) -> Iterator[tuple[str, str]]:
    who = {"Workload": ("workload", ""), "Contender": ("contender", "")}
    memory = {"MiB": ("peak_mib", ".0f")}
    failures = [row for row in results["rows"] if "failure" in row]
    failures = [row | {"failure": row["failure"][:100].replace("|", "/")} for row in failures]
    yield "Every contender, ms (a step is forward + backward)", _every_row(results, "layers")
    yield "Every contender on whole blocks, ms", _every_row(results, "blocks")
    yield "Refused or failed", _table(failures, {"Part": ("part", "")} | who | {"Reason": ("failure", "")})
    missing = {"Contender": ("contender", ""), "Needs the package": ("package", "")}
    yield "Missing peers", _table(results.get("missing", []), missing)
    yield "Memory against length", _table(measured(results, "memory"), who | memory)
    yield "First forward + backward", _table(measured(results, "compile"), who | {"Seconds": ("seconds", ".1f")})
    jvp_columns = who | {"ms": ("ms", ".2f")} | memory | {"Error": ("error", ".1e")}
    yield "Forward-mode derivative", _table(measured(results, "jvp"), jvp_columns)
    yield "Masks with a pattern: forward + backward in bf16, and building them, ms", _masks(results)
    yield "Host time of a tiny call, µs", _host(results)
    yield "Stable Diffusion 1.5 UNet, forward + backward", _unet(results)
    for inputs in ("bf16", "fp32"):
        title = f"Forward + backward on {inputs} inputs, ms, and speed against the fastest peer"
        yield title, _against_peers(results, inputs)
    yield "Whole blocks, forward + backward, ms", _blocks(results)
    yield "Whole models, forward + backward by plain calls", _models(results)
    yield "Geometric means against the fastest peer; memory against the leanest fused peer", _means(results)


def format_report(results: Row) -> str:
    facts = results["machine"] | results.get("packages", {})
    machine = ", ".join(f"{name} {value}" for name, value in facts.items())
    sections = [f"## {title}\n\n{text}" for title, text in _sections(results) if text]
    return "\n\n".join([f"# Benchmark\n\n`{results['command']}`\n\n{machine}", *sections]) + "\n"


def _plot_panel(axes: Any, results: Row, contenders: list[str]) -> None:
    speedups: dict[tuple[str, str], dict[str, float]] = {}
    for part in ("layers", "blocks", "models"):
        comparisons = summary.our_comparisons(results, part)
        for name, contender in itertools.product(summary.names_in(results, part), contenders):
            if found := comparisons.get(contender, {}).get(name):
                speedups.setdefault((part, name), {})[contender] = found.speedup
    height = 0.8 / len(contenders)
    for index, contender in enumerate(contenders):
        bars = {place: found[contender] for place, found in enumerate(speedups.values()) if contender in found}
        places = [place - 0.4 + (index + 0.5) * height for place in bars]
        colours = [("#2b6cb0", "#90b8de")[index] if speedup >= 1 else "#dd6b20" for speedup in bars.values()]
        mode = f" {contender.removeprefix('ours-')}" if len(contenders) > 1 else ""
        drawn = axes.barh(places, list(bars.values()), height, color=colours)
        axes.bar_label(drawn, [f"{speedup:.2f}{mode}" for speedup in bars.values()], padding=3, fontsize=8)
    for place, (above, below) in enumerate(itertools.pairwise(speedups)):
        if above[0] != below[0]:
            axes.axhline(place + 0.5, color="grey", linewidth=0.5)
    labels = [f"{name}, whole" if part == "models" else name for part, name in speedups]
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed against the fastest peer (orange: slower)", ylim=(max(len(labels), 1) - 0.4, -0.6))
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)


def save_plot(results: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    count = sum(len(summary.names_in(results, part)) for part in ("layers", "blocks", "models"))
    figure = Figure(figsize=(11, 2.2 + 0.22 * count), layout="constrained")
    for axes, (title, contenders) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        _plot_panel(axes, results, contenders)
        axes.set_title(title)
    rivals = {row["contender"] for row in measured(results, "layers") if row["role"] in ("fused", "eager")}
    peers = ", ".join(sorted({name.rpartition("-")[0] for name in rivals}))
    figure.suptitle(f"Forward + backward on {results['machine']['device']}\nPeers: {peers or 'none'}; models: stock")
    figure.savefig(path, dpi=130)
