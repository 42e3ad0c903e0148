"""Compiles kernels for an absent GPU. See `uninterpreted`."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
from triton.backends.nvidia import compiler
from triton.compiler import compiler as pipeline

from fa_modules.core.problem import Inputs, Options
from fa_modules.kernels import api
from fa_modules.kernels.hardware import Gpu
from fa_modules.kernels.hopper import tiles as hopper_tiles
from fa_modules.kernels.portable import tiles as portable_tiles
from fa_modules.kernels.runtime import compiler as our_compiler
from fa_modules.kernels.tuning.cases import TableEntry, run_case, runs_on
from fa_modules.kernels.tuning.offline import compiling_for


class Allocated(Exception):
    """Stops a compilation once shared memory is laid out, which saves most of its time."""


def shared_memory(entry, capability):
    """The answer is kept in Triton's cache, under its hash of the kernel's source, its options and the compiler."""
    needs, caches, cache_of = [], [], pipeline.get_cache_manager
    compile_kernel, backend = our_compiler.compile_kernel, compiler.CUDABackend

    def stop(earlier_passes, *_):
        module = make_llir.call_args.args[1]
        earlier_passes.run(module, "allocate")
        needs.append(module.get_int_attr("ttg.shared"))
        caches[-1].put(str(needs[-1]), "shared_memory", binary=False)
        raise Allocated

    def look_up(key):
        caches.append(cache_of(key))
        if known := caches[-1].get_file("shared_memory"):
            needs.append(int(Path(known).read_text()))
            raise Allocated
        return caches[-1]

    def compile_partly(*arguments):
        with contextlib.suppress(Allocated):
            needs.append(compile_kernel(*arguments).metadata.shared)  # the cache had all of it

    with (
        mock.patch.object(backend, "make_llir", autospec=True, side_effect=backend.make_llir) as make_llir,
        mock.patch.object(compiler.nvidia.passes.ttgpuir, "add_to_llvmir", stop),
        mock.patch.object(pipeline, "get_cache_manager", look_up),
        mock.patch.object(our_compiler, "compile_kernel", compile_partly),
        compiling_for(capability, only=entry.kernel),
    ):
        run_case(entry, "cpu")
    (need,) = needs
    return need


def table_needs(family, capability):
    table = (portable_tiles if family == "portable" else hopper_tiles).table()
    rows = table[portable_tiles.gpu_class(Gpu(capability, 0, 0))]
    entries = [TableEntry(family, row, int(dim)) for row in rows for dim, tile in rows[row].items() if tile]
    return {f"{e.row} {e.dim}": shared_memory(e, capability) for e in entries if runs_on(e, capability)}


def run_passes(dim, arithmetic="native", *, batch=(2,), lengths=(512, 512), tensors=(), tangent=False, **options):
    dtype = torch.bfloat16 if arithmetic == "native" else torch.float32
    q, k = (torch.empty(*batch, length, 2, dim, dtype=dtype) for length in lengths)
    pairs = torch.empty(*(1,) * len(batch), 2, *lengths, dtype=dtype)
    offered = {
        "bias": pairs,
        "mask": pairs > 0,
        "sparse_mask": torch.zeros(*(1,) * len(batch), 1, 1, 2048, dtype=torch.int32),
        "query_mask": torch.ones(*batch, lengths[0]),
        "key_mask": torch.ones(*batch, lengths[1]),
        "alibi_slopes": torch.ones(1, 2),
        "cu_seqlens_q": torch.tensor([0, lengths[0]]),
        "cu_seqlens_k": torch.tensor([0, lengths[1]]),
        "seed": torch.tensor([1]),
    }
    inputs = Inputs(q, k, k, **{name: offered[name] for name in tensors})
    settings = Options(0.1, arithmetic, dtype, **options)
    out, lse, saved = api.forward(inputs, settings)
    api.backward(inputs, settings, out, saved, q, lse, inputs.bias is not None)
    if tangent:
        api.tangent(inputs, settings, out, saved, q, k, k, inputs.bias)


def kernels_of(capability, *arguments, **keywords):
    with compiling_for(capability) as compiled:
        run_passes(*arguments, **keywords)
    return sorted({kernel.name for kernel in compiled})


def lengths_compiled(capability):
    """The kernels that the first length compiles, and all that 200 lengths do."""
    hashes = []
    with compiling_for(capability) as compiled:
        for length in range(200):
            q = torch.empty(2, 1 + 3 * length, 3, 24, dtype=torch.bfloat16)
            inputs = Inputs(q, q, q, key_mask=torch.ones(q.shape[:2], dtype=torch.bool))
            options = Options(0.1, "native", q.dtype, window_right=0)
            out, _, saved = api.forward(inputs, options)
            api.backward(inputs, options, out, saved, q, None, False)
            hashes.append(len({kernel.hash for kernel in compiled}))
    return hashes[0], hashes[-1]
