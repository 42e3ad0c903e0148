"""The convergence experiment, in miniature."""

import json

import pytest
from PIL import Image

from fa_modules.training.convergence.__main__ import main

TINY = [
    "data=digits",
    "data.batch_size=2",
    "data.validation_size=2",
    "model.widths=[8,16]",
    "model.attention_levels=[false,false]",
    "model.head_dim=16",
    "trainer.max_steps=2",
]


def test_each_mode_has_its_own_gradient_error(tmp_path, device, kernel_calls, capsys):
    main(["run", str(tmp_path), "--seeds", "0", "--set", *TINY])
    assert kernel_calls.backward == 3 * 3  # three modes of ours: two steps and a measurement each
    merged = tmp_path / "all" / "merged.json"
    merged.parent.mkdir()
    main(["report", *map(str, tmp_path.glob("*.json")), "--json", str(merged)])
    points = {run["mode"]: run["points"][-1] for run in json.loads(merged.read_text())["runs"]}
    errors = {mode: point["gradient_error"] for mode, point in points.items()}
    assert max(errors["reference"], errors["fp32"]) < 1e-4 < errors["bf16"] and errors["auto"] < 5e-3
    assert errors["plain-fp16"] > 10 * errors["reference"]
    assert [point["validation_loss"] for point in points.values()] == pytest.approx(
        [points["reference"]["validation_loss"]] * 5, rel=1e-2
    )

    capsys.readouterr()
    main(["report", str(merged), "--plot", str(tmp_path / "plot.png")])
    assert f"| bf16 | 1 | {points['bf16']['validation_loss']:.5f} |" in capsys.readouterr().out
    assert Image.open(tmp_path / "plot.png").size == (1000, 380)


def test_the_dit_shows_the_error_of_a_plain_cast_too(tmp_path, kernel_calls):
    """Its gates and its last layer start at zero, so a gradient takes two steps to reach attention."""
    tiny = [*TINY[:3], "model.width=16", "model.depth=1", "model.heads=1", "trainer.max_steps=3"]
    main(["run", str(tmp_path), "--model", "dit", "--modes", "auto", "plain-fp16", "--seeds", "0", "--set", *tiny])
    assert kernel_calls.backward == 2 * 4  # two layers: three steps and a measurement
    points = (
        json.loads((tmp_path / f"{mode}-0.json").read_text())["runs"][0]["points"] for mode in ("auto", "plain-fp16")
    )
    ours, plain = (point["gradient_error"] for (point,) in points)
    assert ours < min(5e-3, plain / 10)


@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 2}'])
def test_a_file_that_is_no_result_is_named(tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match=r"other\.json"):
        main(["report", str(tmp_path / "other.json")])
