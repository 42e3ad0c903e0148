"""Several processes, over gloo on loopback. Each launcher must reach the state of the first DDP run."""

import pytest
import torch

from tests.training.runs import (
    ROOT,
    SAMPLES,
    SHORT,
    UNET,
    Command,
    assert_same_state,
    checkpoint,
    finish,
    free_port,
    losses,
    probe,
    run,
    saved,
    start,
    two_ranks,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning"),
    pytest.mark.xdist_group("distributed"),  # each worker would run the sweep for itself
]

MODEL = [*UNET, *SAMPLES, "model.dropout=0.1", "trainer.max_steps=4", "trainer.accumulate_grad_batches=2"]
SETTINGS = [*(setting for setting in SHORT if setting != "trainer=cpu"), *MODEL, "checkpoint.every_n_steps=2"]
TWO_NODES = ["trainer=ddp_cpu", "trainer.devices=1", "trainer.num_nodes=2"]


def last_wins(*overrides):
    """A sweep takes each key once."""
    return list({override.split("=")[0]: override for override in overrides}.values())


def records(folder):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(2)]


def halfway(folder):
    return f"ckpt_path={folder}/checkpoints/step-0000002.ckpt"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    overrides = last_wins(*SETTINGS, "trainer=ddp_cpu", "seed=0,1", probe("Recorder"), "audit.every_n_steps=4")
    finish(start(ROOT / "train.py", "--multirun", *overrides, cwd=folder))
    return folder


@pytest.fixture(scope="module")
def ddp(sweep):
    return next(sweep.glob("outputs/*/0"))


def test_a_sweep_under_ddp_gives_each_job_one_folder(sweep):
    (only,) = sweep.glob("outputs/*")
    assert sorted(path.name for path in only.iterdir()) == ["0", "1", "multirun.yaml"]
    assert [checkpoint(only / job)["fa_modules"]["config"]["seed"] for job in "01"] == [0, 1]
    assert list(losses(only / "1")) == [1, 2, 3, 4] and losses(only / "0") != losses(only / "1")


def test_ranks_draw_their_own_numbers_and_end_with_the_same_weights(ddp):
    first, second = records(ddp)
    for name in ("images", "noisy", "timesteps", "dropout"):
        drawn = [tuple(value.flatten().tolist()) for value in first[name][-7:] + second[name][-7:]]
        assert len(set(drawn)) == 14, name
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], dict(checkpoint(ddp)["state_dict"]), rtol=0, atol=0)


def test_two_torchrun_nodes_resume_to_the_same_state(ddp, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = ["train.py", *SETTINGS, *TWO_NODES, halfway(ddp), f"output_dir={tmp_path}"]
    finish(*(start(*launcher, f"--node-rank={node}", *job) for node in range(2)))
    assert_same_state(tmp_path, ddp)


def test_under_slurm_a_nan_on_one_node_stops_both(ddp, tmp_path):
    job = [*SETTINGS, *TWO_NODES, halfway(ddp), f"output_dir={tmp_path}", "trainer.max_steps=6"]
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    poison = probe("Poison", step=5, what="batch")
    nodes = [Command(*job, poison, **slurm, SLURM_PROCID=node, SLURM_NODEID=node) for node in "01"]
    assert finish(*nodes, returncode=1).count("Error: the loss became nan at step 5") == 2
    assert_same_state(tmp_path, ddp)


def two_nodes(*job):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOCAL_RANK": "0"}
    return [Command(*SETTINGS, *TWO_NODES, *job, **cluster, NODE_RANK=node) for node in "01"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_one_rank_makes_both_save_and_stop(ddp, tmp_path, name):
    job = [halfway(ddp), f"output_dir={tmp_path}", "trainer.max_steps=6", "checkpoint.every_n_steps=null"]
    assert finish(*two_nodes(*job, probe("Terminate", step=4, by=name)), returncode=1).count(f"stopped by {name}") == 2
    assert_same_state(tmp_path, ddp)


def test_a_full_disk_stops_both_ranks_with_one_line(ddp, tmp_path):
    job = [halfway(ddp), f"output_dir={tmp_path}", "checkpoint.every_n_steps=1", probe("FillDisk", step=4)]
    output = finish(*two_nodes(*job), returncode=1)
    assert output.count("Error: cannot write to") == 2 and "Traceback" not in output
    assert saved(tmp_path) == ["step-0000003.ckpt"]


def test_fsdp_shards_the_model_and_shares_checkpoints_with_other_runs(ddp, tmp_path):
    sharded = ["trainer=fsdp", "trainer.devices=2", probe("Recorder"), "audit.every_n_steps=3"]
    finish(*two_ranks(*SETTINGS, *sharded, halfway(ddp), f"output_dir={tmp_path}"))
    assert records(tmp_path)[0]["held"] < 0.55 * records(ddp)[0]["held"]
    assert losses(tmp_path) == pytest.approx({step: losses(ddp)[step] for step in (3, 4)}, rel=1e-5)
    assert (tmp_path / "samples.png").exists() and (tmp_path / "export" / "unet" / "config.json").exists()
    alone = [*MODEL, "trainer.max_steps=6"]
    after_fsdp = run(tmp_path, *alone, "ckpt_path=last")
    after_ddp = run(tmp_path / "other", *alone, f"ckpt_path={ddp}")
    assert losses(after_fsdp)[6] == pytest.approx(losses(after_ddp)[6], rel=1e-4)
