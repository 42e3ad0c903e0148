"""transformers' models, against their eager attention."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import fa_modules.integrations.transformers  # noqa: E402, F401
from fa_modules import restore_attention, swap_attention  # noqa: E402
from tests.integrations.parity import HEAD_DIM, assert_same, check_swap, compile_whole, padding_mask, results  # noqa: E402

WIDTH, LENGTH = 2 * HEAD_DIM, 9
COMMON = {
    "vocab_size": 32,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ENCODER = {**COMMON, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DECODER = {**COMMON, "num_key_value_heads": 1, "head_dim": HEAD_DIM}
CONFIGS = {
    "bert": ENCODER,
    "esm": {**ENCODER, "position_embedding_type": "rotary"},
    "modernbert": {**COMMON, "num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "clip_text_model": {**COMMON, "eos_token_id": 2},
    "gpt2": {**COMMON, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 3},
    "gemma2": {**DECODER, "num_hidden_layers": 2, "sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**DECODER, "sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {"vocab_size": 32, "d_model": WIDTH, "d_kv": HEAD_DIM, "d_ff": 8, "num_layers": 1, "dropout_rate": 0.0},
}


def build(name, device, auto_class=transformers.AutoModel, implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(name, **{**CONFIGS[name], **changes})
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=implementation).to(device)
    ids, keep = torch.randint(3, 32, (2, LENGTH)).to(device), padding_mask(device, LENGTH)
    inputs = {"input_ids": ids, "attention_mask": keep.long()}
    if config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids, "use_cache": False}
    # Eager attention makes up a result for padding that sees no key, so only real tokens count.
    return model, lambda model, **kwargs: model(**{**inputs, **kwargs})[0] * keep[..., None]


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_eager_without_a_dense_mask(name, device, calls):
    _, report = check_swap(*build(name, device))
    assert len(calls) == len(report.swapped)
    assert all(call.inputs.mask is None and (call.inputs.bias is None or name == "t5") for call in calls)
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


def test_packed_sequences_and_a_users_own_mask(device):
    stock, run = build("llama", device, use_cache=False)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]], device=device)
    check_swap(stock, lambda model: run(model, attention_mask=None, position_ids=positions))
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
    with pytest.warns(UserWarning, match="left 2 of 6"):  # the encoder's, which add the mask to their scores
        swap_attention(model, backend="reference")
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
    ours, dense = (
        transformers.masking_utils.create_sliding_window_causal_mask(
            build("mistral", device, implementation=implementation)[0].config, embeddings, keep, None
        )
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
