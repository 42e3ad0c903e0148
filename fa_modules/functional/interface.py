"""The attention functions: check, plan, run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fa_modules import reference
from fa_modules.backends import fallback, flash, stock
from fa_modules.backends.dispatch import Decision, known_plan, make_plan, plan_for
from fa_modules.backends.explanation import Explanation, describe
from fa_modules.core.checks import check_packing
from fa_modules.core.problem import Causal, Inputs, Options, Request, Window
from fa_modules.core.subclasses import has_dtensor
from fa_modules.core.torch_internals import is_compiling, is_plain_eager
from fa_modules.core.value_checks import checked_inputs
from fa_modules.functional import observers
from fa_modules.padding import Padding
from fa_modules.sparse_mask import SparseMask, with_sparse_mask

TENSOR_OPTIONS = ("key_mask", "query_mask", "mask", "bias", "alibi_slopes")
SETTINGS = tuple(name for name in Request._fields if name != "bottom_right")
ROUTES: dict[str, Callable[[Inputs, Options], tuple[Tensor, Tensor | None]]] = {
    "kernels": flash.attention,
    "fallback": fallback.attention,
    "reference": reference.attention,
    "stock": stock.attention,
}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_mask: Tensor | Padding | None = None,
    query_mask: Tensor | Padding | None = None,
    mask: Tensor | SparseMask | None = None,
    bias: Tensor | None = None,
    causal: Causal = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    precision: str = "auto",
    backend: str = "auto",
    deterministic: bool | None = None,
    validate: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Softmax attention over `[*batch, length, heads, head_dim]` tensors of any strides.

    In every mask, true or non-zero means "keep". A query that sees no key gives zeros and zero gradients.

    Args:
        q: The queries.
        k: The keys. With fewer heads than q, each is shared by a group of neighbouring query heads.
        v: The values, with k's length and heads, and any head dim.
        key_mask: `[*batch, k_len]` or a `Padding`. What it hides affects nothing, even if it is NaN.
        query_mask: `[*batch, q_len]` or a `Padding`. Hidden queries give zeros.
        mask: Bool, `[*batch, heads, q_len, k_len]`; any size may be 1. Or a `SparseMask`.
        bias: Added to the scores; shaped like a dense `mask`. The order is scale, softcap, bias, mask.
        causal: `True` for equal lengths, else `"top_left"` or `"bottom_right"`.
        scale: Multiplies the scores; `head_dim ** -0.5` by default.
        dropout_p: The share of weights to drop. It applies whenever it is above 0, in evaluation too.
        precision: `"auto"`, `"fp16"`, `"bf16"` or `"fp32"`: the kernels' arithmetic.
        backend: `"auto"`, `"flash"` (our kernels or an error), `"portable"` (the same without the Hopper kernels)
            or `"reference"`.
        deterministic: Bit-identical gradients. `None` follows `torch.use_deterministic_algorithms`.
        validate: Raise on wrong values in masks on a GPU too, where they otherwise give NaN. Waits for the GPU.
        window: `(left, right)`: how far a query sees, inclusive, with `None` for no bound.
        softcap: Turns each score into `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[*batch, heads]`. Adds `-slope * distance` to each score.
        return_lse: Also return each row's log-sum-exp, `[*batch, heads, q_len]`.

    Returns:
        `[*batch, q_len, heads, v_dim]`, or that and the log-sum-exp.
    """
    if isinstance(key_mask, Padding):
        key_mask = key_mask.mask
    if isinstance(query_mask, Padding):
        query_mask = query_mask.mask
    if isinstance(mask, SparseMask):
        inputs = with_sparse_mask(Inputs(q, k, v, bias, None, key_mask, query_mask, alibi_slopes), mask)
    else:
        inputs = Inputs(q, k, v, bias, mask, key_mask, query_mask, alibi_slopes)
    out, lse = run(
        inputs,
        Request(causal, scale, dropout_p, precision, backend, deterministic, validate, window, softcap, return_lse),
    )
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    """`attention` over sequences packed end to end, as `[tokens, heads, head_dim]`.

    Segment i of the queries, `cu_seqlens_q[i]:cu_seqlens_q[i + 1]`, sees segment i of the keys. Tokens outside
    every segment give zeros. `max_seqlen_q` and `max_seqlen_k` are hints that never change the result.
    The options are those of `attention`, without `key_mask`, `query_mask` and a `SparseMask`.
    """
    check_packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = run(*parse(q, k, v, options, cu_seqlens_q, cu_seqlens_k))
    return out if lse is None else (out, lse)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **options: Any,
) -> Explanation:
    """Which backend and precision `attention` would use, and why; with offsets, `varlen_attention`.

    It computes nothing and gives no warning, and raises where the call would raise for its shapes or settings.
    """
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        check_packing(cu_seqlens_q, cu_seqlens_k, options.pop("max_seqlen_q", None), options.pop("max_seqlen_k", None))
    inputs, request = parse(q, k, v, options, cu_seqlens_q, cu_seqlens_k)
    plan = make_plan(inputs, request)
    return describe(normalized(inputs), plan)


def run(inputs: Inputs, request: Request) -> tuple[Tensor, Tensor | None]:
    """The one path that every attention call takes. Returns the output, and the log-sum-exp if asked for."""
    plan = known_plan(inputs, request)
    if plan is None:
        if has_dtensor(inputs):
            from fa_modules.functional.sharded import run_on_shards

            return run_on_shards(run, inputs, request)
        plan = plan_for(inputs, request)
    if plan.layout_key is not None and is_plain_eager():
        out, lse = flash.run_directly(inputs, plan.options, plan.layout_key)
    else:
        inputs = normalized(checked_inputs(inputs) if plan.reads_values else inputs)
        out, lse = _follow(plan, inputs)
    if not is_compiling() and observers.active:
        for observer in tuple(observers.active):
            observer(observers.FinishedCall(inputs, request, plan, out, lse))
    return out, lse


def _follow(plan: Decision, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    if plan.options.dropout_p == 1:  # the same result, with nothing to divide by zero
        return ROUTES[plan.route](inputs._replace(v=inputs.v * 0), plan.options._replace(dropout_p=0.0))
    return ROUTES[plan.route](inputs, plan.options)


def parse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Inputs, Request]:
    """Sort the keyword arguments of `attention` into tensors and settings."""
    tensors, settings = {}, {}
    for name, value in options.items():
        if name in SETTINGS:
            settings[name] = value
        elif name not in TENSOR_OPTIONS:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(TENSOR_OPTIONS + SETTINGS)}")
        elif name in ("key_mask", "query_mask") and value is not None:
            if cu_seqlens_q is not None:
                raise TypeError(f"a packed call takes no {name}, since cu_seqlens says which tokens count")
            tensors[name] = value.mask if isinstance(value, Padding) else value
        else:
            tensors[name] = value
    inputs = Inputs(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **tensors)
    if isinstance(mask := options.get("mask"), SparseMask):
        inputs = with_sparse_mask(inputs, mask)
    return inputs, Request(**settings)


def normalized(inputs: Inputs) -> Inputs:
    """Give ALiBi's slopes their full rank, as every backend expects."""
    slopes = inputs.alibi_slopes
    if slopes is None or slopes.ndim > 1:
        return inputs
    batch_dims = inputs.q.ndim - 3 if inputs.cu_seqlens_q is None else 1
    return inputs._replace(alibi_slopes=slopes[(None,) * batch_dims])
