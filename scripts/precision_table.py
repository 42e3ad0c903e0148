"""Prints the error of dq under each precision, for docs/precision.md: `python -m scripts.precision_table`."""

from functools import partial

import torch

import fa_modules
from fa_modules.reporting.markdown import format_table
from scripts.device import DEVICE
from tests.support.oracle import exact_attention, relative_error

SHAPE = (1, 512, 1, 64)
INPUTS = {
    "unit Gaussian": lambda q, k, v, grad: (q, k, v, grad),
    "incoming gradient × 1e-7": lambda q, k, v, grad: (q, k, v, grad * 1e-7),
    "v × 1e6": lambda q, k, v, grad: (q, k, v * 1e6, grad),
    "q, k × 3": lambda q, k, v, grad: (q * 3, k * 3, v, grad),
    "q, k × 10": lambda q, k, v, grad: (q * 10, k * 10, v, grad),
    "k, v + 20": lambda q, k, v, grad: (q, k + 20, v + 20, grad),
    "uniform in [0, 100)": lambda q, k, v, grad: (*(100 * torch.special.ndtr(x) for x in (q, k, v)), grad),
}
flash = partial(fa_modules.attention, backend="flash")
METHODS = {
    "Plain fp16 cast": lambda q, k, v: flash(q.half(), k.half(), v.half()).float(),
    **{f'`"{precision}"`': partial(flash, precision=precision) for precision in ("bf16", "fp16", "auto", "fp32")},
    "Plain PyTorch, fp32": partial(exact_attention, dtype=torch.float32),
}


def query_gradient(attend, q, k, v, grad):
    q = q.detach().requires_grad_()
    return torch.autograd.grad(attend(q, k, v), q, grad)[0]


def main():
    normal = torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    rows = []
    for name, transform in INPUTS.items():
        inputs = transform(*normal)
        exact = query_gradient(exact_attention, *(x.double() for x in inputs))
        rows.append([name, *(f"{relative_error(query_gradient(f, *inputs), exact):.1e}" for f in METHODS.values())])
    print(format_table(["Input", *METHODS], rows))


if __name__ == "__main__":
    main()
