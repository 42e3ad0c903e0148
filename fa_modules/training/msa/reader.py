"""Reads A3M, Stockholm and aligned FASTA files into tokens, with Biopython."""

import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import NamedTuple

import numpy
import torch
from Bio.AlignIO.StockholmIO import StockholmIterator
from Bio.SeqIO.FastaIO import SimpleFastaParser
from torch import Tensor

from fa_modules.training.errors import InputError, require_choice
from fa_modules.training.files import decode
from fa_modules.training.msa.tokens import AMINO_ACIDS, GAP, UNKNOWN

A3M_SUFFIXES = (".a3m", ".a2m")
SUFFIXES = (*A3M_SUFFIXES, ".sto", ".stk", ".sth", ".stockholm", ".fasta", ".fa", ".faa", ".fas", ".afa", ".mfa")
GAPS = "-.~_"
REFERENCE_LINE = "#=GC RF "
ANNOTATION_ROWS = ("ss_pred", "ss_conf", "ss_dssp", "sa_dssp", "aa_pred", "aa_dssp")  # HH-suite's
AS_WRITTEN = ""

Row = tuple[str, str]  # a name and its letters


class Alignment(NamedTuple):
    rows: list[str]  # all of one length
    columns: numpy.ndarray  # true at those to keep


def read_alignments(path: str | Path, *, alphabet: str | None = None) -> list[Tensor]:
    """Each alignment in a file, as uint8 `[sequences, residues]`.

    The columns are the match columns where the file marks them, and else the residues of the first sequence, which
    is the query. Insertions are dropped, so every format gives the same tensor. Tokens 0 to 19 are
    `ARNDCQEGHILKMFPSTWYV`, 20 is any other letter and 21 is a gap.

    An alignment that looks like DNA or RNA is refused, unless `alphabet` is "protein".
    """
    require_choice("data.alphabet", alphabet, (None, "protein"))
    path = Path(path).expanduser()
    try:
        # ColabFold and MMseqs2 end each alignment with a NUL.
        alignments = [found for text in _text(path).split("\0") for found in _parse(text, format_suffix(path))]
        if not alignments:
            raise ValueError("expected an alignment, got no sequence")
        tokens = [_tokens(alignment) for alignment in alignments]
        if alphabet is None and any(map(_is_nucleic, alignments)):
            raise ValueError(
                "looks like DNA or RNA, and the model reads amino acids. "
                "Set data.alphabet=protein to read its letters as those anyway"
            )
        return tokens
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    # Only names can hold more than ASCII, so a wrong guess changes no token. Windows may leave end-of-file marks.
    return decode(data)[0].replace("\x1a", "")


def _parse(text: str, suffix: str) -> Iterator[Alignment]:
    lines = [" ".join(line.split()) for line in re.split("[\r\n]", text)]
    if re.search(r"^\s*#\s*STOCKHOLM", text, re.MULTILINE | re.IGNORECASE):
        yield from _parse_stockholm([line for line in lines if _is_content(line) or line.startswith(REFERENCE_LINE)])
    elif lines := list(filter(_is_content, lines)):
        if not lines[0].startswith(">"):
            raise ValueError(f"expected '>' and a name, or '# STOCKHOLM 1.0', got {lines[0][:40]!r}")
        rows = [(title.strip().partition(" ")[0], row) for title, row in SimpleFastaParser(iter(lines))]
        if rows := [(name, row) for name, row in rows if name not in ANNOTATION_ROWS]:
            yield _fasta_alignment(rows, suffix)


def _is_content(line: str) -> bool:
    return bool(line) and not line.startswith(("#", ";"))


def _parse_stockholm(lines: list[str]) -> Iterator[Alignment]:
    if lines and lines[-1] != "//":
        raise ValueError(f"expected '//' at the end of a Stockholm file, got {lines[-1][:40]!r}: is it cut short?")
    for block in re.split("^//$", "\n".join(lines), flags=re.MULTILINE):
        body = "\n".join(filter(_is_content, block.split("\n")))
        if not body:
            continue
        parser = StockholmIterator(io.StringIO(f"# STOCKHOLM 1.0\n{body}\n//\n"))
        try:
            next(parser)
        except ValueError:
            # Biopython names no sequence when lengths differ. It has read them all by then, so `_rectangular` can.
            if not hasattr(parser, "sequences"):
                raise
        rows = _rectangular([(name, row.replace(" ", "")) for name, row in parser.sequences.items()], [AS_WRITTEN])
        reference = "".join(re.findall(f"^{REFERENCE_LINE}(.*)", block, re.MULTILINE)).replace(" ", "")
        if not reference:
            yield Alignment(rows, _query_columns(rows) & ~_lower_case_columns(rows))
        elif len(reference) != len(rows[0]):
            raise ValueError(f"expected {len(rows[0])} columns in {REFERENCE_LINE.strip()}, got {len(reference)}")
        else:  # hmmsearch and hmmalign write no query row, so only this line tells the model's columns
            yield Alignment(rows, numpy.array([mark not in GAPS for mark in reference]))


def _fasta_alignment(named_rows: list[Row], suffix: str) -> Alignment:
    rows = _rectangular(named_rows, _fasta_readings(named_rows, suffix))
    has_insertions = any(len(row) != len(written) for row, (_, written) in zip(rows, named_rows, strict=True))
    if has_insertions or suffix == ".a2m":  # what remains are match columns, whether or not the first row is a query
        return Alignment(rows, numpy.ones(len(rows[0]), bool))
    # Padded A2M gives its insertions columns of their own, of lower case and dots. Other lower case is soft masking.
    inserted = _holds(rows, ascii_lowercase + ".")
    is_padded = _holds(rows, ".").any() and (inserted.all(0) == inserted.any(0)).all()
    return Alignment(rows, _query_columns(rows) & ~(_lower_case_columns(rows) & is_padded))


def _fasta_readings(rows: list[Row], suffix: str) -> list[str]:
    """A3M leaves its lower-case insertions unpadded, and is often saved under a FASTA name."""
    if not any(re.search("[A-Z]", row) for _, row in rows):
        return [AS_WRITTEN]  # a file all in lower case marks no insertions
    as_a3m = [ascii_lowercase + ".", ascii_lowercase]  # a dot pads an insertion, or else is a gap
    return as_a3m if suffix in A3M_SUFFIXES else [AS_WRITTEN, *as_a3m]


def _rectangular(rows: list[Row], readings: list[str]) -> list[str]:
    """The rows at one length, by the first reading that gives it. A reading is a set of letters to leave out."""
    for number, (name, row) in enumerate(rows, 1):
        if wrong := re.search(f"[^A-Za-z*{re.escape(GAPS)}]", row):
            raise ValueError(f"sequence {number}, {name!r}: expected letters and gaps, got {wrong.group()!r}")

    mismatches = []
    for letters in readings:
        without = str.maketrans("", "", letters)
        aligned = [row.translate(without) for _, row in rows]
        ((length, agreeing),) = Counter(map(len, aligned)).most_common(1)
        if agreeing == len(rows):
            return aligned
        odd = next(index for index, row in enumerate(aligned) if len(row) != length)
        mismatches.append((agreeing, odd, length, len(aligned[odd])))
    _, odd, length, got = max(mismatches, key=lambda mismatch: mismatch[0])  # under the reading that fits best
    raise ValueError(
        f"sequence {odd + 1}, {rows[odd][0]!r}: expected {length} aligned columns like the others, got {got}"
    )


def _codes(rows: list[str]) -> numpy.ndarray:
    return numpy.frombuffer("".join(rows).encode(), numpy.uint8).reshape(len(rows), len(rows[0]))


def _holds(rows: list[str], letters: str) -> numpy.ndarray:
    table = numpy.zeros(128, bool)
    table[list(letters.encode())] = True
    return table[_codes(rows)]


def _query_columns(rows: list[str]) -> numpy.ndarray:
    return ~_holds(rows[:1], GAPS)[0]


def _lower_case_columns(rows: list[str]) -> numpy.ndarray:
    """The columns that letter case marks as insertions: none, in a file that is all in lower case."""
    has_upper_case = numpy.asarray(_holds(rows, ascii_uppercase).any(0))
    return ~has_upper_case & has_upper_case.any()


def _is_nucleic(alignment: Alignment) -> bool:
    """A protein has under a third of these letters. A handful of residues proves nothing."""
    residues = _holds(alignment.rows, ascii_letters).sum()
    return residues >= 10 and _holds(alignment.rows, "ACGTUNacgtun").sum() >= 0.9 * residues


def _tokens(alignment: Alignment) -> Tensor:
    if not alignment.columns.any():
        raise ValueError("expected residues in the first sequence, which is the query, or match columns, got none")
    table = numpy.full(128, UNKNOWN, numpy.uint8)
    table[list(GAPS.encode())] = GAP
    for spelling in (AMINO_ACIDS, AMINO_ACIDS.lower()):
        table[list(spelling.encode())] = range(len(AMINO_ACIDS))
    return torch.from_numpy(numpy.ascontiguousarray(table[_codes(alignment.rows)[:, alignment.columns]]))
