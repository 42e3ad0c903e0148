import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from fa_modules import restore_attention, swap_attention
from tests.blocks import plain_evoformer
from tests.blocks.cases import BLOCKS, assert_close, build, results, stored_inputs


def test_swap_keeps_results_and_parameters(device, backend, tolerance):
    model = nn.ModuleDict({name: build(name, device, plain_evoformer) for name in BLOCKS})
    stock, parameters = copy.deepcopy(model).double(), dict(model.named_parameters())

    report = swap_attention(model, backend=backend)

    assert [layer.name for layer in report.swapped] == list(BLOCKS) and not report.skipped
    assert all(x is parameters[key] for key, x in model.named_parameters())
    assert list(model.state_dict()) == list(stock.state_dict())
    for name in BLOCKS:
        inputs, mask = stored_inputs(name, device)
        inputs, mask = [x[1:, 2:5, 6:9] for x in inputs], mask[1:, 2:5, 6:9]
        exact = results(stock[name], [x.double() for x in inputs], mask[..., None], mask=mask)
        assert_close(results(model[name], inputs, mask[..., None], mask=mask, chunk_size=4), exact, tolerance)


@pytest.mark.parametrize("name", BLOCKS)
def test_copies_stay_swapped_and_restore_undoes_it(name):
    block, (inputs, mask) = build(name, "cpu", plain_evoformer), stored_inputs(name, "cpu")
    stock_class, stock_out = type(block), block(*inputs, mask)
    swap_attention(block, backend="reference")
    ours = build(name, "cpu", backend="reference")(*inputs, mask)

    assert not torch.allclose(ours, stock_out)  # the empty rows tell them apart
    for swapped in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert torch.equal(swapped(*inputs, mask), ours)
    restore_attention(block)
    assert type(block) is stock_class and torch.equal(block(*inputs, mask), stock_out)


@pytest.mark.parametrize("starting", [True, False])
def test_esmfold_triangle_attention(starting, device, backend, tolerance):
    esmfold = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    block = esmfold.EsmFoldTriangleAttention(8, 8, 2, starting=starting).to(device)
    block.load_state_dict(build("tri_start", device).state_dict())
    (z,), mask = stored_inputs("tri_start", device)
    inputs, mask = [z[:1, :4, :4]], mask[:1, :4, :4]
    stock = results(block, inputs, mask[..., None], mask=mask)

    assert len(swap_attention(block, backend=backend).swapped) == 1
    assert_close(results(block, inputs, mask[..., None], mask=mask), stock, tolerance)
    assert [key for key, _ in block.named_parameters()] == list(build("tri_start", device).state_dict())


class Doubled(plain_evoformer.TriangleAttention):
    def forward(self, x, mask=None):
        return 2 * super().forward(x, mask)


class TriangleAttention(plain_evoformer.TriangleAttention):
    def forward(self, x, mask=None, temperature=1.0):
        return super().forward(x / temperature, mask)


def changed(**parts):
    block = plain_evoformer.TriangleAttention(8, 8, 2)
    for name, part in parts.items():
        setattr(block.mha, name, part)
    return block


@pytest.mark.parametrize(
    "block",
    [
        Doubled(8, 8, 2),
        TriangleAttention(8, 8, 2),
        changed(linear_g=None),
        changed(q_norm=nn.LayerNorm(8)),
        changed(dropout=nn.Dropout(0.1)),
    ],
)
def test_a_changed_copy_keeps_its_own_forward(block):
    assert [(layer.name, layer.certain) for layer in swap_attention(block).swapped] == [("mha", False)]


def assert_swap_matches(block, inputs, mask, **hints):
    exact = results(copy.deepcopy(block).double(), [x.double() for x in inputs], 1.0, mask=mask.double(), **hints)
    report = swap_attention(block, backend="reference")
    assert_close(results(block, inputs, 1.0, mask=mask, **hints), exact, 1e-5)
    assert [layer.name for layer in report.swapped] == [""]  # the whole block, and not the attention within it


@pytest.mark.parametrize("name", BLOCKS)
def test_a_fractional_mask_means_what_it_did(name):
    inputs, mask = stored_inputs(name, "cpu")
    mask = torch.tensor([0.0, 0.5, 0.9, 1.0])[torch.randint(4, mask.shape, generator=torch.Generator().manual_seed(0))]
    mask[..., 0, :] = mask[..., 0] = 1
    assert_swap_matches(build(name, "cpu", plain_evoformer), inputs, mask)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("shared", ["batch", "rows"])
def test_a_mask_and_a_pair_tensor_broadcast_as_they_did(name, shared):
    (x, *pair), mask = stored_inputs(name, "cpu")
    mask = torch.ones_like(mask[0] if shared == "batch" else mask[:, :1])
    mask[..., 1:, 1] = 0
    if shared == "rows" and name in ("row", "tri_start"):
        mask[..., 2] = 0
    if shared == "rows" and name == "global":
        mask = mask.expand(x.shape[:-1])[..., :1]  # OpenFold's mean is of no use with one value for all sequences
    assert_swap_matches(build(name, "cpu", plain_evoformer), [x, *(z[0] for z in pair)], mask)


def alphafold3_triangle(bias_layer, kernel_choice):
    """Triangle attention with the arguments and keys of Boltz, OpenFold3 or Protenix."""

    def forward(self, x, mask=None, chunk_size=None, **choice):
        x = self.layer_norm(x)
        return self.mha(x, x, mask, getattr(self, bias_layer)(x))

    *inputs, _ = inspect.signature(forward).parameters.values()
    forward.__signature__ = inspect.Signature([*inputs, inputs[-1].replace(name=kernel_choice)])
    block = type("TriangleAttention", (plain_evoformer.TriangleAttention,), {"forward": forward})(8, 8, 2)
    block.add_module(bias_layer, block._modules.pop("linear"))
    block.mha.linear_g.bias = block.mha.linear_o.bias = None
    return block


@pytest.mark.parametrize(
    ("bias_layer", "hints"),
    [
        ("linear", {"use_kernels": True}),
        ("linear_z", {"use_cueq_triangle_kernels": False}),
        ("linear", {"triangle_attention": "torch"}),
    ],
)
def test_the_triangle_attention_of_alphafold3s_kin(bias_layer, hints):
    inputs, mask = stored_inputs("tri_start", "cpu")
    mask[..., 0] = 1
    assert_swap_matches(alphafold3_triangle(bias_layer, *hints), inputs, mask, chunk_size=3, **hints)


def test_swap_sets_the_options_of_our_own_blocks():
    model = nn.ModuleList(build(name, "cpu") for name in BLOCKS)
    assert len(swap_attention(model, backend="reference").swapped) == len(BLOCKS)
    assert {block.attention_options["backend"] for block in model} == {"reference"}
    restore_attention(model)
    assert {block.attention_options["backend"] for block in model} == {"auto"}
