"""transformers: importing this module registers `attn_implementation="fa_modules"`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.functional import attention
from fa_modules.functional.maps import attention_weights
from fa_modules.integrations.layer import Swapped, cached
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.survey import names_used
from fa_modules.integrations.versions import why_too_old

if _reason := why_too_old("transformers"):
    raise ImportError(_reason)

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.utils import output_capturing

__all__: list[str] = []

NAME = "fa_modules"
_UNSUPPORTED = ("indices", "block_indices")  # the keys that a sparse layer has selected


class BandMask:
    """A causal or sliding-window mask with padding, as arguments of `attention`.

    A model that does more with it than hand it to its layers gets the dense mask that it stands for.
    """

    ndim = 4

    def __init__(self, arguments: dict[str, Any], recipe: dict[str, Any]) -> None:
        self.arguments = arguments
        self.recipe = recipe
        self.shape = (recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"])

    def dense(self) -> Tensor:
        return _dense_mask(self.recipe)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def densify(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(densify, value))
            return value.dense() if isinstance(value, cls) else value

        return func(*densify(args), **{name: densify(value) for name, value in (kwargs or {}).items()})


def _on_dense_mask(operator: str) -> Any:
    return lambda mask, *operands: getattr(mask.dense(), operator)(*operands)


# Python looks operators up on the class, where `__getattr__` has no say.
for _name in ("getitem", "invert", "eq", "ne", "lt", "gt", "and", "or", "add", "mul", "rmul", "rsub"):
    setattr(BandMask, f"__{_name}__", _on_dense_mask(f"__{_name}__"))


def make_mask(**recipe: Any) -> BandMask | Tensor | None:
    """The mask of one forward pass, from `sdpa_mask`'s arguments. It reads no value, so it never waits for the GPU."""
    padding, q_len, k_len = recipe.get("attention_mask"), recipe["q_length"], recipe["kv_length"]
    q_start, k_start, reach = recipe.get("q_offset", 0), recipe.get("kv_offset", 0), recipe.get("local_size")
    if isinstance(padding, BandMask):  # made by an outer model
        return padding
    if _needs_additive_mask(type(recipe.get("config"))):
        return masking_utils.eager_mask(**recipe)
    padding = masking_utils.prepare_padding_mask(padding, k_len, k_start)
    key_mask = None if padding is None else padding[:, k_start : k_start + k_len]

    # transformers allows a skip only when nothing is laid over the plain pattern, and the model needs no tensor.
    causal, bidirectional = recipe.get("allow_is_causal_skip", True), recipe.get("allow_is_bidirectional_skip", False)
    if reach is None and recipe.get("mask_function") is masking_utils.bidirectional_mask_function:
        if key_mask is not None:
            return key_mask[:, None, None].expand(recipe["batch_size"], 1, q_len, k_len)
        if bidirectional:
            return None
    ends_align = not isinstance(q_start, Tensor) and q_start + q_len == k_start + k_len  # not so in a static cache
    is_chunked = reach is not None and reach == getattr(recipe.get("config"), "attention_chunk_size", None)
    if ends_align and not is_chunked:
        if causal and (reach is not None or recipe.get("mask_function") is masking_utils.causal_mask_function):
            window = None if reach is None or reach >= k_len else (reach - 1, 0)
            corner = "bottom_right" if q_len > 1 or window else False
            return BandMask({"key_mask": key_mask, "causal": corner, "window": window}, recipe)
        if bidirectional and reach is not None and q_len == k_len:
            return BandMask({"key_mask": key_mask, "window": (reach, reach)}, recipe)
    return _dense_mask(recipe)


@torch.compiler.assume_constant_result
def _needs_additive_mask(config_class: type) -> bool:
    """Models written for eager attention alone do arithmetic on their masks, which a bool one would silently spoil."""
    models = _models_of(config_class, PreTrainedModel)
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


@cached
def _models_of(config_class: type, base: type[PreTrainedModel]) -> tuple[type[PreTrainedModel], ...]:
    below = tuple(model for child in base.__subclasses__() for model in _models_of(config_class, child))
    return (base, *below) if base.config_class is config_class else below


def _dense_mask(recipe: dict[str, Any]) -> Any:
    return masking_utils.sdpa_mask(**{**recipe, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: BandMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    output_attentions: bool | None = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """An `AttentionInterface` function: takes `[batch, heads, length, dim]`, returns `[batch, length, heads, dim]`."""
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f'{type(module).__name__} passes {name}=, which "{NAME}" does not support')
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if isinstance(attention_mask, BandMask):
        scores = dict(attention_mask.arguments)
    elif attention_mask is not None:
        scores = mask_arguments(attention_mask[(None,) * (4 - attention_mask.ndim)])
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        scores = {"causal": "top_left"} if causal and q.shape[1] > 1 else {}
    if position_bias is not None:
        position_bias = position_bias[(None,) * (4 - position_bias.ndim)]
        scores["bias"] = position_bias + scores["bias"] if "bias" in scores else position_bias
    scores.update(scale=scaling, softcap=softcap)

    options = module.attention_options if isinstance(module, Swapped) else {}
    sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
    if sinks is None:
        out, share = attention(q, k, v, dropout_p=dropout, **scores, **options), None
    else:  # A sink is one more score in each row, with no value: it only takes its share of the softmax.
        out, lse = attention(q, k, v, dropout_p=dropout, return_lse=True, **scores, **options)
        share = torch.sigmoid(lse[..., None] - sinks)
        out = (out * share.transpose(1, 2)).to(out.dtype)
    if not (output_attentions or _model_collects_maps()):
        return out.contiguous(), None
    with nullcontext() if output_attentions else _hidden_from_checkpointing(module):
        weights = attention_weights(q, k, **scores)
        return out.contiguous(), (weights if share is None else weights * share).to(q.dtype)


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


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)


class InterfaceLayer(Swapped):
    """A layer that finds its attention function through its config. It only carries the options."""

    config: PreTrainedConfig

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            self.report_stock_call(f"its attn_implementation was since set to {self.config._attn_implementation!r}")
        return super().forward(*args, **kwargs)


def choose(module: nn.Module) -> type[Swapped] | str | None:
    names = names_used(type(module), "forward")
    if "ALL_ATTENTION_FUNCTIONS" not in names or not isinstance(getattr(module, "config", None), PreTrainedConfig):
        return None
    if getattr(module.config, "output_attentions", False):
        return "its config has output_attentions=True, which transformers allows only with eager attention"
    return "it selects its keys with a sparse indexer" if "indexer" in names else InterfaceLayer


def remember(module: nn.Module) -> None:
    """Each layer that shares a config keeps its own note, since any of them may be pruned."""
    if isinstance(module, InterfaceLayer) and module.config._attn_implementation != NAME:
        vars(module)["_implementation_before_swap"] = module.config._attn_implementation


def attach(module: nn.Module) -> None:
    # The public setter would also switch sub-configs, whose layers may have been left alone.
    if isinstance(module, InterfaceLayer):
        module.config._attn_implementation_internal = NAME


def detach(module: nn.Module) -> None:
    if isinstance(module, InterfaceLayer) and "_implementation_before_swap" in vars(module):
        before = vars(module).pop("_implementation_before_swap")
        if module.config._attn_implementation == NAME:
            module.config._attn_implementation_internal = before
