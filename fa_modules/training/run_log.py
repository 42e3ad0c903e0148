"""A run's messages go to the console as they arise, and to train.log."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from lightning.pytorch.utilities import rank_zero_only

_LOGGER = logging.getLogger("fa_modules.training")


class RunLog(logging.Handler):
    """Holds the messages back until `open`, since a run reads its data before it may write to its folder."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[str] = []
        self._file: TextIO | None = None

    def open(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._file.writelines(self._waiting)

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        if self._file is None:
            self._waiting.append(line)
            return
        with suppress(OSError):  # on a full disk the next save stops the run, and says why
            self._file.write(line)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        super().close()


def quieten_other_ranks() -> None:
    """Rank 0 reports, and the others only warn. Lightning knows the rank for certain once a Trainer exists."""
    _LOGGER.setLevel(logging.INFO if rank_zero_only.rank == 0 else logging.WARNING)  # type: ignore[attr-defined]


@contextmanager
def run_log() -> Iterator[RunLog]:
    handler, level = RunLog(), _LOGGER.level
    _LOGGER.addHandler(handler)
    quieten_other_ranks()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers")  # most data sets here sit in memory
            warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and PyTorch
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")  # Lightning builds DDP on another
            yield handler
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        handler.close()
