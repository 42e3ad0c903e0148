"""Turns the parts, workloads and contenders that were chosen into jobs."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fa_modules.bench import blocks, costs, layers, models, sparsity, unet
from fa_modules.bench.architectures import ARCHITECTURES
from fa_modules.bench.contenders import DTYPES, Contender, all_contenders
from fa_modules.bench.schedule import Job
from fa_modules.bench.workloads import Workload, load_workloads

FIRST_CALLS = ("sdxl-self", "pixart-cross", "msa-row")  # dense, padded and with a bias
BLOCK_COMPILE_S = 25  # beyond its attention kernel's


@dataclass(frozen=True)
class Choice:
    workloads: list[Workload]
    fp32_workloads: list[Workload]
    blocks: list[blocks.BlockWorkload]
    models: list[str]
    contenders: list[Contender]
    backend: str
    strongest: bool
    tiny: bool

    def sized(self, workload: Workload) -> Workload:
        return workload.tiny() if self.tiny else workload

    def admits(self, contender: Contender, workload: Workload) -> bool:
        return contender.enters(workload) and (not self.strongest or contender.is_strong(workload))

    def named(self, *names: str) -> list[Contender]:
        """For the parts whose contenders are fixed."""
        return [contender for contender in all_contenders(self.backend) if contender.name in names]


def _labels(part: str, workload: Workload, contender: Contender) -> dict[str, Any]:
    labels = {"part": part, "workload": workload.name, "contender": contender.name}
    return labels | {"inputs": contender.inputs, "role": contender.role, "tf32": contender.tf32}


def _job(part: str, measure: Any, prepare: Any, workload: Workload, contender: Contender) -> Job:
    arguments = {"workload": workload, "contender": contender}
    preparation = prepare and partial(prepare, **arguments)
    return Job(_labels(part, workload, contender), partial(measure, **arguments), preparation, contender.compile_s)


def _compile(choice: Choice) -> Iterator[Job]:
    chosen = [choice.sized(workload) for workload in load_workloads() if workload.name in FIRST_CALLS]
    for workload, contender in itertools.product(chosen, choice.named("ours-bf16", "ours-auto")):
        yield _job("compile", costs.first_call, None, workload, contender)


def _layers(choice: Choice) -> Iterator[Job]:
    for workload, contender in itertools.product(choice.workloads, choice.contenders):
        wanted = contender.inputs != "fp32" or workload in choice.fp32_workloads
        if wanted and contender is not blocks.OURS_COMPILED and choice.admits(contender, workload):
            yield _job("layers", layers.measure, layers.check, choice.sized(workload), contender)


def _blocks(choice: Choice) -> Iterator[Job]:
    for block, contender in itertools.product(choice.blocks, choice.contenders):
        takes_part = contender.name in ("ours-bf16", blocks.OURS_COMPILED.name, *blocks.PEERS)
        if takes_part and choice.admits(contender, block.attention):
            arguments: dict[str, Any] = {"block": block.tiny() if choice.tiny else block, "contender": contender}
            check, measure = (partial(x, **arguments, backend=choice.backend) for x in (blocks.check, blocks.measure))
            labels = _labels("blocks", block.attention, contender)
            yield Job(labels, measure, check, contender.compile_s + BLOCK_COMPILE_S, gib=4)


def _models(choice: Choice) -> Iterator[Job]:
    contenders = [contender for contender in choice.contenders if contender.name in ("ours-bf16", "ours-auto")]
    for name, contender in itertools.product(choice.models, contenders):
        architecture = ARCHITECTURES[name]
        labels = {"part": "models", "workload": name, "contender": contender.name, "inputs": contender.inputs}
        if not importlib.util.find_spec(architecture.library):
            yield Job(labels | {"role": "stock", "failure": f"{architecture.library} is not installed"})
            continue
        arguments: dict[str, Any] = {"name": name, "inputs": contender.inputs, "backend": choice.backend}
        prepare = partial(models.compile_kernels, size="tiny" if choice.tiny else "shallow", **arguments)
        measure = partial(models.measure, size="tiny" if choice.tiny else "full", **arguments)
        yield Job(labels | {"role": "ours"}, measure, prepare, architecture.compile_s, architecture.shallow_gib)


def _unet(choice: Choice) -> Iterator[Job]:
    config, batch = (unet.TINY, 1) if choice.tiny else (unet.SD15, unet.BATCH)
    measure = partial(unet.measure, config=config, batch=batch, backend=choice.backend)
    yield Job({"part": "unet"}, measure, partial(unet.load_libraries, config=config), compile_s=40, gib=12)
    shapes = [] if choice.tiny else unet.LAYERS
    for workload, contender in itertools.product(shapes, choice.named("ours-bf16", "ours-auto")):
        yield Job({}, None, partial(layers.check, workload=workload, contender=contender), contender.compile_s)


def _masks(choice: Choice) -> Iterator[Job]:
    for workload in [*sparsity.DOCUMENTS, *(workload for workload in choice.workloads if workload.pattern)]:
        arguments: dict[str, Any] = {"workload": choice.sized(workload), "backend": choice.backend}
        measure, check = (partial(task, **arguments) for task in (sparsity.measure, sparsity.check))
        yield Job({"part": "masks", "workload": workload.name}, measure, check, compile_s=15, gib=4)


def _host(choice: Choice) -> Iterator[Job]:
    for inputs in DTYPES:
        task = partial(costs.host_time, workload=choice.sized(costs.TINY_CALL), inputs=inputs, backend=choice.backend)
        yield Job({"part": "host", "inputs": inputs}, task, task, compile_s=12)


def _jvp(choice: Choice) -> Iterator[Job]:
    for contender in choice.named("ours-bf16", "eager-bf16"):
        yield _job("jvp", costs.jvp, costs.jvp if contender.compile_s else None, choice.sized(costs.JVP), contender)


def _memory(choice: Choice) -> Iterator[Job]:
    fallback = Contender("fallback", "fp32", "ours", costs.chunked_fallback)
    for contender, length in itertools.product([*choice.named("ours-bf16", "ours-auto"), fallback], costs.LENGTHS):
        prepare = costs.peak_memory if contender.compile_s and length == costs.LENGTHS[0] else None
        yield _job("memory", costs.peak_memory, prepare, choice.sized(costs.long_workload(length)), contender)


PARTS: dict[str, Callable[[Choice], Iterator[Job]]] = {
    "compile": _compile,
    "layers": _layers,
    "blocks": _blocks,
    "models": _models,
    "unet": _unet,
    "masks": _masks,
    "host": _host,
    "jvp": _jvp,
    "memory": _memory,
}


def plan_jobs(parts: Sequence[str], choice: Choice) -> list[Job]:
    return [job for name, jobs_of in PARTS.items() if name in parts for job in jobs_of(choice)]
