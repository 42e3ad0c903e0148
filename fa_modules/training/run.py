"""From a config to a finished run."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import hydra
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from omegaconf import DictConfig, OmegaConf

from fa_modules.training import checkpoints, exports, memory, resuming, run_folder
from fa_modules.training.attention import Attention
from fa_modules.training.audit_callback import AuditCallback
from fa_modules.training.batches import Batches
from fa_modules.training.building import build_task, call
from fa_modules.training.config import checked, compose, inherits
from fa_modules.training.errors import InputError, listing, require
from fa_modules.training.files import write_config
from fa_modules.training.metrics import CsvLog
from fa_modules.training.resuming import ResumePoint
from fa_modules.training.run_log import RunLog, quieten_other_ranks, run_log
from fa_modules.training.sharding import ShardedStrategy
from fa_modules.training.supervisor import Supervisor
from fa_modules.training.task import Task

UNET = "fa_modules.training.diffusion.unet"

log = logging.getLogger(__name__)


def train(overrides: Sequence[str] = ()) -> Path:
    """Run `fa-train` in this process, as in `train(["model=dit", "seed=1"])`, and return the run's folder."""
    return run(compose(overrides))


def run(hydra_config: DictConfig) -> Path:
    config = checked(hydra_config)
    output_dir = Path(str(config["output_dir"])).expanduser()
    with run_log() as messages:
        saved_before = checkpoints.saved_in(output_dir)
        resume = resuming.choose(config["ckpt_path"], output_dir)
        run_folder.refuse_to_overwrite(output_dir)
        inherited = _inherited(hydra_config, config, resume, same_folder=bool(saved_before))
        config = checked(hydra_config, inherited) | {"output_dir": config["output_dir"]}  # the default holds the time
        with memory.reporting_lack_of_memory(config):
            _run(config, output_dir, saved_before, resume, messages)
    return output_dir


def _run(
    config: dict[str, Any], output_dir: Path, saved_before: list[Path], resume: ResumePoint | None, messages: RunLog
) -> None:
    torch.set_float32_matmul_precision(config["matmul_precision"])
    attention = call("attention", Attention, **config["attention"])
    task, batches = build_task(config, attention)
    changes = _check_checkpoint(resume, config, task, output_dir) if resume else []
    callbacks = _callbacks(config, task, batches, output_dir)
    trainer = _build_trainer(config, task, output_dir, resume.step if resume else 0, callbacks)
    quieten_other_ranks()
    with trainer.precision_plugin.forward_context():
        backend = attention.describe(trainer.strategy.root_device)
        if not isinstance(trainer.strategy, ShardedStrategy):  # that model may not fit on one device
            _rehearse(trainer, task, batches, config)

    with run_folder.reporting_a_full_disk(output_dir), ExitStack() as stack:
        if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            stack.enter_context(run_folder.locked(output_dir, saved_before))
            write_config(output_dir, OmegaConf.to_yaml(config))
            messages.open(output_dir / "train.log")
            if resume and saved_before:
                for damaged in resume.damaged:
                    run_folder.set_aside(damaged)
        _announce(task, batches, trainer, backend)
        log.info(f"Resuming from {resume.path}" if resume else f"Starting a new run in {output_dir}")
        if changes:
            log.info(f"Changed since the checkpoint:{listing(changes)}")
        try:
            trainer.fit(task, datamodule=batches, ckpt_path=resume.path if resume else None, weights_only=True)
        except SIGTERMException:  # Lightning's, from before our handler is set. Its own exit status is 0
            raise SystemExit("Training was stopped by SIGTERM as it started") from None
        if trainer.is_global_zero:
            _export(task, output_dir, resume)
        log.info(f"Finished at step {trainer.global_step}. The results are in {output_dir}")


def _rehearse(trainer: Trainer, task: Task, batches: Batches, config: dict[str, Any]) -> None:
    device = trainer.strategy.root_device
    trainer.accelerator.setup_device(device)
    usage = task.to(device).try_out(move_data_to_device(batches.collate(batches.training_indices[:1] * 2), device))
    backend = config["attention"]["backend"]
    if usage is not None and backend == "flash" and (usage.missed or not usage.layers):
        raise InputError(
            f"attention.backend: flash allows only the kernels, and auto anything. In a trial pass, {usage}"
        )
    if usage is not None and backend != "sdpa":
        log.info(f"In a trial pass, {usage}")
    memory.check_batch_fits(task, batches, config)


def _inherited(
    hydra_config: DictConfig, config: dict[str, Any], resume: ResumePoint | None, *, same_folder: bool
) -> dict[str, Any]:
    """The defaults that the resumed run or the pretrained model supplies. See `config.checked`."""
    values = {}
    if resume and same_folder:
        values["keep"] = resume.config["checkpoint"]["keep"]
    pretrained = config["model"].get("pretrained") if config["model"].get("_target_") == UNET else None
    wanted = [key for key in ("image_size", "channels") if inherits(hydra_config, "data", key)]
    if pretrained is None or not wanted:
        return values
    if resume and resume.config["data"]["_target_"] == config["data"].get("_target_"):
        return values | {key: resume.config["data"][key] for key in wanted}
    from fa_modules.training.diffusion.pretrained import native_shape

    return values | native_shape(str(pretrained), wanted)


def _announce(task: Task, batches: Batches, trainer: Trainer, backend: str) -> None:
    size = sum(parameter.numel() for parameter in task.network.parameters())
    trained = sum(parameter.numel() for parameter in task.network.parameters() if parameter.requires_grad)
    share = "" if trained == size else f", of which {trained:,} are trained"
    log.info(f"Model: {type(task.network).__name__}, {size:,} parameters{share}")
    if objective := task.objective():
        log.info(f"Objective: {', '.join(f'{name} {value}' for name, value in objective.items())}")
    shape = f" of {list(data['sample_shape'])}" if (data := task.data_record()) else ""
    log.info(f"Data: {len(batches.training_indices):,} examples{shape}, and {len(batches.validation_indices)} held out")
    log.info(f"Device: {trainer.world_size} × {trainer.strategy.root_device.type}, {trainer.precision}")
    log.info(f"Attention: {backend}")


def _check_checkpoint(resume: ResumePoint, config: dict[str, Any], task: Task, output_dir: Path) -> list[str]:
    changes = resuming.changed_settings(resume, config, task.objective(), task.without_frozen(task.state_dict()))
    # A forgotten data= would train on the digits, and then prune the checkpoints of the real run.
    if resume.config["data"]["_target_"] != config["data"]["_target_"] and checkpoints.saved_in(output_dir):
        raise InputError(
            f"data: the run in {output_dir} used another data set. "
            f"Repeat its settings, or branch into a new output_dir:{listing(changes)}"
        )
    return changes


def _callbacks(config: dict[str, Any], task: Task, batches: Batches, output_dir: Path) -> list[Callback]:
    supervisor = Supervisor(
        task,
        batches,
        output_dir,
        max_steps=config["trainer"]["max_steps"],
        log_every=config["trainer"]["log_every_n_steps"],
        evaluate_every=config["evaluation"]["every_n_steps"],
        save_every=config["checkpoint"]["every_n_steps"],
        keep=config["checkpoint"]["keep"],
    )
    audit_every = config["audit"]["every_n_steps"]
    if audit_every is None:
        return [supervisor]
    if config["attention"]["backend"] == "sdpa":
        raise InputError("audit.every_n_steps: attention=sdpa leaves no layer of ours to audit. Use attention=flash")
    return [AuditCallback(lambda _, batch: task.loss(task.network, batch)["loss"], audit_every), supervisor]


def _build_trainer(
    config: dict[str, Any], task: Task, output_dir: Path, steps_done: int, callbacks: list[Callback]
) -> Trainer:
    settings = hydra.utils.instantiate(config["trainer"], _convert_="all")
    # Lightning would skip a run that has no step left, and the Supervisor may still owe that step's samples.
    settings["max_steps"] = max(settings["max_steps"], steps_done + 1)
    record = {"config": config, "objective": task.objective(), "data": task.data_record()}
    plugins: list[Any] = [checkpoints.CheckpointWriter(record)]
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        plugins.append(SLURMEnvironment(auto_requeue=False))  # its signal handler would save in the middle of a step
    loggers = [
        CsvLog(output_dir / "metrics.csv", steps_done),
        TensorBoardLogger(output_dir, "tensorboard", version="", default_hp_metric=False, purge_step=steps_done + 1),
    ]
    for name, ours in {"callbacks": callbacks, "plugins": plugins, "logger": loggers}.items():
        added = settings.get(name) or []
        require(added is not True, f"trainer.{name}", "a _target_ to add to the run's own", added)
        settings[name] = ours + (added if isinstance(added, list) else [added])
    defaults = {
        "default_root_dir": output_dir,
        "max_epochs": -1,
        "use_distributed_sampler": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    try:
        trainer = Trainer(**defaults | settings)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from error
    launched = max(int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    if launched > 1 and isinstance(trainer.strategy, SingleDeviceStrategy):
        raise InputError(f"trainer: {launched} processes were launched, and each would train alone. Add trainer=ddp")
    unlaunched = isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment)
    if trainer.num_nodes > 1 and unlaunched and "MASTER_PORT" not in os.environ:
        raise InputError(
            "trainer.num_nodes: the run would wait for nodes that cannot find it. "
            "Start it with torchrun or srun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node"
        )
    return trainer


def _export(task: Task, output_dir: Path, resume: ResumePoint | None) -> None:
    """From the newest checkpoint, where the weights are whole even if the run sharded them."""
    candidates = checkpoints.saved_in(output_dir) or ([resume.path] if resume else [])
    if candidates:
        checkpoint = checkpoints.read(candidates[-1])
        run_folder.replace_export(output_dir, lambda folder: exports.write(task, checkpoint, folder))
