"""Other libraries' attention functions, with their signatures."""

from fa_modules.compat.bert_padding import index_first_axis, pad_input, unpad_input
from fa_modules.compat.evoformer import DS4Sci_EvoformerAttention, triangle_attention
from fa_modules.compat.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_unpadded_func,
    flash_attn_unpadded_kvpacked_func,
    flash_attn_unpadded_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

# The release of flash_attn whose signatures we follow. Programs read it to learn what `unpad_input` returns.
__version__ = "2.8.3"

__all__ = [
    "DS4Sci_EvoformerAttention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "index_first_axis",
    "pad_input",
    "triangle_attention",
    "unpad_input",
]
