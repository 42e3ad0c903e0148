"""Tables and a plot from a result file. Needs no GPU."""

import statistics
from collections.abc import Iterator
from pathlib import Path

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


def _every_row(results: Row) -> str:
    rows = measured(results, "layers")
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


def _against_peers(results: Row) -> str:
    rows = []
    comparisons = summary.our_comparisons(results)
    for shape in results["workloads"]:
        peers, ours = {}, []
        for by_workload in comparisons.values():
            found = by_workload.get(shape["name"])
            ours.append(f"{summary.milliseconds(found.row):.2f} ({found.speedup:.2f} ×)" if found else "")
            if found:
                peer = found.fastest
                peers[peer["inputs"]] = f"{summary.milliseconds(peer):.2f} {peer['contender'].rpartition('-')[0]}"
        rows.append([shape["name"], peers.get("bf16", ""), peers.get("fp32", ""), *ours])
    return format_table(["Workload", "Fastest in bf16", "Fastest in fp32", *comparisons], rows) if comparisons else ""


def _means(results: Row) -> str:
    rows = [row | {"count": f"{row['measured']} of {row['of']}"} for row in summary.summarise(results)]
    columns = {
        "Contender": ("contender", ""),
        "Workloads": ("set", ""),
        "Measured": ("count", ""),
        "Mean ×": ("speedup", ".2f"),
        "Worst ×": ("worst_speedup", ".2f"),
        "On": ("worst_workload", ""),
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
    yield "Every contender, ms (a step is forward + backward)", _every_row(results)
    yield "Refused or failed", _table(failures, {"Part": ("part", "")} | who | {"Reason": ("failure", "")})
    yield "Memory against length", _table(measured(results, "memory"), who | memory)
    yield "First forward + backward", _table(measured(results, "compile"), who | {"Seconds": ("seconds", ".1f")})
    jvp_columns = who | {"ms": ("ms", ".2f")} | memory | {"Error": ("error", ".1e")}
    yield "Forward-mode derivative", _table(measured(results, "jvp"), jvp_columns)
    yield "Host time of a tiny call, µs", _host(results)
    yield "Stable Diffusion 1.5 UNet, forward + backward", _unet(results)
    yield "Forward + backward, ms, and speed against the fastest peer", _against_peers(results)
    yield "Geometric means against the fastest peer; memory against the leanest fused peer", _means(results)


def format_report(results: Row) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    sections = [f"## {title}\n\n{text}" for title, text in _sections(results) if text]
    return "\n\n".join([f"# Benchmark\n\n`{results['command']}`\n\n{machine}", *sections]) + "\n"


def save_plot(results: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    comparisons = summary.our_comparisons(results)
    names = [shape["name"] for shape in results["workloads"]]
    figure = Figure(figsize=(10, 1.6 + 0.36 * len(names)), layout="constrained")
    for axes, (title, contenders) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        height = 0.8 / len(contenders)
        for index, contender in enumerate(contenders):
            found = comparisons.get(contender, {})
            places = [names.index(name) - 0.4 + (index + 0.5) * height for name in found]
            speedups = [comparison.speedup for comparison in found.values()]
            colours = [("#2b6cb0", "#90b8de")[index] if speedup >= 1 else "#dd6b20" for speedup in speedups]
            bars = axes.barh(places, speedups, height, color=colours)
            mode = f" {contender.removeprefix('ours-')}" if len(contenders) > 1 else ""
            axes.bar_label(bars, [f"{speedup:.2f}{mode}" for speedup in speedups], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="speed against the fastest peer (orange: slower)", ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Forward + backward on {results['machine']['device']}")
    figure.savefig(path, dpi=130)
