"""The page that shows a render's worst videos beside their source and control."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.data.media.video_writer import video_writer
from vacetune.data.types import Size
from vacetune.pages import write_report
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.windows import frames_of, resized
from vacetune.threads import cores, prefetch_map

# These bound the page's size and the time that it takes, however large the render is.
MAX_CLIPS, MAX_LOOKS, MAX_COLUMNS, MAX_SUMMARISED_LOOKS, MAX_PROMPT = 24, 6, 16, 100, 300
_PREVIEW_WIDTH = 416


def write_page(folder: RenderFolder, rows: Sequence[ManifestRow], footage: Mapping[str, Footage]) -> Path:
    """`footage` is by clip id. A clip that an earlier start rendered from other data is shown without its source."""
    by_clip, by_look = defaultdict(list), defaultdict(list)
    for row in sorted(rows, key=lambda row: (-row.badness, row.key)):
        by_clip[row.clip].append(row)
        by_look[row.look].append(row)
    shown = list(by_clip)[:MAX_CLIPS]
    shutil.rmtree(folder.previews_dir, ignore_errors=True)

    def section(number: int) -> dict[str, Any]:
        id = shown[number]
        previews = _write_previews(folder, footage[id], number) if id in footage else {}
        looks = sorted(by_clip[id][:MAX_LOOKS], key=lambda row: row.key)
        return {"id": id, "previews": previews, "looks": looks, "columns": _columns(len(looks[0].drift))}

    return write_report(
        folder.path,
        "render.html",
        title="vacetune render",
        videos=len(rows),
        clips=len(by_clip),
        looks=[_summary(name, by_look[name]) for name in list(by_look)[:MAX_SUMMARISED_LOOKS]],
        sections=list(prefetch_map(section, range(len(shown)), cores())),
        max_prompt=MAX_PROMPT,
    )


def _summary(look: str, rows: Sequence[ManifestRow]) -> dict[str, Any]:
    seams, drifts = [row.worst_seam for row in rows], [max(row.drift) for row in rows]
    return {"name": look, "videos": len(rows), "seam": np.mean(seams), "drift": np.mean(drifts), "worst": rows[0].clip}


def _columns(windows: int) -> list[tuple[int, int]]:
    """The first window of each column, and the one after its last."""
    return [(part[0], part[-1] + 1) for part in np.array_split(range(windows), min(windows, MAX_COLUMNS))]


def _write_previews(folder: RenderFolder, footage: Footage, number: int) -> dict[str, str]:
    """Small copies of the source and the control, which a browser may not be able to play. Their paths, by label."""
    clip, width = footage.whole.first, min(footage.size.width, _PREVIEW_WIDTH)
    size = Size(max(2, round(width * clip.size.height / clip.size.width / 2) * 2), width)
    labels = {"target": "source"} if "target" in clip.layers else {}
    # Not `.mp4`, so that a search for the render's videos finds only those.
    paths = {layer: folder.previews_dir / f"{number:02}-{layer}.m4v" for layer in (*labels, "control")}
    with ExitStack() as stack:
        writers = {
            layer: stack.enter_context(video_writer(path, clip.fps, footage.whole.times))
            for layer, path in paths.items()
        }
        for frame in frames_of(footage.dataset, footage.whole, footage.size):
            for layer, add in writers.items():
                add(resized(frame[layer], size))
    return {labels.get(layer, layer): path.relative_to(folder.path).as_posix() for layer, path in paths.items()}
