"""`fa-sample`."""

import shutil

import diffusers
import pytest
import torch
from PIL import Image

from fa_modules.training.checkpoints import path_for
from fa_modules.training.sampling.cli import main
from fa_modules.training.seeding import derive_seed
from tests.training.runs import DIT, ROOT, UNET, assert_same_pictures, run, sample
from tests.training.tiny_models import save_ddpm

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

PINNED = ROOT / "tests" / "release" / "pinned" / "0.1.0"
SEVEN = ("--prompt", "seven", "--count", 2)


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    settings = ["trainer.max_steps=6", "optimizer.lr=0.03", "checkpoint.every_n_steps=3"]
    return run(tmp_path_factory.mktemp("dit"), *DIT, *settings)


@pytest.mark.parametrize("model", ["dit", "unet"])
def test_a_folder_its_checkpoint_and_its_export_give_the_same_pictures(dit, tmp_path, model):
    folder = dit if model == "dit" else run(tmp_path / "run", *UNET, "task.target=flow", "task.guidance_scale=3")
    pictures = sample(folder, tmp_path / "a", *SEVEN)
    assert list(pictures) == ["seven-seed0-000.png", "seven-seed0-001.png"]
    assert_same_pictures(pictures, sample(max(folder.glob("checkpoints/*")), tmp_path / "b", *SEVEN))
    assert_same_pictures(
        pictures, sample(shutil.copytree(folder / "export", tmp_path / "moved"), tmp_path / "c", *SEVEN)
    )


def test_a_picture_depends_on_its_settings_and_not_on_its_batch(dit, tmp_path):
    name = "seven-seed0-001.png"
    picture = sample(dit, tmp_path / "a", *SEVEN)[name]
    assert_same_pictures([picture], [sample(dit, tmp_path / "b", "--count", 3, "--batch-size", 7)[name]])
    assert len(list((tmp_path / "b").iterdir())) == 10 * 3 + 1  # the ten digits, and the grid
    for flags in (("--seed", 1), ("--steps", 3), ("--guidance", 9)):
        *_, other = sample(dit, tmp_path / flags[0], *SEVEN, *flags).values()
        assert (other - picture).abs().max() > 1


def test_no_file_is_overwritten(dit, tmp_path, capsys):
    (tmp_path / "a-b-seed0-000.png").write_bytes(mine := (dit / "config.yaml").read_bytes())
    for _ in range(2):
        main([str(dit), "--output", str(tmp_path), "--prompt", "../a/b", "--count", "1", "--steps", "2"])
    first, second = (tmp_path / f"a-b-seed0-000-{number}.png" for number in (2, 3))
    assert (tmp_path / "a-b-seed0-000.png").read_bytes() == mine and first.read_bytes() == second.read_bytes()
    assert Image.open(first).text["prompt"] == "../a/b" and "2/2" in capsys.readouterr().err


def test_a_stock_model_gives_the_pictures_of_diffusers_ddim(tmp_path):
    save_ddpm(tmp_path / "base", diffusers.DDPMScheduler(timestep_spacing="trailing"))
    (ours,) = sample(tmp_path / "base", tmp_path / "a", "--count", 1, "--steps", 4).values()
    generator = torch.Generator().manual_seed(derive_seed(0, "sample", 0))
    stock = diffusers.DDIMPipeline.from_pretrained(tmp_path / "base")
    image = stock(generator=generator, num_inference_steps=4, output_type="np").images[0, ..., 0]
    assert_same_pictures([ours], [(torch.tensor(image) * 255).round().int()])


def test_a_damaged_checkpoint_is_passed_over_and_left_in_place(dit, tmp_path, caplog):
    folder = shutil.copytree(dit / "checkpoints", tmp_path / "run" / "checkpoints").parent
    path_for(folder, 6).write_bytes(b"cut")
    assert_same_pictures(sample(folder, tmp_path / "a", *SEVEN), sample(path_for(dit, 3), tmp_path / "b", *SEVEN))
    assert "step-0000006.ckpt is damaged" in caplog.text and path_for(folder, 6).exists()


@pytest.mark.parametrize("name", ["dit", "unet"])
def test_a_run_of_the_first_release_is_sampled(tmp_path, name):
    shutil.unpack_archive(PINNED / f"run_{name}.zip", tmp_path / "run")
    assert all(picture.shape == (8, 8) for picture in sample(tmp_path / "run", tmp_path / "a", "--count", 1).values())
    assert list((tmp_path / "a").glob("*-seed0-000.png"))


def test_mistakes_are_named(dit, tmp_path, capsys):
    shutil.unpack_archive(PINNED / "run_msa.zip", tmp_path / "msa")
    save_ddpm(tmp_path / "base", diffusers.DDPMScheduler())
    for source, flags, message in [
        (tmp_path / "msa", [], "expected a diffusion model, got .*MaskedResidues"),
        (tmp_path / "absent" / "run", [], "found no run, checkpoint, export or diffusers UNet"),
        (dit / "config.yaml", [], "is damaged, or is no checkpoint"),
        (tmp_path / "base", ["--prompt", "cat"], "--prompt: expected none, since this model reads no captions"),
        (dit, ["--steps", 1001], "--steps: expected at most 1000"),
        (dit, ["--device", "gpu"], "--device: cannot use gpu"),
        (dit, ["--output", dit / "config.yaml"], "--output: cannot write to"),
        (dit, ["--count", 0], "2"),
    ]:
        with pytest.raises(SystemExit, match=message):
            sample(source, tmp_path / "a", *flags)
    assert "--count: expected a whole number" in capsys.readouterr().err and not (tmp_path / "a").exists()
