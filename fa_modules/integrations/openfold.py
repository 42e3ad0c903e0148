"""The adapter for OpenFold's MSA and triangle attention, and their copies in ESMFold, Boltz, OpenFold3 and Protenix.

These are usually vendored, so a module is known by its class name, parts and signature, and not by its package.
A copy that differs in any of them is not for this adapter: it keeps its own code, like any hand-written layer.
"""

import inspect
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fa_modules.blocks import msa
from fa_modules.blocks.base import AttentionBlock
from fa_modules.integrations.layer import Swapped

# With these arguments the copies pick a kernel, as OpenFold does with `msa.OPENFOLD_HINTS`.
KERNEL_CHOICES = ("use_kernels", "use_cueq_triangle_kernels", "use_triton_triangle_kernels", "triangle_attention")
SMALLEST_INF = 1e4  # a module whose `inf` is less would leave some weight on the keys that it masks


class _EvoformerLayer(Swapped):
    replaces_children = True


class FlashRowAttention(_EvoformerLayer):
    def forward(self, m: Tensor, z: Tensor | None = None, mask: Tensor | None = None, *args: Any, **hints: Any) -> Any:
        z = None if z is None else z[(None,) * (m.ndim - z.ndim)]
        return _run_block(msa.MSARowAttentionWithPairBias, self, (m, z, _kept_keys(mask, m, -1), *args), hints)


class FlashColumnAttention(_EvoformerLayer):
    def forward(self, m: Tensor, mask: Tensor | None = None, *args: Any, **hints: Any) -> Any:
        return _run_block(msa.MSAColumnAttention, self, (m, _kept_keys(mask, m, -2), *args), hints)


class FlashColumnGlobalAttention(_EvoformerLayer):
    def forward(self, m: Tensor, mask: Tensor | None = None, *args: Any, **hints: Any) -> Any:
        hints["_query_weights"] = _broadcast(mask, m) if isinstance(mask, Tensor) else None
        return _run_block(msa.MSAColumnGlobalAttention, self, (m, _kept_keys(mask, m, -2), *args), hints)


class FlashTriangleAttention(_EvoformerLayer):
    starting: bool

    def forward(self, x: Tensor, mask: Tensor | None = None, *args: Any, **hints: Any) -> Any:
        keep = _kept_keys(mask, x, -1 if self.starting else -2)
        # The block reads `starting`, so one class serves both nodes.
        return _run_block(msa.TriangleAttentionStartingNode, self, (x, keep, *args), hints)


class OpenFold3TriangleAttention(FlashTriangleAttention):
    @property
    def linear(self) -> Any:
        return self.linear_z


def _run_block(block: type[nn.Module], layer: Swapped, args: tuple[Any, ...], hints: dict[str, Any]) -> Any:
    """Our block's `forward`, on the other library's module."""
    return block.forward(layer, *args, **{name: hint for name, hint in hints.items() if name not in KERNEL_CHOICES})


def _broadcast(mask: Tensor, x: Tensor) -> Tensor:
    """OpenFold takes a mask of any shape that broadcasts. One that doesn't is left for the block to name."""
    mask = mask[(None,) * (x.ndim - 1 - mask.ndim)]
    fits = x.ndim >= 3 and mask.shape[-2] in (1, x.shape[-3]) and mask.shape[-1] in (1, x.shape[-2])
    return mask.expand(*mask.shape[:-2], *x.shape[-3:-1]) if fits else mask


def _kept_keys(mask: Tensor | None, x: Tensor, key_dim: int) -> Tensor | None:
    """OpenFold adds inf × (mask − 1) to the scores, so only the keys with a row's highest value get any weight."""
    if not isinstance(mask, Tensor):
        return mask
    mask = _broadcast(mask, x)
    if mask.dtype == torch.bool or mask.numel() == 0:
        return mask
    return (mask == mask.amax(key_dim, keepdim=True)) & (mask != 0)


class _Kind(NamedTuple):
    class_name: str  # of the class that defines `forward`
    mixin: type[Swapped]
    layers: tuple[str, ...]  # all but those of the gated attention
    gated: str
    attributes: tuple[str, ...]


KINDS = (
    _Kind("MSAAttention", FlashRowAttention, ("layer_norm_m", "layer_norm_z", "linear_z"), "mha", ("c_in", "c_z")),
    _Kind("MSAColumnAttention", FlashColumnAttention, ("_msa_att.layer_norm_m",), "_msa_att.mha", ("c_m",)),
    _Kind("MSAColumnGlobalAttention", FlashColumnGlobalAttention, ("layer_norm_m",), "global_attention", ("c_in",)),
    _Kind("TriangleAttention", FlashTriangleAttention, ("layer_norm", "linear"), "mha", ("c_in", "starting")),
    _Kind("TriangleAttention", OpenFold3TriangleAttention, ("layer_norm", "linear_z"), "mha", ("c_in", "starting")),
)


def choose(module: nn.Module) -> type[Swapped] | None:
    if isinstance(module, AttentionBlock):
        return None  # ours, under the same names
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    for kind in KINDS:
        is_named = kind.class_name == re.sub("^EsmFold", "", owner.__name__)
        if is_named and _has_parts(module, kind) and _has_signature(module, kind):
            return kind.mixin if getattr(module, "inf", SMALLEST_INF) >= SMALLEST_INF else None
    return None


def _has_parts(module: nn.Module, kind: _Kind) -> bool:
    layers = [*kind.layers, *(f"{kind.gated}.linear_{letter}" for letter in "qkvgo")]
    present = dict(module.named_modules(remove_duplicate=False))
    if not all(name in present for name in layers) or not all(hasattr(module, name) for name in kind.attributes):
        return False
    # The layers are called as modules, so what lies inside them, such as LoRA, still applies. Nothing else would.
    inside = tuple(f"{name}." for name in layers)
    parts = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    parts += [name for name, part in present.items() if isinstance(part, nn.Dropout)]
    return hasattr(present[kind.gated], "c_hidden") and all(name.startswith(inside) for name in parts)


def _has_signature(module: nn.Module, kind: _Kind) -> bool:
    theirs, ours = (list(inspect.signature(cls.forward).parameters)[1:] for cls in (type(module), kind.mixin))
    inputs = ours[: ours.index("mask") + 1]
    hints = theirs[len(inputs) :]
    return theirs[: len(inputs)] == inputs and set(hints) <= {"chunk_size", *msa.OPENFOLD_HINTS, *KERNEL_CHOICES}
