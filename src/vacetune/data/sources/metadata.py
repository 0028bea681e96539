"""DiffSynth's metadata files, as programs and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from vacetune.errors import UserError
from vacetune.storage.files import parse_json, read_text

METADATA_NAMES = ("metadata.csv", "metadata.json", "metadata.jsonl")
MAX_METADATA_BYTES = 256 * 2**20
COLUMNS = ("video", "prompt", "vace_video", "vace_video_mask", "vace_reference_image", "fg_mask", "episode")
_TITLE_ROWS = 20

Row = dict[str, Any]


def read_metadata(path: Path) -> list[tuple[str, Row]]:
    """Each row's place, for messages, and its cells that are not empty."""
    text = read_text(path, MAX_METADATA_BYTES)
    reader = {".json": _json_rows, ".jsonl": _jsonl_rows}.get(path.suffix.lower(), _csv_rows)
    rows, names = [], set()
    for place, row in reader(path, text):
        if not isinstance(row, dict):
            raise UserError(f"{place} is not an object. Each row needs at least `video` and `prompt`.")
        row = {_column(name): value.strip() if isinstance(value, str) else value for name, value in row.items()}
        names |= set(row)
        # pandas writes NaN for an empty cell, and NaN is the one value that differs from itself.
        if cells := {name: value for name, value in row.items() if value not in (None, "", []) and value == value}:
            rows.append((place, cells))
    for name in sorted(names - set(COLUMNS)):
        if meant := get_close_matches(name, [column for column in COLUMNS if column not in names], 1, 0.85):
            raise UserError(f"{path} has a column `{name}`, which would be ignored. Rename it to `{meant[0]}`.")
    if rows and "prompt" not in names:
        raise UserError(f"{path} has no `prompt` column. Add one; its cells may be empty.")
    return rows


def spreadsheet_text(text: str) -> str:
    """A leading space keeps a spreadsheet from running text as a formula. We, and Wan's tokenizer, strip it again."""
    return f" {text}" if text.startswith(("=", "+", "-", "@")) else text


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    rows = parse_json(text, str(path))
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of rows. Put them in [ ].")
    return ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))


def _jsonl_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path} line {number}", parse_json(line, f"{path} line {number}")


def _csv_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _header(path, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{path} line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{place} has more cells than the header. Put quotes around text that holds {delimiter!r}."
                )
            yield place, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise UserError(
            f"{path} line {start + 1 + reader.line_num} is not valid CSV: {error}. Check its quotes."
        ) from None


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names our columns, and the separator that makes it so."""
    for number, line in enumerate(lines[:_TITLE_ROWS]):
        for delimiter in ",;\t|":
            names = [_column(cell.strip().strip('"')) for cell in line.split(delimiter)]
            known = [name for name in names if name in COLUMNS]
            if len(known) > len(set(known)):
                raise UserError(f"{path} names a column twice in line {number + 1}. Keep one of each.")
            if len(known) > 1:
                while not names[-1]:
                    names.pop()
                return number, delimiter, names
    raise UserError(f"{path} has no header with `video` and `prompt` in its first {_TITLE_ROWS} lines. Add one.")
