"""Connects a checked call to the kernels. Importing it needs no Triton."""

import torch
from torch import Tensor

from fa_modules.backends.chunked import draw_seed
from fa_modules.backends.flash import eager, operators, transforms
from fa_modules.backends.flash.folding import Folding, without_repeats
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.schema import flatten
from fa_modules.core.torch_internals import in_memory, is_compiling, is_transformed, needs_gradient


def attention(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    out_dtype, compiling = options.out_dtype, is_compiling()
    if not compiling:
        inputs = Inputs._make([x if x is None else in_memory(x) for x in inputs])
    inputs, options, folding = as_kernels_take_it(inputs, options)
    if options.dropout_p > 0 and inputs.seed is None:
        inputs = inputs._replace(seed=draw_seed(inputs.q.device))
    if is_transformed():
        out, lse = _transformable(inputs, options)
    elif needs_gradient(inputs.q, inputs.k, inputs.v, inputs.bias) and not compiling:
        out, lse = eager.attention(inputs, options)
    else:
        out, lse, _ = operators.forward(inputs, options)  # under compile an operator, with its own backward
    if folding is not None:
        out = folding.unfold(out).contiguous()
        lse = None if lse is None else folding.unfold(lse).contiguous()
    return out if out.dtype == out_dtype else out.to(out_dtype), lse


def _transformable(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    if is_compiling():
        from fa_modules.backends.flash.in_graph import attend_in_graph  # imports the compiler

        results = attend_in_graph(*flatten(inputs, options))
    else:
        results = transforms.attend(*flatten(inputs, options))
    return results[0], results[1] if options.return_lse else None


def can_run_directly(inputs: Inputs, options: Options) -> bool:
    is_plain_memory = all(x is None or (x.data_ptr() and not x.is_neg()) for x in inputs)  # see `in_memory`
    return is_plain_memory and options.dropout_p < 1 and _within_contract(inputs, options)


def run_directly(inputs: Inputs, options: Options, layout_key: object) -> tuple[Tensor, Tensor | None]:
    """All that is left of `attention` in plain eager code, for a call that `can_run_directly`."""
    if options.dropout_p > 0 and inputs.seed is None:
        inputs = inputs._replace(seed=draw_seed(inputs.q.device))
    if needs_gradient(inputs.q, inputs.k, inputs.v, inputs.bias):
        return eager.attention(inputs, options, layout_key)
    return operators.forward(inputs, options, layout_key)[:2]


def _within_contract(inputs: Inputs, options: Options) -> bool:
    return (
        options.scale > 0
        and (options.arithmetic != "fp32" or options.out_dtype == torch.float32)
        and (inputs.bias is None or inputs.bias.dtype != torch.float64)
        and inputs.alibi_slopes is None
        and inputs.q.ndim <= 5
    )


def as_kernels_take_it(inputs: Inputs, options: Options) -> tuple[Inputs, Options, Folding | None]:
    """The same problem within the kernels' contract."""
    if _within_contract(inputs, options):
        return inputs, options, None
    if options.scale <= 0:
        inputs = inputs._replace(q=-inputs.q if options.scale < 0 else inputs.q * 0)
        options = options._replace(scale=-options.scale or 1.0)
    if options.arithmetic == "fp32" and options.out_dtype != torch.float32:
        options = options._replace(out_dtype=torch.float32)  # the backward reads the output, and needs its digits
    if inputs.bias is not None and inputs.bias.dtype == torch.float64:
        inputs = inputs._replace(bias=inputs.bias.float())
    if inputs.alibi_slopes is not None:
        inputs = inputs._replace(alibi_slopes=inputs.alibi_slopes.float())
    if inputs.q.ndim <= 5:
        return inputs, options, None
    bias, mask, sparse_mask = (without_repeats(x) for x in (inputs.bias, inputs.mask, inputs.sparse_mask))
    inputs = inputs._replace(bias=bias, mask=mask, sparse_mask=sparse_mask)
    folding = Folding(inputs)
    return Inputs(*folding.fold_all(inputs)), options, folding
