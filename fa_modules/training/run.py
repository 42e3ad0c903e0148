"""From a config to a finished run."""

import inspect
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from omegaconf import DictConfig, OmegaConf

from fa_modules.training import checkpoints
from fa_modules.training.attention import Attention
from fa_modules.training.audit_callback import AuditCallback
from fa_modules.training.batches import Batches
from fa_modules.training.config import checked, compose
from fa_modules.training.errors import InputError, listing, require
from fa_modules.training.files import holds_a_run, write_config
from fa_modules.training.metrics import CsvLog
from fa_modules.training.optimizer import Optimizer
from fa_modules.training.seeding import CPU, reseed
from fa_modules.training.supervisor import Supervisor
from fa_modules.training.task import Task

RESULTS = ("config.yaml", "metrics.csv", "samples.png", "export")

log = logging.getLogger(__name__)


def train(overrides: Sequence[str] = ()) -> Path:
    """Run `fa-train` in this process, as in `train(["model=dit", "seed=1"])`, and return the run's folder."""
    return run(compose(overrides))


def run(hydra_config: DictConfig) -> Path:
    config = checked(hydra_config)
    output_dir = Path(str(config["output_dir"])).expanduser()
    resume_from = checkpoints.choose(config["ckpt_path"], output_dir)
    _refuse_to_overwrite(output_dir)
    torch.set_float32_matmul_precision(config["matmul_precision"])

    attention = _call("attention", Attention, **config["attention"])
    task, batches = build_task(config, attention)
    steps_done, changes = _check_checkpoint(resume_from, config, task, output_dir) if resume_from else (0, [])
    trainer = _build_trainer(config, task, output_dir, steps_done, _callbacks(config, task, batches, output_dir))
    with trainer.precision_plugin.forward_context():
        backend = attention.describe(trainer.strategy.root_device)

    with _run_log(output_dir, config):
        size = sum(parameter.numel() for parameter in task.network.parameters())
        log.info(f"Model: {type(task.network).__name__}, {size:,} parameters")
        if objective := task.objective():
            log.info(f"Objective: {', '.join(f'{name} {value}' for name, value in objective.items())}")
        log.info(f"Data: {len(batches.training_indices):,} examples, and {len(batches.validation_indices)} held out")
        log.info(f"Device: {trainer.world_size} × {trainer.strategy.root_device.type}, {trainer.precision}")
        log.info(f"Attention: {backend}")
        log.info(f"Resuming from {resume_from}" if resume_from else f"Starting a new run in {output_dir}")
        if changes:
            log.info(f"Changed since the checkpoint:{listing(changes)}")
        try:
            trainer.fit(task, datamodule=batches, ckpt_path=resume_from, weights_only=True)
        except SIGTERMException:  # Lightning's, from before our handler is set. Its own exit status is 0
            raise SystemExit("Training was stopped by SIGTERM as it started") from None
        if trainer.is_global_zero:
            _export(task, output_dir, resume_from)
        log.info(f"Finished at step {trainer.global_step}. The results are in {output_dir}")
    return output_dir


def build_task(config: dict[str, Any], attention: Attention) -> tuple[Task, Batches]:
    reseed(CPU, config["seed"], "weights")
    source = dict(config["data"])
    loading = {key: source.pop(key, None) for key in ("batch_size", "num_workers", "validation_size")}
    data = _build("data", source)
    task = _build("task", config["task"], _build("model", config["model"], data, attention), data)
    if config["optimizer"]["lr"] is None:
        config["optimizer"]["lr"] = task.default_lr  # in the config, so that the run's record has the value
    task.configure(
        seed=config["seed"],
        optimizer=_call("optimizer", Optimizer, **config["optimizer"]),
        ema_decay=config["ema"]["decay"],
        gradient_checkpointing=config["gradient_checkpointing"],
        compile=config["compile"],
    )
    return task, Batches(data, config["seed"], **loading)


def _refuse_to_overwrite(output_dir: Path) -> None:
    """Only an earlier run's results may be replaced, and its export only by resuming it."""
    taken = [name for name in RESULTS if (output_dir / name).exists()]
    if taken and not checkpoints.saved_in(output_dir) and ("export" in taken or not holds_a_run(output_dir)):
        raise InputError(f"output_dir: a run would replace {', '.join(taken)} in {output_dir}. Choose another folder")


def _build(group: str, settings: dict[str, Any], *arguments: Any) -> Any:
    """Like Hydra's `instantiate`, but the arguments stay as they are and errors keep their type."""
    require("_target_" in settings, group, "a _target_ among its keys", list(settings))
    settings = dict(settings)
    return _call(group, hydra.utils.get_object(settings.pop("_target_")), *arguments, **settings)


def _call(group: str, function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    signature = inspect.signature(function)
    known = list(signature.parameters)[len(arguments) :]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    if not takes_any and (key := min(settings.keys() - known, default=None)):
        raise InputError(
            f"{group}.{key}: is no setting of {function.__name__}, which has {', '.join(known)}. "
            f"--help lists the choices for {group}="
        )
    try:
        signature.bind(*arguments, **settings)
    except TypeError as error:
        raise InputError(f"{group}: {error}") from None
    for parameter, argument in zip(signature.parameters.values(), arguments, strict=False):  # what other groups built
        kind = parameter.annotation
        if isinstance(kind, type) and kind not in (parameter.empty, Any) and not isinstance(argument, kind):
            raise InputError(
                f"{group}: {function.__name__} does not go with this {parameter.name}: expected {kind.__name__}, "
                f"got {type(argument).__name__}. For proteins, experiment=msa sets data, model and task together"
            )
    return function(*arguments, **settings)


def _check_checkpoint(path: Path, config: dict[str, Any], task: Task, output_dir: Path) -> tuple[int, list[str]]:
    checkpoint = checkpoints.read(path)
    changes = checkpoints.changed_settings(checkpoint, config, task.objective(), task.state_dict())
    # A forgotten data= would train on the digits, and then prune the checkpoints of the real run.
    other_data = checkpoint["fa_modules"]["config"]["data"]["_target_"] != config["data"]["_target_"]
    if other_data and checkpoints.saved_in(output_dir):
        raise InputError(
            f"data: the run in {output_dir} used another data set. "
            f"Repeat its settings, or branch into a new output_dir:{listing(changes)}"
        )
    return checkpoint["global_step"], changes


def _callbacks(config: dict[str, Any], task: Task, batches: Batches, output_dir: Path) -> list[Callback]:
    supervisor = Supervisor(
        task,
        batches,
        output_dir,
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
    plugins: list[Any] = [checkpoints.CheckpointWriter(config, task.objective())]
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


@contextmanager
def _run_log(output_dir: Path, config: dict[str, Any]) -> Iterator[None]:
    """Rank 0 writes the config, and logs to the console and to train.log. The other ranks only warn."""
    logger = logging.getLogger("fa_modules.training")
    level = logger.level
    handler: logging.Handler = logging.NullHandler()
    is_first = rank_zero_only.rank == 0  # type: ignore[attr-defined]
    if is_first:
        try:
            write_config(output_dir, OmegaConf.to_yaml(config))
            handler = logging.FileHandler(output_dir / "train.log", encoding="utf-8")
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {output_dir}: {error.strerror}") from error
    logger.setLevel(logging.INFO if is_first else logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers")  # most data sets here sit in memory
            warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and PyTorch
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")  # Lightning builds DDP on another
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


def _export(task: Task, output_dir: Path, resumed_from: Path | None) -> None:
    """From the newest checkpoint, where the weights are whole even if the run sharded them."""
    newest = [resumed_from, *checkpoints.saved_in(output_dir)][-1]
    if newest is None:
        return
    partial, folder = output_dir / ".export", output_dir / "export"
    shutil.rmtree(partial, ignore_errors=True)
    task.export(checkpoints.final_weights(checkpoints.read(newest)), partial)
    if partial.exists():
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
