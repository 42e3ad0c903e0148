"""The cast of q, k, v and gradients to scaled fp16, to hi + lo pairs of fp16, or to bf16.

`measure` guesses each head's scale from a few rows, and casts while it gathers statistics, so a tensor is usually read
once. `recast` casts again where the guess was bad. Under "auto" any head may turn out to need hi + lo, as late as in
the backward pass, so both parts are written for all, with a `summary` for the check that decides.
"""
