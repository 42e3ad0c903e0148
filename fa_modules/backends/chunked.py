"""The reference, cut into blocks of samples and queries."""

import itertools
import math

import torch
from torch import Tensor

from fa_modules import reference
from fa_modules.backends.derivatives import Block, BlockFunction, Blockwise, Tensors, TensorSpec
from fa_modules.backends.shortcuts import reference_attention
from fa_modules.core.problem import Inputs, Options

ROW_DIMS = {"q": -3, "bias": -2, "mask": -2, "query_mask": -1}
CPU_BLOCK_SCORES = 2**20  # a few such tensors fit in cache
GPU_BLOCK_SCORES = 2**25  # enough work to hide the cost of launching it
MIN_ROWS = 16  # each block reads all of its samples' keys, which fewer queries would not repay


def block_scores(device: torch.device) -> int:
    return CPU_BLOCK_SCORES if device.type == "cpu" else GPU_BLOCK_SCORES


def count_scores(inputs: Inputs) -> int:
    return math.prod(inputs.q.shape[:-1]) * inputs.k.shape[-3]


class ChunkedAttention(Blockwise):
    """From the fields of `Inputs` to the output, and the log-sum-exp if asked for."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.options = options
        self.budget = block_scores(inputs.q.device)
        *self.batch, self.q_len, self.heads, _ = inputs.q.shape
        self.k_len = inputs.k.shape[-3]
        self.inputs = [
            TensorSpec(() if x is None else x.shape, ROW_DIMS.get(name))
            for name, x in zip(Inputs._fields, inputs, strict=True)
        ]
        self.outputs = [TensorSpec((*inputs.q.shape[:-1], inputs.v.shape[-1]), -3)]
        if options.return_lse:
            self.outputs.append(TensorSpec((*self.batch, self.heads, self.q_len), -1))

    def blocks(self) -> list[Block]:
        """Whole samples where they fit, else some queries of one sample."""
        rows = max(self.budget // max(self.heads * self.k_len, 1), MIN_ROWS)
        cuts = []
        for size in reversed([*self.batch, self.q_len]):
            cuts.append(cut(size, rows))
            rows = max(rows // max(size, 1), 1)
        return [Block(tuple(batch), rows) for *batch, rows in itertools.product(*reversed(cuts))]

    def for_block(self, block: Block, tensors: Tensors) -> BlockFunction:
        inputs = Inputs(*tensors)
        rows = reference.Rows(torch.arange(block.rows.start, block.rows.stop, device=inputs.q.device), self.q_len)
        keep = self.dropout_keep(inputs, block) if self.options.dropout_p > 0 else None

        def attend(parts: Tensors) -> list[Tensor]:
            results = reference_attention(Inputs(*parts), self.options, rows, keep)
            return [x for x in results if x is not None]

        return attend

    def dropout_keep(self, inputs: Inputs, block: Block) -> Tensor:
        """A hash of the seed and each weight's position, so that every pass finds the same mask."""
        assert inputs.seed is not None
        device = inputs.q.device
        row = torch.zeros((), dtype=torch.int64, device=device)
        parts = (*block.batch, slice(0, self.heads), block.rows)
        for size, part in zip((*self.batch, self.heads, self.q_len), parts, strict=True):
            row = row[..., None] * size + torch.arange(part.start, part.stop, device=device)
        row = _mix(_mix(row.int()) + inputs.seed.int())
        column = _mix(_mix(~torch.arange(self.k_len, device=device).int()) + (inputs.seed >> 32).int())
        noise = (row[..., None] ^ column).mul_(0x2C1B3C6D)
        noise = noise.bitwise_xor_(noise >> 15).mul_(0x297A2D39)
        return noise >= int(self.options.dropout_p * 2**32) - 2**31


def cut(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def _mix(x: Tensor) -> Tensor:
    """A permutation of the int32 values in which every bit depends on every other."""
    for odd in (0x45D9F3B, 0x2C1B3C6D, 0x297A2D39):
        x = (x ^ ((x >> 16) & 0xFFFF)) * odd
    return x


def draw_seed(device: torch.device) -> Tensor:
    """Dropout's seed. It comes from PyTorch's generator, and stays on the device so that each graph replay differs."""
    return torch.randint(2**62, (1,), device=device)
