"""Lets several ranks use DTensors on one card. Over gloo, PyTorch's functional collectives crash on GPU tensors."""

import torch
import torch.distributed as dist

_LIBRARIES = []  # one that is collected takes its kernels with it


def communicate_through_the_host(dispatch_key):
    """Replace the collectives that DTensor uses by ones that gather copies on the CPU."""

    def gathered(x, group):
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        own = x.cpu().contiguous()
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        return [part.to(x.device) for part in parts], group.rank()

    def all_gather_into_tensor(x, ranks, group):
        return torch.cat(gathered(x, group)[0])

    def all_reduce(x, operation, group):
        assert operation == "sum"
        return sum(gathered(x, group)[0])

    def reduce_scatter_tensor(x, operation, ranks, group):
        assert operation == "sum"
        parts, rank = gathered(x, group)
        return sum(parts).chunk(ranks)[rank].clone()

    def shard_dim_alltoall(x, gather_dim, shard_dim, group):
        parts, rank = gathered(x, group)
        return torch.cat(parts, gather_dim).chunk(len(parts), shard_dim)[rank].contiguous()

    for namespace, functions in [
        ("_c10d_functional", [all_gather_into_tensor, all_reduce, reduce_scatter_tensor]),
        ("_dtensor", [shard_dim_alltoall]),
    ]:
        _LIBRARIES.append(torch.library.Library(namespace, "IMPL"))
        for function in functions:
            _LIBRARIES[-1].impl(function.__name__, function, dispatch_key)
