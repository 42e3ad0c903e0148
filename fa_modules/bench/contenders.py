"""Who is timed, on which inputs and which workloads."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import fa_modules
from fa_modules.bench import peers
from fa_modules.bench.problem import Attend, Problem
from fa_modules.bench.workloads import Workload

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
TOLERANCES = {"bf16": 2e-2, "fp32": 5e-3}  # a contender that is further from float64 is not timed
# The peers that are no part of PyTorch: each one's distribution, and the module that shows it is usable.
PACKAGES = {"flash-attn-4": "flash_attn.cute", "cuequivariance-torch": "cuequivariance_ops_torch", "trifast": "trifast"}

# "unsafe" is shown but is nobody's rival: a plain cast loses the small gradients of real training.
Role = Literal["ours", "fused", "eager", "unsafe"]
Rule = Callable[[Workload], bool]


def always(workload: Workload) -> bool:
    return True


def never(workload: Workload) -> bool:
    return False


@dataclass(frozen=True)
class Contender:
    name: str
    inputs: str  # a key of DTYPES
    role: Role
    prepare: Callable[[Problem], Attend]
    enters: Rule = always  # the workloads that it can compute
    is_strong: Rule = always  # those on which it comes near the fastest peer; `--strongest` times no others
    compile_s: float = 0  # roughly; the longest starts first
    tf32: bool = False  # a peer may use TF32; a mode of ours has TF32's accuracy, so such peers are its rivals
    package: str | None = None  # a key of PACKAGES


def sparse_mask_of(problem: Problem) -> fa_modules.SparseMask:
    def sees(sample: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return problem.sees(row, column)

    workload = problem.workload
    return fa_modules.SparseMask.from_function(sees, 1, 1, workload.q_len, workload.k_len, device=problem.device)


def options_of(problem: Problem) -> dict[str, Any]:
    workload = problem.workload
    return {
        "key_mask": problem.key_mask,
        "mask": sparse_mask_of(problem) if workload.pattern else None,
        "causal": "top_left" if workload.causal else False,
        "window": None if workload.window is None else (workload.window, None),
        "dropout_p": workload.dropout,
        "deterministic": workload.deterministic,
    }


def ours(problem: Problem, **settings: Any) -> Attend:
    options = options_of(problem) | settings

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return fa_modules.attention(q, k, v, bias=bias, **options)

    return attend


def _ignores_positions(workload: Workload) -> bool:
    return not (workload.causal or workload.pattern) and workload.window is None


def _is_unmasked(workload: Workload) -> bool:
    """Or causal, which every fused kernel does by itself."""
    return workload.min_valid is None and workload.window is None and not (workload.pair_bias or workload.pattern)


def _has_only_padding(workload: Workload) -> bool:
    plain = _ignores_positions(workload) and workload.group_size == 1 and not workload.dropout
    return plain and workload.min_valid is not None and not workload.pair_bias


def _has_pair_bias(workload: Workload) -> bool:
    return workload.pair_bias and _ignores_positions(workload) and workload.group_size == 1 and not workload.dropout


def _is_triangle(workload: Workload) -> bool:
    square = workload.batch == workload.q_len == workload.k_len
    return square and _has_pair_bias(workload) and workload.min_valid is not None


def _suits_flash_4(workload: Workload) -> bool:
    """It aligns masks to the bottom right, which is our corner only where the lengths are equal."""
    same_corner = _ignores_positions(workload) or (workload.q_len == workload.k_len and workload.min_valid is None)
    return same_corner and workload.head_dim <= 256 and not (workload.dropout or workload.pair_bias or workload.pattern)


def _has_no_dropout(workload: Workload) -> bool:
    return not workload.dropout


def _needs_flex(workload: Workload) -> bool:
    """Whether it has what the flash kernels lack."""
    return workload.pair_bias or workload.pattern is not None


def _favours_flex(workload: Workload) -> bool:
    return _needs_flex(workload) or workload.window is not None or workload.head_dim <= 32


def _favours_older_kernels(workload: Workload) -> bool:
    """Short rows, dropout, wide heads and one small sample are what the Hopper kernels of others do worst."""
    one_small_sample = workload.batch == 1 and workload.k_len <= 1024
    return workload.k_len <= 256 or bool(workload.dropout) or workload.head_dim > 256 or one_small_sample


def _has_wide_heads(workload: Workload) -> bool:
    return workload.head_dim > 256


def _has_room_for_scores(workload: Workload) -> bool:
    return workload.batch * workload.heads * workload.q_len * workload.k_len <= 2**31


def all_contenders(backend: str = "flash") -> list[Contender]:
    kernels = partial(ours, backend=backend)
    cudnn = partial(peers.sdpa, backend="CUDNN_ATTENTION")
    flash = partial(peers.sdpa, backend="FLASH_ATTENTION")
    efficient = partial(peers.sdpa, backend="EFFICIENT_ATTENTION")
    tuned_flex = partial(peers.flex, mode="max-autotune-no-cudagraphs")
    flex = partial(Contender, role="fused", prepare=peers.flex, enters=_has_no_dropout, compile_s=15)
    cuequivariance = partial(
        Contender,
        role="fused",
        prepare=peers.cuequivariance,
        enters=_has_pair_bias,
        compile_s=3,
        package="cuequivariance-torch",
    )
    return [
        Contender("ours-bf16", "bf16", "ours", kernels, compile_s=12),
        Contender(
            "fa4-bf16", "bf16", "fused", peers.flash_attention_4, _suits_flash_4, compile_s=10, package="flash-attn-4"
        ),
        Contender("cudnn-bf16", "bf16", "fused", cudnn, is_strong=_is_unmasked, compile_s=2),
        Contender("flash2-bf16", "bf16", "fused", flash, _is_unmasked, _favours_older_kernels),
        Contender("varlen-bf16", "bf16", "fused", peers.varlen, _has_only_padding, compile_s=1),
        Contender("sdpa-bf16", "bf16", "fused", efficient, is_strong=_favours_older_kernels),
        flex("flex-bf16", "bf16", is_strong=_favours_flex),
        flex("flex-tuned-bf16", "bf16", prepare=tuned_flex, is_strong=_needs_flex, compile_s=90),
        cuequivariance("cuequivariance-bf16", "bf16"),
        Contender("trifast-bf16", "bf16", "fused", peers.trifast, _is_triangle, compile_s=60, package="trifast"),
        Contender("eager-bf16", "bf16", "eager", peers.eager, is_strong=_has_wide_heads),
        Contender("ours-auto", "fp32", "ours", partial(kernels, precision="auto"), compile_s=20, tf32=True),
        Contender("ours-fp16", "fp32", "ours", partial(kernels, precision="fp16"), compile_s=12, tf32=True),
        Contender("ours-fp32", "fp32", "ours", partial(kernels, precision="fp32"), compile_s=15),
        Contender("sdpa-fp32", "fp32", "fused", efficient),
        flex("flex-fp32", "fp32", is_strong=never),
        flex("flex-tf32", "fp32", is_strong=_needs_flex, tf32=True),
        cuequivariance("cuequivariance-fp32", "fp32"),
        cuequivariance("cuequivariance-tf32", "fp32", tf32=True),
        Contender("eager-fp32", "fp32", "eager", peers.eager, is_strong=_has_room_for_scores),
        Contender("eager-tf32", "fp32", "eager", peers.eager, is_strong=_has_room_for_scores, tf32=True),
        Contender("plain-cast", "fp32", "unsafe", partial(cudnn, dtype=torch.float16), is_strong=never, compile_s=2),
    ]


def installed_packages() -> dict[str, str | None]:
    """The version of each of PACKAGES, or None where it is missing."""
    versions: dict[str, str | None] = dict.fromkeys(PACKAGES)
    for name, module in PACKAGES.items():
        with contextlib.suppress(ImportError):  # which a missing distribution raises too
            if importlib.util.find_spec(module):
                versions[name] = importlib.metadata.version(name)
    return versions
