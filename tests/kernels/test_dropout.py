"""Dropout: one mask for both passes and all tile shapes, a fair coin, and seeds that behave like PyTorch's."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa_modules
from fa_modules.core.problem import Inputs, Options
from fa_modules.kernels import api
from tests.support.oracle import relative_error
from tests.support.promises import Truth
from tests.support.rig import only

pytestmark = pytest.mark.xdist_group("dropout")
P, DIM = 0.17, 160
OPTIONS = {"causal": True, "dropout_p": P}


def test_both_passes_use_the_mask_that_one_hot_values_show(rig):
    length = rig.sized(70, 640)
    q, k, v = rig.qkv(length, batch=(rig.sized(1, 2),), heads=rig.sized(1, 3), dim=DIM)
    pieces = []
    for one_hot in torch.eye(length, -(-length // DIM) * DIM, device=rig.device, dtype=v.dtype).split(DIM, dim=1):
        torch.manual_seed(1)
        pieces.append(rig.attend(q / 4, k, one_hot[:, None].expand(v.shape).contiguous(), **OPTIONS))
    shown = torch.cat(pieces, dim=-1)[..., :length].transpose(1, 2) != 0

    torch.manual_seed(1)
    rig.check(q, k, v, **OPTIONS)
    # That mask knows nothing of tiles, so every family and tile table that passes here has the same one.
    assert torch.equal(shown, rig.last_dropout_mask(q).tril())


@only("bfloat_inputs", "auto")
def test_seeds(rig):
    q, k, v = rig.qkv(20, dim=DIM)
    first, second = (rig.attend(q, k, v, **OPTIONS) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(rig.attend(q, k, v, **OPTIONS), first)
    assert not torch.equal(second, first)


@only("bfloat_inputs", "auto")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(rig, reentrant):
    q, k, v = rig.qkv(20, dim=DIM)
    grad_out = rig.randn(*q.shape)
    expected = rig.run(q, k, v, grad_out, **OPTIONS)["dv"]
    torch.manual_seed(0)

    def attend(v):
        return fa_modules.attention(q, k, v, **OPTIONS, **rig.settings)

    checkpoint(attend, v.requires_grad_(), use_reentrant=reentrant).backward(grad_out)
    assert rig.calls.forward == 3
    assert relative_error(v.grad, expected) < 1e-6


@pytest.mark.gpu
@only("bfloat_inputs", "auto")
def test_each_graph_replay_has_its_own_mask_for_both_passes(rig):
    q, k, v = rig.qkv(100, dim=DIM)
    grad_out = rig.randn(*q.shape)
    rig.run(q, k, v, grad_out, **OPTIONS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = rig.run(q, k, v, grad_out, **OPTIONS)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(rig.last_dropout_mask(q))
        Truth(q, k, v, grad_out, keep=masks[-1], **OPTIONS).assert_promise(results, rig.mode)
    assert not torch.equal(*masks)


def _mask(device, p, seed, batch=2, heads=2, length=256):
    q = torch.zeros(batch, length, heads, 16, dtype=torch.float16, device=device)
    inputs = Inputs(q, q, q, seed=torch.tensor([seed], device=device))
    return api.dropout_keep(inputs, Options(1.0, "native", q.dtype, dropout_p=p), 0, length)


def _standardised(mask, p):
    return (mask.double() - (1 - p)) / (p * (1 - p)) ** 0.5


def _assert_chance(samples, what):
    """`samples` have mean 0 and variance 1 if the mask is fair."""
    assert abs(samples.mean()) * samples.numel() ** 0.5 < 4.5, what


@pytest.mark.parametrize("p", [0.001, 0.17, 0.5, 0.9])
def test_the_share_dropped_is_p(device, p):
    coins = _standardised(_mask(device, p, seed=3, length=4096 if device.type == "cuda" else 256), p)
    _assert_chance(coins, "the share")
    if p > 0.01:
        for axis in (-1, -2):
            spread = coins.mean(axis).square() * coins.shape[axis]
            _assert_chance((spread - 1) / 2**0.5, "rows or columns differ more, or less, than by chance")


def test_coins_are_independent(device):
    coins = _standardised(_mask(device, P, seed=2**40 + 5), P)
    for rows, columns in itertools.product((0, 1, 2, 8, 16, 64), repeat=2):
        if rows or columns:
            _assert_chance(coins * coins.roll((rows, columns), (-2, -1)), f"{rows} rows and {columns} columns apart")
        if rows and columns:  # a hash that only mixes a row's word with a column's fails on rectangles
            pairs = (coins * coins.roll(rows, -2))[..., : 256 - rows, :]
            _assert_chance((pairs * pairs.roll(columns, -1))[..., columns:], f"a rectangle of {rows} × {columns}")
    _assert_chance(coins[0] * coins[1], "samples")
    _assert_chance(coins[:, 0] * coins[:, 1], "heads")
    _assert_chance(coins[0, 1] * coins[1, 0], "sample and head swapped")
    _assert_chance((coins * coins.mT)[..., :128, 128:], "row and column swapped")
    for seed in (2**40 + 6, 2**41 + 5):
        _assert_chance(coins * _standardised(_mask(device, P, seed), P), "a seed that differs in few bits")
