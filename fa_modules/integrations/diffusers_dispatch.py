"""The short way into processors that call diffusers' `dispatch_attention_fn`, and the only one into its Ulysses mode.

diffusers' list of backend names is closed, so `_native_attention` goes in front of its default backend.
It serves the calls that a swapped layer makes through `run`, and passes all others on as they are.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from diffusers.models import attention_dispatch
from torch import Tensor

from fa_modules.functional import attention
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.redirect import Redirect
from fa_modules.integrations.takeover import is_original

_REGISTRY, _NATIVE = attention_dispatch._AttentionBackendRegistry, attention_dispatch.AttentionBackendName.NATIVE
_KNOWN_ARGUMENTS = frozenset(
    ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "_parallel_config")
)
_LENGTH, _HEADS = 1, 2

_stock_native = _REGISTRY._backends[_NATIVE]
_serving: ContextVar[Redirect | None] = ContextVar("fa_modules.diffusers_dispatch", default=None)


def backend_of(processor: Any) -> str:
    """The name of the diffusers backend that this processor dispatches to."""
    backend = getattr(processor, "_attention_backend", None) or _REGISTRY._active_backend
    return getattr(backend, "value", backend)


def is_in_front() -> bool:
    return _REGISTRY._backends[_NATIVE] is _native_attention


def run(redirect: Redirect, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `redirect.run`, but it sees only what is dispatched, so the layer's other operations cost nothing more."""
    token = _serving.set(redirect)
    try:
        return function(*args, **kwargs)
    finally:
        _serving.reset(token)


def _native_attention(*args: Any, **kwargs: Any) -> Any:
    redirect = None if torch.compiler.is_compiling() else _serving.get()
    if redirect is None:
        return _stock_native(*args, **kwargs)
    if args or not _is_plain_call(kwargs):  # diffusers' own code works out what to ask of PyTorch's attention
        return redirect.run(_stock_native, *args, **kwargs)
    redirect.was_used = True
    q, k, v, mask = kwargs["query"], kwargs["key"], kwargs["value"], kwargs["attn_mask"]
    if mask is not None and mask.ndim == 2:
        mask = mask[:, None, None]
    options = {"dropout_p": kwargs["dropout_p"], "scale": kwargs["scale"], **redirect.options}
    if (parallel := kwargs["_parallel_config"]) is not None:
        return _ulysses(q, k, v, mask, parallel.context_parallel_config._ulysses_mesh.get_group(), options)
    return attention(q, k, v, **mask_arguments(mask), **options)


def _is_plain_call(call: dict[str, Any]) -> bool:
    if call.keys() != _KNOWN_ARGUMENTS or call["is_causal"] or not is_original(_stock_native, attention_dispatch):
        return False
    q, k, mask, parallel = call["query"].shape, call["key"].shape, call["attn_mask"], call["_parallel_config"]
    if len(q) != 4 or len(k) != 4 or q[0] != k[0] or q[_HEADS] != k[_HEADS]:
        return False
    if mask is not None and not (isinstance(mask, Tensor) and (mask.ndim == 4 or mask.shape == k[:2])):
        return False
    if parallel is None:
        return True
    config = parallel.context_parallel_config
    return config.ring_degree == 1 and not config.ulysses_anything and q[_HEADS] % config.ulysses_degree == 0


def _ulysses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, group: Any, options: dict[str, Any]) -> Tensor:
    """Trade a part of the length for a part of the heads, attend, and trade back.

    diffusers' own version would run attention again in its backward, out of our reach.
    """
    if mask is not None and mask.shape[-1] == k.shape[_LENGTH]:  # split along with the keys
        parts = [torch.empty_like(mask, memory_format=torch.contiguous_format) for _ in range(group.size())]
        dist.all_gather(parts, mask.contiguous(), group=group)
        mask = torch.cat(parts, -1)
    exchange = attention_dispatch.SeqAllToAllDim.apply
    q, k, v = (exchange(group, x, _HEADS, _LENGTH) for x in (q, k, v))
    return exchange(group, attention(q, k, v, **mask_arguments(mask), **options), _LENGTH, _HEADS)


_REGISTRY._backends[_NATIVE] = _native_attention
