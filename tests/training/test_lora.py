"""LoRA trains adapters alone, resumes exactly, and exports what stock diffusers and PEFT load."""

import diffusers
import peft
import pytest
import torch

from fa_modules.training.attention import Attention
from fa_modules.training.checkpoints import final_weights, path_for
from fa_modules.training.errors import InputError
from fa_modules.training.sampling.loading import load
from tests.training.runs import (
    DIT,
    SHORT,
    assert_same_pictures,
    assert_same_state,
    checkpoint,
    finish,
    losses,
    run,
    sample,
    two_ranks,
)
from tests.training.tiny_models import save_ddpm, tiny_stable_diffusion

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

LORA = ["lora.rank=2", "lora.alpha=6", "lora.dropout=0.1", "optimizer.lr=0.03", "checkpoint.every_n_steps=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_ddpm(folder, diffusers.DDPMScheduler())
    return folder


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    return run(tmp_path_factory.mktemp("tuned"), f"model.pretrained={base}", *LORA)


def trained_network(folder):
    return load(str(folder / "checkpoints"), Attention("auto"), {}, trust_code=False).network


@torch.no_grad()
def assert_predict_as_ours(ours, original, loaded, *inputs):
    expected = ours(*inputs).sample
    assert (original(*inputs).sample - expected).abs().max() > 1e-2
    for network in loaded:
        torch.testing.assert_close(network(*inputs).sample, expected, rtol=1e-4, atol=1e-5)


def test_a_checkpoint_holds_the_adapters_alone_and_resumes_exactly(base, tuned, tmp_path):
    stored = checkpoint(tuned)
    assert len(stored["state_dict"]) == 2 * 8 and all("lora_" in name for name in stored["state_dict"])
    assert len(stored["optimizer_states"][0]["state"]) == 8
    assert all(weight.any() for weight in final_weights(stored).values())
    assert_same_state(run(tmp_path, f"model.pretrained={base}", *LORA, f"ckpt_path={path_for(tuned, 1)}"), tuned)


def test_the_merged_export_and_the_adapters_alone_give_our_outputs(base, tuned, tmp_path):
    original, adapted = (diffusers.DDPMPipeline.from_pretrained(base).unet for _ in range(2))
    merged = diffusers.DDPMPipeline.from_pretrained(tuned / "export").unet
    adapted = peft.PeftModel.from_pretrained(adapted, tuned / "export" / "lora")
    assert_predict_as_ours(trained_network(tuned), original, [merged, adapted], torch.randn(2, 1, 8, 8), 500)
    assert torch.equal(merged.conv_in.weight, original.conv_in.weight)
    assert_same_pictures(sample(tuned, tmp_path / "a"), sample(tuned / "checkpoints", tmp_path / "b"))


def test_stable_diffusion_loads_the_adapters_with_load_lora_weights(tmp_path):
    original = tiny_stable_diffusion()
    original.save_pretrained(tmp_path / "base")
    settings = [f"model.pretrained={tmp_path}/base", "data.image_size=8", "gradient_checkpointing=true"]
    folder = run(tmp_path / "run", *settings, *LORA)
    merged, adapted = map(diffusers.StableDiffusionPipeline.from_pretrained, (folder / "export", tmp_path / "base"))
    adapted.load_lora_weights(folder / "export" / "lora")
    inputs = torch.randn(2, 4, 4, 4), 500, torch.randn(2, 3, 8)
    assert_predict_as_ours(trained_network(folder), original.unet, [merged.unet, adapted.unet], *inputs)
    assert sample(folder, tmp_path / "a", "--prompt", "one")["one-seed0-003.png"].shape == (8, 8, 3)


def test_the_kernels_train_the_adapters_as_stock_attention_does(base, tmp_path, kernel_calls):
    settings = [f"model.pretrained={base}", *LORA, "trainer=auto", "data.batch_size=1", "data.validation_size=0"]
    moments = []
    for attention in ("attention=sdpa", "attention.backend=flash"):
        state = checkpoint(run(tmp_path / attention[-4:], *settings, attention))["optimizer_states"][0]["state"]
        moments.append(torch.cat([each["exp_avg"].flatten() for each in state.values()]))
    assert kernel_calls.backward == 2 and (moments[1] - moments[0]).norm() < 5e-3 * moments[0].norm()


def test_sharded_adapters_resume_and_export_as_replicated_ones_do(base, tuned, tmp_path):
    job = [*SHORT, f"model.pretrained={base}", *LORA, f"ckpt_path={path_for(tuned, 1)}", "trainer.max_steps=3"]
    for trainer in ("ddp_cpu", "fsdp"):
        finish(*two_ranks(*job, f"trainer={trainer}", "trainer.devices=2", f"output_dir={tmp_path / trainer}"))
    assert losses(tmp_path / "fsdp") == pytest.approx(losses(tmp_path / "ddp_cpu"), rel=1e-5)
    assert_same_state(tmp_path / "fsdp", tmp_path / "ddp_cpu", atol=1e-4)
    assert_same_pictures(sample(tmp_path / "fsdp", tmp_path / "a"), sample(tmp_path / "ddp_cpu", tmp_path / "b"))


def test_adapters_are_never_put_on_other_frozen_weights(tmp_path):
    pretrained = save_ddpm(tmp_path / "base", diffusers.DDPMScheduler())
    folder = run(tmp_path / "run", pretrained, "lora.rank=2")
    assert checkpoint(folder)["fa_modules"]["config"]["optimizer"]["lr"] == 1e-4
    for change in ("lora.alpha=4", "lora.rank=3", "lora.rank=null"):
        with pytest.raises(InputError, match=f"(?s)another model.*{change.split('=')[0]} was 2"):
            run(folder, pretrained, "lora.rank=2", change, "ckpt_path=last")
    save_ddpm(tmp_path / "base", diffusers.DDPMScheduler())
    with pytest.raises(InputError, match=r"(?s)another model.*frozen weights was"):
        run(folder, pretrained, "lora.rank=2", "ckpt_path=last")
    with pytest.raises(SystemExit, match="The model that it started from has changed"):
        sample(folder / "checkpoints", tmp_path / "a")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.rank=0", "lora.rank: expected a whole number of at least 1"),
        ("lora.alpha=8", "lora.rank: the other lora keys do nothing without it"),
        ("lora.rank=2 lora.alpha=-1", "lora.alpha: expected a number above 0"),
        ("lora.rank=2 lora.target_modules=to_q", "lora.target_modules: expected a list"),
        ("lora.rank=2 lora.target_modules=[to_q,to_w]", "no layer named to_w. Give a list from .*to_out.0, to_q"),
        ("lora.rank=2 lora.target_modules=[group_norm]", "lora.target_modules: .*GroupNorm"),
    ],
)
def test_a_bad_setting_is_named(base, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, f"model.pretrained={base}", *overrides.split())


def test_random_weights_are_not_adapted(tmp_path):
    with pytest.raises(InputError, match=r"lora.rank: .* Add model.pretrained"):
        run(tmp_path, *DIT, "lora.rank=2")
