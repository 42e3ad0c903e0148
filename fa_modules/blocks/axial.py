"""Attention along one axis of an MSA or a pair representation: fused where it can be, and in chunks where asked."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fa_modules.blocks import gated
from fa_modules.blocks.chunking import COLUMNS, ROWS, in_chunks, lines_at_once
from fa_modules.blocks.fused import protein as fused

_QUERIES = -2  # of a bias


class Sweep(NamedTuple):
    """How one call of a block goes over its input, which is `[*batch, rows, columns, channels]`."""

    options: dict[str, Any]  # for `attention`
    chunk_size: int | None = None
    down_columns: bool = False

    @property
    def axis(self) -> int:
        """Lines along this axis don't see each other."""
        return COLUMNS if self.down_columns else ROWS


def pair_bias(norm: nn.Module, layer: nn.Module, z: Tensor, mask: Tensor | None, sweep: Sweep) -> Tensor:
    """`layer(norm(z))` as `[*batch, 1, heads, query, key]`, with a query for each line of `z`."""

    def of_lines(z: Tensor, mask: Tensor | None) -> Tensor:
        bias = fused.pair_bias(norm, layer, z, mask, sweep.options, sweep.down_columns)
        return _bias_from(layer, gated.normalized(norm, z, mask), sweep) if bias is None else bias

    if sweep.chunk_size is None:
        return of_lines(z, mask)
    lines = lines_at_once(z, sweep.axis, sweep.chunk_size, features=0, heads=getattr(layer, "out_features", 1))
    return in_chunks(of_lines, z, [mask], sweep.axis, lines, _QUERIES)


def attend(
    norm: nn.Module,
    layers: gated.GatedProjections,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | nn.Module | None,
    sweep: Sweep,
) -> Tensor:
    """Gated attention within each line of `norm(x)`. `bias` may be the layer that projects one from that."""
    if sweep.chunk_size is not None:
        features = _features(layers, x)
        lines = lines_at_once(x, sweep.axis, sweep.chunk_size, features, features // layers.c_hidden)
        if lines < x.shape[sweep.axis]:
            shared = pair_bias(norm, bias, x, mask, sweep) if isinstance(bias, nn.Module) else bias
            whole = sweep._replace(chunk_size=None)
            return in_chunks(partial(attend, norm, layers, bias=shared, sweep=whole), x, [mask], sweep.axis, lines)

    out = fused.attend(norm, layers, x, mask, bias, sweep.options, sweep.down_columns)
    if out is not None:
        return out
    x = gated.normalized(norm, x, mask)
    if isinstance(bias, nn.Module):
        bias = _bias_from(bias, x, sweep)
    return gated.attend(layers, x, mask, bias, sweep.options, down_columns=sweep.down_columns)


def attend_globally(
    norm: nn.Module,
    layers: gated.GatedProjections,
    x: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    sweep: Sweep,
) -> Tensor:
    """Attention down each column of `norm(x)` from its mean, which may have `weights`."""

    def of_lines(x: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
        return gated.attend_globally(layers, gated.normalized(norm, x, mask), mask, sweep.options, weights)

    if sweep.chunk_size is None:
        return of_lines(x, mask, weights)
    lines = lines_at_once(x, COLUMNS, sweep.chunk_size, _features(layers, x), heads=0)
    return in_chunks(of_lines, x, [mask, weights], COLUMNS, lines)


def _bias_from(layer: nn.Module, normalized: Tensor, sweep: Sweep) -> Tensor:
    bias = layer(normalized)
    return gated.shared_bias(bias.transpose(-2, -3) if sweep.down_columns else bias)


def _features(layers: gated.GatedProjections, x: Tensor) -> int:
    """A wrapped layer may not tell. This only sizes chunks, so a guess will do."""
    return getattr(layers.linear_q, "out_features", x.shape[-1])
