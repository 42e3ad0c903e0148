"""Where another library has patched attention, its code runs, in every adapter."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

from diffusers.models import attention_processor as processors
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import fa_modules
from fa_modules import swap_attention
from fa_modules.integrations.diffusers import FlashAttnProcessor
from tests.integrations import diffusers_models, transformers_models
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, results
from tests.training.runs import finish, start

STOCK_SDPA = F.scaled_dot_product_attention


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (doubled(func) if func is STOCK_SDPA else func)(*args, **(kwargs or {}))


def llama(device):
    return transformers_models.build("llama", device, implementation="sdpa")


def encoder_layer(device):
    x = torch.randn(5, 2, HEAD_DIM, device=device)
    return nn.TransformerEncoderLayer(HEAD_DIM, 1, 8, dropout=0.0).to(device), lambda model: model(x)


FAMILIES = [llama, diffusers_models.conditional_unet, diffusers_models.added_kv_unet, diffusers_models.flux]


@pytest.mark.parametrize("family", [*FAMILIES, encoder_layer])
def test_a_patched_sdpa_runs(family, device, calls, monkeypatch):
    stock, run = family(device)
    monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(STOCK_SDPA))
    with pytest.warns(UserWarning, match="has been replaced"):
        model, _ = check_swap(stock, run)
    assert not calls
    swap_attention(model, backend="flash")
    with pytest.raises(RuntimeError, match="has been replaced"):
        run(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_librarys_mode_runs(family, device):
    stock, run = family(device)

    def run_in_mode(model):
        with Doubling():
            return run(model)

    with pytest.warns(UserWarning, match="Doubling, a TorchFunctionMode"):
        check_swap(stock, run_in_mode)


def test_a_default_device_and_our_own_function_are_no_takeover(device, calls, monkeypatch):
    model, run = llama(device)
    swap_attention(model, backend="reference")
    monkeypatch.setattr(F, "scaled_dot_product_attention", fa_modules.scaled_dot_product_attention)
    with torch.device(device):
        run(model)
    assert len(calls) == 1


def test_flash_processor_steps_aside(device, monkeypatch):
    stock, run = diffusers_models.conditional_unet(device)
    model = copy.deepcopy(stock)
    model.set_attn_processor(FlashAttnProcessor())
    monkeypatch.setattr(F, "scaled_dot_product_attention", doubled(STOCK_SDPA))
    with pytest.warns(UserWarning, match="has been replaced"):
        assert_same(results(model, run), results(stock, run), 1e-4)


@pytest.mark.filterwarnings("ignore:A swapped")
@pytest.mark.parametrize(
    ("owner", "method", "processor"),
    [
        (processors.AttnProcessor2_0, "__call__", processors.AttnProcessor2_0),
        (processors.Attention, "forward", processors.AttnProcessor2_0),
        (processors.Attention, "get_attention_scores", processors.AttnProcessor),
    ],
)
def test_a_patch_of_diffusers_runs(owner, method, processor, device, monkeypatch):
    stock, run = diffusers_models.conditional_unet(device)
    stock.set_attn_processor(processor())
    check_swap(stock, run, prepare=lambda model: monkeypatch.setattr(owner, method, doubled(getattr(owner, method))))


def test_a_patch_of_pytorchs_multi_head_function_runs(device, monkeypatch):
    function = F.multi_head_attention_forward
    monkeypatch.setattr(F, "multi_head_attention_forward", lambda *a, **k: (2 * function(*a, **k)[0], None))
    with pytest.warns(UserWarning, match="multi_head_attention_forward has been replaced"):
        check_swap(*encoder_layer(device))


def with_doubled_output(function):
    return functools.wraps(function)(lambda *args, **kwargs: (2 * function(*args, **kwargs)[0], None))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_patch_of_transformers_runs(implementation, device, monkeypatch):
    def patch(model):
        eager, sdpa = modeling_llama.eager_attention_forward, ALL_ATTENTION_FUNCTIONS["sdpa"]
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_doubled_output(eager))
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", with_doubled_output(sdpa))

    with pytest.warns(UserWarning, match="from outside transformers"):
        check_swap(*transformers_models.build("llama", device, implementation=implementation), prepare=patch)


def test_an_edited_eager_function_is_watched(device, monkeypatch, calls):
    def edited(module, q, k, v, mask, scaling, **others):
        weights = torch.softmax(q @ k.transpose(2, 3) * (3 * scaling) + mask, -1)
        return (weights @ v).transpose(1, 2), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", edited)
    check_swap(*transformers_models.build("llama", device, num_key_value_heads=2))
    assert len(calls) == 1


def test_a_wrapper_of_every_registered_function_runs_once(device, monkeypatch, calls):
    def patch(model):
        for name, function in dict(ALL_ATTENTION_FUNCTIONS).items():
            monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, name, with_doubled_output(function))

    check_swap(*llama(device), prepare=patch)
    assert len(calls) == 1


def test_a_patch_beneath_transformers_flash_attention_runs(device, monkeypatch):
    def own_values(q, k, v, mask, **options):
        # The stock function would load the kernels of this name.
        assert options.get("attn_implementation") == "flash_attention_2"
        return v.expand_as(q)

    stock, run = llama(device)
    stock.config._attn_implementation_internal = "flash_attention_2"
    with pytest.warns(UserWarning, match="_flash_attention_forward is patched"):
        check_swap(
            stock, run, prepare=lambda _: monkeypatch.setattr(flash_attention, "_flash_attention_forward", own_values)
        )


def test_two_ranks_share_one_sequence(tmp_path):
    command = ["-m", "tests.integrations.two_ranks", tmp_path / "store"]
    output = finish(*(start(*command, rank, TRITON_INTERPRET="1") for rank in range(2)))
    assert output.count("as in one process") == 2 * 5
