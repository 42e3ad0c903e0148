"""The calls on which tile shapes are compared: one for each entry of a table."""

from typing import NamedTuple

import torch

from fa_modules.core.problem import Inputs, Options

from .. import api
from ..hardware import SHARED_MEMORY, widest_hi_lo


class TableEntry(NamedTuple):
    """A row's name is the pass, then any of "hi_lo", "pairs", "short", "padded", "long" and "resident"."""

    family: str
    row: str
    dim: int

    @property
    def kind(self) -> str:
        return self.row.split()[0]

    @property
    def kernel(self) -> str:
        return f"{'attention' if self.family == 'portable' else 'hopper'}_{self.kind}"

    @property
    def kernels(self) -> tuple[str, ...]:
        """How the names end of the kernels whose time counts."""
        return ("backward", "query_grad", "key_grad") if self.kind == "backward" else (self.kind,)

    def has(self, trait: str) -> bool:
        return trait in self.row.split()


def _shape(entry: TableEntry) -> tuple[int, int, int, int]:
    """Batch, heads and lengths, typical of the models that reach the entry."""
    if entry.has("short"):
        return 16, 8, 4096, 192
    if entry.has("padded"):
        return 64, 12, 512, 512
    if entry.has("long"):
        return (128, 8, 768, 768) if entry.has("resident") else (4, 16, 4096, 4096)
    if entry.has("resident") and entry.dim > 32:
        return 128, 8, 256, 256
    if entry.dim <= 32 or entry.has("pairs") or entry.kind == "bias_grad":
        return 8192 // max(entry.dim, 32), 8, 384, 384
    return (4, 16, 4096, 4096) if entry.dim <= 256 else (4, 1, 4096, 4096)


def runs_on(entry: TableEntry, capability: int) -> bool:
    return not entry.has("hi_lo") or entry.dim <= widest_hi_lo(SHARED_MEMORY[capability])


def run_case(entry: TableEntry, device: str) -> None:
    """Make the calls that launch the entry's kernel. On the CPU they are small, and serve for compiling."""
    batch, heads, q_len, k_len = _shape(entry)
    if device == "cpu":
        batch, heads = 66 if entry.has("resident") else 2, 2
        if not (entry.has("resident") or entry.has("long")):
            q_len, k_len = (1024, k_len) if entry.has("short") else (512, 512)
    dtype = torch.float32 if entry.has("hi_lo") else torch.bfloat16
    q, grad_out = torch.randn(2, batch, q_len, heads, entry.dim, dtype=dtype, device=device)
    k, v = torch.randn(2, batch, k_len, heads, entry.dim, dtype=dtype, device=device)
    bias = key_mask = None
    if entry.has("pairs") or entry.kind == "bias_grad":
        bias = torch.randn(1, heads, q_len, k_len, dtype=dtype, device=device)
    is_text = entry.has("short") or entry.has("padded")
    if bias is not None or is_text or (entry.dim <= 32 and not entry.has("long")):
        lengths = torch.linspace(0.1 if is_text else 0.9, 1, batch, device=device) * k_len
        key_mask = torch.arange(k_len, device=device) < lengths[:, None]
    inputs = Inputs(q, k, v, bias, key_mask=key_mask)
    options = Options(entry.dim**-0.5, "fp32" if entry.has("hi_lo") else "native", dtype)
    two_passes = entry.family == "hopper" and entry.kind in ("query_grad", "key_grad", "bias_grad")
    options = options._replace(portable=entry.family == "portable", return_lse=two_passes)
    if entry.dim > 256 and entry.kind in ("query_grad", "key_grad"):  # only packed calls bring these kernels such heads
        offsets = torch.arange(batch + 1, device=device) * q_len
        q, k, v, grad_out = (x.flatten(0, 1) for x in (q, k, v, grad_out))
        inputs = Inputs(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    out, lse, saved = api.forward(inputs, options)
    if entry.kind == "tangent":
        api.tangent(inputs, options, out, saved, q, k, v, bias)
    elif entry.kind != "forward":
        api.backward(inputs, options, out, saved, grad_out, lse, entry.kind in ("backward", "bias_grad"))
