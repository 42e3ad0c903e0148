"""What happens between steps: progress, validation, samples and checkpoints."""

import logging
import shlex
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image

from fa_modules.training import checkpoints
from fa_modules.training.batches import Batches
from fa_modules.training.errors import NonFiniteError, require_int
from fa_modules.training.files import replacing
from fa_modules.training.metrics import Meter
from fa_modules.training.seeding import seeded
from fa_modules.training.sharding import local_parts
from fa_modules.training.task import Task
from fa_modules.training.termination import Termination

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Supervisor(Checkpoint):
    """Lightning calls a `Checkpoint` after all other callbacks, so this one sees their requests to stop."""

    task: Task
    batches: Batches
    output_dir: Path
    log_every: int
    evaluate_every: int | None
    save_every: int | None
    keep: int | None

    def __post_init__(self) -> None:
        require_int("evaluation.every_n_steps", self.evaluate_every, optional=True)
        require_int("checkpoint.every_n_steps", self.save_every, optional=True)
        require_int("checkpoint.keep", self.keep, optional=True)
        self.stopping = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.meter, self.step = Meter(trainer, self.batches.batch_size), trainer.global_step
        self.termination = Termination(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.meter.add(outputs)
        self.stopping |= trainer.should_stop
        step_finished, self.step = trainer.global_step > self.step, trainer.global_step
        trainer.should_stop = self.stopping and step_finished  # never with half of a step's gradient accumulated
        if not step_finished:
            return

        last = self.stopping or self.step == trainer.max_steps
        stop_signal = None if last else self.termination.requested()
        evaluate = last or self._due(self.evaluate_every)
        save = last or stop_signal or self._due(self.save_every)
        if not (evaluate or save or self.step == 1 or self._due(self.log_every)):
            return
        try:
            metrics = self.meter.read()
            if save:
                self._save(trainer)
        except NonFiniteError as error:
            saved = checkpoints.saved_in(self.output_dir)
            advice = f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint was written"
            raise NonFiniteError(f"{error}. {advice}") from None
        if evaluate:
            metrics |= self._evaluate(trainer)
        self._report(trainer, metrics)
        self.meter.restart()
        if stop_signal:  # with status 1, since a scheduler would take 0 for a finished run
            raise SystemExit(
                f"Training was stopped by {stop_signal.name}, and step {self.step} is saved. "
                f"Repeat the command with ckpt_path=last output_dir={shlex.quote(str(self.output_dir))}"
            )

    def _due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    @torch.no_grad()
    def _save(self, trainer: Trainer) -> None:
        # A finite loss can have a non-finite gradient, which only the next step's loss would show.
        finite = torch.stack([part.isfinite().all() for part in local_parts(self.task.parameters())]).all()
        if not trainer.strategy.reduce_boolean_decision(bool(finite)):
            raise NonFiniteError(f"the weights became non-finite at step {self.step}")
        trainer.save_checkpoint(checkpoints.path_for(self.output_dir, self.step), weights_only=False)
        if trainer.is_global_zero:
            checkpoints.prune(self.output_dir, self.keep)

    @torch.no_grad()
    def _evaluate(self, trainer: Trainer) -> dict[str, float]:
        """Every rank does all of it, since a sharded network needs them all. The noise is the same each time."""
        task, network = self.task, self.task.averaged_network
        metrics: dict[str, float] = defaultdict(float)
        network.eval()
        with seeded(task.device, "evaluation"), trainer.precision_plugin.forward_context():
            for batch, size in self.batches.validation():
                for name, value in task.loss(network, trainer.strategy.batch_to_device(batch)).items():
                    metrics[f"validation/{name}"] += value.item() * size / len(self.batches.validation_indices)
            picture = task.preview(network, self.batches.batch_size)
        network.train()
        if picture is not None and trainer.is_global_zero:
            self._show(trainer, picture)
        return metrics

    def _show(self, trainer: Trainer, picture: Image.Image) -> None:
        for path in (self.output_dir / "samples" / f"step-{self.step:07d}.png", self.output_dir / "samples.png"):
            with replacing(path) as file:
                picture.save(file, "PNG")
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image("samples", numpy.array(picture), self.step, dataformats="HWC")

    def _report(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, self.step)
        parts = [f"step {self.step}/{trainer.max_steps}"]
        parts += [f"{name} {value:.4g}" for name, value in metrics.items() if "/" in name]
        parts += [f"{metrics['examples_per_s']:.1f} examples/s", f"{metrics['peak_memory_mib']:.0f} MiB"]
        if 1 < self.step < trainer.max_steps:  # the first step's time is mostly start-up
            parts.append(f"{timedelta(seconds=(trainer.max_steps - self.step) * metrics['step_ms'] // 1000)} left")
        log.info("  ".join(parts))
