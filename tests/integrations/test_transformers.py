"""transformers' models, against their eager attention."""

import copy
import inspect

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

transformers = pytest.importorskip("transformers")

from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # noqa: E402

import fa_modules.integrations.transformers  # noqa: E402, F401
from fa_modules import restore_attention, swap_attention  # noqa: E402
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, compile_whole, padding_mask, results  # noqa: E402
from tests.integrations.transformers_models import CONFIGS, LENGTH, WIDTH, build  # noqa: E402


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_eager_without_a_dense_mask(name, device, calls):
    _, report = check_swap(*build(name, device))
    assert len(calls) == len(report.swapped)
    assert all(call.inputs.mask is None and (call.inputs.bias is None or name == "t5") for call in calls)
    if report.swapped[0].certain:  # in transformers 5.4, T5 adds its mask to its bias by hand
        assert torch.equal(calls[0].inputs.key_mask, padding_mask(device, LENGTH))


@pytest.mark.parametrize(("name", "compiled"), [("bert", True), ("gpt2", True), ("gpt2", False), ("mistral", False)])
def test_kernels_run_under_checkpointing(name, compiled, device, kernel_calls):
    def prepare(model):
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()  # a hook that the compiler can't trace
        if compiled:
            compile_whole(model)

    check_swap(*build(name, device, use_cache=False), "flash", prepare)
    assert kernel_calls.backward == 1


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize("padded", [False, True])
def test_attn_implementation(name, padded, device, calls):
    stock, run = build(name, device)
    model, _ = build(name, device, implementation="fa_modules")
    options = {} if padded else {"attention_mask": None}
    assert_same(*(results(m, lambda model: run(model, **options)) for m in (model, stock)), 5e-3)
    assert len(calls) == 1 and (calls[0].inputs.key_mask is not None) == padded


def test_a_users_own_mask(device):
    stock, run = build("llama", device, use_cache=False)
    bias = torch.randn(2, 1, LENGTH, LENGTH, device=device)
    check_swap(stock, lambda model: run(model, attention_mask=bias))


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_left_padding(name, cache, device):
    stock, _ = build(name, device, transformers.AutoModelForCausalLM)
    model = copy.deepcopy(stock)
    swap_attention(model, backend="reference")
    ids = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 7]], device=device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    actual, expected = (
        m.eval().generate(ids, attention_mask=(ids > 0).long(), cache_implementation=cache, **options).logits
        for m in (model, stock)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_several_tokens_after_a_cache(device):
    stock, _ = build("mistral", device)
    ids = torch.randint(3, 32, (2, LENGTH), device=device)
    check_swap(stock, lambda model: model(ids[:, 5:], past_key_values=model(ids[:, :5]).past_key_values)[0])


def test_a_model_written_for_eager_attention_keeps_its_additive_mask(device):
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BigBirdPegasusConfig(
        vocab_size=32, d_model=WIDTH, attention_type="original_full", max_position_embeddings=16, **sizes
    )
    model = transformers.BigBirdPegasusModel(config).to(device).eval()
    ids, keep = torch.randint(3, 32, (2, LENGTH), device=device), padding_mask(device, LENGTH)

    def run(model):
        return model(ids, keep, decoder_input_ids=ids)[0]

    expected = results(model, run)
    report = swap_attention(model, backend="reference")
    assert sum(not layer.certain for layer in report.swapped) == 2  # the encoder's, which add the mask to their scores
    assert_same(results(model, run), expected, 1e-4)


def test_sparse_attention_is_refused():
    q = torch.randn(1, 2, 4, HEAD_DIM)
    with pytest.raises(NotImplementedError, match="indices="):
        transformers.AttentionInterface()["fa_modules"](
            torch.nn.Identity(), q, q, q, None, indices=torch.zeros(1, 4, 2)
        )


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])  # GPT-2 doesn't tell its layers that maps are wanted
@pytest.mark.parametrize("checkpointed", [False, True])
def test_attention_maps(name, checkpointed, device):
    stock, _ = build(name, device, use_cache=False)
    ids = torch.randint(3, 32, (2, LENGTH), device=device)

    def run(model):
        result = model(ids, output_attentions=True)
        return torch.cat([result.attentions[0].flatten(), result.last_hidden_state.flatten()])

    check_swap(stock, run, prepare=lambda model: checkpointed and model.gradient_checkpointing_enable())


def test_a_config_that_asks_for_maps_keeps_them_and_can_be_saved(device, tmp_path):
    model, _ = build("bert", device, output_attentions=True)
    with pytest.warns(UserWarning, match="output_attentions=True"):
        assert not swap_attention(model).swapped
    assert len(model(torch.ones(1, LENGTH, dtype=torch.long, device=device)).attentions) == 1
    model.save_pretrained(tmp_path)


def test_a_pruned_model_is_restored(device):
    model, _ = build("llama", device, implementation="sdpa", num_hidden_layers=2)
    swap_attention(model)
    del model.layers[0]
    restore_attention(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("version", ["4.57.1", "5.3.0.dev0"])
def test_layers_of_an_older_transformers_are_left_alone(device, monkeypatch, version):
    model, _ = build("bert", device)
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.warns(UserWarning, match=f"needs transformers 5.4 or later, and this is {version}"):
        assert not swap_attention(model).swapped
    assert model.config._attn_implementation == "eager"


def test_a_model_that_works_on_its_mask_gets_the_dense_one(device):
    embeddings, keep = torch.zeros(2, LENGTH, WIDTH, device=device), padding_mask(device, LENGTH)
    create = transformers.masking_utils.create_sliding_window_causal_mask
    no_cache = {"cache" if "cache" in inspect.signature(create).parameters else "past_key_values": None}
    ours, dense = (
        create(build("mistral", device, implementation=implementation)[0].config, embeddings, keep, **no_cache)
        for implementation in ("fa_modules", "sdpa")
    )
    for use in (
        lambda mask: mask[:, :, 1:],
        lambda mask: mask.float(),
        lambda mask: torch.cat([mask, dense], -1),
        lambda mask: torch.where(mask, 1, 2),
        lambda mask: dense & mask,
        lambda mask: ~mask,
        lambda mask: mask == 0,
    ):
        assert torch.equal(use(ours), use(dense))


def assign(mask, prefix):
    mask[..., :3] = True


def unite(mask, prefix):
    mask |= prefix


def fill(mask, prefix):
    mask.masked_fill_(prefix, True)


def fill_view(mask, prefix):
    mask[..., :3].fill_(True)


@pytest.mark.parametrize(
    ("show_prefix", "mode", "compiled"),
    [(edit, mode, None) for edit in (assign, unite, fill, fill_view) for mode in (torch.no_grad, torch.inference_mode)]
    + [(edit, torch.enable_grad, "model") for edit in (assign, fill)]
    + [(assign, torch.no_grad, "first layer"), (fill_view, torch.no_grad, "last layer")],
)
def test_a_change_to_the_mask_in_place_is_kept(show_prefix, mode, compiled, device):
    model, run = build("llama", device, implementation="sdpa", num_hidden_layers=2)
    prefix = torch.arange(LENGTH, device=device) < 3
    model.layers[0].register_forward_pre_hook(
        lambda layer, args, kwargs: show_prefix(kwargs["attention_mask"], prefix), with_kwargs=True
    )
    with mode():
        expected = run(model)
        swap_attention(model, backend="reference")
        if compiled:
            torch.compiler.reset()
            parts = {"model": model, "first layer": model.layers[0], "last layer": model.layers[-1]}
            parts[compiled].compile(backend="eager")  # the others can't change a bool mask in place, in stock either
        torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=1e-4)


def test_a_compiled_model_keeps_an_edited_copy_of_its_mask(device):
    def show_prefix(layer, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., :3] = True
        return args, {**kwargs, "attention_mask": mask}

    model, run = build("llama", device, implementation="sdpa")
    model.layers[0].register_forward_pre_hook(show_prefix, with_kwargs=True)
    expected = run(model)
    swap_attention(model, backend="reference")
    torch.testing.assert_close(run(torch.compile(model, backend="aot_eager")), expected, atol=1e-4, rtol=1e-4)


def test_restore_and_a_later_change_of_implementation(device):
    model, run = build("bert", device, implementation="sdpa")
    swap_attention(model)
    swap_attention(model, precision="fp32")
    restore_attention(model)
    assert model.config._attn_implementation == "sdpa"
    swap_attention(model)
    model.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match="since set to 'eager'"):
        run(model)


def test_a_model_outside_the_interface_is_watched(calls):
    model = transformers.BloomModel(transformers.BloomConfig(vocab_size=32, hidden_size=WIDTH, n_layer=1, n_head=2))
    tokens = torch.randint(32, (2, LENGTH))
    model, report = check_swap(model, lambda model: model(tokens)[0])
    assert [layer.kind for layer in report.swapped] == ["BloomAttention"] and len(calls) == 1
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(("name", "implementation"), [("bert", "sdpa"), ("bert", "eager"), ("gemma2", "eager")])
def test_an_unknown_argument_runs_stock_and_says_so(name, implementation, device, calls):
    model, run = build(name, device, implementation=implementation)
    unknown = {"lengths": torch.ones(2)}
    expected = run(model, **unknown)
    swap_attention(model, backend="reference")
    with pytest.warns(UserWarning, match="given lengths="):
        assert torch.equal(run(model, **unknown), expected) and not calls
    swap_attention(model, backend="flash")
    with pytest.raises(RuntimeError, match="given lengths="):
        run(model, **unknown)


def tempered(module, query, *args, temperature=0.1, **kwargs):
    return sdpa_attention_forward(module, query / temperature, *args, **kwargs)


def test_an_unknown_argument_reaches_the_implementation_that_knows_it(device, monkeypatch):
    stock, run = build("llama", device, implementation="sdpa")
    with pytest.warns(UserWarning, match="A swapped"):
        check_swap(
            stock,
            lambda model: run(model, temperature=0.5),
            prepare=lambda _: monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", tempered),
        )


def test_an_implementation_of_the_users_own_is_left_alone(device, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "tempered", tempered)
    model, run = build("llama", device, implementation="tempered")
    expected = run(model)
    with pytest.warns(UserWarning, match="'tempered', runs a function from outside transformers"):
        assert not swap_attention(model).swapped
    assert torch.equal(run(model), expected)


def test_a_block_mask_is_not_taken_for_a_tensor(device):
    model, run = build("llama", device)
    swap_attention(model, backend="flash")
    mask = create_block_mask(lambda b, h, q, k: q >= k, 2, None, LENGTH, LENGTH, device=device)
    with pytest.raises(RuntimeError, match="its mask is a BlockMask"):
        run(model, attention_mask=mask)


@pytest.mark.parametrize("padded", [False, True])
def test_masks_that_an_outer_model_made_for_flash_attention(padded, device):
    model, run = build("gemma2", device)
    model.config._attn_implementation_internal = "flash_attention_2"
    swap_attention(model, backend="flash")
    mask = padding_mask(device, LENGTH) if padded else None
    with pytest.raises(RuntimeError, match="made for FlashAttention"):
        run(model, attention_mask={"full_attention": mask, "sliding_attention": mask})


def test_an_encoder_written_for_eager_attention_steps_aside_to_that(device):
    config = transformers.SplinterConfig(**CONFIGS["bert"])
    model, ids = transformers.SplinterModel(config).to(device), torch.randint(3, 32, (2, LENGTH), device=device)
    expected = model(ids)[0]
    config._attn_implementation = "fa_modules"
    with pytest.warns(UserWarning, match="given lengths="):
        assert torch.equal(model(ids, lengths=ids)[0], expected)


def test_what_a_trainer_passes_is_known(device, calls):
    model, _ = build("llama", device, transformers.AutoModelForCausalLM)
    swap_attention(model, backend="reference")
    ids = torch.randint(3, 32, (2, LENGTH), device=device)
    model(ids, labels=ids, num_items_in_batch=torch.tensor(16), output_hidden_states=True, return_dict=True, later=None)
    assert len(calls) == 1


def test_a_swap_leaves_other_models_on_the_same_config_alone(device, calls):
    model, run = build("bert", device, implementation="sdpa")
    config = model.config
    other = transformers.BertModel(config).to(device)
    swap_attention(model)
    run(other)
    assert config._attn_implementation == "sdpa" and not calls

    swap_attention(other)
    restore_attention(model)
    run(other), run(model)
    assert len(calls) == 1 and model.config is config and model.encoder.layer[0].attention.self.config is config


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_swapping_one_layer_leaves_the_others_alone(implementation, device, calls):
    stock, run = build("mistral", device, implementation=implementation, num_hidden_layers=2)
    model = copy.deepcopy(stock)
    swap_attention(model.layers[0], backend="reference")
    assert_same(results(model, run), results(stock, run), 1e-4)
    assert len(calls) == 1
    swap_attention(model, backend="reference")
    restore_attention(model.layers[0])
    with pytest.warns(UserWarning, match="since set to"):
        assert_same(results(model, run), results(stock, run), 1e-4)


def test_edits_to_a_swapped_models_config_survive_restoring(device):
    model, _ = build("llama", device, implementation="sdpa")
    swap_attention(model)
    model.resize_token_embeddings(40, mean_resizing=False)
    restore_attention(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (40, "sdpa")


def test_the_parts_of_a_composite_model_keep_sharing_its_sub_configs():
    parts = {"text_config": CONFIGS["clip_text_model"], "vision_config": {**CONFIGS["bert"], "image_size": 32}}
    model = transformers.CLIPModel(transformers.CLIPConfig(**parts))
    swap_attention(model)
    assert model.config.text_config is model.text_model.config
    assert model.config.text_config._attn_implementation == "fa_modules"


def test_queries_that_all_samples_share(device):
    q, kv = torch.randn(1, 2, 3, HEAD_DIM, device=device), torch.randn(4, 2, 5, HEAD_DIM, device=device)
    out, _ = transformers.AttentionInterface()["fa_modules"](torch.nn.Identity(), q, kv, kv, None)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double().expand(4, -1, -1, -1), kv.double(), kv.double()
    )
    assert (out - expected.transpose(1, 2)).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize(("implementation", "says_causal"), [("eager", True), ("sdpa", True), ("sdpa", None)])
def test_no_mask_means_what_it_did_before_the_swap(implementation, says_causal, device):
    stock, run = build("llama", device, implementation=implementation)
    if says_causal is None:
        del stock.layers[0].self_attn.is_causal
    stock.layers[0].register_forward_pre_hook(lambda _, a, k: (a, {**k, "attention_mask": None}), with_kwargs=True)
    check_swap(stock, run)
