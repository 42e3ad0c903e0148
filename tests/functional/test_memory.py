"""Memory grows linearly with length, in the backward and double backward too."""

import gc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fa_modules import attention
from fa_modules.backends import chunked
from tests.functional.helpers import make_mask, make_qkv, on_routes

OPTIONS = {
    "plain": lambda length, device: {},
    "padded and causal": lambda length, device: {"key_mask": make_mask(device, 1, length), "causal": True},
    "window and dropout": lambda length, device: {"window": (64, 64), "dropout_p": 0.1},
}


def train(length, device, case, order=1, **settings):
    tensors = make_qkv(device, (1,), length, length)
    results = [attention(*tensors, **OPTIONS[case](length, device), **settings)]
    for remaining in reversed(range(order)):
        results = torch.autograd.grad(sum(x.square().sum() for x in results), tensors, create_graph=remaining > 0)


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("order", [1, 2])
def test_the_fallback_on_a_cpu(case, order, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_BLOCK_SCORES", 2**17)

    def peak(length):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            train(length, "cpu", case, order)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert peak(1536) <= 2.1 * peak(768)  # below 768, PyTorch's kernel takes smaller tiles


@pytest.mark.gpu
@on_routes("fallback", "kernels")
@pytest.mark.parametrize("case", OPTIONS)
def test_on_a_gpu(case, settings, device, kernel_calls):
    def peak(length):
        kernel_calls.last_with_dropout = None
        gc.collect()  # Triton's compiler leaves cycles that hold an earlier call's tensors
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(length, device, case, **settings)
        return torch.cuda.max_memory_allocated() - before

    peak(4096)  # libraries allocate their workspaces once
    assert peak(40960) <= 11 * peak(4096)
