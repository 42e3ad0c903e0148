"""The sizes and kernel variants that follow from a call's shapes and options."""

import math

import torch

from fa_modules.core.problem import Inputs, Options, features

from .arguments import ALIGNMENT, Sizes, Variant, ceil_div, channels, extent
from .hardware import gpu_of
from .parts.mask_rules import hides_pairs, mask_rules
from .runtime.script import Script

SPARE_SEGMENTS = 2  # that a packed call has beside those it names, for the tokens outside the offsets
_FP16_WEIGHT_SHIFT = 14
_SHORT_KEYS = 512
_LEAST_SPLIT = 512  # queries; below this, filling the pipeline costs more than the split gains


class Plan:
    """What families read to choose their kernels. What they allocate and launch goes into its `script`."""

    def __init__(self, script: Script, inputs: Inputs, options: Options) -> None:
        q, v = inputs.q, inputs.v
        self.script = script
        self.inputs = inputs  # buffers, which have a layout and no memory
        self.options = options
        self.features = features(inputs, options)
        self.gpu = gpu_of(script.device)
        self.batch_shape = tuple(q.shape[:-3])
        self.batches = batch_count(inputs)
        self.inner = self.batch_shape[-1] if self.batch_shape else 1
        self.samples = sample_count(inputs)
        self.q_len, self.heads, self.qk_dim = q.shape[-3:]
        self.k_len, self.kv_heads, self.v_dim = v.shape[-3:]
        self.variants = _variants(inputs, options)
        self.variant = self.variants[0]
        sizes = (self.samples, self.inner, self.heads, self.heads // self.kv_heads, self.q_len, self.k_len)
        self.sizes = Sizes._make([*(size * ALIGNMENT for size in sizes), mask_rules(options, self.q_len, self.k_len)])
        self.mean_q_len = self.q_len * self.batches // self.samples  # q_len itself, unless the call is packed
        # Short keys make too few tiles to fill the GPU, so their gradients are summed over splits of the queries.
        self.most_query_splits = max(1, self.mean_q_len // _LEAST_SPLIT)
        self.short_keys = self.k_len <= _SHORT_KEYS * self.samples // self.batches and self.q_len >= 4 * self.k_len

    def tile_count(self, length: int, tile: int) -> int:
        """Tiles over all samples and heads, as `locate` numbers them."""
        if self.variant.packed:
            return self.heads * (length // tile + self.samples)
        return self.heads * self.samples * ceil_div(length, tile)


def batch_count(inputs: Inputs) -> int:
    return math.prod(inputs.q.shape[:-3])


def sample_count(inputs: Inputs) -> int:
    if inputs.cu_seqlens_q is not None:
        return inputs.cu_seqlens_q.shape[0] - 1 + SPARE_SEGMENTS
    return batch_count(inputs)


def operand_dtype(inputs: Inputs, options: Options) -> torch.dtype:
    if options.arithmetic == "native":
        return inputs.q.dtype
    return torch.bfloat16 if options.arithmetic == "bf16" else torch.float16


def _variants(inputs: Inputs, options: Options) -> tuple[Variant, ...]:
    """One variant, or under "auto" two: the first runs on fp16, the second as hi + lo for the heads that fail."""
    variant = Variant(
        qk=channels(inputs.q.shape[-1]),
        v=channels(inputs.v.shape[-1]),
        scaled=options.arithmetic != "native",
        parts=2 if options.arithmetic == "fp32" else 1,
        auto=options.arithmetic == "auto",
        weight_shift=_FP16_WEIGHT_SHIFT if operand_dtype(inputs, options) == torch.float16 else 0,
        packed=inputs.cu_seqlens_q is not None,
        query_mask=inputs.query_mask is not None,
        key_mask=inputs.key_mask is not None,
        window=hides_pairs(options),
        bias=extent(inputs.bias),
        mask=extent(inputs.mask),
        sparse=inputs.sparse_mask is not None,
        alibi=inputs.alibi_slopes is not None,
        softcap=options.softcap != 0,
        dropout=options.dropout_p > 0,
        lse=options.return_lse,
        residual=options.out_dtype != torch.float32,
    )
    return (variant, variant._replace(parts=2)) if variant.auto else (variant,)
