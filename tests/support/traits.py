"""Inputs that are built from traits, for `search` to combine. A case gives each of its traits a strength in [0, 1]."""

from typing import NamedTuple

import torch

TOKEN_TRAITS = (
    "quiet",  # less of the noise that tells tokens apart
    "offset",
    "kinds",
    "drift",
    "flat",
    "like_keys",
    "outlier_token",
    "outlier_channels",
    "few_tokens",
    "centred",
    "size",
)
TENSORS = ("k", "q", "v", "grad", "q_dot", "k_dot", "v_dot")  # k comes first, since the others may resemble it
BIAS_TRAITS = ("noise", "sink", "own_kind", "window", "distance")
LAYOUT_TRAITS = ("kind_count", "runs", "sink")


class Case(NamedTuple):
    seed: int
    traits: dict[str, float]  # such as "v.offset"

    @classmethod
    def parse(cls, seed, traits):
        """From the traits as they are printed."""
        return cls(seed, {name: float(strength) for name, strength in map(str.split, traits.split(","))})

    def __str__(self):
        traits = ", ".join(f"{name} {strength:.8g}" for name, strength in sorted(self.traits.items()))
        return f"seed {self.seed}: {traits}"


def trait_names(bias, tangents):
    names = [f"{tensor}.{trait}" for tensor in TENSORS[: 7 if tangents else 4] for trait in TOKEN_TRAITS]
    return [*names, *LAYOUT_TRAITS, *(f"bias.{trait}" for trait in BIAS_TRAITS if bias)]


class Builder:
    """Draws each part from a seed of its own, so that a change of one trait leaves the rest as it was."""

    def __init__(self, case, q_len, k_len, dim):
        self.case, self.q_len, self.k_len, self.dim = case, q_len, k_len, dim
        self.generator = torch.Generator()  # on the CPU, so that a case that one device finds is the same on all
        self.kind_count = round(self.between("kind_count", 2, 16) or 3)

    def between(self, trait, low, high):
        """None if the case lacks the trait."""
        strength = self.case.traits.get(trait)
        return None if strength is None else low * (high / low) ** strength

    def normal(self, part, *shape):
        self.generator.manual_seed(self.case.seed * 1000 + part)
        return torch.randn(shape, generator=self.generator)

    def kinds(self, length):
        """Kinds take turns, or come in runs."""
        positions = torch.arange(length)
        return positions * self.kind_count // length if "runs" in self.case.traits else positions % self.kind_count

    def tokens(self, names):
        """By name, `[length, dim]`."""
        tensors = {}
        for name in names:
            tensors[name] = self._structured(name, tensors.get("k"))
        if pull := self.between("sink", 1, 20):
            direction = self.normal(900, self.dim)
            tensors["q"] += direction
            tensors["k"][0] = direction * pull / self.dim**0.5
        return {name: self._sized(name, x) for name, x in tensors.items()}

    def _structured(self, name, keys):
        length, part = self.k_len if name[0] in "kv" else self.q_len, 10 * TENSORS.index(name)
        x = self.normal(part, length, self.dim) * (self.between(f"{name}.quiet", 1, 1e-5) or 1)
        if size := self.between(f"{name}.offset", 0.1, 100):
            x += size * self.normal(part + 1, self.dim)
        if size := self.between(f"{name}.kinds", 0.1, 10):
            x += size * self.normal(part + 2, self.kind_count, self.dim)[self.kinds(length)]
        if size := self.between(f"{name}.drift", 0.3, 30):
            x += size * self.normal(part + 3, length, self.dim).cumsum(0) / length**0.5
        if keys is not None and (size := self.between(f"{name}.like_keys", 0.1, 10)):
            x += size * keys[torch.arange(length) % self.k_len]
        if noise := self.between(f"{name}.flat", 0.3, 1e-5):
            x[length // 2 :] = x[length // 2] + noise * x[length // 2 :]
        if size := self.between(f"{name}.outlier_token", 2, 100):
            x[(self.case.seed + part * (self.case.seed % 2)) % length] *= size
        if size := self.between(f"{name}.outlier_channels", 2, 60):
            x[:, :2] *= size
        if share := self.between(f"{name}.few_tokens", 0.45, 1 / length):
            x[: length - max(round(share * length), 1)] = 0
        if left := self.between(f"{name}.centred", 0.1, 1e-4):
            x -= (1 - left) * x.mean(0)
        return x

    def _sized(self, name, x):
        low, high = (1e-3, 10) if name in ("q", "k") else (1e-3, 1e3) if "dot" in name else (1e-8, 1e8)
        return x * (self.between(f"{name}.size", low, high) or 1)

    def bias(self):
        """`[q_len, k_len]`. It is also how a case gets a mask of its own."""
        bias = self.normal(901, self.q_len, self.k_len) * (self.between("bias.noise", 0.1, 30) or 0)
        rows, columns = (torch.arange(length) for length in (self.q_len, self.k_len))
        distance = (rows[:, None] * self.k_len // self.q_len - columns).abs()
        bias[:, 0] += self.between("bias.sink", 1, 30) or 0
        bias -= distance * (self.between("bias.distance", 0.01, 10) or 0)
        if penalty := self.between("bias.own_kind", 1, 100):
            bias -= penalty * (self.kinds(self.q_len)[:, None] != self.kinds(self.k_len))
        if width := self.between("bias.window", 1, 64):
            bias.masked_fill_(distance > width, -torch.inf)
        return bias
