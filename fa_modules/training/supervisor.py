"""What happens between steps: progress, validation, samples and checkpoints."""

import logging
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
from fa_modules.training.errors import DiskFullError, NonFiniteError, require_int
from fa_modules.training.files import replacing, why_disk_full
from fa_modules.training.metrics import Meter, logged_at
from fa_modules.training.run_folder import how_to_resume, last_good_checkpoint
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
    max_steps: int
    log_every: int
    evaluate_every: int | None
    save_every: int | None
    keep: int | None

    def __post_init__(self) -> None:
        require_int("evaluation.every_n_steps", self.evaluate_every, optional=True)
        require_int("checkpoint.every_n_steps", self.save_every, optional=True)
        require_int("checkpoint.keep", self.keep, optional=True)
        self.pruner = checkpoints.Pruner(self.output_dir, self.keep)
        self.stopping = False
        self.training_metrics: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        """A step is saved before its row of metrics is written, so the checkpoint carries that row."""
        return {"training_metrics": self.training_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.training_metrics = state_dict["training_metrics"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run whose time is used up must still reach on_train_start.
        self.stopping, trainer.should_stop = trainer.should_stop, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step, self.termination = trainer.global_step, Termination(trainer)
        last = self.stopping or self.step >= self.max_steps
        self._complete_saved_step(trainer, last)
        self.meter, trainer.should_stop = Meter(trainer, self.batches.batch_size), last

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self.meter.add(outputs)
        self.stopping |= trainer.should_stop
        step_finished, self.step = trainer.global_step > self.step, trainer.global_step
        trainer.should_stop = self.stopping and step_finished  # never with half of a step's gradient accumulated
        if not step_finished:
            return

        last = self.stopping or self.step == self.max_steps
        stop_signal = None if last else self.termination.requested()
        evaluate = last or self._due(self.evaluate_every)
        save = last or stop_signal or self._due(self.save_every)
        if not (evaluate or save or self.step == 1 or self._due(self.log_every)):
            return
        try:
            self.training_metrics = self.meter.read()
            if save:
                self._save(trainer)
        except NonFiniteError as error:
            raise NonFiniteError(f"{error}. {last_good_checkpoint(self.output_dir)}") from None
        self._report(trainer, self.training_metrics | (self._evaluate(trainer) if evaluate else {}))
        self.meter.restart()
        if stop_signal:  # with status 1, since a scheduler would take 0 for a finished run
            raise SystemExit(
                f"Training was stopped by {stop_signal.name}, and step {self.step} is saved. "
                f"Repeat {how_to_resume(self.output_dir)}"
            )

    def _due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    def _complete_saved_step(self, trainer: Trainer, last: bool) -> None:
        """Make the samples and the row of metrics that a kill just after the save has left out."""
        lacking = self._lacking() if trainer.is_global_zero else (False, False)
        lacks_row, lacks_evaluation = trainer.strategy.broadcast(lacking)
        metrics = dict(self.training_metrics) if lacks_row else {}
        if lacks_evaluation and (last or self._due(self.evaluate_every)):
            metrics |= self._evaluate(trainer)
        if metrics:
            self._report(trainer, metrics)

    def _lacking(self) -> tuple[bool, bool]:
        """Whether the folder lacks this step's row, and its evaluation."""
        logged = logged_at(self.output_dir / "metrics.csv", self.step)
        if logged is None or not checkpoints.path_for(self.output_dir, self.step).exists():
            return False, False
        if "train/loss" not in logged and self.training_metrics:  # the row is written last
            return True, True
        return False, "validation/loss" not in logged and not self._picture_path().exists()

    @torch.no_grad()
    def _save(self, trainer: Trainer) -> None:
        # A finite loss can have a non-finite gradient, which only the next step's loss would show.
        finite = torch.stack([part.isfinite().all() for part in local_parts(self.task.parameters())]).all()
        if not trainer.strategy.reduce_boolean_decision(bool(finite)):
            raise NonFiniteError(f"the weights became non-finite at step {self.step}")
        disk_full = None
        try:
            trainer.save_checkpoint(checkpoints.path_for(self.output_dir, self.step), weights_only=False)
        except Exception as error:
            if not (disk_full := why_disk_full(error)):
                raise
            trainer.strategy.barrier()  # the other ranks wait for rank 0 at the end of save_checkpoint
        if disk_full := trainer.strategy.broadcast(disk_full):
            raise DiskFullError(disk_full)
        if trainer.is_global_zero:
            self.pruner.prune()

    @torch.no_grad()
    def _evaluate(self, trainer: Trainer) -> dict[str, float]:
        """Every rank does all of it, since a sharded network needs them all. The noise is the same each time."""
        task, network = self.task, self.task.averaged_network
        metrics: dict[str, float] = defaultdict(float)
        modes = {module: module.training for module in network.modules()}
        network.eval()
        with seeded(task.device, "evaluation"), trainer.precision_plugin.forward_context():
            for batch, size in self.batches.validation():
                for name, value in task.loss(network, trainer.strategy.batch_to_device(batch)).items():
                    metrics[f"validation/{name}"] += value.item() * size / len(self.batches.validation_indices)
            picture = task.preview(network, self.batches.batch_size)
        for module, training in modes.items():  # a model may keep a frozen part in evaluation mode
            module.training = training
        if picture is not None and trainer.is_global_zero:
            self._show(trainer, picture)
        return metrics

    def _picture_path(self) -> Path:
        return self.output_dir / "samples" / f"step-{self.step:07d}.png"

    def _show(self, trainer: Trainer, picture: Image.Image) -> None:
        for path in (self.output_dir / "samples.png", self._picture_path()):
            with replacing(path) as file:
                picture.save(file, "PNG")
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image("samples", numpy.array(picture), self.step, dataformats="HWC")

    def _report(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, self.step)
        parts = [f"step {self.step}/{self.max_steps}"]
        parts += [f"{name} {value:.4g}" for name, value in metrics.items() if "/" in name]
        if "step_ms" in metrics:
            parts += [f"{metrics['examples_per_s']:.1f} examples/s", f"{metrics['peak_memory_mib']:.0f} MiB"]
            if 1 < self.step < self.max_steps:  # the first step's time is mostly start-up
                parts.append(f"{timedelta(seconds=(self.max_steps - self.step) * metrics['step_ms'] // 1000)} left")
        log.info("  ".join(parts))
