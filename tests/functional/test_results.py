"""Every route gives float64's results and gradients, and keeps the same rules."""

from functools import partial

import pytest
import torch

from fa_modules import Padding, attention, reference, varlen_attention
from tests.functional.helpers import assert_close, make_mask, make_qkv, on_routes, with_gradients
from tests.support.oracle import exact_attention, exact_varlen_attention

CASES = {
    "plain": lambda device: {},
    "negative scale": lambda device: {"scale": -0.4, "causal": "top_left"},
    "top left": lambda device: {"causal": "top_left"},
    "bottom right": lambda device: {"causal": "bottom_right"},
    "window": lambda device: {"window": (2, 1)},
    "window as a list": lambda device: {"window": [1, None], "causal": "bottom_right"},
    "padded and causal": lambda device: {
        "key_mask": torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0], [0] * 9], device=device).float(),
        "query_mask": make_mask(device, 1, 7),
        "causal": "top_left",
    },
    "mask and bias": lambda device: {
        "mask": make_mask(device, 2, 1, 7, 9) & make_mask(device, 2, 1, 7, 1),
        "bias": torch.randn(1, 2, 1, 9, device=device, dtype=torch.float64),
    },
    "softcap, alibi and lse": lambda device: {
        "softcap": 1.5,
        "alibi_slopes": torch.tensor([0.5, 0.1], device=device),
        "causal": "bottom_right",
        "return_lse": True,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_matches_float64(case, settings, device):
    tensors, options = make_qkv(device), CASES[case](device)
    actual = with_gradients(partial(attention, **options, **settings), *tensors)
    assert_close(actual, with_gradients(partial(exact_attention, **options), *tensors))
    assert actual[0].dtype == torch.float32


@pytest.mark.parametrize("bias_shape", [(1, 2, 7, 9), (3, 1, 1, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_trainable_bias_in_blocks_on_a_cpu(bias_shape, dtype, no_kernels, tiny_blocks, monkeypatch):
    tensors = *make_qkv("cpu", (3,), dtype=dtype), torch.randn(bias_shape, dtype=dtype, requires_grad=True)
    key_mask = make_mask("cpu", 3, 9) & torch.tensor([[True], [False], [True]])
    monkeypatch.delattr(reference, "attention")  # neither pass goes through it
    actual, exact = (
        with_gradients(lambda q, k, v, bias, attend=attend: attend(q, k, v, bias=bias, key_mask=key_mask), *tensors)
        for attend in (attention, exact_attention)
    )
    assert_close(actual, exact, 100 * torch.finfo(dtype).eps)


def test_autograds_own_batching_with_a_bias_that_all_blocks_share(no_kernels, tiny_blocks):
    tensors = *make_qkv("cpu", q_len=4), torch.randn(1, 2, 4, 9, requires_grad=True)
    seeds = torch.randn(3, *tensors[0].shape)
    actual, exact = (
        torch.autograd.grad(attend(*tensors[:3], bias=tensors[3]).float(), tensors, seeds, is_grads_batched=True)
        for attend in (attention, exact_attention)
    )
    assert_close(actual, exact)


def test_grouped_heads(settings, device):
    tensors = make_qkv(device, heads=4, kv_heads=2)
    assert_close(with_gradients(partial(attention, **settings), *tensors), with_gradients(exact_attention, *tensors))


def test_scale_of_zero_averages_the_values(settings, device):
    q, k, v = make_qkv(device)
    out, dq, dk, _ = with_gradients(partial(attention, scale=0, **settings), q, k, v)
    assert_close(out, v.mean(1, keepdim=True).expand_as(q))
    assert not dq.any() and not dk.any()


def test_dropout_of_one_gives_zeros(settings, device):
    results = with_gradients(partial(attention, dropout_p=1.0, **settings), *make_qkv(device))
    assert not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("batch", "bias_batch"),
    [((), ()), ((2, 2), (2, 1)), ((2, 3, 2), (2, 1, 2)), ((2, 1, 2, 2), (1, 1, 2, 1)), ((2, 2, 2), (1, 1, 1))],
)
def test_any_number_of_batch_dims(batch, bias_batch, settings, device):
    tensors = make_qkv(device, batch, q_len=5, k_len=6, heads=1)
    bias = torch.randn(*bias_batch, 1, 5, 6, device=device, requires_grad=True)
    key_mask = make_mask(device, *[1 if dim == 2 else size for dim, size in enumerate(batch)], 6)

    def call(function, **extra):
        return with_gradients(lambda *x: function(*x[:3], bias=x[3], key_mask=key_mask, **extra), *tensors, bias)

    actual = call(attention, **settings)
    assert_close(actual, call(exact_attention))
    assert attention(*tensors, bias=bias, key_mask=key_mask, **settings).is_contiguous()


def test_hidden_poison_changes_nothing(settings, device):
    tensors = make_qkv(device)
    masks = {"key_mask": make_mask(device, 2, 9), "query_mask": make_mask(device, 2, 7)}
    poisoned = [
        torch.where(masks[name][..., None, None], x, poison).detach().requires_grad_()
        for x, name, poison in zip(
            tensors, ["query_mask", "key_mask", "key_mask"], [torch.nan, torch.inf, torch.nan], strict=True
        )
    ]
    paddings = {name: Padding.from_mask(mask) for name, mask in masks.items()}
    actual = with_gradients(partial(attention, **paddings, **settings), *poisoned)
    assert_close(actual, with_gradients(partial(exact_attention, **masks), *tensors))


@pytest.mark.parametrize("index", range(3))
def test_visible_nan_reaches_the_output(index, settings, device):
    tensors = [x.detach() for x in make_qkv(device)]
    tensors[index][0, 3, 1, 2] = torch.nan
    out = attention(*tensors, **settings)
    assert out[0].isnan().any() and out[1].isfinite().all()


@pytest.mark.parametrize("level", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_backward_agrees_with_forward_under_a_huge_bias(level, settings, device):
    q, k, v = make_qkv(device)
    out = attention(q, k, v, bias=torch.full((2, 1, 1, 9), level, device=device), **settings)
    (dv,) = torch.autograd.grad(out.sum(), v)
    assert_close(dv.sum(1), torch.full((2, 2, 16), 7.0, device=device))  # each query's weights sum to 1


@pytest.mark.parametrize("magnitude", [1e2, 1e5])
def test_huge_scores_on_the_cpu_fallback(magnitude):
    tensors = [(x.detach() * magnitude).requires_grad_() for x in make_qkv("cpu", q_len=70, k_len=70, dim=40)]
    dq, dk, dv = torch.autograd.grad(attention(*tensors).sum(), tensors)
    assert dq.isfinite().all() and dk.isfinite().all()
    assert_close(dv.sum(1), torch.full((2, 2, 40), 70.0))  # each query's weights sum to 1


@pytest.mark.parametrize("backend", ["auto", "flash", "reference"])
@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"q_len": 0}, {"k_len": 0}, {"heads": 0}, {"dim": 0}])
def test_empty_tensors(sizes, backend, device):
    q, k, v = make_qkv(device, **sizes)
    key_mask = torch.ones(k.shape[:2], device=device)
    out, lse = attention(q, k, v, key_mask=key_mask, causal="top_left", return_lse=True, backend=backend)
    assert out.shape == q.shape and not out.any()
    assert lse.shape == (q.shape[0], q.shape[2], q.shape[1])
    assert "k_len" not in sizes or (lse == -torch.inf).all()
    for x, grad in zip((q, k, v), torch.autograd.grad(out.sum(), (q, k, v)), strict=True):
        assert grad.shape == x.shape and not grad.any()


@pytest.mark.parametrize("options", [{}, {"causal": "bottom_right", "window": (2, None)}, {"causal": "top_left"}])
def test_packed(options, settings, device):
    tensors = make_qkv(device, (), q_len=11, k_len=14)
    offsets = {
        "cu_seqlens_q": torch.tensor([1, 1, 6, 8, 10], device=device, dtype=torch.int32),
        "cu_seqlens_k": torch.tensor([0, 2, 5, 5, 12], device=device),
    }
    actual = with_gradients(partial(varlen_attention, **offsets, max_seqlen_q=1, **options, **settings), *tensors)
    assert_close(actual, with_gradients(partial(exact_varlen_attention, **offsets, **options), *tensors))


def test_packed_equals_padded(settings, device):
    tensors = make_qkv(device, q_len=9)
    padding = Padding.from_mask(torch.arange(9, device=device) < torch.tensor([[9], [4]], device=device))
    options = {"causal": True, "alibi_slopes": torch.rand(2, 2, device=device), "return_lse": True}
    out, lse = varlen_attention(*map(padding.pack, tensors), *[padding.cu_seqlens] * 2, **options, **settings)
    exact_out, exact_lse = exact_attention(*tensors, key_mask=padding.mask, **options)
    assert_close([out, lse.T], [padding.pack(exact_out), padding.pack(exact_lse.mT)])


def test_packed_without_segments_gives_zeros(device):
    offsets = torch.zeros(1, dtype=torch.int32, device=device)
    assert not varlen_attention(*make_qkv(device, ()), offsets, offsets, causal=True, backend="flash").any()


@on_routes("fallback", "chunked", "kernels")
def test_dropout_follows_the_generator_and_is_the_same_in_both_passes(settings, device):
    q, k, v = make_qkv(device, q_len=16, k_len=16)
    one_hot = torch.eye(16, device=device)[None, :, None].expand_as(v)

    def call(q, k, v, seed=1):
        torch.manual_seed(seed)
        return attention(q, k, v, dropout_p=0.25, **settings)

    keep = call(q, k, one_hot.contiguous()).transpose(1, 2) != 0
    assert keep.float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert not torch.equal(keep[0], keep[1]) and not torch.equal(keep[:, 0], keep[:, 1])
    exact = with_gradients(partial(exact_attention, keep=keep, dropout_p=0.25), q, k, v)
    assert_close(with_gradients(call, q, k, v), exact)
    first = call(q, k, v)
    assert not torch.equal(first, attention(q, k, v, dropout_p=0.25, **settings))
