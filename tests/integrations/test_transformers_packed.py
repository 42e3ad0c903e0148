"""Packed batches, against each text run alone through the stock model."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import fa_modules.integrations.transformers  # noqa: E402, F401
from fa_modules import swap_attention  # noqa: E402
from tests.integrations.parity import HEAD_DIM, TOLERANCE, assert_same, check_swap, compile_whole, results  # noqa: E402
from tests.integrations.transformers_models import CONFIGS, build  # noqa: E402

DECODERS, ENCODERS = ["llama", "mistral", "gpt2", "gemma2", "gpt_oss"], ["bert", "roberta", "modernbert", "esm"]
TEXTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14], [15, 16, 17, 18]]


def collate(name, device, offsets):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collator([{"input_ids": text} for text in TEXTS])
    del batch["labels"]
    batch["position_ids"] += name == "roberta"  # it counts from its padding token's id, plus one
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


def alone(model):
    return torch.cat([model(torch.tensor([text], device=model.device))[0] for text in TEXTS], 1)


def check_packed(stock, batch, backend="reference", prepare=None):
    model = copy.deepcopy(stock)
    swap_attention(model, backend=backend)
    if prepare:
        prepare(model)
    packed = results(model, lambda model: model(**batch)[0].flatten(0, 1)[None])
    assert_same(packed, results(stock, alone), TOLERANCE[backend])


def all_packed(calls):
    return calls and all(x.inputs.cu_seqlens_q is not None and x.inputs.mask is x.inputs.bias is None for x in calls)


@pytest.mark.parametrize("offsets", [False, True], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize(
    ("name", "use_cache"), [*((x, False) for x in DECODERS + ENCODERS), *((x, True) for x in DECODERS)]
)
def test_each_text_is_as_if_alone(name, use_cache, offsets, device, calls):
    check_packed(build(name, device, use_cache=use_cache)[0], collate(name, device, offsets))
    assert all_packed(calls)


@pytest.mark.parametrize(("name", "offsets"), [("llama", True), ("mistral", False), ("modernbert", False)])
def test_the_packed_kernels_run_under_checkpointing(name, offsets, device, kernel_calls, calls):
    stock, _ = build(name, device)
    check_packed(stock, collate(name, device, offsets), "flash", lambda model: model.gradient_checkpointing_enable())
    assert kernel_calls.backward == stock.config.num_hidden_layers and all_packed(calls)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(("name", "use_cache"), [("llama", False), ("llama", True), ("bert", False)])
def test_attn_implementation(name, use_cache, offsets, device, calls):
    (stock, _), batch = build(name, device), collate(name, device, offsets)
    model, _ = build(name, device, implementation="fa_modules", use_cache=use_cache)
    assert_same(results(model, lambda model: model(**batch)[0]), results(stock, alone), TOLERANCE["auto"])
    assert all_packed(calls)


@pytest.mark.parametrize(("use_cache", "offsets"), [(True, False), (False, True)])
def test_compiled(use_cache, offsets, device):
    check_packed(
        build("llama", device, use_cache=use_cache)[0], collate("llama", device, offsets), prepare=compile_whole
    )


def test_compiled_texts_also_start_where_positions_jump(device):
    ids, positions = torch.randint(3, 32, (1, 7), device=device), torch.tensor([[0, 1, 2, 7, 8, 0, 1]], device=device)
    stock, _ = build("llama", device, use_cache=False)
    check_swap(stock, lambda model: model(ids, position_ids=positions)[0], prepare=compile_whole)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_several_rows(name, device, calls):
    batch = {key: value.view(2, 7) for key, value in collate(name, device, False).items()}
    check_packed(build(name, device)[0], batch)
    assert all_packed(calls)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_offsets_beside_a_padding_mask(name, device, calls):
    stock, batch = build(name, device)[0], collate(name, device, True)
    for key in ("input_ids", "position_ids"):
        batch[key] = torch.nn.functional.pad(batch[key], (0, 2))
    batch["cu_seq_lens_q"][-1] = batch["cu_seq_lens_k"][-1] = 16  # the padding lies within the last text
    model = copy.deepcopy(stock)
    swap_attention(model, backend="reference")
    packed = results(model, lambda model: model(**batch, attention_mask=batch["input_ids"] > 0)[0][:, :-2])
    assert_same(packed, results(stock, alone), 1e-4)
    assert calls[0].inputs.mask.shape == (1, 1, 16)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_model_that_keeps_keywords_from_its_layers(use_cache, device):
    config = transformers.FalconConfig(use_cache=use_cache, **CONFIGS["clip_text_model"])
    stock = transformers.FalconModel(config).to(device)
    if not swap_attention(copy.deepcopy(stock)).swapped[0].certain:
        pytest.skip("this Falcon does not use AttentionInterface")
    check_packed(stock, collate("falcon", device, True))


def test_an_image_encoder_ignores_the_offsets_of_the_texts(device, calls):
    vision = {**CONFIGS["bert"], "model_type": "clip_vision_model", "image_size": 4, "patch_size": 4}
    text = {**CONFIGS["llama"], "model_type": "llama"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=TEXTS[0][1])
    model, pixels = transformers.LlavaModel(config).to(device), torch.randn(1, 3, 4, 4, device=device)
    texts = [torch.tensor([text], device=device) for text in TEXTS]
    expected = torch.cat([model(ids, pixel_values=pixels if ids is texts[0] else None)[0] for ids in texts], 1)
    swap_attention(model, backend="reference")
    actual = model(**collate("llava", device, True), pixel_values=pixels)[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert [call.inputs.cu_seqlens_q is not None for call in calls] == [False, True]


@pytest.mark.parametrize("offsets", [False, True])
def test_an_image_as_long_as_the_packed_row_is_not_cut_into_texts(offsets, device):
    vision = {**CONFIGS["bert"], "model_type": "clip_vision_model", "image_size": 2, "patch_size": 1}
    text = {**CONFIGS["llama"], "model_type": "llama"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=5)
    config.vision_feature_layer = -1
    del config.vision_config.vocab_size  # as in a real one
    model, pixels = transformers.LlavaModel(config).to(device), torch.randn(1, 3, 2, 2, device=device)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collator([{"input_ids": [5, 5, 5, 5]}, {"input_ids": [6]}])  # the image has 4 patches and a class token
    batch = {key: x.to(device) if torch.is_tensor(x) else x for key, x in batch.items() if key != "labels"}
    expected = model(batch["input_ids"][:, :4], pixels)[0]
    swap_attention(model, backend="reference")
    torch.testing.assert_close(model(**batch, pixel_values=pixels)[0][:, :4], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("offsets", "rows", "kept"), [(False, 1, 1), (False, 2, 5), (True, 1, 5)])
def test_layers_that_keep_only_the_last_queries(offsets, rows, kept, device):
    if not hasattr(transformers, "Gemma4TextConfig"):
        pytest.skip("this transformers has no Gemma 4")
    config = transformers.Gemma4TextConfig(
        **{**CONFIGS["llama"], "num_hidden_layers": 4},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        global_head_dim=HEAD_DIM,
        vocab_size_per_layer_input=32,
        hidden_size_per_layer_input=8,
    )
    model, batch = transformers.Gemma4ForCausalLM(config).to(device), collate("gemma4", device, offsets)
    batch |= {key: batch[key].view(rows, -1) for key in ("input_ids", "position_ids")}
    expected = alone(model).view(rows, -1, 32)[:, -kept:]
    swap_attention(model, backend="reference")
    torch.testing.assert_close(model(**batch, logits_to_keep=kept).logits, expected, atol=1e-4, rtol=1e-4)


def test_maps_keep_the_texts_apart(device):
    (stock, _), batch = build("llama", device), collate("llama", device, True)
    maps = [stock(torch.tensor([text], device=device), output_attentions=True).attentions[0][0, 1] for text in TEXTS]
    swap_attention(stock)
    torch.testing.assert_close(stock(**batch, output_attentions=True).attentions[0][0, 1], torch.block_diag(*maps))


@pytest.mark.parametrize(
    ("positions", "masked"),
    [([0, 1, 2, 0, 1], True), ([3, 1, 0, 2, 4], False), ([0, 0, 0, 0, 0], False), ([0, 1, 2, 7, 8], False)],
    ids=["beside a mask", "shuffled", "constant", "skipping"],
)
def test_positions_that_do_not_mean_packing(positions, masked, device):
    ids, positions = torch.tensor([TEXTS[0][:5]], device=device), torch.tensor([positions], device=device)
    mask = torch.ones_like(ids) if masked else None
    check_swap(build("llama", device)[0], lambda model: model(ids, mask, positions)[0])


def test_a_batch_without_positions_is_not_read(device, monkeypatch):
    """Reading would wait for the GPU."""
    model, run = build("llama", device)
    swap_attention(model, backend="reference")
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda x: pytest.fail("the positions were read"))
    assert run(model, attention_mask=None).isfinite().all()


def test_what_cannot_be_kept_apart_is_reported(device):
    model, batch = build("llama", device)[0], collate("llama", device, True)
    swap_attention(model, backend="flash")
    ids = batch["input_ids"]
    with pytest.raises(RuntimeError, match=r"given lengths=.*may let its texts see each other"):
        model(**batch, lengths=batch["cu_seq_lens_q"].diff())
    with pytest.raises(RuntimeError, match="cache does not say"):
        model(ids, position_ids=batch["position_ids"], past_key_values=model(ids).past_key_values)
    with pytest.raises(RuntimeError, match="cache does not say"):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        model(ids, position_ids=batch["position_ids"], past_key_values=cache)
    with pytest.raises(RuntimeError, match="cu_seq_lens_k does not end"):
        model(**batch, past_key_values=model(ids).past_key_values)
