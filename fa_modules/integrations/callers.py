"""What lies on the call stack between a swapped layer and an operation of its own."""

import inspect
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

_MODELS = ("fa_modules.bench", "fa_modules.training")  # the parts of this package that are its users


def is_our_module(name: str) -> bool:
    return name.startswith("fa_modules.") and not name.startswith(_MODELS)


def frames_within(frame: FrameType | None, entrance: CodeType) -> list[FrameType]:
    """From `frame` outwards, up to the function `entrance` or to the start of a backward pass."""
    frames = []
    while frame is not None and frame.f_code is not entrance and _module(frame) != "torch.autograd.graph":
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_our_call(frames: list[FrameType]) -> bool:
    """Whether fa_modules itself made the call, as its reference does, or a swapped layer within this one."""
    return is_our_module(next((name for name in map(_module, frames) if not name.startswith("torch.")), ""))


def follow_recomputation(frames: list[FrameType], new_mode: Callable[[], Any]) -> bool:
    """Have each checkpoint among `frames` repeat its work under a `new_mode()`. False if one of them can't.

    A checkpoint around the whole layer needs no help, since it calls the layer again. One inside it calls only a part.
    """
    for frame in frames:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            # An autograd function: PyTorch's reentrant checkpoint, or a home-made one.
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx):
                _follow_backward(context, new_mode)
            elif not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
                return False
        elif _module(frame) == "torch.utils.checkpoint" and "gen" in code.co_varnames:
            generator = frame.f_locals.get("gen")
            if generator is not None and not _follow_checkpoint(generator.gi_frame, new_mode):
                return False
    return True


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _follow_backward(node: Any, new_mode: Callable[[], Any]) -> None:
    if getattr(node, "is_redirected", False):
        return
    node.is_redirected, modes = True, []

    def enter(_: Any) -> None:
        modes.append(new_mode().__enter__())

    def leave(*_: Any) -> None:
        modes.pop().__exit__(None, None, None)

    node.register_prehook(enter)
    node.register_hook(leave)


def _follow_checkpoint(frame: FrameType, new_mode: Callable[[], Any]) -> bool:
    """The checkpoint without reentry keeps its record in a local variable of a generator."""
    for record in frame.f_locals.values():
        if not inspect.isclass(record) and type(record).__module__ == "torch.utils.checkpoint":
            recompute = getattr(record, "recompute_fn", None)
            if recompute is not None:
                if not hasattr(record, "is_redirected"):
                    record.is_redirected = True
                    record.recompute_fn = lambda *args, recompute=recompute: new_mode().run(recompute, *args)
                return True
    return False
