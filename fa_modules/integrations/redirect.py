"""The general adapter: a layer runs its own code, and its calls of PyTorch's fused attention come to us."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_modules.functional import attention
from fa_modules.functional.sdpa import laid_out_like, scaled_dot_product_attention
from fa_modules.integrations.layer import Swapped
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.survey import names_used

FUSED_ATTENTION = {"scaled_dot_product_attention", "dispatch_attention_fn"}  # PyTorch's, and diffusers' way to it
# Looked up once, because a mode sees every operation of the layer. The first is the builtin, whoever patches `F`.
_STOCK_ATTENTION, _UNFLATTEN = torch._C._nn.scaled_dot_product_attention, Tensor.unflatten


class Redirect(TorchFunctionMode):
    """Takes over `F.scaled_dot_product_attention` in this thread, for one call of one layer."""

    def __init__(self, options: dict[str, Any], *, scale: float | None = None, heads_share_mask: bool = False) -> None:
        super().__init__()
        self.options = options
        self.default_scale = scale
        self.heads_share_mask = heads_share_mask
        self.was_used = False

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # In a checkpointed region, the compiler takes the first entry into any mode for a side effect.
            # This one leaves none, so make that first entry with the check off.
            torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(self._enter_and_leave)
        with self:
            return function(*args, **kwargs)

    def _enter_and_leave(self) -> None:
        with self:
            pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _STOCK_ATTENTION:
            func = self.attend
        elif func is _UNFLATTEN:  # inside a mode, the compiler can't trace this method
            func = torch.unflatten
        return func(*args, **kwargs) if kwargs else func(*args)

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


class RedirectedLayer(Swapped):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        redirect = Redirect(self.attention_options)
        result = redirect.run(super().forward, *args, **kwargs)
        if not redirect.was_used:
            self.report_stock_call("it did not call scaled_dot_product_attention")
        return result


def choose(module: nn.Module) -> type[Swapped] | str | None:
    names = names_used(type(module), "forward")
    if not names & FUSED_ATTENTION or "fa_modules" in names:
        return None
    if "checkpoint" in names:
        return "it checkpoints part of its own forward, which would be recomputed with stock attention"
    return RedirectedLayer
