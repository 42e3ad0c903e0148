"""`nn.MultiheadAttention` and the `nn.Transformer*` layers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fa_modules import swap_attention
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, padding_mask, results

WIDTH = 2 * HEAD_DIM


def as_bias(hide):
    return torch.zeros_like(hide, dtype=torch.float32).masked_fill(hide, -torch.inf)


def masks(kind, device):
    """Masks for 2 samples, 2 heads, 3 queries and 5 keys."""
    padding = ~padding_mask(device)
    dense = (torch.rand(4, 3, 5) < 0.4).to(device)
    dense[..., 1] = False  # stock gives NaN for a query that sees no key
    return {
        "none": {},
        "bool": {"key_padding_mask": padding, "attn_mask": dense},
        "float": {"key_padding_mask": as_bias(padding) + torch.randn(2, 5).to(device), "attn_mask": as_bias(dense[0])},
    }[kind]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("kind", ["none", "bool", "float"])
@pytest.mark.parametrize(
    "config",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 8, "vdim": 12}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_multihead_attention(config, kind, need_weights, device):
    stock = nn.MultiheadAttention(WIDTH, 2, **config).to(device)
    qkv = [torch.randn(length, 2, width).to(device) for length, width in ((3, WIDTH), (5, stock.kdim), (5, stock.vdim))]
    qkv = [x.transpose(0, 1) for x in qkv] if stock.batch_first else qkv
    options = masks(kind, device)

    def run(model):
        out, weights = model(*qkv, need_weights=need_weights, **options)
        assert (weights is not None) == need_weights
        return torch.cat([out.flatten(), weights.flatten()]) if need_weights else out

    check_swap(stock, run)


@pytest.mark.parametrize("part", [0, 1], ids=["output", "weights"])
def test_unbatched_with_weights_per_head(part, device, kernel_calls):
    stock, x, hide = nn.MultiheadAttention(WIDTH, 2).to(device), torch.randn(5, WIDTH).to(device), ~padding_mask(device)
    check_swap(stock, lambda model: model(x, x, x, hide[1], average_attn_weights=False)[part], "flash")
    assert kernel_calls.forward == 1


def test_asking_for_the_map_on_a_cpu_runs_stock_and_says_so():
    model, x = nn.MultiheadAttention(WIDTH, 2), torch.randn(5, 2, WIDTH)
    expected = model(x, x, x)
    swap_attention(model)
    with pytest.warns(UserWarning, match="need_weights=False"):
        torch.testing.assert_close(model(x, x, x), expected, atol=0, rtol=0)


def test_dropout_only_in_training(device, calls):
    model, x = nn.MultiheadAttention(WIDTH, 2, dropout=0.25).to(device), torch.randn(5, 2, WIDTH).to(device)
    swap_attention(model, backend="reference")
    model(x, x, x, need_weights=False)
    model.eval()(x, x, x, need_weights=False)
    assert [call.request.dropout_p for call in calls] == [0.25, 0.0]


def transformer(device, **config):
    model = nn.Transformer(WIDTH, 2, 1, 1, WIDTH, dropout=0.0, activation="gelu", batch_first=True, **config)
    source, target = torch.randn(2, 5, WIDTH).to(device), torch.randn(2, 4, WIDTH).to(device)
    hide = ~padding_mask(device)
    options = {
        "tgt_mask": model.generate_square_subsequent_mask(4, device),
        "tgt_is_causal": True,
        "src_key_padding_mask": hide,
        "memory_key_padding_mask": hide,
    }
    return model.to(device), lambda model: model(source, target, **options)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_needs_no_dense_mask(norm_first, device, calls):
    check_swap(*transformer(device, norm_first=norm_first))
    assert all(call.inputs.mask is None and call.inputs.bias is None for call in calls)
    assert [(call.inputs.key_mask is not None, bool(call.request.causal)) for call in calls] == [
        (True, False),
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_transformer_checkpointed_through_the_kernels(compiled, device, kernel_calls):
    @torch.compile(fullgraph=True, backend="aot_eager", disable=not compiled)
    def checkpointed(model):
        return checkpoint(run, model, use_reentrant=False)

    stock, run = transformer(device)
    model = copy.deepcopy(stock)
    swap_attention(model, backend="flash")
    assert_same(results(model, checkpointed), results(stock, run), 5e-3)
    assert (kernel_calls.forward, kernel_calls.backward) == (6, 3)


class Doubled(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return 2 * super().forward(src, **masks)


@pytest.mark.parametrize("layer_class", [nn.TransformerEncoderLayer, Doubled])
def test_inference_does_not_slip_into_pytorchs_fused_layer(layer_class, device, calls):
    stock = nn.TransformerEncoder(layer_class(WIDTH, 2, WIDTH, batch_first=True), 2).to(device).eval()
    model = copy.deepcopy(stock)
    swap_attention(model, backend="reference")
    x, hide = torch.randn(2, 5, WIDTH).to(device), (torch.arange(5) >= torch.tensor([[3], [5]])).to(device)
    with torch.no_grad():
        actual = model(x, src_key_padding_mask=hide)
    torch.testing.assert_close(actual, stock(x, src_key_padding_mask=hide), atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


def test_padded_inference_on_a_cpu_runs_stock_and_says_so():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True), 2).eval()
    x, hide = torch.randn(2, 5, WIDTH), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=hide)
        swap_attention(model)
        with pytest.warns(UserWarning, match="nested tensors are faster"):
            assert torch.equal(model(x, src_key_padding_mask=hide), expected)


def test_a_subclass_with_its_own_forward_is_reported():
    with pytest.warns(UserWarning, match="forward of its own"):
        assert not swap_attention(torch.ao.nn.quantizable.MultiheadAttention(WIDTH, 2)).swapped


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_padding_mask": torch.zeros(5, 2).bool()}, ValueError, r"key_padding_mask.*\[2, 5\].*\[5, 2\]"),
        ({"key_padding_mask": torch.zeros(2, 5).long()}, TypeError, "key_padding_mask.*int64"),
        ({"attn_mask": torch.zeros(2, 5, 5)}, ValueError, r"attn_mask.*\[4, 5, 5\].*\[2, 5, 5\]"),
    ],
)
def test_a_wrong_mask_is_named(options, error, message):
    model, x = nn.MultiheadAttention(WIDTH, 2), torch.randn(5, 2, WIDTH)
    swap_attention(model)
    with pytest.raises(error, match=message):
        model(x, x, x, need_weights=False, **options)


def test_a_stock_encoder_layer_does_not_skip_a_swapped_attention_in_silence(device):
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).to(device).eval()
    swap_attention(layer.self_attn, backend="flash")
    with torch.no_grad(), pytest.raises(RuntimeError, match="swap that layer"):
        layer(torch.randn(2, 5, 32, device=device))


class Pool(nn.Module):
    """Calls the functional form, as CLIP's attention pooling and fairseq's layers do."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, asks_for_map=False):
        weights = self.qkv.weight, self.qkv.bias, None, None, False, 0.0, self.out.weight, self.out.bias
        masks = {"key_padding_mask": ~padding_mask(x.device), "need_weights": asks_for_map}
        return nn.functional.multi_head_attention_forward(x[:1], x, x, WIDTH, 2, *weights, **masks)[0]


def test_the_functional_form_reaches_the_kernels(device, kernel_calls):
    x = torch.randn(5, 2, WIDTH).to(device)
    check_swap(Pool().to(device), lambda model: model(x), "flash")
    assert (kernel_calls.forward, kernel_calls.backward) == (1, 1)


def test_the_functional_form_is_reported_where_it_runs_as_stock(device):
    x = torch.randn(5, 2, WIDTH).to(device)
    with pytest.warns(UserWarning, match="need_weights=True"):
        check_swap(Pool().to(device), lambda model: model(x, True))
    with pytest.warns(UserWarning, match="the compiler hides"):
        check_swap(Pool().to(device), lambda model: model(x), prepare=lambda model: model.compile(backend="eager"))


def test_one_tensor_as_keys_and_values(device):
    x, memory = torch.randn(3, 2, WIDTH).to(device), torch.randn(5, 2, WIDTH).to(device)
    check_swap(nn.MultiheadAttention(WIDTH, 2, bias=False).to(device), lambda model: model(x, memory, memory)[0])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("config", [{}, {"add_bias_kv": True}], ids=str)
def test_the_causal_hint_overrules_the_mask_only_where_it_does_in_stock(config, padded, device):
    stock, x = nn.MultiheadAttention(WIDTH, 2, **config).to(device), torch.randn(5, 2, WIDTH).to(device)
    stock.learned = nn.Parameter(torch.randn(5, 5).to(device))
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)
    padding = as_bias(torch.arange(5) >= torch.tensor([[3], [5]])).to(device) if padded else None
    check_swap(stock, lambda model: model(x, x, x, padding, False, model.learned + causal, is_causal=True)[0])


@pytest.mark.parametrize("queries", [5, 2], ids=["window", "after a cache"])
def test_a_mask_beside_padding_is_read_despite_the_causal_hint(queries, device):
    stock, x = nn.MultiheadAttention(WIDTH, 2).to(device), torch.randn(5, 2, WIDTH).to(device)
    hide = ~torch.ones(5, 5).tril().triu(-2).bool().to(device)[-queries:]
    padding = (torch.arange(5) >= torch.tensor([[4], [5]])).to(device)
    check_swap(stock, lambda model: model(x[-queries:], x, x, padding, False, hide, is_causal=True)[0])


@pytest.mark.filterwarnings("ignore:A swapped")
@pytest.mark.parametrize("owner", [nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder])
def test_a_patch_of_the_stock_class_runs(owner, device, monkeypatch):
    forward = owner.forward

    def patched(self, x, *args, **kwargs):
        return forward(self, 2 * x, *args, **kwargs)

    monkeypatch.setattr(owner, "forward", patched)
    check_swap(*transformer(device))


class Biased(nn.TransformerEncoderLayer):
    def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
        return super()._sa_block(x, attn_mask + torch.eye(5, device=x.device), key_padding_mask)


class BiasedEarlier(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask, **others):
        return super().forward(src, src_mask + torch.eye(5, device=src.device), **others)


@pytest.mark.parametrize("layer_class", [Biased, BiasedEarlier])
def test_a_subclass_still_gets_its_masks_as_biases(layer_class, device):
    stock = nn.TransformerEncoder(layer_class(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True), 1).to(device)
    x, hide = torch.randn(2, 5, WIDTH).to(device), torch.ones(5, 5).tril(-2).bool().to(device)
    check_swap(stock, lambda model: model(x, hide))
