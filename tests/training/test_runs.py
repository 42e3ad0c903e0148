"""What a run does and leaves, under each model and setting."""

import shutil
import sys

import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fa_modules.training import train
from fa_modules.training.cli import main
from fa_modules.training.config import checked, compose
from fa_modules.training.errors import InputError
from tests.training.runs import DIT, ROOT, SAMPLES, SHORT, UNET, assert_same_state, checkpoint, losses, metrics, run

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), *UNET, *SAMPLES)


@pytest.fixture
def command(monkeypatch, tmp_path):
    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("FA_TRAIN_RUN", "named")
        monkeypatch.setattr(sys, "argv", ["fa-train", *arguments])
        main()

    return call


def test_a_run_says_what_it_does_and_leaves_its_results(plain):
    log = (plain / "train.log").read_text()
    assert "Attention: reference" in log and "need a CUDA GPU" in log and "step 2/2" in log
    last = metrics(plain)[-1]
    assert last["step"] == 2 and last["lr"] == pytest.approx(0.128 / 16)
    assert last["examples_per_s"] == pytest.approx(10 * 1000 / last["step_ms"], rel=1e-4)
    assert last["peak_memory_mib"] > 10 and 0 < last["validation/loss"] < 10
    assert Image.open(plain / "samples.png").width > 10 * 56
    assert OmegaConf.load(plain / "config.yaml").model.widths == [8, 16]
    events = EventAccumulator(str(plain / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("train/loss")} == pytest.approx(losses(plain))
    assert events.Tags()["images"] == ["samples"]


@pytest.mark.parametrize("override", ["attention=sdpa", "attention=reference", "gradient_checkpointing=true"])
def test_settings_that_change_no_mathematics_give_the_same_losses(plain, tmp_path, override):
    assert losses(run(tmp_path, *UNET, "data.batch_size=10", override)) == pytest.approx(losses(plain), rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.gpu)])
def test_mixed_precision_is_close_to_fp32(tmp_path, precision):
    settings = [*UNET, *SAMPLES, "trainer=auto", "attention=reference"]
    full = losses(run(tmp_path / "full", *settings))[1]
    mixed = losses(run(tmp_path / "mixed", *settings, f"trainer.precision={precision}", "audit.every_n_steps=2"))[1]
    assert mixed != full and mixed == pytest.approx(full, rel=2e-2)


def test_the_transformer_trains_alike_under_every_attention_and_with_checkpointing_and_compile(tmp_path):
    # Its output and gates start at zero, so attention reaches the loss from the third step on.
    longer = [*DIT, "trainer.max_steps=6", "optimizer.lr=0.03"]
    expected = losses(run(tmp_path / "reference", *longer, "attention=reference"))
    assert losses(run(tmp_path / "sdpa", *longer, "attention=sdpa")) == pytest.approx(expected, rel=1e-4)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        folder = run(tmp_path / "compiled", *longer, "compile=true", "gradient_checkpointing=true")
    assert graphs and losses(folder) == pytest.approx(expected, rel=1e-4)
    assert checkpoint(folder)["state_dict"].keys() == checkpoint(tmp_path / "sdpa")["state_dict"].keys()


def test_the_kernels_train_the_unet_as_the_reference_does(tmp_path, device, kernel_calls):
    settings = [*UNET, "trainer=auto", "data.batch_size=2", "data.validation_size=0", "trainer.max_steps=1"]
    reference = run(tmp_path / "reference", *settings, "attention=reference")
    assert not kernel_calls
    flash = run(tmp_path / "flash", *settings, "attention.backend=flash")
    assert kernel_calls.forward == kernel_calls.backward == 8  # self- and cross-attention in four blocks
    assert "Attention: flash" in (flash / "train.log").read_text()
    assert losses(flash) == pytest.approx(losses(reference), rel=1e-3)
    # After one step Adam's first moment is a tenth of the gradient.
    ours, exact = (
        torch.cat([state["exp_avg"].flatten() for state in checkpoint(folder)["optimizer_states"][0]["state"].values()])
        for folder in (flash, reference)
    )
    assert (ours - exact).norm() < 5e-3 * exact.norm()


@pytest.mark.parametrize("target", ["noise", "v", "flow"])
def test_each_target_is_learnt(tmp_path, target):
    settings = ["trainer.max_steps=40", "evaluation.every_n_steps=5", "data.batch_size=16", "data.validation_size=16"]
    rows = metrics(run(tmp_path, *DIT, *settings, f"task.target={target}", "trainer.log_every_n_steps=40"))
    assert rows[-1]["validation/loss"] < 0.75 * rows[1]["validation/loss"]


def test_the_average_trails_the_weights(tmp_path):
    one = checkpoint(run(tmp_path, *DIT, "trainer.max_steps=1", "ema.decay=0.15"))["state_dict"]
    two = checkpoint(run(tmp_path, *DIT, "ema.decay=0.15", "ckpt_path=last"))["state_dict"]
    name = "patch_out.weight"
    torch.testing.assert_close(one[f"ema.{name}"], 0.9 * one[f"network.{name}"])  # from zero, with the young decay
    torch.testing.assert_close(two[f"ema.{name}"], 0.15 * one[f"ema.{name}"] + 0.85 * two[f"network.{name}"])


def test_gradients_are_clipped_and_the_rate_follows_its_schedule(tmp_path):
    run(tmp_path / "one", *DIT, "trainer.max_steps=1", "trainer.gradient_clip_val=1e-3")
    moments = checkpoint(tmp_path / "one")["optimizer_states"][0]["state"].values()
    assert torch.cat([state["exp_avg"].flatten() for state in moments]).norm() == pytest.approx(1e-4, rel=1e-3)
    rows = metrics(run(tmp_path / "four", *DIT, "trainer.max_steps=4", "optimizer.lr=0.01", "optimizer.decay_steps=3"))
    assert [row["lr"] for row in rows] == pytest.approx([0.005, 0.0075, 0.0025, 0])


def test_accumulation_logs_the_mean_loss_and_counts_optimiser_steps(tmp_path):
    settings = [*DIT, "data.batch_size=64"]
    alone = losses(run(tmp_path / "alone", *settings))
    accumulated = losses(run(tmp_path / "accumulated", *settings, "trainer.accumulate_grad_batches=3"))
    assert list(accumulated) == [1, 2] and accumulated[1] == pytest.approx(alone[1], rel=0.1)


def test_audits_report_and_leave_training_as_it_was(tmp_path):
    settings = [*UNET, "model.dropout=0.1", "trainer.max_steps=3"]
    audited = run(tmp_path / "audited", *settings, "audit.every_n_steps=2")
    rows = [row for row in metrics(audited) if "audit/worst_error" in row]
    assert [row["step"] for row in rows] == [0, 2] and all(0 < row["audit/worst_error"] < 1e-4 for row in rows)
    assert "Audit at step 2" in (audited / "train.log").read_text()
    assert_same_state(audited, run(tmp_path / "plain", *settings))


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_config_composes(path):
    needs = ["data.root=."] if path.stem == "folder" else []
    config = checked(compose([f"{path.parent.name}={path.stem}", *needs]))
    assert all("_target_" in config[group] for group in ("data", "model", "task"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=abc", "seed: expected a whole number of at least 0, got 'abc'"),
        ("trainer.max_steps=0", "trainer.max_steps: expected a whole number of at least 1, got 0"),
        ("trainer.precision=fp16", "trainer.precision: expected one of .*16-mixed, got 'fp16'"),
        ("+trainer.max_step=3", "trainer: .*max_step"),
        ("trainer.max_time=soon", "trainer: .*'soon'.*DD:HH:MM:SS"),
        ("attention.precision=half", "attention.precision .*'half'"),
        ("attention.backend=triton", "attention.backend .*'triton'"),
        ("attention=sdpa audit.every_n_steps=1", "audit.every_n_steps: attention=sdpa"),
        ("data.batch_size=1.5", "data.batch_size: expected a whole number"),
        ("data.channels=2", "data.channels: expected 1 or 3, got 2"),
        ("data.image_size=7", "data.image_size: expected a multiple of 2"),
        ("data=folder", "data.root has no default"),
        ("data.root=x", "data.root: .* Choose data=alignments or data=fashion_mnist or data=folder$"),
        ("model=dit", "model.widths: .* Choose model=unet or model=unet_letters or model=unet_text$"),
        ("attention=sdpa attention.precision=fp32", "attention.precision: .* Choose attention=flash"),
        ("+max_steps=3", "max_steps: is no setting. Expected one of .*trainer"),
        ("+ema.decya=0.9", "ema.decya: is no setting. Expected one of decay"),
        ("~model._target_", "model: expected a _target_"),
        ("~seed", "seed: cannot be removed"),
        ("ema=null", "ema: expected the keys decay, got None"),
        ("optimizer=null", "optimizer: expected a group of settings, got None"),
        ("+trainer.overfit_batches=1", "trainer.overfit_batches: .* Use data=folder"),
        ("+data.colour=true", "data.colour: is no setting of digits, which has image_size, channels"),
        ("~data.batch_size", "data.batch_size: expected a whole number"),
        ("+trainer.max_epochs=3", "trainer.max_epochs: .* Use trainer.max_steps"),
        ("+trainer.val_check_interval=3", "trainer.val_check_interval: .* Use evaluation.every_n_steps"),
        ("+trainer.logger=true", "trainer.logger: expected a _target_"),
        ("trainer.max_time=10", "trainer.max_time: expected DD:HH:MM:SS or null, got 10"),
        ("model.attention_levels=[no,yes]", "model.attention_levels: expected true or false"),
        ("model.widths=[8,16,16]", "model.attention_levels: expected true or false for each of 3 widths"),
        ("model.head_dim=5", "model.head_dim: expected a divisor of the width 16, got 5"),
        ("model.pretrained=./missing/folder", "model.pretrained: .*missing/folder"),
        ("model.text_encoder=./missing/folder", "model.text_encoder: .*missing/folder"),
        ("task.target=x0", "task.target: expected one of noise, v, flow, null, got 'x0'"),
        ("task.prompts=seven", "task.prompts: expected a list"),
        ("optimizer.lr=-1", "optimizer.lr: expected a number of at least 0, got -1"),
        ("ema.decay=1", "ema.decay: expected a number of at least 0 and below 1"),
        ("checkpoint.keep=0", "checkpoint.keep: expected a whole number of at least 1 or null"),
        ("compile=yes", "compile: expected one of true, false"),
        ("ckpt_path=missing.ckpt", "ckpt_path: .* none at missing.ckpt"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", *UNET, *overrides.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=alignments", "model: unet does not go with this data.*experiment=msa"),
        ("model=evoformer", "model: evoformer does not go with this data.*experiment=msa"),
        ("task=masked_residues", "task: MaskedResidues does not go with this model.*experiment=msa"),
    ],
)
def test_groups_that_do_not_go_together_are_named(tmp_path, override, message):
    if override == "data=alignments":
        pytest.importorskip("pyhmmer")
    pytest.importorskip("Bio")
    with pytest.raises(InputError, match=message):
        train([override, f"output_dir='{tmp_path}'"])


def test_resuming_the_last_checkpoint_needs_the_runs_folder():
    with pytest.raises(InputError, match="ckpt_path: 'last' looks in output_dir"):
        checked(compose(["ckpt_path=last"]))


@pytest.mark.parametrize(
    "path", ["café", "写真", "photos (1)", "2024_01", "1.10", "lr=3", "[old]", "Zoë's", "C:\\é\\", "a b", "true"]
)
def test_a_path_needs_no_quotes(path):
    config = checked(compose(["data=folder", f"data.root={path}", f"output_dir={path}", "ckpt_path=null"]))
    assert (config["data"]["root"], config["output_dir"], config["ckpt_path"]) == (path, path, None)


def test_overrides_in_one_string_are_refused():
    with pytest.raises(InputError, match=r"overrides: expected a list.*got 'model=dit seed=1'"):
        train("model=dit seed=1")


@pytest.mark.parametrize("name", ["config.yaml", "export/notes.txt"])
def test_a_run_replaces_none_of_the_users_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    (tmp_path / "train.log").touch()  # as the shell does for `> train.log`
    with pytest.raises(InputError, match="output_dir: a run would replace"):
        run(tmp_path, *UNET)
    assert (tmp_path / name).read_text() == "mine" and len(list(tmp_path.iterdir())) == 2


def test_an_export_outlives_its_checkpoints(tmp_path):
    shutil.rmtree(run(tmp_path, *UNET) / "checkpoints")
    with pytest.raises(InputError, match=r"output_dir: a run would replace .*export"):
        run(tmp_path, *UNET)


def test_several_nodes_need_a_way_to_meet(tmp_path, monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(InputError, match=r"trainer.num_nodes: .* torchrun or srun"):
        run(tmp_path, *DIT, "trainer.num_nodes=2")


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launch_of_several_processes_needs_a_trainer_that_joins_them(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(InputError, match=r"2 processes were launched.*trainer=ddp"):
        run(tmp_path, *DIT)


def test_the_command_lists_the_options_for_a_mistyped_name(command, capsys):
    with pytest.raises(SystemExit):
        command("attention=flsh")
    error = capsys.readouterr().err
    assert "attention/flsh" in error and "reference" in error and "Traceback" not in error


@pytest.mark.parametrize("flags", [[], ["--multirun"]])
def test_the_command_names_the_option_that_a_key_needs(command, flags):
    with pytest.raises(SystemExit, match=r"Error: data.flip: .* Choose data=folder$"):
        command(*flags, "data.flip=true")


@pytest.mark.parametrize("key", ["data.flop", "seeed", "ema.decya", "trainer.strategy", "hydra.name"])
def test_other_unknown_keys_get_hydras_error(command, capsys, key):
    with pytest.raises(SystemExit, match=r"^1$"):
        command(f"{key}=1")
    assert f"Could not override '{key}'" in capsys.readouterr().err


def test_the_command_gives_one_line_for_bad_input_and_writes_under_outputs(command, tmp_path):
    with pytest.raises(SystemExit, match="Error: seed: expected"):
        command("seed=-1")
    assert not list(tmp_path.iterdir())
    command(*SHORT, *DIT)
    assert list(losses(tmp_path / "outputs" / "named")) == [1, 2]
    command(*SHORT, *DIT, "output_dir=café (2)")
    assert list(losses(tmp_path / "café (2)")) == [1, 2]
