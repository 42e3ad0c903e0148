"""Attention blocks on Triton flash kernels."""

from fa_modules.auditing import AuditReport, LayerAudit, audit
from fa_modules.backends.dispatch import FallbackWarning
from fa_modules.backends.explanation import Explanation
from fa_modules.backends.flash.usage import PrecisionUsage, track_precision
from fa_modules.blocks import CrossAttention, SelfAttention
from fa_modules.blocks.msa import (
    MSAColumnAttention,
    MSAColumnGlobalAttention,
    MSARowAttentionWithPairBias,
    TriangleAttentionEndingNode,
    TriangleAttentionStartingNode,
)
from fa_modules.blocks.pair_bias import AttentionPairBias
from fa_modules.functional import attention, explain, varlen_attention
from fa_modules.functional.maps import attention_weights
from fa_modules.functional.sdpa import scaled_dot_product_attention
from fa_modules.integrations.report import AttentionUsage, LayerReport, LayerUsage, SwapReport
from fa_modules.integrations.swap import restore_attention, swap_attention
from fa_modules.integrations.tracking import track_attention
from fa_modules.moved import moved_module as __getattr__  # noqa: F401
from fa_modules.padding import Padding
from fa_modules.reporting.machine import version_of
from fa_modules.sparse_mask import SparseMask

__version__ = version_of("fa-modules")

__all__ = [
    "AttentionPairBias",
    "AttentionUsage",
    "AuditReport",
    "CrossAttention",
    "Explanation",
    "FallbackWarning",
    "LayerAudit",
    "LayerReport",
    "LayerUsage",
    "MSAColumnAttention",
    "MSAColumnGlobalAttention",
    "MSARowAttentionWithPairBias",
    "Padding",
    "PrecisionUsage",
    "SelfAttention",
    "SparseMask",
    "SwapReport",
    "TriangleAttentionEndingNode",
    "TriangleAttentionStartingNode",
    "attention",
    "attention_weights",
    "audit",
    "explain",
    "restore_attention",
    "scaled_dot_product_attention",
    "swap_attention",
    "track_attention",
    "track_precision",
    "varlen_attention",
]
