import pytest
import torch

import fa_modules
from fa_modules.blocks import chunking
from fa_modules.functional import observers
from tests.blocks import plain_evoformer
from tests.blocks.cases import BLOCKS, autocast, build, stored_inputs


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "LEAST_ELEMENTS", 0)


def with_call_count(function, *arguments, **keywords):
    calls = []
    with observers.observe(lambda call: calls.append(None)):
        return function(*arguments, **keywords), len(calls)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("library", [fa_modules, plain_evoformer], ids=["ours", "swapped"])
def test_inference_goes_by_chunks_and_training_does_not(name, library, device, small_chunks):
    block, (inputs, mask) = build(name, device, library), stored_inputs(name, device)
    fa_modules.swap_attention(block, backend="reference")
    whole, calls = with_call_count(block, *inputs, mask=mask[:1], chunk_size=4)
    assert calls == 1
    with torch.no_grad():
        chunked, calls = with_call_count(block, *inputs, mask=mask[:1], chunk_size=4)
    assert calls > 1 and chunked.is_contiguous()
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize("name", ["row", "tri_end"])
def test_chunks_are_fused(name, device, small_chunks, fused_stages):
    block, (inputs, mask) = build(name, device, backend="flash").requires_grad_(False), stored_inputs(name, device)
    inputs, mask = [x[0, :3, :3] for x in inputs], mask[0, :3, :3]
    chunked = autocast(block)(*inputs, mask, chunk_size=2)
    assert fused_stages.forward.count("gate") == 2
    torch.testing.assert_close(chunked, autocast(block)(*inputs, mask))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_stays_below_openfolds(dtype, device):
    """At its leanest, OpenFold holds the normalised input, which it overwrites, the bias, and one chunk's scores."""
    residues, channels, heads, chunk_size = 1500, 128, 4, 4
    block = fa_modules.TriangleAttentionEndingNode(channels, 32, heads).to(device, dtype)
    x = torch.randn(residues, residues, channels, device=device, dtype=dtype)
    mask = torch.ones(residues, residues, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        block(x, mask, chunk_size=chunk_size)
    openfolds = residues**2 * (channels + heads + chunk_size * heads) * dtype.itemsize
    assert torch.cuda.max_memory_allocated() - before <= openfolds
