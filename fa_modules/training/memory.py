"""Refuses a batch that cannot fit before it is built, and explains the allocator's error when one still doesn't."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fa_modules.training.batches import Batches
from fa_modules.training.errors import InputError, is_out_of_memory
from fa_modules.training.task import Task

SMALL_BATCH_BYTES = 2**20  # not worth two extra forward passes
COMPILE_SAVING = 3  # torch.compile recomputes cheap operations, so it may keep this many times less
GIB = 2**30


def check_batch_fits(task: Task, batches: Batches, config: dict[str, Any]) -> None:
    """Measures what one more example keeps for the backward pass. That is a lower bound on what it needs."""
    device, size, first = task.device, batches.batch_size, batches.training_indices[:1]
    available = _capacity(device)
    needed = size * _bytes_in(batches.collate(first))
    if SMALL_BATCH_BYTES < needed < available and size > 3:
        # The difference leaves out the weights. Two examples are the fewest that batch norm takes.
        two, three = (_saved_bytes(task, move_data_to_device(batches.collate(first * n), device)) for n in (2, 3))
        needed = size * (three - two) // (COMPILE_SAVING if config["compile"] else 1)
    if needed > available:
        raise InputError(
            f"data.batch_size: a batch of {size:,} needs at least {needed / GIB:,.0f} GiB, "
            f"and the {device.type} has {available / GIB:,.0f} GiB. {_advice(config)}"
        )


@contextmanager
def reporting_lack_of_memory(config: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory. {_advice(config)}, or choose a smaller model") from error


class OutOfMemoryError(torch.OutOfMemoryError):
    """PyTorch's error, so that a caller who catches that one to try a smaller batch still does."""


def _advice(config: dict[str, Any]) -> str:
    data = config["data"]
    sizes = [f"data.{key}={data[key]}" for key in ("batch_size", "image_size", "max_residues") if key in data]
    return f"Lower {' or '.join(sizes)} (trainer.accumulate_grad_batches makes up for a smaller batch)"


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _bytes_in(batch: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(batch, Tensor, lambda tensor: sizes.append(tensor.nbytes), allow_frozen=True)
    return sum(sizes)


def _saved_bytes(task: Task, batch: Any) -> int:
    """The tensors are counted and dropped, so the measurement itself needs little memory."""
    seen, total = WeakIdKeyDictionary(), 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
            seen[storage] = True
            total += storage.nbytes()

    with task.rehearsing(), torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
        task.loss(task.network, batch)
    return total
