"""Attention on DTensors: each rank runs an ordinary call on some samples and heads, with all of their tokens.

Shards of the batch or the heads need no communication. Shards of the length are traded for shards of the heads and
back (Ulysses), by DTensor's own differentiable all-to-all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fa_modules.backends.chunked import draw_seed
from fa_modules.core.input_checks import check_call
from fa_modules.core.problem import SEED_STEP_PER_SAMPLE, Inputs, Request

Result = tuple[Tensor, Tensor | None]
# For each dimension of the mesh, the dimension of q that it cuts: a batch dimension, HEADS, or none.
Cuts = Sequence[int | None]

LENGTH, HEADS = -3, -2  # of q, k, v and the output
HEADS_OF = {"q": -2, "k": -2, "v": -2, "bias": -3, "mask": -3, "sparse_mask": -3, "alibi_slopes": -1}


def run_on_shards(run: Callable[[Inputs, Request], Result], inputs: Inputs, request: Request) -> Result:
    """The result is placed as q is. A plain tensor among the inputs counts as replicated."""
    check_call(inputs, request, shared_offsets=True)  # so that all ranks raise, and name the shapes the caller knows
    mesh = _shared_mesh(inputs)
    q, k, v = (_as_dtensor(x, mesh) for x in (inputs.q, inputs.k, inputs.v))
    cuts = [_choose_cut([q, k, v], mesh_dim, request.dropout_p > 0) for mesh_dim in range(mesh.ndim)]
    head_shards = math.prod([mesh.size(mesh_dim) for mesh_dim, cut in enumerate(cuts) if cut == HEADS])
    k, v = (_with_whole_groups(x, q.shape[HEADS], head_shards) for x in (k, v))

    whole = zip(Inputs._fields, inputs._replace(q=q, k=k, v=v), strict=True)
    local = Inputs(*[_local_part(name, x, q, cuts) for name, x in whole])
    if request.dropout_p > 0:
        local = local._replace(seed=draw_seed(local.q.device) + _seed_offset(q, cuts))
    out, lse = run(local, request)

    # Where q is a partial sum or is cut inside its heads, the result stays as it was computed.
    asked = [_cut_of(q, dim) if _is_whole_or_cut(q, dim) else cut for dim, cut in enumerate(cuts)]
    out = _assembled(out, [*q.shape[:-1], v.shape[-1]], mesh, cuts, asked, {})
    if lse is not None:
        # Some routes give v a zero gradient from the log-sum-exp, and a rank without heads would give it none. All
        # ranks must make the same collectives in the backward pass, so an empty sum connects the two on each.
        lse = lse + local.v[..., :0].sum()
        lse_shape = [*q.shape[:LENGTH], q.shape[HEADS], q.shape[LENGTH]]
        lse = _assembled(lse, lse_shape, mesh, cuts, asked, {LENGTH: -1})
    return out, lse


def on_mesh_of(owner: Any, x: Tensor) -> DTensor:
    """`x` as an operand beside the DTensor `owner`. A plain tensor counts as replicated."""
    return _as_dtensor(x, owner.device_mesh)


def _shared_mesh(inputs: Inputs) -> DeviceMesh:
    named = zip(Inputs._fields, inputs, strict=True)
    (first, mesh), *others = [(name, x.device_mesh) for name, x in named if isinstance(x, DTensor)]
    for name, other in others:
        if other != mesh:
            raise ValueError(f"{name} must be on {first}'s device mesh, {mesh}, got {other}")
    return mesh


def _as_dtensor(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)


def _cut_of(x: DTensor, mesh_dim: int) -> int | None:
    """Whether that dimension of the mesh cuts a batch dimension of q, k or v, their LENGTH or their HEADS."""
    placement = x.placements[mesh_dim]
    for dim in range(x.ndim - 1):
        if type(placement) is Shard and placement.dim == dim:
            return dim if dim < x.ndim + LENGTH else dim - x.ndim
    return None


def _is_whole_or_cut(x: DTensor, mesh_dim: int) -> bool:
    return x.placements[mesh_dim].is_replicate() or _cut_of(x, mesh_dim) is not None


def _choose_cut(qkv: list[DTensor], mesh_dim: int, has_dropout: bool) -> int | None:
    for x in qkv:
        cut = _cut_of(x, mesh_dim)
        if cut is not None:
            return HEADS if cut == LENGTH else cut
    # Ranks that repeated each other's work would have to drop the same weights, and may be seeded differently.
    return HEADS if has_dropout else None


def _with_whole_groups(x: DTensor, heads: int, shards: int) -> DTensor:
    """k or v with its heads repeated, as little as lets each shard of the query heads find its own."""
    kv_heads = x.shape[HEADS]
    if kv_heads == heads or kv_heads % shards == 0:
        return x
    wanted = math.lcm(kv_heads, shards) if heads % math.lcm(kv_heads, shards) == 0 else heads
    mesh = x.device_mesh
    cuts = [None if _cut_of(x, dim) == HEADS else _cut_of(x, dim) for dim in range(mesh.ndim)]
    local = x.redistribute(mesh, _placements(cuts, x.ndim, {})).to_local()
    repeated = local.repeat_interleave(wanted // kv_heads, dim=HEADS)
    return _assembled(repeated, [*x.shape[:HEADS], wanted, x.shape[-1]], mesh, cuts, cuts, {})


def _local_part(name: str, x: Any, q: DTensor, cuts: Cuts) -> Any:
    if x is None:
        return None
    mesh, dims = q.device_mesh, [_matching_dim(name, x, q, cut) for cut in cuts]
    if not isinstance(x, DTensor) and not x.requires_grad and dims == [None] * mesh.ndim:
        return x
    placements = _placements(dims, x.ndim, {})
    # What several shards share, such as one bias for all samples, gets a part of its gradient from each.
    of_gradient = [
        Partial() if cut is not None and dim is None else placement
        for cut, dim, placement in zip(cuts, dims, placements, strict=True)
    ]
    return _as_dtensor(x, mesh).redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def _matching_dim(name: str, x: Tensor, q: Tensor, cut: int | None) -> int | None:
    """The dimension of an input that runs along q's dimension `cut`. None if the input is the same all along it."""
    if cut is None or name in ("q", "k", "v"):
        return cut
    if cut != HEADS and name == "alibi_slopes" and x.ndim == 1:
        return None
    dim = HEADS_OF.get(name) if cut == HEADS else cut
    return dim if dim is not None and x.shape[dim] == q.shape[cut] else None


def _placements(cuts: Cuts, ndim: int, moved: dict[int, int]) -> list[Placement]:
    return [Replicate() if cut is None else Shard(moved.get(cut, cut) % ndim) for cut in cuts]


def _assembled(
    local: Tensor, shape: list[int], mesh: DeviceMesh, cuts: Cuts, asked: Cuts, moved: dict[int, int]
) -> DTensor:
    """One tensor from each rank's part, cut as `asked`. `moved` says where it has a dimension of q's elsewhere."""
    # Shards may be uneven, so the whole's shape can't be told from one of them.
    stride = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
    placements = _placements(cuts, len(shape), moved)
    whole = DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)
    return whole if asked == cuts else whole.redistribute(mesh, _placements(asked, len(shape), moved))


def _seed_offset(q: DTensor, cuts: Cuts) -> int:
    """Moves dropout's seed to this rank's first sample and head, so that it drops what a single process would."""
    mesh, batch = q.device_mesh, list(q.shape[:LENGTH])
    starts, sizes = [0] * q.ndim, list(q.shape)
    for mesh_dim, cut in enumerate(cuts):
        if cut is not None:  # as `torch.chunk` cuts
            chunk = -(-sizes[cut] // mesh.size(mesh_dim))
            skipped = min(sizes[cut], chunk * mesh.get_local_rank(mesh_dim))
            starts[cut], sizes[cut] = starts[cut] + skipped, min(chunk, sizes[cut] - skipped)
    # A shard of an inner batch dimension is no run of samples. It gets a run of its own, and so other masks.
    first_sample = sum(
        [math.prod(sizes[:dim]) * starts[dim] * math.prod(batch[dim + 1 :]) for dim in range(len(batch))]
    )
    return first_sample * SEED_STEP_PER_SAMPLE + starts[HEADS]
