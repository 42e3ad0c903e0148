"""diffusers' masks, processors, adapters and pipelines."""

import copy

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

from diffusers.models import attention_processor as processors  # noqa: E402

from fa_modules import restore_attention, swap_attention  # noqa: E402
from fa_modules.integrations.diffusers import FlashAttnProcessor  # noqa: E402
from tests.integrations import diffusers_models as models  # noqa: E402
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, padding_mask, results  # noqa: E402

WIDTH, TEXT = models.WIDTH, models.TEXT


def layer(device, **config):
    return processors.Attention(WIDTH, heads=2, dim_head=HEAD_DIM, **config).to(device)


@pytest.mark.parametrize("family", [models.conditional_unet, models.pixart, models.qwen_image])
@pytest.mark.parametrize("fused", [False, True])
def test_padding_arrives_as_a_key_mask_alone(family, fused, device, calls):
    stock, run = family(device)
    if fused:
        stock.fuse_qkv_projections()
    check_swap(stock, run)
    inputs = calls[-1].inputs
    assert inputs.bias is None and inputs.mask is None
    assert torch.equal(inputs.key_mask[:, :5], padding_mask(device))


@pytest.mark.parametrize("family", [models.conditional_unet, models.pixart])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_sample_with_no_text_is_unmasked(family, dtype, device):
    stock, run = family(device)
    model = copy.deepcopy(stock)
    swap_attention(model, backend="reference")
    none_kept, all_kept = padding_mask(device), padding_mask(device)
    none_kept[1], all_kept[1] = False, True
    actual = results(model, lambda model: run(model, encoder_attention_mask=none_kept.to(dtype)))
    for mask in (none_kept, all_kept):  # fp32 keeps scores near -10000 only to 1e-3
        assert_same(actual, results(stock, lambda model, mask=mask: run(model, encoder_attention_mask=mask)), 2e-3)


@pytest.mark.parametrize("backend", ["reference", "flash"])
def test_a_soft_mask_keeps_its_bias_and_skips_its_padding(backend, device, calls):
    stock, run = models.conditional_unet(device)
    soft = padding_mask(device) * (1 - 3e-4 * torch.rand(2, 5, device=device))
    check_swap(stock, lambda model: run(model, encoder_attention_mask=soft), backend)
    assert torch.equal(calls[-1].inputs.key_mask, padding_mask(device))
    assert calls[-1].inputs.bias.shape == (2, 1, 1, 5)


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 7, 5), (4, 1, 5), (4, 7, 5), (2, 5)])
@pytest.mark.parametrize("processor", [processors.AttnProcessor2_0, processors.FusedAttnProcessor2_0])
def test_a_learned_bias_of_any_shape(shape, processor, device):
    stock = layer(device, cross_attention_dim=TEXT, processor=processor())
    stock.fuse_projections()
    stock.learned = torch.nn.Parameter(torch.randn(shape, device=device))
    x, text = torch.randn(2, 7, WIDTH, device=device), torch.randn(2, 5, TEXT, device=device)
    check_swap(stock, lambda model: model(x, text, model.learned))


@pytest.mark.parametrize(
    "config",
    [
        {"spatial_norm_dim": 4, "norm_num_groups": 4, "residual_connection": True, "rescale_output_factor": 2.0},
        {"cross_attention_dim": TEXT, "cross_attention_norm": "layer_norm", "qk_norm": "rms_norm"},
        {"scale_qk": False, "upcast_attention": True},
    ],
    ids=lambda config: next(iter(config)),
)
def test_every_part_of_a_layer_is_honoured(config, device, calls):
    stock = layer(device, **config)
    x, condition = torch.randn(2, WIDTH, 3, 2, device=device), torch.randn(2, 4, 3, 2, device=device)
    text = torch.randn(2, 5, TEXT, device=device) if stock.is_cross_attention else None

    def run(model):
        return model(x, text, temb=condition)

    check_swap(stock, run)
    by_hand = copy.deepcopy(stock)
    by_hand.set_processor(FlashAttnProcessor(backend="reference"))
    assert_same(results(by_hand, run), results(stock, run), 1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("processor", [processors.AttnProcessor, processors.AttnProcessor2_0])
def test_each_processor_keeps_its_own_view_of_scale_and_qk_norm(processor, device):
    x = torch.randn(2, 7, WIDTH, device=device)
    check_swap(layer(device, scale_qk=False, qk_norm="rms_norm", processor=processor()), lambda model: model(x))


def test_flash_processor_on_a_whole_unet(device, kernel_calls):
    stock, run = models.conditional_unet(device)
    model = copy.deepcopy(stock)
    model.set_attn_processor(FlashAttnProcessor(backend="flash"))
    assert_same(results(model, run), results(stock, run), 5e-3)
    assert kernel_calls.backward == 2


def test_flash_processor_refuses_what_it_would_get_wrong(device):
    model, run = models.sd3(device)
    model.set_attn_processor(FlashAttnProcessor())
    with pytest.raises(TypeError, match="swap_attention"):
        run(model)
    with pytest.raises(ValueError, match=r"precision.*'fp8'"):
        FlashAttnProcessor(precision="fp8")
    with pytest.raises(ValueError, match=r"attention_mask.*k_len \(7\).*\[2, 1, 5\]"):
        layer("cpu", processor=FlashAttnProcessor())(torch.randn(2, 7, WIDTH), None, torch.zeros(2, 1, 5))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        (models.conditional_unet, "fuse_qkv_projections"),
        (models.conditional_unet, "set_default_attn_processor"),
        (models.added_kv_unet, "set_default_attn_processor"),
        (models.vae, "fuse_qkv_projections"),
        (models.sd3, "fuse_qkv_projections"),
        (models.flux, "fuse_qkv_projections"),
    ],
)
def test_the_swap_survives_a_change_of_processors(family, change, device, calls):
    model, run = family(device)
    stock = copy.deepcopy(model)
    report = swap_attention(model, backend="reference")
    getattr(model, change)()
    getattr(stock, change)()
    assert_same(results(model, run), results(stock, run), 1e-4)
    assert len(calls) == len(report.swapped)


@pytest.mark.parametrize("swap_first", [False, True])
def test_ip_adapter(swap_first, device, kernel_calls):
    model, run = models.conditional_unet(device)
    stock = copy.deepcopy(model)
    projection = {"proj.weight": (4 * TEXT, 8), "proj.bias": (4 * TEXT,), "norm.weight": (TEXT,), "norm.bias": (TEXT,)}
    weights = {
        "image_proj": {name: torch.randn(shape) for name, shape in projection.items()},
        "ip_adapter": {f"1.to_{part}_ip.weight": torch.randn(WIDTH, TEXT) / 4 for part in "kv"},
    }
    stock._load_ip_adapter_weights(copy.deepcopy(weights))
    steps = [lambda: model._load_ip_adapter_weights(weights), lambda: swap_attention(model, backend="flash")]
    for step in reversed(steps) if swap_first else steps:
        step()
    image = {"added_cond_kwargs": {"image_embeds": [torch.randn(2, 1, 8, device=device)]}}
    actual = results(model, lambda model: run(model, **image))
    assert_same(actual, results(stock, lambda model: run(model, **image)), 5e-3)
    assert any("to_k_ip" in name and gradient.any() for name, gradient in actual[1].items())
    assert kernel_calls.backward == 3  # self, text and image


@pytest.mark.parametrize("family", [models.conditional_unet, models.flux])
@pytest.mark.parametrize("swap_first", [False, True])
def test_lora(family, swap_first, device, calls):
    peft = pytest.importorskip("peft")
    stock, run = family(device)
    model = copy.deepcopy(stock)
    if swap_first:
        swap_attention(model, backend="reference")
    for target in (stock, model):
        torch.manual_seed(1)
        target.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    if not swap_first:
        swap_attention(model, backend="reference")
    actual = results(model, run)
    assert_same(actual, results(stock, run), 1e-4)
    assert all("lora" in name for name in actual[1]) and len(calls) == 2


def test_autocast(device, kernel_calls):
    stock, run = models.conditional_unet(device)
    model = copy.deepcopy(stock)
    swap_attention(model, backend="flash")
    exact = results(stock, run)[0]
    autocast_run = torch.autocast(device.type, torch.bfloat16)(run)
    with torch.no_grad():
        ours, theirs = autocast_run(model), autocast_run(stock)
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert [options.arithmetic for options in kernel_calls.options] == ["native"] * 2


def test_a_pipeline_is_swapped_saved_and_restored(device, calls, tmp_path):
    unet, vae = models.unet(device)[0], models.vae(device)[0]
    pipeline = diffusers.LDMPipeline(vqvae=vae, unet=unet, scheduler=diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def sample(pipeline):
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = sample(pipeline)
    report = swap_attention(pipeline, backend="reference")
    assert {layer.name.partition(".")[0] for layer in report.swapped} == {"unet", "vqvae"}
    assert abs(sample(pipeline) - expected).max() < 1e-4
    assert len(calls) == 3  # two steps, and the decoder

    pipeline.save_pretrained(tmp_path)
    assert not any("fa_modules" in file.read_text() for file in tmp_path.rglob("*.json"))
    restore_attention(pipeline)
    assert abs(sample(pipeline) - expected).max() < 1e-6 and len(calls) == 3


class ByHand:
    """A user's processor that multiplies by hand, and so needs a float mask. It may edit the attention map."""

    def __init__(self, edit=lambda weights: weights):
        self.edit = edit

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        assert attention_mask is None or attention_mask.is_floating_point()
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        q, k, v = map(attn.head_to_batch_dim, (attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)))
        mask = attn.prepare_attention_mask(attention_mask, k.shape[1], hidden_states.shape[0])
        weights = self.edit(attn.get_attention_scores(q, k, mask))
        return attn.to_out[0](attn.batch_to_head_dim(weights.bmm(v)))


def test_a_processor_that_multiplies_by_hand_is_swapped(device, calls):
    model, run = models.conditional_unet(device)
    model.mid_block.attentions[0].transformer_blocks[0].attn2.set_processor(ByHand())
    _, report = check_swap(model, run)
    assert [layer.certain for layer in report.swapped] == [True, False] and len(calls) == 2


def test_a_processor_that_edits_the_map_and_is_set_after_the_swap_is_not_silent(device):
    model, run = models.conditional_unet(device)
    swap_attention(model)
    model.set_attn_processor(ByHand(torch.square))
    with pytest.warns(UserWarning, match="ByHand"):
        run(model)
    swap_attention(model, backend="flash")
    with pytest.raises(RuntimeError, match="ByHand"):
        run(model)


def test_another_attention_backend_is_reported():
    model, _ = models.flux("cpu")
    model.transformer_blocks[0].attn.set_attention_backend("flex")
    with pytest.warns(UserWarning, match="FlexAttention"):
        report = swap_attention(model)
    assert len(report.swapped) == 1
    assert report.skipped[0].reason == "it runs on FlexAttention"  # with no advice that would break a BlockMask


def test_an_older_diffusers_is_left_to_the_general_adapter(device, monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.27.2")
    x = torch.randn(2, 7, WIDTH, device=device)
    _, report = check_swap(layer(device), lambda model: model(x))
    assert not report.swapped[0].certain


def test_a_swap_leaves_other_models_with_the_same_processor_alone(device, calls):
    (model, run), (other, _) = models.flux(device), models.flux(device)
    other.set_attn_processor(model.attn_processors)
    swap_attention(model, backend="reference")
    run(other)
    assert not calls
    run(model)
    assert len(calls) == 2


def test_an_argument_that_the_processor_ignores_still_gets_diffusers_warning(device, calls, monkeypatch):
    warned, x = [], torch.randn(2, 7, WIDTH, device=device)
    monkeypatch.setattr(processors.logger, "warning", warned.append)
    check_swap(layer(device), lambda model: model(x, atention_mask=x))
    assert len(calls) == 1 and len(warned) == 2 and warned[0] == warned[1]


def test_a_sliced_processor_skips_the_spatial_norm(device):
    stock = layer(device, spatial_norm_dim=4, processor=processors.SlicedAttnProcessor(1))
    x, condition = torch.randn(2, WIDTH, 3, 2, device=device), torch.randn(2, 4, 3, 2, device=device)
    check_swap(stock, lambda model: model(x, temb=condition))


class SlopedHeads(processors.Attention):
    def prepare_attention_mask(self, *args, **kwargs):
        mask = super().prepare_attention_mask(*args, **kwargs)
        return mask + torch.linspace(-2, 2, mask.numel(), device=mask.device).square().view(mask.shape)


@pytest.mark.parametrize("processor", [processors.AttnProcessor2_0, processors.FusedAttnProcessor2_0])
def test_a_layer_that_gives_each_head_a_mask_of_its_own(processor, device):
    stock = SlopedHeads(WIDTH, heads=2, dim_head=HEAD_DIM, processor=processor()).to(device)
    stock.fuse_projections()
    x, bias = torch.randn(2, 5, WIDTH, device=device), torch.zeros(2, 1, 5, device=device)
    check_swap(stock, lambda model: model(x, attention_mask=bias))


def test_qk_norms_get_the_heads_first(device):
    stock, x = layer(device, qk_norm="rms_norm"), torch.randn(2, 5, WIDTH, device=device)
    for norm in (stock.norm_q, stock.norm_k):
        norm.register_forward_hook(lambda norm, args, out: out.cumsum(2) / 4)
    check_swap(stock, lambda model: model(x))
