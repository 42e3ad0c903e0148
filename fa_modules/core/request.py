"""The settings of a call as its caller gave them, before any check."""

from typing import Literal, NamedTuple

Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]

PRECISIONS = ("auto", "fp16", "bf16", "fp32")
BACKENDS = ("auto", "flash", "portable", "reference")


class Request(NamedTuple):
    """The arguments of `attention` that are not tensors."""

    causal: Causal = False
    scale: float | None = None
    dropout_p: float = 0.0
    precision: str = "auto"
    backend: str = "auto"
    deterministic: bool | None = None
    validate: bool = False
    window: Window | None = None
    softcap: float | None = None
    return_lse: bool = False
    bottom_right: bool = False  # aligns the window and ALiBi as FlashAttention does, without a causal mask
