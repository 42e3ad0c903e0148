"""The function that a layer calls under `attn_implementation="fa_modules"`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from fa_modules.functional import attention
from fa_modules.functional.maps import attention_weights
from fa_modules.integrations.layer import Swapped, report_stock_call
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.takeover import why_taken_over
from fa_modules.integrations.transformers import packing
from fa_modules.integrations.transformers.configs import NAME
from fa_modules.integrations.transformers.masks import BandMask, is_written_for_eager
from fa_modules.integrations.transformers.packing import Texts
from fa_modules.integrations.transformers.stock import run_stock, why_patched_since

# A model hands its layers every keyword that it was called with. Any that is not listed here might change attention.
_HONOURED = (
    *("is_causal", "position_bias", "softcap", "s_aux", "sinks", "deterministic", "output_attentions"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "position_ids", packing.KEYWORD),
)
_SAID_ELSEWHERE = ("sliding_window", "cache_position", "max_length_q", "max_length_k")  # by the mask, or the offsets
_FOR_OTHER_MODULES = (
    *("cache", "past_key_values", "use_cache", "position_embeddings", "seq_idx", "padding_mask"),
    *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping"),
    *("encoder_hidden_states", "encoder_attention_mask", "decoder_input_ids", "decoder_attention_mask"),
    *("pixel_values", "image_sizes", "image_grid_thw", "video_grid_thw", "interpolate_pos_encoding", "adapter_names"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep", "skip_logits"),
    *("return_dict", "output_hidden_states", "output_router_logits"),
)
KNOWN_ARGUMENTS = frozenset((*_HONOURED, *_SAID_ELSEWHERE, *_FOR_OTHER_MODULES))
# The keys that a sparse layer has selected. For eager and sdpa it makes a mask instead, so neither can stand in.
_SPARSE = ("indices", "block_indices")
_TEXTS_MAY_MEET = ". The batch is packed, and stock attention may let its texts see each other"


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BandMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """An `AttentionInterface` function: takes `[batch, heads, length, dim]`, returns `[batch, length, heads, dim]`."""
    options = module.attention_options if isinstance(module, Swapped) else {}
    if isinstance(attention_mask, BandMask):
        attention_mask = attention_mask.as_it_stands()
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:  # learned queries, which all samples share
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    obstacle = (
        why_taken_over()
        or why_patched_since(module)
        or _why_unknown(module, kwargs)
        or _why_unreadable(module, attention_mask, q, k, kwargs)
    )
    scores = {} if obstacle else _visible_keys(module, attention_mask, q, kwargs)
    texts = obstacle or _find_texts(module, attention_mask, q, k, kwargs)
    if isinstance(texts, str):
        is_packed = kwargs.get("cu_seq_lens_q") is not None or kwargs.get(packing.KEYWORD) is not None
        report_stock_call(module, texts + (_TEXTS_MAY_MEET if is_packed else ""), options.get("backend", "auto"))
        kwargs.pop(packing.KEYWORD, None)
        return run_stock(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs)

    if (position_bias := kwargs.get("position_bias")) is not None:
        position_bias = position_bias[(None,) * (4 - position_bias.ndim)]
        scores["bias"] = position_bias + scores["bias"] if "bias" in scores else position_bias
    scores.update(scale=scaling, softcap=kwargs.get("softcap") or None)
    if kwargs.get("deterministic") and options.get("deterministic") is None:
        options = {**options, "deterministic": True}
    sinks = kwargs.get("sinks") if kwargs.get("s_aux") is None else kwargs["s_aux"].view(-1, 1, 1)

    arguments = {**scores, **options, "dropout_p": dropout, "return_lse": sinks is not None}
    out = attention(q, k, v, **arguments) if texts is None else packing.attend(q, k, v, texts, arguments)
    share = None
    if sinks is not None:  # A sink is one more score in each row, with no value: it only takes its share.
        out, lse = out
        share = torch.sigmoid(lse[..., None] - sinks)
        out = (out * share.transpose(1, 2)).to(out.dtype)

    output_attentions = kwargs.get("output_attentions")
    if not (output_attentions or _model_collects_maps()):
        return out.contiguous(), None
    with nullcontext() if output_attentions else _hidden_from_checkpointing(module):
        weights = attention_weights(q, k, **(scores if texts is None else packing.with_dense_mask(q, k, texts, scores)))
        return out.contiguous(), (weights if share is None else weights * share).to(q.dtype)


def _why_unknown(module: nn.Module, kwargs: dict[str, Any]) -> str | None:
    for name, value in kwargs.items():
        if name in KNOWN_ARGUMENTS or value is None or value is False:
            continue
        if name in _SPARSE:
            raise NotImplementedError(f'{type(module).__name__} passes {name}=, which "{NAME}" does not support')
        return f"it was given {name}=, and fa_modules does not know what that does to attention"
    return None


def _why_unreadable(module: nn.Module, mask: Any, q: Tensor, k: Tensor, kwargs: dict[str, Any]) -> str | None:
    """A model around the swapped one may still make the masks, for the implementation that it had."""
    if isinstance(mask, BandMask):
        return None
    if mask is not None and not isinstance(mask, Tensor):
        return f"its mask is a {type(mask).__name__}"
    if "flash" not in (getattr(module, "_implementation_before_swap", None) or ""):
        return None
    # FlashAttention's masks hold padding alone, and leave the window and the causal corner to the call.
    if mask is None:
        follows_cache = 1 < q.shape[1] < k.shape[1] and _is_causal(module, kwargs)
        is_for_flash = follows_cache or kwargs.get("sliding_window") is not None
    else:
        is_for_flash = mask.ndim == 2
    return "its masks are made for FlashAttention, so swap the whole model" if is_for_flash else None


def _visible_keys(module: nn.Module, mask: Any, q: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    if isinstance(mask, BandMask):
        return dict(mask.arguments)
    if mask is not None:
        return mask_arguments(mask[(None,) * (4 - mask.ndim)])
    return {"causal": "top_left"} if q.shape[1] > 1 and _is_causal_without_mask(module, kwargs) else {}


def _is_causal_without_mask(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """As before the swap: eager attention goes by its mask alone, and sdpa is causal unless it is told otherwise."""
    before = getattr(module, "_implementation_before_swap", NAME)
    if before in ("eager", None):
        return False
    if before == "sdpa" and kwargs.get("is_causal") is None:
        return bool(getattr(module, "is_causal", True))
    return _is_causal(module, kwargs)


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("is_causal") is not None:
        return bool(kwargs["is_causal"])
    # Eager attention never reads the attribute, so a model written for it may have it wrong.
    return bool(getattr(module, "is_causal", False)) and not _is_written_for_eager(module)


def _is_written_for_eager(module: nn.Module) -> bool:
    return is_written_for_eager(type(getattr(module, "config", None)))


def _has_causal_pattern(module: nn.Module, mask: Any, kwargs: dict[str, Any]) -> bool:
    return bool(isinstance(mask, BandMask) and mask.arguments.get("causal")) or _is_causal(module, kwargs)


def _find_texts(module: nn.Module, mask: Any, q: Tensor, k: Tensor, kwargs: dict[str, Any]) -> Texts | str | None:
    """The texts that are packed into this call, None if it is not packed, or why they can't be kept apart."""
    causal, announced = _has_causal_pattern(module, mask, kwargs), kwargs.get(packing.KEYWORD)
    if not causal and packing.is_other_tower(module, announced):
        return None
    if causal and announced is not None and announced.shape == k.shape[:2] and q.shape[1] < k.shape[1]:
        return packing.for_last_queries(announced, q.shape[1])  # Gemma 4 drops those whose logits are not wanted
    if kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seq_lens_k") is not None:
        return packing.texts_from_offsets(q, k, causal, kwargs)
    texts = getattr(mask, "texts", None)
    if texts is None and packing.KEYWORD in kwargs:
        texts = kwargs[packing.KEYWORD]
    elif texts is None and kwargs.get("position_ids") is not None:
        texts = _texts_from_layers_positions(mask, q, kwargs["position_ids"])
    if texts is None or texts.shape != q.shape[:2]:
        return None
    config = getattr(module, "config", None)
    has_cross_attention = getattr(config, "is_encoder_decoder", False) or getattr(config, "is_decoder", False)
    if not causal and (has_cross_attention or q.shape[1] != k.shape[1]):  # positions say nothing of another sequence
        return None
    if q.shape[1] != k.shape[1]:
        return (
            "position_ids restart, and the cache does not say which text its keys belong to" if texts.counted else None
        )
    return texts


def _texts_from_layers_positions(mask: Any, q: Tensor, positions: Tensor) -> Texts | None:
    """With no hook to do it, a layer reads the positions. As in transformers, a mask from the caller overrules them."""
    if mask is None:
        return packing.texts_from_positions(positions, *q.shape[:2])
    if not getattr(mask, "is_unpadded", False) or getattr(mask, "positions_read", None) is positions:
        return None
    texts = packing.texts_from_positions(positions, *q.shape[:2])
    if not torch.compiler.is_compiling():  # the other layers get the same mask, and need not wait for the GPU again
        mask.positions_read, mask.texts = positions, texts
    return texts


def _model_collects_maps() -> bool:
    """Many models keep `output_attentions` from their layers, and gather whatever maps these return."""
    collector = getattr(output_capturing, "_active_collector", None)
    if collector is None or (torch.compiler.is_compiling() and not collector.compiling):  # a ContextVar can't be traced
        return False
    return any(name.endswith("attentions") for name in collector.get() or ())


def _hidden_from_checkpointing(module: nn.Module) -> AbstractContextManager[Any]:
    """Nothing collects maps when a layer is recomputed, so their graph has to keep its own tensors."""
    if not module.training or torch.compiler.is_compiling():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
