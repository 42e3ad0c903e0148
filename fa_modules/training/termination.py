"""Requests to stop: Ctrl-C and the signals of schedulers, to any or all of a job's processes at any moment."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress

from lightning import Trainer

# SLURM's --signal and LSF warn of a time limit with SIGUSR1 or SIGUSR2, a CPU limit with SIGXCPU, and a closed
# terminal sends SIGHUP. Each kills a process that has no handler. Windows has none of them.
WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGHUP") if hasattr(signal, name)]


class Termination:
    """Replaces handlers that stop without a save, until Lightning restores the originals after `fit`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.received = trainer, 0
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGTERM, self._receive)
        for number in WARNINGS:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup and submitit have their own plans
                signal.signal(number, self._receive)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore it
            signal.signal(signal.SIGINT, self._interrupt)

    def _receive(self, number: int, _frame: object) -> None:
        self.received = number

    def _interrupt(self, number: int, _frame: object) -> None:
        self.received = number
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.trainer.is_global_zero:  # not by logging, which the signal may have interrupted
            with suppress(OSError):  # the same Ctrl-C has ended the `tee` that the output is piped to
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")

    def requested(self) -> signal.Signals | None:
        """The signal that any rank has had. All of them must ask at the same point."""
        strategy = self.trainer.strategy
        if not strategy.reduce_boolean_decision(bool(self.received), all=False):
            return None
        numbers = (signal.SIGTERM, *WARNINGS)
        seen = [number for number in numbers if strategy.reduce_boolean_decision(self.received == number, all=False)]
        return seen[0] if seen else signal.SIGINT


def shield_worker(worker_id: int) -> None:
    """Let only its parent stop a data worker, since the step before the last save still needs batches."""
    for number in (signal.SIGINT, *WARNINGS):
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
