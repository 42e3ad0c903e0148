"""Nothing is lost: not to a stop, a kill, a NaN or a careless command."""

import os
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from fa_modules.training.batches import Batches, BatchStream
from fa_modules.training.checkpoints import path_for
from fa_modules.training.errors import InputError, NonFiniteError
from fa_modules.training.metrics import CsvLog
from tests.training.runs import (
    DIT,
    SHORT,
    UNET,
    Command,
    assert_same_state,
    checkpoint,
    finish,
    losses,
    probe,
    run,
    saved,
)

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

FIVE_STEPS = [*DIT, "model.dropout=0.1", "trainer.max_steps=5"]
FORMAT_1 = Path(__file__).parent / "format-1.ckpt"
FORMAT_1_SETTINGS = ["model=dit", "model.width=4", "model.depth=1", "model.heads=1", "model.patch_size=1"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), *FIVE_STEPS, "checkpoint.every_n_steps=1", "checkpoint.keep=null")


@pytest.mark.parametrize(
    "settings",
    [
        [*UNET, "model.dropout=0.1"],
        [*DIT, "trainer.accumulate_grad_batches=3", "data.batch_size=200", "task.target=flow"],  # several epochs
        [*DIT, "trainer.precision=bf16-mixed", "ema.decay=null", "data.num_workers=1"],
    ],
    ids=["unet", "accumulation", "workers"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, settings):
    whole = run(tmp_path / "whole", *settings, "trainer.max_steps=5")
    for steps in (2, 3, 5):
        pieces = run(tmp_path / "pieces", *settings, f"trainer.max_steps={steps}", "ckpt_path=last")
    assert_same_state(pieces, whole)
    assert losses(pieces) == losses(whole)
    assert saved(pieces) == ["step-0000003.ckpt", "step-0000005.ckpt"]


def test_the_ranks_see_each_example_once_an_epoch_and_never_a_held_out_one():
    batches = Batches(TensorDataset(torch.arange(33)), seed=0, batch_size=3, num_workers=0, validation_size=100)
    streams = [BatchStream(batches, rank, world_size=2) for rank in range(2)]
    first, second = torch.cat([stream[number][0] for number in range(10) for stream in streams]).view(2, 30).tolist()
    assert first != second and sorted(first) == sorted(second)
    assert sorted(first + batches.validation_indices) == list(range(33))


def test_kill_9_during_a_save_leaves_a_checkpoint_that_resumes(unbroken, tmp_path):
    sabotage = ["checkpoint.every_n_steps=2", probe("KillDuringSave", step=4), f"output_dir={tmp_path}"]
    finish(Command(*SHORT, *FIVE_STEPS, *sabotage), returncode=-signal.SIGKILL)
    assert saved(tmp_path) == [".step-0000004.ckpt.partial", "step-0000002.ckpt"]
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("1")  # half a row
    run(tmp_path, *FIVE_STEPS, "ckpt_path=last")
    assert_same_state(tmp_path, unbroken)
    assert losses(tmp_path) == losses(unbroken) and len((tmp_path / "metrics.csv").read_text().splitlines()) == 6
    assert saved(tmp_path) == ["step-0000002.ckpt", "step-0000005.ckpt"]


@pytest.fixture
def in_a_terminal():
    """Ctrl-C has Python's own handler, however the tests were started."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_saves_the_step_that_it_arrives_in(in_a_terminal, tmp_path, workers, name):
    settings, handler = [*FIVE_STEPS, "trainer.accumulate_grad_batches=4"], signal.getsignal(signal.Signals[name])
    with pytest.raises(SystemExit, match=f"stopped by {name}, and step 3 is saved"):
        run(tmp_path, *settings, f"data.num_workers={workers}", probe("Terminate", step=3, by=name))
    assert saved(tmp_path) == ["step-0000003.ckpt"] and signal.getsignal(signal.Signals[name]) == handler
    assert_same_state(run(tmp_path, *settings, "ckpt_path=last"), run(tmp_path / "whole", *settings))


def test_a_second_ctrl_c_stops_at_once(in_a_terminal, tmp_path, capfd):
    with pytest.raises(SystemExit):
        run(tmp_path, *FIVE_STEPS, "checkpoint.every_n_steps=2", probe("Terminate", step=3, by="SIGINT", times=2))
    assert saved(tmp_path) == ["step-0000002.ckpt"] and "Press Ctrl-C again" in capfd.readouterr().err


def test_ctrl_c_saves_when_it_has_also_ended_the_reader_of_the_output(in_a_terminal, tmp_path):
    """As in `fa-train 2>&1 | tee log`."""
    stderr, (reader, writer) = os.dup(2), os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    try:
        with pytest.raises(SystemExit, match="step 3 is saved"):
            run(tmp_path, *FIVE_STEPS, probe("Terminate", step=3, by="SIGINT"))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(writer)
    assert saved(tmp_path) == ["step-0000003.ckpt"]


def test_a_run_in_the_background_ignores_ctrl_c(in_a_terminal, unbroken, tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert_same_state(run(tmp_path, *FIVE_STEPS, probe("Terminate", step=3, by="SIGINT")), unbroken)


def test_a_resume_with_more_accumulation_takes_whole_steps(unbroken, tmp_path):
    settings = ["trainer.accumulate_grad_batches=3", "trainer.max_steps=7", probe("Recorder")]
    run(tmp_path, *FIVE_STEPS, *settings, f"ckpt_path={unbroken}")
    assert len(torch.load(tmp_path / "rank-0.pt", weights_only=True)["images"]) == 2 * 3


def test_a_run_goes_on_with_other_data_only_in_a_new_folder(unbroken, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "black.png")
    other = [*FIVE_STEPS, "data=folder", f"data.root={tmp_path}", "data.channels=1", "data.image_size=8"]
    branch = run(tmp_path / "branch", *other, "trainer.max_steps=6", f"ckpt_path={unbroken}")
    with pytest.raises(InputError, match=r"(?s)used another data set.*folder.*digits"):
        run(branch, *FIVE_STEPS, "trainer.max_steps=7", "ckpt_path=last")
    assert saved(branch) == ["step-0000006.ckpt"]


def test_a_request_to_stop_ends_the_run_on_a_whole_step(tmp_path):
    settings = [*DIT, "trainer.accumulate_grad_batches=2"]
    limited = run(tmp_path / "limited", *settings, probe("Stop"))
    assert saved(limited) == ["step-0000001.ckpt"]
    assert_same_state(run(limited, *settings, "ckpt_path=last"), run(tmp_path / "whole", *settings))


@pytest.mark.parametrize(
    ("what", "step", "message"),
    [("batch", 3, "the loss became nan at step 3"), ("gradient", 4, "the weights became non-finite at step 4")],
)
def test_nan_stops_the_run_and_spares_the_good_checkpoint(unbroken, tmp_path, what, step, message):
    settings = ["checkpoint.every_n_steps=2", "checkpoint.keep=1", "trainer.log_every_n_steps=100"]
    with pytest.raises(NonFiniteError, match=f"{message}. The last good checkpoint is .*step-0000002.ckpt"):
        run(tmp_path, *FIVE_STEPS, *settings, probe("Poison", step=step, what=what))
    assert saved(tmp_path) == ["step-0000002.ckpt"]
    assert_same_state(run(tmp_path, *FIVE_STEPS, "ckpt_path=last"), unbroken)


@pytest.mark.parametrize("attention", ["sdpa", "reference"])
def test_a_checkpoint_loads_under_any_attention(tmp_path, attention):
    first = run(tmp_path / "first", *UNET, "trainer.max_steps=1")
    other = run(tmp_path / "other", *UNET, f"attention={attention}", f"ckpt_path={first}")
    assert losses(other) == pytest.approx({2: losses(run(first, *UNET, "ckpt_path=last"))[2]}, rel=1e-5)


def test_optimiser_settings_given_at_a_resume_take_effect(unbroken, tmp_path):
    earlier = unbroken / "checkpoints" / "step-0000002.ckpt"
    run(tmp_path, *FIVE_STEPS, f"ckpt_path={earlier}", "optimizer.lr=0.5", "optimizer.weight_decay=0.25")
    group = checkpoint(tmp_path)["optimizer_states"][0]["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (0.5, 0.25)
    assert "optimizer.weight_decay was 0.0, is 0.25" in (tmp_path / "train.log").read_text()


def test_a_finished_run_resumes_to_no_further_step(unbroken, tmp_path):
    run(tmp_path, *FIVE_STEPS, f"ckpt_path={unbroken}")
    assert "Finished at step 5" in (tmp_path / "train.log").read_text()


def test_a_folder_that_holds_a_run_is_not_overwritten(unbroken):
    before = {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}
    for ckpt_path in ("null", unbroken / "checkpoints" / "step-0000002.ckpt"):
        with pytest.raises(InputError, match=r"already holds a run, up to step-0000005.ckpt.*ckpt_path=last"):
            run(unbroken, *FIVE_STEPS, f"ckpt_path={ckpt_path}")
    assert before == {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}


@pytest.mark.parametrize("change", ["model.depth=2", "model.heads=1", "task.target=flow", "ema.decay=null"])
def test_a_checkpoint_of_another_model_is_refused_with_the_difference(unbroken, tmp_path, change):
    with pytest.raises(InputError, match=f"(?s)another model.*{change.split('=')[0]} was"):
        run(tmp_path, *FIVE_STEPS, f"ckpt_path={unbroken}", change)


def test_a_setting_may_be_spelled_out_at_a_resume(unbroken, tmp_path):
    assert_same_state(run(tmp_path, *FIVE_STEPS, f"ckpt_path={path_for(unbroken, 4)}", "task.target=v"), unbroken)


@pytest.mark.parametrize(
    ("encoding", "separator", "steps"), [("utf-8-sig", ",", [1, 2, 3]), ("utf-8", ";", [3]), ("utf-16", "\t", [3])]
)
def test_metrics_that_a_spreadsheet_has_saved_are_kept(tmp_path, encoding, separator, steps):
    table = run(tmp_path, *DIT) / "metrics.csv"
    table.write_text(table.read_text().replace(",", separator), encoding=encoding)
    as_saved = table.read_bytes()
    assert list(losses(run(tmp_path, *DIT, "trainer.max_steps=3", "ckpt_path=last"))) == steps
    assert [path.read_bytes() for path in tmp_path.glob("metrics.*.csv")] == [as_saved] * (steps == [3])


@pytest.mark.parametrize("ending", ["", "\n", "\n2", "\n21,0."])  # an editor's, ours, and those of a killed run
def test_only_the_rows_up_to_the_checkpoint_are_kept(tmp_path, ending):
    (tmp_path / "metrics.csv").write_text("step,train/loss\n20,0.5" + ending)
    CsvLog(tmp_path / "metrics.csv", steps_done=20).log_metrics({"train/loss": 0.25}, 21)
    assert losses(tmp_path) == {20: 0.5, 21: 0.25}


def test_files_that_are_not_our_checkpoints_are_named(unbroken, tmp_path):
    newer = checkpoint(unbroken)
    newer["fa_modules"]["format_version"] = 99
    contents = {"has format 99": newer, "not written by this trainer": {"a": torch.ones(1)}, "is damaged": Path(".")}
    path = tmp_path / "given.ckpt"
    for message, content in contents.items():  # the last is an object that only an unsafe load would build
        torch.save(content, path)
        with pytest.raises(InputError, match=f"given.ckpt .*{message}"):
            run(tmp_path / "run", *FIVE_STEPS, f"ckpt_path={path}")
    path.write_bytes(FORMAT_1.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        run(tmp_path / "run", *FIVE_STEPS, f"ckpt_path={path}")


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The file is never made again: it stands for the checkpoints that users have."""
    stored = torch.load(FORMAT_1, weights_only=True)
    assert (stored["fa_modules"]["format_version"], stored["global_step"]) == (1, 2)
    assert stored["fa_modules"]["objective"] == {"target": "v", "schedule": "squaredcos_cap_v2 in 1000 steps"}
    run(tmp_path, *FORMAT_1_SETTINGS, "trainer.max_steps=3", "optimizer.lr=0", f"ckpt_path={FORMAT_1}")
    resumed = checkpoint(tmp_path)
    assert resumed["optimizer_states"][0]["state"][0]["step"] == 3
    for name, weight in stored["state_dict"].items():
        assert name.startswith("ema.") or torch.equal(resumed["state_dict"][name], weight)
