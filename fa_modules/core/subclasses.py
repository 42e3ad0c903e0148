"""Tells the tensor subclasses in a call apart. It goes by their names, since importing DTensor takes a second."""

from collections.abc import Iterable

from torch import Tensor, nn

from fa_modules.core.torch_internals import run_while_compiling

DTENSOR = "torch.distributed.tensor.DTensor"
# These stand in for an ordinary tensor, and pass our operators on to it.
STAND_INS = (
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
)
_ORDINARY = (type(None), Tensor, nn.Parameter)


def subclasses_among(values: Iterable[object]) -> list[type]:
    return [type(x) for x in values if type(x) not in _ORDINARY and isinstance(x, Tensor)]


def has_dtensor(values: Iterable[object]) -> bool:
    kinds = subclasses_among(values)
    return bool(kinds) and any([_is_dtensor(kind) for kind in kinds])  # noqa: C419, for the compiler


def unknown_subclass(values: Iterable[object]) -> str | None:
    """The name of a subclass with code of its own, which may give attention another meaning than we would."""
    for kind in subclasses_among(values):
        if name := _name_if_unknown(kind):
            return name
    return None


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


@run_while_compiling
def _is_dtensor(kind: type) -> bool:
    return DTENSOR in map(_full_name, kind.__mro__)


@run_while_compiling
def _name_if_unknown(kind: type) -> str | None:
    for base in kind.__mro__:
        known = base in nn.Parameter.__mro__ or _full_name(base) in (DTENSOR, *STAND_INS)
        if not known and vars(base).keys() & {"__torch_function__", "__torch_dispatch__"}:
            return kind.__name__
    return None
