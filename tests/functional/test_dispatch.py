"""Which backend and arithmetic a call gets, and what it is told."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fa_modules import FallbackWarning, attention, explain, track_precision
from fa_modules.backends import dispatch
from fa_modules.backends.flash.folding import Folding, without_repeats
from fa_modules.core.problem import Inputs, Request
from fa_modules.functional import observers
from tests.functional.helpers import make_qkv

fp16, bf16, fp32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("dtypes", "autocast", "precision", "arithmetic", "out_dtype"),
    [
        ((fp32, fp32, fp32), None, "auto", "auto", fp32),
        ((fp32, fp32, fp16), None, "auto", "auto", fp32),
        ((bf16, bf16, fp16), None, "auto", "auto", fp32),
        ((fp16, fp16, fp16), None, "auto", "native", fp16),
        ((bf16, bf16, bf16), bf16, "auto", "native", bf16),
        ((fp32, fp32, bf16), bf16, "auto", "bf16", bf16),
        ((bf16, bf16, bf16), fp16, "auto", "fp16", fp16),
        ((bf16, bf16, bf16), None, "bf16", "native", bf16),
        ((bf16, bf16, bf16), None, "fp16", "fp16", bf16),
        ((fp32, fp32, fp32), bf16, "fp32", "fp32", bf16),
    ],
)
def test_arithmetic_and_result_dtype(dtypes, autocast, precision, arithmetic, out_dtype, device):
    tensors = [x.to(dtype) for x, dtype in zip(make_qkv(device), dtypes, strict=True)]
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        options = dispatch.plan_for(Inputs(*tensors), Request(precision=precision, backend="flash")).options
    assert (options.arithmetic, options.out_dtype) == (arithmetic, out_dtype)


def test_autocast_to_fp32():
    """CUDA allows it, and models use it to switch half precision off."""
    with torch.autocast("cpu"):
        torch.set_autocast_dtype("cpu", fp32)
        options = dispatch.plan_for(Inputs(*make_qkv("cpu", dtype=bf16)), Request()).options
    assert (options.arithmetic, options.out_dtype) == ("auto", fp32)


def test_fp32_precision_keeps_an_fp32_output_for_the_backward(device, kernel_calls):
    assert attention(*make_qkv(device, dtype=bf16), precision="fp32", backend="flash").dtype == bf16
    assert kernel_calls.options[0].out_dtype == fp32


def test_a_cached_plan_follows_autocast_and_the_deterministic_switch(device):
    inputs = Inputs(*make_qkv(device))
    assert dispatch.plan_for(inputs, Request()) is dispatch.plan_for(inputs, Request())
    with torch.autocast(device.type, bf16):
        assert dispatch.plan_for(inputs, Request()).options.out_dtype == bf16
    torch.use_deterministic_algorithms(True)
    try:
        assert dispatch.plan_for(inputs, Request()).options.deterministic
        assert not dispatch.plan_for(inputs, Request(deterministic=False)).options.deterministic
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_repeated_call_notices_every_change_of_layout(device, kernel_calls):
    """Each of these has the shape and dtype of the first, whose plan leads straight to its launches."""
    storage = torch.randn(2 * 3 * 16 + 1, device=device).half()
    first = storage[:48].view(3, 1, 16)
    for q in (
        first,
        first,
        storage[1:49].view(3, 1, 16),
        storage[:96].view(3, 1, 32)[..., :16],
        torch._neg_view(first),
    ):
        exact = attention(q.double(), first.double(), first.double(), backend="reference")
        torch.testing.assert_close(attention(q, first, first, backend="flash").double(), exact, rtol=2e-3, atol=2e-3)
    assert dispatch.known_plan(Inputs(first, first, first), Request(backend="flash")).layout_key is not None
    assert kernel_calls.forward == 5


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_CACHED_PLANS", 4)
    for length in range(1, 12):
        attention(*make_qkv("cpu", q_len=length))
        assert 0 < len(dispatch._plans) <= 4


def test_one_warning_for_each_reason(kernel_calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        explain(*make_qkv("cpu"))
        attention(*make_qkv("cpu"), backend="reference")
        assert not caught
        for length in (3, 4):
            attention(*make_qkv("cpu", q_len=length))
            attention(*make_qkv("cpu", q_len=length, dtype=torch.float64))
    assert [(warning.category, warning.filename) for warning in caught] == [(FallbackWarning, __file__)] * 2
    assert "cpu" in str(caught[0].message) and "float64" in str(caught[1].message)
    assert not kernel_calls  # the interpreter is on, but only "flash" may use it


@pytest.mark.parametrize("backend", ["flash", "portable"])
@pytest.mark.parametrize(("sizes", "reason"), [({"dtype": torch.float64}, "float64"), ({"dim": 520}, "512")])
def test_the_kernels_or_an_error(sizes, reason, backend, device):
    with pytest.raises(RuntimeError, match=f'backend="{backend}" cannot run this call.*{reason}'):
        attention(*make_qkv(device, **sizes), backend=backend)


def test_explain_the_kernels(device, kernel_calls):
    state = torch.get_rng_state()
    q = torch.ones(2, 2, 2, 7, 2, 16, device=device, dtype=bf16)
    explanation = explain(q, q, q, backend="portable", dropout_p=0.1)
    assert str(explanation) == "flash (portable kernels), precision bf16: the kernels support this call"
    assert not kernel_calls and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("length", "options", "method", "precision"),
    [
        (8, {}, "fused", "bf16"),
        (8, {"precision": "fp32"}, "fused", "fp32"),
        (8, {"softcap": 5.0}, "plain", "fp32"),
        (8192, {"softcap": 5.0}, "chunked", "fp32"),
        (8192, {"window": (4, 4)}, "chunked", "fp32"),
        (8192, {"causal": True, "key_mask": torch.ones(1, 8192)}, "fused", "bf16"),
        (8192, {"backend": "reference"}, "plain", "fp32"),
    ],
)
def test_explain_the_fallback(length, options, method, precision):
    q = torch.ones(1, length, 1, 8, dtype=bf16)
    explanation = explain(q, q, q, **options)
    assert (explanation.backend, explanation.forward, explanation.precision) == ("reference", method, precision)


def test_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, fa_modules\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "q = torch.ones(4, 1, 8)\n"
        "assert torch.allclose(fa_modules.attention(q, q, q), q)\n"
        "fa_modules.attention(q, q, q, backend='flash')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert 'RuntimeError: backend="flash" cannot run this call: the kernels need Triton' in result.stderr


def test_the_interpreter_as_it_ships_gives_right_results_or_an_error():
    script = """
import torch, fa_modules
q = torch.randn(4, 1, 16)
bias = torch.randn(1, 4, 4).bfloat16()
for x, options in [(q, {}), (q.bfloat16(), {}), (q, {"precision": "bf16"}), (q, {"bias": bias})]:
    try:
        out = fa_modules.attention(x, x, x, backend="flash", **options)
    except RuntimeError as error:
        assert "Triton's interpreter" in str(error) and ("loops" in str(error) or options or x is not q), error
    else:
        exact = fa_modules.attention(x, x, x, backend="reference", **options)
        torch.testing.assert_close(out, exact, rtol=0.02, atol=0.02)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, check=True)


def test_folding_makes_views_where_it_can_and_never_expands_the_bias():
    q = torch.randn(2, 3, 4, 5, 1, 8).transpose(2, 3)
    folded = Folding(Inputs(q, q, q)).fold(q)
    assert folded.shape[:2] == (6, 5) and folded.data_ptr() == q.data_ptr()

    bias = torch.randn(2, 1, 5, 1, 4, 4)
    for given in (bias, without_repeats(bias.expand(2, 3, 5, 1, 4, 4))):
        folding = Folding(Inputs(q, q, q, given))
        assert folding.fold(given).shape == (10, 1, 1, 4, 4)
        assert torch.equal(folding.unfold(folding.fold(q)), q)


def test_track_precision(device):
    q, k, v = (x.detach() for x in make_qkv(device))
    q[0, :, 1] *= 1000
    with track_precision() as whole:
        with track_precision() as part:
            attention(q, k, v, backend="flash", precision="fp32")
        attention(q, k, v, backend="flash")
    attention(q, k, v, backend="flash")
    assert part.fp16_share is None
    assert (whole.heads, whole.split_heads, whole.fp16_share) == (4, 1, 0.75)


def test_observers_see_each_call_while_they_are_active():
    calls = []
    q, k, v = make_qkv("cpu")
    with observers.observe(calls.append):
        out = attention(q, k, v, scale=0.5)
    attention(q, k, v)
    (call,) = calls
    assert call.inputs.q is q and call.out is out and call.request.scale == 0.5
