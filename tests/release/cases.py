"""The things that users store: layers, results, exported programs and runs.

Stored files refer to these cases by name, and pickles to `HandWritten`. Add cases, but never change or remove one.
"""

import torch
from torch import nn
from torch.nn import functional as F

import fa_modules as fa
from tests.blocks import plain_evoformer


class HandWritten(nn.Module):
    """A user's own layer."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def keep(*shape):
    """A padding mask that hides the last position of the first sample."""
    mask = torch.ones(shape, dtype=torch.bool)
    mask[0, ..., -1] = False
    return mask


def self_attention():
    block = fa.SelfAttention(8, 2, kv_heads=1, causal=True, rotary=True, qk_norm="rms_norm", qkv_bias=True)
    return block, {"x": torch.randn(2, 5, 8), "padding_mask": keep(2, 5)}


def cross_attention():
    block = fa.CrossAttention(8, 6, 2, qk_norm="layer_norm", precision="fp32", deterministic=True)
    return block, {"x": torch.randn(2, 5, 8), "context": torch.randn(2, 3, 6), "context_mask": keep(2, 3)}


def protein_blocks(library):
    def msa():
        return {"m": torch.randn(3, 4, 8), "mask": keep(3, 4).float()}

    def pair():
        return {"x": torch.randn(4, 4, 8), "mask": keep(4, 4).float()}

    return {
        "row": lambda: (library.MSARowAttentionWithPairBias(8, 6, 4, 2), msa() | {"z": torch.randn(4, 4, 6)}),
        "column": lambda: (library.MSAColumnAttention(8, 4, 2), msa()),
        "global": lambda: (library.MSAColumnGlobalAttention(8, 4, 2), msa()),
        "triangle_start": lambda: (library.TriangleAttentionStartingNode(8, 4, 2), pair()),
        "triangle_end": lambda: (library.TriangleAttentionEndingNode(8, 4, 2), pair()),
    }


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = BertModel(BertConfig(vocab_size=4, max_position_embeddings=8, **sizes), add_pooling_layer=False)
    return model, {"inputs_embeds": torch.randn(2, 5, 8), "attention_mask": keep(2, 5)}


def pixart():
    """Its swap also hooks the model, to keep the text mask bool."""
    from diffusers import PixArtTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "cross_attention_dim": 8}
    model = PixArtTransformer2DModel(in_channels=1, out_channels=1, sample_size=4, **sizes)
    text = {"encoder_hidden_states": torch.randn(2, 3, 8), "encoder_attention_mask": keep(2, 3)}
    conditions = {"timestep": torch.tensor([1, 2]), "added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}
    return model, {"hidden_states": torch.randn(2, 1, 4, 4), **text, **conditions}


def flux_attention():
    from diffusers.models.transformers.transformer_flux import FluxAttention

    return FluxAttention(8, heads=2, dim_head=4, pre_only=True), {"hidden_states": torch.randn(2, 5, 8)}


def flash_processor():
    from diffusers.models.attention_processor import Attention

    from fa_modules.integrations.diffusers import FlashAttnProcessor

    layer = Attention(8, heads=2, dim_head=4, processor=FlashAttnProcessor(precision="fp32"))
    return layer, {"hidden_states": torch.randn(2, 5, 8)}


def torch_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, dim_feedforward=8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return encoder, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": ~keep(2, 5)}


# Each returns a module and its keyword arguments.
BLOCKS = {"self": self_attention, "cross": cross_attention, "processor": flash_processor, **protein_blocks(fa)}
SWAPPED = {
    "transformers": bert,
    "diffusers": pixart,
    "diffusers_flux": flux_attention,
    "torch_nn": torch_encoder,
    "hand_written": lambda: (HandWritten(), {"x": torch.randn(2, 5, 8)}),
    **{f"openfold_{name}": build for name, build in protein_blocks(plain_evoformer).items()},
}
LAYERS = BLOCKS | SWAPPED


def results(module, inputs):
    """The output, and the gradient of the first input."""
    name, x = next(iter(inputs.items()))
    x = x.clone().requires_grad_()
    out = module(**inputs | {name: x})
    out = out if isinstance(out, torch.Tensor) else out[0]
    weights = torch.arange(out.numel(), device=out.device).cos().view(out.shape)
    return {"out": out.detach(), "grad": torch.autograd.grad(out, x, weights)[0]}


def records():
    """The objects that our functions return, each with the attributes that a user reads."""
    block, inputs = self_attention()
    q = torch.randn(1, 4, 1, 16)
    with fa.track_precision() as usage:
        fa.attention(q, q, q, backend="flash")
    return {
        "padding": (fa.Padding.from_mask(keep(2, 5)), ["mask", "cu_seqlens", "max_seqlen", "indices"]),
        "explanation": (fa.explain(q, q, q), ["backend", "forward", "backward", "precision", "out_dtype", "reason"]),
        "usage": (usage, ["heads", "split_heads", "fp16_share"]),
        "audit": (fa.audit(block, lambda: block(**inputs).square().sum()), ["ok", "worst_error", "split_share"]),
        "swap": (fa.swap_attention(HandWritten()), ["skipped"]),
    }


class Exportable(nn.Module):
    """Its program holds the operator that checks a mask, and with `backend="flash"` the kernels', else the chunked."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, q, kv, key_mask):
        options = {"window": (2, 1), "softcap": 5.0, "scale": 0.3, "precision": "fp32", "backend": self.backend}
        return fa.attention(q, kv, kv, key_mask=key_mask, **options)


def exportable_inputs():
    return {"q": torch.randn(2, 5, 1, 16), "kv": torch.randn(2, 5, 1, 16), "key_mask": keep(2, 5).float()}


SHORT_RUN = [
    "trainer=cpu",
    "trainer.log_every_n_steps=1",
    "optimizer.warmup_steps=2",
    "data.batch_size=4",
    "data.validation_size=4",
]
RUNS = {
    "dit": ["model=dit", "model.width=4", "model.depth=1", "model.heads=1", "task.sample_rows=0"],
    "unet": [
        "model=unet",
        "model.widths=[8]",
        "model.attention_levels=[false]",
        "model.head_dim=8",
        "ema.decay=null",
        "task.sample_rows=0",
    ],
    "msa": ["experiment=msa", "model.depth=1", "model.c_m=4", "model.c_z=4", "model.c_hidden=4", "model.no_heads=1"],
}
STEPS_STORED, STEPS_RESUMED = 2, 4
