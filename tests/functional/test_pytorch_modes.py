"""Compilation, checkpointing, autocast, fake tensors and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fa_modules import FallbackWarning, attention, scaled_dot_product_attention, varlen_attention
from fa_modules.backends.fallback.operators import chunked_operator
from fa_modules.backends.flash import operators
from fa_modules.core.problem import Inputs, Options
from fa_modules.core.schema import flatten
from tests.functional.helpers import assert_close, loss_of, make_mask, make_qkv, on_routes, with_gradients
from tests.support.oracle import exact_attention, exact_varlen_attention

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@on_routes("fallback", "chunked", "kernels")
def test_one_graph_serves_every_length_and_mask(settings, device):
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(
        partial(attention, causal="top_left", **settings), fullgraph=True, dynamic=True, backend=counter
    )
    compilations = []
    for q_len, k_len in [(5, 7), (11, 6), (19, 21)]:
        tensors, key_mask = make_qkv(device, (3,), q_len, k_len), make_mask(device, 3, k_len).float()
        exact = with_gradients(partial(exact_attention, key_mask=key_mask, causal="top_left"), *tensors)
        assert_close(with_gradients(partial(function, key_mask=key_mask), *tensors), exact)
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[-1] > 0


@on_routes("fallback", "kernels")
def test_compiled_with_bias_lse_and_many_batch_dims(settings, device):
    tensors = [*make_qkv(device, (2, 2, 2), heads=1), torch.randn(2, 1, 2, 1, 7, 9, device=device, requires_grad=True)]
    ours = compiled(lambda q, k, v, bias: attention(q, k, v, bias=bias, return_lse=True, **settings))
    exact = with_gradients(lambda q, k, v, bias: exact_attention(q, k, v, bias=bias, return_lse=True), *tensors)
    assert_close(with_gradients(ours, *tensors), exact)


@on_routes("fallback", "kernels")
def test_compiled_packed_call(settings, device):
    tensors, offsets = make_qkv(device, (), 9, 9), torch.tensor([0, 4, 8], device=device)
    ours = compiled(lambda *x: varlen_attention(*x, offsets, offsets, causal=True, **settings))
    exact = with_gradients(lambda *x: exact_varlen_attention(*x, offsets, offsets, causal=True), *tensors)
    assert_close(with_gradients(ours, *tensors), exact)


@on_routes("fallback", "kernels")
def test_compiled_sdpa(settings, device):
    tensors, bias = make_qkv(device), torch.randn(7, 9, device=device)
    bias[2] = -torch.inf

    def ours(*tensors):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), bias, **settings).transpose(1, 2)

    exact = with_gradients(partial(exact_attention, bias=bias), *tensors)
    assert_close(with_gradients(compiled(ours), *tensors), exact)


@on_routes("fallback", "kernels")
def test_compiled_jvp_is_not_zero(settings, device):
    tensors = make_qkv(device, heads=1)
    tangents = tuple(map(torch.randn_like, tensors))

    def ours(q, k, v):
        return torch.func.jvp(lambda q, k, v: attention(q, k, v, **settings), (q, k, v), tangents)

    exact = with_gradients(lambda *x: torch.func.jvp(exact_attention, x, tangents), *tensors)
    assert_close(with_gradients(compiled(ours), *tensors), exact)


@on_routes("chunked", "kernels")
def test_compiled_dropout_draws_a_mask_for_each_call(settings, device):
    function = compiled(lambda *x: [attention(*x, dropout_p=0.3, **settings) for _ in range(2)])
    tensors = make_qkv(device)
    (first, second), (third, _) = function(*tensors), function(*tensors)
    assert not torch.equal(first, second) and not torch.equal(first, third)
    (dv,) = torch.autograd.grad(first.sum(), tensors[2])
    assert_close((dv * tensors[2]).sum((1, 3)), first.sum((1, 3)))  # the output is linear in v, for one mask


def test_compiled_code_warns_and_validates(no_kernels, device):
    function = compiled(partial(attention, validate=True))
    with pytest.warns(FallbackWarning), pytest.raises(ValueError, match="key_mask must hold 1"):
        function(*make_qkv(device), key_mask=-torch.ones(2, 9, device=device))


def test_export(device, kernel_calls):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, backend="flash", precision="fp32")

    tensors = make_qkv(device)
    exported = torch.export.export(Model(), tuple(tensors)).module()
    assert_close(with_gradients(exported, *tensors), with_gradients(exact_attention, *tensors))
    assert kernel_calls.backward == 1


@pytest.mark.parametrize(
    ("operator", "arithmetic", "dtype"),
    [
        (operators.forward_operator, "native", torch.bfloat16),
        (operators.forward_operator, "fp32", torch.float32),
        (chunked_operator, "fp32", torch.float32),
    ],
    ids=["native", "cast", "chunked"],
)
def test_opcheck(operator, arithmetic, dtype, device, monkeypatch):
    forward = operators.api().forward

    def forward_into_zeros(*arguments):  # opcheck compares the unused slack of saved buffers too
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", torch.zeros)
            patch.setattr("fa_modules.kernels.runtime.program.empty_on_gpu", None)
            return forward(*arguments)

    monkeypatch.setattr(operators.api(), "forward", forward_into_zeros)
    bias = torch.randn(1, 1, 7, 9, device=device, requires_grad=True)
    inputs = Inputs(*make_qkv(device, heads=1, dtype=dtype), bias)
    results = torch.library.opcheck(operator, flatten(inputs, Options(0.25, arithmetic, dtype)))
    assert set(results.values()) == {"SUCCESS"}


@on_routes("fallback", "chunked", "kernels")
@pytest.mark.parametrize(
    "kind",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, [])},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_recomputes_the_same_dropout(kind, settings, device):
    def gradients(wrap):
        torch.manual_seed(1)
        tensors = make_qkv(device)
        loss_of(wrap(partial(attention, dropout_p=0.3, **settings), *tensors)).backward()
        return [x.grad for x in tensors]

    assert_close(gradients(partial(checkpoint, **kind)), gradients(lambda function, *x: function(*x)), 1e-6)


def test_checkpointing_keeps_shared_offsets_shared(device):
    offsets = torch.tensor([0, 4, 9], device=device)
    q, k, v = make_qkv(device, (), 9, 9)
    function = partial(varlen_attention, causal=True, backend="reference")
    checkpoint(function, q, k, v, offsets, offsets, use_reentrant=True).sum().backward()
    assert_close(v.grad, torch.autograd.grad(function(q, k, v, offsets, offsets).sum(), v))


@on_routes("fallback", "chunked", "kernels")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_mixed_inputs(dtype, settings, device):
    q, k, v = make_qkv(device)
    tensors = q, k, v.detach().to(dtype).requires_grad_()
    with torch.autocast(device.type, dtype):
        actual = with_gradients(partial(attention, backend=settings["backend"]), *tensors)
    assert [x.dtype for x in actual] == [dtype, torch.float32, torch.float32, dtype]
    assert_close(actual, with_gradients(exact_attention, *tensors), 2 * torch.finfo(dtype).eps)


def test_inference_mode_and_then_training(settings, device):
    tensors = make_qkv(device)
    exact = with_gradients(exact_attention, *tensors)
    with torch.inference_mode():
        assert_close(attention(*tensors, **settings), exact[0])
    assert_close(with_gradients(partial(attention, **settings), *tensors), exact)


@pytest.mark.parametrize("backend", ["auto", "flash", "reference"])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_memory(kind, backend, device, kernel_calls):
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        place = device if kind == "fake" else "meta"
        q, k = (torch.empty(2, length, 3, 8, device=place, requires_grad=True) for length in (5, 7))
        out, lse = attention(q, k, k, key_mask=torch.ones(2, 7, device=place), return_lse=True, backend=backend)
        dq, dk = torch.autograd.grad(out.sum(), (q, k))
    assert (out.shape, lse.shape, dq.shape, dk.shape) == (q.shape, (2, 3, 5), q.shape, k.shape)
    assert not kernel_calls


def test_a_double_backward_can_be_traced_on_fake_tensors(device, kernel_calls):
    def penalty_gradient(q):
        (grad,) = torch.autograd.grad(attention(q, q, q, backend="flash").sum(), q, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), q)

    q = make_qkv(device)[0]
    assert_close(make_fx(penalty_gradient, tracing_mode="fake")(q)(q), penalty_gradient(q))
    assert kernel_calls.backward >= 2


def test_threads(device):
    """On a CPU this is the fallback: Triton's interpreter keeps global state."""
    problems = [make_qkv(device, q_len=length) for length in range(2, 18)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: with_gradients(partial(attention, precision="fp32"), *x), problems))
    assert_close(results, [with_gradients(exact_attention, *x) for x in problems])


@on_routes("fallback", "kernels")
def test_a_sign_or_zeros_that_pytorch_keeps_as_a_flag(settings, device):
    q, k, v = make_qkv(device)

    def negated(function):
        return lambda q, k, v: function(q, torch.complex(k, k).conj().imag, v)

    ours = partial(attention, **settings)
    assert_close(with_gradients(negated(ours), q, k, v), with_gradients(negated(exact_attention), q, k, v))
    (grad,) = torch.autograd.grad(ours(q, k, v).sgn().sum(), q)  # its incoming gradient has no memory
    assert not grad.any()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch no longer has torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@on_routes("fallback", "kernels")
def test_a_jit_trace_holds_no_values(settings, device):
    tensors, key_mask = [x.detach() for x in make_qkv(device)], make_mask(device, 2, 9)
    traced = torch.jit.trace(
        lambda q, k, v, mask: attention(q, k, v, key_mask=mask, **settings), (*tensors, key_mask), check_trace=False
    )
    q, k, v = (x.detach() for x in make_qkv(device))
    exact = exact_attention(q, k, v, key_mask=key_mask)
    assert_close(traced(q, k.masked_fill(~key_mask[..., None, None], torch.nan), v, key_mask), exact)


@on_routes("fallback", "kernels")
def test_tensors_that_were_cached_during_a_transform(settings, device):
    q, k, v = make_qkv(device)
    key_mask, cache = make_mask(device, 2, 9), []

    def caching(q):
        cache.extend([key_mask.clone(), v.detach() * 1])
        return q.sum()

    torch.func.jvp(torch.func.grad(caching), (q.detach(),), (q.detach(),))
    exact = with_gradients(partial(exact_attention, v=v, key_mask=key_mask), q, k)
    assert_close(with_gradients(partial(attention, v=cache[1], key_mask=cache[0], **settings), q, k), exact)


@on_routes("chunked", "kernels")
def test_autocast_does_not_reach_a_derivative_that_is_taken_under_it(settings, device):
    def penalty(function, *tensors):
        out = function(*tensors)
        with torch.autocast(device.type, torch.bfloat16):
            (slope,) = torch.autograd.grad(loss_of(out), tensors[0], create_graph=True)
            return torch.autograd.grad(slope.square().sum(), tensors)

    tensors = make_qkv(device)
    assert_close(penalty(partial(attention, **settings), *tensors), penalty(exact_attention, *tensors))


@on_routes("fallback", "kernels")
def test_compiled_autograd_after_an_eager_forward(settings, device):
    tensors = make_qkv(device)
    loss = loss_of(attention(*tensors, **settings))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close([x.grad for x in tensors], with_gradients(exact_attention, *tensors)[1:])
