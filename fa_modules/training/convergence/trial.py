"""One run of the experiment: the trainer's task, data and optimiser in a bare loop that also measures gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fa_modules.training.attention import Attention
from fa_modules.training.batches import Batches, BatchStream
from fa_modules.training.building import build_task
from fa_modules.training.config import checked, compose
from fa_modules.training.convergence.report import FORMAT_VERSION, MODELS
from fa_modules.training.seeding import reseed, seeded
from fa_modules.training.task import Task

# The loss is a mean over 160 × 28 × 28 values, about as many as in a Stable Diffusion batch of 8 × 4 × 64 × 64.
# That count is what makes gradients small.
DATA = ("data=fashion_mnist", "data.batch_size=160", "data.validation_size=640")
TRAINING = (
    "task.target=noise",
    "trainer.max_steps=400",
    "optimizer.decay_steps=${trainer.max_steps}",
    "evaluation.every_n_steps=80",
    "ema.decay=null",
)


def run_trial(mode: str, seed: int, overrides: Sequence[str], model: str = "unet") -> Iterator[dict[str, Any]]:
    """Yields the result so far after each measurement."""
    settings = [*DATA, *MODELS[model], *TRAINING, *overrides]
    config = checked(compose([*settings, f"seed={seed}"]))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    exact = _in_float64(build_task(config, Attention("sdpa"))[0].network.to(device))
    task, batches = build_task(config, _attention_of(mode))
    network = task.to(device).network
    if mode == "plain-fp16":
        network.forward = _PlainCast()(network.forward)  # type: ignore[method-assign]

    optimizer, stream = task.configure_optimizers(), BatchStream(batches)
    points: list[dict[str, float]] = []
    steps, every = config["trainer"]["max_steps"], config["evaluation"]["every_n_steps"]
    for step in range(1, steps + 1):
        batch = move_data_to_device(stream[step - 1], device)
        reseed(device, seed, "step", step)
        task.loss(network, batch)["loss"].backward()
        nn.utils.clip_grad_norm_(network.parameters(), config["trainer"]["gradient_clip_val"])
        task.optimizer_settings.prepare(optimizer, step - 1)
        optimizer.step()
        optimizer.zero_grad()
        if step % every == 0 or step == steps:
            point = {"validation_loss": _validate(task, batches, device), **_gradient_error(task, exact, batch, device)}
            points.append({"step": step, **{name: float(f"{value:.6g}") for name, value in point.items()}})
            yield {
                "format_version": FORMAT_VERSION,
                "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
                "torch": torch.__version__,
                "settings": [setting for setting in settings if not setting.startswith("data.root=")],
                "examples": len(batches.training_indices),
                "runs": [{"mode": mode, "seed": seed, "points": points}],
            }


def _layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "to_q")]


def _attention_of(mode: str) -> Attention:
    """Never the fallback, which would measure PyTorch."""
    others = {"reference": Attention("reference"), "plain-fp16": Attention("sdpa")}
    return others.get(mode) or Attention("flash", precision=mode)


def _in_float64(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):  # embeddings of the time and the text arrive in fp32
            layer.register_forward_pre_hook(lambda _layer, inputs: inputs[0].double())
    return network.type(torch.float64)


class _PlainCast(TorchFunctionMode, ContextDecorator):
    """What people write by hand: q.half(), k.half(), v.half(), and out.float()."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        return function(*(x.half() for x in args[:3]), *args[3:], **kwargs or {}).float()


@torch.no_grad()
def _validate(task: Task, batches: Batches, device: torch.device) -> float:
    with seeded(device, "evaluation"):
        total = sum(
            task.loss(task.network, move_data_to_device(batch, device))["loss"].item() * size
            for batch, size in batches.validation()
        )
    return total / len(batches.validation_indices)


def _gradient_error(task: Task, exact: nn.Module, batch: Any, device: torch.device) -> dict[str, float]:
    """The error of all `to_q` weight gradients against a float64 copy, and the size of what reaches attention."""
    exact.load_state_dict(task.network.state_dict())
    sizes: list[Tensor] = []

    def note_size(_module: nn.Module, inputs: tuple[Tensor]) -> None:
        inputs[0].register_hook(lambda gradient: sizes.append(gradient.square().mean().sqrt()))

    def gradient(network: nn.Module, call: Callable[..., Any]) -> Tensor:
        with seeded(device, "gradient"), _without_tf32():
            loss = task.loss(call, batch)["loss"]  # type: ignore[arg-type]
            parts = torch.autograd.grad(loss, [layer.to_q.weight for layer in _layers(network)])
        return torch.cat([part.flatten() for part in parts])

    hooks = [layer.to_out[0].register_forward_pre_hook(note_size) for layer in _layers(exact)]
    expected = gradient(exact, lambda noisy, *rest, **options: exact(noisy.double(), *rest, **options))
    for hook in hooks:
        hook.remove()
    error = (gradient(task.network, task.network) - expected).norm() / expected.norm()
    return {"gradient_error": error.item(), "incoming_gradient": torch.stack(sizes).median().item()}


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Convolutions use TF32 by default, and its rounding would hide that of attention."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
