import csv

import pytest
import torch

for package in ("Bio", "hydra", "lightning", "pyhmmer"):
    pytest.importorskip(package)

from fa_modules.training import train  # noqa: E402
from fa_modules.training.errors import InputError  # noqa: E402
from fa_modules.training.msa import alignments  # noqa: E402
from fa_modules.training.msa.model import Evoformer  # noqa: E402
from fa_modules.training.msa.tokens import TOKENS  # noqa: E402
from tests.training.runs import finish, two_ranks  # noqa: E402

SMALL = ["experiment=msa", "model.depth=1", "model.c_hidden=8"]


@pytest.fixture
def tiny(tmp_path):
    """Settings under which every batch holds fully padded rows and columns."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "deep.a3m").write_text(">a\nMKTAY\n>b\nMK-AwY\n>c\nLRTAF\n")
    (tmp_path / "data" / "shallow.fasta").write_text(">a\nWHC\n")
    steps = ["trainer.max_steps=3", "trainer.log_every_n_steps=1", "optimizer.warmup_steps=0", "optimizer.lr=0.01"]
    return [*SMALL, *steps, f"data.root={tmp_path / 'data'}", "data.batch_size=2", "task.hidden_share=0.5"]


def column(folder, name="train/loss"):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def test_learns_to_beat_the_residue_frequencies(tmp_path):
    settings = ["trainer.max_steps=100", "optimizer.lr=0.005", "data.max_residues=8", "attention=reference"]
    folder = train([*SMALL, *settings, "trainer=cpu", f"output_dir={tmp_path}"])
    assert column(folder)[0] > column(folder, "train/baseline")[0]
    assert column(folder, "validation/loss")[-1] < 0.9 * column(folder, "validation/baseline")[-1]


@pytest.mark.parametrize(
    "precision", ["32-true", *(pytest.param(mixed, marks=pytest.mark.gpu) for mixed in ("bf16-mixed", "16-mixed"))]
)
def test_kernels_follow_the_reference(precision, tiny, tmp_path, kernel_calls):
    tiny += ["model.no_heads=1", f"trainer.precision={precision}"]
    reference = train([*tiny, "attention=reference", f"output_dir={tmp_path / 'reference'}"])
    assert not kernel_calls
    flash = train([*tiny, "attention.backend=flash", f"output_dir={tmp_path / 'run'}"])
    assert kernel_calls.backward == 3 * 5  # steps × blocks
    assert column(flash) == pytest.approx(column(reference), rel=5e-3 if precision == "32-true" else 2e-2)


def test_resuming_and_recomputing_change_nothing(tiny, tmp_path):
    tiny += ["attention=reference", "trainer=cpu"]
    whole = train([*tiny, f"output_dir={tmp_path / 'whole'}"])
    tiny += ["gradient_checkpointing=true", f"output_dir={tmp_path / 'parts'}"]
    train([*tiny, "trainer.max_steps=1"])
    assert column(train([*tiny, "ckpt_path=last"])) == pytest.approx(column(whole), rel=1e-6)


def test_two_ranks(tiny, tmp_path):
    output = finish(*two_ranks(*tiny, "trainer=ddp_cpu", f"output_dir={tmp_path / 'run'}"))
    assert "2 × cpu" in output and len(column(tmp_path / "run")) == 3


def test_padding_changes_no_prediction():
    torch.manual_seed(0)
    network = Evoformer(2, 16, 8, 8, 2, backend="reference")
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    tokens, mask = torch.randint(TOKENS, (1, 6, 9)), torch.zeros(1, 6, 9, dtype=torch.bool)
    mask[:, :4, :5] = True
    torch.testing.assert_close(network(tokens, mask)[:, :4, :5], network(tokens[:, :4, :5], mask[:, :4, :5]))


def test_default_alignments_differ_in_depth_and_length():
    data = alignments(root=None, max_sequences=32, max_residues=1000)
    assert [tuple(example.shape) for example in data] == [(13, 396), (19, 247), (4, 242), (3, 479)]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.max_sequences=0", "data.max_sequences: expected a whole number of at least 1, got 0"),
        ("model.c_z=wide", "model.c_z: expected a whole number of at least 1, got 'wide'"),
        ("task.hidden_share=15", "task.hidden_share: expected a number above 0 and below 1, got 15"),
        ("attention=sdpa", "no stock attention"),
    ],
)
def test_bad_settings(setting, message, tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        train([*tiny, setting, f"output_dir={tmp_path / 'run'}"])
