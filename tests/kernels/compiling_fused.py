"""Compiles the fused stages for an absent GPU. See `uninterpreted`."""

from unittest import mock

import torch

from fa_modules.core.stages import Gate, Projection, QueryKey
from fa_modules.kernels.fused import api, tiles
from fa_modules.kernels.hardware import SHARED_MEMORY, Gpu
from fa_modules.kernels.tuning.offline import compiling_for


def _both_ways(stage, operands, settings, saved=0):
    results = api.forward(stage, operands, settings)
    outputs = len(results) - saved
    api.backward(stage, [*operands, *results[outputs:], *results[:outputs]], settings)
    return results


def _run_stages(channels, rows, columns):
    x, mask = torch.empty(rows, columns, channels), torch.empty(rows, columns, dtype=torch.bool)
    vector, matrix = torch.empty(channels), torch.empty(channels, channels)
    layers = [*[matrix, None] * 3, matrix, vector, torch.empty(32, channels), None]
    settings = Projection(1e-5, 32, True, torch.bfloat16)
    q, k, *_ = _both_ways("projection", [x, vector, vector, *layers, mask], settings, saved=2)
    _both_ways("gate", [q, k, matrix, vector, None], Gate(True))
    _both_ways("qk", [q, k, *[vector[:32]] * 4, None], QueryKey(True, 1e-5, 1e4))


def needs_and_recompilations(capability, channels):
    """Each kernel's shared memory, and how many more kernels other sizes compile."""
    gpu = Gpu(capability, processors=132, shared_memory=SHARED_MEMORY[capability])
    with compiling_for(capability) as compiled, mock.patch.object(tiles, "gpu_of", lambda device: gpu):
        _run_stages(channels, 5, 7)
        first = {kernel.hash for kernel in compiled}
        for rows, columns in [(1, 1), (1, 16), (16, 1), (32, 32), (129, 65)]:
            _run_stages(channels, rows, columns)
    needs = {kernel.name: kernel.metadata.shared for kernel in compiled}
    return needs, len({kernel.hash for kernel in compiled} - first)
