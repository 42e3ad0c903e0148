"""A run's saved work outlives a second run, a forgotten key, a damaged file, a full disk and a badly timed kill."""

import shutil
import signal
import time

import pytest
import torch

from fa_modules.training.checkpoints import path_for
from fa_modules.training.errors import DiskFullError, InputError
from tests.training.runs import (
    DIT,
    SAMPLES,
    SHORT,
    UNET,
    Command,
    assert_same_state,
    checkpoint,
    finish,
    losses,
    metrics,
    probe,
    run,
    saved,
)

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

FOUR_STEPS = [*DIT, *SAMPLES, "trainer.max_steps=4", "checkpoint.every_n_steps=1", "evaluation.every_n_steps=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *FOUR_STEPS, "checkpoint.keep=null")


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def steps_saved(folder):
    return [int(name[5:12]) for name in saved(folder) if name.endswith(".ckpt")]


def untimed(folder):
    return [{name: value for name, value in row.items() if name == "step" or "/" in name} for row in metrics(folder)]


@pytest.mark.parametrize("step", [1, 3], ids=["before its first save", "after it"])
def test_a_second_run_is_refused_until_the_first_is_killed(unbroken, tmp_path, step):
    first = Command(*SHORT, *FOUR_STEPS, "data.num_workers=1", probe("Linger", step=step), f"output_dir={tmp_path}")
    try:
        while not (tmp_path / "lingering").exists():
            assert first.process.is_alive(), finish(first)
            time.sleep(0.05)
        config = (tmp_path / "config.yaml").read_bytes()
        with pytest.raises(InputError, match="output_dir: another run is using"):
            run(tmp_path, *FOUR_STEPS, "ckpt_path=last", "seed=1")
        assert (tmp_path / "config.yaml").read_bytes() == config
    finally:
        first.kill()
    while first.process.is_alive():
        time.sleep(0.01)
    assert_same_state(run(tmp_path, *FOUR_STEPS, "ckpt_path=last"), unbroken)


def test_a_resume_keeps_what_the_run_was_told_to_keep(copy):
    run(copy, *FOUR_STEPS, "trainer.max_steps=7", "ckpt_path=last")
    assert steps_saved(copy) == [1, 2, 3, 4, 5, 6, 7]
    run(copy, *FOUR_STEPS, "trainer.max_steps=10", "ckpt_path=last", "checkpoint.keep=1")
    assert steps_saved(copy) == [1, 2, 3, 4, 5, 6, 7, 10]


def test_a_lower_limit_applies_to_new_checkpoints(tmp_path):
    run(tmp_path, *DIT, "trainer.max_steps=4", "checkpoint.every_n_steps=1", "checkpoint.keep=4")
    run(tmp_path, *DIT, "trainer.max_steps=6", "checkpoint.every_n_steps=1", "checkpoint.keep=1", "ckpt_path=last")
    assert steps_saved(tmp_path) == [3, 4, 6]


def test_a_checkpoint_moved_out_of_the_checkpoints_folder_is_never_pruned(tmp_path):
    run(tmp_path, *DIT, "trainer.max_steps=1", "checkpoint.keep=1")
    favourite = path_for(tmp_path, 1).rename(tmp_path / "step-0000001.ckpt")
    run(tmp_path, *DIT, "ckpt_path=last")
    assert favourite.exists() and steps_saved(tmp_path) == [2]


def zero_a_weight(path):
    content = path.read_bytes()
    weight = torch.load(path, weights_only=True)["state_dict"]["network.text_in.weight"]
    start = content.index(weight.numpy().tobytes())
    path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("damage", "ckpt_path"),
    [(zero_a_weight, "last"), (cut_short, "{}"), (cut_short, "{}/checkpoints/step-0000003.ckpt")],
)
def test_a_damaged_checkpoint_is_named_and_the_run_goes_on_from_the_one_before(unbroken, copy, damage, ckpt_path):
    damage(path_for(copy, 4))
    run(copy, *FOUR_STEPS, f"ckpt_path={ckpt_path.format(copy)}")
    assert "step-0000004.ckpt is damaged" in (copy / "train.log").read_text()
    assert_same_state(copy, unbroken)
    assert untimed(copy) == untimed(unbroken) and "step-0000004.ckpt.damaged" in saved(copy)


def test_a_damaged_checkpoint_is_never_replaced_by_a_guess(copy):
    zero_a_weight(path_for(copy, 4))
    with pytest.raises(InputError, match=r"step-0000004.ckpt is damaged.*checkpoints takes the newest intact one"):
        run(copy, *FOUR_STEPS, f"ckpt_path={path_for(copy, 4)}")
    for step in (1, 2, 3):
        path_for(copy, step).write_bytes(b"")
    with pytest.raises(InputError, match=r"no checkpoint is intact.*new output_dir"):
        run(copy, *FOUR_STEPS, "ckpt_path=last")
    assert steps_saved(copy) == [1, 2, 3, 4]


def test_a_full_disk_gives_one_line_and_spares_the_last_checkpoint(unbroken, tmp_path):
    job = [*SHORT, *FOUR_STEPS, "checkpoint.keep=1", probe("FillDisk", step=3), f"output_dir={tmp_path}"]
    output = finish(Command(*job), returncode=1)
    assert "Traceback" not in output and saved(tmp_path) == ["step-0000002.ckpt"]
    assert output.splitlines()[-1].startswith(f"Error: cannot write to {tmp_path}: File too large. The last good")
    assert_same_state(run(tmp_path, *FOUR_STEPS, "ckpt_path=last"), unbroken)


@pytest.mark.parametrize("name", [".samples.png.partial", ".metrics.csv.partial", ".config.yaml.partial"])
def test_a_full_disk_is_named_whichever_file_meets_it(tmp_path, name):
    (tmp_path / name).symlink_to("/dev/full")
    if not (tmp_path / name).exists():
        pytest.skip("needs /dev/full")
    with pytest.raises(DiskFullError, match="No space left on device"):
        run(tmp_path, *FOUR_STEPS)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP"])
def test_a_schedulers_warning_saves_the_run(unbroken, tmp_path, name):
    job = [*SHORT, *FOUR_STEPS, "checkpoint.every_n_steps=null", "data.num_workers=1", f"output_dir={tmp_path}"]
    output = finish(Command(*job, probe("Terminate", step=3, by=name)), returncode=1)
    assert f"stopped by {name}, and step 3 is saved" in output
    assert_same_state(run(tmp_path, *FOUR_STEPS, "ckpt_path=last"), unbroken)


@pytest.mark.parametrize("step", [2, 4])
def test_a_kill_during_sampling_costs_no_picture_and_no_row(unbroken, tmp_path, step):
    job = [*SHORT, *FOUR_STEPS, probe("KillDuringSampling", step=step), f"output_dir={tmp_path}"]
    finish(Command(*job), returncode=-signal.SIGKILL)
    assert list(losses(tmp_path)) == list(range(1, step))
    for _ in range(2):  # and a finished run is left as it is
        run(tmp_path, *FOUR_STEPS, "ckpt_path=last")
        assert untimed(tmp_path) == untimed(unbroken)
    for picture in ("samples.png", "samples/step-0000002.png", "samples/step-0000004.png"):
        assert (tmp_path / picture).read_bytes() == (unbroken / picture).read_bytes()


def test_a_run_that_used_up_its_time_still_gets_its_picture(tmp_path):
    job = [*FOUR_STEPS, "trainer.max_time='00:01:00:00'"]
    path = path_for(run(tmp_path, *job, "trainer.max_steps=1"), 1)
    late = checkpoint(tmp_path)
    late["callbacks"]["Timer"]["time_elapsed"]["train"] = 4000
    torch.save(late, path)
    for result in ("samples.png", "metrics.csv"):
        (tmp_path / result).unlink()
    run(tmp_path, *job, "ckpt_path=last")
    assert (tmp_path / "samples.png").exists() and list(losses(tmp_path)) == [1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.image_size=50000", "data.image_size: expected at most 8192"),
        ("data.batch_size=32000000", r"data.batch_size: a batch of 32,000,000 needs at least [\d,]+ GiB"),
        ("data.image_size=4096 data.batch_size=1000000", "needs at least 62,500 GiB.*data.image_size=4096"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", *UNET, *overrides.split())
    assert not list(tmp_path.iterdir())


def test_measuring_a_large_batch_leaves_training_as_it_was(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("fa_modules.training.memory.SMALL_BATCH_BYTES", 0)
    assert_same_state(run(tmp_path, *FOUR_STEPS), unbroken)


def test_the_allocators_error_names_the_keys(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match=r"Lower data.batch_size=4 .* smaller model"):
        run(tmp_path, *DIT, f"model.width={2**26}")
