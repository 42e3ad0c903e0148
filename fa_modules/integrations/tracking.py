"""`track_attention`: for each layer, where its attention really ran."""

import contextlib
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn

from fa_modules.functional import observers
from fa_modules.integrations.layer import stock_call_listeners
from fa_modules.integrations.redirect import Redirect
from fa_modules.integrations.report import AttentionUsage
from fa_modules.integrations.swap import named_modules, why_stock


@contextlib.contextmanager
def track_attention(model: Any) -> Iterator[AttentionUsage]:
    """Record the route of each attention call that the layers of `model` make, on any thread, while the block runs.

    The calls that checkpointing repeats count too. Compiled code would hide its calls, so it runs eagerly meanwhile.
    """
    modules = named_modules(model)
    names = {id(module): name for name, module in modules.items()}
    unswapped = why_stock(modules)
    unswapped_calls: Counter[str] = Counter()
    usage, lock = AttentionUsage(), threading.Lock()

    def record(module: nn.Module | None, route: str, reason: str) -> None:
        if id(module) in names:
            with lock:
                usage._calls[names[id(module)], type(module).__name__, route, reason] += 1

    def record_stock_call(module: nn.Module, reason: str) -> None:
        record(module, "stock", reason)

    def record_our_call(call: observers.FinishedCall) -> None:
        record(_innermost_running(names), call.plan.route, call.plan.reason)

    with contextlib.ExitStack() as stack:
        stack.enter_context(observers.observe(record_our_call))
        stock_call_listeners.append(record_stock_call)
        stack.callback(stock_call_listeners.remove, record_stock_call)
        for name in unswapped:
            hook = modules[name].register_forward_pre_hook(lambda *_, name=name: unswapped_calls.update([name]))
            stack.enter_context(hook)
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield usage

    # An unswapped layer can still reach us, through a processor or an attn_implementation that was set by hand.
    seen = {layer.name for layer in usage.layers}
    for name, calls in unswapped_calls.items():
        if name not in seen:
            usage._calls[name, type(modules[name]).__name__, "stock", unswapped[name]] = calls


def _innermost_running(module_ids: Container[int]) -> nn.Module | None:
    """The module whose method is nearest on the call stack.

    Hooks would not do: they miss a method that checkpointing calls again, and switch off some of PyTorch's fast paths.
    """
    frame, watched = inspect.currentframe(), None
    while frame is not None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, Redirect):  # it knows its layer, even if a child or a checkpoint makes the call
            watched = watched if owner.layer is None else owner.layer
        elif id(owner) in module_ids:
            return owner if watched is None else watched
        frame = frame.f_back
    return watched
