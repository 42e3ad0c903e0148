"""Watches the entry points of the kernels: counts the calls, and hands them buffers that hold poison."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

ENTRY_POINTS = ("forward", "backward", "tangent")
ALLOCATORS = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
}


def poisoned(x):
    if x.is_floating_point():
        return x.fill_(torch.nan)
    return x.fill_(True if x.dtype == torch.bool else torch.iinfo(x.dtype).max)


class PoisonedBuffers(TorchFunctionMode):
    """Fresh buffers hold NaN (integers: their largest value), so that an element nobody wrote shows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return poisoned(result) if function in ALLOCATORS else result


class KernelCalls(Counter):
    """`calls["forward"]` or `calls.forward`, and likewise `backward` and `tangent`; false until a kernel has run."""

    def __init__(self):
        super().__init__()
        self.options = []  # of each forward call
        self.families = []  # of each forward call: (forward family, backward family)
        self.last_with_dropout = None  # (inputs, options)

    forward = property(lambda self: self["forward"])
    backward = property(lambda self: self["backward"])
    tangent = property(lambda self: self["tangent"])


def watch_kernels(monkeypatch):
    from fa_modules.kernels import api
    from fa_modules.kernels.runtime import program

    calls = KernelCalls()
    if allocate := program.empty_on_gpu:  # no mode sees it
        monkeypatch.setattr(program, "empty_on_gpu", lambda *layout: poisoned(allocate(*layout)))

    def watched(name, entry_point):
        def call(inputs, options, *args, **kwargs):
            calls[name] += 1
            if name == "forward":
                calls.options.append(options)
                calls.families.append(api.describe(inputs, options))
                if options.dropout_p:
                    calls.last_with_dropout = inputs, options
            with PoisonedBuffers():
                return entry_point(inputs, options, *args, **kwargs)

        return call

    for name in ENTRY_POINTS:
        monkeypatch.setattr(api, name, watched(name, getattr(api, name)))
    return calls
