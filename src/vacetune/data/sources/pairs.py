"""DiffSynth's own dataset format, or a plain folder of videos with captions beside them."""

import ast
import filecmp
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vacetune.data.control import hide
from vacetune.data.media.stills import read_still
from vacetune.data.media.video import VIDEO_SUFFIXES
from vacetune.data.sources.base import CaptionedSource, side_by_side
from vacetune.data.sources.metadata import METADATA_NAMES, Row, read_metadata
from vacetune.data.sources.streams import clip_of_streams, inspect_streams, read_stream
from vacetune.data.types import Clip, Entry, Layers
from vacetune.errors import Faults, UserError
from vacetune.storage.files import files_by_name, folders_under

_LAYER_COLUMNS = {"target": "video", "given": "vace_video", "vace_mask": "vace_video_mask", "fg_mask": "fg_mask"}


class Pairs(CaptionedSource):
    """Each row of the metadata, or each video of a plain folder, is a clip."""

    layers = frozenset({"target", "given", "kept", "vace_mask", "fg_mask"})
    looks_like = "metadata rows and no videos"

    metadata: str | None
    grey_masked: bool

    def find(self) -> list[Entry]:
        if table := self._table():
            return [self._entry(place, row, table.parent) for place, row in read_metadata(table)]
        entries = []
        for folder in folders_under(self.root) if self.root.is_dir() else [self.root.parent]:
            beside = files_by_name(folder)
            for path in beside.values():
                if path.suffix.lower() in VIDEO_SUFFIXES and (self.root.is_dir() or path == self.root):
                    caption = beside.get(f"{path.stem.lower()}.txt")
                    files = {"target": path} | ({"caption.txt": caption} if caption else {})
                    entries.append(Entry(self.id_of(path), self.id_of(path), files, {"place": str(path)}))
        return entries

    def inspect(self, entry: Entry, layers: frozenset[str]) -> list[Clip]:
        place, faults = entry.details["place"], Faults()
        # The inpainting mask belongs to the given control. Other controls use neither.
        wanted = _LAYER_COLUMNS if "given" in layers else ("target", "fg_mask")
        files = {layer: entry.files[layer] for layer in wanted if layer in entry.files}
        references = [path for role, path in entry.files.items() if role.startswith("reference")]
        if "target" not in files and ("target" in layers or "given" not in files):
            raise UserError(f"{place} names no `video`. Fill it in, or remove the row.")
        if "given" in layers and not (references or self.reference_frame or {"given", "vace_mask"} & set(files)):
            faults.add(f"{place} has no vace_video, mask or reference to follow. Add one, or use control=edges.")
        if "prompt" not in entry.details and "caption.txt" not in entry.files and self.caption is None:
            faults.add(f"{place} has no caption. Put a .txt file of the same name beside it, or set data.caption.")
        for path in references:
            with faults.collect():
                read_still(path)
        videos = inspect_streams(files, faults)
        faults.raise_any()
        clip = clip_of_streams(entry, files, videos, entry.details.get("prompt") or self.caption_of(entry), references)
        # By content: a copy of the target under another name gives the answer away just as well.
        control_is_target = "given" not in files or (
            "target" in files and filecmp.cmp(files["given"], files["target"], shallow=False)
        )
        if "vace_mask" in files and (control_is_target or self.grey_masked):
            clip = replace(clip, layers=clip.layers - {"given"} | {"kept"})
        return [clip]

    def read(self, clip: Clip, layers: frozenset[str], indices: Sequence[int]) -> Iterator[Layers]:
        shown = "given" if "given" in clip.files else "target"
        stored = layers - {"kept"} | ({shown, "vace_mask"} if "kept" in layers else set())
        for frame in side_by_side({layer: read_stream(clip, layer, indices) for layer in stored}, len(indices)):
            if "kept" in layers:
                # Hidden before any resizing, which would blend masked pixels into their neighbours.
                frame["kept"] = hide(frame[shown], frame["vace_mask"])
            yield {layer: frame[layer] for layer in layers}

    def _table(self) -> Path | None:
        if not self.root.is_dir():
            return None if self.root.suffix.lower() in VIDEO_SUFFIXES else self.root
        if self.metadata:
            return self.root / self.metadata
        tables = [path for name, path in files_by_name(self.root).items() if name in METADATA_NAMES]
        if len(tables) > 1:
            raise UserError(f"{self.root} has {' and '.join(path.name for path in tables)}. Choose with data.metadata.")
        return tables[0] if tables else None

    def _entry(self, place: str, row: Row, folder: Path) -> Entry:
        names = {layer: row[column] for layer, column in _LAYER_COLUMNS.items() if column in row}
        names |= {f"reference {n}": name for n, name in enumerate(_listed(row.get("vace_reference_image", [])))}
        if not all(isinstance(name, str) for name in names.values()):
            raise UserError(f"{place} has a file name that is not text. Only vace_reference_image may be a list.")
        files = {role: Path(os.path.normpath(folder / name.replace("\\", "/"))) for role, name in names.items()}
        lead = files.get("target") or files.get("given")
        id = self.replace(root=Path(os.path.normpath(folder))).id_of(lead) if lead else "row"
        return Entry(id, str(row.get("episode", id)), files, {"place": place, "prompt": str(row.get("prompt", ""))})


def _listed(cell: object) -> list[object]:
    """In a CSV cell, a list is written as JSON or as Python prints it."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell)
    return cell if isinstance(cell, list) else [cell]
