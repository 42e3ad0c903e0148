"""The mechanism itself: the report, restoring, copying, hooks, and models from no library."""

import copy
import dataclasses
import functools
import inspect
import io
import pickle
import subprocess
import sys
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fa_modules import SelfAttention, restore_attention, scaled_dot_product_attention, swap_attention, track_attention
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, compile_whole, results

WIDTH = 2 * HEAD_DIM


class Causal(nn.Module):
    """A user's own layer, with the attention call in a helper."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return self.mix(q, k, v).transpose(1, 2).flatten(2)

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)


class Manual(Causal):
    def mix(self, q, k, v):
        return (q @ k.mT).softmax(-1) @ v


class Recomputing(Causal):
    def mix(self, q, k, v):
        return checkpoint(F.scaled_dot_product_attention, q, k, v, use_reentrant=False)


def own(device):
    x = torch.randn(2, 5, WIDTH).to(device)
    return nn.Sequential(Causal()).to(device), lambda model: model(x)


def encoder(device):
    x = torch.randn(2, 5, WIDTH).to(device)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 1).to(device), lambda model: model(x)


def unet(device):
    pytest.importorskip("diffusers")
    from tests.integrations.diffusers_models import conditional_unet

    return conditional_unet(device)


def llama(device):
    from tests.integrations.test_transformers import build

    return build("llama", device)


MODELS = [own, encoder, unet, llama]


@pytest.mark.parametrize("prepare", [None, compile_whole])
@pytest.mark.parametrize("reentrant", [False, True])
def test_any_layer_that_calls_pytorchs_attention(prepare, reentrant, device, kernel_calls):
    x = torch.randn(2, 5, WIDTH, device=device, requires_grad=True)
    check_swap(own(device)[0], lambda model: checkpoint(model, x, use_reentrant=reentrant), "flash", prepare)
    assert (kernel_calls.forward, kernel_calls.backward) == (2, 1)


@pytest.mark.parametrize("build", MODELS)
def test_restore_is_exact(build, calls):
    def structure(model):
        return [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    model, run = build("cpu")
    before, expected = structure(model), results(model, run)
    swap_attention(model)
    swap_attention(model, precision="bf16")
    assert "'bf16'" in repr(model)
    restore_attention(model)
    restore_attention(model)
    assert structure(model) == before
    assert_same(results(model, run), expected, 0)
    assert not calls


@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_swapped_and_independent(build, duplicate, device, calls):
    model, run = build(device)
    report = swap_attention(model, backend="reference", deterministic=True)
    twin = duplicate(model)
    restore_attention(model)
    assert_same(results(twin, run), results(model, run), 1e-4)
    assert [call.request.deterministic for call in calls] == [True] * len(report.swapped)
    restore_attention(twin)
    run(twin)
    assert len(calls) == len(report.swapped)


def test_a_saved_model_loads_in_a_new_process_that_imports_no_other_library():
    model, saved = encoder("cpu")[0], io.BytesIO()
    swap_attention(model)
    torch.save(model, saved)
    script = """
import io, sys, torch
model = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
import fa_modules
assert "fa_modules" in repr(model) and len(fa_modules.swap_attention(model).swapped) == 1
assert not {"diffusers", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], input=saved.getvalue(), check=True)


def test_nothing_outside_the_layer_changes_even_after_an_error(calls):
    model, _ = own("cpu")
    swap_attention(model)
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 5, 3))
    Causal()(torch.randn(2, 5, WIDTH))
    assert not calls


def test_a_compiled_model_follows_swap_and_restore(device, kernel_calls):
    model, run = own(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    counts = []
    for step in (restore_attention, lambda model: swap_attention(model, backend="flash"), restore_attention):
        step(compiled)
        run(compiled)
        counts.append(kernel_calls.forward)
    assert counts == [0, 1, 1]


class LinearAttention(Causal):
    def mix(self, q, k, v):
        return q.relu() @ (k.relu().mT @ v)


class OnFlashAttn(Causal):
    def mix(self, q, k, v):
        from flash_attn import flash_attn_func

        return flash_attn_func(q, k, v)


def test_the_report_claims_only_what_it_knows():
    layers = {"fused": Causal(), "manual": Manual(), "recomputing": Recomputing(), "mlp": nn.Linear(1, 1)}
    model = nn.ModuleDict(
        {**layers, "mha": nn.MultiheadAttention(8, 1), "linear": LinearAttention(), "fa": OnFlashAttn()}
    )
    with pytest.warns(UserWarning, match="left 2 of 6 attention layers alone"):
        report = swap_attention(model)
    assert str(report).splitlines() == [
        "Swapped 1 of 3 attention layers",
        "  swapped     mha (MultiheadAttention)",
        "  left alone  linear (LinearAttention): no softmax attention was found in its code",
        "  left alone  fa (OnFlashAttn): it calls flash_attn; import the same functions from fa_modules.compat instead",
        "Watching 3 layers for attention; track_attention shows what runs",
        "  watched     fused (Causal)",
        "  watched     manual (Manual)",
        "  watched     recomputing (Recomputing)",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.swapped = ()
    with pytest.warns(UserWarning, match="no attention layer in Linear"):
        swap_attention(model["mlp"])


ops = types.ModuleType("ops")
ops.attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)
helper = types.FunctionType(ops.attend.__code__, {"__name__": "another_package", "F": F})


class ThroughModule(Causal):
    def mix(self, q, k, v):
        return ops.attend(q, k, v)


class ThroughHelper(Causal):
    def mix(self, q, k, v):
        return helper(q, k, v)


class ThroughAttribute(Causal):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def mix(self, q, k, v):
        return self.op(q, k, v)


class Switchable(Causal):
    def __init__(self, method):
        super().__init__()
        self.method = method

    def mix(self, q, k, v):
        if self.method == "fused":
            return F.scaled_dot_product_attention(q, k, v)
        return (q @ k.mT).softmax(-1) @ v if self.method == "by hand" else v


class Product(nn.Module):
    def forward(self, a, b):
        return a @ b


class OfSmallModules(Causal):
    def __init__(self):
        super().__init__()
        self.product, self.normalize = Product(), nn.Softmax(-1)

    def mix(self, q, k, v):
        return self.product(self.normalize(self.product(q, k.mT)), v)


def test_attention_is_found_wherever_the_code_keeps_it():
    fused = functools.partial(F.scaled_dot_product_attention, scale=0.2)
    layers = [ThroughModule(), ThroughHelper(), ThroughAttribute(fused), OfSmallModules()]
    layers += [Switchable("fused"), Switchable("by hand"), Switchable("none")]
    x = torch.randn(2, 5, WIDTH)
    model, report = check_swap(nn.Sequential(*layers), lambda model: model(x))
    assert len(report.swapped) == 7 and not any(layer.certain for layer in report.swapped)
    with track_attention(model) as usage:
        model(x)
    assert [(layer.name, layer.route) for layer in usage.layers] == [(str(i), "reference") for i in range(6)]


def test_a_block_without_attention_is_no_error_under_the_flash_backend():
    layer = Switchable("none")
    swap_attention(layer, backend="flash")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert layer(torch.randn(2, 5, WIDTH)).shape == (2, 5, WIDTH)


def test_a_class_that_is_patched_after_one_swap_is_read_anew():
    class Patched(Causal):
        def mix(self, q, k, v):
            return v

    with pytest.warns(UserWarning, match="no attention layer"):
        swap_attention(Patched())
    Patched.mix = Causal.mix
    assert len(swap_attention(Patched()).swapped) == 1


def test_another_librarys_patch_runs(monkeypatch, calls):
    model, run = own("cpu")
    swap_attention(model)
    stock = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: 0 * stock(*args, **kwargs))
    with pytest.warns(UserWarning, match="has been replaced"):
        assert not run(model).any() and not calls


def test_a_watched_layer_keeps_its_signature_and_can_be_traced():
    model, x = nn.Sequential(Unpacked()), torch.randn(2, 5, 8)
    swap_attention(model)
    assert list(inspect.signature(model[0].forward).parameters) == ["x"]
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), Unpacked()(x))


class Unpacked(nn.Module):
    def forward(self, x):
        return torch.bmm(torch.bmm(x, x.transpose(1, 2)).softmax(-1), x)


def rebuilt(state):
    class Persistent(Unpacked):
        """Pickle can't find this class by its name."""

        def __reduce__(self):
            return rebuilt, (vars(self),)

    layer = Persistent()
    vars(layer).update(state)
    return layer


def test_a_layer_that_pickles_in_its_own_way(calls):
    layer = rebuilt({})
    swap_attention(layer, backend="reference")
    pickle.loads(pickle.dumps(layer))(torch.randn(2, 5, 8))
    assert len(calls) == 1


class OnOurs(Causal):
    def mix(self, q, k, v):
        return scaled_dot_product_attention(q, k, v, backend="reference", deterministic=True)


class Outer(Causal):
    def __init__(self):
        super().__init__()
        self.inner = Causal()

    def forward(self, x):
        return super().forward(self.inner(x))


def test_a_layer_within_a_layer_and_one_that_is_ours_already(device, calls):
    x = torch.randn(2, 5, WIDTH, device=device)
    _, report = check_swap(nn.Sequential(Outer(), OnOurs()).to(device), lambda model: model(x))
    assert [layer.name for layer in report.swapped] == ["0", "0.inner"]
    assert [call.request.deterministic for call in calls] == [None, None, True, True]  # the last is stock's


def test_our_own_blocks_take_the_options(calls):
    block, x = SelfAttention(WIDTH, 2, precision="bf16"), torch.randn(2, 5, WIDTH)
    assert len(swap_attention(block, precision="fp32").swapped) == 1
    block(x)
    restore_attention(block)
    block(x)
    assert [call.request.precision for call in calls] == ["fp32", "bf16"]


@pytest.mark.parametrize("swap_first", [False, True])
def test_accelerates_hooks(swap_first, calls):
    hooks = pytest.importorskip("accelerate.hooks")
    model, run = own("cpu")
    steps = [lambda: hooks.add_hook_to_module(model[0], hooks.ModelHook()), lambda: swap_attention(model)]
    for step in reversed(steps) if swap_first else steps:
        step()
    run(model)
    hooks.remove_hook_from_module(model[0])
    run(model)
    restore_attention(model)
    run(model)
    assert len(calls) == 2


def test_an_unknown_wrapper_of_forward_is_never_overlooked():
    def wrap(layer):
        forward = layer.forward
        layer.forward = lambda x: forward(x)

    model = nn.Sequential(Causal(), Causal())
    wrap(model[0])
    with pytest.warns(UserWarning, match="a hook has replaced its forward"):
        swap_attention(model)
    wrap(model[1])
    with pytest.raises(RuntimeError, match="Can't restore 1"):
        restore_attention(model)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"precision": "half"}, ValueError), ({"backend": "triton"}, ValueError), ({"precison": "fp16"}, TypeError)],
)
def test_a_wrong_option_changes_nothing(options, error):
    layer = Causal()
    with pytest.raises(error, match=next(iter(options))):
        swap_attention(layer, **options)
    assert type(layer) is Causal


def test_a_wrong_model_is_named():
    with pytest.raises(TypeError, match=r"model.*nn\.Module.*got str"):
        swap_attention("google/ddpm-cifar10-32")


@pytest.mark.gpu
@pytest.mark.parametrize("build", [encoder, unet, llama])
def test_no_swapped_layer_waits_for_the_gpu(build, device):
    model, run = build(device)
    report = swap_attention(model, backend="flash")
    run(model)  # compiling may wait
    for layer in (model.get_submodule(layer.name) for layer in report.swapped):
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    assert run(model).isfinite().all()


@pytest.mark.parametrize("mask", [None, torch.ones(2, 1, 1, 5, dtype=torch.bool)])
def test_a_layer_that_views_the_result(mask):
    class Viewing(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, mask).view(6, 5, 8)

    layer, x = Viewing(), torch.randn(2, 3, 5, 8)
    expected = layer(x)
    assert swap_attention(layer).swapped
    torch.testing.assert_close(layer(x), expected)
