"""Two faults of Triton's interpreter, each found by a tiny kernel, once in a process. Importing this needs Triton."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

SIZE = 16


def fault(meets_bf16: bool) -> str | None:
    """Why this interpreter can't run a call, or None if it can."""
    if not _passes(_counts):
        return "Triton's interpreter (TRITON_INTERPRET=1) fails on loops; upgrade Triton, or install numpy<2.4"
    if meets_bf16 and not _passes(_squares_in_bf16):
        return "it uses bf16, which Triton's interpreter (TRITON_INTERPRET=1) computes wrongly"
    return None


@functools.cache
def _passes(probe: Callable[[], bool]) -> bool:
    # A new thread is outside whatever the caller is in: autocast, fake tensors, `torch.func`.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(probe).result()
        except triton.TritonError:
            return False


@triton.jit
def _count(target: tl.tensor, stop: tl.tensor) -> None:
    for _ in range(stop):
        tl.store(target, tl.load(target) + 1)


def _counts() -> bool:
    total = torch.zeros(1, dtype=torch.int32)
    _count[(1,)](total, 3)
    return total.item() == 3


@triton.jit
def _square(source: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> None:
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    x = tl.load(source + offsets).to(tl.bfloat16)
    tl.store(target + offsets, tl.dot(x, x).to(tl.bfloat16).to(tl.float32))


def _squares_in_bf16() -> bool:
    x = torch.linspace(-1, 2, SIZE * SIZE, dtype=torch.float32).view(SIZE, SIZE)
    result = torch.zeros_like(x)
    _square[(1,)](x, result, SIZE)
    rounded = x.bfloat16().double()
    return torch.equal(result, (rounded @ rounded).bfloat16().float())
