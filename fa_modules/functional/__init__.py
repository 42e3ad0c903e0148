"""The attention functions."""

from fa_modules.functional.interface import attention, explain, varlen_attention

__all__ = ["attention", "explain", "varlen_attention"]
