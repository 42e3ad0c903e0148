"""The parts of a block around its attention, on the kernels of `kernels/fused`.

These read a layer's weights and never call it. So each function here returns None unless that is sure to give what
the layers would, and its caller then runs them.
"""
