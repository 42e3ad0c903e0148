"""Lightning callbacks that watch a run, or sabotage it. They are named in overrides, so they work in any process."""

import multiprocessing
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import torch
from lightning import Callback


class Recorder(Callback):
    """Leaves rank-N.pt: each batch's images, the network's inputs, a dropout mask, and the final weights."""

    def on_train_start(self, trainer, task):
        self.seen = {"images": [], "noisy": [], "timesteps": [], "dropout": []}
        task.network.register_forward_pre_hook(self.note)

    def note(self, network, inputs):
        self.seen["noisy"].append(inputs[0])
        self.seen["timesteps"].append(inputs[1])
        with torch.random.fork_rng([]):
            self.seen["dropout"].append(torch.dropout(torch.ones(64), 0.5, train=True))

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        self.seen["images"].append(batch[0])

    def on_train_end(self, trainer, task):
        weights = task.state_dict()
        self.seen["held"] = sum(getattr(weight, "to_local", weight.detach)().numel() for weight in weights.values())
        self.seen["weights"] = {key: value for key, value in weights.items() if type(value) is torch.Tensor}
        folder = Path(trainer.default_root_dir)
        torch.save(self.seen, folder / f"rank-{trainer.global_rank}.pt")


class Poison(Callback):
    """Puts NaN into the last rank's batch, or into its gradient, at one step."""

    def __init__(self, step, what):
        self.step, self.what = step, what

    def is_due(self, trainer, what):
        return (self.step, self.what, trainer.world_size) == (trainer.global_step + 1, what, trainer.global_rank + 1)

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        if self.is_due(trainer, "batch"):
            batch[0].fill_(torch.nan)

    def on_after_backward(self, trainer, task):
        if self.is_due(trainer, "gradient"):
            next(task.parameters()).grad.fill_(torch.nan)


class KillDuringSave(Callback):
    """kill -9 with half of a checkpoint written."""

    def __init__(self, step):
        self.step = step

    def on_save_checkpoint(self, trainer, task, checkpoint):
        save = torch.save

        def save_half(value, file):
            save(value, file)
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        if trainer.global_step == self.step:
            torch.save = save_half


class KillDuringSampling(Callback):
    """kill -9 between a step's save and its picture."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, task, *_):
        if trainer.global_step == self.step:
            task.preview = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


class FillDisk(Callback):
    """From this step on, the system refuses to let any file grow past `room` bytes."""

    def __init__(self, step, room=20_000):
        self.step, self.room = step, room

    def on_train_batch_end(self, trainer, task, *_):
        if trainer.global_step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, self.room))


class Linger(Callback):
    """Leaves the file `lingering` in the run's folder before this step, and waits to be killed."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step + 1 == self.step:
            Path(trainer.default_root_dir, "lingering").touch()
            time.sleep(900)


class Stop(Callback):
    """Asks once, after the first batch, as a time limit or early stopping may."""

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 0


class Terminate(Callback):
    """Signals the last rank and its data workers, in the first batch of a step."""

    def __init__(self, step, by="SIGTERM", times=1):
        self.step, self.number, self.times = step, signal.Signals[by], times

    def on_after_backward(self, trainer, task):
        if (trainer.global_step + 1, trainer.global_rank + 1) == (self.step, trainer.world_size):
            self.step = None
            for worker in multiprocessing.active_children():
                if worker.pid not in self.others:
                    kill = f"kill -{self.number.value} {worker.pid}"
                    subprocess.run(["sh", "-c", kill], check=True)  # a worker obeys its parent
            for _ in range(self.times):
                signal.raise_signal(self.number)

    def setup(self, trainer, task, stage):
        self.others = {process.pid for process in multiprocessing.active_children()}
