"""The five protein blocks with their stored weights and inputs, and helpers to run any block.

openfold_vectors.safetensors holds what OpenFold (commit ce0029e) computes for random weights and inputs: for each
block its state, its output times the mask, and the gradients of the sum of that output's squares.
"""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file

import fa_modules
from tests.support.oracle import relative_error

# The class, its constructor's arguments, and the inputs before the mask.
BLOCKS = {
    "row": ("MSARowAttentionWithPairBias", (16, 8, 8, 2), "mz"),
    "column": ("MSAColumnAttention", (16, 8, 2), "m"),
    "global": ("MSAColumnGlobalAttention", (16, 8, 2), "m"),
    "tri_start": ("TriangleAttentionStartingNode", (8, 8, 2), "z"),
    "tri_end": ("TriangleAttentionEndingNode", (8, 8, 2), "z"),
}


@functools.cache
def vectors():
    return load_file(Path(__file__).with_name("openfold_vectors.safetensors"))


def build(name, device, library=fa_modules, **options):
    kind, sizes, _ = BLOCKS[name]
    block = getattr(library, kind)(*sizes, **options)
    prefix = f"{name}/state/"
    block.load_state_dict({key.removeprefix(prefix): x for key, x in vectors().items() if key.startswith(prefix)})
    return block.to(device)


def stored_inputs(name, device):
    """The block's inputs, and its mask."""
    mask = vectors()["pair_mask" if name.startswith("tri") else "msa_mask"]
    return [vectors()[key].to(device, copy=True) for key in BLOCKS[name][2]], mask.to(device, copy=True)


def randomized(block, device):
    """Fresh blocks hold zeros and ones, which would hide errors."""
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.7)
    return block.to(device)


def autocast(block, dtype=torch.float16):
    def call(x, *arguments, **keywords):
        with torch.autocast(x.device.type, dtype):
            return block(x, *arguments, **keywords)

    return call


def results(block, inputs, weight=1, call=None, **arguments):
    """The output times `weight`, and the gradients of its squares' sum for the inputs and the parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = (block if call is None else call)(*inputs, **arguments) * weight
    leaves = {f"input {index}": x for index, x in enumerate(inputs)} | dict(block.named_parameters())
    gradients = torch.autograd.grad(out.double().square().sum(), list(leaves.values()))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_close(actual, exact, tolerance):
    """Softmax ignores a shift of all its scores, so some gradients are zero. Those get the largest one's scale."""
    assert actual.keys() == exact.keys()
    largest = max(x.norm() for x in exact.values())
    for name, expected in exact.items():
        if expected.norm() < 1e-6 * largest:
            assert actual[name].norm() <= tolerance * largest, name
        else:
            assert relative_error(actual[name], expected) <= tolerance, name
