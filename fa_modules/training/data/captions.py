"""Matches the captions in tables and side files to a folder's images."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from fa_modules.training.data.tables import Entry, TextReader, read_table, tidy
from fa_modules.training.errors import InputError, require_choice

TABLE_NAMES = ("metadata.csv", "metadata.jsonl")
SOURCES = ("auto", "table", "files", "none")
NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")


class Captions:
    """Names match in any letter case, unless that leaves a choice."""

    def __init__(self, images: list[Path], source: str, column: str | None, encoding: str | None) -> None:
        require_choice("data.captions", source, SOURCES)
        self.source, self.column, self.reader = source, column, TextReader(encoding)
        self._label_files: list[Path] = []
        self.by_path: dict[Path, str] = {}
        self.faults: list[str] = []
        self._places: dict[Path, str] = {}
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._by_name[_folded(image)].append(image)
            self._by_stem[_folded(image.with_suffix(""))].append(image)

    def read(self, files: list[Path]) -> None:
        tables = [path for path in files if path.name.lower() in TABLE_NAMES and self.source in ("auto", "table")]
        side_files = [path for path in files if path.suffix.lower() == ".txt" and self.source in ("auto", "files")]
        if self.column is not None and not tables:
            self.faults.append(f"data.caption_column is {self.column!r}, but there is no {' or '.join(TABLE_NAMES)}")
        for path in [*tables, *side_files]:
            try:
                if path.suffix.lower() == ".txt":
                    self._add_side_file(path)
                else:
                    for entry in read_table(path, self.reader.read(path), self.column):
                        self._add_entry(path.parent, entry)
            except InputError as error:
                self.faults.append(str(error))
        self.reader.report_guesses()
        if self._label_files:
            self.faults.append(
                f"{self._label_files[0]}: holds rows of numbers, as YOLO's labels do, and no caption "
                f"({len(self._label_files)} such files in all). Set data.captions=table or none to ignore the .txt "
                "files, or data.captions=files to use them anyway"
            )

    def _add_entry(self, parent: Path, entry: Entry) -> None:
        named = parent / entry.file_name.replace("\\", "/")
        images = self._by_name.get(_folded(named)) or self._by_stem.get(_folded(named), [])
        images = [image for image in images if _normal(image) == _normal(named)] or images
        if len(images) == 1:
            self._assign(images[0], entry.caption, entry.place)
        elif images:
            self.faults.append(f"{entry.place}: {entry.file_name!r} could be {' or '.join(map(str, images))}")
        else:
            self.faults.append(f"{entry.place}: there is no image {entry.file_name!r} in {parent}")

    def _add_side_file(self, path: Path) -> None:
        """Both photo.txt and photo.jpg.txt caption photo.jpg."""
        named = path.with_suffix("")
        images = self._by_name.get(_folded(named)) or self._by_stem.get(_folded(named), [])
        if not images:
            return
        text = self.reader.read(path)
        if self.source == "auto" and _holds_boxes(text):
            self._label_files.append(path)
            return
        for image in [image for image in images if named in (image, image.with_suffix(""))] or images:
            self._assign(image, tidy(text), str(path))

    def _assign(self, image: Path, caption: str, place: str) -> None:
        if caption and self.by_path.setdefault(image, caption) != caption:
            self.faults.append(f"{place}: gives {image.name} another caption than {self._places[image]}")
        elif caption:
            self._places.setdefault(image, place)


def _holds_boxes(text: str) -> bool:
    """Whether each line is four or more numbers and at most one name, as in YOLO, KITTI and DOTA label files."""
    rows = [line.replace(",", " ").split() for line in text.splitlines() if line.strip()]
    return bool(rows) and all(sum(map(bool, map(NUMBER.fullmatch, row))) >= max(4, len(row) - 1) for row in rows)


def _normal(path: Path) -> str:
    return unicodedata.normalize("NFC", os.path.abspath(path))  # macOS stores accents as separate characters


def _folded(path: Path) -> str:
    return _normal(path).casefold()
