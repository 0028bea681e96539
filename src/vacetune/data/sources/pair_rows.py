"""Turns the rows of a metadata file into entries, with their files, ids, episodes and prompts."""

import ast
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vacetune.data.sources.metadata import Row, read_metadata
from vacetune.data.sources.reading_rules import ReadingRules
from vacetune.data.sources.typed_paths import PathFinder
from vacetune.data.types import Entry
from vacetune.errors import UserError

LAYER_COLUMNS = {"target": "video", "given": "vace_video", "vace_mask": "vace_video_mask", "fg_mask": "fg_mask"}


def entries_of(table: Path, root: Path, rules: ReadingRules) -> list[Entry]:
    """Returns an entry for each row of the metadata file `table`, whose paths are relative to its own folder."""
    rows, finder = read_metadata(table, rules), PathFinder(table.parent)
    files = [_files(place, row, finder) for place, row in rows]
    leads = [each.get("target") or each.get("given") for each in files]
    ids = _ids(filter(None, leads), table.parent, root)
    entries = []
    for (place, row), paths, lead in zip(rows, files, leads, strict=True):
        id = ids[lead] if lead else "row"
        details: dict[str, Any] = {"place": place, "prompt": _prompt(place, row.get("prompt", ""), rules)}
        if rules.knows_later_columns and (frames := _frame_range(place, row)):
            details["frame_range"] = frames
        camera = _episode(row["camera"]) if "camera" in row else None
        entry = Entry(id, _episode(row["episode"]) if "episode" in row else id, paths, details, camera)
        entries.append(rules.row_entry(entry, _names(place, row, finder), row.get("episode"), table.parent))
    return entries


def _frame_range(place: str, row: Row) -> list[int | None] | None:
    """Returns the row's [first frame, frame after the last], or None if it gives no range.

    An end of None means the video's end.
    """
    cells = [str(row.get("start_frame", 0)), str(row.get("end_frame", ""))]
    if "frame_range" in row:
        if row.keys() & {"start_frame", "end_frame"}:
            raise UserError(f"{place} has a frame_range, and a start_frame or end_frame too. Keep one of the two.")
        cells = re.split(r"\s*[,:;]\s*|(?<=\d)\s*-\s*|\s+", str(row["frame_range"]).strip("[]() "))
    elif not row.keys() & {"start_frame", "end_frame"}:
        return None
    found = re.fullmatch(r"([0-9]{1,9})(?:\.0)? (?:([0-9]{1,9})(?:\.0)?)?", " ".join(cells))
    if not found or (found[2] and int(found[2]) <= int(found[1])):
        raise UserError(
            f"{place} has the frames {' to '.join(cells)}. They must be two whole numbers, counted from 0: "
            "the first frame, and the one after the last."
        )
    return [int(found[1]), int(found[2]) if found[2] else None]


def _names(place: str, row: Row, finder: PathFinder) -> dict[str, str]:
    """Returns the row's file names as they were typed, by role."""
    names = {layer: row[column] for layer, column in LAYER_COLUMNS.items() if column in row}
    names |= {f"reference {n}": name for n, name in enumerate(_listed(row.get("vace_reference_image", []), finder))}
    if not all(isinstance(name, str) and "\0" not in name for name in names.values()):
        raise UserError(f"{place} has a file name that is not text. Only vace_reference_image may be a list.")
    return names


def _files(place: str, row: Row, finder: PathFinder) -> dict[str, Path]:
    return {role: finder.find(name) for role, name in _names(place, row, finder).items()}


def _listed(cell: object, finder: PathFinder) -> list[object]:
    """Returns the names in a cell that holds one name or a list of them.

    In a CSV cell, a list is written as JSON or as Python prints it, or is typed with Windows' single backslashes.
    """
    if not (isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")):
        return cell if isinstance(cell, list) else [cell]
    readings = []
    for text in (cell, cell.replace("\\", "/")):
        with suppress(ValueError, SyntaxError, RecursionError), warnings.catch_warnings(action="ignore"):
            readings.append(ast.literal_eval(text))
    readings = [each for each in readings if isinstance(each, list)]
    existing = (each for each in readings if all(finder.find(str(name)).exists() for name in each))
    return next(existing, readings[-1] if readings else [cell])


def _ids(leads: Iterable[Path], folder: Path, root: Path) -> dict[Path, str]:
    """Returns an id for each row's main file, which is its relative path without an extension.

    The path is relative to the metadata's `folder` or the `root`, or else to the common parent of all files outside
    both.
    """
    bases = [
        base
        for each in (folder, root)
        if each.is_dir()
        for base in (Path(os.path.normpath(each)), each, each.resolve())
    ]
    homes = {lead: next((base for base in bases if base in lead.parents), None) for lead in leads}
    outside = [lead.parent for lead, home in homes.items() if home is None]
    common = Path(os.path.commonpath(outside)) if outside else folder
    return {lead: _without_extension(lead, home or common) for lead, home in homes.items()}


def _without_extension(path: Path, base: Path) -> str:
    name = path.relative_to(base)
    return (name if path.is_dir() else name.with_suffix("")).as_posix()


def _episode(cell: object) -> str:
    """Returns a cell as a name, with 1.0 read as 1.

    A spreadsheet or pandas turns 1 into 1.0 wherever a column has an empty cell.
    """
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(cell))


def _prompt(place: str, cell: object, rules: ReadingRules) -> str:
    """Returns a prompt cell as text. A list of one prompt is unwrapped, and a longer one is refused."""
    if not isinstance(cell, list | dict) or rules.keeps_listed_prompt(place):
        return str(cell)
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str):
        return cell[0].strip()
    raise UserError(f"{place} has several values for its prompt. Keep one, or give each a row of its own.")
