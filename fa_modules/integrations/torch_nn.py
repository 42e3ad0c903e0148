"""`nn.MultiheadAttention` and the `nn.Transformer*` layers, in whose bool masks true means "hide"."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import activation, transformer

from fa_modules.functional import attention
from fa_modules.functional.maps import attention_weights
from fa_modules.integrations.layer import Swapped
from fa_modules.integrations.masks import mask_arguments
from fa_modules.integrations.takeover import is_original, why_taken_over


class MultiheadAttention(Swapped, nn.MultiheadAttention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if reason := self._why_stock(query, need_weights):
            self.report_stock_call(reason)
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if query.is_nested:
            raise ValueError(
                "query: expected a dense tensor, got a nested tensor. If an nn.TransformerEncoder made it, swap that"
            )
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            got = f"ranks {query.ndim}, {key.ndim} and {value.ndim}"
            raise ValueError(f"query, key and value: expected all of rank 2 or all of rank 3, got {got}")
        batched = query.ndim == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        if not batched and key_padding_mask is not None:
            key_padding_mask = key_padding_mask[None]
        if is_causal and attn_mask is not None and (need_weights or key_padding_mask is not None):
            # Here stock goes by the mask, which may also hold a window or a bias. The hint only lets us skip the tiles
            # above the diagonal of a plain square one.
            is_square = q.shape[1] == k.shape[1] and self.bias_k is None and not self.add_zero_attn
            is_causal = is_square and attn_mask.ndim == 2 and not attn_mask.requires_grad
        elif is_causal:
            attn_mask = None
        masks = self._masks(key_padding_mask, attn_mask, q.shape[0], q.shape[1], k.shape[1])
        if is_causal:
            masks["causal"] = "top_left"
        if self.bias_k is not None and self.bias_v is not None:
            k, v = _append(k, self.bias_k), _append(v, self.bias_v)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 0, 0, 1)), F.pad(v, (0, 0, 0, 0, 0, 1))

        dropout_p = self.dropout if self.training else 0.0
        weights = attention_weights(q, k, **masks).to(v.dtype) if need_weights else None
        out = attention(q, k, v, dropout_p=dropout_p, **masks, **self.attention_options).flatten(2)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if not batched:
            out, weights = out[0], None if weights is None else weights[0]
        elif not self.batch_first:
            out = out.transpose(0, 1)
        return F.linear(out, self.out_proj.weight, self.out_proj.bias), weights

    def _why_stock(self, query: Tensor, need_weights: bool) -> str | None:
        if (need_weights or query.is_nested) and _would_fall_back(self, query):  # it would compute the map twice
            return "on a CPU, pass need_weights=False and no nested tensors to use fa_modules"
        if not is_original(F.multi_head_attention_forward, F):
            return "F.multi_head_attention_forward has been replaced"
        if not is_original(nn.MultiheadAttention.forward, activation):
            return "nn.MultiheadAttention.forward has been replaced"
        return why_taken_over()

    def merge_masks(self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, query: Tensor) -> Any:
        """The only call that this module gets when a stock encoder layer takes its fused path."""
        if not _would_fall_back(self, query):
            self.report_stock_call("in inference the encoder layer around it skips it, so swap that layer")
        return super().merge_masks(attn_mask, key_padding_mask, query)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        packed = self.in_proj_weight
        if packed is not None and query is key and key is value:
            return F.linear(query, packed, self.in_proj_bias).chunk(3, -1)
        if packed is not None and key is value:
            sizes = (self.embed_dim, 2 * self.embed_dim)
            q_weight, kv_weight = packed.split(sizes)
            q_bias, kv_bias = (None, None) if self.in_proj_bias is None else self.in_proj_bias.split(sizes)
            return F.linear(query, q_weight, q_bias), *F.linear(key, kv_weight, kv_bias).chunk(2, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(F.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True))

    def _split_heads(self, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (self.num_heads, self.head_dim))
        if x.ndim == 3:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _masks(self, padding: Tensor | None, mask: Tensor | None, batch: int, q_len: int, k_len: int) -> dict[str, Any]:
        extra_keys = (self.bias_k is not None) + self.add_zero_attn  # appended, and seen by every query
        if padding is not None:
            padding = _as_ours("key_padding_mask", padding, [(batch, k_len)], extra_keys)[:, None, None]
        masks = mask_arguments(padding)
        if mask is None:
            return masks
        mask = _as_ours("attn_mask", mask, [(q_len, k_len), (batch * self.num_heads, q_len, k_len)], extra_keys)
        mask = mask[None, None] if mask.ndim == 2 else mask.unflatten(0, (batch, self.num_heads))
        if mask.is_floating_point():
            return {**masks, "bias": mask + masks["bias"] if "bias" in masks else mask}
        return {**masks, "mask": mask & masks["mask"] if "mask" in masks else mask}


def _would_fall_back(layer: Swapped, x: Tensor) -> bool:
    return not x.is_cuda and layer.attention_options["backend"] == "auto"


def _as_ours(name: str, mask: Tensor, shapes: list[tuple[int, ...]], extra_keys: int) -> Tensor:
    if not any(mask.shape == shape for shape in shapes):
        raise ValueError(f"{name}: expected shape {' or '.join(str(list(s)) for s in shapes)}, got {list(mask.shape)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name}: expected bool (true hides) or an additive float, got {mask.dtype}")
    if extra_keys:
        mask = F.pad(mask, (0, extra_keys))
    return mask if mask.is_floating_point() else ~mask


def _append(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat([x, token.to(x.dtype).view(1, 1, *x.shape[2:]).expand(x.shape[0], -1, -1, -1)], 1)


# The stock encoder turns bool masks into biases, and in inference runs a fused layer that never calls `self_attn`.


class TransformerEncoderLayer(Swapped, nn.TransformerEncoderLayer):
    is_attention = False

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src.is_nested and _would_fall_back(self, src):
            self.report_stock_call("off the GPU, PyTorch's nested tensors are faster for inference on a padded batch")
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        if not is_original(nn.TransformerEncoderLayer.forward, transformer):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        if not _hands_masks_straight_on(self):
            src_mask, src_key_padding_mask = _as_bias(src_mask, src), _as_bias(src_key_padding_mask, src)
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))


class TransformerEncoder(Swapped, nn.TransformerEncoder):
    is_attention = False

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        may_drop_padding = not self.training and _would_fall_back(self, src)  # stock does, from the whole layer
        if may_drop_padding or not is_original(nn.TransformerEncoder.forward, transformer):
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        if not all(map(_hands_masks_straight_on, self.layers)):
            mask, src_key_padding_mask = _as_bias(mask, src), _as_bias(src_key_padding_mask, src)
        # Stock compares an unlabelled mask with the causal one, which waits for the GPU.
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


def _hands_masks_straight_on(layer: Any) -> bool:
    """Whether no code of the user's lies between an encoder layer and its attention. That would expect biases."""
    layer_class, attention_class = _stock_class(layer), _stock_class(layer.self_attn)
    return (
        is_original(layer_class.forward, transformer)
        and is_original(layer_class._sa_block, transformer)
        and "_sa_block" not in layer.__dict__
        and is_original(attention_class.forward, activation)
    )


def _stock_class(module: nn.Module) -> Any:
    return module.stock_class if isinstance(module, Swapped) else type(module)


def _as_bias(mask: Tensor | None, x: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=x.dtype).masked_fill(mask, -torch.inf)


def choose(module: nn.Module) -> type[Swapped] | str | None:
    if isinstance(module, nn.MultiheadAttention):
        if _reaches(module, nn.MultiheadAttention):
            return MultiheadAttention
        return "its class has a forward of its own"
    if isinstance(module, nn.TransformerEncoderLayer) and _reaches(module, nn.TransformerEncoderLayer):
        return TransformerEncoderLayer
    if isinstance(module, nn.TransformerEncoder) and all(choose(x) is TransformerEncoderLayer for x in module.layers):
        return TransformerEncoder
    return None


def _reaches(module: nn.Module, base: type[nn.Module]) -> bool:
    """Whether every subclass of `base` that overrides the module's `forward` calls `super()` in it."""
    subclasses = type(module).__mro__[: type(module).__mro__.index(base)]
    overrides = [vars(cls)["forward"] for cls in subclasses if "forward" in vars(cls) and not issubclass(cls, Swapped)]
    return all({"super", "forward"} <= set(inspect.unwrap(forward).__code__.co_names) for forward in overrides)
