"""What a family of attention kernels is given, and what it tells the host. `host/families.py` lists the families."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from .arguments import Call, Variant
from .parts.mask_rules import MaskRules
from .parts.scales import Gradient, Tangents
from .plan import Plan
from .runtime.buffers import Buffer

Pass = Literal["forward", "backward", "bias_grad", "tangent"]

# Fields of `Inputs` and `Options` that `parts/` implements, in groups for `Family.accepts`.
MASK_RULES = frozenset(MaskRules._fields)
PADDING = frozenset({"key_mask", "query_mask"})
PACKING = frozenset({"cu_seqlens_q", "cu_seqlens_k"})
DROPOUT = frozenset({"dropout_p", "seed"})


class Forward(NamedTuple):
    """Fills `out`, `lse`, and `call.softmax` and `call.residual` for the derivatives."""

    plan: Plan
    call: Call
    out: Buffer
    lse: Buffer | None


class Backward(NamedTuple):
    """The pass "backward" fills `grads` and `gradient.delta`. After it, "bias_grad" fills `grad_bias`.

    A "backward" may fill `grad_bias` or `gradient.key_norms` on its way, and then returns their names.
    """

    plan: Plan
    call: Call
    out: Buffer
    grad_out: Buffer  # as the caller gave it; `gradient.out` is what attention kernels read
    gradient: Gradient
    grads: tuple[Buffer, Buffer, Buffer]  # dq, dk and dv
    grad_bias: Buffer | None  # in fp32 it is added to, and comes zeroed; see `portable.partial_sums.bias_grad_sums`
    hi_lo: Any  # under "auto", this pass's own `Call.hi_lo`
    owns_keys: bool  # nobody reads k and v after this call, so a pass may `Script.reuse` them


class Tangent(NamedTuple):
    """Fills `out_dot` and `lse_dot`."""

    plan: Plan
    call: Call
    out: Buffer
    tangents: Tangents
    out_dot: Buffer
    lse_dot: Buffer
    hi_lo: Any  # as in `Backward`


class Family(NamedTuple):
    name: str
    platform: Literal["portable", "hopper"]  # what `explain` calls it
    # The optional fields of `Inputs` and `Options` that it implements. It never sees a call that uses another.
    accepts: frozenset[str]
    # Each adds to `plan.script` the launches for a `Forward`, `Backward` or `Tangent`, in one variant.
    passes: Mapping[Pass, Callable[[Any, Variant], set[str] | None]]
    # Why it leaves one of its passes to a later family, as in "it needs sm90"; None if it takes it.
    refusal: Callable[[Pass, Plan, Variant], str | None] = lambda kind, plan, variant: None
