"""Alignments cut into windows, and padded into batches."""

import math
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fa_modules.training.errors import InputError, listing, require, require_choice, require_int
from fa_modules.training.files import walk
from fa_modules.training.msa.reader import SUFFIXES, format_suffix, read_alignments
from fa_modules.training.msa.tokens import AMINO_ACIDS, GAP

# Pfam's LuxC seed alignment, and the last rounds of two jackhmmer searches.
PYHMMER_FILES = ("msa/LuxC.sto", "jackhmmer/KR-6.sto", "jackhmmer/p12748-3.sto")


class AlignmentWindows(Dataset):
    """An example is the query and a random choice of the other sequences, over one window of columns.

    Windows do not overlap, so a held-out example shares no column with the training data.
    """

    def __init__(self, alignments: list[Tensor], max_sequences: int, max_residues: int) -> None:
        self.max_sequences = max_sequences
        self.windows = [
            window
            for tokens in alignments
            for window in tokens.tensor_split(math.ceil(tokens.shape[1] / max_residues), dim=1)
        ]
        counts = torch.ones(len(AMINO_ACIDS), dtype=torch.int64)
        for tokens in alignments:
            counts += torch.bincount(tokens.flatten(), minlength=len(counts))[: len(counts)]
        self.frequencies = counts / counts.sum()

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Tensor:
        query, others = self.windows[index][:1], self.windows[index][1:]
        others = others[(others != GAP).any(1)]
        return torch.cat([query, others[torch.randperm(len(others))[: self.max_sequences - 1]]])

    def collate(self, examples: list[Tensor]) -> dict[str, Tensor]:
        """`tokens` and `mask`, both `[batch, sequences, residues]`. A shallow example gets fully padded rows."""
        shape = (len(examples), max(x.shape[0] for x in examples), max(x.shape[1] for x in examples))
        tokens, mask = torch.full(shape, GAP), torch.zeros(shape, dtype=torch.bool)
        for index, example in enumerate(examples):
            sequences, residues = example.shape
            tokens[index, :sequences, :residues] = example
            mask[index, :sequences, :residues] = True
        return {"tokens": tokens, "mask": mask}


def alignments(
    *, root: str | None, max_sequences: int, max_residues: int, alphabet: str | None = None
) -> AlignmentWindows:
    """The alignments in a folder or a file, or with no `root` those that pyhmmer ships."""
    require_int("data.max_sequences", max_sequences)
    require_int("data.max_residues", max_residues)
    require_choice("data.alphabet", alphabet, (None, "protein"))
    found, faults = [], []
    for path in _pyhmmer_files() if root is None else _files_in(str(root)):
        try:
            found += read_alignments(path, alphabet=alphabet)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(f"data.root: cannot read these alignments:{listing(faults)}")
    if root is None:  # one has no query row. Its first hit serves as one, and stored runs resume on those windows
        found = [tokens[:, tokens[0] != GAP] for tokens in found]
    return AlignmentWindows(found, max_sequences, max_residues)


def _pyhmmer_files() -> list[Path]:
    spec = find_spec("pyhmmer")
    if spec is None or spec.origin is None:
        raise InputError("data.root: give a folder, or install the default alignments: pip install 'fa-modules[train]'")
    return [Path(spec.origin).parent / "tests" / "data" / name for name in PYHMMER_FILES]


def _files_in(root: str) -> list[Path]:
    top = Path(root).expanduser()
    require(bool(root) and top.exists(), "data.root", "a folder of alignments, or one file", root)
    if not top.is_dir():
        return [top]
    files = sorted(path for path in walk(top) if format_suffix(path) in SUFFIXES)
    require(bool(files), "data.root", f"a folder with {', '.join(SUFFIXES)} files, gzipped or not", root)
    return files
