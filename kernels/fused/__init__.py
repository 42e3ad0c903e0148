"""Kernels for the parts of a block around its attention: norms, projections, the gate and the rotary embedding.

They are bound by memory, so each is arranged to pass over the tokens as few times as it can.
"""
