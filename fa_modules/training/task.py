"""What all tasks share: seeding, the optimiser and the moving average of the weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
from PIL import Image
from torch import Tensor, nn

from fa_modules.integrations.report import AttentionUsage
from fa_modules.training.errors import InputError, require_number
from fa_modules.training.lora import Lora, copy_sharing_frozen
from fa_modules.training.optimizer import Optimizer
from fa_modules.training.seeding import reseed, seeded
from fa_modules.training.sharding import ShardedStrategy, local_parts


class Task(lightning.LightningModule):
    """A subclass defines `loss`, and draws its random numbers from PyTorch's global generators."""

    default_lr = 2e-3
    data_class: type | None = None  # what the user's own Dataset is turned into
    has_lora_pipeline = False  # whether the export's pipeline has load_lora_weights

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.ema: nn.Module | None = None
        self.lora: Lora | None = None

    def loss(self, network: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The scalar to minimise under "loss", and any other scalars to log."""
        raise NotImplementedError

    def objective(self) -> dict[str, str]:
        """What the network learns to predict, wherever that was set. A checkpoint resumes only under the same."""
        return {} if self.lora is None else {"frozen weights": self.lora.base_checksum}

    def data_record(self) -> dict[str, Any] | None:
        """What sampling needs to know of the data, if the task can sample."""
        return None

    def try_out(self, batch: Any) -> AttentionUsage | None:
        """For the user's own network: raise an InputError if it cannot take `batch`, else say where attention ran."""
        return None

    def preview(self, network: nn.Module, batch_size: int) -> Image.Image | None:
        """A picture of what `network` has learnt, if the task has one. Every rank calls this."""
        return None

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Create `folder` with the network for use outside the trainer, if the task offers that."""

    def adapt(self, lora: Lora) -> None:
        self.lora, self.strict_loading = lora, False

    def without_frozen(self, state: dict[str, Any]) -> dict[str, Any]:
        """The part of this task's state dict that a checkpoint holds."""
        frozen = set() if self.lora is None else self.lora.frozen_names
        return {key: value for key, value in state.items() if key.partition(".")[2] not in frozen}

    def configure(
        self, *, seed: int, optimizer: Optimizer, ema_decay: float | None, gradient_checkpointing: bool, compile: bool
    ) -> None:
        require_number("ema.decay", ema_decay, below=1, optional=True)
        self.seed, self.optimizer_settings, self.ema_decay, self.compiled = seed, optimizer, ema_decay, compile
        if ema_decay is not None:
            duplicate = copy.deepcopy if self.lora is None else copy_sharing_frozen
            self.ema = duplicate(self.network).requires_grad_(False)
        if gradient_checkpointing:
            enable = getattr(self.network, "enable_gradient_checkpointing", None)
            if enable is None:
                raise InputError(f"gradient_checkpointing: {type(self.network).__name__} does not offer it")
            enable()

    @property
    def averaged_network(self) -> nn.Module:
        return self.network if self.ema is None else self.ema

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For forward passes before training, which must leave random numbers and running statistics as they were."""
        before = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        with seeded(self.device, "rehearsal"):
            yield
        for buffer, value in before:
            buffer.detach().copy_(value)

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ShardedStrategy):
            for network in {self.network: None, self.averaged_network: None}:
                self.trainer.strategy.shard(network)
        if self.compiled:
            self.network.compile()  # in place, which keeps the state dict's keys

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.lora is not None:
            checkpoint["state_dict"] = self.without_frozen(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning steps when its count of batches is a multiple of the accumulation, which may have changed.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        missing = -progress["current"]["ready"] % self.trainer.accumulate_grad_batches
        for scope in ("current", "total"):
            progress[scope] = {stage: count + missing for stage, count in progress[scope].items()}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_settings.build(self.network.parameters())

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        part = batch_idx % self.trainer.accumulate_grad_batches
        reseed(self.device, self.seed, "step", self.global_rank, self.global_step, part)
        return self.loss(self.network, batch)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        steps_done = self.global_step
        self.optimizer_settings.prepare(self.trainer.optimizers[0], steps_done)
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None and self.ema_decay is not None:
            # A young average forgets faster, or it would hold on to the random initial weights.
            _average_into(self.ema, self.network, min(self.ema_decay, (1 + steps_done) / (10 + steps_done)))


@torch.no_grad()
def _average_into(average: nn.Module, network: nn.Module, decay: float) -> None:
    pairs = [pair for pair in zip(average.parameters(), network.parameters(), strict=True) if pair[1].requires_grad]
    averages, weights = map(local_parts, zip(*pairs, strict=True))
    torch._foreach_lerp_(averages, weights, 1 - decay)
    for kept, current in zip(average.buffers(), network.buffers(), strict=True):
        kept.copy_(current)
