"""The benchmark's logic, on tiny shapes. Nothing here asserts a speed."""

import json
import os
import time
from functools import partial

import pytest
import torch

from fa_modules.bench import blocks, layers, peers, report, results, sparsity, summary
from fa_modules.bench.__main__ import main
from fa_modules.bench.contenders import Contender
from fa_modules.bench.problem import make_problem
from fa_modules.bench.schedule import Job, run_jobs
from fa_modules.bench.workers import InProcess, Worker
from fa_modules.bench.workloads import load_workloads
from tests.support.oracle import exact_attention, relative_error

WORKLOADS = {workload.name: workload.tiny() for workload in load_workloads()}
CPU = torch.device("cpu")
EAGER = Contender("eager", "fp32", "eager", peers.eager)


@pytest.mark.parametrize("name", ["sdxl-self", "llama-gqa", "padded-self", "triangle", "window-1024"])
def test_the_check_rests_on_true_attention(name, monkeypatch):
    monkeypatch.setattr(layers, "SCORES_AT_ONCE", 1000)
    workload = WORKLOADS[name]
    problem = make_problem(workload, torch.float64, CPU)
    (q, k, v, *bias), grad_out = problem.draw()
    options = {"key_mask": problem.key_mask, "causal": workload.causal, "window": (workload.window, None)}
    out = exact_attention(q, k, v, bias=bias[0] if bias else None, **options)
    exact = [out, *torch.autograd.grad(out, [q, k, v, *bias], grad_out)]
    for actual, expected in zip(layers.exact_results(problem, problem.draw()), exact, strict=True):
        assert relative_error(actual, expected) < 1e-12


def test_patterns_are_those_that_the_docs_describe():
    frames, tiles = (make_problem(WORKLOADS[name], torch.float32, CPU) for name in ("frame-causal", "neighbours-2d"))
    assert frames.position_mask()[0, 0, 5].nonzero().flatten().tolist() == list(range(8))
    assert tiles.position_mask()[0, 0, 0].nonzero().flatten().tolist() == list(range(28))


def test_dropout_is_checked_against_the_contenders_own_mask(device):
    assert max(layers.check(device, WORKLOADS["dropout-160"], EAGER)["errors"].values()) < 1e-5


def loses_dk(problem):
    return lambda q, k, v, bias: peers.eager(problem)(q, k.detach() + 0 * k, v, bias)


def test_a_wrong_gradient_is_never_timed(device):
    arguments = {"workload": WORKLOADS["msa-row"], "contender": Contender("broken", "fp32", "fused", loses_dk)}
    job = Job({"part": "layers"}, partial(layers.measure, **arguments), partial(layers.check, **arguments))
    (result,) = run_jobs([job], [InProcess(device)], budget_gib=1)
    assert result["errors"]["dk"] == pytest.approx(1)
    assert "wrong results" in result["failure"]
    assert "step_plain_ms" not in result


def test_only_we_must_give_padded_keys_a_zero_gradient():
    def leaves_them_unwritten(problem):
        def attend(q, k, v):
            k = k.clone()
            k.register_hook(lambda grad: grad.masked_fill(~problem.key_mask[..., None, None], torch.nan))
            return peers.eager(problem)(q, k, v)

        return attend

    for role in ("fused", "ours"):
        result = layers.check(CPU, WORKLOADS["padded-self"], Contender("", "fp32", role, leaves_them_unwritten))
        assert ("failure" in result) == (role == "ours")


@pytest.mark.parametrize("block", [blocks.BLOCKS[index].tiny() for index in (0, 2, 3)], ids=lambda block: block.kind)
def test_the_peers_block_is_the_same_function_as_ours(block, monkeypatch):
    monkeypatch.setattr(peers, "compiled", lambda function: function)
    for contender in (Contender("ours-bf16", "bf16", "ours", None), EAGER):
        assert "failure" not in blocks.check(CPU, block, contender, backend="reference")
    if block.attention.pair_bias:
        assert "wrong results" in blocks.check(CPU, block, Contender("", "bf16", "fused", loses_dk), "auto")["failure"]


def test_what_a_crash_took_with_it_is_compiled_again_before_anything_is_timed():
    worker, events = InProcess(CPU), []

    def task(event):
        def run(device):
            events.append(event)
            worker.restarts += event == "crash"
            return {"failure": "its process died"} if event == "crash" else {}

        return run

    jobs = [Job({"name": name}, task("time"), task(name), cost) for name, cost in (("sound", 2), ("crash", 1))]
    assert ["failure" in row for row in run_jobs(jobs, [worker], budget_gib=1)] == [False, True]
    assert events == ["sound", "crash", "sound", "time"]


def test_gathered_keys_get_their_gradient():
    x = torch.randn(5, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    rows, grad = torch.tensor([0, 3]), torch.randn(2, 2, 8, dtype=torch.bfloat16)
    ours, theirs = (torch.autograd.grad(y, x, grad)[0] for y in (peers._GatherRows.apply(x, rows), x[rows]))
    assert torch.equal(ours, theirs)


def row(workload, contender, role, ms, mib):
    labels = {"part": "layers", "workload": workload, "contender": contender, "role": role, "inputs": "fp32"}
    return labels | {"step_ms": ms, "step_plain_ms": 99.0, "peak_mib": mib, "errors": {"out": 1e-4}}


def test_ratios_are_against_the_fastest_correct_peer_and_the_leanest_fused_one():
    shapes = [{"name": name, "group": "dense", "head_dim": 64} for name in "abc"]
    rows = [
        row("a", "ours-auto", "ours", 1.0, 30),
        row("a", "ours-fp16", "ours", 0.8, 30),
        row("a", "sdpa-fp32", "fused", 9.0, 20),
        row("a", "eager-fp32", "eager", 8.0, 10),
        row("a", "plain-cast", "unsafe", 0.1, 1),
        row("a", "cudnn-bf16", "fused", 0.1, 1) | {"inputs": "bf16"},
        row("b", "ours-auto", "ours", 2.0, 10),
        row("b", "sdpa-fp32", "fused", 1.0, 10),
        row("b", "flex-fp32", "fused", 0.1, 1) | {"failure": "wrong results"},
        row("c", "ours-auto", "ours", 1.0, 1) | {"failure": "crashed"},
    ]
    found = {"command": "", "machine": {}, "workloads": shapes, "rows": rows}
    dense = summary.summarise(found)[0]
    assert (dense["contender"], dense["set"], dense["measured"], dense["of"]) == ("ours-auto", "dense", 2, 3)
    assert dense["speedup"] == pytest.approx(2.0)
    assert (dense["worst_speedup"], dense["worst_workload"], dense["worst_memory_ratio"]) == (0.5, "b", 1.5)
    assert summary.cost_of_auto(found) == {"a": 1.25}
    assert "crashed" in report.format_report(found)


def test_tf32_peers_are_rivals_only_of_modes_with_that_accuracy():
    auto, fp32 = row("a", "ours-auto", "ours", 1.0, 1) | {"tf32": True}, row("a", "ours-fp32", "ours", 2.0, 1)
    rows = [row("a", "eager-fp32", "eager", 8.0, 1), row("a", "eager-tf32", "eager", 3.0, 1) | {"tf32": True}]
    assert [summary.compare(rows, ours).speedup for ours in (auto, fp32)] == [3.0, 4.0]


def test_results_of_one_device_join_and_the_later_row_counts():
    def file(device, *rows):
        return {"command": "", "machine": {"device": device}, "workloads": [], "rows": list(rows)}

    old, new, peer = (row("a", name, "ours", ms, 1) for name, ms in (("ours", 2.0), ("ours", 1.0), ("peer", 3.0)))
    assert results.join([file("H100", old, peer), file("H100", new)])["rows"] == [new, peer]
    with pytest.raises(ValueError, match="different devices can't be compared, got H100 and H200"):
        results.join([file("H100", old), file("H200", new)])


def test_masks_are_checked_and_timed_in_both_forms(device, kernel_calls):
    workload = sparsity.DOCUMENTS[1].tiny()
    checked = sparsity.check(device, workload, "flash")
    assert "failure" not in checked and {"dk, sparse", "dk, bool"} <= checked["errors"].keys()
    row = {"part": "masks", "workload": workload.name} | sparsity.measure(device, workload, "flash")
    assert "| documents-2 | 100% |" in " ".join(report._masks({"rows": [row]}).split())


def test_a_run_can_be_rebuilt_from_its_json(tmp_path, kernel_calls):
    pytest.importorskip("diffusers")
    first, second = tmp_path / "first", tmp_path / "second"
    choice = ["--workloads", "sdxl-self", "--models", "vit-base", "--without", "sdpa-bf16"]
    choice += ["--contenders", "ours-bf16", "eager-*", "sdpa-*", "trifast-*"]
    parts = ["--parts", "layers", "models", "host", "jvp"] + ([] if torch.cuda.is_available() else ["unet", "memory"])
    assert main(["--tiny", "--workers", "0", "--output", str(first), *choice, *parts]) == 0
    assert kernel_calls.forward and kernel_calls.backward and kernel_calls.tangent
    found = json.loads((first / "results.json").read_text())
    assert {row["part"] for row in found["rows"]} == set(parts[1:])
    assert "sdpa-bf16" not in {row.get("contender") for row in found["rows"]}
    assert bool(found["missing"]) == ("trifast" not in found["packages"])

    assert main(["--report", str(first / "results.json"), "--output", str(second)]) == 0
    assert (first / "results.md").read_text("utf-8") == (second / "results.md").read_text("utf-8")
    assert (second / "speedups.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "sd16*"], "--workloads: expected a pattern that matches one of sd15-self-64px"),
        (["--contenders", "mine"], "got 'mine'"),
        (["--report", __file__], "expected a results.json"),
        (["--workloads-file", __file__], "expected a JSON list of workloads"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_worker_outlives_errors_crashes_and_hangs():
    worker = Worker(CPU, timeout=300)
    try:
        assert "TypeError" in worker.run(int)["failure"]
        assert worker.run(_Calls(os._exit, 1))["failure"] == "its process died"
        worker.timeout = 0.01
        assert "no result within" in worker.run(_Calls(time.sleep, 300))["failure"]
        worker.timeout = 300
        result = worker.run(partial(layers.check, workload=WORKLOADS["triangle"], contender=EAGER))
        assert result["errors"]["dbias"] < 1e-5
    finally:
        worker.stop()


class _Calls:
    """Makes the process that unpickles it call a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
