"""Text files and caption tables, as editors and spreadsheets save them."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ftfy.fixes import fix_surrogates

from fa_modules.training.errors import InputError, listing
from fa_modules.training.files import decode

# In order of preference. Names are compared by their letters and digits alone.
FILE_COLUMNS = ("filename", "imagefilename", "file", "image", "imagepath", "filepath", "path")
CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
BOOKKEEPING_COLUMN = re.compile(r"(image|img|photo|file)?(id|uuid|index|idx|hash|url)|md5|sha\d*|split|license")
NOT_WORDS = re.compile(r"[\W\d]*|[\da-fA-F-]{16,}|https?://\S+")  # numbers and dates, hashes, links
LINES_BEFORE_HEADER = 20

log = logging.getLogger(__name__)

Record = tuple[int, dict[str, Any]]  # a line number, and the values by column


class Entry(NamedTuple):
    place: str  # the table and line, for messages
    file_name: str
    caption: str


class TextReader:
    """Reads text files in `encoding`, or in a guessed one, and remembers the guesses that the user should check."""

    def __init__(self, encoding: str | None) -> None:
        try:
            "".encode(encoding or "utf-8")
        except (LookupError, TypeError):
            raise InputError(f"data.encoding: expected null or a name such as cp1251, got {encoding!r}") from None
        self.encoding = encoding
        self._guessed: dict[str, list[str]] = defaultdict(list)

    def read(self, path: Path) -> str:
        try:
            text, encoding = decode(path.read_bytes(), self.encoding)
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        except UnicodeError as error:
            raise InputError(f"{path}: cannot be decoded ({error}). Set data.encoding to its encoding") from error
        if "\0" in text:
            raise InputError(f"{path}: is not plain text. If it is UTF-16 or UTF-32, set data.encoding to that")
        if not self.encoding and not encoding.startswith("utf-8"):
            word = re.search(r"\w*[^\0-\x7f]+\w*", text)
            self._guessed[encoding.removeprefix("sloppy-")].append(f"{path}: {word[0][:40]!r}" if word else str(path))
        return re.sub(r"\r+\n|\r", "\n", text)

    def report_guesses(self) -> None:
        for encoding, files in self._guessed.items():
            log.warning(
                f"These files are not UTF-8, and are read as {encoding}. "
                f"If that garbles them, set data.encoding (such as cp1251 or shift_jis):{listing(files, most=5)}"
            )


def tidy(caption: str) -> str:
    # JSON can escape a NUL, or half of an emoji that a length limit has cut, which no tokenizer takes.
    return unicodedata.normalize("NFC", " ".join(fix_surrogates(caption).replace("\0", " ").split()))


def read_table(path: Path, text: str, caption_column: str | None) -> list[Entry]:
    records = list(_json_records(text, path) if path.suffix.lower() == ".jsonl" else _csv_records(text, path))
    if not records:
        raise InputError(f"{path}: has no rows")
    columns = dict.fromkeys(column for _, record in records for column in record)
    file_key = next((key for key in FILE_COLUMNS if key in columns), None)
    if file_key is None:
        raise InputError(f"{path}: expected a column named file_name, got {', '.join(columns)}")
    caption_key = _caption_key([column for column in columns if column != file_key], caption_column, path)
    if caption_key and caption_column is None and caption_key.removesuffix("s") not in CAPTION_COLUMNS:
        _check_only_other_column(caption_key, [record.get(caption_key) for _, record in records], path)

    entries = []
    for line, record in records:
        place, name, caption = f"{path}, line {line}", record.get(file_key), record.get(caption_key or "")
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{place}: expected the name of an image, got {name!r}")
        if isinstance(caption, list | tuple):
            raise InputError(f"{place}: expected one caption, got {caption!r}")
        entries.append(Entry(place, name.strip(), "" if caption is None else tidy(str(caption))))
    if not any(entry.caption for entry in entries):
        log.warning(f"{path} holds no captions. They go in a column named {', '.join(CAPTION_COLUMNS)} or the like.")
    return entries


def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", column).casefold())


def _caption_key(columns: Collection[str], wanted: str | None, path: Path) -> str | None:
    if wanted is not None:
        if _key(str(wanted)) not in columns:
            raise InputError(f"data.caption_column: expected one of {', '.join(columns)} in {path}, got {wanted!r}")
        return _key(str(wanted))
    candidates = [column for column in columns if column.removesuffix("s") in CAPTION_COLUMNS] or list(columns)
    if len(candidates) > 1:
        raise InputError(f"{path}: the captions could be in {' or '.join(candidates)}. Set data.caption_column")
    return candidates[0] if candidates else None


def _check_only_other_column(column: str, values: list[Any], path: Path) -> None:
    """A column with an unknown name may hold the captions, unless it looks like bookkeeping."""
    cells = [str(value) for value in values if value not in (None, "")]
    if cells and (BOOKKEEPING_COLUMN.fullmatch(column) or all(NOT_WORDS.fullmatch(cell.strip()) for cell in cells)):
        raise InputError(
            f"{path}: its only other column, {column}, holds {cells[0][:40]!r} and the like, which are no captions. "
            f"Set data.caption_column={column} to use them anyway, or data.captions=files or none to ignore the table"
        )
    log.warning("%s: taking the captions from its only other column, %s.", path, column)


def _by_key(pairs: Iterable[tuple[str, Any]], place: str) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, value in pairs:
        if _key(column) and record.setdefault(_key(column), value) != value:
            raise InputError(f"{place}: has two different values for the column {column.strip()!r}")
    return record


def _json_records(text: str, path: Path) -> Iterator[Record]:
    """One object after another, so that an object may also spread over several lines. Objects stay pairs."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_constant=lambda _: None)  # NaN marks an empty cell
    gap = re.compile(r"[\s,\x1a]*")
    position, line = 0, 1
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: is not valid JSON: {getattr(error, 'msg', error)}") from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, tuple):
                raise InputError(f"{path}, line {line}: expected an object with a file_name, got {record!r}")
            yield line, _by_key(record, f"{path}, line {line}")
        line += text.count("\n", start, position)


def _csv_records(text: str, path: Path) -> Iterator[Record]:
    lines = text.rstrip("\x1a").split("\n")
    skipped, delimiter = _find_header(lines, path)
    # Strict, or an unclosed quote would swallow the rows after it. Blanks after a closing quote are harmless.
    body = io.StringIO("\n".join(line.rstrip(" ") for line in lines[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        header = next(reader)
        named = max(index for index, column in enumerate(header) if _key(column)) + 1
        line += reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[named:]):
                raise InputError(
                    f"{path}, line {line}: has more cells than the header's {named}. "
                    f"Put quotes around a caption that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, _by_key(zip(header, cells, strict=False), f"{path}, line {line}")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: has a quote that is not closed, or not doubled ({error})") from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The header is the first line that names the file column, and the delimiter is the one that sets that apart."""
    for number, line in enumerate(lines[:LINES_BEFORE_HEADER]):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if any(_key(cell) in FILE_COLUMNS for cell in line.split(delimiter)):
                return number, delimiter
    raise InputError(f"{path}: expected a header with a column named file_name, got {lines[0][:80]!r}")
