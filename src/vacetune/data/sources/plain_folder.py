"""Finds the clips of a folder that has no metadata: videos, and photos and folders of frames that have a caption."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vacetune.data.media.arrays import ARRAY_SUFFIXES
from vacetune.data.media.stills import IMAGE_SUFFIXES, frame_count
from vacetune.data.media.video import VIDEO_SUFFIXES, holds_video
from vacetune.data.sources.reading_rules import ReadingRules
from vacetune.data.sources.typed_paths import plain_name
from vacetune.notices import notice
from vacetune.storage.files import folders_under, visible_entries

_NEVER_VIDEO = ARRAY_SUFFIXES | {".txt", ".json", ".jsonl", ".csv", ".md", ".yaml", ".safetensors", ".pt"}
# Containers that FFmpeg would know, so that a broken file of one is a fault and not just left out.
_RARER_VIDEO_SUFFIXES = {".mts", ".m2ts", ".flv", ".wmv", ".mxf", ".ogv", ".3gp", ".y4m", ".vob", ".asf"}


def clips_in(root: Path, rules: ReadingRules) -> Iterator[tuple[Path, Path | None]]:
    """Yields each clip's footage, with its caption file or None.

    `root` may be one video. Each file that is left out gets a notice.
    """
    taken: set[Path] = set()
    for folder in folders_under(root) if root.is_dir() else [root.parent]:
        if folder in taken:
            continue
        paths = sorted(visible_entries(folder), key=lambda path: path.name.islower())
        captions = {plain_name(path.name): path for path in paths} | {path.name: path for path in paths}
        videos = {path for path in paths if (root.is_dir() or path == root) and is_video(path)}
        owners = Counter(plain_name(path.stem) for path in videos)
        for path in paths if root.is_dir() else videos:
            stem = path.name if path.is_dir() else path.stem
            caption = captions.get(f"{stem}.txt") or captions.get(plain_name(f"{stem}.txt"))
            # A picture with a video's name is its thumbnail, and the caption is the video's.
            has_own_caption = caption is not None and not owners[plain_name(stem)]
            if path not in videos and not (has_own_caption and _is_pictures(path)):
                continue
            if rules.leaves_out(path):
                taken.add(path)
                continue
            taken |= {path, caption or path}
            yield path, caption
        for path in paths if root.is_dir() else ():
            if path not in taken and path.is_file():
                notice(f"is left out, because {_why_not(path)}.", path)


def is_video(path: Path) -> bool:
    """Returns whether a path is a video or an animation, by its extension if that tells, and else by its contents."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _NEVER_VIDEO:
        return False
    if suffix in VIDEO_SUFFIXES | _RARER_VIDEO_SUFFIXES:
        return True
    if suffix in IMAGE_SUFFIXES:
        return suffix in (".webp", ".png", ".avif") and frame_count(path) > 1
    return holds_video(path)


def _is_pictures(path: Path) -> bool:
    """Returns whether a path is a still image, or a folder with images and no video."""
    files = visible_entries(path) if path.is_dir() else [path]
    return any(each.suffix.lower() in IMAGE_SUFFIXES for each in files) and not any(map(is_video, files))


def _why_not(path: Path) -> str:
    """Returns the reason why a file is no clip, worded to follow "because"."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return "a photo counts only with a .txt caption of its own"
    return "no footage has its name" if path.suffix.lower() == ".txt" else "it holds no video"
