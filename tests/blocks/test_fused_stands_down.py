"""The fused kernels read weights and call no layer, so they must leave alone whatever would notice."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import fa_modules
from tests.blocks.cases import autocast, randomized
from tests.support.oracle import relative_error


@pytest.fixture
def block(device):
    torch.manual_seed(0)
    return randomized(fa_modules.TriangleAttentionStartingNode(8, 8, 1, backend="flash"), device)


@pytest.fixture
def x(device):
    return torch.randn(2, 2, 8, device=device, generator=torch.Generator(device).manual_seed(0))


class DoublingLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class EditedLinear(nn.Linear):
    """Like OpenFold's, but for one product."""

    def forward(self, x):
        if x.dtype is torch.bfloat16:
            return F.linear(x, self.weight.to(x.dtype), self.bias)
        return 2 * F.linear(x, self.weight, self.bias)


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


def with_subclassed_weight(layer):
    layer.weight = nn.Parameter(layer.weight.data.as_subclass(DoublingTensor))


DOUBLINGS = {
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, out: 2 * out),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "parametrisation": lambda layer: parametrize.register_parametrization(layer, "weight", Doubling()),
    "subclass": lambda layer: setattr(layer, "__class__", DoublingLinear),
    "edited copy": lambda layer: setattr(layer, "__class__", EditedLinear),
    "replaced forward": lambda layer: setattr(layer, "forward", lambda x: 2 * F.linear(x, layer.weight)),
    "tensor subclass": with_subclassed_weight,
}


def with_values_doubled(block, x):
    return 2 * autocast(block)(x).float() - block.mha.linear_o.bias


@pytest.mark.parametrize("double", DOUBLINGS.values(), ids=DOUBLINGS)
def test_a_changed_layer_is_called(double, block, x, fused_stages):
    expected = with_values_doubled(block, x)
    assert len(fused_stages.forward) == 2
    double(block.mha.linear_v)
    assert relative_error(autocast(block)(x), expected) < 5e-3 and len(fused_stages.forward) == 2


def test_global_hooks_modes_and_patches_see_every_layer(block, x, fused_stages, monkeypatch):
    seen, forward = [], nn.Linear.forward

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend(["mode"] * (function is F.linear))
            return function(*args, **(kwargs or {}))

    def hook(module, args):
        seen.extend(["hook"] * isinstance(module, nn.Linear))

    for context in (Counting, lambda: nn.modules.module.register_module_forward_pre_hook(hook)):
        with context():
            autocast(block)(x)
    monkeypatch.setattr(nn.Linear, "forward", lambda *args: seen.append("patch") or forward(*args))
    autocast(block)(x)
    assert seen == ["mode"] * 6 + ["hook"] * 6 + ["patch"] * 6 and not fused_stages.forward


def test_a_checkpoint_recomputes_each_call_on_the_path_that_it_took(block, x, fused_stages):
    other = copy.deepcopy(block)

    def gradient(run):
        with block.linear.register_forward_hook(lambda *_: None):  # gone before the backward
            out = run(autocast(lambda x: block(other(x))), x.requires_grad_())
        return torch.autograd.grad(out.sum(), x)[0]

    assert torch.equal(gradient(partial(checkpoint, use_reentrant=False)), gradient(lambda call, x: call(x)))
    assert fused_stages.forward == ["projection", "gate"] * 3


def test_a_checkpointed_model_can_be_audited(device):
    torch.manual_seed(0)
    block = fa_modules.SelfAttention(16, 1, qk_norm="rms_norm", backend="flash").to(device)
    x = torch.randn(3, 16, device=device, requires_grad=True)
    assert fa_modules.audit(block, lambda: checkpoint(block, x, use_reentrant=True).square().sum()).ok


@pytest.mark.parametrize("target", ["linear", *(f"linear_{letter}" for letter in "qkvgo")])
def test_lora_trains(target, block, x, fused_stages):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=[target]), block)
    optimizer = torch.optim.Adam([y for y in block.parameters() if y.requires_grad], lr=0.03)
    before = autocast(block)(x).float().square().mean()
    before.backward()
    optimizer.step()
    assert autocast(block)(x).float().square().mean() < before and not fused_stages.forward


def test_torch_func_and_export(block, x, fused_stages):
    def loss(x):
        return autocast(block)(x).float().square().sum()

    transformed = torch.func.grad(loss)(x)
    program = torch.export.export(block.half(), (x.half(),))
    assert not fused_stages.forward and "fa_modules.fused" not in str(program.graph)
    block.float()
    assert relative_error(transformed, torch.autograd.grad(loss(x.requires_grad_()), x)[0]) < 5e-3


@pytest.mark.parametrize("sizes", [(12, 8, 1), (264, 8, 1), (8, 4, 1)], ids=["ragged", "wide", "few features"])
def test_sizes_without_a_kernel(sizes, device, fused_stages):
    block = randomized(fa_modules.MSAColumnAttention(*sizes, backend="flash"), device)
    m = torch.randn(2, 1, sizes[0], device=device)
    assert relative_error(autocast(block)(m), block(m)) < 5e-3 and not fused_stages.forward


def test_openfolds_own_layers_are_fused(block, x, device, fused_stages):
    esmfold = pytest.importorskip("transformers.models.esm.modeling_esmfold")
    theirs = esmfold.EsmFoldTriangleAttention(8, 8, 1).to(device)
    theirs.layer_norm = esmfold.EsmFoldLayerNorm(8).to(device)
    theirs.load_state_dict(block.state_dict())
    stock = theirs(x)
    fa_modules.swap_attention(theirs, backend="flash")
    assert relative_error(autocast(theirs)(x), stock) < 5e-3 and fused_stages.forward == ["projection", "gate"]
