"""A differential fuzzer against float64. Long run: `pytest tests/kernels/test_fuzz.py --fuzz-cases 2000 -n 14`.

Compiling is what costs on a GPU, so each test fixes one seeded variant (precision, head dims, which options are on)
and Hypothesis draws all that is free: sizes, strides, masks, magnitudes and the options' values.
"""

import itertools
import random
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from tests.support.patterns import random_pattern
from tests.support.promises import MODES
from tests.support.rig import Rig, has_hopper

QUICK_VARIANTS, QUICK_CASES = 12, 6
CASES_PER_VARIANT = 50  # in a long run
COMMON = ("key_mask", "query_mask", "window", "dropout", "lse", "packed", "bias")
PORTABLE_ONLY = ("mask", "softcap", "alibi")
# What is added to the lengths of q and k, to reach each schedule of the Hopper kernels.
HOPPER_SIZES = {"long": (512, 512), "few_keys": (512, 0), "many_samples": (128, 0)}
SAMPLES_TO_FILL_GPU = 132
DIMS = (1, 3, 8, 16, 24, 32, 40, 59, 64, 72, 80, 96, 111, 128, 160)
# A few elements do not average their rounding errors as the promises assume, and a fault in logic is far larger.
SLACK = 3


class Variant(NamedTuple):
    mode: str
    size: str  # "small", or one of HOPPER_SIZES
    dim: int
    v_dim: int
    features: frozenset
    pair_axes: tuple  # whether bias and mask vary by query, and by key

    def __str__(self):
        return "-".join([self.mode, f"{self.dim}x{self.v_dim}", self.size, *sorted(self.features)])


def draw_variant(fuzz_seed, index):
    choice = random.Random(f"{fuzz_seed} {index}")
    mode = list(MODES)[index % len(MODES)]
    on_hopper = has_hopper() and index // len(MODES) % 3 != 1 and mode != "fp32"
    size = choice.choice(["long", *HOPPER_SIZES]) if on_hopper else "small"
    features = {name for name in COMMON + (() if on_hopper else PORTABLE_ONLY) if choice.random() < 0.35}
    if size == "many_samples":
        features -= {"packed"}
    if index % 5 == 2:  # on each mode and family in turn
        features = (features - {"packed", "mask"}) | {"sparse"}
    if "packed" in features:
        features -= {"key_mask", "query_mask"}
    dim = choice.choice(DIMS)
    v_dim = choice.choice(DIMS) if choice.random() < 0.2 else dim
    axes = (True, True) if on_hopper else choice.choice([(True, True), (True, True), (False, True), (True, False)])
    return Variant(mode, size, dim, v_dim, frozenset(features), axes)


def pytest_generate_tests(metafunc):
    cases, fuzz_seed = (metafunc.config.getoption(name) for name in ("--fuzz-cases", "--fuzz-seed"))
    count = -(-cases // CASES_PER_VARIANT) if cases else QUICK_VARIANTS
    metafunc.parametrize("variant", [draw_variant(fuzz_seed, index) for index in range(count)], ids=str)


def draw_length(choice, device, varies, added):
    """Mostly beside a tile's edge. A bias over one query or key would be another variant."""
    longest = 400 if device.type == "cuda" else 80
    edge = choice.choice([edge for edge in (2, 16, 32, 64, 128, 192, 256, 384) if edge < longest])
    length = choice.choice([edge + choice.randint(-1, 1), choice.randint(1, longest)])
    return max(length, 1 + varies) + added


def relaid(choice, x):
    """The same values with other strides, and NaN in the gaps."""
    layout = choice.choice(["contiguous", "contiguous", "permuted", "sliced"])
    if layout == "permuted":
        order = choice.sample(range(x.ndim), x.ndim)
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
    if layout == "sliced":
        axis, before, after = choice.randrange(x.ndim), choice.choice([0, 1, 8]), choice.choice([0, 3, 8])
        shape = [size + (before + after) * (index == axis) for index, size in enumerate(x.shape)]
        return (
            x.new_full(shape, torch.nan if x.is_floating_point() else True).narrow(axis, before, x.shape[axis]).copy_(x)
        )
    return x


def maybe_expanded(choice, x, axes):
    """Now and then, `x` with a stride of 0 along one of its first `axes` axes."""
    if choice.random() < 0.8:
        return x
    return x.narrow(choice.randrange(axes), 0, 1).expand(x.shape)


def draw_padding(choice, rig, batch, length):
    shape = [choice.choice([1, size, size]) for size in batch]
    positions, (first, second) = torch.arange(length, device=rig.device), rig.rand(2, *shape, 1) * length
    right, left, holes = positions < first, positions >= second, rig.rand(*shape, length) < 0.6
    return choice.choice([right, left, left & right, holes, holes & right, positions.expand_as(right) >= 0])


def draw_offsets(choice, rig, segments, length):
    cuts = sorted(choice.choice([0, length, *choice.choices(range(length), k=6)]) for _ in range(segments - 1))
    return rig.offsets(0, *cuts, choice.choice([length, choice.randint(max(cuts, default=0), length)]))


def draw_options(choice, rig, variant, q, k, gradient_size):
    on, batch, (q_len, heads), k_len = variant.features, q.shape[:-3], q.shape[-3:-1], k.shape[-3]
    options = {"scale": choice.choice([None, choice.uniform(0.3, 1) * variant.dim**-0.5])}

    def pair_shape():
        lengths = (length if varies else 1 for length, varies in zip((q_len, k_len), variant.pair_axes, strict=True))
        return *(choice.choice([1, size]) for size in (*batch, heads)), *lengths

    if "packed" in on:
        segments = choice.randint(1, 4)
        options["cu_seqlens"] = tuple(draw_offsets(choice, rig, segments, length) for length in (q_len, k_len))
    for name, length in (("key_mask", k_len), ("query_mask", q_len)):
        if name in on:
            options[name] = draw_padding(choice, rig, batch, length)
    if "window" in on:
        options["causal"] = choice.choice([False, "top_left", "bottom_right"])
        left, right = (choice.choice([None, 0, choice.randint(1, k_len)]) for _ in range(2))
        options["window"] = (left, None) if options["causal"] else (left, right or 0)
    if "dropout" in on:
        options["dropout_p"] = choice.uniform(0.05, 0.7)
    if "lse" in on:
        grad_lse = rig.randn(*batch, heads, q_len, dtype=torch.float32) * gradient_size
        options |= {"return_lse": True, "grad_lse": relaid(choice, grad_lse)}
    if "bias" in on:
        bias = maybe_expanded(choice, relaid(choice, rig.randn(*pair_shape())), q.ndim)
        options["bias"] = bias.requires_grad_(choice.random() < 0.8)
    if "mask" in on:
        mask = relaid(choice, rig.rand(*pair_shape()) < choice.choice([0.05, 0.5, 0.95]))
        options["mask"] = maybe_expanded(choice, mask, q.ndim)
    if "sparse" in on:
        shares = choice.choice([(0.35, 0.3), (0.0, 0.0), (0.5, 0.5), (0.7, 0.1)])
        mask = random_pattern(
            *pair_shape()[:-2], q_len, k_len, generator=rig.generator, device=rig.device, shares=shares
        )
        options |= {"mask": maybe_expanded(choice, mask, q.ndim - 2), "sparse": choice.random() < 0.6}
    if "softcap" in on:
        options["softcap"] = choice.choice([0.5, 3.0, 50.0])
    if "alibi" in on:
        options["alibi_slopes"] = rig.rand(*choice.choice([(), batch]), heads) / 16
    return options


def run_case(choice, rig, variant):
    batches = [(), (1,), (2,), *rig.sized([], [(3,), (2, 3), (2, 1, 2)])]
    batch = () if "packed" in variant.features else choice.choice(batches)
    kv_heads, group = choice.choice(rig.sized([(1, 1), (1, 2), (2, 1)], list(itertools.product((1, 2), (1, 3)))))
    if variant.size == "many_samples":
        batch = choice.choice([(), (2,)])
        batch += (SAMPLES_TO_FILL_GPU // (kv_heads * group * (1 + len(batch))),)
    sides = zip(variant.pair_axes, HOPPER_SIZES.get(variant.size, (0, 0)), strict=True)
    q_len, k_len = (draw_length(choice, rig.device, *side) for side in sides)
    if "sparse" in variant.features and variant.size == "small":  # some edges of blocks
        q_len, k_len = (length + choice.choice(rig.sized([0, 112], [0, 256])) for length in (q_len, k_len))
    dims = {"dim": variant.dim, "v_dim": variant.v_dim}
    q, k, v = rig.qkv(q_len, k_len, batch=batch, heads=kv_heads * group, kv_heads=kv_heads, **dims)
    grad_out = rig.randn(*q.shape[:-1], variant.v_dim)

    reach = 1 if rig.mode.dtype == torch.float16 else 28
    shift, v_size, grad_size = (2.0 ** choice.randint(-reach, reach) for _ in range(3))
    q, k, v, grad_out = q * shift, k / shift, v * v_size, grad_out * grad_size
    options = draw_options(choice, rig, variant, q, k, v_size * grad_size)
    for name, hidden in (("query_mask", (q,)), ("key_mask", (k, v))):
        for x in hidden if name in options else ():
            x.masked_fill_(~options[name][..., None, None], choice.choice([torch.nan, torch.inf, 6e4]))
    tensors = {"q": q, "k": k, "v": v, "grad_out": grad_out}
    tensors = {name: relaid(choice, x) for name, x in tensors.items()}
    tensors["grad_out"] = maybe_expanded(choice, tensors["grad_out"], q.ndim)  # as a sum or a mean hands it back
    for name, padding in (("q", "query_mask"), ("k", "key_mask"), ("v", "key_mask")):
        if batch and padding not in options:  # what one sample hides, another might see
            tensors[name] = maybe_expanded(choice, tensors[name], len(batch))
    note(f"q × {shift}, v × {v_size}, grad_out × {grad_size}")
    for name, x in (tensors | options).items():
        note(f"{name}: {tuple(x.shape)}, strides {x.stride()}" if torch.is_tensor(x) else f"{name}: {x}")
    rig.check(**tensors, slack=SLACK, **options)


def test_against_float64(variant, device, kernel_calls, pytestconfig, request):
    if "sparse" in variant.features:
        request.getfixturevalue("prepasses")  # for the patterns that go in as bool tensors

    @seed(f"{pytestconfig.getoption('--fuzz-seed')} {variant}")
    @settings(
        max_examples=CASES_PER_VARIANT if pytestconfig.getoption("--fuzz-cases") else QUICK_CASES,
        phases=[Phase.generate],  # shrinking takes hundreds of runs
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=False), st.integers(0, 2**31 - 1))
    def case(choice, values_seed):
        torch.manual_seed(values_seed)
        run_case(choice, Rig(None, variant.mode, device, kernel_calls, values_seed), variant)
        torch.cuda.empty_cache()  # other workers share the card

    case()
    assert kernel_calls.backward >= QUICK_CASES
