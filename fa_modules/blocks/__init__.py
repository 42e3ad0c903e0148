"""Attention layers as `torch.nn` modules."""

from fa_modules.blocks.self_cross import CrossAttention, SelfAttention

__all__ = ["CrossAttention", "SelfAttention"]
