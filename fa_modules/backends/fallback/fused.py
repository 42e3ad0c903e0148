"""PyTorch's fused attention, for the calls in which it can be made to keep our rules."""

import math
from typing import Any

import torch
from torch import Tensor

from fa_modules import reference
from fa_modules.backends.chunked import ChunkedAttention
from fa_modules.backends.derivatives import pull_back
from fa_modules.backends.shortcuts import cleared, is_within
from fa_modules.core.problem import UNBOUNDED, Inputs, Options, implements
from fa_modules.core.torch_internals import (
    cpu_flash_attention,
    direct_apply,
    is_compiling,
    is_free_to_read,
    is_transformed,
    needs_gradient,
    run_while_compiling,
    without_autocast,
)

ACCEPTS = frozenset(
    {"bias", "mask", "sparse_mask", "key_mask", "query_mask", "window_left", "window_right", "bottom_right"}
    | {"dropout_p", "seed", "deterministic", "portable"}
)
MAX_MERGED_MASK = 2**24  # entries; masks are merged into one only while that is small, or no larger than one of them
MAX_LSE = 1024.0  # PyTorch's backward rebuilds the weights from this fp32 number, which blurs them as it grows
MAX_CUDA_GRID = 65535
CPU_VECTOR_LANES = 16
ARITHMETIC_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def supports(inputs: Inputs, options: Options) -> bool:
    q, _, v = inputs[:3]
    if not implements(ACCEPTS, inputs, options):
        return False
    if q.numel() == 0 or v.numel() == 0 or is_transformed() or needs_gradient(inputs.bias):
        return False
    if options.scale <= 0:  # PyTorch scales its causal mask's -inf too
        return False
    if options.dropout_p > 0 and inputs.bias is not None:
        return False  # a checkpoint's two passes differ in `needs_gradient`, but must draw the same mask
    return _has_fused_kernel(inputs, options) and _merged_mask_is_small(inputs, options)


def dtype_for(inputs: Inputs, options: Options) -> torch.dtype:
    """Half precision only where the result is half anyway, and the caller asked for nothing else."""
    if options.arithmetic == "native":
        return inputs.q.dtype
    if ARITHMETIC_DTYPES.get(options.arithmetic) == options.out_dtype:
        return options.out_dtype
    return reference.working_dtype(inputs)


def attention(inputs: Inputs, options: Options) -> Tensor | None:
    """The output, or None if the scores turn out to be ones that PyTorch gets wrong."""
    dtype = dtype_for(inputs, options)
    query_keep, key_keep = reference.kept_tokens(inputs)
    is_causal = _passes_causal_flag(inputs, options)
    bias = _merged_mask(inputs, options, key_keep, is_causal)
    differentiated = needs_gradient(inputs.q, inputs.k, inputs.v)
    out_keep = None if query_keep is None else query_keep[..., None]
    if bias is not None and not is_free_to_read(bias):
        may_be_large = inputs.bias is not None and (differentiated or not bias.is_cpu)
        bias, has_keys = _without_extreme_rows(bias.to(reference.working_dtype(inputs)), subtract_max=may_be_large)
        out_keep = reference.all_of([out_keep, has_keys.mT])

    q = _as_fused(cleared(inputs.q, query_keep), dtype)
    k, v = (_as_fused(cleared(x, key_keep), dtype) for x in (inputs.k, inputs.v))
    if bias is not None:
        bias = _with_one_batch_dim(bias, inputs.q.shape[:-3])
        bias = _as_dtype(bias, reference.working_dtype(inputs) if q.is_cpu else dtype)
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    twice = differentiated and options.dropout_p == 0 and not is_compiling()
    operands: tuple[Tensor, Tensor, Tensor] = (
        _first_order_only(q, k, v) if twice and q.is_cuda and dtype.itemsize == 2 else (q, k, v)
    )
    with without_autocast(q.device):
        out = (_call_on_cpu if q.is_cpu else _call_on_gpu)(*operands, bias, is_causal, options)
    if out is None:
        return None
    if twice:
        out = _twice_differentiable(out, q, k, v, bias, is_causal, options.scale)

    out = out.transpose(1, 2)
    if inputs.q.ndim != 4:
        out = out.reshape(*inputs.q.shape[:-1], -1)
    if out_keep is not None:
        out = torch.where(out_keep[..., None], out, 0)
    poison = reference.poison_of_wrong_values(inputs, dtype) if not q.is_cpu else None  # a CPU has raised already
    if poison is not None:
        out = out * poison[..., None, None, None]
    return _as_dtype(out, options.out_dtype).contiguous()


def _has_fused_kernel(inputs: Inputs, options: Options) -> bool:
    """Where this is false, PyTorch would hold the whole score matrix."""
    q, _, v = inputs[:3]
    if q.is_cpu:
        return cpu_flash_attention is not None and options.dropout_p == 0 and q.shape[-1] == v.shape[-1]
    if not q.is_cuda:
        return not q.is_meta and not needs_gradient(*inputs[:3]) and options.dropout_p == 0
    dtype = dtype_for(inputs, options)
    if dtype == torch.float64 or (dtype == torch.bfloat16 and not _has_bf16(q.device)):
        return False
    fits_grid = max(math.prod(q.shape[:-3]), q.shape[-2]) <= MAX_CUDA_GRID
    return fits_grid and q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0 and not options.deterministic


@run_while_compiling
def _has_bf16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _passes_causal_flag(inputs: Inputs, options: Options) -> bool:
    """Whether PyTorch's own causal mask, which skips tiles, can stand for our window."""
    if options.window_right != 0 or options.window_left != UNBOUNDED or inputs.bias is not None:
        return False
    if options.bottom_right and inputs.q.shape[-3] != inputs.k.shape[-3]:
        return False
    return inputs.q.is_cpu or (inputs.mask is None and inputs.sparse_mask is None and inputs.key_mask is None)


def _merged_mask_is_small(inputs: Inputs, options: Options) -> bool:
    has_band = (options.window_left, options.window_right) != (UNBOUNDED, UNBOUNDED)
    has_band = has_band and not _passes_causal_flag(inputs, options)
    if not has_band and inputs.bias is None and inputs.mask is None and inputs.sparse_mask is None:
        return True
    shapes = [tuple(x.shape) for x in (inputs.bias, inputs.mask) if x is not None]
    *batch, q_len, _, _ = inputs.q.shape
    k_len = inputs.k.shape[-3]
    if inputs.key_mask is not None:
        shapes.append((*inputs.key_mask.shape[:-1], 1, 1, k_len))
    allowed = MAX_MERGED_MASK
    for shape in shapes:
        allowed = max(allowed, math.prod(shape))
    if inputs.query_mask is not None and inputs.bias is not None and inputs.bias.shape[-2] != 1:
        shapes.append((*inputs.query_mask.shape[:-1], 1, q_len, 1))
    if inputs.sparse_mask is not None:
        shapes.append((*inputs.sparse_mask.shape[:-2], q_len, k_len))
    if has_band:
        shapes.append((1, q_len, k_len))
    samples = math.prod(batch) if any(math.prod(shape[:-3]) != 1 for shape in shapes) else 1
    heads, rows = (max([shape[dim] for shape in shapes]) for dim in (-3, -2))
    return samples * heads * rows * k_len <= allowed


def _merged_mask(inputs: Inputs, options: Options, key_keep: Tensor | None, is_causal: bool) -> Tensor | None:
    """Everything that hides or shifts a score, as one additive `[*batch, heads, q_len, k_len]` with some sizes 1."""
    band = None if is_causal else reference.band(inputs, options)
    keep = reference.all_of(
        [
            reference.dense_mask(inputs),
            None if key_keep is None else key_keep[..., None, None, :],
            None if band is None else band[(None,) * (inputs.q.ndim - 2)],
        ]
    )
    bias = inputs.bias
    if bias is not None and inputs.query_mask is not None:
        bias = bias if bias.shape[-2] == 1 else torch.where(inputs.query_mask.bool()[..., None, :, None], bias, 0)
    if keep is None:
        return bias
    return torch.where(keep, 0.0 if bias is None else bias, -math.inf)


def _without_extreme_rows(bias: Tensor, subtract_max: bool) -> tuple[Tensor, Tensor]:
    """Where we may not read the bias: one with the same softmax but no huge or empty row, and which rows see a key."""
    row_max = bias.amax(-1, keepdim=True)
    has_keys = row_max != -math.inf
    return torch.where(has_keys, bias - row_max if subtract_max else bias, 0), has_keys.squeeze(-1)


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` is slow even when it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def _as_fused(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = _as_dtype(x, dtype)
    if x.ndim != 4:
        x = x.reshape(-1, *x.shape[-3:])
    if x.stride(-1) != 1 or (x.is_cuda and not _is_aligned(x)):
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)


def _is_aligned(x: Tensor) -> bool:
    """PyTorch's GPU kernels load 16 bytes at a time, and fail on rows that start elsewhere."""
    offset = 0 if is_compiling() else x.storage_offset()  # the compiler does not say
    return all(step % 8 == 0 for step in (offset, *x.stride()[:-1]))


def _with_one_batch_dim(bias: Tensor, batch: torch.Size) -> Tensor:
    if bias.ndim == 4:
        return bias
    if math.prod(bias.shape[:-3]) != 1:
        bias = bias.expand(*batch, -1, -1, -1)
    return bias.reshape(-1, *bias.shape[-3:])


def _call_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, options: Options
) -> Tensor | None:
    """The public function hides the log-sum-exp, and may refuse a mask beside the causal flag."""
    # With few keys and no mask, the kernel takes a row of NaN scores for an empty one: zeros, and a log-sum-exp of 0.
    may_look = is_free_to_read(q)
    if bias is None and not may_look:
        bias = q.new_zeros(1, 1, 1, k.shape[2])
    out, lse = cpu_flash_attention(q, k, v, 0.0, is_causal, attn_mask=bias, scale=options.scale)
    if not may_look:
        return out
    if bias is None and k.shape[2] < CPU_VECTOR_LANES and not lse.all():
        return None
    return None if out.requires_grad and not is_within(lse, MAX_LSE) else out


def _call_on_gpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, options: Options) -> Tensor:
    if bias is not None:
        bias = bias.expand(-1, -1, -1, k.shape[2]).contiguous()
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, bias, options.dropout_p, is_causal, scale=options.scale
    )


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes PyTorch's result through. Its backward has no derivative, so `create_graph` takes the reference's."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool, scale: float
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.settings = is_causal, scale
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not torch.is_grad_enabled() and not is_transformed():
            if is_compiling():  # compiled autograd can't add None to the gradients that PyTorch's backward gives
                return grad, *map(torch.zeros_like, ctx.saved_tensors[:3]), None, None, None
            return grad, *[None] * 6
        *qkv, bias = ctx.saved_tensors
        is_causal, scale = ctx.settings
        inputs = Inputs(*(x.transpose(1, 2) for x in qkv))._replace(bias=bias)
        program = ChunkedAttention(
            inputs, Options(scale, "fp32", grad.dtype, window_right=0 if is_causal else UNBOUNDED)
        )
        grads = pull_back(program, inputs, ctx.needs_input_grad[1:4], [grad.transpose(1, 2)])
        return None, *(x if x is None else x.transpose(1, 2) for x in grads[:3]), None, None, None


class _FirstOrderOnly(torch.autograd.Function):
    """cuDNN's backward runs even when it is given no gradient, and its zeros have no derivative. This drops them."""

    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in qkv)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * 3 if torch.is_grad_enabled() or is_transformed() else grads


_twice_differentiable = direct_apply(_TwiceDifferentiable)
_first_order_only = direct_apply(_FirstOrderOnly)
