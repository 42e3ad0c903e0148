"""A seeded search that climbs towards the inputs on which "auto" comes closest to breaking its promise."""

import functools
import random
from typing import NamedTuple

import torch

import fa_modules
from tests.support.oracle import exact_attention
from tests.support.promises import MODES, Truth, differentiate
from tests.support.traits import TENSORS, Builder, Case, trait_names

PROMISE = 5e-3
VANISHED = 1e-6  # of its operands' size, to which the error of such a result is then relative
HARD_FOR_FP32 = 1e-4  # an error of plain PyTorch
_PARENTS = {False: 10, True: 3}  # by `Finding.hard_for_fp32`
_NEWCOMERS = 0.25  # the share of each generation that is drawn afresh


class Setting(NamedTuple):
    """What the cases of one search have in common, so that a generation is the samples of one call."""

    q_len: int
    k_len: int
    dim: int = 64
    window: tuple[int | None, int | None] | None = None
    bias: bool = False
    tangents: bool = False


class Finding(NamedTuple):
    share: float  # of its limit that the error takes; over 1 is a breach
    result: str
    case: Case
    # Such a case is far beyond fp16. It tests hi + lo, by a ratio of two errors, either of which may be lucky.
    hard_for_fp32: bool = False

    def __str__(self):
        return f"{self.result} at {self.share:.2f} of its limit; {self.case}"


def build(cases, setting, device):
    """By name, with a sample for each case."""
    builders = [Builder(case, *setting[:3]) for case in cases]
    samples = [builder.tokens(TENSORS if setting.tangents else TENSORS[:4]) for builder in builders]
    tensors = {name: torch.stack([sample[name] for sample in samples])[:, :, None].to(device) for name in samples[0]}
    bias = torch.stack([x.bias() for x in builders])[:, None].to(device).requires_grad_() if setting.bias else None
    return tensors | {"bias": bias}


def _results(attend, tensors, setting, dtype=torch.float32):
    tensors = {name: x if x is None else x.to(dtype) for name, x in tensors.items()}
    q, k, v, bias = (tensors[name] for name in ("q", "k", "v", "bias"))

    def function(q, k, v, bias=bias):
        return attend(q, k, v, bias=bias, window=setting.window)

    if not setting.tangents:
        return differentiate(function, q, k, v, bias, tensors["grad"])
    tangents = tuple(tensors[name] for name in TENSORS[4:])
    return {"tangent": torch.func.jvp(function, (q, k, v), tangents)[1].detach()}


def _norms(x):
    return x.flatten(1).double().norm(dim=1)


def _operand_sizes(tensors):
    """For each result and sample, about the norm that it would have if nothing cancelled or was weighted away."""
    rms = {name: _norms(x) / x[0].numel() ** 0.5 for name, x in tensors.items() if name != "bias"}
    out, dv = _norms(tensors["v"]), _norms(tensors["grad"])
    logits = dv * rms["v"]
    sizes = {"out": out, "dq": logits * rms["k"], "dk": logits * rms["q"], "dv": dv, "dbias": logits}
    if "q_dot" in rms:
        sizes["tangent"] = out * (rms["q_dot"] * rms["k"] + rms["q"] * rms["k_dot"]) + _norms(tensors["v_dot"])
    return sizes


def _errors(results, exact, operand_sizes):
    """`[results, samples]`."""
    differences = torch.stack([_norms(results[name] - x) for name, x in exact.items()])
    sizes, operands = torch.stack([*map(_norms, exact.values())]), torch.stack([operand_sizes[name] for name in exact])
    sizes = torch.where(sizes < VANISHED * operands, operands, sizes)
    return torch.where(differences == 0, 0, differences / sizes).nan_to_num(torch.inf, torch.inf)


def measure(cases, setting, device, backend="flash"):
    """A `Finding` for each case."""
    tensors = build(cases, setting, device)
    results = _results(functools.partial(fa_modules.attention, backend=backend), tensors, setting)
    exact = _results(exact_attention, tensors, setting, torch.float64)
    plain = _results(functools.partial(exact_attention, dtype=torch.float32), tensors, setting)
    sizes = _operand_sizes(tensors)
    plain_errors = _errors(plain, exact, sizes)
    limits = (4 * plain_errors).nan_to_num(0, 0).clamp(min=PROMISE)
    hard = (plain_errors.amax(0) > HARD_FOR_FP32).tolist()
    findings = []
    for index, shares in enumerate((_errors(results, exact, sizes) / limits).T.tolist()):
        shares = dict(zip(exact, shares, strict=True))
        if max(shares.values()) > 1 and not setting.tangents:  # the whole promise is slower to work out
            q, k, v, grad, bias = (
                None if tensors[name] is None else tensors[name][index, None]
                for name in ("q", "k", "v", "grad", "bias")
            )
            truth = Truth(q, k, v, grad, bias=bias, window=setting.window)
            suspects = {name: results[name][index, None] for name, share in shares.items() if share > 1}
            shares |= truth.shares(suspects, MODES["auto"], hard=True)
        worst = max(shares, key=shares.get)
        findings.append(Finding(shares[worst], worst, cases[index], hard[index]))
    return findings


def _new_case(choice, names):
    return Case(choice.randrange(10**6), {name: choice.random() for name in choice.sample(names, choice.randint(2, 9))})


def _mutated(case, choice, names):
    traits = dict(case.traits)
    for _ in range(choice.randint(1, 3)):
        step = choice.random()
        if step < 0.4 or not traits:
            traits[choice.choice(names)] = choice.random()
        elif step < 0.55:
            del traits[choice.choice(sorted(traits))]
        else:
            name = choice.choice(sorted(traits))
            traits[name] = min(max(choice.gauss(traits[name], 0.1), 0.0), 1.0)
    return Case(case.seed if choice.random() < 0.8 else choice.randrange(10**6), traits)


def of_kind(findings, hard_for_fp32):
    return [finding for finding in findings if finding.hard_for_fp32 == hard_for_fp32]


def climb(measure_cases, setting, seed, generations, population):
    """All findings, the worst first. Each generation varies the worst so far."""
    choice, names = random.Random(f"{setting} {seed}"), trait_names(setting.bias, setting.tangents)
    findings = []
    for _ in range(generations):
        parents = [x for hard, count in _PARENTS.items() for x in of_kind(findings, hard)[:count]]
        cases = [
            _mutated(choice.choice(parents).case, choice, names)
            if parents and choice.random() > _NEWCOMERS
            else _new_case(choice, names)
            for _ in range(population)
        ]
        findings = sorted(findings + measure_cases(cases, setting), key=lambda finding: -finding.share)
    return findings
