"""A tiny random model of each transformers family."""

import torch
import transformers

from tests.integrations.parity import HEAD_DIM, padding_mask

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
    "roberta": ENCODER,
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
