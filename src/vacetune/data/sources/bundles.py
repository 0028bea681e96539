"""Reads bundles: `<episode>/vace/window_*` folders with a target, control layers, a mask, a reference and a caption."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from vacetune.data.media.inspection import VideoInfo
from vacetune.data.media.stills import IMAGE_SUFFIXES, read_still
from vacetune.data.media.video import VIDEO_SUFFIXES
from vacetune.data.sources.base import Source, side_by_side
from vacetune.data.sources.streams import clip_of_streams, inspect_streams, read_stream
from vacetune.data.types import Clip, Entry, Layers
from vacetune.errors import Faults, UserError
from vacetune.notices import listed, notice
from vacetune.settings import Text
from vacetune.storage.files import files_by_name, folders_under, read_json, read_text, require_version, visible_entries

BUNDLE_VERSION = 1
CONTROL_FILES = {"depth": "control_depth.mkv", "seg": "control_seg.mkv", "normal": "control_normal.mp4"}
_USUAL_NAMES = {
    "target_name": ("target.*", "target_video.*"),
    "mask_name": ("fg_mask.*",),
    "reference_name": ("ref_plate.*",),
    "caption_name": ("caption.txt",),
}


class Bundles(Source):
    """A source in which each window folder is a clip, and the folder above `vace` is its episode."""

    layers = frozenset({"target", "depth", "seg", "normal", "fg_mask"})
    looks_like = "bundles (<episode>/vace/window_* folders)"

    target_name: Text | None
    mask_name: Text | None
    reference_name: Text | None
    caption_name: Text | None

    def find(self) -> list[Entry]:
        entries = []
        for folder in folders_under(self.root) if self.root.is_dir() else ():
            named = folder.name.lower().startswith("window_")
            if named and (folder.parent.name.lower() == "vace" or folder.parent == self.root):
                episode = folder.parent.parent if folder.parent.name.lower() == "vace" else folder.parent
            elif folder == self.root and (named or "sample.json" in files_by_name(folder)):
                episode = folder
            else:
                if (folder / "sample.json").exists():
                    notice(
                        "has a sample.json, but is left out, because it is not an <episode>/vace/window_* folder.",
                        folder,
                    )
                continue
            found = {
                path.name.lower(): path
                for path in sorted(visible_entries(folder), key=lambda path: path.name.islower())
            }
            entries.append(Entry(self.id_of(folder), self.id_of(episode), found, {"in": str(folder)}))
        # A name that was set and matches nothing is a typo, not an absent file.
        for key in ("mask_name", "reference_name"):
            if entries and getattr(self, key) and not any(self._matches(entry, key) for entry in entries):
                raise UserError(f"No bundle has a file that matches data.{key}={getattr(self, key)}. Check the name.")
        return entries

    def inspect(self, entry: Entry, layers: frozenset[str]) -> list[Clip]:
        folder, faults = Path(entry.details["in"]), Faults()
        files: dict[str, Path] = {}
        start, frames, caption, references = 0, None, "", []
        with faults.collect():
            start, frames = _start_and_length(entry.files.get("sample.json", folder / "sample.json"))
        for layer, key in (("target", "target_name"), ("fg_mask", "mask_name")):
            with faults.collect():
                if path := self._file(entry, key, VIDEO_SUFFIXES, required=layer in layers):
                    files[layer] = path
        files |= {layer: _control_file(entry, name) for layer, name in CONTROL_FILES.items() if layer in layers}
        with faults.collect():
            if path := self._file(entry, "caption_name", frozenset({".txt"}), required=True):
                caption = read_text(path).strip()
        with faults.collect():
            if path := self._file(entry, "reference_name", IMAGE_SUFFIXES, required=False):
                read_still(path)
                references.append(path)
        videos = inspect_streams(files, faults, frames)
        for layer, info in videos.items():
            faults.messages += [f"{files[layer]} {fault}" for fault in self._faults(layer, info, frames)]
        faults.raise_any()
        self._name_unused(entry, {*files.values(), *references})
        return [replace(clip_of_streams(entry, files, videos, caption, references, self.rules), start=start)]

    def read(self, clip: Clip, layers: frozenset[str], indices: Sequence[int]) -> Iterator[Layers]:
        return side_by_side({layer: read_stream(clip, layer, indices) for layer in layers}, len(indices))

    def _patterns(self, key: str) -> Sequence[str]:
        """Returns the glob patterns for the file that a setting, such as `mask_name`, names."""
        name = getattr(self, key)
        return (name, f"{name}.*") if name else _USUAL_NAMES[key]

    def _matches(self, entry: Entry, key: str) -> list[Path]:
        """Returns the entry's files that match the setting `key`, or else a folder of frames with that name."""
        patterns = [pattern.lower() for pattern in self._patterns(key)]
        files = [path for name, path in entry.files.items() if any(fnmatchcase(name, each) for each in patterns)]
        if (
            files
            or key not in ("target_name", "mask_name")
            or (key == "mask_name" and not self.rules.finds_mask_folders)
        ):
            return [path for path in files if not path.is_dir()] or files
        return [path for name, path in entry.files.items() if f"{name}.*" in patterns and path.is_dir()]

    def _name_unused(self, entry: Entry, used: set[Path]) -> None:
        """Gives a notice of the bundle's unused files, which may be misnamed. Unneeded controls don't count."""
        known = {*used, *self._matches(entry, "caption_name"), entry.files.get("sample.json")}
        known |= {_control_file(entry, name) for name in CONTROL_FILES.values()}
        if unused := [path.name for path in entry.files.values() if path not in known]:
            notice(
                f"has files that are not used: {listed(unused)}. "
                "If one is its mask or plate, set data.mask_name or data.reference_name."
            )

    def _file(self, entry: Entry, key: str, suffixes: frozenset[str], required: bool) -> Path | None:
        """Returns the one file that matches the setting `key`, preferring those with one of `suffixes`.

        Several matches raise `UserError`. No match does too if the file is `required`, and otherwise gives None.
        """
        matches = self._matches(entry, key)
        matches = [path for path in matches if path.suffix.lower() in suffixes] or matches
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise UserError(f"{entry.details['in']} has both {names}. Remove one, or choose with data.{key}.")
        if required and not matches:
            raise UserError(f"{entry.details['in']} has no {self._patterns(key)[0]}. Add it, or set data.{key}.")
        return matches[0] if matches else None

    def _faults(self, layer: str, info: VideoInfo, frames: int | None) -> Iterator[str]:
        """Yields what is wrong with one layer's video. `frames` is the length that sample.json states, if known."""
        convert = "or convert it with `vacetune bundle`"
        if frames not in (None, info.frames):
            yield f"has {info.frames} frames, but frame_range in sample.json gives {frames}. Export the window again."
        if layer == "depth" and info.deep:
            yield f"has more than 8 bits ({info.encoding}). Export 8-bit inverse depth, {convert}."
        elif layer == "seg" and not info.keeps_values:
            yield f"is {info.encoding}, which is lossy for ids. Export it losslessly as FFV1 gray or RGB, {convert}."
        elif layer in ("depth", "seg") and info.spread:
            yield f"has channels that differ by up to {info.spread}. Export it as lossless gray, {convert}."
        elif layer == "seg" and info.peak > self.max_seg_id:
            advice = "Raise it before training, or export fewer ids."
            yield f"holds id {info.peak}, above data.max_seg_id={self.max_seg_id}. {advice}"


def _control_file(entry: Entry, name: str) -> Path:
    """Returns the file `name`, or else the only other file or folder with its stem, such as a folder of frames."""
    stem = name.partition(".")[0]
    others = [path for other, path in entry.files.items() if other.partition(".")[0] == stem]
    return entry.files.get(name) or (others[0] if len(others) == 1 else Path(entry.details["in"], name))


def _start_and_length(path: Path) -> tuple[int, int]:
    """Returns a window's first frame in its episode and its frame count, from its sample.json."""
    sample = read_json(path)
    match sample:
        case {"frame_range": [int(start) | float(start), int(end) | float(end)]} if (
            end > start and start % 1 == end % 1 == 0
        ):
            require_version(path, sample.get("vacetune_bundle_version", 1), BUNDLE_VERSION)
            return int(start), int(end - start)
    raise UserError(f'{path} needs "frame_range": [start, end], two whole numbers with the end above the start.')
