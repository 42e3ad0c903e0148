"""The cast of q, k, v and gradients to scaled fp16, to hi + lo pairs of fp16, or to bf16.

`measure` guesses each head's scale from a few rows, and casts while it gathers statistics, so a tensor is usually read
once. Under "auto", `risk` then picks the heads that need hi + lo. `recast` casts again only those, and any whose guess
was bad.
"""
