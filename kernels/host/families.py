"""Each pass of a call, on the kernel family that suits it."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from fa_modules.core.problem import Inputs

from ..arguments import Call
from ..hopper.balance import best_stretches
from ..hopper.choice import choose
from ..hopper.tiles import KEY_TILE, ROWS, Pass, smaller
from ..parts.scales import Gradient
from ..plan import SPARE_SEGMENTS, Plan
from ..portable import family as portable
from ..runtime.buffers import Buffer
from ..wide import family as wide

_LEAST_STRETCH = 512  # queries; below this, filling the pipeline costs more than the split gains
_failed: set[tuple[Any, ...]] = set()  # passes, variants and tiles that this Triton could not build


def hopper_tile(kind: Pass, plan: Plan, inputs: Inputs) -> Any | None:
    """The tile with which the pass runs on the Hopper kernels, or None if it doesn't."""
    tile = choose(kind, plan, inputs)
    return None if (kind, plan.variant, tile) in _failed else tile


def _on_hopper(kind: Pass, plan: Plan, inputs: Inputs, *arguments: Any) -> bool:
    """Launch the pass for `plan.variant` on the Hopper kernels, if they take it."""
    chosen = tile = hopper_tile(kind, plan, inputs)
    while tile is not None:
        try:
            with plan.script.all_or_nothing():
                getattr(_hopper_launchers(), kind)(plan, tile, *arguments)
            return True
        except OutOfResources:
            tile = smaller(tile)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # Gluon is experimental, and a new Triton may break it in any way
            _warn_of_first_failure(error)
            _failed.add((kind, plan.variant, chosen))
            break
    return False


def _warn_of_first_failure(error: Exception) -> None:
    if not _failed:
        cause = f"{type(error).__name__}: {str(error).strip()[-200:]}"
        message = f"A Hopper kernel can't be built by Triton {triton.__version__}, so a portable one runs ({cause})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _hopper_launchers() -> ModuleType:
    return importlib.import_module("..hopper.launch", __package__)


def forward(plan: Plan, inputs: Inputs, call: Call, out: Buffer, lse: Buffer | None) -> None:
    done = _on_hopper("forward", plan, inputs, call, out, lse)
    for variant in plan.variants[done:]:
        portable.forward(plan, variant, call, out, lse)


def _query_stretches(plan: Plan, inputs: Inputs) -> int:
    """Short keys make too few tiles to fill the GPU, so their gradients are summed over stretches of the queries."""
    if not plan.short_keys or wide.serves(plan):
        return 1
    queries = plan.q_len * plan.batches // plan.samples
    most = max(1, queries // _LEAST_STRETCH)
    tile = hopper_tile("backward", plan, inputs)
    if tile is None:
        return max(1, min(8 * plan.gpu.processors // plan.tile_count(plan.k_len, 64), most))
    if tile.resident:
        return 1
    if plan.variant.key_mask or plan.variant.packed:  # padding may leave each head no more than its first tile
        items = plan.heads * (plan.samples - SPARE_SEGMENTS * plan.variant.packed)
    else:
        items = plan.tile_count(plan.k_len, KEY_TILE)
    return best_stretches(plan, items, queries // ROWS, most)


def _key_grad(plan: Plan, like: Any, stretches: int) -> Buffer:
    if stretches == 1 and plan.heads == plan.kv_heads:
        return plan.script.result(like.shape, like.dtype)
    shape = (stretches, *like.shape[:-1], plan.heads // plan.kv_heads, like.shape[-1])
    return plan.script.result(shape, torch.float32)


def backward(plan: Plan, inputs: Inputs, call: Call, gradient: Gradient, out: Buffer) -> None:
    """The results are dq, dk and dv. Also fills `gradient.delta`.

    Where dk and dv have yet to be summed, they are fp32 `[stretches, *batch, k_len, kv_heads, group, dim]`.
    """
    stretches = _query_stretches(plan, inputs)
    grad_q = plan.script.result(inputs.q.shape, inputs.q.dtype)
    grad_k, grad_v = _key_grad(plan, inputs.k, stretches), _key_grad(plan, inputs.v, stretches)
    if wide.serves(plan):
        wide.backward(plan, call, gradient, out, (grad_q, grad_k, grad_v))
        return
    done = _on_hopper("backward", plan, inputs, call, gradient, out, (grad_q, grad_k, grad_v), stretches)
    for variant in plan.variants[done:]:
        portable.query_grad(plan, variant, call, gradient, out, grad_q)
        portable.key_grad(plan, variant, call, gradient, grad_k, grad_v, stretches)


def bias_grad(plan: Plan, inputs: Inputs, call: Call, gradient: Gradient, grad_bias: Buffer) -> None:
    """Adds to `grad_bias`, which is fp32."""
    done = _on_hopper("bias_grad", plan, inputs, call, gradient, grad_bias)
    for variant in plan.variants[done:]:
        portable.bias_grad(plan, variant, call, gradient, grad_bias)
