"""Swap a small random model of every family in diffusers, transformers and timm, and compare it with stock.

    python -m scripts.swap_sweep [--only PATTERN] [--workers N]

Everything runs on the CPU. The exit status is 1 if a swapped model differs or crashes.
"""

import argparse
import fnmatch
import multiprocessing
import signal
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_modules import swap_attention, track_attention
from scripts.swap_sweep.families import attempts, family_names

TOLERANCE = 1e-3
SECONDS = 60  # for one family


class Outcome(NamedTuple):
    family: str
    verdict: str  # "swapped", "partly swapped", "DIFFERS", "CRASHES", "no attention" or "not built"
    details: tuple[str, ...] = ()


def floats_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from floats_in(item)
    elif isinstance(getattr(value, "mean", None), Tensor):  # an autoencoder's distribution
        yield value.mean


def results(model: nn.Module, run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    """The first output, and the gradients of all parameters."""
    torch.manual_seed(0)
    out = next(floats_in(run())).flatten()
    loss = (out * torch.arange(out.numel()).cos()).sum()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Some models cache a bias, graph and all.
    gradients = torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True, materialize_grads=True)
    return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def working_model(family: str) -> tuple[nn.Module, Callable[[], Any], tuple[Tensor, Tensor]] | str:
    """The first guess at sizes and inputs that stock accepts, or the first error."""
    error = ""
    try:
        for model, run in attempts(family):
            try:
                expected = results(model, run)
            except TimeoutError:
                raise
            except Exception as failure:
                error = error or repr(failure)
                continue
            if all(x.isfinite().all() and x.any() for x in expected):
                return model, run, expected
            error = "its results are zero or not finite"
    except Exception as failure:
        error = error or repr(failure)
    return error[:120] or "no small model with attention"


def examine(family: str) -> Outcome:
    outcome = compare(family)
    if outcome.verdict == "DIFFERS":  # rounding can flip a ReLU or a maximum, and with it a gradient
        torch.set_default_dtype(torch.float64)
        again = compare(family)
        torch.set_default_dtype(torch.float32)
        if again.verdict != "not built":
            return again._replace(details=(*again.details, f"in float64; in float32, {outcome.details[0]}"))
    return outcome


def compare(family: str) -> Outcome:
    found = working_model(family)
    if isinstance(found, str):
        return Outcome(family, "not built", (found,))
    model, run, expected = found
    signal.alarm(0)
    try:
        swap_attention(model)
        with track_attention(model) as usage:
            actual = results(model, run)
    except Exception as failure:
        return Outcome(family, "CRASHES", (repr(failure)[:300],))
    errors = [float((x - exact).norm() / exact.norm()) for x, exact in zip(actual, expected, strict=True)]
    if not all(error <= TOLERANCE for error in errors):
        return Outcome(family, "DIFFERS", (f"output {errors[0]:.1e}, gradients {errors[1]:.1e}",))
    if usage.missed:
        return Outcome(family, "partly swapped", tuple(sorted({f"{x.kind}: {x.reason}" for x in usage.missed})))
    return Outcome(family, "swapped" if usage.layers else "no attention")


def examine_in_time(family: str) -> Outcome:
    def give_up(*_: Any) -> None:
        raise TimeoutError(f"after {SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    return examine(family)


def summarize(outcomes: list[Outcome]) -> None:
    by_library: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        by_library[outcome.family.partition("/")[0]][outcome.verdict] += 1
    for library, counts in by_library.items():
        with_attention = counts.total() - counts["not built"] - counts["no attention"]
        print(f"{library}: {counts['swapped']} of {with_attention} fully swapped; {dict(counts)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], help='families such as "timm/*" or "transformers/bloom"')
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    families = [name for name in family_names() if any(fnmatch.fnmatch(name, only) for only in arguments.only)]
    outcomes = []
    with multiprocessing.get_context("fork").Pool(arguments.workers, maxtasksperchild=25) as pool:
        for outcome in pool.imap_unordered(examine_in_time, families):
            outcomes.append(outcome)
            print(outcome.family, outcome.verdict, *outcome.details, sep=" | ", flush=True)
    summarize(outcomes)
    return any(outcome.verdict in ("DIFFERS", "CRASHES") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
