"""diffusers: swapped layers keep their processors, and `FlashAttnProcessor` is there to be set by hand.

Because the swap lies in the layer and not in its processor, it survives whatever replaces processors later:
loading an IP-Adapter, fusing projections, `set_default_attn_processor`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fa_modules.core.checks import check_settings
from fa_modules.core.torch_internals import run_while_compiling
from fa_modules.functional import attention
from fa_modules.integrations.layer import Swapped, cached, remove_pre_hooks, report_stock_call
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.redirect import FUSED_ATTENTION, Redirect, RedirectedLayer
from fa_modules.integrations.survey import names_used
from fa_modules.integrations.takeover import is_original, why_taken_over
from fa_modules.integrations.versions import why_too_old

if _reason := why_too_old("diffusers"):
    raise ImportError(_reason)

from diffusers.models import attention_processor as stock
from diffusers.models.transformers.pixart_transformer_2d import PixArtTransformer2DModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel

from fa_modules.integrations import diffusers_dispatch

__all__ = ["FlashAttnProcessor"]

# `_attend` does the work of these itself: the first to save host time, the others because they multiply by hand.
_PLAIN = (stock.AttnProcessor2_0, stock.AttnProcessor, stock.SlicedAttnProcessor)
_ADDED_KV = (stock.AttnAddedKVProcessor, stock.SlicedAttnAddedKVProcessor)
# These only repeat the mask over the heads, so it may be bool.
_PASS_MASK_ON = (*_PLAIN, stock.FusedAttnProcessor2_0, stock.IPAdapterAttnProcessor2_0)
# `Attention` passes the last two to every processor's layer, and keeps them from these.
_KNOWN_ARGUMENTS = frozenset(("temb", "ip_adapter_masks", "ip_hidden_states"))
# Where tools that edit attention maps get in.
_HELPERS = ("prepare_attention_mask", "get_attention_scores", "head_to_batch_dim", "batch_to_head_dim")
_FUSED_BACKENDS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")
_BY_HAND = "its processor, {}, computes no softmax attention that we can serve"


class FlashAttnProcessor:
    """A processor for diffusers' `Attention`, in place of `AttnProcessor2_0`. The options are `attention`'s."""

    def __init__(self, *, precision: str = "auto", backend: str = "auto", deterministic: bool | None = None) -> None:
        self.options = check_settings(precision, backend, deterministic)

    def __call__(
        self,
        attn: stock.Attention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        if not isinstance(attn, stock.Attention) or attn.added_kv_proj_dim is not None:
            raise TypeError(
                "FlashAttnProcessor expects a diffusers Attention layer without added key and value projections, "
                f"got a {type(attn).__name__} that needs its own processor. Use fa_modules.swap_attention(model)."
            )
        inputs = (hidden_states, encoder_hidden_states, attention_mask, temb)
        if reason := why_taken_over():
            report_stock_call(attn, reason, self.options["backend"])
            return (stock.AttnProcessor2_0 if attn.scale_qk else stock.AttnProcessor)()(attn, *inputs)
        return _attend(attn, *inputs, self.options)

    def __repr__(self) -> str:
        return f"FlashAttnProcessor({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


def _attend(
    attn: Any,
    hidden_states: Tensor,
    context: Tensor | None,
    mask: Tensor | None,
    temb: Tensor | None,
    options: dict[str, Any],
    *,
    legacy: bool = False,
) -> Tensor:
    """A plain `Attention` layer. The legacy processors differ in honouring `attn.scale` and ignoring qk norm."""
    x, kind = hidden_states, type(attn.processor)
    if attn.spatial_norm is not None and kind is not stock.SlicedAttnProcessor:
        x = attn.spatial_norm(x, temb)
    if hidden_states.ndim == 4:
        x = x.flatten(2).transpose(1, 2)
    if attn.group_norm is not None:
        x = attn.group_norm(x.transpose(1, 2)).transpose(1, 2)
    if context is not None and attn.norm_cross is not None:
        context = attn.norm_encoder_hidden_states(context)
    if context is None:
        context = x

    heads = (attn.heads, -1)
    q = torch.unflatten(attn.to_q(x), -1, heads)
    k = torch.unflatten(attn.to_k(context), -1, heads)
    v = torch.unflatten(attn.to_v(context), -1, heads)
    if attn.norm_q is not None and not legacy:
        q = attn.norm_q(q.transpose(1, 2)).transpose(1, 2)  # a hook or another norm there expects the heads first
    if attn.norm_k is not None and not legacy:
        k = attn.norm_k(k.transpose(1, 2)).transpose(1, 2)

    masks = {} if mask is None else mask_arguments(_by_head(mask, *k.shape[:3]))
    # By default only the legacy processor gets a layer with scale_qk=False.
    scale = attn.scale if legacy or isinstance(attn.processor, FlashAttnProcessor) else None
    out = attention(q, k, v, scale=scale, **masks, **options)
    projection, dropout, *_ = attn.to_out
    out = dropout(projection(out.flatten(2).to(q.dtype)))

    if hidden_states.ndim == 4:
        out = out.transpose(1, 2).reshape(hidden_states.shape)
    if attn.residual_connection:
        out = out + hidden_states
    return out if attn.rescale_output_factor == 1 else out / attn.rescale_output_factor


def _by_head(mask: Tensor, batch: int, k_len: int, heads: int) -> Tensor:
    """A layer's mask as `[batch, heads or 1, q_len or 1, k_len]`."""
    if mask.shape[-1] != k_len or mask.shape[0] not in (1, batch, batch * heads):
        raise ValueError(
            f"attention_mask: expected [batch ({batch}) or batch × heads ({batch * heads}), 1 or q_len, "
            f"k_len ({k_len})], got {list(mask.shape)}"
        )
    if mask.ndim == 4 and mask.shape[0] <= batch:
        return mask
    return mask.reshape(min(batch, mask.shape[0]), heads if mask.shape[0] > batch else 1, -1, k_len)


class ProcessorLayer(Swapped):
    """Any layer with a processor, whose calls of PyTorch's attention are redirected."""

    processor: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_processor(Redirect(self.attention_options, layer=self), *args, **kwargs)

    def run_processor(self, redirect: Redirect, *args: Any, **kwargs: Any) -> Any:
        if reason := why_taken_over():
            self.report_stock_call(reason)
            return super().forward(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._only_dispatches():
            result = diffusers_dispatch.run(redirect, super().forward, *args, **kwargs)
        else:
            result = redirect.run(super().forward, *args, **kwargs)
        if not redirect.was_used:
            self.report_stock_call(_why_other_backend(self.processor) or _BY_HAND.format(type(self.processor).__name__))
        return result

    def _only_dispatches(self) -> bool:
        processor = self.processor
        return (
            _leaves_attention_to_the_dispatcher(self.stock_class, type(processor))
            and diffusers_dispatch.backend_of(processor) == "native"
            and diffusers_dispatch.is_in_front()
        )


@cached
def _leaves_attention_to_the_dispatcher(layer_class: type, processor_class: type) -> bool:
    names = names_used(processor_class, "__call__") | names_used(layer_class, "forward")
    return "dispatch_attention_fn" in names and not names & {"scaled_dot_product_attention", "softmax", "checkpoint"}


def _why_other_backend(processor: Any) -> str | None:
    if not hasattr(processor, "_attention_backend"):
        return None
    backend = diffusers_dispatch.backend_of(processor)
    if "flex" in backend:  # no advice: any other backend would break a model whose masks are BlockMasks
        return "it runs on FlexAttention"
    parallel = getattr(processor, "_parallel_config", None)
    if parallel is not None and parallel.context_parallel_config.ring_degree > 1:
        return "it runs with ring attention; the swap serves Ulysses mode"
    if backend not in (_FUSED_BACKENDS if parallel is None else ("native",)):
        return f'its attention backend is "{backend}"; set that to "native" first'
    return None


class AttentionLayer(ProcessorLayer):
    """diffusers' general `Attention`."""

    scale: float

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        kind, options = type(self.processor), self.attention_options
        inputs = (hidden_states, encoder_hidden_states, attention_mask)
        if kind is FlashAttnProcessor and why_taken_over():
            return FlashAttnProcessor(**options)(self, *inputs, kwargs.get("temb"))
        if kind is FlashAttnProcessor or (kind in _PLAIN and self.may_stand_in(kwargs)):
            return _attend(self, *inputs, kwargs.get("temb"), options, legacy=kind in _PLAIN[1:])
        if kind in _ADDED_KV and self.may_stand_in(kwargs):
            return Redirect(options, scale=self.scale).run(stock.AttnAddedKVProcessor2_0(), self, *inputs)
        heads_share_mask = (
            kind in _PASS_MASK_ON
            and attention_mask is not None
            and self.is_unpatched()
            and attention_mask.ndim == 3
            and attention_mask.shape[0] == hidden_states.shape[0]
        )
        return self.run_processor(Redirect(options, layer=self, heads_share_mask=heads_share_mask), *inputs, **kwargs)

    def may_stand_in(self, kwargs: dict[str, Any]) -> bool:
        """Whether our code may run in place of the processor's: all arguments are known, and nothing is patched."""
        return all(name in _KNOWN_ARGUMENTS for name in kwargs) and self.is_unpatched() and why_taken_over() is None

    def is_unpatched(self) -> bool:
        return _are_unpatched(type(self), type(self.processor)) and not any(name in self.__dict__ for name in _HELPERS)


@run_while_compiling
def _are_unpatched(layer_class: type[Swapped], processor_class: Any) -> bool:
    methods = [getattr(layer_class.stock_class, name) for name in ("forward", *_HELPERS)]
    return all(is_original(method, stock) for method in (*methods, processor_class.__call__))


def choose(module: nn.Module) -> type[Swapped] | str | None:
    processor = getattr(module, "processor", None)
    if not callable(processor) or not any(cls.__module__.startswith("diffusers.") for cls in type(module).__mro__):
        return None
    stock_class = module.stock_class if isinstance(module, Swapped) else type(module)
    is_general = stock_class.forward is stock.Attention.forward
    if is_general and type(processor) in (*_PLAIN, *_ADDED_KV, FlashAttnProcessor):
        return AttentionLayer
    if reason := _why_other_backend(processor):
        return reason
    names = names_used(processor, "__call__") | names_used(stock_class, "forward")
    if not FUSED_ATTENTION & names:
        has_softmax = names & {"softmax", "get_attention_scores"}
        return RedirectedLayer if has_softmax else _BY_HAND.format(type(processor).__name__)
    return AttentionLayer if is_general else ProcessorLayer


class _KeptKeys:
    """Stands in for a mask in the models' `((1 - mask.to(dtype)) * -10000).unsqueeze(1)`, and comes out as bool."""

    ndim = 2

    def __init__(self, keep: Tensor) -> None:
        self.keep = keep

    def to(self, *args: Any, **kwargs: Any) -> "_KeptKeys":
        return _KeptKeys(self.keep.to(*args, **kwargs))

    def __rsub__(self, one: float) -> "_KeptKeys":
        return self

    def __mul__(self, fill: float) -> "_KeptKeys":
        return self

    def unsqueeze(self, dim: int) -> Tensor:
        # Softmax ignores a bias that all keys share, so a sample with no key kept sees them all.
        return (self.keep == self.keep.amax(-1, keepdim=True)).unsqueeze(dim)


class PaddingHook:
    """Keeps a model's text mask from becoming a bias.

    Inside a layer, only its values tell -10000 padding from a soft bias, and reading them would wait for the GPU.
    At the model's entrance the dtype tells: a bool or integer mask can't be soft.
    """

    def __init__(self, layers: list[stock.Attention]) -> None:
        self.layers = layers

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        mask = kwargs.get("encoder_attention_mask")
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask.is_floating_point():
            return None
        for layer in self.layers:
            kind = type(layer.processor)
            if not isinstance(layer, AttentionLayer) or not (kind in _PASS_MASK_ON or kind is FlashAttnProcessor):
                return None
            if kind in _PLAIN and not layer.may_stand_in(kwargs.get("cross_attention_kwargs") or {}):
                return None  # the processor itself will run, and may add the mask to its scores
            if kind not in _PLAIN and kind is not FlashAttnProcessor and not layer.is_unpatched():
                return None
        return args, {**kwargs, "encoder_attention_mask": _KeptKeys(mask)}


def _makes_the_known_bias(forward: Any) -> bool:
    """Whether this version of diffusers has the expression that `_KeptKeys` goes through."""
    try:
        source = inspect.getsource(forward)
    except OSError:
        return False
    return "(1 - encoder_attention_mask.to(" in source and "encoder_attention_mask.unsqueeze(1)" in source


def attach(module: nn.Module) -> None:
    forward = type(module).forward
    if forward in (UNet2DConditionModel.forward, PixArtTransformer2DModel.forward) and _makes_the_known_bias(forward):
        detach(module)
        layers = [layer for layer in module.modules() if isinstance(layer, stock.Attention)]
        module.register_forward_pre_hook(PaddingHook(layers), with_kwargs=True)


def detach(module: nn.Module) -> None:
    remove_pre_hooks(module, PaddingHook)
