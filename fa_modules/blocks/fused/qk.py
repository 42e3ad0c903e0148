"""The qk norm and the rotary embedding of the self- and cross-attention blocks, as one stage."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fa_modules.blocks.fused.autograd import FusedStage
from fa_modules.blocks.fused.conditions import HALF, are_readable, kernels_may_run, only_computes
from fa_modules.blocks.fused.recomputation import stands_down_again
from fa_modules.blocks.rotary import rotate
from fa_modules.core.stages import MOST_TOKENS, WIDEST_HEAD, QueryKey
from fa_modules.core.torch_internals import is_plain

_FLOATS = (*HALF, torch.float32)


@stands_down_again
def normalize_and_rotate(
    q: Tensor, k: Tensor, norms: Sequence[Any], rotary_base: float, positions: Tensor | None, options: dict[str, Any]
) -> Sequence[Tensor] | None:
    """`norms` are those of q and k, or empty. A base of 0 turns nothing, and no positions mean 0, 1, 2, ..."""
    if not (_takes(q, options) and _takes(k, options)):
        return None
    if positions is not None:
        if (
            not is_plain(positions)
            or positions.requires_grad
            or positions.is_complex()
            or positions.dtype == torch.bool
        ):
            return None
        # The backward reads a copy, since a caller may advance its positions in place before that.
        positions = positions.expand(q.shape[:-2]).clone(memory_format=torch.contiguous_format)
    if not norms:
        return _stage(QueryKey(False, 0.0, float(rotary_base)), q, k, None, None, None, None, positions)

    centres = isinstance(norms[0], nn.LayerNorm)
    if not all(only_computes(norm, nn.LayerNorm if centres else nn.RMSNorm) for norm in norms):
        return None
    weights, biases = [norm.weight for norm in norms], [norm.bias if centres else None for norm in norms]
    fits = (
        norms[0].eps is not None
        and norms[0].eps == norms[1].eps
        and all(weight is not None and weight.shape == q.shape[-1:] for weight in weights)
        and all(bias is None or bias.shape == q.shape[-1:] for bias in biases)
        and are_readable([*weights, *biases], q, _FLOATS)
        # Wider weights would hand attention a wider q and k, of which another precision than the default makes use.
        and (weights[0].dtype == weights[1].dtype == q.dtype or (q.dtype in HALF and options["precision"] == "auto"))
    )
    if not fits:
        return None
    return _stage(QueryKey(centres, float(norms[0].eps), float(rotary_base)), q, k, *weights, *biases, positions)


def _takes(x: Tensor, options: dict[str, Any]) -> bool:
    heads, head_dim = x.shape[-2:]
    return (
        x.dtype in _FLOATS
        and kernels_may_run(x, x.dtype, options)
        and head_dim <= WIDEST_HEAD
        and head_dim % 2 == 0
        and 0 < x.numel() <= MOST_TOKENS * heads * head_dim
    )


def _plain_norm(settings: QueryKey, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x.float()
    if weight is None:
        return x
    if settings.centres:
        return F.layer_norm(x, x.shape[-1:], weight.float(), bias if bias is None else bias.float(), settings.eps)
    return F.rms_norm(x, x.shape[-1:], weight.float(), settings.eps)


def _plain(settings: QueryKey, q: Tensor, k: Tensor, *rest: Any) -> list[Tensor]:
    q_weight, k_weight, q_bias, k_bias, positions = rest
    results = _plain_norm(settings, q, q_weight, q_bias), _plain_norm(settings, k, k_weight, k_bias)
    if settings.rotary_base:
        results = rotate(*results, positions, settings.rotary_base)
    return [results[0].to(q.dtype), results[1].to(k.dtype)]


_stage = FusedStage("qk", QueryKey, _plain, operand_count=7)
