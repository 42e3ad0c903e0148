"""Says what this machine runs attention on, and checks the results against float64: `python -m fa_modules.doctor`."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

import fa_modules
from fa_modules.bench.contenders import DTYPES, options_of, ours
from fa_modules.bench.layers import errors_against_float64
from fa_modules.bench.problem import Draw, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.core.torch_internals import MISSING
from fa_modules.reporting.machine import describe_machine


class Check(NamedTuple):
    workload: Workload
    inputs: str
    limit: float  # the promise of the precision mode
    precision: str = "auto"
    sharpness: float = 1.0  # multiplies q
    gradient_size: float = 1.0


def _shape(name: str, q_len: int, k_len: int, head_dim: int, **options: float) -> Workload:
    return Workload(name, "doctor", 2, 2, q_len, k_len, head_dim, **options)  # type: ignore[arg-type]


CHECKS = (
    Check(_shape("self-attention, gradients of 1e-7", 1100, 1100, 64), "fp32", 1.5e-3, gradient_size=1e-7),
    Check(_shape("self-attention, sharp scores", 1100, 1100, 64), "fp32", 5e-3, sharpness=100),
    Check(_shape("self-attention, full accuracy", 600, 600, 64), "fp32", 4e-6, precision="fp32"),
    Check(_shape("cross-attention on padded text", 1100, 77, 40, min_valid=0.1), "bf16", 8e-3),
    Check(_shape("causal with dropout, head dim 160", 600, 600, 160, causal=True, dropout=0.17), "bf16", 8e-3),
    Check(_shape("MSA rows with a pair bias", 130, 130, 32, min_valid=0.9, pair_bias=True), "bf16", 8e-3),
)


def run_check(check: Check, device: torch.device) -> tuple[fa_modules.Explanation, float]:
    """How the call runs, and the largest error of its output and gradients."""
    problem = make_problem(check.workload, DTYPES[check.inputs], device)
    (q, k, v, *bias), grad_out = problem.draw()
    q = (q.detach() * check.sharpness).requires_grad_()
    inputs = Draw([q, k, v, *bias], grad_out * check.gradient_size)
    how = fa_modules.explain(q, k, v, bias=bias[0] if bias else None, precision=check.precision, **options_of(problem))
    return how, max(errors_against_float64(problem, ours(problem, precision=check.precision), inputs).values())


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise argparse.ArgumentTypeError(f"expected a device of this machine, such as cpu, got {name!r}") from error


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a check failed."""
    parser = argparse.ArgumentParser("python -m fa_modules.doctor", description=__doc__)
    parser.add_argument("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(argv).device
    for name, value in describe_machine(device).items():
        print(f"{name:<13} {value}")
    for name, consequence in MISSING.items():
        print(f"This PyTorch has no {name}, so {consequence}.")
    print("\nChecking output and gradients against float64. New kernels take some seconds each to compile.\n")

    failures = on_kernels = 0
    for check in CHECKS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", fa_modules.FallbackWarning)  # the explanation says the same
                how, error = run_check(check, device)
            passed, details = error <= check.limit, f"error {error:.1e} (limit {check.limit:.1e})\n     {how}"
            on_kernels += how.backend == "flash"
        except Exception as problem:  # one broken kernel must not hide the other answers
            passed, details = False, f"{type(problem).__name__}: {problem}"
        failures += not passed
        print(f"{'ok' if passed else 'FAIL':<4} {check.workload.name}, {check.inputs}: {details}", flush=True)

    if failures:
        print(f'\n{failures} of {len(CHECKS)} checks failed. Please report this output, and use backend="reference".')
    elif on_kernels == len(CHECKS):
        print("\nThe kernels are right on this GPU.")
    else:
        print(f"\nResults are right, but {len(CHECKS) - on_kernels} of {len(CHECKS)} ran without the kernels.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
