"""Repeats one captured call: as it ran, in float64, and behind a plain fp16 cast."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fa_modules import reference
from fa_modules.auditing.capture import CapturedCall
from fa_modules.auditing.report import LayerAudit
from fa_modules.backends import fallback
from fa_modules.backends.chunked import block_scores, count_scores, cut
from fa_modules.backends.explanation import describe
from fa_modules.backends.flash.usage import track_precision
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.torch_internals import without_autocast
from fa_modules.functional.interface import ROUTES
from fa_modules.reporting.accuracy import relative_error

LIMIT, BF16_LIMIT = 5e-3, 3e-2  # what "auto" promises; and about the same in the roundings of bf16
PYTORCH_FACTOR = 4  # an error within this multiple of plain fp32's is the problem's own, not the kernels'
CANCELLED = 1e-9  # of its natural size: a result that is zero but for float64's rounding

Results = dict[str, Tensor]
Attention = Callable[[Inputs, Options], tuple[Tensor, Tensor | None]]


def audit_layer(call: CapturedCall) -> LayerAudit:
    options = call.plan.options._replace(dropout_p=0.0, return_lse=False)
    inputs, how = call.inputs._replace(seed=None), describe(call.inputs, call.plan)

    def plain(dtype: torch.dtype, rounding: torch.dtype | None = None) -> Results:
        def cast(x: Tensor) -> Tensor:
            return x.to(rounding or dtype).to(dtype)

        widened = inputs._replace(q=cast(inputs.q), k=cast(inputs.k), v=cast(inputs.v))
        grad_out = None if call.grad_out is None else cast(call.grad_out)
        results = _differentiate(fallback.attention, widened, options._replace(out_dtype=dtype), grad_out)
        return {name: cast(x) for name, x in results.items()}

    with without_autocast(inputs.q.device):
        exact = plain(torch.float64)
        errors_of = functools.partial(_errors, exact, _natural_sizes(inputs, options, call.grad_out))
        with track_precision() as usage:
            errors = errors_of(_differentiate(ROUTES[call.plan.route], inputs, options, call.grad_out))
        dtypes = options.out_dtype, inputs.q.dtype, inputs.k.dtype, inputs.v.dtype
        limit = BF16_LIMIT if how.precision == "bf16" or torch.bfloat16 in dtypes else LIMIT
        ok = max(errors.values()) <= limit
        if not ok and math.inf not in errors.values():
            fp32_errors = errors_of(plain(torch.float32))
            ok = all(error <= max(limit, PYTORCH_FACTOR * fp32_errors[name]) for name, error in errors.items())
        always_split = how.backend == "flash" and how.precision == "fp32"
        return LayerAudit(
            name=call.name,
            backend=how.backend,
            precision=how.precision,
            heads=usage.heads or math.prod(inputs.q.shape[:-3]) * inputs.q.shape[-2],
            split_share=usage.split_heads / usage.heads if usage.heads else float(always_split),
            largest_score=_largest_score(inputs, options),
            errors=errors,
            plain_cast_errors=errors_of(plain(torch.float64, rounding=torch.float16)),
            ok=ok,
        )


@torch.enable_grad()
def _differentiate(attention: Attention, inputs: Inputs, options: Options, grad_out: Tensor | None) -> Results:
    q, k, v = (x.detach().requires_grad_(grad_out is not None) for x in (inputs.q, inputs.k, inputs.v))
    out = attention(inputs._replace(q=q, k=k, v=v), options)[0]
    gradients = () if grad_out is None else torch.autograd.grad(out, (q, k, v), grad_out)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=False))


def _natural_sizes(inputs: Inputs, options: Options, grad_out: Tensor | None) -> dict[str, float]:
    """How large dq and dk would be if nothing cancelled. With a single key, or one-hot weights, all of it does."""
    if grad_out is None:
        return {}
    query_keep, key_keep = reference.kept_tokens(inputs)

    def rms(x: Tensor, keep: Tensor | None) -> float:
        return reference.clear(x, keep).double().square().mean().sqrt().item()

    scores = rms(grad_out, query_keep) * grad_out.numel() ** 0.5 * rms(inputs.v, key_keep)
    factor = scores * abs(options.scale) * inputs.q.shape[-1] ** 0.5
    return {"dq": factor * rms(inputs.k, key_keep), "dk": factor * rms(inputs.q, query_keep)}


def _errors(exact: Results, natural_sizes: dict[str, float], results: Results) -> dict[str, float]:
    cancelled = {name: size for name, size in natural_sizes.items() if exact[name].norm() < CANCELLED * size}
    return {name: relative_error(x, exact[name], cancelled.get(name)) for name, x in results.items()}


def _largest_score(inputs: Inputs, options: Options) -> float:
    """The largest |scale · q·k| that a query sees, before any softcap or bias."""
    q_len, device = inputs.q.shape[-3], inputs.q.device
    inputs, options = inputs._replace(bias=None, alibi_slopes=None), options._replace(softcap=0.0)
    largest = torch.zeros((), device=device)
    for rows in cut(q_len, max(1, block_scores(device) * q_len // count_scores(inputs))):
        part = inputs._replace(
            q=inputs.q[..., rows, :, :],
            mask=inputs.mask if inputs.mask is None or inputs.mask.shape[-2] == 1 else inputs.mask[..., rows, :],
            query_mask=None if inputs.query_mask is None else inputs.query_mask[..., rows],
        )
        positions = torch.arange(rows.start, rows.stop, device=device)
        scores = reference.scores(part, options, reference.Rows(positions, q_len))
        largest = torch.maximum(largest, scores.masked_fill(scores == -math.inf, 0).abs().max())
    return largest.item()
