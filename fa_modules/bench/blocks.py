"""Whole blocks: ours, beside the same weights in plain PyTorch around a peer's kernel, under `torch.compile`."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fa_modules
from fa_modules.bench import meters, peers
from fa_modules.bench.contenders import Contender, ours
from fa_modules.bench.layers import verdict
from fa_modules.bench.problem import Attend, Problem, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.reporting.accuracy import relative_error

TOLERANCE = 3e-2  # a block rounds to bf16 several times
PAIR_CHANNELS = 128
ALL = slice(None)


@dataclass(frozen=True)
class BlockWorkload:
    kind: Literal["triangle", "msa-row", "self"]
    attention: Workload  # the call inside it, which also names it

    @property
    def channels(self) -> int:
        return self.attention.heads * self.attention.head_dim

    def tiny(self) -> "BlockWorkload":
        attention = self.attention.tiny()
        if self.kind == "triangle":
            attention = dataclasses.replace(attention, batch=8, q_len=8, k_len=8)
        return BlockWorkload(self.kind, attention)


def _protein(kind: Literal["triangle", "msa-row"], name: str, rows: int, residues: int, heads: int) -> BlockWorkload:
    """Lengths from 0.9 to all make 5% padding."""
    shape = (rows, heads, residues, residues, 32)
    return BlockWorkload(kind, Workload(name, "protein blocks", *shape, min_valid=0.9, pair_bias=True))


BLOCKS = [
    _protein("triangle", "triangle-block-384", 384, 384, heads=4),
    _protein("triangle", "triangle-block-768", 768, 768, heads=4),
    _protein("msa-row", "msa-row-block", 512, 384, heads=8),
    BlockWorkload("self", Workload("dit-block", "self-attention blocks", 32, 16, 1024, 1024, 72)),
    BlockWorkload("self", Workload("flux-block", "self-attention blocks", 1, 24, 4608, 4608, 128)),
]
PEERS = ("fa4-bf16", "cudnn-bf16", "sdpa-bf16", "flex-bf16", "cuequivariance-bf16")
OURS_COMPILED = Contender("ours-compiled-bf16", "bf16", "ours", ours, compile_s=30)


def plain_gated(layers: Any, x: Tensor, bias: Tensor | None, attend: Attend) -> Tensor:
    projections = (layers.linear_q, layers.linear_k, layers.linear_v)
    q, k, v = (project(x).unflatten(-1, (-1, layers.c_hidden)) for project in projections)
    out = attend(q, k, v) if bias is None else attend(q, k, v, bias.permute(2, 0, 1)[None].contiguous())
    return layers.linear_o(layers.linear_g(x).sigmoid() * out.flatten(-2))


def _plain_triangle(module: Any, attend: Attend, rows: slice, pair: Tensor) -> Tensor:
    pair = module.layer_norm(pair)
    return plain_gated(module.mha, pair[rows], module.linear(pair), attend)


def _plain_msa_row(module: Any, attend: Attend, rows: slice, msa: Tensor, pair: Tensor) -> Tensor:
    return plain_gated(module.mha, module.layer_norm_m(msa[rows]), module.linear_z(module.layer_norm_z(pair)), attend)


def _plain_self(cos: Tensor, sin: Tensor, module: Any, attend: Attend, rows: slice, x: Tensor) -> Tensor:
    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    projections = (module.to_q, module.to_k, module.to_v)
    q, k, v = (project(x[rows]).unflatten(-1, (module.heads, -1)) for project in projections)
    return module.to_out(attend(turned(module.norm_q(q)), turned(module.norm_k(k)), v).flatten(-2))


def _default_sdpa(problem: Problem) -> Attend:
    """What the blocks are checked against, in fp32."""
    visible = problem.visible()

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None and visible is not None:
            bias = bias.masked_fill(~visible, -torch.inf)
        query, key, value = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)

    return attend


class _Case:
    """A block with random weights and bf16 inputs. The protein blocks keep fp32 weights, and run under autocast."""

    def __init__(self, device: torch.device, block: BlockWorkload, backend: str) -> None:
        torch.manual_seed(0)
        shape, channels = block.attention, block.channels
        self.problem, self.autocast = make_problem(shape, torch.bfloat16, device), block.kind != "self"
        self.masks = {"mask": self.problem.key_mask} if self.autocast else {}
        shapes = [(shape.batch, shape.q_len, channels)]
        self.module: nn.Module
        self.plain: Callable[..., Tensor]
        with device:
            if block.kind == "triangle":
                sizes: Any = (channels, shape.head_dim, shape.heads)
                self.module = fa_modules.TriangleAttentionStartingNode(*sizes, backend=backend)
                self.plain = _plain_triangle
            elif block.kind == "msa-row":
                sizes = (channels, PAIR_CHANNELS, shape.head_dim, shape.heads)
                self.module = fa_modules.MSARowAttentionWithPairBias(*sizes, backend=backend)
                self.plain = _plain_msa_row
                shapes.append((shape.q_len, shape.q_len, PAIR_CHANNELS))
            else:
                options: Any = {"qk_norm": "rms_norm", "rotary": True, "backend": backend}
                self.module = fa_modules.SelfAttention(channels, shape.heads, **options).bfloat16()
                frequencies = 10_000 ** (torch.arange(0, shape.head_dim, 2) / -shape.head_dim)
                angles = torch.arange(shape.q_len)[:, None, None] * frequencies
                self.plain = partial(_plain_self, angles.cos(), angles.sin())
            self.inputs = [torch.randn(size, dtype=torch.bfloat16, requires_grad=True) for size in shapes]
            self.grad_out = torch.randn_like(self.inputs[0])
        for weight in self.module.parameters():
            if weight.ndim == 2:  # some start at zero, which would hide every error
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        self.leaves = [*self.inputs, *self.module.parameters()]

    def forward_of(self, contender: Contender) -> Callable[[], Tensor]:
        if contender.role != "ours":
            call = partial(peers.compiled(_call), self.plain, self.module, contender.prepare(self.problem), ALL)
        elif contender.name == OURS_COMPILED.name:
            call = partial(peers.compiled(_call), self.module, **self.masks)
        else:
            call = partial(self.module, **self.masks)

        def forward() -> Tensor:
            # A CUDA graph can't hold autocast's cache of weights.
            with torch.autocast(self.problem.device.type, torch.bfloat16, self.autocast, cache_enabled=False):
                return call(*self.inputs)

        return forward


def _call(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """One function for `torch.compile` to specialise, so that a second build of a block compiles nothing."""
    return function(*args, **kwargs)


def check(device: torch.device, block: BlockWorkload, contender: Contender, backend: str) -> dict[str, Any]:
    """The errors against the plain block in fp32, with a loss on the first and the last row."""
    case = _Case(device, block, backend)
    rows = slice(None, None, max(1, block.attention.batch - 1))
    grad_out = torch.zeros_like(case.grad_out)
    grad_out[rows] = case.grad_out[rows]
    out = case.forward_of(contender)()
    actual = [out[rows], *torch.autograd.grad(out, case.leaves, grad_out)]

    module, inputs = copy.deepcopy(case.module).float(), [x.detach().float().requires_grad_() for x in case.inputs]
    key_mask = None if case.problem.key_mask is None else case.problem.key_mask[rows]
    out = case.plain(module, _default_sdpa(dataclasses.replace(case.problem, key_mask=key_mask)), rows, *inputs)
    exact = [out, *torch.autograd.grad(out, [*inputs, *module.parameters()], grad_out[rows].float())]

    names = ["out", "dx", "dz"][: 1 + len(inputs)]
    errors = dict(zip(names, map(relative_error, actual, exact), strict=False))
    # Taken together, since some are zero but for rounding: a softmax ignores the bias of the pair's norm.
    weights, exact_weights = (torch.cat([x.flatten() for x in results[len(names) :]]) for results in (actual, exact))
    return verdict(errors | {"dweights": relative_error(weights, exact_weights)}, TOLERANCE)


def measure(device: torch.device, block: BlockWorkload, contender: Contender, backend: str) -> dict[str, Any]:
    case = _Case(device, block, backend)
    forward = case.forward_of(contender)
    return meters.time_and_memory(forward, lambda: torch.autograd.grad(forward(), case.leaves, case.grad_out), device)
