"""The general adapter: a layer runs its own code, and its attention comes to us, whether fused or written by hand."""

import math
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fa_modules.core.subclasses import unknown_subclass
from fa_modules.core.torch_internals import (
    LACKED_BY_HANDWRITTEN,
    builtin_sdpa,
    is_compiling,
    is_parameter_or_its_view,
    is_transformed,
    with_side_effects,
)
from fa_modules.functional import attention
from fa_modules.functional.sdpa import laid_out_like, scaled_dot_product_attention
from fa_modules.integrations.callers import follow_recomputation, frames_within, is_our_call
from fa_modules.integrations.handwritten.chain import is_plain, name_of
from fa_modules.integrations.handwritten.deferred import DeferredChain, deferred_in, new_deferred, with_values
from fa_modules.integrations.handwritten.products import PRODUCTS, parse_product
from fa_modules.integrations.handwritten.steps import note_constant
from fa_modules.integrations.handwritten.traced import TracedChains
from fa_modules.integrations.layer import Swapped, record_stock_call, report_stock_call
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.survey import names_used
from fa_modules.integrations.takeover import why_taken_over
from fa_modules.integrations.versions import why_too_old

# PyTorch's, and the ways to it through PyTorch's projections and through diffusers.
FUSED_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward", "dispatch_attention_fn"}
PRODUCT_NAMES = {"matmul", "mm", "bmm", "baddbmm", "einsum"}
SOFTMAX_NAMES = {"softmax", "Softmax"}
MAP_REQUESTS = ("output_attentions", "need_weights", "return_attention", "return_attn")

_PRODUCTS = {torch.einsum, torch.linalg.matmul, Tensor.__matmul__} | {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "baddbmm")
}
_SOFTMAXES = {torch.softmax, Tensor.softmax, F.softmax, torch.special.softmax}
_CONSTANTS = {torch.tensor, torch.scalar_tensor}
_MULTI_HEAD = F.multi_head_attention_forward
_INTERCEPTED = {builtin_sdpa, _MULTI_HEAD, *_CONSTANTS, *_PRODUCTS, *_SOFTMAXES}
_UNFLATTEN = Tensor.unflatten


class Redirect(TorchFunctionMode):
    """Takes over attention in this thread, for one call of one layer. What it has to leave, it reports for `layer`."""

    def __init__(
        self,
        options: dict[str, Any],
        *,
        layer: nn.Module | None = None,
        scale: float | None = None,
        heads_share_mask: bool = False,
        wants_map: bool = False,
    ) -> None:
        super().__init__()
        self.options, self.layer = options, layer
        self.default_scale, self.heads_share_mask, self.wants_map = scale, heads_share_mask, wants_map
        self.traced = TracedChains() if is_compiling() else None
        self.was_used = self.was_reported = False
        self.other_products: list[tuple[tuple[int, ...], str]] = []  # those computed as they are: shape and reason

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.traced is not None:
            # In a checkpointed region, the compiler takes the first entry into any mode for a side effect.
            with_side_effects(self._enter_and_leave)
        with self:
            return function(*args, **kwargs)

    def _enter_and_leave(self) -> None:
        with self:
            pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.traced is not None or is_compiling():  # an eager layer may call a compiled function
            return with_side_effects(self._trace, func, args, kwargs or {})
        if func in _INTERCEPTED and all(issubclass(kind, Tensor) for kind in types):  # not torch.fx's proxies
            return self._intercept(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)  # nearly every operation of the layer: keep it short

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is builtin_sdpa:
            return self._fused_attention(args, kwargs)
        if func is _MULTI_HEAD:
            self.report("the compiler hides the attention within F.multi_head_attention_forward")
        if func is _UNFLATTEN:  # inside a mode, the compiler can't trace this method
            func = torch.unflatten
        # Between two graphs nothing would drop the scores, and some compilers make calls of their own under this mode.
        if self.traced is None or not (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
            return func(*args, **kwargs)
        name = name_of(func)
        if name.endswith("activation_checkpoint"):  # the compiler would trace its function without this mode
            self.traced.open = []
            twin = self._twin()
            result = func(lambda *inputs, **named: twin.run(args[0], *inputs, **named), *args[1:], **kwargs)
            self.was_used = self.was_used or twin.was_used
            return result
        if self.wants_map or not (self.traced.open or name in PRODUCTS):
            return func(*args, **kwargs)
        return self.traced.call(self, func, args, kwargs)

    def _intercept(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _CONSTANTS:  # it may be the value of a mask
            constant = func(*args, **kwargs)
            note_constant(constant, args[0] if args else None)
            return constant
        if func in _SOFTMAXES:
            if self.other_products and args and is_plain(args[0]):
                self._report_missed_scores(args[0])
            return func(*args, **kwargs)
        frames = frames_within(sys._getframe(2), _RUN)
        if is_our_call(frames):
            return func(*args, **kwargs)
        if deferred := deferred_in(args, kwargs):
            if func in _PRODUCTS and any(x.chain.has_softmax for x in deferred):
                return func(*args, **kwargs)  # the second product, which the weights see to
            args, kwargs = with_values(args, kwargs, name_of(func))
        if not follow_recomputation(frames, self._twin):
            self.report("its attention lies in a checkpoint that would recompute it without us")
            return func(*args, **kwargs)
        if func is _MULTI_HEAD:
            return self._multi_head_attention(args, kwargs)
        return self._fused_attention(args, kwargs) if func is builtin_sdpa else self._product(func, args, kwargs)

    def _report_missed_scores(self, scores: Tensor) -> None:
        """A softmax as large as an earlier product shows that the product was attention's after all."""
        reasons = [reason for shape, reason in self.other_products if math.prod(shape) == scores.numel()]
        if reasons:
            self.report(reasons[-1])

    def _twin(self) -> "Redirect":
        settings = {"scale": self.default_scale, "heads_share_mask": self.heads_share_mask, "wants_map": self.wants_map}
        return Redirect(self.options, layer=self.layer, **settings)  # type: ignore[arg-type]

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        product = parse_product(name_of(func), args, kwargs)
        if product is None:
            return func(*args, **kwargs)
        operands = (product.left.tensor, product.right.tensor)
        has_one_matrix = not product.is_einsum and operands[0].ndim > 2 and operands[1].ndim == 2
        if has_one_matrix or any(map(is_parameter_or_its_view, operands)):
            return func(*args, **kwargs)  # a projection, and not worth a copy of its weights
        if self.wants_map:
            obstacle = "it was asked for its attention map"
        elif not all(is_plain(x) and (x.is_cuda or x.is_cpu) for x in operands):
            obstacle = f"it multiplies a {type(operands[0]).__name__} on the {operands[0].device.type} device"
        elif is_transformed() or torch.jit.is_tracing():
            obstacle = "hand-written attention is left alone under torch.func and TorchScript"
        elif LACKED_BY_HANDWRITTEN:
            obstacle = f"this version of PyTorch lacks {LACKED_BY_HANDWRITTEN[0]}"
        else:
            chain = DeferredChain(product, self, func, args)
            assert chain.newest is not None
            return new_deferred(chain, chain.newest)
        self.note_product(product.shape, obstacle)
        return func(*args, **kwargs)

    def report(self, reason: str) -> None:
        """Softmax attention runs as the layer wrote it. That is never an error, since no swap promised otherwise."""
        self.was_reported = True
        if self.layer is not None:
            report_stock_call(self.layer, reason)

    def note_product(self, shape: tuple[int, ...], reason: str) -> None:
        """A product was computed as it is, which matters only if it turns out to be attention's."""
        self.other_products = [*self.other_products, (shape, reason)]

    def _fused_attention(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if any(isinstance(x, Tensor) and x.is_nested for x in (*args, *kwargs.values())):
            self.report("its attention takes nested tensors")
            return builtin_sdpa(*args, **kwargs)
        return self.attend(*args, **kwargs)

    def _multi_head_attention(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """A mode sees this function as a single call, so a copy of it runs, whose fused attention is ours."""
        if kwargs["need_weights"]:
            self.report("it passes need_weights=True to F.multi_head_attention_forward")
        elif unknown_subclass(args):
            self.report("it passes a tensor subclass to F.multi_head_attention_forward")
        else:
            changes = {"has_torch_function": lambda _: False, "scaled_dot_product_attention": self.attend}
            copy = FunctionType(
                _MULTI_HEAD.__code__, _MULTI_HEAD.__globals__ | changes, closure=_MULTI_HEAD.__closure__
            )
            copy.__defaults__ = _MULTI_HEAD.__defaults__
            return copy(*args, **kwargs)
        return _MULTI_HEAD(*args, **kwargs)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        self.was_used = True
        options = {"dropout_p": dropout_p, "scale": self.default_scale if scale is None else scale, **self.options}
        alike = query.ndim == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]
        if attn_mask is None or attn_mask.ndim != 4 or is_causal or not alike:
            return scaled_dot_product_attention(
                query, key, value, attn_mask, is_causal=is_causal, enable_gqa=enable_gqa, **options
            )
        masks = mask_arguments(attn_mask[:, :1] if self.heads_share_mask else attn_mask)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return laid_out_like(query, attention(q, k, v, **masks, **options))


_RUN = Redirect.run.__code__


class RedirectedLayer(Swapped):
    is_certain = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if reason := why_taken_over():
            self.report_stock_call(reason)
            return super().forward(*args, **kwargs)
        wants_map = any(kwargs.get(name) is True for name in MAP_REQUESTS)
        redirect = Redirect(self.attention_options, layer=self, wants_map=wants_map)
        result = redirect.run(super().forward, *args, **kwargs)
        # Batched products without a softmax: linear attention, perhaps. That is worth a line, but no warning.
        reasons = [reason for shape, reason in redirect.other_products if len(shape) > 2]
        if reasons and not (redirect.was_used or redirect.was_reported):
            record_stock_call(self, reasons[0])
        return result


def choose(module: nn.Module) -> type[Swapped] | str | None:
    """Watch any layer whose code can reach what attention is made of. Its calls show whether that is attention."""
    names = names_used(module, "forward")
    if names & FUSED_ATTENTION and "fa_modules" not in names:
        return RedirectedLayer
    if not _has_both_halves(module, names) or ("ALL_ATTENTION_FUNCTIONS" in names and why_too_old("transformers")):
        return None
    if names & {"register_hook", "retain_grad"}:
        return "it takes the gradient of a tensor within it, which may be its attention map"
    return RedirectedLayer


def _has_both_halves(module: nn.Module, names: frozenset[str]) -> bool:
    """A product and a softmax, either of which may be a small module such as `nn.Softmax`."""
    if any(isinstance(child, nn.Softmax) for child in module.children()):
        names |= SOFTMAX_NAMES
    for half, other in ((SOFTMAX_NAMES, PRODUCT_NAMES), (PRODUCT_NAMES, SOFTMAX_NAMES)):
        if names & half:
            leaves = (names_used(child, "forward") for child in module.children() if not child._modules)
            return bool(names & other) or any(within & other and not within & half for within in leaves)
    return False
