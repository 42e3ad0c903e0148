"""The user's own network and data set, named in configs outside the package."""

import numpy
import pytest
import torch

from fa_modules.training.data.own import OwnData
from fa_modules.training.data.samples import Samples
from fa_modules.training.diffusion.own import own_model
from fa_modules.training.errors import InputError
from tests.training import own
from tests.training.runs import DIT, ROOT, SAMPLES, assert_same_pictures, assert_same_state, losses, run, sample

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

EXAMPLE = ROOT / "examples" / "own_model"


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    """The overrides that choose a network and a form of data from own.py."""
    conf = tmp_path_factory.mktemp("conf")
    for group, text in {"model": "Plain", "data": "Examples\nform: alone"}.items():
        (conf / group).mkdir()
        (conf / group / "mine.yaml").write_text(f"_target_: tests.training.own.{text}\n")

    def overrides(network, form):
        model = ["model=mine", f"model._target_=tests.training.own.{network}"] if network else DIT
        return [f"hydra.searchpath=['file://{conf}']", *model, "data=mine", f"data.form={form}"]

    return overrides


def test_the_examples_hand_written_attention_trains_on_the_kernels(tmp_path, monkeypatch, kernel_calls):
    monkeypatch.syspath_prepend(EXAMPLE)
    settings = [f"hydra.searchpath=['file://{EXAMPLE}/conf']", "model=my_unet", "data=my_shapes", "trainer=auto"]
    settings += ["data.size=4", "data.batch_size=2", "data.validation_size=0", "model.width=8", "optimizer.lr=0.01"]
    stock = run(tmp_path / "stock", *settings, "attention=sdpa")
    assert not kernel_calls
    flash = run(tmp_path / "flash", *settings, "attention.backend=flash")
    assert kernel_calls.backward == 2 and losses(flash) == pytest.approx(losses(stock), rel=1e-3)
    assert "1 of 1 layer ran on the kernels" in (flash / "train.log").read_text()


@pytest.mark.parametrize(
    ("network", "form", "extra", "names"),
    [
        ("Plain", "augmented", ["+model.activation={_target_:torch.nn.Tanh}", "task.target=flow"], ["sample"]),
        ("Conditioned", "labels", [], "012"),
        ("MaybeLabelled", "labels", ["+model.condition_argument=y"], "012"),
        ("Conditioned", "tensors", [], "0123456789"),
        ("Masked", "captions", ["+model.text_encoder=letters"], ["ab", "abab", "ababab"]),
        (None, "labels", [], "012"),
    ],
)
def test_each_kind_of_condition_trains_resumes_and_samples(mine, tmp_path, network, form, extra, names):
    settings = [*mine(network, form), *SAMPLES, *extra, "optimizer.lr=0.01"]
    folder = run(tmp_path / "run", *settings, "checkpoint.every_n_steps=1")
    assert_same_state(run(tmp_path / "again", *settings, f"ckpt_path={folder}/checkpoints/step-0000001.ckpt"), folder)
    pictures = sample(folder / "checkpoints", tmp_path / "a", "--count", 1)
    assert sorted(pictures) == sorted(f"{name}-seed0-000.png" for name in names)
    assert_same_pictures(pictures, sample(folder / "export", tmp_path / "b", "--count", 1))
    if network and len(names) > 1:  # they start from the same noise
        assert not torch.equal(*list(pictures.values())[:2])


def test_samples_that_are_no_images_keep_their_range(mine, tmp_path):
    folder = run(tmp_path / "run", *mine("Plain", "series"), *SAMPLES)
    sample(folder, tmp_path, "--count", 1)
    series = numpy.load(tmp_path / "sample-seed0-000.npy")
    assert series.shape == (6, 4) and abs(series).max() > 1 and not (folder / "samples.png").exists()


@pytest.mark.parametrize("form", ["alone", "uint8", "numpy", "pil"])
def test_each_form_of_an_image_gives_the_same_batch(form):
    data = OwnData(own.Examples(form))
    images, captions = data.collate([data[3]])
    assert torch.equal(images[0], own.pixels(3) / 127.5 - 1) and captions == [""]


def test_what_may_be_a_mistake_is_logged(mine, tmp_path, caplog):
    OwnData(own.Examples("zero_to_one"))
    run(tmp_path, *mine("MaybeLabelled", "labels"))
    assert "values from 0 to 1" in caplog.text and "labels are not used" in caplog.text


def test_a_network_without_a_mask_sees_a_caption_alike_in_any_batch():
    model = own_model(own.Conditioned(), Samples((3, 4, 4), "captions", []), "letters", None)
    alone, padded = (model.conditioning(batch, torch.device("cpu"))["y"][0] for batch in (["a"], ["a", "longer"]))
    assert torch.equal(alone, padded)


@pytest.mark.parametrize(
    ("network", "form", "extra", "message"),
    [
        ("NoTime", "alone", [], r"model: NoTime.forward\(x\) must take a noisy sample, timesteps"),
        ("TwoConditions", "labels", [], r"forward\(x, t, y, z\) must take .* missing .*'z'"),
        ("OneChannel", "alone", [], r"OneChannel\(float32\[2, 3, 4, 4\], int64\[2\]\): .* got float32\[2, 1, 4, 4\]"),
        ("TooFewClasses", "labels", [], r"y=int64.*IndexError: .*own.py, line \d+"),
        ("Conditioned", "alone", [], "needs y, and the data's examples have no condition"),
        ("Conditioned", "captions", [], "needs y, and the data has captions. Add text_encoder"),
        ("Conditioned", "labels", ["task.prompts=[cat]"], "task.prompts: expected labels"),
        ("Conditioned", "labels", ["+model.condition_argument=label"], "must take .*'(y|label)'"),
        ("Plain", "captions", ["+model.text_encoder=letters"], "model.text_encoder: expected null, since Plain"),
        ("Plain", "alone", ["+model.width=3"], "model.width: is no setting of Plain, which has activation"),
        ("Absent", "alone", [], "model._target_: cannot import tests.training.own.Absent.*PYTHONPATH"),
        ("Plain", "ragged", [], r"data: example \d+ is a sample of \[3, 3, 4\].*example 0 is a sample of \[3, 2, 4\]"),
        ("Plain", "channels_last", [], "example 0 of Examples: expected an image's channels first"),
        ("Plain", "triple", [], "at most one condition, got 3 values"),
        ("Plain", "broken", [], r"example 0 of Examples: ZeroDivisionError.*own.py, line \d+"),
        ("Plain", "alone", ["data._target_=tests.training.own.Stream"], "Stream needs __len__ and __getitem__"),
        ("Plain", "alone", ["attention.backend=flash", "trainer=auto"], "flash allows only the kernels.*0 of 0"),
        (None, "series", [], r"data: expected samples of \[channels, size, size\]"),
    ],
)
def test_a_mistake_gets_one_error_before_anything_is_written(mine, tmp_path, network, form, extra, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", *mine(network, form), *extra)
    assert not list(tmp_path.iterdir())


def test_sampling_calls_a_stored_function_only_on_request(mine, tmp_path):
    folder = run(tmp_path / "run", *mine("plain", "alone"))
    with pytest.raises(SystemExit, match=r"calls tests.training.own.plain.*--trust-code"):
        sample(folder, tmp_path)
    assert len(sample(folder, tmp_path, "--trust-code")) == 4


def test_lora_adapts_named_layers_and_keeps_running_statistics(mine, tmp_path):
    settings = [*mine("Plain", "alone"), "lora.rank=2", "optimizer.lr=0.1"]
    with pytest.raises(InputError, match=r"lora.target_modules: Plain has no layer named to_q. Give a list from mix"):
        run(tmp_path / "run", *settings)
    folder = run(tmp_path / "run", *settings, "lora.target_modules=[mix]")
    network = own.Plain()
    network.load_state_dict(torch.load(folder / "export" / "weights.pt", weights_only=True))
    assert network.norm.num_batches_tracked == 2
    assert_same_pictures(sample(folder / "checkpoints", tmp_path / "a"), sample(folder / "export", tmp_path / "b"))
