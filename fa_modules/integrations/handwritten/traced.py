"""Under `torch.compile`, every call of a chain is traced as it is, and only the second product is replaced.

The compiler then drops the scores and weights, unless something else uses them.
"""

from typing import Any

import torch
from torch import Tensor

from fa_modules.core.torch_internals import graph_being_traced, run_while_compiling, traced_graph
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
from fa_modules.integrations.handwritten.products import PRODUCTS, Product, parse_product
from fa_modules.integrations.handwritten.steps import Slot


class TracedChain(Chain):
    """A chain whose slots all have their values."""

    def __init__(self, product: Product, watcher: Watcher) -> None:
        super().__init__(product, watcher)
        self.slots: list[Slot] = []  # newest first
        self.nodes: list[int] = []  # of the compiler's graph, by `id`

    def hold(self, slot: Slot, value: Tensor) -> None:
        """`value` is the result of the very last call."""
        slot.value = value
        self.slots.insert(0, slot)
        if torch.compiler.is_dynamo_compiling():
            self.nodes.append(_newest_node())

    def follow(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a call that continues or finishes the chain."""
        slot_args, slot_kwargs = substituted(args, kwargs, self._as_slot)
        if name in PRODUCTS:
            return self._attend(name, slot_args, slot_kwargs)
        noted = self.extend(name, slot_args, slot_kwargs)
        if noted is None:
            return None
        step, slot = noted
        result = func(*args, **kwargs)
        if step.kind != "paste":  # an assignment has no result
            self.hold(slot, result)
        return slot.value

    def _attend(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if self.nodes and _has_hidden_use(tuple(self.nodes)):
            self.end(name, "its scores go through a step that the compiler hides, such as an assignment to a slice")
            return None
        fused = self.finish(name, args, kwargs)
        if isinstance(fused, str):
            self.end(name, fused)
        return fused.run() if isinstance(fused, Fused) else None

    def is_touched_by(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        used = args[:1] if name in FOLLOWERS else each_argument(args, kwargs)
        return any(isinstance(self._as_slot(x), Slot) for x in used)

    def _as_slot(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            for slot in self.slots:
                if slot.value is x:
                    return slot
        return x


class TracedChains:
    """The chains of one call of a layer."""

    def __init__(self) -> None:
        self.open: list[TracedChain] = []
        self.graph = ""  # that they belong to

    def call(self, watcher: Watcher, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if self.open and self.graph != graph_being_traced():
            self.open = []  # the graph before the break has had to compute them
        if name in PROPERTIES or name in FACTORIES:
            return func(*args, **kwargs)
        touched = [chain for chain in self.open if chain.is_touched_by(name, args, kwargs)]
        result = None
        for chain in sorted(touched, key=lambda chain: not chain.has_softmax):
            if result is None:
                result = chain.follow(func, name, args, kwargs)
                if result is not None:
                    continue
            chain.end(name)
        if result is None and _changes_in_place(name, kwargs):
            for chain in self.open:  # the compiler shows us no `.data` or `.mT`, so it may be a view of any of them
                chain.end(name)
        self.open = [chain for chain in self.open if chain.newest is not None and not chain.is_fused]
        if result is not None:
            return result
        product = parse_product(name, args, kwargs) if name in PRODUCTS else None
        if product is None or not (is_plain(product.left.tensor) and is_plain(product.right.tensor)):
            return func(*args, **kwargs)
        chain = TracedChain(product, watcher)
        assert chain.newest is not None
        result = func(*args, **kwargs)
        chain.hold(chain.newest, result)
        self.open, self.graph = [*self.open, chain], graph_being_traced()
        return result


def _changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in ("__invert__", "__int__", "__iter__"))
    return name.endswith("_") or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


@run_while_compiling
def _newest_node() -> int:
    graph = traced_graph()
    nodes = () if graph is None else reversed(graph.nodes)
    return next((id(node) for node in nodes if isinstance(node.meta.get("example_value"), Tensor)), 0)


@run_while_compiling
def _has_hidden_use(node_ids: tuple[int, ...]) -> bool:
    """Whether anything but a chain's own steps has had the values of its tensors.

    The compiler adds some calls to its graph without showing them to a mode: `x[index] = value`, `torch._foreach_*`,
    a function under `allow_in_graph`. Any of them may change the scores in place, so the graph itself is asked.
    """
    graph, unfound = traced_graph(), set(node_ids)
    for node in () if graph is None else reversed(graph.nodes):
        if id(node) in unfound:
            if not all(id(user) in node_ids or _reads_no_values(user, node) for user in node.users):
                return True
            unfound.remove(id(node))
            if not unfound:
                return False
    return True  # some lie in another graph, such as that of a custom autograd function


def _reads_no_values(user: torch.fx.Node, node: torch.fx.Node) -> bool:
    name = user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "")
    return name in PROPERTIES or name in FACTORIES or (name in FOLLOWERS and user.args[0] is not node)
