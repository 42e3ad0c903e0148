"""The MSA and triangle blocks in three stages: the norm with the projections, attention, and the gated output."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fa_modules.backends.flash.eager import hand_over_keys
from fa_modules.blocks.fused.autograd import FusedStage
from fa_modules.blocks.fused.conditions import HALF, are_readable, kernels_may_run, only_computes
from fa_modules.blocks.fused.recomputation import stands_down_again
from fa_modules.blocks.gated import shared_bias, without_poison
from fa_modules.core.stages import CHANNEL_STEP, MOST_BIAS_HEADS, MOST_CHANNELS, MOST_TOKENS, Gate, Projection
from fa_modules.core.torch_internals import (
    autocast_dtype,
    checkpoint_record,
    is_compiling,
    is_plain,
    needs_gradient,
    saved_tensors_pack_hook,
)
from fa_modules.functional import attention, observers

_NO_LAYER = (None, None)


@stands_down_again
def pair_bias(
    norm: Any, layer: Any, z: Tensor, mask: Tensor | None, options: dict[str, Any], transposed: bool
) -> Tensor | None:
    """`layer(norm(z))` as `[*batch, 1, heads, query, key]`."""
    dtype = _compute_dtype(z, mask, options)
    parameters = dtype and _parameters(z, dtype, norm, [layer])
    if not (dtype and parameters and _is_bias_weight(parameters[2], z)):
        return None
    z = _safe_to_keep(z, mask, parameters)
    if mask is not None:  # a batch size of either may be 1
        z = z.expand(*torch.broadcast_shapes(z.shape[:-1], mask.shape), -1)
    settings = Projection(float(norm.eps), 1, transposed, dtype)
    return _project(settings, z, *parameters[:2], *_NO_LAYER * 4, *parameters[2:], mask)[0]


@stands_down_again
def attend(
    norm: Any,
    layers: Any,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | nn.Module | None,
    options: dict[str, Any],
    down_columns: bool,
) -> Tensor | None:
    """Gated attention over `norm(x)`. `bias` may be the layer that projects one from that."""
    dtype = _compute_dtype(x, mask, options)
    if dtype is None:
        return None
    bias_layers = [bias] if isinstance(bias, nn.Module) else []
    linears = [layers.linear_o, layers.linear_q, layers.linear_k, layers.linear_v, layers.linear_g, *bias_layers]
    parameters = _parameters(x, dtype, norm, linears)
    if parameters is None or not _are_attention_weights(parameters[2:12:2], x, layers.c_hidden):
        return None
    if bias_layers and not _is_bias_weight(parameters[12], x):
        return None

    of_norm, of_output, of_projections = parameters[:2], parameters[2:4], [*parameters[4:], *_NO_LAYER][:10]
    settings = Projection(float(norm.eps), layers.c_hidden, down_columns, dtype)
    q, k, v, gate, *own_bias = _project(settings, _safe_to_keep(x, mask, parameters), *of_norm, *of_projections, mask)
    key_mask = mask.mT if mask is not None and down_columns else mask
    attended = attention(q, k, v, key_mask=key_mask, bias=own_bias[0] if own_bias else bias, **options)  # type: ignore[arg-type]
    del q, k, v  # without a backward, nothing else holds them
    if not _may_be_watched():
        hand_over_keys(attended)
    return _gate(Gate(down_columns), attended, gate, *of_output, None)[0]


def _may_be_watched() -> bool:
    """Whether anything but autograd may hold what an attention call was given."""
    if is_compiling() or observers.active:
        return True
    hook = saved_tensors_pack_hook()
    return hook is not None and checkpoint_record(hook) is None


def _safe_to_keep(x: Tensor, mask: Tensor | None, parameters: Sequence[Any]) -> Tensor:
    """The backward reads `x`. Where the layers would keep a copy instead, a caller may write `x += block(x)`."""
    layers_copy = mask is not None or (x.dtype != torch.float32 and autocast_dtype(x.device) is not None)
    return x.clone() if layers_copy and needs_gradient(x, *parameters) else x


def _compute_dtype(x: Tensor, mask: Tensor | None, options: dict[str, Any]) -> torch.dtype | None:
    """The half dtype in which the layers would multiply, if the kernels take such an input."""
    dtype, channels = autocast_dtype(x.device) or x.dtype, x.shape[-1]
    fits = (
        dtype in HALF
        and x.dtype in (dtype, torch.float32)
        and kernels_may_run(x, dtype, options)
        and (mask is None or (is_plain(mask) and not mask.is_complex()))
        and channels <= MOST_CHANNELS
        and channels % CHANNEL_STEP == 0
        and 0 < x.numel() <= MOST_TOKENS * channels
    )
    return dtype if fits else None


def _parameters(x: Tensor, dtype: torch.dtype, norm: Any, linears: Sequence[Any]) -> list[Any] | None:
    """The weight and the bias of each layer in turn, if those say all that it does."""
    if not (only_computes(norm, nn.LayerNorm) and all(only_computes(layer, nn.Linear) for layer in linears)):
        return None
    parameters = [parameter for layer in (norm, *linears) for parameter in (layer.weight, layer.bias)]
    dtypes = (dtype,) if autocast_dtype(x.device) is None else (dtype, torch.float32)
    if not are_readable(parameters, x, dtypes):
        return None
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        if weight is None or (bias is not None and bias.shape != weight.shape[:1]):
            return None
    return parameters if parameters[0].shape == x.shape[-1:] else None


def _are_attention_weights(weights: Sequence[Tensor], x: Tensor, head_dim: int) -> bool:
    """The output's weight comes first."""
    features, channels = weights[0].shape[-1], x.shape[-1]
    shapes = [(channels, features), *[(features, channels)] * 4]
    return features % CHANNEL_STEP == 0 and features % head_dim == 0 and [y.shape for y in weights] == shapes


def _is_bias_weight(weight: Tensor, x: Tensor) -> bool:
    return weight.shape[1:] == x.shape[-1:] and 0 < weight.shape[0] <= MOST_BIAS_HEADS


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))


def _plain_projection(settings: Projection, x: Tensor, scale: Tensor, shift: Tensor | None, *rest: Any) -> list[Tensor]:
    *wide, bias_weight, bias_bias, mask = rest
    x = without_poison(x, mask).float()
    x = F.layer_norm(x, x.shape[-1:], scale.float(), shift if shift is None else shift.float(), settings.eps)
    x = (x.transpose(-2, -3) if settings.transposed else x).to(settings.dtype)
    layers = [layer for layer in zip(wide[::2], wide[1::2], strict=True) if layer[0] is not None]
    outputs = [_linear(x, *layer).unflatten(-1, (-1, settings.head_dim)) for layer in layers]
    return outputs if bias_weight is None else [*outputs, shared_bias(_linear(x, bias_weight, bias_bias))]


def _plain_gate(
    settings: Gate, attended: Tensor, gate: Tensor, weight: Tensor, bias: Tensor | None, _: None
) -> list[Tensor]:
    out = _linear((gate.sigmoid() * attended).flatten(-2), weight, bias)
    return [out.transpose(-2, -3) if settings.transposed else out]


# x; the weight and bias of the norm, of q, k, v and the gate, and of the pair bias; the mask.
_project = FusedStage("projection", Projection, _plain_projection, operand_count=14, saved_count=2)
_gate = FusedStage("gate", Gate, _plain_gate, operand_count=5)
