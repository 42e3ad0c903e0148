"""What each rank of `test_sharded.py` runs. Every case compares with one process, on the same whole tensors."""

import copy
import datetime
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fa_modules
from tests.functional.helpers import assert_close, make_mask, make_qkv
from tests.support.collectives import communicate_through_the_host
from tests.support.oracle import exact_attention, exact_varlen_attention
from tests.support.patterns import random_pattern
from tests.support.watch import watch_kernels

BATCH, LENGTH, HEADS = Shard(0), Shard(1), Shard(2)
KERNELS = {"backend": "flash", "precision": "fp32"}


def run_rank(rank, mesh_shape, cases, folder):
    from tests.conftest import HAS_GPU  # which also sets the interpreter up

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fa_modules.FallbackWarning)
    if HAS_GPU:
        torch.cuda.set_device(0)  # all ranks share it, which NCCL refuses
        communicate_through_the_host("CUDA")
    ranks, patience = torch.Size(mesh_shape).numel(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, ranks, rank)
    mesh = init_device_mesh("cuda" if HAS_GPU else "cpu", mesh_shape)
    for case in cases:
        torch.manual_seed(0)
        case(mesh)
    dist.barrier()
    dist.destroy_process_group()


def spread(x, mesh, placements):
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_(x.requires_grad)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compare(mesh, tensors, placements, ours=fa_modules.attention, exact=exact_attention, settings=None, **options):
    """`placements` has a list for each tensor, or None to pass it as it is. A fourth tensor is the bias."""

    def results(attend, q, k, v, *bias, **more):
        torch.manual_seed(1)
        result = attend(q, k, v, **dict(zip(["bias"], bias, strict=False)), **options, **more)
        outputs = result if isinstance(result, tuple) else (result,)
        loss = sum(
            (x * torch.arange(x.numel(), device=x.device).sin().view(x.shape)).sum() for x in map(whole, outputs)
        )
        return outputs[0], [whole(x) for x in (*outputs, *torch.autograd.grad(loss, [q, k, v, *bias]))]

    parts = [x if where is None else spread(x, mesh, where) for x, where in zip(tensors, placements, strict=True)]
    out, actual = results(ours, *parts, **settings or {"precision": "fp32"})
    assert list(out.placements) == (placements[0] or [Replicate()])
    assert_close(actual, results(exact, *tensors)[1])


def trainable(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


def batch_and_heads_need_no_communication(mesh):
    for placement in (BATCH, HEADS):
        q, k, v = (spread(x, mesh, [placement]) for x in make_qkv(mesh.device_type, (3,), heads=4, kv_heads=2))
        with CommDebugMode() as communication:
            out = fa_modules.attention(q, k, v)
            gradients = torch.autograd.grad(out, [q, k, v], torch.ones_like(out))
        assert communication.get_total_counts() == 0
        assert {x.placements for x in (out, *gradients)} == {(placement,)}
    assert fa_modules.explain(q, k, v).out_dtype == torch.float32


def every_option_follows_the_cut(mesh):
    device = mesh.device_type
    qkv = make_qkv(device, (3,), heads=4)
    options = {"key_mask": make_mask(device, 3, 9), "alibi_slopes": torch.rand(4).to(device), "return_lse": True}
    options["key_mask"][:, 0] = True
    for cut in (BATCH, HEADS, LENGTH):
        for shape, where in [((1, 4, 7, 9), None), ((3, 1, 7, 9), [Replicate()]), ((3, 4, 7, 9), [Shard(2)])]:
            compare(mesh, [*qkv, trainable(device, *shape)], [[cut]] * 3 + [where], causal="bottom_right", **options)
        masks = {"mask": make_mask(device, 1, 4, 7, 9), "query_mask": make_mask(device, 3, 7)}
        compare(mesh, qkv, [[cut]] * 3, window=(3, 1), **masks)


def a_sparse_mask(mesh):
    qkv = make_qkv(mesh.device_type, (1,), 131, 130, heads=4, kv_heads=2)
    for heads, settings in ((1, None), (4, None), (4, KERNELS)):
        dense = random_pattern(1, heads, 131, 130, shares=(0.2, 0.2)).to(mesh.device_type)
        ours = functools.partial(fa_modules.attention, mask=fa_modules.SparseMask.from_dense(dense))
        compare(mesh, qkv, [[LENGTH]] * 3, ours, functools.partial(exact_attention, mask=dense), settings)


def any_number_of_heads(mesh):
    for heads, kv_heads in [(1, 1), (5, 5), (6, 1), (6, 2), (6, 3), (4, 2)]:
        qkv = make_qkv(mesh.device_type, (1,), heads=heads, kv_heads=kv_heads)
        for cut in (LENGTH, HEADS):
            compare(mesh, qkv, [[cut]] * 3, causal="top_left")


def a_rank_without_heads_joins_the_backward_of_the_log_sum_exp(mesh):
    qkv = make_qkv(mesh.device_type, (1,), heads=1)
    parts = [spread(x, mesh, [LENGTH]) for x in qkv]
    whole(fa_modules.attention(*parts, return_lse=True, **KERNELS)[1]).sum().backward()
    exact = torch.autograd.grad(exact_attention(*qkv, return_lse=True)[1].sum(), qkv[:2])
    assert_close([whole(x.grad) for x in parts[:2]], exact)
    assert not whole(parts[2].grad).any()


def unlike_placements(mesh):
    qkv = make_qkv(mesh.device_type, heads=6)
    compare(mesh, qkv, [[LENGTH], None, [Replicate()]])
    compare(mesh, qkv, [None, [LENGTH], [BATCH]])
    compare(mesh, qkv, [[Replicate()], [Shard(3)], [Replicate()]])
    q, k, v = qkv
    summed = DTensor.from_local(q / mesh.size(), mesh, [Partial()])
    assert_close(whole(fa_modules.attention(summed, k, v, precision="fp32")), exact_attention(q, k, v))
    with pytest.raises(ValueError, match=r"key_mask must have the shape .* = \[2, 9\]"):
        fa_modules.attention(spread(q, mesh, [BATCH]), k, v, key_mask=make_mask(q.device, 1, 5))


def a_mask_that_is_sharded_too(mesh):
    qkv, key_mask = make_qkv(mesh.device_type, heads=3), make_mask(mesh.device_type, 2, 9)
    parts = [spread(x, mesh, [LENGTH]) for x in (*qkv, key_mask)]
    out = fa_modules.attention(*parts[:3], key_mask=parts[3], precision="fp32")
    assert_close(whole(out), exact_attention(*qkv, key_mask=key_mask))


def packed_tokens(mesh):
    qkv, offsets = make_qkv(mesh.device_type, (), k_len=7), torch.tensor([0, 2, 7], device=mesh.device_type)
    functions = fa_modules.varlen_attention, exact_varlen_attention
    compare(mesh, qkv, [[Shard(0)]] * 3, *functions, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True)


def the_kernels_drop_what_one_process_drops(mesh):
    def one_process(*qkv, **options):
        return fa_modules.attention(*qkv, **options, **KERNELS)

    qkv = make_qkv(mesh.device_type, heads=mesh.size(), kv_heads=1)
    for placements in [[BATCH, LENGTH]] if mesh.ndim == 2 else [[LENGTH]]:
        compare(mesh, qkv, [placements] * 3, exact=one_process, settings=KERNELS, dropout_p=0.3)


def replicas_agree_under_dropout_whatever_their_seeds(mesh):
    q, k, v = (spread(x, mesh, [Replicate()]) for x in make_qkv(mesh.device_type))
    torch.manual_seed(dist.get_rank())
    out = fa_modules.attention(q, k, v, dropout_p=0.5).to_local().detach().cpu()
    first = out.clone()
    dist.broadcast(first, 0)
    assert torch.equal(out, first)


def two_dimensions_of_ranks(mesh):
    qkv = make_qkv(mesh.device_type, (3,), heads=6, kv_heads=2)
    bias = trainable(mesh.device_type, 1, 6, 7, 9)
    for placements in ([BATCH, LENGTH], [LENGTH, HEADS], [Replicate(), HEADS]):
        compare(mesh, [*qkv, bias], [placements] * 3 + [None], causal="top_left")


def compiled(mesh):
    attend = torch.compile(fa_modules.attention, backend="aot_eager", fullgraph=True)
    compare(mesh, make_qkv(mesh.device_type, k_len=8, q_len=8), [[LENGTH]] * 3, attend, causal=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (project(x).view(2, 7, 2, 16).transpose(1, 2) for project in (self.q, self.k, self.v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, 7, 32))


def layer_results(layer, x):
    out = layer(x)
    return [whole(y) for y in (out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()]))]


def a_swapped_tensor_parallel_layer(mesh):
    layer, x = Layer().to(mesh.device_type), trainable(mesh.device_type, 2, 7, 32)
    exact = layer_results(copy.deepcopy(layer).double(), x.double())
    styles = dict.fromkeys("qkv", ColwiseParallel(use_local_output=False)) | {"o": RowwiseParallel()}
    fa_modules.swap_attention(parallelize_module(layer, mesh, styles), **KERNELS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = watch_kernels(monkeypatch)
        assert_close(layer_results(layer, x), exact)
    assert calls.forward == calls.backward == 1


def our_block_in_tensor_parallel(mesh):
    block = fa_modules.SelfAttention(32, 2, rotary=True, qk_norm="rms_norm", precision="fp32").to(mesh.device_type)
    x = trainable(mesh.device_type, 2, 7, 32)
    exact = layer_results(copy.deepcopy(block).double(), x.double())
    for norm in (block.norm_q, block.norm_k):
        distribute_module(norm, mesh)
    styles = dict.fromkeys(["to_q", "to_k", "to_v"], ColwiseParallel(use_local_output=False))
    assert_close(layer_results(parallelize_module(block, mesh, styles | {"to_out.0": RowwiseParallel()}), x), exact)
