"""On a CPU it is quicker to look at values than to select among them, so harmless padding needs no clearing."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fa_modules import reference
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.torch_internals import is_free_to_read, is_transformed

HARMLESS = 1e9  # no product with a query or an incoming gradient overflows


def reference_attention(
    inputs: Inputs, options: Options, rows: reference.Rows | None = None, dropout_keep: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`reference.attention`, with the key mask added to the bias where that gives the same result."""
    if inputs.key_mask is None or options.return_lse or not has_harmless_values(inputs):
        return reference.attention(inputs, options, rows, dropout_keep)

    def attend(keep: Tensor) -> Tensor:
        bias = key_bias(keep) if inputs.bias is None else key_bias(keep) + inputs.bias
        return reference.attention(inputs._replace(key_mask=None, bias=bias), options, rows, dropout_keep)[0]

    return with_empty_samples_zeroed(attend, inputs.key_mask), None


def key_bias(keep: Tensor) -> Tensor:
    return torch.where(keep, 0.0, -math.inf)[..., None, None, :]


def with_empty_samples_zeroed(attend: Callable[[Tensor], Tensor], key_mask: Tensor) -> Tensor:
    """`attend` gets a bool mask that leaves each sample a key: one without any attends to all, and is then zeroed."""
    keep = key_mask.bool()
    has_keys = keep.any(-1, keepdim=True)
    out = attend(keep | ~has_keys)
    return out if has_keys.all() else out * has_keys[..., None, None]


def cleared(x: Tensor, keep: Tensor | None) -> Tensor:
    """Hidden tokens of ordinary size may stay, since they get a weight of zero."""
    return x if keep is None or _is_harmless(x) else reference.clear(x, keep)


def is_within(x: Tensor, limit: float) -> bool:
    """False for NaN. Two reductions take less time than `abs` and one."""
    values = x.detach() if x.requires_grad else x
    return values.amax().item() <= limit and values.amin().item() >= -limit


def _is_harmless(x: Tensor) -> bool:
    return is_free_to_read(x) and x.numel() > 0 and is_within(x, HARMLESS)


def has_harmless_values(inputs: Inputs) -> bool:
    """False wherever they can't be read for free."""
    operands = (inputs.key_mask, inputs.q, inputs.k, inputs.v, inputs.bias)
    return not is_transformed() and all(x is None or _is_harmless(x) for x in operands)
