import copy

import pytest
import torch

from fa_modules import CrossAttention, Padding, SelfAttention
from tests.blocks.cases import assert_close, randomized, results
from tests.support.oracle import exact_attention, relative_error

DIM, CONTEXT_DIM, HEADS, LENGTH = 32, 12, 4, 7
PADDING = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 1, 0], [0] * 7])  # left, holes, empty


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def turned(x, positions):
    """The rotary embedding as a product of complex numbers."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000 ** -(torch.arange(half, device=x.device).double() / half)
    product = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([product.real, product.imag], -1)


def exact_results(block, inputs, query_mask, positions=None, **options):
    block = copy.deepcopy(block).double()

    def call(x, context=None):
        context = x if context is None else context.expand(len(x), -1, -1)
        q, k, v = (y.unflatten(-1, (-1, 8)) for y in (block.to_q(x), block.to_k(context), block.to_v(context)))
        if block.norm_q is not None:
            q, k = block.norm_q(q), block.norm_k(k)
        if positions is not None:
            q, k = turned(q, positions), turned(k, positions)
        return block.to_out[0](exact_attention(q, k, v, **options).flatten(-2))

    return results(block, [x.double() for x in inputs], query_mask[..., None], call)


def poisoned(x, mask):
    return x.where(mask[..., None] != 0, torch.nan)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "rotary": True, "kv_heads": 2, "qk_norm": "rms_norm"},
        {"qk_norm": "layer_norm", "qkv_bias": True, "out_bias": False, "heads": 3, "head_dim": 8},
    ],
)
def test_self_attention_ignores_poisoned_padding(options, device, backend, tolerance):
    block = randomized(SelfAttention(DIM, **{"heads": HEADS} | options, backend=backend), device)
    x, padding = torch.randn(3, LENGTH, DIM, device=device), PADDING.to(device)
    positions = torch.arange(LENGTH, device=device) if block.rotary else None

    actual = results(block, [poisoned(x, padding)], padding_mask=padding)

    assert_close(
        actual, exact_results(block, [x], padding, positions, key_mask=padding, causal=block.causal), tolerance
    )
    assert not actual["out"][padding == 0].any() and not actual["input 0"][padding == 0].any()


def test_self_attention_with_mask_bias_and_positions(device, backend, tolerance):
    block = randomized(SelfAttention(DIM, HEADS, rotary=True, backend=backend), device)
    x, padding = torch.randn(3, LENGTH, DIM, device=device), PADDING.to(device)
    mask = torch.rand(1, 1, LENGTH, LENGTH, device=device) < 0.7
    bias, positions = torch.randn(3, HEADS, LENGTH, LENGTH, device=device), 50 * torch.rand(3, LENGTH, device=device)
    hidden = padding == 0

    actual = results(
        block,
        [x],
        padding_mask=Padding.from_mask(padding),
        mask=mask,
        bias=bias.masked_fill(hidden[:, None, None, :] | hidden[:, None, :, None], torch.nan),
        positions=positions.masked_fill(hidden, torch.nan),
    )
    assert_close(
        actual, exact_results(block, [x], padding, positions, key_mask=padding, mask=mask, bias=bias), tolerance
    )


@pytest.mark.parametrize("contexts", [3, 1])
def test_cross_attention_ignores_poisoned_padding(contexts, device, backend, tolerance):
    block = CrossAttention(DIM, CONTEXT_DIM, HEADS, kv_heads=2, qk_norm="rms_norm", backend=backend)
    block = randomized(block, device)
    x, context = torch.randn(3, LENGTH, DIM, device=device), torch.randn(contexts, LENGTH, CONTEXT_DIM, device=device)
    query_mask, context_mask = PADDING.roll(1, 0).to(device), PADDING[:contexts].to(device)

    inputs = [poisoned(x, query_mask), poisoned(context, context_mask)]
    actual = results(block, inputs, query_mask=query_mask, context_mask=context_mask)

    assert_close(actual, exact_results(block, [x, context], query_mask, key_mask=context_mask), tolerance)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_dimensions(batch):
    block = SelfAttention(DIM, HEADS, rotary=True, backend="reference")
    x, padding = torch.randn(*batch, LENGTH, DIM), torch.rand(*batch, LENGTH) < 0.7
    flat = block(x.view(-1, LENGTH, DIM), padding_mask=padding.view(-1, LENGTH))
    torch.testing.assert_close(block(x, padding_mask=padding), flat.view_as(x))


@pytest.mark.parametrize("qk_norm", [None, "layer_norm", "rms_norm"])
def test_loads_the_weights_of_diffusers(qk_norm):
    processors = pytest.importorskip("diffusers.models.attention_processor")
    theirs = randomized(processors.Attention(DIM, CONTEXT_DIM, heads=HEADS, dim_head=8, qk_norm=qk_norm), "cpu")
    ours = CrossAttention(DIM, CONTEXT_DIM, HEADS, qk_norm=qk_norm, backend="reference")
    ours.load_state_dict(theirs.state_dict())
    x, context = torch.randn(2, LENGTH, DIM), torch.randn(2, 5, CONTEXT_DIM)
    torch.testing.assert_close(ours(x, context), theirs(x, context))


def test_dropout_acts_in_training_only(device, backend):
    block, x = (
        SelfAttention(DIM, HEADS, dropout=0.5, backend=backend).to(device),
        torch.randn(1, LENGTH, DIM).to(device),
    )
    assert not torch.equal(block(x), block(x))
    assert torch.equal(block.eval()(x), block(x))


@pytest.mark.filterwarnings("error:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_keeps_far_positions_apart(autocast, device, backend):
    block = SelfAttention(DIM, HEADS, rotary=True, qk_norm="rms_norm", backend=backend).to(device)
    x, positions = torch.randn(1, LENGTH, DIM, device=device), 5000 + torch.arange(LENGTH, device=device)[None]
    exact = exact_results(block, [x], torch.ones_like(positions), positions)["out"]
    if not autocast:
        block, x = block.bfloat16(), x.bfloat16()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out = block(x, positions=positions)
    assert out.dtype == torch.bfloat16 and relative_error(out, exact) < 2 * torch.finfo(torch.bfloat16).eps


def test_compiles_as_one_graph(device, backend):
    block = SelfAttention(DIM, HEADS, causal=True, rotary=True, kv_heads=2, qk_norm="rms_norm", backend=backend)
    block, x, padding = block.to(device), torch.randn(3, LENGTH, DIM, device=device), PADDING.to(device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    eager = results(block, [x], padding_mask=padding)
    assert_close(results(block, [x], call=compiled, padding_mask=padding), eager, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, "dim must be a multiple of heads .* got dim=32 and heads=5"),
        ({"heads": 0}, "heads must be at least 1, got 0"),
        ({"head_dim": 8.0}, "head_dim must be an integer, got 8.0"),
        ({"kv_heads": 3}, "heads must be a multiple of kv_heads"),
        ({"dropout": 10}, "dropout must be between 0 and 1, got 10"),
        ({"qk_norm": "l2"}, "qk_norm must be one of None, 'rms_norm', 'layer_norm', got 'l2'"),
        ({"rotary": True, "head_dim": 7}, "head_dim must be even.* got 7"),
        ({"backend": "triton"}, "backend must be one of .* got 'triton'"),
        ({"dropout": None}, "dropout must be a number, got NoneType"),
        ({"rotary": "no"}, "rotary must be one of False, True, got 'no'"),
        ({"norm_eps": 0}, "norm_eps must be positive, got 0"),
        ({"rope": True}, "rope"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SelfAttention(DIM, **{"heads": HEADS} | options)


def test_bad_input():
    x, context = torch.zeros(3, LENGTH, DIM), torch.zeros(3, 5, CONTEXT_DIM)
    block, cross = SelfAttention(DIM, HEADS), CrossAttention(DIM, CONTEXT_DIM, HEADS)
    for call, message in [
        (lambda: block(context), r"x must have the shape \[\*batch, length, 32\], got \[3, 5, 12\]"),
        (lambda: block(x, padding_mask=PADDING[0]), r"padding_mask must have the shape \[3, 7\] .* got \[7\]"),
        (lambda: block(x, padding_mask=PADDING.log()), "padding_mask must hold 1"),
        (lambda: block(x, positions=PADDING), "positions needs a block built with rotary=True"),
        (lambda: cross(x, context[:2]), r"context must have the shape \[3, 5, 12\] .* got \[2, 5, 12\]"),
        (lambda: cross(x, context, context_mask=PADDING), r"context_mask must have the shape \[3, 5\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
