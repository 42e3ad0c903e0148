"""The settings of a block's fused stages, which `kernels/fused` takes. Importing this file needs no Triton."""

from typing import NamedTuple

import torch

MOST_CHANNELS = 256  # a program holds all channels of its tokens in registers
MOST_BIAS_HEADS = 32
MOST_TOKENS = 2**27 - 1  # times 16, their count is still an int32
WIDEST_HEAD = 512
CHANNEL_STEP = 8  # rows of 16 bytes


class Projection(NamedTuple):
    """A layer norm, then the q, k, v and gate layers, or a pair bias's, or all five."""

    eps: float
    head_dim: int
    transposed: bool  # whether the outputs' rows are the input's columns
    dtype: torch.dtype  # of the outputs, and of the matrix products' operands


class QueryKey(NamedTuple):
    """The norm of each head of q and k, if they come with weights; then their rotary embedding."""

    centres: bool  # a layer norm, and not an RMS norm
    eps: float
    rotary_base: float  # 0 is off


class Gate(NamedTuple):
    """The gate and the output projection."""

    transposed: bool  # whether the output's rows are the operands' columns
