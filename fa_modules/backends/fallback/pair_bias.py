"""Attention with a trainable bias on a CPU, where PyTorch's fused kernel has no gradient for one.

The chunked reference would take about twice the time of code that holds all scores. This works in place, and has its
first derivative written out, so it takes about the same. Higher derivatives are the reference's.
"""

from collections.abc import Sequence

from torch import Tensor

from fa_modules import reference
from fa_modules.backends.chunked import ChunkedAttention
from fa_modules.backends.derivatives import Block, BlockFunction, Blockwise, Tensors, Vjp, apply
from fa_modules.backends.shortcuts import has_harmless_values, key_bias, with_empty_samples_zeroed
from fa_modules.core.problem import INPUT_COUNT, Inputs, Options, implements

ACCEPTS = frozenset({"bias", "key_mask", "deterministic", "portable"})


def supports(inputs: Inputs, options: Options) -> bool:
    is_plain = implements(ACCEPTS, inputs, options) and inputs.q.shape[-2] == inputs.k.shape[-2]
    return is_plain and inputs.bias is not None and has_harmless_values(inputs)


def attention(inputs: Inputs, options: Options) -> Tensor:
    def attend(keep: Tensor | None) -> Tensor:
        masked = inputs._replace(key_mask=keep)
        return apply(_Attention(masked, options), masked)[0]

    return attend(None) if inputs.key_mask is None else with_empty_samples_zeroed(attend, inputs.key_mask)


def _by_head(x: Tensor, inputs: Inputs) -> Tensor:
    return x.transpose(-3, -2).contiguous().to(reference.working_dtype(inputs))


def _weights(scaled_q: Tensor, k: Tensor, inputs: Inputs) -> Tensor:
    assert inputs.bias is not None
    scores = (scaled_q @ k.mT).add_(inputs.bias)
    if inputs.key_mask is not None:
        scores.add_(key_bias(inputs.key_mask))
    return scores.softmax(-1)


class _Attention(ChunkedAttention):
    def for_values(self, block: Block, tensors: Tensors) -> BlockFunction:
        return self._attend

    def _attend(self, parts: Tensors) -> list[Tensor]:
        inputs = Inputs(*parts)
        q, k, v = (_by_head(x, inputs) for x in inputs[:3])
        out = _weights(q * self.options.scale, k, inputs) @ v
        return [out.transpose(-3, -2).to(self.options.out_dtype)]

    def vjp(self, wrt: Sequence[int], seeded: Sequence[int]) -> Blockwise:
        return _Gradients(self, wrt, seeded)


class _Gradients(Vjp):
    primal: _Attention

    def for_values(self, block: Block, tensors: Tensors) -> BlockFunction:
        return self._differentiate

    def _differentiate(self, parts: Tensors) -> list[Tensor]:
        inputs, scale = Inputs(*parts[:INPUT_COUNT]), self.primal.options.scale
        q, k, v, grad_out = (_by_head(x, inputs) for x in (*inputs[:3], parts[INPUT_COUNT]))
        scaled_q = q * scale
        weights = _weights(scaled_q, k, inputs)
        grad_scores = (grad_out @ v.mT).mul_(weights)
        grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
        of_tokens = ((grad_scores @ k).mul_(scale), grad_scores.mT @ scaled_q, weights.mT @ grad_out)
        grads = [*(x.transpose(-3, -2) for x in of_tokens), grad_scores]
        return [grads[i].sum_to_size(parts[i].shape).to(parts[i].dtype) for i in self.wrt]
