"""Writes the HTML page that shows a render's worst videos beside their source and control."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.pages import write_report
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.previews import lacks_previews, preview_files, with_previews
from vacetune.threads import cores, prefetch_map

# These bound the page's size and the time that it takes, however large the render is.
MAX_CLIPS, MAX_LOOKS, MAX_COLUMNS, MAX_SUMMARISED_LOOKS, MAX_PROMPT = 24, 6, 16, 100, 300


def write_page(folder: RenderFolder, rows: Sequence[ManifestRow], footage: Mapping[str, Footage]) -> Path:
    """Writes `report.html`, removes previews that no row needs, and returns the page's path.

    `footage` holds the current job's clips by id, from which missing previews are made. `rows` may also name clips that
    an earlier job rendered into the folder.
    """
    by_clip, by_look = defaultdict(list), defaultdict(list)
    for row in sorted(rows, key=lambda row: (-row.badness, row.key)):
        by_clip[row.clip].append(row)
        by_look[row.look].append(row)
    shown = list(by_clip)[:MAX_CLIPS]
    wanted = {path for row in rows for path in preview_files(folder, row.source_digest).values()}
    for path in set(folder.previews_dir.glob("*.m4v")) - wanted:
        path.unlink()

    def section(number: int) -> dict[str, Any]:
        id = shown[number]
        previews = _previews(folder, by_clip[id][0].source_digest, footage.get(id))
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
    """Returns a look's line of the summary table. `rows` are its videos, worst first."""
    seams, drifts = [row.worst_seam for row in rows], [max(row.drift) for row in rows]
    return {"name": look, "videos": len(rows), "seam": np.mean(seams), "drift": np.mean(drifts), "worst": rows[0].clip}


def _columns(windows: int) -> list[tuple[int, int]]:
    """Groups windows into the score table's columns, and returns each one's first window and exclusive end."""
    return [(part[0], part[-1] + 1) for part in np.array_split(range(windows), min(windows, MAX_COLUMNS))]


def _previews(folder: RenderFolder, source_digest: str, footage: Footage | None) -> dict[str, str]:
    """Returns the relative paths of a clip's previews, by label. Missing ones are first written from `footage`."""
    if footage and lacks_previews(folder, footage):
        deque(with_previews(folder, footage, footage.plates()), maxlen=0)
    files = preview_files(folder, source_digest)
    return {label: path.relative_to(folder.path).as_posix() for label, path in files.items() if path.exists()}
