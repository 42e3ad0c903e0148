"""Train one model under each precision of attention, with the same seeds and data, and compare the runs."""

import argparse
import json
from pathlib import Path

from fa_modules.training.convergence.report import MODELS, MODES, merge, plot, summary
from fa_modules.training.errors import InputError, NonFiniteError
from fa_modules.training.files import replacing


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fa_modules.training.convergence", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="train, and write MODE-SEED.json for each run")
    run.add_argument("folder", type=Path)
    run.add_argument("--model", choices=list(MODELS), default="unet")
    run.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    run.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    run.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, as for fa-train")
    report = commands.add_parser("report", help="print a table of runs, or of an earlier report's JSON")
    report.add_argument("results", nargs="+", type=Path)
    report.add_argument("--json", type=Path, help="write all the runs to this one file")
    report.add_argument("--plot", type=Path, help="draw them in this picture (needs matplotlib)")
    options = parser.parse_args(arguments)
    try:
        (_run if options.command == "run" else _report)(options)
    except (InputError, NonFiniteError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


def _run(options: argparse.Namespace) -> None:
    from fa_modules.training.convergence.trial import run_trial

    for seed in options.seeds:
        for mode in options.modes:
            for result in run_trial(mode, seed, options.set, options.model):  # so that a run cut short keeps its points
                with replacing(options.folder / f"{mode}-{seed}.json") as file:
                    file.write(json.dumps(result).encode())
                print(mode, f"seed {seed}", result["runs"][0]["points"][-1], flush=True)


def _report(options: argparse.Namespace) -> None:
    result = merge(options.results)
    print(summary(result))
    if options.json:
        options.json.write_text(json.dumps(result) + "\n")
    if options.plot:
        plot(result, options.plot)


if __name__ == "__main__":
    main()
