"""The result file: reading it, writing it, and joining those of several commands."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from fa_modules.bench import summary
from fa_modules.bench.summary import Row

FORMAT = 1


def save(results: Row, path: Path) -> None:
    """A run that is killed meanwhile leaves the file as it was."""
    unfinished = path.with_name(f"{path.name}.partial")
    unfinished.write_text(json.dumps(results | {"summary": summary.summarise(results)}, indent=1))
    unfinished.replace(path)


def load(path: Path) -> Row:
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f"--report: expected a results.json of format {FORMAT}, got {path}")
    return results


def join(files: Sequence[Row]) -> Row:
    """One result from several. Where two hold the same row, the later one counts."""
    devices = sorted({results["machine"]["device"] for results in files})
    if len(devices) > 1:
        raise ValueError(f"--report: times from different devices can't be compared, got {' and '.join(devices)}")

    def entries(key: str) -> Iterable[Row]:
        return (entry for results in files for entry in results.get(key, []))

    joined: Row = files[-1] | {"command": "; ".join(results["command"] for results in files)}
    for key in ("workloads", "blocks"):
        shapes: dict[str, Row] = {}
        for shape in entries(key):
            known = shapes.setdefault(shape["name"], shape)
            if any(known[field] != shape[field] for field in known.keys() & shape.keys()):
                raise ValueError(f"--report: {shape['name']} has different shapes in two of the files")
        joined[key] = list(shapes.values())
    identity = ("part", "workload", "contender", "inputs")
    joined["rows"] = list({tuple(map(row.get, identity)): row for row in entries("rows")}.values())
    timed = {row.get("contender") for row in joined["rows"]}
    joined["missing"] = list({x["contender"]: x for x in entries("missing") if x["contender"] not in timed}.values())
    joined["packages"] = {name: version for x in files for name, version in x.get("packages", {}).items()}
    return joined
