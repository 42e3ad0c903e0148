"""Attention maps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_modules import reference
from fa_modules.backends.dispatch import make_plan
from fa_modules.core.checks import check_settings
from fa_modules.core.limits import check_score_count
from fa_modules.core.problem import Inputs
from fa_modules.core.torch_internals import is_readable, without_autocast
from fa_modules.core.value_checks import checked_inputs
from fa_modules.functional.interface import normalized, parse


def attention_weights(
    q: Tensor, k: Tensor, *, queries: slice | Sequence[int] | Tensor | None = None, **options: Any
) -> Tensor:
    """The weights that `attention` gives the values: fp32 (fp64 for fp64) `[*batch, heads, queries, k_len]`.

    `queries` picks rows by position, and only those are computed. The options are those of `attention`, without
    dropout and `return_lse`. It is differentiable, and runs on the reference whatever `backend` and `precision` say.
    """
    inputs, request = parse(q, k, k, options)
    check_settings(request.precision, request.backend, request.deterministic)
    if request.dropout_p or request.return_lse:
        name = "dropout_p" if request.dropout_p else "return_lse"
        raise ValueError(f"attention_weights takes no {name}, got {options[name]!r}")
    plan = make_plan(inputs, request._replace(backend="reference"), holds_scores=False)
    inputs = normalized(checked_inputs(inputs) if plan.reads_values else inputs)

    q_len = q.shape[-3]
    positions = _positions(slice(None) if queries is None else queries, q, request.validate)
    check_score_count(math.prod(q.shape[:-3]) * q.shape[-2] * positions.shape[0] * k.shape[-3], "pick fewer queries=")
    exists = (positions >= -q_len) & (positions < q_len)
    rows = reference.Rows(positions % max(q_len, 1), q_len)
    if queries is not None:
        inputs = _select(inputs, rows)
    with without_autocast(q.device):
        weights, _ = reference.softmax(reference.scores(inputs, plan.options, rows), return_lse=False)
    poison = reference.poison_of_wrong_values(inputs, weights.dtype)
    if poison is not None:
        weights = weights * poison[..., None, None, None]
    return torch.where(exists[:, None], weights, math.nan) if isinstance(queries, Tensor) else weights


def _positions(queries: slice | Sequence[int] | Tensor, q: Tensor, validate: bool) -> Tensor:
    q_len = q.shape[-3]
    if isinstance(queries, slice):
        return torch.arange(q_len, device=q.device)[queries]
    if isinstance(queries, Sequence) and all(type(position) is int for position in queries):
        queries = torch.tensor(queries, dtype=torch.int64, device="cpu")
    if not isinstance(queries, Tensor) or queries.ndim != 1 or queries.dtype not in (torch.int32, torch.int64):
        got = f"{queries.dtype} {list(queries.shape)}" if isinstance(queries, Tensor) else repr(queries)
        raise TypeError(f"queries must be a slice, a list of positions or a 1-D integer tensor, got {got}")
    if (queries.is_cpu or validate or q_len == 0) and is_readable(queries):
        outside = queries[(queries < -q_len) | (queries >= q_len)]
        if outside.numel():
            raise IndexError(f"queries must be positions among the {q_len} queries, got {outside[0].item()}")
    return queries.to(q.device, torch.int64, non_blocking=q.is_cuda)


def _select(inputs: Inputs, rows: reference.Rows) -> Inputs:
    def select(x: Tensor | None, dim: int) -> Any:
        return x if x is None or x.shape[dim] != rows.total else x.index_select(dim, rows.positions)

    return inputs._replace(
        q=select(inputs.q, -3),
        bias=select(inputs.bias, -2),
        mask=select(inputs.mask, -2),
        query_mask=select(inputs.query_mask, -1),
    )
