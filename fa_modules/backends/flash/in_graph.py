"""`torch.func` inside compiled code.

A custom operator would give zero tangents there, and the compiler's front end refuses an autograd function that
has a `jvp`. So that function goes into the graph unopened, for the later stages to trace.
"""

from typing import Any

import torch
from torch import Tensor

from fa_modules.backends.flash.transforms import attend


@torch.compiler.allow_in_graph
def attend_in_graph(*arguments: Any) -> tuple[Tensor, ...]:
    return attend(*arguments)
