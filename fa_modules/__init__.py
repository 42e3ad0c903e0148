"""Attention blocks on Triton flash kernels."""

from fa_modules.auditing import AuditReport, LayerAudit, audit
from fa_modules.blocks import CrossAttention, SelfAttention
from fa_modules.dispatch import FallbackWarning
from fa_modules.explanation import Explanation
from fa_modules.flash.usage import PrecisionUsage, track_precision
from fa_modules.functional import attention, explain, varlen_attention
from fa_modules.integrations.report import AttentionUsage, LayerReport, LayerUsage, SwapReport
from fa_modules.integrations.swap import restore_attention, swap_attention
from fa_modules.integrations.tracking import track_attention
from fa_modules.msa import (
    MSAColumnAttention,
    MSAColumnGlobalAttention,
    MSARowAttentionWithPairBias,
    TriangleAttentionEndingNode,
    TriangleAttentionStartingNode,
)
from fa_modules.padding import Padding
from fa_modules.sdpa import scaled_dot_product_attention
from fa_modules.weights import attention_weights

__all__ = [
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
