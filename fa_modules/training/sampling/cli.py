"""The command line of `fa-sample`."""

import argparse
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from fa_modules.training.cli import prepare_command
from fa_modules.training.errors import InputError, is_out_of_memory

FLAG_OF_KEY = {"task.sampling_steps": "--steps", "task.prompts": "--prompt", "attention.backend": "--backend"}


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    prepare_command()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fa_modules.training").setLevel(logging.INFO)
    from fa_modules.training.files import why_disk_full
    from fa_modules.training.sampling.drawing import draw

    try:
        draw(**vars(options))
    except InputError as error:
        message = str(error)
        for key, flag in FLAG_OF_KEY.items():
            message = message.replace(key, flag)
        raise SystemExit(f"Error: {message}") from None
    except KeyboardInterrupt:
        raise SystemExit(f"Stopped. The finished samples are in {options.output}") from None
    except (OSError, RuntimeError, MemoryError) as error:
        if reason := why_disk_full(error):
            raise SystemExit(f"Error: cannot write to {options.output}: {reason}") from None
        if is_out_of_memory(error):
            raise SystemExit(f"Error: out of memory. Lower --batch-size {options.batch_size}") from None
        raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fa-sample", description="Draw images from a trained diffusion model.")
    add = parser.add_argument
    add("source", metavar="RUN", help="a run's folder, a checkpoint, an export, or a diffusers model by folder or name")
    add(
        "--prompt",
        dest="prompts",
        metavar="TEXT",
        nargs="+",
        action="extend",
        help="captions or labels, each in its own quotes (default: those of the run's samples.png)",
    )
    add("--count", type=_positive, default=4, help="images for each prompt (default: 4)")
    add("--seed", type=int, default=0, help="the same seed gives the same images (default: 0)")
    add("--steps", type=_positive, help="denoising steps (default: the run's task.sampling_steps)")
    add("--guidance", type=_scale, help="classifier-free guidance; 1 is none (default: the run's task.guidance_scale)")
    add("--output", type=Path, default=Path("samples"), help="a folder; no file in it is replaced (default: samples)")
    add("--batch-size", type=_positive, default=8, help="images drawn at once (default: 8)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--backend", choices=["auto", "flash", "reference", "sdpa"], default="auto", help="of attention")
    add("--trust-code", action="store_true", help="let the run's config call functions to build its model")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _scale(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of at least 0, got {text!r}")
    return value
