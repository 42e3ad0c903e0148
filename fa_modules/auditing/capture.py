"""Records a model's attention calls and the gradients that reach them, leaving no trace."""

import contextlib
import itertools
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils import checkpoint

from fa_modules.backends.dispatch import Decision
from fa_modules.core.problem import Inputs
from fa_modules.functional import observers


class CapturedCall(NamedTuple):
    name: str
    inputs: Inputs  # detached
    plan: Decision
    grad_out: Tensor | None = None  # None if the loss sends no gradient there


def capture_calls(model: nn.Module, compute_loss: Callable[[], Tensor]) -> list[CapturedCall]:
    calls: list[CapturedCall] = []
    edges: dict[int, GradientEdge] = {}
    repeats: Counter[str] = Counter()

    def record(call: observers.FinishedCall) -> None:
        if call.out.numel() == 0 or call.inputs.k.numel() == 0:
            return
        if call.out.requires_grad:
            edges[len(calls)] = get_gradient_edge(call.out)
        name = running[-1]
        repeats[name] += 1
        name = name if repeats[name] == 1 else f"{name} #{repeats[name]}"
        calls.append(CapturedCall(name, _detached(call.inputs), call.plan))

    def record_recomputed(call: observers.FinishedCall) -> None:
        """A codebase's own checkpoint makes its calls without a graph first, and again during the backward pass."""
        waiting = [index for index in without_graph if calls[index].inputs.k.shape == call.inputs.k.shape]
        index = next((index for index in waiting if torch.equal(calls[index].inputs.q, call.inputs.q)), None)
        if index is not None and call.out.requires_grad:
            without_graph.remove(index)
            call.out.register_hook(lambda grad: calls.__setitem__(index, calls[index]._replace(grad_out=grad)))

    with _kept_buffers(model), _kept_random_state(model), _visible_graph(model):
        with _running_modules(model) as running, observers.observe(record):
            loss = compute_loss()
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            came = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a scalar tensor, got {came}")
        if not calls:
            raise ValueError("loss_fn ran none of fa_modules' attention; call swap_attention(model) first")
        if not loss.requires_grad:
            raise ValueError("loss_fn must return a loss that requires grad, got a detached one")
        # Asking only for the calls' gradients fires no parameter's hooks. But a call without a graph may lie in a
        # checkpoint, and only a gradient beyond that makes it recompute.
        without_graph = [index for index in range(len(calls)) if index not in edges]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad and without_graph]
        targets: list[Any] = [*edges.values(), *trained]
        with _kept_gradients(trained), observers.observe(record_recomputed):
            gradients = torch.autograd.grad(loss, targets, allow_unused=True) if targets else ()
    for index, gradient in zip(edges, gradients, strict=False):
        calls[index] = calls[index]._replace(grad_out=gradient)
    return calls


def _detached(inputs: Inputs) -> Inputs:
    return Inputs(*(x if x is None else x.detach() for x in inputs))  # type: ignore[arg-type]


@contextlib.contextmanager
def _kept_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Some checkpoints call `backward` within their own."""
    before = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


@contextlib.contextmanager
def _running_modules(model: nn.Module) -> Iterator[list[str]]:
    """The names of the modules whose forward is under way, innermost last."""
    running = [type(model).__name__]

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield running


@contextlib.contextmanager
def _kept_buffers(model: nn.Module) -> Iterator[None]:
    """A forward pass moves running statistics, in place or by assigning a new tensor."""
    before = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in before:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            setattr(module, name, buffer)


@contextlib.contextmanager
def _kept_random_state(model: nn.Module) -> Iterator[None]:
    devices = {x.device for x in itertools.chain(model.parameters(), model.buffers()) if x.device.type != "cpu"}
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        for device in devices:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def _visible_graph(model: nn.Module) -> Iterator[None]:
    """Compiled code and reentrant checkpoints hide their calls from autograd, and DDP would wait for gradients."""

    def without_reentry(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return checkpoint.checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", without_reentry))
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if isinstance(model, nn.parallel.DistributedDataParallel):
            stack.enter_context(model.no_sync())
        yield
