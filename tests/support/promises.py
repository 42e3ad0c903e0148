"""Measures a result against float64, and says what error each precision mode may have (docs/precision.md)."""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.oracle import by_head, exact_attention, exact_scores, exact_weights


class Mode(NamedTuple):
    name: str
    dtype: torch.dtype  # of the inputs
    precision: str


MODES = {
    mode.name: mode
    for mode in (
        Mode("half_inputs", torch.float16, "auto"),
        Mode("bfloat_inputs", torch.bfloat16, "auto"),
        *(Mode(precision, torch.float32, precision) for precision in ("fp16", "bf16", "fp32", "auto")),
    )
}
POSITIONAL = ("causal", "window", "alibi_slopes")


def differentiate(function, q, k, v, bias, grad_out, grad_lse=None):
    """The output of `function(q, k, v, bias)` and every gradient, by name. The inputs keep their strides."""
    given = {"dq": q, "dk": k, "dv": v} | ({"dbias": bias} if bias is not None and bias.requires_grad else {})
    leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
    result = function(leaves["dq"], leaves["dk"], leaves["dv"], leaves.get("dbias", bias))
    out, lse = result if isinstance(result, tuple) else (result, None)
    outputs, grads = [out], [grad_out.to(out.dtype)]
    if grad_lse is not None:
        outputs.append(lse)
        grads.append(grad_lse.to(lse.dtype))
    gradients = torch.autograd.grad(outputs, list(leaves.values()), grads)
    results = {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))
    return results if lse is None else results | {"lse": lse.detach()}


class Truth:
    """One call in float64 and in PyTorch. `keep` is its dropout mask; `cu_seqlens` a pair, if it is packed."""

    def __init__(self, q, k, v, grad_out, *, bias=None, grad_lse=None, cu_seqlens=None, keep=None, **options):
        self.q, self.k, self.v, self.bias, self.grad_out, self.grad_lse = q, k, v, bias, grad_out, grad_lse
        self.dropout = {"keep": keep, "dropout_p": options.pop("dropout_p", 0.0)}
        self.return_lse = options.pop("return_lse", False)
        self.packed_term = None
        if cu_seqlens is not None:
            self.packed_term = _packed_term(q, k, cu_seqlens, {name: options.pop(name, None) for name in POSITIONAL})
            for name, x, offsets in zip(("query_mask", "key_mask"), (q, k), cu_seqlens, strict=True):
                tokens = torch.arange(len(x), device=x.device)
                options[name] = (tokens >= offsets[0]) & (tokens < offsets[-1])
        self.options = options
        self.exact = self._run(self._eager, torch.float64)

    def _run(self, function, dtype):
        q, k, v = (x.to(dtype) for x in (self.q, self.k, self.v))
        bias = self.bias if self.bias is None or dtype != torch.float64 else self.bias.double()
        return differentiate(function, q, k, v, bias, self.grad_out, self.grad_lse)

    def _options(self, bias):
        if self.packed_term is not None:
            bias = self.packed_term if bias is None else bias + self.packed_term
        return self.options | {"bias": bias}

    def _eager(self, q, k, v, bias):
        return exact_attention(
            q, k, v, dtype=q.dtype, return_lse=self.return_lse, **self.dropout, **self._options(bias)
        )

    def _fused(self, q, k, v, bias):
        term = exact_scores(torch.zeros_like(q), torch.zeros_like(k), dtype=q.dtype, **self._options(bias))
        masks = [self.options.get(name) for name in ("query_mask", "key_mask", "key_mask")]
        operands = [by_head(x, q.shape[-2], mask, q.dtype) for x, mask in zip((q, k, v), masks, strict=True)]
        operands = [x.reshape(-1, *x.shape[-3:]) for x in (*operands, term)]
        out = F.scaled_dot_product_attention(*operands, scale=self.options.get("scale"))
        return out.transpose(1, 2).reshape(self.grad_out.shape)

    def _pytorch(self, dtype):
        """Plain PyTorch's results; in fp32 those of its fused attention too, where that has the options."""
        fusable = dtype == torch.float32 and not (
            self.return_lse or self.options.get("softcap") or self.dropout["dropout_p"]
        )
        return [self._run(function, dtype) for function in (self._eager, self._fused)[: 1 + fusable]]

    def error(self, name, actual, cancelled_below):
        """Relative to the exact result or, where that cancels, to the size that it has with random signs."""
        actual, exact = actual.double(), self.exact[name]
        assert actual.shape == exact.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
        if name == "lse":  # a logarithm: its absolute error is the sum's relative one
            difference = torch.where(actual == exact, 0, (actual - exact) / exact.abs().clamp(min=1))
            return difference.square().mean().sqrt().nan_to_num(torch.inf).item()
        difference, size = (actual - exact).norm(), exact.norm()
        if size < cancelled_below * self.uncancelled[name]:
            size = self.uncancelled[name]
        return 0.0 if difference == 0 else (difference / size).nan_to_num(torch.inf).item()

    @functools.cached_property
    @torch.no_grad()
    def uncancelled(self):
        """Each result's expression over squares, which is never more than that over absolute values."""
        heads, options = self.q.shape[-2], self._options(self.bias)
        q, grad = (by_head(x, heads, options.get("query_mask")).square() for x in (self.q, self.grad_out))
        k, v = (by_head(x, heads, options.get("key_mask")).square() for x in (self.k, self.v))
        weights = kept = exact_weights(self.q, self.k, **options)[0].square()
        if self.dropout["keep"] is not None:
            kept = weights * self.dropout["keep"] / (1 - self.dropout["dropout_p"]) ** 2
        out = kept @ v
        logits = kept * (grad @ v.mT) + weights * (grad * out).sum(-1, keepdim=True)
        if self.grad_lse is not None:
            logits += weights * self.grad_lse.double().square()[..., None]
        scale = (options.get("scale") or self.q.shape[-1] ** -0.5) ** 2
        squares = {"out": out, "dq": logits @ k * scale, "dk": logits.mT @ q * scale, "dv": kept.mT @ grad}
        return {name: x.sum().sqrt() for name, x in (squares | {"dbias": logits}).items()}

    def _errors_and_limits(self, results, mode, hard, slack=1.0):
        cancelled_below = 1e-6 if hard else 0.5
        floor, factor = _promise(mode, hard)
        pytorch = functools.cache(lambda: self._pytorch(mode.dtype))
        for name, actual in results.items():
            error = self.error(name, actual, cancelled_below)
            limit = max(floor, torch.finfo(actual.dtype).eps / 2)  # nothing beats the rounding of its own dtype
            if error > limit * slack and factor:
                theirs = [self.error(name, run[name], cancelled_below) for run in pytorch()]
                limit = max([limit, *(factor * error for error in theirs if error < torch.inf)])
            yield name, error, limit * slack

    def shares(self, results, mode, hard=False):
        """Each result's error over its limit."""
        return {name: error / limit for name, error, limit in self._errors_and_limits(results, mode, hard)}

    def assert_promise(self, results, mode, hard=False, slack=1.0):
        """`hard` data is sharp, large or offset; other data has scores like those of unit Gaussians."""
        errors, broken = {}, []
        for name, error, limit in self._errors_and_limits(results, mode, hard, slack):
            errors[name] = error
            if error == torch.inf or error > limit:
                broken.append(f"{name}: error {error:.2e}, limit {limit:.2e}")
        assert not broken, f"{mode.name}: {'; '.join(broken)}"
        return errors


def _promise(mode, hard):
    """The error may reach the larger of a floor and a multiple of PyTorch's own."""
    if mode.dtype != torch.float32:
        return 0.0, 2
    if hard:
        return {"fp32": (2e-6, 4), "auto": (5e-3, 4)}.get(mode.precision, (torch.inf, 0))  # the casts stay finite
    return {"fp16": (1.5e-3, 0), "bf16": (8e-3, 0), "fp32": (2e-6, 2), "auto": (1.5e-3, 0)}[mode.precision]


def _packed_term(q, k, cu_seqlens, positional):
    """What packing adds to the scores of all tokens: −inf between segments, and the positional rules inside each."""
    term = torch.full((q.shape[1], len(q), len(k)), -torch.inf, dtype=torch.float64, device=q.device)
    slopes = positional.pop("alibi_slopes")
    spans = zip(*(itertools.pairwise(offsets.tolist()) for offsets in cu_seqlens), strict=True)
    for segment, (rows, columns) in enumerate(spans):
        rows, columns = slice(*rows), slice(*columns)
        own = slopes if slopes is None or slopes.ndim == 1 else slopes[segment]
        zeros = torch.zeros_like(q[rows]), torch.zeros_like(k[columns])
        term[:, rows, columns] = exact_scores(*zeros, alibi_slopes=own, **positional)
    return term
