"""Keeps a checkpoint's recomputation on the path that its forward pass took.

The two must save the same tensors. But what made a fused stage stand down may be gone by the time of the backward
pass: a hook that has been removed, as those of `audit` are, or a mode that has ended.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from fa_modules.core.torch_internals import checkpoint_record, is_compiling, saved_tensors_pack_hook

P = ParamSpec("P")
T = TypeVar("T")

# Each pass over a checkpointed region has a pack hook of its own, and all of them share the checkpoint's record.
_calls_of_pass: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_declined_in_checkpoint: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def stands_down_again(fuse: Callable[P, T | None]) -> Callable[P, T | None]:
    """`fuse` gives None to stand down. Where it did so in a checkpoint, it does so in the recomputation too."""

    @functools.wraps(fuse)
    def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
        hook = None if is_compiling() else saved_tensors_pack_hook()
        record = None if hook is None else checkpoint_record(hook)
        if record is None:
            return fuse(*args, **kwargs)
        index = next(_calls_of_pass.setdefault(hook, itertools.count()))
        declined = _declined_in_checkpoint.setdefault(record, set())
        result = None if index in declined else fuse(*args, **kwargs)
        if result is None:
            declined.add(index)
        return result

    return call
