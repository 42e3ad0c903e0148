"""The installed command, away from the checkout."""

import os
import shutil
import subprocess

import pytest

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


@pytest.mark.parametrize("publish", [wheel, git_url])
def test_fa_train_runs_once_installed(tmp_path, device, publish):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("fa_modules", "kernels", "configs"):  # a copy, since a build writes beside its sources
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    as_on_windows = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.symlinks", "GIT_CONFIG_VALUE_0": "false"}
    finish(start(*install, publish(source), cwd=tmp_path, **as_on_windows))
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "fa_modules", "fa_modules"]
    assert files_in(site / "fa_modules") == files_in(ROOT / "fa_modules")

    work.mkdir()
    on_gpu = device.type == "cuda"
    settings = [*SHORT, *UNET, "attention=flash", *(["trainer=gpu", "attention.backend=flash"] if on_gpu else [])]
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    output = finish(start(site / "bin" / "fa-train", *settings, cwd=work, gpu=on_gpu, PYTHONPATH=paths))
    (folder,) = work.glob("outputs/*")
    assert f"Attention: {'flash' if on_gpu else 'reference'}" in output and list(losses(folder)) == [1, 2]
