"""Forward and backward of a whole model by plain calls, stock and swapped."""

import copy
import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fa_modules
from fa_modules.bench import meters
from fa_modules.bench.architectures import ARCHITECTURES, Size
from fa_modules.bench.workers import attempt

# For each kind of inputs, how far the swapped model's gradients may lie from those of the stock one, which rounds too.
TOLERANCES = {"bf16": 0.2, "fp32": 0.03}
ROUNDS, ROUND_MS = 11, 40.0  # many and short, so that the median passes over the host's pauses


class _Pair:
    """A model and its swapped twin, on the same weights."""

    def __init__(self, device: torch.device, name: str, size: Size, inputs: str, backend: str) -> None:
        torch.manual_seed(0)
        with device:
            self.stock, self.arguments = ARCHITECTURES[name].build(size)
        self.stock.to(device).eval()  # no dropout, so that gradients can be compared
        self.swapped = copy.deepcopy(self.stock, {id(weight): weight for weight in self.stock.parameters()})
        report = fa_modules.swap_attention(self.swapped, backend=backend)
        if report.skipped or not report.swapped:
            raise RuntimeError(f"not every layer was swapped: {report}")
        self.device, self.autocast = device, inputs == "bf16"
        self.weights = list(self.stock.parameters())
        self.grad_out: Tensor | None = None

    def step(self, model: nn.Module) -> list[Tensor]:
        with meters.tf32(True):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                out = model(**self.arguments)[0]
            if self.grad_out is None:
                self.grad_out = torch.randn_like(out)
            gradients = torch.autograd.grad(out, self.weights, self.grad_out, allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    def try_stock(self, device: torch.device) -> dict[str, Any]:
        self.step(self.stock)
        meters.synchronize(device)
        return {}


def compile_kernels(device: torch.device, name: str, size: Size, inputs: str, backend: str) -> dict[str, Any]:
    pair = _Pair(device, name, size, inputs, backend)
    if "failure" in (stock := attempt(pair.try_stock, device)):
        return stock | {"failure": f"the stock model: {stock['failure']}", "role": "stock"}
    pair.step(pair.swapped)
    return {}


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm(tensors)


def measure(device: torch.device, name: str, size: Size, inputs: str, backend: str) -> dict[str, Any]:
    pair = _Pair(device, name, size, inputs, backend)
    expected, actual = pair.step(pair.stock), pair.step(pair.swapped)
    differences = [ours - stock for ours, stock in zip(actual, expected, strict=True)]
    difference = (_norm(differences) / _norm(expected)).nan_to_num(torch.inf).item()
    del expected, actual, differences
    if difference > TOLERANCES[inputs]:
        return {"difference": difference, "failure": f"wrong results: gradients {difference:.1e} from stock"}

    steps = {"stock_": partial(pair.step, pair.stock), "": partial(pair.step, pair.swapped)}
    result: dict[str, Any] = {f"{who}peak_mib": meters.peak_mib(step, device) for who, step in steps.items()}
    rounds = ROUNDS if device.type == "cuda" else 1
    repeats = max(1, round(ROUND_MS / meters.wall_ms(steps[""], device))) if device.type == "cuda" else 1
    # In turns, so that a drift in the clocks of the card or the host meets both alike.
    times = [{who: meters.wall_ms(step, device, repeats) for who, step in steps.items()} for _ in range(rounds)]
    result |= {f"{who}ms": statistics.median(turn[who] for turn in times) for who in steps}
    return result | {"difference": difference}
