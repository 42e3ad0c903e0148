"""What only a GPU has: graphs, streams, waits and `GradScaler`."""

import contextlib
import pickle
from functools import partial

import pytest
import torch

from fa_modules import Padding, attention, track_precision, varlen_attention
from tests.functional.helpers import assert_close, loss_of, make_mask, make_qkv, on_routes, with_gradients
from tests.support.oracle import exact_attention

pytestmark = pytest.mark.gpu

AUTO_ERROR = 5e-3


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@on_routes("fallback", "chunked", "kernels")
def test_no_call_waits(settings, device):
    tensors, mask = make_qkv(device, q_len=9), make_mask(device, 2, 9).float()

    def step():
        padding = Padding.from_mask(mask)
        padded = with_gradients(partial(attention, key_mask=padding, **settings), *tensors)
        dropped = with_gradients(partial(attention, dropout_p=0.3, **settings), *tensors)
        packed = varlen_attention(*(x.flatten(0, 1) for x in tensors), *[padding.cu_seqlens] * 2, **settings)
        return *padded, *dropped, packed

    step()
    with no_waiting():
        results = step()
    assert all(x.isfinite().all() for x in results)


def test_tracking_precision_waits_only_when_read(device):
    tensors = make_qkv(device)
    attention(*tensors)
    with no_waiting(), track_precision() as usage:
        attention(*tensors)
    assert usage.fp16_share == 1


def test_a_graph_replays_with_new_values_masks_and_precision(device, kernel_calls):
    tensors, key_mask = make_qkv(device), make_mask(device, 2, 9)
    graph, results = capture(lambda: with_gradients(partial(attention, key_mask=key_mask), *tensors))
    for sharpness in (1, 5):
        with torch.no_grad():
            for x in tensors:
                x.normal_(std=sharpness)
            key_mask.copy_(make_mask(device, 2, 9))
        graph.replay()
        fresh = [x.detach().requires_grad_() for x in tensors]
        assert_close(results, with_gradients(partial(exact_attention, key_mask=key_mask), *fresh), AUTO_ERROR)
    assert kernel_calls.backward == 2


@on_routes("chunked", "kernels")
def test_each_replay_draws_a_new_dropout_mask(settings, device):
    tensors = make_qkv(device)
    graph, (out, *_) = capture(lambda: with_gradients(partial(attention, dropout_p=0.3, **settings), *tensors))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def test_streams(device, kernel_calls):
    problems = [make_qkv(device, q_len=200, k_len=300) for _ in range(4)]
    results = []
    for tensors in problems:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # a kernel on the wrong stream would now run before its inputs exist
            results.append(with_gradients(attention, *(x * 1 for x in tensors)))
    torch.cuda.synchronize()
    assert_close(results, [with_gradients(exact_attention, *tensors) for tensors in problems], AUTO_ERROR)
    assert kernel_calls.backward == 4


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**8, False), (2.0**40, True)])
def test_grad_scaler(scale, overflows, device, kernel_calls):
    tensors = make_qkv(device)
    before = [x.detach().clone() for x in tensors]
    exact = with_gradients(exact_attention, *tensors)[1:]
    optimizer, scaler = torch.optim.SGD(tensors, lr=1.0), torch.amp.GradScaler(init_scale=scale)
    with torch.autocast("cuda", torch.float16):
        loss = loss_of(attention(*tensors))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    steps = [old - new for old, new in zip(before, tensors, strict=True)]
    assert (scaler.get_scale() < scale) == overflows
    assert_close(steps, [x * (not overflows) for x in exact], AUTO_ERROR)
    assert kernel_calls.backward == 1


def test_inductor_with_cuda_graphs(device, kernel_calls):
    torch.compiler.reset()
    function = torch.compile(
        lambda q, k, v, mask: attention(q * 2, k, v, key_mask=mask), fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors, mask = make_qkv(device), make_mask(device, 2, 9)
        exact = with_gradients(lambda q, k, v, mask=mask: exact_attention(q * 2, k, v, key_mask=mask), *tensors)
        assert_close(with_gradients(partial(function, mask=mask), *tensors), exact, AUTO_ERROR)
    assert kernel_calls.backward >= 1


@on_routes("fallback")
def test_rows_that_are_not_aligned(settings, device):
    def trimmed(function):
        return lambda *tensors: function(*(x[..., 1:] for x in tensors))

    tensors = make_qkv(device, dim=17)
    exact = with_gradients(trimmed(exact_attention), *tensors)
    assert_close(with_gradients(trimmed(partial(attention, **settings)), *tensors), exact)


def test_tracking_precision_around_compiled_cuda_graphs(device):
    q, k, v = (x.detach() for x in make_qkv(device))
    attend = torch.compile(lambda *qkv: attention(*qkv) * 2, mode="reduce-overhead", fullgraph=True)
    with track_precision() as usage:
        for _ in range(3):  # the warm-up, the capture and a replay
            assert_close(attend(q, k, v), 2 * exact_attention(q, k, v), AUTO_ERROR)
        attention(q * 100, k * 100, v)
    assert (usage.heads, usage.split_heads) == (8, 4)
    assert repr(pickle.loads(pickle.dumps(usage))) == repr(usage)
