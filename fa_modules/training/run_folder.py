"""A run's `output_dir`: one run writes to it at a time, and nothing else in it is replaced."""

import errno
import logging
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from fa_modules.training import checkpoints
from fa_modules.training.errors import DiskFullError, InputError
from fa_modules.training.files import holds_a_run, numbered, why_disk_full

RESULTS = ("config.yaml", "metrics.csv", "samples.png", "export")

log = logging.getLogger(__name__)


def refuse_to_overwrite(output_dir: Path) -> None:
    """Only an earlier run's results may be replaced, and its export only by resuming it."""
    taken = [name for name in RESULTS if (output_dir / name).exists()]
    if taken and not checkpoints.saved_in(output_dir) and ("export" in taken or not holds_a_run(output_dir)):
        raise InputError(f"output_dir: a run would replace {', '.join(taken)} in {output_dir}. Choose another folder")


@contextmanager
def locked(output_dir: Path, expected_checkpoints: list[Path]) -> Iterator[None]:
    """Hold the folder for this run. The operating system frees the lock when the process ends, however it ends.

    The lock is taken once the input is known to be good, so that a mistyped command leaves no folder behind.
    `expected_checkpoints` are those that the folder held before that.
    """
    with ExitStack() as stack:
        try:
            output_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(output_dir / ".lock", timeout=0))
        except filelock.Timeout:
            raise InputError(
                f"output_dir: another run is using {output_dir}. Wait for it to end, or choose another output_dir"
            ) from None
        except NotImplementedError:
            _warn_of_no_locks(output_dir)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
                raise InputError(f"output_dir: cannot write to {output_dir}: {error.strerror}") from error
            _warn_of_no_locks(output_dir)
        if checkpoints.saved_in(output_dir) != expected_checkpoints:
            raise InputError(f"output_dir: another run saved to {output_dir} as this one started. Repeat the command")
        yield


def _warn_of_no_locks(output_dir: Path) -> None:
    log.warning(f"The file system of {output_dir} has no locks, so nothing keeps a second run out of that folder.")


def set_aside(damaged: Path) -> None:
    """Rename a damaged checkpoint, so that it is neither overwritten nor counted among those to keep."""
    names = numbered(damaged.with_name(f"{damaged.name}.damaged"))
    aside = damaged.rename(next(name for name in names if not name.exists()))
    log.warning(f"{damaged.name} is kept as {aside.name}.")


def replace_export(output_dir: Path, write: Callable[[Path], None]) -> None:
    """A kill at any point leaves no half-written `export/`. `write` may also create nothing."""
    partial, previous, export = output_dir / ".export", output_dir / ".export-previous", output_dir / "export"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        write(partial)
        if partial.exists():
            if export.exists():
                shutil.rmtree(previous, ignore_errors=True)
                export.rename(previous)
            partial.rename(export)
            shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def how_to_resume(output_dir: Path) -> str:
    return f"the command with ckpt_path=last output_dir={shlex.quote(str(output_dir))}"


def last_good_checkpoint(output_dir: Path) -> str:
    saved = checkpoints.saved_in(output_dir)
    return f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint was written"


@contextmanager
def reporting_a_full_disk(output_dir: Path) -> Iterator[None]:
    """Turn a full disk into one line, whichever library's write met it."""
    report_thread_error = threading.excepthook

    def unless_disk_full(failure: threading.ExceptHookArgs) -> None:
        if not why_disk_full(failure.exc_value):  # TensorBoard's thread fails first, and then raises in ours
            report_thread_error(failure)

    threading.excepthook = unless_disk_full
    try:
        yield
    except Exception as error:
        if reason := why_disk_full(error):
            raise DiskFullError(
                f"cannot write to {output_dir}: {reason}. {last_good_checkpoint(output_dir)}. "
                f"Make room, and repeat {how_to_resume(output_dir)}"
            ) from error
        raise
    finally:
        threading.excepthook = report_thread_error
