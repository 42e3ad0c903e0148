"""Faults that users of fused attention report: head dims, strides, dtypes and devices."""

import pytest
import torch

from tests.support.rig import HEAD_DIMS, in_turns, only


@in_turns("dims", HEAD_DIMS)
def test_head_dims(rig, dims):
    rig.check(*rig.qkv(rig.sized(40, 300), rig.sized(70, 330), heads=2, dim=dims[0], v_dim=dims[1]))


@only("bfloat_inputs", "auto", families=("portable",))
@pytest.mark.xdist_group("wide")
def test_the_widest_head(rig):
    from fa_modules.kernels.hardware import gpu_of, widest_hi_lo

    widest = widest_hi_lo(gpu_of(rig.device).shared_memory) if rig.mode.name == "auto" else 512
    if widest < 512:
        with pytest.raises(RuntimeError, match="more shared memory"):
            rig.run(*rig.qkv(20, dim=512))
    rig.check(*rig.qkv(rig.sized(20, 300), dim=widest))


def _off_by_one_element(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {
    "fused_qkv": lambda *qkv: torch.stack(qkv, dim=2).unbind(2),
    "stride_0": lambda q, k, v: (q[:, :1].expand(q.shape), k[:1].expand(k.shape), v[:, :, :1].expand(v.shape)),
    "off_by_one": lambda *qkv: map(_off_by_one_element, qkv),
    "channels_apart": lambda *qkv: (x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0) for x in qkv),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(rig, layout):
    """The incoming gradient is transposed, or has stride 0 as it does after `.sum()`."""
    q, k, v = LAYOUTS[layout](*rig.qkv(12, batch=(2,), heads=2))
    transposed = rig.randn(*q.transpose(1, 2).shape).transpose(1, 2)
    grad_out = q.new_ones(()).expand(q.shape) if layout == "fused_qkv" else transposed
    strided = rig.run(q, k, v, grad_out)
    copied = rig.check(*(x.clone(memory_format=torch.contiguous_format) for x in (q, k, v, grad_out)))
    assert torch.equal(strided["out"], copied["out"])
    rig.truth.assert_promise(strided, rig.mode)


@only("auto", "fp32")
@pytest.mark.xdist_group("mixed")
def test_mixed_dtypes(rig):
    q, k, v = rig.qkv(40)
    results = rig.check(q, k, v.half())
    assert [x.dtype for x in results.values()] == [torch.float32, torch.float32, torch.float32, torch.float16]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device(rig):
    q, k, v = (x.to("cuda:1") for x in rig.qkv(100))
    assert rig.check(q, k, v, torch.randn_like(q))["out"].device == q.device
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("shape", [(), (2, 1, 3, 16)], ids=["from_a_sum", "along_tokens"])
def test_expanded_tokens_get_rows_of_their_own(shape):
    """TMA takes a stride of 0 for a single token. No interpreter shows that, so this checks what it would be given."""
    from fa_modules.kernels.host.alignment import readable

    expanded = torch.randn(shape).expand(2, 5, 3, 16)
    copy = readable(expanded)
    assert readable(copy) is copy
    assert copy.stride(1) > 0
    assert torch.equal(copy, expanded)
