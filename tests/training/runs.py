"""Tiny runs, and what they leave behind."""

import csv
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from PIL import Image

from fa_modules.training import train
from fa_modules.training.cli import main
from fa_modules.training.sampling import cli as sampling

ROOT = Path(__file__).parents[2]
SHORT = [
    "trainer=cpu",
    "trainer.max_steps=2",
    "trainer.log_every_n_steps=1",
    "optimizer.warmup_steps=2",
    "data.batch_size=4",
    "data.validation_size=4",
    "task.sample_rows=0",
]
UNET = ["model.widths=[8,16]", "model.head_dim=8"]
DIT = ["model=dit", "model.width=16", "model.depth=1", "model.heads=2"]
SAMPLES = ["task.sample_rows=1", "task.sampling_steps=2", "data.batch_size=10"]
ISOLATED = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run(folder, *overrides):
    return train([*SHORT, *overrides, f"output_dir='{folder}'"])


def probe(name, **arguments):
    """The override that adds a callback from probes.py."""
    settings = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+trainer.callbacks=[{{_target_:tests.training.probes.{name}{settings}}}]"


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def checkpoint(folder):
    return torch.load(max(folder.glob("checkpoints/*.ckpt")), weights_only=True)


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def losses(folder):
    return {int(row["step"]): row["train/loss"] for row in metrics(folder) if "train/loss" in row}


def assert_same_state(folder, other, atol=0.0):
    """The weights, their average and the optimiser's moments."""
    first, second = checkpoint(folder), checkpoint(other)
    assert first["global_step"] == second["global_step"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=atol)
    moments = [state["optimizer_states"][0]["state"] for state in (first, second)]
    torch.testing.assert_close(*moments, rtol=0, atol=atol)


def start(*arguments, cwd=ROOT, gpu=False, **environment):
    """Python in a process of its own, which talks over loopback only."""
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    settings = ISOLATED | {"PYTHONPATH": paths}
    if not gpu:
        settings["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | settings | environment
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


class Command:
    """`fa-train` in a process of its own, with as much of Popen's interface as `finish` needs.

    It is forked from a server that has imported the libraries once, which spares each process ten seconds.
    """

    def __init__(self, *arguments, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fa_modules.training.run", "fa_modules.training.diffusion"])
        self.output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        settings = ISOLATED | {"CUDA_VISIBLE_DEVICES": ""} | environment
        self.process = context.Process(target=_command, args=([*map(str, arguments)], settings, self.output.name))
        self.process.start()
        self.kill = self.process.kill

    def communicate(self, timeout):
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        with self.output:
            return self.output.read(), None


def _command(arguments, environment, output):
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # data workers start as they would from a shell
    sys.argv = ["fa-train", *arguments]
    main()


def finish(*processes, returncode=0):
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [returncode] * len(processes), "\n".join(outputs)
    return "\n".join(outputs)


def two_ranks(*arguments):
    """The processes of one node, as Lightning's launcher would start them."""
    node = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0", "WORLD_SIZE": "2"}
    return [Command(*arguments, **node, LOCAL_RANK=rank) for rank in "01"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def sample(source, output, *flags):
    """`fa-sample` in this process. Gives the pixels of each image in `output` but the grid, by file name."""
    sampling.main([str(source), "--output", str(output), "--steps", "2", "--device", "cpu", *map(str, flags)])
    paths = [path for path in sorted(output.glob("*.png")) if not path.name.startswith("grid")]
    return {path.name: torch.tensor(numpy.array(Image.open(path))).int() for path in paths}


def assert_same_pictures(first, second):
    """Another order of sums may round a value the other way."""
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=1)
