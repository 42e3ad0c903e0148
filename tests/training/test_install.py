"""The installed command, away from the checkout."""

import os
import shutil
import subprocess

import pytest
from PIL import Image

from tests.training.runs import ROOT, SHORT, UNET, finish, losses, start


def files_in(package):
    return {
        os.path.relpath(os.path.join(folder, name), package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith((".py", ".json", ".yaml", ".typed"))
    }


def wheel(source):
    """Built by way of the source distribution."""
    pytest.importorskip("build")
    finish(start("-m", "build", "--no-isolation", cwd=source))
    return next(source.glob("dist/*.whl"))


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=Test"]):
        subprocess.run([*git, *command], cwd=source, capture_output=True, check=True)
    return f"git+{source.as_uri()}"


def installed(tmp_path, device, publish):
    """A function that runs a command of the installed package in the folder `work`."""
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("fa_modules", "kernels", "configs"):  # a copy, since a build writes beside its sources
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    as_on_windows = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.symlinks", "GIT_CONFIG_VALUE_0": "false"}
    finish(start(*install, publish(source), cwd=tmp_path, **as_on_windows))
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "fa_modules", "fa_modules"]
    assert files_in(site / "fa_modules") == files_in(ROOT / "fa_modules")

    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    place = {"cwd": tmp_path / "work", "gpu": device.type == "cuda", "PYTHONPATH": paths}
    return lambda name, *arguments: finish(start(site / "bin" / name, *arguments, **place))


def test_fa_train_runs_from_a_git_url(tmp_path, device):
    command, on_gpu = installed(tmp_path, device, git_url), device.type == "cuda"
    (tmp_path / "work").mkdir()
    output = command("fa-train", *SHORT, *UNET, *(["trainer=gpu", "attention.backend=flash"] if on_gpu else []))
    (folder,) = tmp_path.glob("work/outputs/*")
    assert f"Attention: {'flash' if on_gpu else 'reference'}" in output and list(losses(folder)) == [1, 2]


def test_the_example_of_an_own_model_trains_resumes_and_samples_from_a_wheel(tmp_path, device):
    command = installed(tmp_path, device, wheel)
    work = shutil.copytree(ROOT / "examples" / "own_model", tmp_path / "work")
    job = ["--config-dir", "conf", *SHORT, "trainer=auto", "model=my_unet", "data=my_shapes", "output_dir=run"]
    command("fa-train", *job)
    assert "Resuming from" in command("fa-train", *job, "ckpt_path=last", "trainer.max_steps=3")
    assert list(losses(work / "run")) == [1, 2, 3]
    command("fa-sample", "run", "--prompt", "2", "--count", "1", "--steps", "2")
    assert Image.open(work / "samples" / "2-seed0-000.png").size == (16, 16)
