"""Averages of the training metrics, and the CSV file that keeps them."""

import csv
import io
import itertools
import logging
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from fa_modules.training.errors import NonFiniteError
from fa_modules.training.files import replacing

_UNREADABLE = (KeyError, TypeError, ValueError, csv.Error)

log = logging.getLogger(__name__)


class Meter:
    """Gathers the batches since the last reading. Values stay on the device, so that no step waits for it."""

    def __init__(self, trainer: Trainer, batch_size: int) -> None:
        self.trainer, self.batch_size = trainer, batch_size
        if trainer.strategy.root_device.type == "cuda":  # an earlier job of a sweep has left its peak
            torch.cuda.reset_peak_memory_stats(trainer.strategy.root_device)
        self.restart()

    def restart(self) -> None:
        self.batches: list[dict[str, Tensor]] = []
        self.first_step, self.started = self.trainer.global_step + 1, time.perf_counter()

    def add(self, outputs: Mapping[str, Tensor]) -> None:
        self.batches.append({name: value.detach().float() for name, value in outputs.items()})

    def read(self) -> dict[str, float]:
        """Means over the batches and ranks. Raises on every rank if any of them met a non-finite loss."""
        trainer, parts = self.trainer, self.trainer.accumulate_grad_batches
        series = {
            name: trainer.strategy.reduce(torch.stack([batch[name] for batch in self.batches]), reduce_op="mean").cpu()
            for name in self.batches[0]
        }
        seconds = time.perf_counter() - self.started
        series["loss"] = series["loss"] * parts  # Lightning hands it over divided
        for index, loss in enumerate(series["loss"]):
            if not loss.isfinite():
                raise NonFiniteError(f"the loss became {loss.item()} at step {self.first_step + index // parts}")
        return {
            **{f"train/{name}": values.mean().item() for name, values in series.items()},
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
            "step_ms": 1000 * seconds * parts / len(self.batches),
            "examples_per_s": len(self.batches) * self.batch_size * trainer.world_size / seconds,
            "peak_memory_mib": _peak_memory(trainer.strategy.root_device) / 2**20,
        }


def _peak_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return float("nan")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def logged_at(path: Path, step: int) -> set[str] | None:
    """The columns that have a value at `step` in a metrics.csv, or None if another program has rewritten it."""
    try:
        rows = [row for row in _rows(_text(path)) if int(row["step"]) == step]
    except _UNREADABLE:
        return None
    return {name for row in rows for name, value in row.items() if value}


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig") if path.exists() else ""


def _rows(text: str) -> csv.DictReader:
    lines = text.split("\n")
    return csv.DictReader(lines if "," in lines[-1] else lines[:-1])  # a killed run may have left half a step


class CsvLog(Logger):
    """Unlike Lightning's CSV logger, this one keeps the rows up to the step that a run resumes from."""

    name = "csv"
    version = None

    def __init__(self, path: Path, steps_done: int) -> None:
        super().__init__()
        self.path, self.steps_done = path, steps_done
        self.columns: list[str] = []

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **{name: f"{float(value):.7g}" for name, value in metrics.items()}}
        if not row.keys() <= set(self.columns):
            self._rewrite(list(row))
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns).writerow(row)

    def _rewrite(self, new_columns: list[str]) -> None:
        try:
            table = self._table(_text(self.path), new_columns)
        except _UNREADABLE:  # a spreadsheet program has saved it in its own way
            names = (self.path.with_suffix(f".{number}.csv") for number in itertools.count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            log.warning(f"{self.path} is no longer as it was written. Its rows are kept in {aside.name}.")
            table = self._table("", new_columns)
        with replacing(self.path) as file:
            file.write(table.encode())

    def _table(self, text: str, new_columns: list[str]) -> str:
        reader = _rows(text)
        rows = [row for row in reader if self.columns or 0 < int(row["step"]) <= self.steps_done]
        columns = list(dict.fromkeys([*(reader.fieldnames or []), *new_columns]))
        table = io.StringIO()
        writer = csv.DictWriter(table, columns)
        writer.writeheader()
        writer.writerows(rows)
        self.columns = columns
        return table.getvalue()
