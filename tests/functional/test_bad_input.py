"""A wrong argument gets an error with its name, what was expected and what came."""

import pytest
import torch

from fa_modules import Padding, attention, attention_weights, explain, varlen_attention
from fa_modules.core.checks import check_settings
from tests.functional.helpers import make_qkv, on_routes

ones = torch.ones

WRONG = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ({"v": None}, TypeError, "v must be a tensor, got NoneType"),
    ({"q": ones(2, 7, 2, 16).to_sparse()}, TypeError, "q must be a dense tensor"),
    ({"q": ones(2, 7, 2, 16, dtype=torch.int64)}, TypeError, "q must be float16.*got torch.int64"),
    ({"q": ones(7, 16)}, ValueError, r"q must have the shape \[\*batch, length, heads, head_dim\], got \[7, 16\]"),
    ({"k": ones(3, 9, 2, 16)}, ValueError, r"k must have q's batch dimensions \[2\].*\[3, 9, 2, 16\]"),
    ({"k": ones(2, 9, 2, 8)}, ValueError, "k must have q's head_dim, 16, got 8"),
    ({"v": ones(2, 8, 2, 16)}, ValueError, r"v must have k's length and heads, \[9, 2\], got \[8, 2\]"),
    ({"q": ones(2, 7, 3, 16)}, ValueError, "divides q's 3.*got 2"),
    ({"k": ones(2, 9, 2, 16, device="meta")}, ValueError, "k must be on q's device, cpu, got meta"),
    ({"key_mask": ones(9)}, ValueError, r"key_mask must have the shape \[\*batch, k_len\] = \[2, 9\].*got \[9\]"),
    ({"key_mask": ones(2, 1)}, ValueError, r"key_mask must have.*got \[2, 1\]"),
    ({"key_mask": [[1] * 9] * 2}, TypeError, "key_mask must be a tensor, got list"),
    ({"key_mask": ones(2, 9).log() - 1e4}, ValueError, "key_mask must hold 1.*-10000.0; an additive mask goes in bias"),
    ({"query_mask": ones(2, 9)}, ValueError, r"query_mask must have.*\[2, 7\].*got \[2, 9\]"),
    ({"query_mask": ones(2, 7) * torch.nan}, ValueError, "query_mask must hold 1.*nan"),
    ({"mask": ones(2, 2, 7, 9)}, TypeError, "mask must be bool, got torch.float32; an additive mask goes in bias"),
    ({"mask": ones(7, 9).bool()}, ValueError, r"mask must have.*\[2, 2, 7, 9\].*got \[7, 9\]"),
    ({"bias": ones(2, 2, 7, 9).bool()}, TypeError, "bias must be float16.*a bool mask goes in mask"),
    ({"bias": ones(2, 2, 9, 7)}, ValueError, r"bias must have.*got \[2, 2, 9, 7\]"),
    ({"alibi_slopes": ones(3)}, ValueError, r"alibi_slopes must have the shape \[heads\] = \[2\].*got \[3\]"),
    ({"alibi_slopes": ones(2, requires_grad=True)}, ValueError, "alibi_slopes must be constant"),
    ({"causal": True}, ValueError, "equal lengths, got q_len 7 and k_len 9: name the corner"),
    ({"causal": "lower_right"}, ValueError, "causal must be one of.*got 'lower_right'"),
    ({"scale": ones(())}, TypeError, "scale must be a number, got Tensor"),
    ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
    ({"dropout_p": True}, TypeError, "dropout_p must be a number, got bool"),
    ({"softcap": 0}, ValueError, "softcap must be positive.*got 0"),
    ({"window": 3}, TypeError, r"window must be a pair \(left, right\), got 3"),
    ({"window": (-1, 0)}, ValueError, "window's left side must be at least 0, or None.*got -1"),
    ({"window": (1, 0.5)}, TypeError, "window's right side must be an integer or None, got 0.5"),
    ({"precision": "tf32"}, ValueError, "precision must be one of 'auto', 'fp16', 'bf16', 'fp32', got 'tf32'"),
    ({"backend": "flsh"}, ValueError, "backend must be one of.*got 'flsh'"),
    ({"deterministic": "yes"}, ValueError, "deterministic must be one of None, True, False, got 'yes'"),
    ({"attn_mask": None}, TypeError, "attn_mask"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG, ids=[message for _, _, message in WRONG])
def test_attention(change, error, message):
    arguments = dict(zip("qkv", make_qkv("cpu"), strict=True))
    for slopes in (None, ones(2)):  # a cached plan for a like call must not let the wrong one through
        attention(**arguments, alibi_slopes=slopes)
    with pytest.raises(error, match=message):
        attention(**arguments | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": ones(1, 7, 2, 16)}, ValueError, r"q must have the shape \[tokens, heads, head_dim\]"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a tensor, got NoneType"),
        ({"cu_seqlens_k": ones(3)}, TypeError, "cu_seqlens_k must be an int32 or int64 tensor, got torch.float32"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, ValueError, r"cu_seqlens_k must have the shape.*\[3\], got \[2\]"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 3])}, ValueError, "cu_seqlens_q must never decrease, got 3 after 5"),
        ({"cu_seqlens_k": torch.tensor([0, 5, 10])}, ValueError, "between 0 and the 9 tokens, got 10"),
        ({"max_seqlen_q": "7"}, TypeError, "max_seqlen_q must be an integer"),
        ({"causal": True}, ValueError, "one tensor as both.*name the corner"),
        ({"key_mask": ones(9)}, TypeError, "a packed call takes no key_mask"),
        ({"dropout": 0.1}, TypeError, "unknown option 'dropout'; the options are.*dropout_p"),
    ],
)
def test_varlen_attention(change, error, message):
    arguments = dict(zip("qkv", make_qkv("cpu", ()), strict=True))
    arguments |= {"cu_seqlens_q": torch.tensor([0, 3, 7]), "cu_seqlens_k": torch.tensor([0, 3, 7])}
    with pytest.raises(error, match=message):
        varlen_attention(**arguments | change)


def test_settings_can_be_checked_without_tensors():
    check_settings("bf16", "portable", True)
    with pytest.raises(ValueError, match="precision must be one of"):
        check_settings(precision="half")


def test_validate_raises_on_any_device_and_under_vmap(device):
    q, k, v = make_qkv(device)
    key_mask = -ones(2, 9, device=device)
    with pytest.raises(ValueError, match="key_mask must hold 1"):
        attention(q, k, v, key_mask=key_mask, validate=True)
    with pytest.raises(ValueError, match="key_mask must hold 1"):
        torch.vmap(lambda q, k, v, mask: attention(q, k, v, key_mask=mask, validate=True))(q, k, v, key_mask)


@pytest.mark.gpu
@on_routes("reference", "fallback", "chunked", "kernels")
def test_wrong_values_on_a_gpu_give_nan(settings, device):
    key_mask = ones(2, 9, device=device)
    key_mask[1, 3] = -1e4
    out = attention(*make_qkv(device), key_mask=key_mask, **settings)
    assert out[0].isfinite().all() and out[1].isnan().all()
    for offsets in (torch.tensor([0, 5, 3], device=device), Padding.from_mask(key_mask).cu_seqlens):
        assert varlen_attention(*make_qkv(device, ()), offsets, offsets, **settings).isnan().all()


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2**28, 1, 1), "length must be at most 268,435,455, got 268,435,456"),
        ((1, 2**17, 64), "heads × head_dim must be at most"),
        ((2**20, 2**10, 2**5, 1), r"samples × heads × ceil\(length / 16\) must be at most"),
    ],
)
def test_limits_are_refused_before_any_allocation(shape, message, device):
    x = ones((), device=device).expand(shape)
    for function in (attention, explain):
        with pytest.raises(ValueError, match=f"q is too large: {message}"):
            function(x, x, x)


def test_a_score_matrix_that_no_machine_holds_is_refused():
    x = ones(()).expand(2**18, 1, 8)
    with pytest.raises(ValueError, match=r'score matrix must have at most.*backend="auto" does not'):
        attention(x, x, x, backend="reference")
    with pytest.raises(ValueError, match="pick fewer queries"):
        attention_weights(x, x)
    assert attention_weights(x, x, queries=[5]).shape == (1, 1, 2**18)
