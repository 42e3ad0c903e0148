"""What `explain` answers."""

from dataclasses import dataclass

import torch

from fa_modules.backends import fallback, flash
from fa_modules.backends.dispatch import Decision
from fa_modules.backends.fallback import fused
from fa_modules.backends.flash import operators
from fa_modules.core.problem import Inputs, Options
from fa_modules.reference import working_dtype

PRECISION_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
METHODS = {"plain": "plain PyTorch", "chunked": "plain PyTorch in chunks", "fused": "PyTorch's fused attention"}


@dataclass(frozen=True)
class Explanation:
    """How a call would run, and why."""

    backend: str  # "flash" (our kernels) or "reference" (PyTorch)
    forward: str  # under "flash", "portable" or "hopper"; under "reference", "plain", "chunked" or "fused"
    backward: str
    precision: str  # "auto", "fp16", "bf16", "fp32" or "fp64"
    out_dtype: torch.dtype
    reason: str
    refusals: tuple[str, ...] = ()  # why each faster family of kernels leaves a pass to the one that runs it

    def __str__(self) -> str:
        if self.backend == "reference":
            how = METHODS[self.forward]
        elif self.forward == self.backward:
            how = f"{self.forward} kernels"
        else:
            how = f"{self.forward} forward, {self.backward} backward"
        return f"{self.backend} ({how}), precision {self.precision}: {self.reason}"


def describe(inputs: Inputs, plan: Decision) -> Explanation:
    options = plan.options
    if plan.route == "kernels":
        precision = PRECISION_NAMES[inputs.q.dtype] if options.arithmetic == "native" else options.arithmetic
        problem = _as_kernels_take_it(inputs, options)
        families, refusals = operators.api().describe(*problem), operators.api().refusals(*problem)
        return Explanation("flash", families[0], families[1], precision, options.out_dtype, plan.reason, refusals)
    method = "plain" if plan.route == "reference" else fallback.method(inputs, options)
    dtype = fused.dtype_for(inputs, options) if method == "fused" else working_dtype(inputs)
    return Explanation("reference", method, method, PRECISION_NAMES[dtype], options.out_dtype, plan.reason)


def _as_kernels_take_it(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    if options.dropout_p == 1:  # see `run`
        options = options._replace(dropout_p=0.0)
    inputs, options, _ = flash.as_kernels_take_it(inputs, options)
    if options.dropout_p > 0:
        inputs = inputs._replace(seed=torch.empty(1, dtype=torch.int64, device=inputs.q.device))
    return inputs, options
