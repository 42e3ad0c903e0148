"""Batches with several texts in a row, which transformers marks with `cu_seq_lens_*` or restarting `position_ids`."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils.import_utils import is_tracing

from fa_modules.core.torch_internals import is_transformed
from fa_modules.functional import attention, varlen_attention
from fa_modules.integrations.transformers.configs import NAME

KEYWORD = "fa_modules_texts"  # under which `PackingHook` hands the texts, or None, down to the layers


class Texts(NamedTuple):
    """Where each text starts among the tokens of a batch, with its rows laid end to end."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    shape: tuple[int, int]  # the batch size and length of the queries
    counted: bool = True  # A trace can't count texts. It gets an offset for each token, too many for the kernels.
    other_towers: tuple[str, ...] = ()  # the config classes of the image and audio encoders, which get the keywords too


class PackingHook:
    """Looks for packed texts once in a forward pass, at the model's entrance.

    Only there does it show whether the caller gave positions at all: if not, nothing has to wait for the GPU.
    And some models, such as ModernBERT, never pass them on.
    """

    def __init__(self, model: nn.Module, layers: list[Any]) -> None:
        self.parameters = list(inspect.signature(model.forward).parameters)
        self.layer = layers[-1]  # any swapped one
        self.replaces_flash = "flash" in (vars(self.layer).get("_implementation_before_swap") or "")
        # An encoder's sequence may be as long as the packed row by chance, so its shape does not tell it from the text.
        tokenless = {type(layer.config).__name__ for layer in layers if not hasattr(layer.config, "vocab_size")}
        has_text = any(hasattr(layer.config, "vocab_size") for layer in layers)
        self.other_towers = tuple(sorted(tokenless)) if has_text else ()

    @staticmethod
    def fits(model: nn.Module) -> bool:
        parameters = inspect.signature(model.forward).parameters
        return "position_ids" in parameters and any(x.kind is x.VAR_KEYWORD for x in parameters.values())

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if self.layer.config._attn_implementation != NAME:
            return None
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        tokens = given.get("input_ids") if given.get("input_ids") is not None else given.get("inputs_embeds")
        if tokens is None or tokens.ndim < 2:
            return None
        shape = (tokens.shape[0], tokens.shape[1])
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if given.get("cu_seq_lens_q") is not None:
            texts: Texts | None = Texts(*_given_offsets(given, tokens.device), shape)
        elif positions is None:
            texts = None
        elif positions.ndim != 2 or not (mask is None or isinstance(mask, Tensor)):
            return None  # an outer model has prepared them, and the layers decide
        elif shape[1] == 1 or self._overrules_positions(mask):
            texts = None
        else:
            texts = texts_from_positions(positions, *shape, only_regular=not self.replaces_flash)
        if texts is not None:  # made anew, since torch 2.11 can't carry a result of `_replace` out of a graph
            texts = Texts(*texts._replace(other_towers=self.other_towers))
        return args, {**kwargs, KEYWORD: texts}

    def _overrules_positions(self, mask: Tensor | None) -> bool:
        """In transformers any mask does, except that FlashAttention drops one that hides nothing."""
        return mask is not None and not (self.replaces_flash and _is_readable(mask) and mask.all())


def is_other_tower(module: nn.Module, texts: Texts | None) -> bool:
    return texts is not None and type(getattr(module, "config", None)).__name__ in texts.other_towers


def for_last_queries(texts: Texts, count: int) -> Texts:
    """The same texts, for a layer that keeps all keys but only the last `count` queries of each row."""
    batch, length = texts.shape
    offsets = texts.cu_seqlens_q
    kept = offsets // length * count + (offsets % length - (length - count)).clamp(min=0)
    return texts._replace(cu_seqlens_q=kept, shape=(batch, count))


def texts_from_offsets(q: Tensor, k: Tensor, causal: bool, kwargs: dict[str, Any]) -> Texts | str | None:
    """The texts of `cu_seq_lens_*`, None if they are another encoder's, or why they don't fit."""
    shape = (q.shape[0], q.shape[1])
    texts = Texts(*_given_offsets(kwargs, q.device), shape)
    text_stream = kwargs.get("position_ids") if kwargs.get(KEYWORD) is None else kwargs[KEYWORD]
    if kwargs.get(KEYWORD) is not None and kwargs[KEYWORD].shape != shape and not causal:
        return None  # a model hands the offsets of its texts to its image encoder too
    if text_stream is not None and text_stream.shape == shape and q.shape[1] == k.shape[1]:
        return texts  # they are for these tokens, so nothing has to wait for the GPU
    for name, offsets, x in (("cu_seq_lens_q", texts.cu_seqlens_q, q), ("cu_seq_lens_k", texts.cu_seqlens_k, k)):
        if _is_readable(offsets) and offsets.flatten()[-1] != x.shape[0] * x.shape[1]:
            return f"{name} does not end at the number of tokens that this layer sees"
    return texts


def texts_from_positions(positions: Tensor, batch: int, length: int, only_regular: bool = True) -> Texts | None:
    """A text starts wherever a row returns to its lowest position: 0, or in RoBERTa 2.

    Regular positions otherwise count up by one. Shuffled, repeated or constant ones mean something else.
    """
    if length < 2 or positions.ndim != 2 or positions.shape[1] != length or positions.shape[0] not in (1, batch):
        return None
    restarts = positions[:, 1:] == positions.amin(-1, keepdim=True)
    is_packing = ~(positions == positions[:, :1]).all()
    if only_regular:
        is_packing = is_packing & (restarts | (positions.diff() == 1)).all()
    texts = _texts_from_restarts((restarts & is_packing).expand(batch, -1))
    return None if texts.counted and texts.cu_seqlens_q.shape[0] == batch + 1 else texts


def texts_from_ids(ids: Tensor) -> Texts:
    """`ids` is `[batch, length]`: the number of each token's text within its row."""
    return _texts_from_restarts(ids.diff() != 0)


def attend(q: Tensor, k: Tensor, v: Tensor, texts: Texts, arguments: dict[str, Any]) -> Any:
    """`attention` on `[batch, length, heads, dim]`, within each text."""
    if not texts.counted or arguments.get("mask") is not None or arguments.get("bias") is not None:
        return attention(q, k, v, **with_dense_mask(q, k, texts, arguments))
    arguments = dict(arguments)
    if (key_mask := arguments.pop("key_mask", None)) is not None:
        arguments["mask"] = key_mask.bool().expand(k.shape[0], -1).reshape(1, 1, -1)  # one row, for all queries
    offsets = (texts.cu_seqlens_q.to(q.device), texts.cu_seqlens_k.to(q.device))
    result = varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, **arguments)
    if not arguments["return_lse"]:
        return result.unflatten(0, texts.shape)
    return result[0].unflatten(0, texts.shape), result[1].unflatten(1, texts.shape).transpose(0, 1)


def with_dense_mask(q: Tensor, k: Tensor, texts: Texts, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call that is not packed, with the texts kept apart by `mask`."""
    q_text, k_text = _text_of_each_token(q, texts.cu_seqlens_q), _text_of_each_token(k, texts.cu_seqlens_k)
    mask = (q_text[:, :, None] == k_text[:, None, :]).unsqueeze(1)
    return {**arguments, "mask": mask if arguments.get("mask") is None else mask & arguments["mask"]}


def _text_of_each_token(x: Tensor, offsets: Tensor) -> Tensor:
    tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[0], x.shape[1])
    return torch.searchsorted(offsets.to(x.device, torch.int64), tokens, right=True)


def _given_offsets(kwargs: dict[str, Any], device: torch.device) -> tuple[Tensor, Tensor]:
    for_q, for_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    for_q, for_k = (for_k if for_q is None else for_q), (for_q if for_k is None else for_k)
    return torch.as_tensor(for_q, device=device), torch.as_tensor(for_k, device=device)


def _texts_from_restarts(restarts: Tensor) -> Texts:
    """`restarts` is `[batch, length - 1]`: whether each token but a row's first starts a text."""
    starts = F.pad(restarts, (1, 0), value=True)
    edges = F.pad(starts.flatten(), (0, 1), value=True)
    counted = _is_readable(edges)
    if counted:
        offsets = edges.nonzero().flatten()
    else:  # the same, followed by empty texts
        offsets = torch.where(edges, torch.arange(edges.shape[0], device=edges.device), starts.numel()).sort().values
    offsets = offsets.int()
    return Texts(offsets, offsets, (starts.shape[0], starts.shape[1]), counted)


def _is_readable(x: Tensor) -> bool:
    return not (is_tracing(x) or x.is_meta or is_transformed())
