"""Under `torch.compile`, every call of a chain is traced as it is, and only the second product is replaced.

The compiler then drops the scores and weights, unless something else uses them.
"""

from typing import Any

from torch import Tensor

from fa_modules.core.torch_internals import graph_being_traced
from fa_modules.integrations.handwritten.chain import (
    FACTORIES,
    FOLLOWERS,
    PROPERTIES,
    Chain,
    Watcher,
    each_argument,
    is_plain,
    name_of,
    substituted,
)
from fa_modules.integrations.handwritten.fusion import Fused
from fa_modules.integrations.handwritten.products import PRODUCTS, parse_product
from fa_modules.integrations.handwritten.steps import Slot


class TracedChains:
    """The chains of one call of a layer, each with the slots of its tensors, newest first."""

    def __init__(self) -> None:
        self.open: list[tuple[Chain, list[Slot]]] = []
        self.graph = ""  # that they belong to

    def call(self, watcher: Watcher, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if self.open and self.graph != graph_being_traced():
            self.open = []  # the graph before the break has had to compute them
        if name in PROPERTIES or name in FACTORIES:
            return func(*args, **kwargs)
        touched = [(chain, slots) for chain, slots in self.open if _touches(slots, name, args, kwargs)]
        result = None
        for chain, slots in sorted(touched, key=lambda entry: not entry[0].has_softmax):
            if result is None:
                result = _follow(chain, slots, func, name, args, kwargs)
                if result is not None:
                    continue
            chain.end(name)
        if result is None and _changes_in_place(name, kwargs):
            for chain, _ in self.open:  # the compiler shows us no `.data` or `.mT`, so it may be a view of any of them
                chain.end(name)
        self.open = [(chain, slots) for chain, slots in self.open if chain.newest is not None and not chain.is_fused]
        if result is not None:
            return result
        product = parse_product(name, args, kwargs) if name in PRODUCTS else None
        result = func(*args, **kwargs)
        if product is not None and is_plain(product.left.tensor) and is_plain(product.right.tensor):
            chain = Chain(product, watcher)
            assert chain.newest is not None
            chain.newest.value = result
            self.open, self.graph = [*self.open, (chain, [chain.newest])], graph_being_traced()
        return result


def _follow(chain: Chain, slots: list[Slot], func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    slot_args, slot_kwargs = substituted(args, kwargs, lambda x: _as_slot(slots, x))
    if name in PRODUCTS:
        fused = chain.finish(name, slot_args, slot_kwargs)
        if isinstance(fused, str):
            chain.end(name, fused)
        return fused.run() if isinstance(fused, Fused) else None
    noted = chain.extend(name, slot_args, slot_kwargs)
    if noted is None:
        return None
    slot = noted[1]
    slot.value = func(*args, **kwargs)
    slots.insert(0, slot)
    return slot.value


def _as_slot(slots: list[Slot], x: Any) -> Any:
    if isinstance(x, Tensor):
        for slot in slots:
            if slot.value is x:
                return slot
    return x


def _touches(slots: list[Slot], name: str, args: Any, kwargs: Any) -> bool:
    used = args[:1] if name in FOLLOWERS else each_argument(args, kwargs)
    return any(isinstance(_as_slot(slots, x), Slot) for x in used)


def _changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__invert__", "__int__", "__iter__"))
    return name.endswith("_") or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
