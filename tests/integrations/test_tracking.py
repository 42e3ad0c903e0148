"""`track_attention`, and how the reports print."""

import pytest
import torch
from torch import nn

from fa_modules import LayerUsage, SelfAttention, swap_attention, track_attention
from tests.integrations.parity import HEAD_DIM


def test_each_layer_has_its_calls_route_and_reason(device):
    model = nn.ModuleDict({name: nn.MultiheadAttention(HEAD_DIM, 1) for name in ("ours", "stock", "idle")})
    model["block"] = SelfAttention(HEAD_DIM, 1, backend="reference")
    outsider = SelfAttention(HEAD_DIM, 1, backend="reference").to(device)
    swap_attention(model.to(device)["ours"], backend="flash")
    x = torch.randn(1, 3, HEAD_DIM, device=device)

    with track_attention(model) as usage:
        for name in ("ours", "ours", "stock"):
            model[name](x, x, x, need_weights=False)
        model["block"](x)
        outsider(x)
    model["block"](x)

    assert [(layer.name, layer.calls, layer.route) for layer in usage.layers] == [
        ("ours", 2, "kernels"),
        ("block", 1, "reference"),
        ("stock", 1, "stock"),
    ]
    assert usage.missed == (LayerUsage("stock", "MultiheadAttention", 1, "stock", "it is not swapped"),)
    assert str(usage).splitlines()[0] == "1 of 3 layers ran on the kernels"
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_swapped_layer_that_runs_stock_code_is_missed_even_when_compiled():
    layer, x = nn.MultiheadAttention(8, 1), torch.randn(3, 8)
    swap_attention(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="need_weights=False"):
        compiled(x, x, x)
    with pytest.warns(UserWarning, match="need_weights=False"), track_attention(layer) as usage:
        compiled(x, x, x)
    assert [(layer.name, layer.calls) for layer in usage.missed] == [("", 1)]


def test_many_layers_print_in_a_few_lines():
    model = nn.ModuleDict({"blocks": nn.Sequential(*(SelfAttention(8, 1) for _ in range(140)))})
    assert str(swap_attention(model, backend="reference")).splitlines() == [
        "Swapped 140 of 140 attention layers",
        "  swapped     blocks.* (140 × SelfAttention)",
    ]
    with track_attention(model) as usage:
        model["blocks"](torch.randn(1, 2, 8))
    assert len(usage.layers) == 140 and len(str(usage).splitlines()) == 2
