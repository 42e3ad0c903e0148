"""The command line of `fa-train` and `train.py`."""

import argparse
import logging
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from fa_modules.training.errors import DiskFullError, InputError, NonFiniteError

if TYPE_CHECKING:
    from omegaconf import DictConfig


def prepare_command() -> None:
    """What `fa-train` and `fa-sample` both do first."""
    missing = [name for name in ("hydra", "lightning", "diffusers", "ftfy") if find_spec(name) is None]
    if missing:
        raise SystemExit(f"Training needs {', '.join(missing)}. Install the extra: pip install 'fa-modules[train]'")
    sys.path.append(os.getcwd())  # so that a _target_ can name a module beside the user's configs


def main() -> None:
    prepare_command()
    import hydra

    from fa_modules.training.config import missing_option, with_text_quoted

    sys.argv[1:] = map(with_text_quoted, sys.argv[1:])
    # The processes that DDP starts inherit this, and so agree on the default output_dir.
    os.environ.setdefault("FA_TRAIN_RUN", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}")
    try:
        # Python 3.14's argparse checks that each help text is a string, and one of Hydra 1.3's is not.
        with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
            hydra.main(config_path="pkg://fa_modules.configs", config_name="train", version_base="1.3")(_job)()
    except SystemExit as stop:  # Hydra prints its error, and exits while handling it
        if advice := missing_option(stop.__context__):
            raise SystemExit(f"Error: {advice}") from None
        raise


def _job(config: "DictConfig") -> None:
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    from fa_modules.training.memory import OutOfMemoryError
    from fa_modules.training.run import run

    # Lightning's notices repeat ours, and its own handler would print its warnings a second time.
    logging.getLogger("lightning").propagate = False
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for client in ("httpx", "httpx2"):  # they would list each request to the hub
        logging.getLogger(client).setLevel(logging.WARNING)
    hydra = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN:
        config.output_dir = str(Path(str(config.output_dir), str(hydra.job.num)))
    try:
        run(config)
    except (InputError, NonFiniteError, DiskFullError, OutOfMemoryError) as error:
        raise SystemExit(f"Error: {error}") from None
