"""Attention that is spelt out as a product, a softmax and another product, recognised while it runs.

A `Chain` starts at a product of two tensors (`products.py`) and notes each step that the layer takes from there
(`steps.py`). If it leads through a softmax to a second product, one call of `attention` gives that product's result
(`weights.py`, `fusion.py`). In eager mode the layer meanwhile holds tensors that are computed only if something else
needs them (`deferred.py`). Under `torch.compile` it holds the real ones, and the compiler drops them (`traced.py`).
"""
