"""Launches kernels on an absent GPU, and reports what its driver was handed. See `uninterpreted`."""

import contextlib
import ctypes
import gc
import io
import os
import re
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tests.kernels.absent_driver import STREAM, OnLaunch, absent_gpu


def _parameter_sizes(ptx):
    sizes = []
    for line in ptx.splitlines():
        if re.match(r"\s*\.param .*_param_\d+", line):
            sizes.append(128 if "[128]" in line else int(re.search(r"\.[a-z](\d+)", line)[1]) // 8)
    return sizes


@contextlib.contextmanager
def _recording(library, script):
    """Gives a list that gets a description of each of the script's launches."""
    kernels = {loaded.compiled.function: loaded.compiled for _, loaded in script.launches}
    launches = []

    @OnLaunch
    def record(config, function, parameters):
        config, sizes = config.contents, _parameter_sizes(kernels[function].asm["ptx"])
        geometry = [*config.grid, *config.block, config.shared_memory, config.stream, config.attribute_count]
        values = [ctypes.string_at(parameters[index], size).hex() for index, size in enumerate(sizes)]
        launches.append([kernels[function].name, function, geometry, values])

    hook = ctypes.c_void_p.in_dll(library, "on_launch")
    hook.value = ctypes.cast(record, ctypes.c_void_p).value
    yield launches
    hook.value = None


def both_ways(capability, *arguments, **keywords):
    """The launches that we make ourselves, and those of Triton's launcher. The passes run twice, on other memory.

    Each time but the first, a pass then goes back to the memory of its first run.
    """
    with absent_gpu(capability) as library:
        from fa_modules.kernels.runtime import program
        from tests.kernels.compiling import run_passes

        direct, expected, launcher_for = [], [], program.launcher_for

        def comparing(script):
            ours, theirs = launcher_for(script), program.through_triton(script)
            assert isinstance(ours, program.DirectLaunches)

            earlier = []  # which also keeps their memory in use

            def launch_all(tensors):
                for memory in (tensors, *earlier[:1]):
                    for launcher, launches in ((ours, direct), (theirs, expected)):
                        with _recording(library, script) as recorded:
                            launcher(memory)
                        assert len(recorded) == len(script.launches)
                        launches += recorded
                earlier.append(tensors)

            return launch_all

        with mock.patch.object(program, "launcher_for", comparing):
            for _ in range(2):
                run_passes(*arguments, **keywords)
        assert all(STREAM in geometry for _, _, geometry, _ in direct)
        return direct, expected


def everyday_use():
    """What each pass compiles and says of it, then the outcomes of launches from new threads and of a refused one."""
    with absent_gpu(90) as library:
        import torch

        import fa_modules as fa
        from fa_modules.kernels.runtime import compiler, program

        q = torch.empty(2, 512, 2, 128, dtype=torch.bfloat16, requires_grad=True)

        def forward():
            return fa.attention(q, q, q, causal=True, backend="flash")

        def compiled_by(work):
            with mock.patch.object(compiler, "compile_kernel", wraps=compiler.compile_kernel) as spy:
                work()
            return sorted(call.args[0].kernel.__name__ for call in spy.call_args_list)

        def outcome():
            try:
                forward()
            except RuntimeError as error:
                return str(error)
            return "launched"

        def outcome_in_new_thread():
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(outcome).result()

        with mock.patch.object(compiler, "_PATIENCE", 0), contextlib.redirect_stderr(io.StringIO()) as terminal:
            ahead, back = compiled_by(forward), compiled_by(lambda: forward().backward(q))
        notices = [line for line in terminal.getvalue().splitlines() if line.startswith("fa_modules")]
        from_threads = [outcome_in_new_thread()]
        with mock.patch.multiple(program, _programs={}, launcher_for=program.through_triton):
            from_threads.append(outcome_in_new_thread())
        ctypes.c_int.in_dll(library, "launch_status").value = 701
        return ahead, back, notices, from_threads, outcome()


def racing_first_calls():
    """Threads all compile one kernel. Gives the lengths of their calls, made again afterwards."""
    with absent_gpu(80):
        import torch

        import fa_modules as fa
        from fa_modules.kernels.runtime import compiler

        lengths, compile_kernel = (40, 50, 60), compiler.compile_kernel
        together, turn = threading.Barrier(len(lengths), timeout=60), threading.Lock()

        def compile_in_a_race(launch):
            together.wait()
            with turn:
                launch.kernel.device_caches.clear()  # as if the others had not finished
                return compile_kernel(launch)

        def call(length):
            q = torch.empty(2, length, 3, 24, dtype=torch.bfloat16)
            return fa.attention(q, q, q, backend="flash").shape[1]

        with mock.patch.object(compiler, "compile_kernel", compile_in_a_race), ThreadPoolExecutor(3) as threads:
            list(threads.map(call, lengths))
        gc.collect()
        return [call(length) for length in lengths]


def without_threads_or_gluon():
    """The kernels launched and the warnings given, when no thread starts and Gluon lacks a name."""
    with absent_gpu(90):
        from triton.experimental.gluon.language.nvidia import hopper

        from fa_modules.kernels.runtime import program
        from tests.kernels.compiling import run_passes

        del hopper.warpgroup_mma_wait
        with (
            warnings.catch_warnings(record=True) as caught,
            mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")),
            mock.patch.object(program, "launcher_for", wraps=program.launcher_for) as spy,
        ):
            warnings.simplefilter("always")
            run_passes(16)
        kernels = [launch.kernel.__name__ for call in spy.call_args_list for launch, _ in call.args[0].launches]
        return kernels, [str(warning.message) for warning in caught if warning.category is RuntimeWarning]


def obstacles():
    """Why the kernels can't run, on machines that each lack something."""
    with absent_gpu(80, probes=True), tempfile.TemporaryDirectory() as cache:
        import torch
        import triton

        from fa_modules.kernels import api
        from fa_modules.kernels.runtime import compiler, driver, probe

        def obstacle(index):
            """Triton compiles anew for each device index."""
            for cached in (driver.libcuda, probe.toolchain_fault):
                cached.cache_clear()
            compiler._loaded.clear()
            with mock.patch.object(triton.runtime.driver.active, "get_current_device", lambda: index):
                return api.unsupported(torch.device("cuda"), 64, 64, "native")

        found = {"healthy": obstacle(0)}
        with mock.patch.object(triton.runtime.driver.active, "get_device_capability", lambda device: (11, 0)):
            found["sm110"] = obstacle(1)
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache, CC=f"{cache}/absent"):
            found["no compiler"] = obstacle(2)
        no_headers = mock.patch("sysconfig.get_paths", return_value={"include": f"{cache}/absent"})
        with mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache), no_headers:
            found["no headers"] = obstacle(3)
        with mock.patch.object(ctypes, "CDLL", side_effect=OSError("no such library")):
            found["no libcuda"] = obstacle(4)
        return found
