"""One of the two ranks of test_takeover.py, which split a sequence between them, over gloo on the CPU.

Each case compares a swapped model's share of the output, and its summed gradients, with stock in one process.
"""

import copy
import sys
import warnings
from unittest.mock import patch

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig
from diffusers.models.attention_processor import Attention
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa_modules import swap_attention, track_attention
from tests.integrations import diffusers_models, transformers_models
from tests.integrations.parity import HEAD_DIM, TOLERANCE, assert_same, results
from tests.support.interpreter import repair

WIDTH, LENGTH = 2 * HEAD_DIM, 16


def with_summed_gradients(model, out, weights):
    (out * weights).sum().backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    for gradient in gradients.values():
        dist.all_reduce(gradient)
    return out.detach(), gradients


def check_context_parallel(name, stock, run):
    """PyTorch's, which patches `F.scaled_dot_product_attention`."""
    x, weights = torch.randn(2, 2, LENGTH, WIDTH)
    positions = torch.arange(LENGTH)[None].clone()
    model = copy.deepcopy(stock)
    swap_attention(model)
    expected = run(stock, x, positions)
    (expected * weights).sum().backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in stock.named_parameters()}

    buffers = [x.clone(), positions, weights.clone(), expected.detach().clone()]
    mesh = init_device_mesh("cpu", (2,))
    with (
        warnings.catch_warnings(record=True) as warned,
        # Ring attention has no CPU kernel, so DTensor gathers the keys for the plain products.
        sdpa_kernel(SDPBackend.MATH),
        implicit_replication(),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1] * 4, no_restore_buffers=set(buffers)),
    ):
        warnings.simplefilter("always")
        x, positions, weights, expected = buffers
        actual = with_summed_gradients(model, run(model, x, positions), weights)
    assert_same(actual, (expected, gradients), 1e-4)
    assert any("as context parallelism does" in str(warning.message) for warning in warned)
    print(f"{name}: as in one process")


def check_ulysses(family, swap_first):
    """diffusers' own, in which each rank runs our kernels on its share of the heads."""
    stock, run = family()
    model = copy.deepcopy(stock)
    steps = [
        lambda: swap_attention(model, backend="flash"),
        lambda: model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2)),
    ]
    for step in steps if swap_first else reversed(steps):
        with (  # diffusers looks for an accelerator
            patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
            patch("torch.accelerator.device_count", return_value=1),
        ):
            step()
    with track_attention(model) as usage:
        out, gradients = results(model, run)
    for gradient in gradients.values():
        dist.all_reduce(gradient)
    assert_same((out, gradients), results(stock, run), TOLERANCE["flash"])
    assert {layer.route for layer in usage.layers} == {"kernels"}
    print(f"{type(model).__name__}: as in one process")


def flux():
    model, _ = diffusers_models.flux("cpu")
    x, text, ids = (torch.randn(shape) for shape in [(2, 16, 4), (2, 6, diffusers_models.TEXT), (22, 3)])
    return model, lambda model: model(x, text, text[:, 0], x[:, 0, 0], ids[:16], ids[16:], return_dict=False)[0]


def masked_qwen_image():
    model, _ = diffusers_models.qwen_image("cpu")
    x, text = torch.randn(2, 16, 4), torch.randn(2, 6, diffusers_models.TEXT)
    keep = torch.arange(6) < torch.tensor([[4], [6]])
    if not any("encoder_hidden_states_mask" in split for split in model._cp_plan.values() if isinstance(split, dict)):
        keep = None  # diffusers 0.37 doesn't split the mask along with the text

    def run(model):
        return model(x, text, encoder_hidden_states_mask=keep, timestep=x[:, 0, 0], img_shapes=[[(1, 4, 4)]] * 2).sample

    return model, run


def main(store, rank):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    repair()
    _cp_options.enable_load_balance = False  # only ring attention would undo its shuffle
    torch.manual_seed(0)
    llama, _ = transformers_models.build("llama", "cpu", implementation="sdpa", num_key_value_heads=2)
    check_context_parallel("transformers", llama, lambda model, x, at: model(inputs_embeds=x, position_ids=at)[0])
    check_context_parallel("diffusers", Attention(WIDTH, heads=2, dim_head=HEAD_DIM), lambda m, x, _: m(x))
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0, batch_first=True)
    check_context_parallel("torch.nn", layer, lambda model, x, _: model(x))
    check_ulysses(flux, swap_first=True)
    check_ulysses(masked_qwen_image, swap_first=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
