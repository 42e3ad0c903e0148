"""Targets, text encoders, fine-tuning, and exports that stock diffusers loads."""

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from fa_modules.training.attention import Attention
from fa_modules.training.building import build_task
from fa_modules.training.config import checked, compose
from fa_modules.training.diffusion.targets import make_target
from fa_modules.training.diffusion.text import Letters, load_text_encoder
from fa_modules.training.errors import InputError
from tests.training.runs import DIT, SAMPLES, UNET, checkpoint, metrics, run
from tests.training.tiny_models import TINY_ENCODER, save_ddpm, tiny_stable_diffusion, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

CPU = torch.device("cpu")
UNCONDITIONAL = ["model=unet", *UNET, "model.attention_levels=[false,true]"]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def bert(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("bert")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **TINY_ENCODER)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def task_for(*overrides):
    return build_task(checked(compose(overrides)), Attention("auto"))[0]


def assert_holds_the_average(unet, folder):
    state = checkpoint(folder)["state_dict"]
    average = {key.removeprefix("ema."): value for key, value in state.items() if key.startswith("ema.")}
    torch.testing.assert_close(dict(unet.state_dict()), average, rtol=0, atol=0)
    assert all(
        type(getattr(part, "processor", part)).__module__.split(".")[0] != "fa_modules" for part in unet.modules()
    )


def on_the_hub(name, file):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"cannot get {name} from the hub: {type(error).__name__}")
    return name


@pytest.mark.parametrize("name", ["noise", "v", "flow"])
def test_the_sampler_undoes_what_training_teaches(name):
    """From a training input, the exact target and one step to the end must give back the clean image."""
    torch.manual_seed(0)
    target, clean = make_target(name, None), torch.rand(1, 1, 4, 4) * 2 - 1
    for _ in range(5):
        noisy, timestep, exact = target.corrupt(clean)
        sampler = target.sampler()
        if name == "flow":
            sampler.set_timesteps(sigmas=[timestep.item() / 1000])
            assert sampler.timesteps[0].item() == pytest.approx(timestep.item())
        else:
            sampler.set_timesteps(1)
        restored = sampler.step(exact, sampler.timesteps[0] if name == "flow" else timestep[0], noisy).prev_sample
        torch.testing.assert_close(restored, clean, rtol=0, atol=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 20, 61, 103, 121, 600, 999, 1000])
def test_any_number_of_steps_follows_the_line_from_noise_to_the_image(steps):
    """Given the exact noise, DDIM must arrive at each timestep with that timestep's share of it."""
    torch.manual_seed(0)
    target, clean, noise = make_target("noise", None), torch.rand(1, 1, 4, 4) - 0.5, torch.randn(1, 1, 4, 4)
    sampler = target.sampler()
    sampler.set_timesteps(steps)
    gaps = -sampler.timesteps.diff(append=torch.tensor([-1]))
    assert (len(gaps), sampler.timesteps[0]) == (steps, 999) and gaps.min() >= max(1, gaps.max() - 1)
    for timestep, following in zip(sampler.timesteps, [*sampler.timesteps[1:], None], strict=True):
        reached = sampler.step(noise, timestep, target.scheduler.add_noise(clean, noise, timestep)).prev_sample
        expected = clean if following is None else target.scheduler.add_noise(clean, noise, following)
        assert (reached - expected).abs().max() < 1e-4


def test_the_sampler_is_diffusers_where_the_steps_divide_the_schedule():
    target = make_target("v", None)
    ours, stock = target.sampler(), diffusers.DDIMScheduler.from_config(target.scheduler.config)
    stock.register_to_config(timestep_spacing="trailing")
    ours.set_timesteps(20), stock.set_timesteps(20)
    prediction, sample = torch.randn(2, 1, 1, 4, 4)
    assert torch.equal(ours.timesteps, stock.timesteps)
    for timestep in stock.timesteps:
        assert torch.equal(*(sampler.step(prediction, timestep, sample).prev_sample for sampler in (ours, stock)))


@pytest.mark.parametrize("model", ["letters", "bert", "dit"])
def test_a_caption_matters_and_its_padding_does_not(bert, model):
    task = task_for(*{"letters": UNET, "bert": [*UNET, f"model.text_encoder={bert}"], "dit": DIT}[model])
    with torch.no_grad():
        for parameter in task.network.parameters():
            parameter.normal_(0, 0.3)

    def first_prediction(*captions):
        noisy, timesteps = torch.linspace(-1, 1, 64).view(1, 1, 8, 8), torch.tensor([500])
        inputs = noisy.expand(len(captions), -1, -1, -1), timesteps.expand(len(captions))
        return task.network(*inputs, **task.model.conditioning(list(captions), CPU), return_dict=False)[0][0]

    alone = first_prediction("one")
    torch.testing.assert_close(first_prediction("one", "a much longer caption"), alone, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(first_prediction("six"), alone, rtol=1e-3, atol=1e-3)


def test_clip_gives_its_text_half(tmp_path, tokenizer):
    text = {"vocab_size": len(tokenizer), **TINY_ENCODER}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=TINY_ENCODER)).eval()
    clip.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokens, _ = load_text_encoder(str(tmp_path))(["one"], CPU)
    torch.testing.assert_close(
        tokens, clip.text_model(tokenizer("one", return_tensors="pt").input_ids).last_hidden_state
    )


def test_letters_are_encoded_as_the_manual_says():
    tokens, mask = Letters()(["é", "", "x" * 99], CPU)
    assert tokens.shape == (3, 64, 320) and mask.sum(1).tolist() == [3, 1, 64]
    assert tokens[0, :3].nonzero()[:, 1].tolist() == [0, 256, 0xC3, 257, 0xA9, 258] and tokens.max() == 16


@pytest.mark.parametrize("target", ["noise", "v", "flow"])
def test_an_unconditional_export_runs_in_the_stock_pipeline_and_can_be_fine_tuned(tmp_path, target):
    first = run(tmp_path / "first", *UNCONDITIONAL, *SAMPLES, f"task.target={target}")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(first / "export")
    assert_holds_the_average(pipeline.unet, first)
    images = pipeline(num_inference_steps=2, output_type="np").images
    assert images.shape == (1, 8, 8, 1) and 0 <= images.min() <= images.max() <= 1

    # The same validation loss shows that the weights, the schedule and the target all came back.
    tuning = [f"model.pretrained={first}/export", "optimizer.lr=0", "trainer.max_steps=1"]
    again = run(tmp_path / "again", *UNCONDITIONAL, *tuning)
    assert metrics(again)[-1]["validation/loss"] == pytest.approx(metrics(first)[-1]["validation/loss"], rel=1e-5)
    with pytest.raises(InputError, match=r"(?s)another model.*model.pretrained was"):  # same shapes, another target
        run(again, *UNCONDITIONAL, "ckpt_path=last")


@pytest.mark.parametrize("encoder", ["letters", "bert"])
def test_a_text_conditioned_export_loads_part_by_part_and_can_be_fine_tuned(tmp_path, bert, encoder):
    first = run(tmp_path / "first", *UNET, f"model.text_encoder={bert if encoder == 'bert' else encoder}")
    run(first, *UNET, f"model.text_encoder={f'{bert}/.' if encoder == 'bert' else encoder}", "ckpt_path=last")
    assert_holds_the_average(diffusers.UNet2DConditionModel.from_pretrained(first / "export", subfolder="unet"), first)
    again = run(tmp_path / "again", f"model.pretrained={first}/export", "optimizer.lr=0", "trainer.max_steps=1")
    assert metrics(again)[-1]["validation/loss"] == pytest.approx(metrics(first)[-1]["validation/loss"], rel=1e-5)


def test_stable_diffusion_is_fine_tuned_on_latents_and_exported_whole(tmp_path):
    original = tiny_stable_diffusion()
    original.save_pretrained(tmp_path / "original")
    with pytest.raises(InputError, match=r"data.channels: expected 3 for"):
        run(tmp_path / "run", f"model.pretrained={tmp_path}/original", "data.channels=1")
    with pytest.raises(InputError, match=r"task.target: expected noise or v.* got 'flow'"):
        run(tmp_path / "run", f"model.pretrained={tmp_path}/original", "data.channels=3", "task.target=flow")
    folder = run(
        tmp_path / "run", f"model.pretrained={tmp_path}/original", "data.channels=3", "task.target=v", *SAMPLES
    )
    assert metrics(folder)[-1]["lr"] == 1e-5

    tuned = diffusers.StableDiffusionPipeline.from_pretrained(folder / "export")
    assert_holds_the_average(tuned.unet, folder)
    assert not torch.equal(tuned.unet.conv_in.weight, original.unet.conv_in.weight)
    torch.testing.assert_close(tuned.vae.state_dict(), original.vae.state_dict())
    assert torch.equal(tuned.scheduler.betas, original.scheduler.betas)
    assert tuned.scheduler.config.prediction_type == "v_prediction"
    assert tuned("one", num_inference_steps=2, output_type="np").images.shape == (1, 8, 8, 3)


@pytest.mark.parametrize(
    ("settings", "described"),
    [
        ({"beta_schedule": "sigmoid"}, "sigmoid from 0.0001 to 0.02 in 1000 steps"),
        ({"rescale_betas_zero_snr": True}, "linear from 0.0001 to 0.02 in 1000 steps to zero SNR"),
        ({"num_train_timesteps": 20, "trained_betas": [0.25] * 20}, "listed betas that sum to 5 in 20 steps"),
    ],
)
def test_a_pretrained_schedule_is_trained_and_sampled_as_it_is(tmp_path, settings, described):
    """Also when only the UNet's folder is named."""
    scheduler = diffusers.DDPMScheduler(prediction_type="v_prediction", **settings)
    task = task_for(save_ddpm(tmp_path, scheduler) + "/unet")
    assert task.objective() == {"target": "v", "schedule": described}
    for ours in (task.target.scheduler, task.target.sampler()):
        assert torch.equal(ours.alphas_cumprod, scheduler.alphas_cumprod)


def test_a_pretrained_model_is_trained_at_its_own_size_unless_told_otherwise(tmp_path):
    Image.new("RGB", (20, 20)).save(tmp_path / "black.png")
    settings = [save_ddpm(tmp_path / "base", diffusers.DDPMScheduler()), "data=folder", f"data.root={tmp_path}"]

    def shape(folder):
        data = checkpoint(folder)["fa_modules"]["config"]["data"]
        exported = diffusers.UNet2DModel.load_config(folder / "export", subfolder="unet")
        return data["channels"], data["image_size"], exported["sample_size"]

    assert shape(run(tmp_path / "own", *settings)) == (1, 8, 8)
    larger = run(tmp_path / "larger", *settings, "data.image_size=12")
    assert shape(larger) == (1, 12, 12) and "changes it to 12" in (larger / "train.log").read_text()
    assert shape(run(larger, *settings, "trainer.max_steps=3", "ckpt_path=last")) == (1, 12, 12)


def test_a_unet_alone_says_what_is_assumed(tmp_path, caplog):
    save_ddpm(tmp_path, diffusers.DDPMScheduler())
    task = task_for(f"model.pretrained={(tmp_path / 'unet').rename(tmp_path / 'alone')}")
    assert task.objective() == {"target": "noise", "schedule": "linear from 0.0001 to 0.02 in 1000 steps"}
    assert "has no scheduler" in caplog.text


@pytest.mark.parametrize(
    ("scheduler", "embedding", "got"),
    [
        ("EDMEulerScheduler", "positional", "EDMEulerScheduler"),
        ("CMStochasticIterativeScheduler", "positional", "CMStochasticIterativeScheduler"),
        ("DDPMScheduler", "fourier", "fourier embedding"),
    ],
)
def test_another_kind_of_diffusion_is_refused(tmp_path, scheduler, embedding, got):
    with pytest.raises(InputError, match=f"model.pretrained: expected .* got '{got}'"):
        task_for(save_ddpm(tmp_path, getattr(diffusers, scheduler)(), time_embedding_type=embedding))


def test_a_pretrained_model_may_move_but_not_change_what_it_predicts(tmp_path):
    folder = run(tmp_path / "run", save_ddpm(tmp_path / "first", diffusers.DDPMScheduler()))
    for change, settings in {"target": {"prediction_type": "v_prediction"}, "schedule": {"beta_end": 0.01}}.items():
        with pytest.raises(InputError, match=f"(?s)another model.*{change} was"):
            run(folder, save_ddpm(tmp_path / change, diffusers.DDPMScheduler(**settings)), "ckpt_path=last")
    run(folder, f"model.pretrained={(tmp_path / 'first').rename(tmp_path / 'moved')}", "ckpt_path=last")
    assert "Objective: target noise, schedule linear" in (folder / "train.log").read_text()


def test_a_model_that_cannot_be_fine_tuned_is_refused(tmp_path):
    diffusers.AutoencoderKL(block_out_channels=(32,)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model.pretrained: expected a UNet2DModel.* got 'AutoencoderKL'"):
        task_for(f"model.pretrained={tmp_path}")


def test_the_default_text_encoder_gives_its_real_padding_mask():
    encoder = load_text_encoder(on_the_hub(compose(["model=unet_text"]).model.text_encoder, "config.json"))
    tokens, mask = encoder(["a bag", "a very long ankle boot, seen from the left", ""], CPU)
    alone, _ = encoder(["a bag"], CPU)
    assert mask[1].all() and mask[0].sum() == alone.shape[1] < mask.shape[1] and mask[2].any()
    torch.testing.assert_close(tokens[0, mask[0]], alone[0], rtol=1e-4, atol=1e-4)


def test_a_real_pretrained_unet_starts_from_a_low_loss():
    name = on_the_hub("google/ddpm-cifar10-32", "config.json")
    settings = [f"model.pretrained={name}", "data.channels=3", "data.image_size=32", "ema.decay=null"]
    task, batches = build_task(checked(compose(settings)), Attention("auto"))
    torch.manual_seed(0)
    with torch.no_grad():
        assert task.loss(task.network, batches.collate([0, 1]))["loss"] < 0.1  # a fresh model, or a wrong target: 1
