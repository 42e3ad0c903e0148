"""The processes in which jobs run.

A job is measured by the process that prepared it, so nothing is traced or loaded twice. A job that crashes or hangs
costs its own result and its process, never the run.
"""

import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

Result = dict[str, Any]
Task = Callable[[torch.device], Result]


def attempt(task: Task, device: torch.device) -> Result:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a backend that refuses a shape warns at length before it raises
            return task(device)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        return {"failure": f"{type(error).__name__}: {reason}", "traceback": traceback.format_exc()[-3000:]}


def _probe(device: torch.device) -> Result:
    """Raises if an illegal access or a failed graph capture has spoilt this process."""
    torch.rand(1, device=device).item()
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # one for each stream that a graph was captured on
        torch.cuda.empty_cache()  # leave the memory to the others
    return {}


def _serve(connection: Connection, device: torch.device) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    while True:
        result = attempt(connection.recv(), device)
        connection.send((result, "failure" not in attempt(_probe, device)))


class Worker:
    def __init__(self, device: torch.device, timeout: float) -> None:
        self.device, self.timeout = device, timeout
        self.restarts = 0
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, self.device), daemon=True)
        self.process.start()
        other_end.close()

    def run(self, task: Task) -> Result:
        try:
            self.connection.send(task)
            if self.connection.poll(self.timeout):
                result, healthy = self.connection.recv()
            else:
                result, healthy = {"failure": f"no result within {self.timeout:g} s"}, False
        except (EOFError, OSError):
            result, healthy = {"failure": "its process died"}, False
        if not healthy:
            self.stop()
            self.process.join()
            self._start()
            self.restarts += 1
        return result

    def stop(self) -> None:
        self.process.kill()


class InProcess:
    """Takes a worker's place, for debuggers and profilers."""

    restarts = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run(self, task: Task) -> Result:
        return attempt(task, self.device)

    def stop(self) -> None:
        """There is no process to end."""
