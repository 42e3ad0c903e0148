import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fa_modules
from fa_modules.backends import chunked
from tests.support.oracle import exact_attention, exact_scores, relative_error
from tests.support.promises import differentiate


class Attend(nn.Module):
    """Attention on given tensors, which are its parameters."""

    def __init__(self, q, k, v, **options):
        super().__init__()
        self.q, self.k, self.v = map(nn.Parameter, (q, k, v))
        self.options = options

    def forward(self):
        return fa_modules.attention(self.q, self.k, self.v, **self.options)


def draw(device, q_len=24, k_len=40):
    torch.manual_seed(0)
    return [torch.randn(1, length, 2, 64, device=device) for length in (q_len, k_len, k_len, q_len)]


def test_it_reports_the_true_errors_and_what_a_plain_cast_would_lose(device, kernel_calls):
    q, k, v, grad_out = draw(device)
    grad_out *= 1e-9
    model = Attend(q, k, v, backend="flash")
    report = fa_modules.audit(model, lambda model: (model() * grad_out).sum())
    (layer,) = report.layers
    assert kernel_calls.backward == 1

    ours = differentiate(lambda q, k, v, _: fa_modules.attention(q, k, v, backend="flash"), q, k, v, None, grad_out)
    exact = differentiate(lambda q, k, v, _: exact_attention(q, k, v), q, k, v, None, grad_out)
    assert layer.errors == pytest.approx({name: relative_error(ours[name], exact[name]) for name in ours}, rel=0.01)
    assert layer.largest_score == pytest.approx(exact_scores(q, k).abs().max().item(), rel=1e-4)
    assert (layer.backend, layer.precision, layer.split_share) == ("flash", "auto", 0)
    assert layer.plain_cast_errors["dq"] == 1 and layer.plain_cast_errors["out"] < 1e-3
    assert report.ok and "accurate in every layer" in str(report) and "by up to 100%" in report.verdict


@pytest.mark.parametrize(("precision", "ok", "split_share"), [("fp16", False, 0), ("auto", True, 0.5)])
def test_a_sharp_head(device, kernel_calls, precision, ok, split_share):
    q, k, v, grad_out = draw(device)
    q[:, :, 0] *= 60
    v[:, :, 0] += 30
    model = Attend(q, k, v, backend="flash", precision=precision)
    report = fa_modules.audit(model, lambda: (model() * grad_out).sum())
    assert (report.ok, report.split_share) == (ok, split_share)
    assert ('precision="auto"' in report.verdict) != ok


def test_a_head_that_rises_in_the_backward_alone_is_counted(device, kernel_calls):
    q, k, v, grad_out = draw(device)
    v[:, :, 0] += 100
    model = Attend(q, k, v, backend="flash")
    with torch.no_grad(), fa_modules.track_precision() as usage:
        model()
    report = fa_modules.audit(model, lambda: (model() * grad_out).sum())
    assert (usage.split_heads, report.split_share, report.ok) == (0, 0.5, True)


def test_a_single_key_is_no_false_alarm(device, kernel_calls):
    q, k, v, grad_out = draw(device, k_len=1)
    assert fa_modules.audit(Attend(q, k, v, backend="flash"), lambda model: (model() * grad_out).sum()).ok


def test_nan_is_named(device):
    q, k, v, _ = draw(device)
    v[0, 0, 0, 0] = torch.nan
    report = fa_modules.audit(Attend(q, k, v, backend="reference"), lambda model: model().sum())
    assert report.worst_error == math.inf and not report.ok and "Look for inf or NaN" in report.verdict


class Stack(nn.Module):
    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        self.frozen, self.shared = (fa_modules.SelfAttention(16, 2, dropout=0.1, backend="reference") for _ in range(2))
        self.frozen.requires_grad_(False)
        self.norm, self.run = nn.BatchNorm1d(10), run

    def forward(self, x):
        x = self.norm(self.frozen(x + torch.randn_like(x) * random.random()))
        return self.run(self.shared, self.run(self.shared, x)).square().mean()


def _random_states(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]


def test_it_leaves_no_trace(device):
    model, x = Stack().to(device), torch.randn(2, 10, 16, device=device)
    model(x).backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained[0].grad = None
    trained[1].register_post_accumulate_grad_hook(lambda _: pytest.fail("an optimizer could have stepped"))

    def state():
        return [model.state_dict(), [parameter.grad for parameter in trained], _random_states(device)]

    before, python_state = copy.deepcopy(state()), random.getstate()
    with torch.no_grad():
        report = fa_modules.audit(model, lambda: model(x))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert [layer.name for layer in report.layers] == ["frozen", "shared", "shared #2"]
    assert [len(layer.errors) for layer in report.layers] == [1, 4, 4]
    assert "3 of 3 ran in PyTorch" in str(report)


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: checkpoint(layer, x, use_reentrant=True),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: torch.compile(layer, backend="eager")(x),
    ],
    ids=["reentrant", "checkpointed", "compiled"],
)
def test_it_sees_through_checkpointing_and_compilation(run):
    import torch._dynamo  # as a model that was compiled beforehand has

    model, x = Stack(), torch.randn(2, 10, 16)
    expected = fa_modules.audit(model, lambda: model(x))
    model.run = run
    assert fa_modules.audit(model, lambda: model(x)) == expected


@pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")
def test_it_never_holds_a_whole_score_matrix(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_BLOCK_SCORES", 2**13)
    q, k, v = torch.randn(3, 1, 300, 1, 8)
    mask = torch.rand(1, 1, 300, 300) < 0.5
    model = Attend(q, k, v, mask=mask, causal=True, softcap=20.0)
    largest = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.is_floating_point():
                largest.append(result.numel())
            return result

    with Watch():
        (layer,) = fa_modules.audit(model, lambda: model().square().sum()).layers
    assert max(largest) <= 2**13
    scores = exact_scores(q, k, mask=mask, causal=True)
    assert layer.largest_score == pytest.approx(scores[scores.isfinite()].abs().max().item(), rel=1e-5)
    assert layer.worst_error < 1e-5


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (torch.ones(()), TypeError, "loss_fn must be a function"),
        (lambda model: model(), ValueError, r"scalar tensor, got shape \(1, 24, 2, 64\)"),
        (lambda model: model().sum().item(), ValueError, "scalar tensor, got float"),
        (lambda model: model().sum().detach(), ValueError, "requires grad"),
        (lambda model: model.q.sum(), ValueError, "call swap_attention"),
    ],
)
def test_bad_input(loss_fn, error, message):
    with pytest.raises(error, match=message):
        fa_modules.audit(Attend(*draw("cpu")[:3], backend="reference"), loss_fn)
