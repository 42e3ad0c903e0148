"""Times a training step of an Evoformer's attention layers: ours, and compiled PyTorch around FlexAttention.

    python -m scripts.evoformer_step [--sequences 512] [--residues 384] [--depth 48]

The widths are AlphaFold 2's. Both sides have the same fp32 weights and residual streams, run under bf16 autocast, and
checkpoint each block. Ours is not compiled, and the host's time counts for both.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fa_modules
from fa_modules.bench import meters, peers
from fa_modules.bench.blocks import plain_gated
from fa_modules.bench.problem import Attend, make_problem
from fa_modules.bench.workloads import Workload
from fa_modules.reporting.accuracy import relative_error

C_M, C_Z, HEAD_DIM = 256, 128, 32
MSA_HEADS, PAIR_HEADS = C_M // HEAD_DIM, C_Z // HEAD_DIM
Streams = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.row = fa_modules.MSARowAttentionWithPairBias(C_M, C_Z, HEAD_DIM, MSA_HEADS)
        self.column = fa_modules.MSAColumnAttention(C_M, HEAD_DIM, MSA_HEADS)
        self.starting = fa_modules.TriangleAttentionStartingNode(C_Z, HEAD_DIM, PAIR_HEADS)
        self.ending = fa_modules.TriangleAttentionEndingNode(C_Z, HEAD_DIM, PAIR_HEADS)
        for weight in self.parameters():
            if weight.ndim == 2:  # some start at zero
                nn.init.normal_(weight, std=0.5 * weight.shape[1] ** -0.5)


def ours(block: Block, m: Tensor, z: Tensor) -> Streams:
    m = m + block.row(m, z)
    m = m + block.column(m)
    z = z + block.starting(z)
    return m, z + block.ending(z)


def plain(along_rows: Attend, down_columns: Attend, triangle: Attend, block: Any, m: Tensor, z: Tensor) -> Streams:
    def pair_update(node: Any, z: Tensor) -> Tensor:
        z = node.layer_norm(z)
        return plain_gated(node.mha, z, node.linear(z), triangle)

    row, column = block.row, block.column._msa_att
    m = m + plain_gated(row.mha, row.layer_norm_m(m), row.linear_z(row.layer_norm_z(z)), along_rows)
    m = m + plain_gated(column.mha, column.layer_norm_m(m.transpose(0, 1)), None, down_columns).transpose(0, 1)
    z = z + pair_update(block.starting, z)
    return m, z + pair_update(block.ending, z.transpose(0, 1)).transpose(0, 1)


def steps(sequences: int, residues: int, depth: int, device: torch.device) -> dict[str, Callable[[], Tensor]]:
    """By contender, a function that takes a step and returns the gradient of m."""
    with device:
        blocks = nn.ModuleList(Block() for _ in range(depth))
        inputs = torch.randn(sequences, residues, C_M), torch.randn(residues, residues, C_Z)
        grads = [torch.randn_like(x.requires_grad_()) for x in inputs]

    def flex(rows: int, heads: int, length: int) -> Attend:
        workload = Workload("", "", rows, heads, length, length, HEAD_DIM)
        return peers.flex(make_problem(workload, torch.bfloat16, device))

    def step(run_block: Callable[..., Streams]) -> Tensor:
        m, z = inputs
        with torch.autocast(device.type, torch.bfloat16):
            for block in blocks:
                m, z = checkpoint(run_block, block, m, z, use_reentrant=False)
        return torch.autograd.grad((m, z), [*inputs, *blocks.parameters()], grads)[0]

    shapes = (sequences, MSA_HEADS, residues), (residues, MSA_HEADS, sequences), (residues, PAIR_HEADS, residues)
    peer = partial(peers.compiled(plain), *(flex(*shape) for shape in shapes))
    return {"fa_modules": partial(step, ours), "compiled FlexAttention": partial(step, peer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("sequences", 512), ("residues", 384), ("depth", 48)):
        parser.add_argument(f"--{name}", type=int, default=default)
    device = torch.device("cuda")
    contenders = steps(**vars(parser.parse_args()), device=device)
    print(f"The gradients differ by {relative_error(*(step() for step in contenders.values())):.1e}")
    for name, step in contenders.items():
        print(f"{name}: {meters.plain_ms(step, device):.0f} ms, {meters.peak_mib(step, device):.0f} MiB")


if __name__ == "__main__":
    main()
