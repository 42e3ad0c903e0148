"""Pin a release: `python -m tests.release.write VERSION`, from its checkout, on a CPU.

It stores what a user of that release could have written, in a new folder that test_release.py then checks for ever.
"""

import argparse
import json
import os
import pickle
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import torch

import fa_modules as fa
from fa_modules.training import train
from tests.release import cases, surface
from tests.support.interpreter import repair
from tests.training.runs import losses


def write_surface(folder):
    described = {
        "written_with": {name: version(name) for name in ("torch", "diffusers", "transformers", "lightning")},
        "signatures": {name: surface.parameters(surface.resolve(name)) for name in surface.public_names()},
        "config_keys": {choice: surface.config_keys(choice) for choice in surface.config_choices()},
        "flags": {command: surface.flags(command) for command in surface.COMMANDS},
    }
    sections = [
        f'"{title}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for title, entries in described.items()
    ]
    (folder / "surface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")  # one line for each name


def write_layers(folder):
    layers = {}
    for name, build in cases.LAYERS.items():
        module, inputs = build()
        for parameter in module.eval().parameters():  # some start at zero, which would hide the attention
            torch.nn.init.normal_(parameter, std=0.5)
        stock = None
        if name in cases.SWAPPED:
            stock = {"pickle": pickle.dumps(module), "results": cases.results(module, inputs)}
            assert fa.swap_attention(module).swapped
        layers[name] = {
            "pickle": pickle.dumps(module),
            "state_dict": module.state_dict(),
            "inputs": inputs,
            "results": cases.results(module, inputs),
            "stock": stock,
        }
    torch.save(layers, folder / "layers.pt", pickle_protocol=4)


def write_records(folder):
    records = {
        name: {"pickle": pickle.dumps(record), "attributes": {key: getattr(record, key) for key in attributes}}
        for name, (record, attributes) in cases.records().items()
    }
    torch.save(records, folder / "records.pt", pickle_protocol=4)


def write_programs(folder):
    inputs = cases.exportable_inputs()
    for backend in ("flash", "auto"):
        program = torch.export.export(cases.Exportable(backend), (), inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, folder / f"exported_{backend}.pt2")
    torch.save(
        {"inputs": inputs, "results": cases.results(cases.Exportable("reference"), inputs)}, folder / "exported.pt"
    )


def write_runs(folder):
    """Each run's folder after two steps, and the losses that this release gives when it resumes there."""
    resumed = {}
    for name, settings in cases.RUNS.items():
        settings = [*settings, *cases.SHORT_RUN, f"output_dir={name}"]
        run = train([*settings, f"trainer.max_steps={cases.STEPS_STORED}"])
        shutil.rmtree(run / "tensorboard")  # its files are named after this machine
        shutil.make_archive(folder / f"run_{name}", "zip", run)
        resumed[name] = losses(train([*settings, f"trainer.max_steps={cases.STEPS_RESUMED}", "ckpt_path=last"]))
    (folder / "run_losses.json").write_text(json.dumps(resumed, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser("python -m tests.release.write", description=__doc__)
    parser.add_argument("version", help="the release's number, which names the folder")
    target = Path(__file__).resolve().parent / "pinned" / parser.parse_args().version
    if target.exists():
        parser.error(f"{target} exists. A pin stands for the files that users have, so it is never written again.")
    repair()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that the runs record relative paths
        folder = Path(scratch, "pinned")
        folder.mkdir()
        for write in (write_surface, write_layers, write_records, write_programs, write_runs):
            write(folder)
        shutil.copytree(folder, target)
    print(f"Pinned {Path(fa.__file__).parent} in {target}")


if __name__ == "__main__":
    main()
