"""Runs a pass with almost no Python.

The first call with a signature writes a `script`: the buffers to allocate and the launches to make, with no tensor in
it. `compiler` builds the kernels that it lacks, side by side. Every call then runs it as a `program`, which allocates,
and hands the addresses to the `driver`, or has it `replay` the launches that it made for them before.
"""
