"""The adapter for OpenFold's MSA and triangle attention, and for copies of them such as ESMFold's.

OpenFold is usually vendored, so its modules are known by class name, parts and signature, and not by package.
"""

import inspect
import re
from typing import NamedTuple

from torch import nn

from fa_modules.blocks import msa
from fa_modules.blocks.base import AttentionBlock
from fa_modules.integrations.layer import Swapped


class FlashRowAttention(Swapped):
    forward = msa.MSARowAttentionWithPairBias.forward


class FlashColumnAttention(Swapped):
    forward = msa.MSAColumnAttention.forward


class FlashColumnGlobalAttention(Swapped):
    forward = msa.MSAColumnGlobalAttention.forward


class FlashTriangleAttention(Swapped):
    forward = msa.TriangleAttentionStartingNode.forward  # it reads `starting`, and so serves both nodes


class _Kind(NamedTuple):
    mixin: type[Swapped]
    layers: tuple[str, ...]  # all but those of the gated attention
    gated: str
    attributes: tuple[str, ...]


# By the name of the class that defines `forward`.
KINDS = {
    "MSAAttention": _Kind(FlashRowAttention, ("layer_norm_m", "layer_norm_z", "linear_z"), "mha", ("c_in", "c_z")),
    "MSAColumnAttention": _Kind(FlashColumnAttention, ("_msa_att.layer_norm_m",), "_msa_att.mha", ("c_m",)),
    "MSAColumnGlobalAttention": _Kind(FlashColumnGlobalAttention, ("layer_norm_m",), "global_attention", ("c_in",)),
    "TriangleAttention": _Kind(FlashTriangleAttention, ("layer_norm", "linear"), "mha", ("c_in", "starting")),
}


def choose(module: nn.Module) -> type[Swapped] | str | None:
    if isinstance(module, AttentionBlock):
        return None  # ours, under the same names
    for cls in type(module).__mro__:
        kind = KINDS.get(re.sub("^EsmFold", "", cls.__name__))
        if kind is None:
            continue
        if kind.mixin is FlashRowAttention and getattr(module, "pair_bias", None) is False:
            return None  # the inside of a column attention, which is swapped as a whole
        if type(module).forward is not getattr(cls, "forward", None):
            return f"it overrides the forward of {cls.__name__}"
        return _why_parts_differ(module, kind) or _why_signature_differs(module, kind) or kind.mixin
    return None


def _why_parts_differ(module: nn.Module, kind: _Kind) -> str | None:
    layers = [*kind.layers, *(f"{kind.gated}.linear_{letter}" for letter in "qkvgo")]
    present = dict(module.named_modules(remove_duplicate=False))
    missing = [name for name in layers if name not in present]
    missing += [name for name in kind.attributes if not hasattr(module, name)]
    if not hasattr(present.get(kind.gated), "c_hidden"):
        missing.append(f"{kind.gated}.c_hidden")
    if missing:
        return f"it lacks OpenFold's {', '.join(missing)}"

    # The layers are called as modules, so what lies inside them, such as LoRA, still applies. Nothing else would.
    inside = tuple(f"{name}." for name in layers)
    parts = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    parts += [name for name, part in present.items() if isinstance(part, nn.Dropout)]
    extra = [name for name in parts if not name.startswith(inside)]
    return f"it has parts that OpenFold's lacks: {', '.join(extra)}" if extra else None


def _why_signature_differs(module: nn.Module, kind: _Kind) -> str | None:
    theirs, ours = (list(inspect.signature(cls.forward).parameters)[1:] for cls in (type(module), kind.mixin))
    inputs = ours[: ours.index("mask") + 1]
    hints = theirs[len(inputs) :]
    if theirs[: len(inputs)] == inputs and set(hints) <= {"chunk_size", *msa.OPENFOLD_HINTS}:
        return None
    return f"its forward takes ({', '.join(theirs)}), which is not OpenFold's signature"
