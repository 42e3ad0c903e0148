"""Runs one family of kernels in one precision mode, through the public functions."""

import pytest
import torch

import fa_modules
from tests.support.promises import MODES, Truth, differentiate

FAMILIES = ("portable", "hopper")
HOPPER_MIN_LENGTH = 512  # shorter calls go to the portable kernels
HEAD_DIMS = {str(dim): (dim, dim) for dim in (1, 8, 40, 59, 72, 111, 128, 160, 256)}  # of q and k, and of v
HEAD_DIMS |= {"wider_v": (24, 80), "narrower_v": (128, 40)}


def has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def rig_params(modes=tuple(MODES), families=FAMILIES):
    """Under `--dist loadgroup` each family and mode stays on one worker, which then compiles each variant once.

    Tests that need other variants add an `xdist_group` of their own, and so compile theirs beside it.
    """
    return [
        pytest.param(
            (family, mode),
            id=f"{family}-{mode}",
            marks=[pytest.mark.xdist_group(f"{family}-{mode}"), *([pytest.mark.gpu] if family == "hopper" else [])],
        )
        for family in families
        for mode in modes
    ]


def only(*modes, families=FAMILIES):
    """Narrows the `rig` fixture, which by default is every family in every mode."""
    return pytest.mark.parametrize("rig", rig_params(modes or tuple(MODES), families), indirect=True)


def in_turns(name, values, families=FAMILIES):
    """For values that each need kernels of their own: the modes take turns, and `--all-variants` runs the rest."""
    cases = []
    for family in families:
        for index, (label, value) in enumerate(values.items()):
            for turn, mode in enumerate(MODES):
                marks = [pytest.mark.gpu] if family == "hopper" else []
                if turn != (index + FAMILIES.index(family)) % len(MODES):
                    marks.append(pytest.mark.extra_variant)
                cases.append(pytest.param((family, mode), value, id=f"{family}-{mode}-{label}", marks=marks))
    return pytest.mark.parametrize(("rig", name), cases, indirect=["rig"])


class Rig:
    """`family` None leaves the choice of kernels to the dispatcher."""

    def __init__(self, family, mode, device, calls, seed=0):
        self.family, self.mode, self.device, self.calls = family, MODES[mode], device, calls
        self.generator = torch.Generator(device).manual_seed(seed)
        self.settings = {"precision": self.mode.precision, "backend": "portable" if family == "portable" else "flash"}

    def length(self, length):
        """A length that this family serves, with the same ragged end."""
        return length + HOPPER_MIN_LENGTH if self.family == "hopper" and length < HOPPER_MIN_LENGTH else length

    def sized(self, cpu, gpu):
        """The interpreter affords only small sizes."""
        return gpu if self.device.type == "cuda" else cpu

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype or self.mode.dtype)

    def rand(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def qkv(self, q_len, k_len=None, *, batch=(1,), heads=1, kv_heads=None, dim=64, v_dim=None):
        q_len, k_len, kv_heads = self.length(q_len), self.length(k_len or q_len), kv_heads or heads
        shapes = (q_len, heads, dim), (k_len, kv_heads, dim), (k_len, kv_heads, v_dim or dim)
        return [self.randn(*batch, *shape) for shape in shapes]

    def attend(self, q, k, v, cu_seqlens=None, **options):
        if self.family == "hopper":
            self._skip_unless_hopper(q, k, v, cu_seqlens, options)
        before = self.calls.forward
        if cu_seqlens is None:
            result = fa_modules.attention(q, k, v, **options, **self.settings)
        else:
            result = fa_modules.varlen_attention(q, k, v, *cu_seqlens, **options, **self.settings)
        assert self.calls.forward == before + 1, "the kernels did not run"
        assert self.family is None or ("hopper" in self.calls.families[-1]) == (self.family == "hopper")
        return result

    def _skip_unless_hopper(self, q, k, v, cu_seqlens, options):
        options = {name: value for name, value in options.items() if not name.startswith("max_seqlen")}
        offsets = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), cu_seqlens or (), strict=False))
        how = fa_modules.explain(q, k, v, **offsets, **options, **self.settings)
        if "hopper" not in (how.forward, how.backward):
            pytest.skip("the Hopper kernels leave this call to the portable ones")

    def run(self, q, k, v, grad_out=None, *, bias=None, grad_lse=None, **options):
        """The output and every gradient, by name."""
        grad_out = self.randn(*q.shape[:-1], v.shape[-1]) if grad_out is None else grad_out
        before = self.calls.backward
        results = differentiate(
            lambda q, k, v, bias: self.attend(q, k, v, bias=bias, **options), q, k, v, bias, grad_out, grad_lse
        )
        assert self.calls.backward == before + 1, "the backward kernels did not run"
        return results

    def check(self, q, k, v, grad_out=None, *, hard=False, slack=1.0, sparse=False, **options):
        """Like `run`, and asserts that every result keeps the mode's promise against float64.

        With `sparse`, the kernels get `mask` as a `SparseMask`.
        """
        grad_out = self.randn(*q.shape[:-1], v.shape[-1]) if grad_out is None else grad_out
        listed = {"mask": fa_modules.SparseMask.from_dense(options["mask"])} if sparse else {}
        results = self.run(q, k, v, grad_out, **options | listed)
        for name in ("deterministic", "max_seqlen_q", "max_seqlen_k"):  # these change no exact result
            options.pop(name, None)
        keep = self.last_dropout_mask(q) if options.get("dropout_p") else None
        self.truth = Truth(q, k, v, grad_out, keep=keep, **options)
        self.errors = self.truth.assert_promise(results, self.mode, hard, slack)
        return results

    def last_dropout_mask(self, q):
        from fa_modules.kernels import api

        inputs, options = self.calls.last_with_dropout
        keep = api.dropout_keep(inputs, options, 0, inputs.q.shape[-3])
        return keep.reshape(*q.shape[:-3], *keep.shape[-3:])

    def offsets(self, *values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def pattern(self, length, *rows):
        """Padding masks from strings such as "110011", each stretched to `length`."""
        masks = [[row[position * len(row) // length] == "1" for position in range(length)] for row in rows]
        return torch.tensor(masks, device=self.device)
