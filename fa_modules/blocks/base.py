"""What all attention blocks share: their settings, and the checks of their arguments."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor, nn

from fa_modules.core.checks import check_settings, check_tensor
from fa_modules.core.torch_internals import autocast_dtype
from fa_modules.core.value_checks import checked_mask
from fa_modules.padding import Padding


class AttentionBlock(nn.Module):
    """A module that passes `attention_options` to `attention`. `swap_attention` can change them later."""

    def __init__(self, precision: str, backend: str, deterministic: bool | None) -> None:
        super().__init__()
        self.attention_options = check_settings(precision, backend, deterministic)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.attention_options.items())


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def check_features(name: str, x: Tensor, axes: Sequence[str], channels: int) -> None:
    """Raise unless `x` is a floating-point `[*batch, *axes, channels]`."""
    check_tensor(name, x)
    if not x.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.ndim <= len(axes) or x.shape[-1] != channels:
        raise ValueError(f"{name} must have the shape [*batch, {', '.join(axes)}, {channels}], got {list(x.shape)}")


def check_beside(name: str, x: Tensor, owner: Tensor, batch: Sequence[int], rest: Sequence[int]) -> None:
    """Raise unless `x` lies on `owner`'s device and is `[*batch, *rest]`, where a batch size may be 1."""
    check_tensor(name, x)
    if x.device != owner.device:
        raise ValueError(f"{name} must be on the input's device, {owner.device}, got {x.device}")
    fits = x.ndim == len(batch) + len(rest) and tuple(x.shape[len(batch) :]) == tuple(rest)
    if not (fits and all(size == full or size == 1 for size, full in zip(x.shape, batch, strict=False))):
        raise ValueError(f"{name} must have the shape {[*batch, *rest]} (a batch size may be 1), got {list(x.shape)}")


def position_mask(name: str, mask: Tensor | Padding | None, x: Tensor, axes: int = 1) -> Tensor | None:
    """The checked mask over the last `axes` dimensions of `x` before its channels."""
    if mask is None:
        return None
    if isinstance(mask, Padding):
        mask = mask.mask
    check_beside(name, mask, x, x.shape[: -1 - axes], x.shape[-1 - axes : -1])
    return checked_mask(name, mask) if mask.is_cpu else mask


def cleared(x: Tensor, keep: Tensor | None) -> Tensor:
    """`x` with zeros where `keep` is zero. A product with the mask would let NaN through."""
    return x if keep is None else torch.where(keep.bool().unsqueeze(-1), x, 0)


def autocast_once(x: Tensor) -> Tensor:
    """Cast as autocast would. Left to itself, it makes and saves a copy of `x` for each projection."""
    dtype = autocast_dtype(x.device)
    return x.to(dtype) if dtype is not None and x.dtype == torch.float32 else x
