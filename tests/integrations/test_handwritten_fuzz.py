"""Random attention layers, and random near misses: none differs from stock, and each true one reaches us."""

import random

import einops
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fa_modules import restore_attention, swap_attention, track_attention

pytestmark = pytest.mark.filterwarnings("ignore:A swapped")

STEPS_BEFORE = ("scale", "temperature", "bias", "slice bias", "padding", "fill", "cast", "permute", "fold", "shift")
STEPS_AFTER = ("cast", "permute", "fold", "dropout", "hide keys")
SPOILERS = (
    "tanh",
    "soft fill",
    "slice in place",
    "slice raised",
    "other axis",
    "second softmax",
    "renormalise",
    "edit map",
    "map used again",
)


class Program:
    """One layer's code. `axes` names those of the scores: batch, heads, queries i and keys j, or "f" for b and h."""

    def __init__(self, seed, sizes, device):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.sizes, self.device = {**sizes, "f": sizes["b"] * sizes["h"]}, device
        self.axes, self.learned, self.is_masked = "", [], False

    def pick(self, *choices):
        return self.random.choice(choices)

    def shuffled(self, axes):
        return "".join(self.random.sample(axes, len(axes)))

    def tensor(self, axes, varying=None):
        shape = [self.sizes[axis] if varying is None or axis in varying else 1 for axis in axes]
        self.learned.append(torch.randn(shape, generator=self.generator).to(self.device).requires_grad_())
        return self.learned[-1] * 1

    def some_axes(self):
        return [axis for axis in self.axes if self.pick(True, False)]

    def hidden(self):
        return self.tensor(self.axes, self.some_axes()).detach() > 0.3

    def einsum(self, left, right, *axes):
        if self.pick(True, False):
            return torch.einsum("{},{}->{}".format(*axes), left, right)
        return einops.einsum(left, right, "{}, {} -> {}".format(*map(" ".join, axes)))

    def first_product(self):
        batch = self.pick("bh", "f")
        key_batch = self.pick(batch, batch, batch[:-1])  # the heads may share k
        if self.pick(True, False):
            self.axes, q_axes, k_axes = map(self.shuffled, (batch + "ij", batch + "id", key_batch + "jd"))
            return self.einsum(self.tensor(q_axes), self.tensor(k_axes), q_axes, k_axes, self.axes)
        self.axes = batch + self.pick("ij", "ji")
        left, right = self.tensor(self.axes[:-1] + "d"), self.tensor(batch + self.axes[-1] + "d").mT
        if batch == "bh" or self.pick(True, False):
            return self.pick(torch.matmul, lambda a, b: a @ b, torch.bmm if batch == "f" else torch.matmul)(left, right)
        return torch.baddbmm(self.tensor(self.axes, self.some_axes()), left, right, beta=self.pick(0, 0.5), alpha=0.3)

    def second_product(self, weights):
        batch = self.axes.replace("i", "").replace("j", "")
        if self.axes.endswith("ij") and self.pick(True, False):
            return weights @ self.tensor(batch + "je")
        if self.axes.endswith("ji") and self.pick(True, False):
            return torch.matmul(self.tensor(batch + "ej"), weights)
        v_axes, out_axes = self.shuffled(batch + "je"), self.shuffled(batch + "ie")
        if self.pick(True, False):
            return self.einsum(self.tensor(v_axes), weights, v_axes, self.axes, out_axes)
        return self.einsum(weights, self.tensor(v_axes), self.axes, v_axes, out_axes)

    def step(self, name, x):
        key = self.axes.index("j")
        if name == "scale":
            return self.pick(lambda: x * 0.9, lambda: 1.5 * x, lambda: x / 1.1, lambda: x.mul_(0.95))()
        if name == "temperature" and not self.is_masked:
            return x * self.tensor(self.axes, "h").exp()
        if name == "bias":
            bias = self.tensor(self.axes, self.some_axes())
            return self.pick(lambda: x + bias, lambda: bias + x, lambda: x - bias, lambda: x.add_(bias))()
        if name == "slice bias":
            varying = self.some_axes()
            ranges = (slice(None), slice(-1, None), slice(1), slice(1, None), slice(-1))
            index = tuple(self.pick(*ranges[: 3 if size == 1 else None]) for size in x.shape)
            own_index = tuple(
                part if axis in varying else slice(None) for axis, part in zip(self.axes, index, strict=True)
            )
            bias = self.tensor(self.axes, varying)[own_index]
            if self.pick(True, False):
                x[index] += bias
            else:
                x[index] = x[index] - bias
        if name == "slice raised":
            x[(slice(None),) * key + (slice(1),)] += 2
        if name == "padding":
            return x + -30.0 * self.hidden()
        if name == "fill" and not self.is_masked:
            self.is_masked, mask, value = True, self.hidden(), self.pick(-1e12, -1e30)
            fills = (x.masked_fill, x.masked_fill_, lambda *_: torch.where(~mask, x, value))
            return self.pick(*fills)(mask, value)
        if name == "cast":
            return self.pick(x.float, x.contiguous, x.clone, lambda: x.to(torch.float32), lambda: x.type_as(x))()
        if name == "permute":
            before, self.axes = self.axes, self.shuffled(self.axes)
            return x.permute([before.index(axis) for axis in self.axes])
        if name == "fold":
            self.axes = self.axes.replace("f", "bh") if "f" in self.axes else self.axes.replace("bh", "f")
            return x.reshape([self.sizes[axis] for axis in self.axes])
        if name == "shift":
            return x - x.amax(key, keepdim=True).detach()
        if name == "dropout":
            return F.dropout(x, 0.3, training=False)
        if name == "hide keys":
            factor = self.tensor(self.axes, "j")
            return self.pick(lambda: x * factor, lambda: x / factor.exp(), lambda: x.masked_fill(factor > 1, 0))()
        if name == "tanh":
            return x.tanh() * 2
        if name == "soft fill":
            return x.masked_fill(self.hidden(), -1.0)
        if name == "slice in place":
            x.select(key, 0).mul_(0.5)
        return x

    def run(self, before, after, spoiler):
        x = self.first_product()
        if spoiler in SPOILERS[:4]:
            before = [*before[: len(before) // 2], spoiler, *before[len(before) // 2 :]]
        for name in sorted(before, key="shift".__eq__):
            x = self.step(name, x)
        dim = self.axes.index("i" if spoiler == "other axis" else "j")
        x = self.pick(torch.softmax, F.softmax, torch.Tensor.softmax)(x, dim=dim - self.pick(0, x.ndim))
        if spoiler == "second softmax":
            x = x.softmax(dim)
        if spoiler == "renormalise":
            x = x / (1 + x.sum(dim, keepdim=True))
        if spoiler == "edit map":
            x = x * self.tensor(self.axes, "ij")
        for name in after:
            x = self.step(name, x)
        out = self.second_product(x)
        return out, x.square().sum() if spoiler == "map used again" else 0


class Layer(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.program = Program(*arguments)

    def forward(self, *plan):
        return self.program.run(*plan)


def results(layer, arguments, plan):
    layer.program = Program(*arguments)
    out, extra = layer(*plan)
    loss = (out * torch.arange(out.numel(), device=out.device).cos().view(out.shape)).sum() + extra
    gradients = torch.autograd.grad(loss, layer.program.learned, allow_unused=True, materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in gradients])


def check(backend, tolerance, device, seed, sizes, *plan):
    arguments, spoiler = (seed, sizes, device), plan[-1]
    layer = Layer(*arguments)
    assert swap_attention(layer, backend=backend).swapped
    with track_attention(layer) as usage:
        out, gradients = results(layer, arguments, plan)
    restore_attention(layer)
    expected, expected_gradients = results(layer, arguments, plan)

    assert (out - expected).norm() <= tolerance * expected.norm()
    assert (gradients - expected_gradients).norm() <= tolerance * expected_gradients.norm()
    assert out.dtype == expected.dtype and (out.stride() == expected.stride() or 1 in sizes.values())
    routes = {layer.route for layer in usage.layers}
    ours = "kernels" if backend == "flash" else backend
    assert routes == ({ours} if spoiler is None else {ours, "stock"} if spoiler == "map used again" else {"stock"})


def layers(spoilers, **sizes):
    return given(
        seed=st.integers(0, 2**24),
        sizes=st.fixed_dictionaries({axis: st.sampled_from(choices) for axis, choices in sizes.items()}),
        before=st.lists(st.sampled_from(STEPS_BEFORE), max_size=6),
        after=st.lists(st.sampled_from(STEPS_AFTER), max_size=3),
        spoiler=st.sampled_from(spoilers),
    )


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, phases=[Phase.generate])


@examples(300)
@layers([None] * len(SPOILERS) + list(SPOILERS), b=[2, 1], h=[3, 1], i=[4, 5, 2], j=[4, 2], d=[4, 2], e=[4, 3, 1])
def test_any_layer_keeps_its_result(device, seed, sizes, before, after, spoiler):
    check("reference", 1e-4, device, seed, sizes, before, after, spoiler)


@examples(5)
@layers([None], b=[2], h=[2], i=[3], j=[5], d=[32], e=[32])
def test_any_true_attention_reaches_the_kernels(device, seed, sizes, before, after, spoiler):
    check("flash", 5e-3, device, seed, sizes, before, after, spoiler)
