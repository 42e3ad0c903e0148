"""Programs written against a release keep working, and what users stored with it still opens.

Each folder in pinned/ was written by one release, with write.py. A failure here is a break: mend the code, not the pin.
"""

import functools
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import fa_modules as fa
from fa_modules.training import train
from tests.release import cases, surface
from tests.training.runs import losses

pytestmark = pytest.mark.filterwarnings("ignore::fa_modules.FallbackWarning")

RELEASES = sorted((Path(__file__).parent / "pinned").iterdir())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@functools.cache
def stored(release, file):
    path = release / file
    return json.loads(path.read_text()) if path.suffix == ".json" else torch.load(path, weights_only=False)


def each_release(test):
    return pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)(test)


def each_entry(file):
    entries = [(release, name) for release in RELEASES for name in stored(release, file)]
    return pytest.mark.parametrize(("release", "name"), entries, ids=lambda value: getattr(value, "name", value))


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, check_device=False)


def breaks(before, now):
    """The ways in which a call that fitted the parameters `before` would fail, or mean something else, `now`."""
    kinds_now = {kind for kind, _ in now.values()}
    positional_before, positional_now = ([x for x in names if names[x][0] in POSITIONAL] for names in (before, now))
    if positional_now[: len(positional_before)] != positional_before:
        yield f"its positional parameters were {positional_before}, and are {positional_now}"
    for name, (kind, default) in before.items():
        if kind.startswith("VAR_"):
            if kind not in kinds_now:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif default is not None and now[name][1] != default:
            yield f"the default of {name} was {default}, and is {now[name][1]}"
        elif kind != "POSITIONAL_ONLY" == now[name][0]:
            yield f"{name} can no longer be passed by keyword"
    for name, (kind, default) in now.items():
        if name not in before and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, new=0, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, new: None, True),
    ],
)
def test_what_counts_as_a_break(changed, is_break):
    assert any(breaks(surface.parameters(lambda a, b=1, *, c=2: None), surface.parameters(changed))) == is_break


@each_release
def test_signatures(release):
    found = []
    for name, before in stored(release, "surface.json")["signatures"].items():
        value = surface.resolve(name)
        if before is not None:
            found += [f"{name}: {problem}" for problem in breaks(before, surface.parameters(value))]
    assert found == []


@each_release
def test_config_keys(release):
    for choice, keys in stored(release, "surface.json")["config_keys"].items():
        assert set(keys) <= set(surface.config_keys(choice)), choice


@each_release
def test_flags(release):
    for command, flags in stored(release, "surface.json")["flags"].items():
        assert set(flags) <= set(surface.flags(command)), command


@each_entry("layers.pt")
def test_state_dicts(release, name):
    layer = stored(release, "layers.pt")[name]
    module, _ = cases.LAYERS[name]()
    if name in cases.SWAPPED:
        fa.swap_attention(module)
    module.eval().load_state_dict(layer["state_dict"])
    assert_same(cases.results(module, layer["inputs"]), layer["results"])


@each_entry("layers.pt")
def test_pickled_layers(release, name):
    layer = stored(release, "layers.pt")[name]
    inputs, stock = layer["inputs"], layer["stock"]
    if name.startswith(("transformers", "diffusers")):
        try:
            cases.results(pickle.loads(stock["pickle"]), inputs)
        except (AttributeError, ImportError) as error:
            pytest.skip(f"the installed library can't run the pickle of its own stock layer: {error}")

    module = pickle.loads(layer["pickle"])
    assert_same(cases.results(module, inputs), layer["results"])
    assert repr(module)
    if stock is not None:
        assert fa.audit(module, lambda: _first(module(**inputs)).sum()).layers, "it no longer runs on fa_modules"
        fa.restore_attention(module)
        assert_same(cases.results(module, inputs), stock["results"])
        assert [type(x) for x in module.modules()] == [type(x) for x in pickle.loads(stock["pickle"]).modules()]


def _first(out):
    return out if isinstance(out, torch.Tensor) else out[0]


@each_entry("records.pt")
def test_pickled_records(release, name):
    record = stored(release, "records.pt")[name]
    value = pickle.loads(record["pickle"])
    assert type(value) is getattr(fa, type(value).__name__) and str(value)
    for attribute, expected in record["attributes"].items():
        found = getattr(value, attribute)
        assert torch.equal(found, expected) if isinstance(expected, torch.Tensor) else found == expected


@each_release
@pytest.mark.parametrize(("backend", "operator"), [("flash", "flash_forward"), ("auto", "chunked_forward")])
def test_exported_programs(release, backend, operator, device):
    if torch.__version__ < stored(release, "surface.json")["written_with"]["torch"]:
        pytest.skip("PyTorch does not promise to read what a later version exported")
    program = torch.export.load(release / f"exported_{backend}.pt2")
    assert {f"fa_modules.{name}.default" for name in (operator, "checked_copy")} <= {
        str(node.target) for node in program.graph.nodes
    }
    expected = stored(release, "exported.pt")
    inputs = {name: x.to(device) for name, x in expected["inputs"].items()}
    assert_same(cases.results(move_to_device_pass(program, device).module(), inputs), expected["results"])


@each_entry("run_losses.json")
def test_runs_resume(release, name, tmp_path):
    shutil.unpack_archive(release / f"run_{name}.zip", tmp_path)
    settings = [*cases.RUNS[name], *cases.SHORT_RUN, f"trainer.max_steps={cases.STEPS_RESUMED}"]
    train([*settings, f"output_dir='{tmp_path}'", "ckpt_path=last"])
    expected = {int(step): loss for step, loss in stored(release, "run_losses.json")[name].items()}
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)
