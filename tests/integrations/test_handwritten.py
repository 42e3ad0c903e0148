"""Attention that is written by hand reaches the kernels, and whatever only resembles it keeps its result."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint as recomputed

from fa_modules import audit, restore_attention, swap_attention, track_attention
from tests.integrations import handwritten_layers as layers
from tests.integrations.handwritten_layers import ATTENTION, NEAR_MISSES, SCALE, build
from tests.integrations.parity import assert_same, check_swap, compile_whole, results

pytestmark = pytest.mark.filterwarnings("ignore:A swapped", "ignore::fa_modules.FallbackWarning")


class Shapes(TorchDispatchMode):
    """The shape of everything that is really computed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen.append((func.overloadpacket.__name__, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize("mix", [*ATTENTION, layers.operands_changed_afterwards])
def test_each_style_reaches_the_kernels(mix, device, kernel_calls):
    model, run = build(mix, device)
    model, _ = check_swap(model, run, "flash")
    assert (kernel_calls.forward, kernel_calls.backward) == (1, 1)
    with track_attention(model) as usage, torch.no_grad():
        run(model)
    assert [(layer.calls, layer.route) for layer in usage.layers] == [(1, "kernels")]


def test_the_scores_are_never_computed():
    model, run = build(layers.heads_in_the_batch)
    swap_attention(model)
    with Shapes() as shapes:
        run(model).sum().backward()
    assert not {"bmm", "_softmax"} & {name for name, _ in shapes.seen}


@pytest.mark.parametrize("mix", NEAR_MISSES)
def test_a_near_miss_runs_as_before_and_is_reported(mix, device, calls):
    stock, run = build(mix, device)
    model = copy.deepcopy(stock)
    swap_attention(model, backend="flash")
    with track_attention(model) as usage:
        assert_same(results(model, run), results(stock, run), 1e-6)
    assert not calls and len(usage.missed) == 1 and NEAR_MISSES[mix] in usage.missed[0].reason


@pytest.mark.parametrize(
    "mix",
    [layers.heads_in_the_batch, layers.bias_then_fill, layers.changed_through_a_view, layers.changed_through_data],
)
def test_compiled(mix, device, kernel_calls):
    check_swap(*build(mix, device), "flash", compile_whole)
    assert kernel_calls.backward == (mix in ATTENTION)


def assign(x):
    x[..., 0] = 0.5


HIDDEN_CHANGES = {
    "assignment": assign,
    "foreach": lambda x: torch._foreach_mul_([x], 3.0),
    "allowed in the graph": torch.compiler.allow_in_graph(lambda x: x.mul_(3)),
}


@pytest.mark.parametrize("name", HIDDEN_CHANGES)
@pytest.mark.parametrize("of_scores", [True, False], ids=["scores", "weights"])
def test_a_change_that_the_compiler_hides_from_modes(name, of_scores, device, calls):
    def mix(layer, q, k, v):
        scores = q @ k.transpose(2, 3) * SCALE
        if of_scores:
            HIDDEN_CHANGES[name](scores)
        weights = scores.softmax(-1).clone()
        if not of_scores:
            HIDDEN_CHANGES[name](weights)
        return weights @ v

    check_swap(*build(mix, device), prepare=lambda model: model.compile(backend="eager", fullgraph=True))
    assert not calls


def test_a_gradient_that_a_custom_function_would_lose_is_an_error(device):
    def mix(layer, q, k, v, prepare=lambda scores: scores):
        scores = q @ k.mT * SCALE
        scores[:, 0].add_(layer.bias[0])
        return layers.Doubling.apply(prepare(scores)).softmax(-1) @ v

    with pytest.raises(RuntimeError, match=r"scores\.clone\(\)"):
        check_swap(*build(mix, device))
    check_swap(*build(functools.partial(mix, prepare=torch.clone), device))


def test_a_graph_break_between_the_products(device):
    def mix(layer, q, k, v):
        scores = q @ k.mT * SCALE
        torch._dynamo.graph_break()
        return (scores + layer.bias).softmax(-1) @ v

    check_swap(*build(mix, device), prepare=lambda model: model.compile(backend="eager"))


def test_scores_that_enter_a_compiled_function(device):
    softmax = torch.compile(lambda scores: scores.softmax(-1), backend="eager")
    check_swap(*build(lambda layer, q, k, v: softmax(q @ k.mT * SCALE) @ v, device))


def test_ddp_finds_the_parameters_behind_an_unused_map(tmp_path, calls):
    stock, (q, k, v) = WithMap(), torch.randn(3, 2, 5, 8)
    model = copy.deepcopy(stock)
    swap_attention(model)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for module in (stock, stock, parallel, parallel):
            module(q, k, v)[0].square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model.scale.grad, stock.scale.grad)
    assert len(calls) == 2


@pytest.mark.parametrize("mix", ATTENTION)
def test_autocast_keeps_the_dtypes(mix, device, calls):
    model, run = build(lambda *arguments: outs.append(mix(*arguments)) or outs[-1], device)
    outs = []
    with torch.autocast(device.type, torch.bfloat16):
        run(model)
        swap_attention(model)
        run(model)
    expected, out = outs
    assert len(calls) == 1 and out.dtype == expected.dtype and (out - expected).norm() < 2e-2 * expected.norm()


class Recompute(torch.autograd.Function):
    """A codebase's own checkpoint."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function, ctx.inputs = function, inputs
        return function(*inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = [x.detach().requires_grad_() for x in ctx.inputs]
        with torch.enable_grad():
            out = ctx.function(*inputs)
        return None, *torch.autograd.grad(out, inputs, grad)


CHECKPOINTS = {
    "reentrant": functools.partial(recomputed, use_reentrant=True),
    "without reentry": functools.partial(recomputed, use_reentrant=False),
    "home-made": Recompute.apply,
}
HAND_WRITTEN, FUSED = lambda q, k, v: layers.plain(None, q, k, v), F.scaled_dot_product_attention


@pytest.mark.parametrize("attend", [HAND_WRITTEN, FUSED], ids=["by hand", "fused"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_within_the_layer_recomputes_on_the_kernels(kind, attend, device, kernel_calls):
    check_swap(*build(lambda layer, *qkv: CHECKPOINTS[kind](attend, *qkv), device), "flash")
    assert (kernel_calls.forward, kernel_calls.backward) == (2, 1)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("within", [False, True])
def test_checkpointed_and_compiled(within, device, kernel_calls):
    if within:
        model, run = build(lambda layer, *qkv: recomputed(HAND_WRITTEN, *qkv, use_reentrant=False), device)
    else:
        layer, run = build(layers.windows, device)
        model = Checkpointed(layer)
    check_swap(model, run, "flash", compile_whole)
    assert (kernel_calls.forward, kernel_calls.backward) == (2, 1)


class Checkpointed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return recomputed(self.layer, x, use_reentrant=False)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_scores_that_enter_a_checkpoint(kind, device):
    def mix(layer, q, k, v):
        return CHECKPOINTS[kind](lambda scores, v: scores.softmax(-1) @ v, q @ k.mT * SCALE, v)

    check_swap(*build(mix, device))


class WithMap(nn.Module):
    def __init__(self, dropout_p=0.0, scale_shape=()):
        super().__init__()
        self.scale, self.dropout = nn.Parameter(torch.full(scale_shape, SCALE)), nn.Dropout(dropout_p)

    def forward(self, q, k, v, output_attentions=False):
        weights = self.dropout((k @ (q * self.scale).mT).softmax(-2)).mT
        return weights @ v, weights


@pytest.mark.parametrize("kind", [None, "reentrant", "without reentry"])
def test_a_returned_map_is_computed_only_if_it_is_used(kind, device):
    q, k, v = torch.randn(3, 2, 2, 5, 32, device=device, requires_grad=True)

    def run(model):
        out, weights = model(q, k, v) if kind is None else CHECKPOINTS[kind](model, q, k, v)
        return torch.cat([out, weights], -1)

    model, _ = check_swap(WithMap(scale_shape=(32,)).to(device), run)  # a single scale's gradient nearly cancels here
    with track_attention(model) as usage:
        _, weights = model(q, k, v)
        assert weights.shape == (2, 2, 5, 5) and not usage.missed
        expected = WithMap().to(device)(q, k, v)[1]
        with torch.no_grad():
            k.zero_()
        torch.testing.assert_close(pickle.loads(pickle.dumps(weights.detach())), expected)
    assert "map is used as well" in usage.missed[0].reason


@pytest.mark.parametrize("backend", ["auto", "flash"])
def test_a_returned_map_has_the_dropout_that_the_output_had(backend, device):
    model, (q, k, v) = WithMap(0.5).to(device), torch.randn(3, 1, 2, 40, 32, device=device)
    swap_attention(model, backend=backend)
    out, weights = model(q, k, v)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert (weights @ v - out).norm() < 5e-3 * out.norm()


def test_heads_that_share_a_map_share_its_dropout(device):
    model, (q, k, v) = WithMap(0.5).to(device), torch.randn(3, 2, 1, 5, 8, device=device)
    swap_attention(model)
    out, weights = model(q, k, v.repeat(1, 2, 1, 1))
    torch.testing.assert_close(out[:, 0], out[:, 1])
    assert weights.clone().shape == (2, 1, 5, 5)


def test_the_gradient_of_a_map(calls):
    model, (q, k, v) = WithMap(), torch.randn(3, 2, 5, 8)
    swap_attention(model)
    out, weights = model(q, k, v, output_attentions=True)
    assert torch.autograd.grad(out.sum(), weights)[0].any() and not calls
    with pytest.raises(RuntimeError, match="restore_attention"):
        model(q, k, v)[1].retain_grad()


def test_operands_that_change_in_inference(calls):
    def mix(layer, q, k, v):
        scores = q @ k.mT
        k.zero_()
        return scores.softmax(-1) @ v

    model, run = build(mix)
    with torch.inference_mode():
        expected = run(model)
        swap_attention(model)
        torch.testing.assert_close(run(model), expected)
    assert len(calls) == 1


def output_changed_in_place(layer, q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return (q @ k.mT * SCALE).softmax(-1).bmm(v).add_(q).unflatten(0, (-1, layers.HEADS))


def values_changed_in_place(layer, q, k, v):
    stream = v.transpose(1, 2).contiguous().transpose(1, 2)
    stream += layers.plain(layer, q, k, stream)
    return stream


@pytest.mark.parametrize("mix", [output_changed_in_place, values_changed_in_place])
def test_a_residual_that_is_added_in_place(mix, device, calls):
    check_swap(*build(mix, device), "auto")
    assert len(calls) == 1


@pytest.mark.parametrize("value", [-1e4, -1e9])
def test_left_padding_that_is_filled_as_deeply_as_a_causal_bias(value, device, calls):
    def mix(layer, q, k, v):
        causal = q.new_full((layers.LENGTH, layers.LENGTH), value).triu(1)
        scores = (q @ k.mT * SCALE + causal).masked_fill(layer.keep[:, None, None], value)
        return scores.softmax(-1) @ v

    check_swap(*build(mix, device))
    assert len(calls) == 1


def test_lora_and_restore(calls):
    peft = pytest.importorskip("peft")
    layer, run = build(layers.heads_in_the_batch)
    stock = peft.get_peft_model(nn.Sequential(layer), peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    model, _ = check_swap(stock, run)
    restore_attention(model)
    assert_same(results(model, run), results(stock, run), 0)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [None, *CHECKPOINTS])
def test_audit_sees_the_layer_and_its_gradient(kind, device):
    mix = layers.plain if kind is None else lambda layer, *qkv: CHECKPOINTS[kind](HAND_WRITTEN, *qkv)
    layer, run = build(mix, device)
    model = nn.Sequential(layer)
    swap_attention(model, backend="flash")
    report = audit(model, lambda: run(model).square().sum())
    assert report.ok and [(layer.name, sorted(layer.errors)) for layer in report.layers] == [
        ("0", ["dk", "dq", "dv", "out"])
    ]
    assert all(parameter.grad is None for parameter in model.parameters())
