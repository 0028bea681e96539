"""`vacetune masks`, which tracks the marked objects, and writes their ids and a page to judge and to mark them on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vacetune import console
from vacetune.config.schema import RunConfig
from vacetune.data.dataset import PlateDataset
from vacetune.data.media.video_writer import video_writer
from vacetune.data.types import Clip
from vacetune.masks.doubts import doubts_about
from vacetune.masks.objects import FOREGROUND, Objects
from vacetune.masks.page import MaskedClip, ids_in, write_page
from vacetune.notices import grouped, listed
from vacetune.threads import cores, prefetch_map
from vacetune.workflows.common.hardware import join_ranks
from vacetune.workflows.common.inputs import dataset_of
from vacetune.workflows.common.masks import scan_with_masks


def masks(config: RunConfig, output_dir: Path, episodes: Sequence[str] | None = None) -> None:
    """Writes `masks/<clip id>.mkv` for each clip that has masks, and `report.html`. Every rank must call it."""
    ranks, config = join_ranks(config), config.replace(data=config.source_under(None))
    scan = scan_with_masks(config, ranks, episodes, needs_ids=True)
    for line in grouped(scan.notices):
        console.warn(line)
    clips = [camera for clip in scan.usable()[0] for camera in clip.tiles or [clip]]
    ranks.run_on_first(lambda: _write(dataset_of(config), clips, output_dir))


def _write(dataset: PlateDataset, clips: Sequence[Clip], folder: Path) -> None:
    marked = {name: Objects.read(each.objects) for name, each in dataset.members.items() if each.objects}
    cameras = {clip.id.removeprefix(f"{clip.source}/" * bool(clip.source)): clip.camera for clip in clips}

    def names_in(clip: Clip) -> dict[int, str] | None:
        """Returns the objects that are marked for the clip's camera, by id, or None if its masks aren't tracked."""
        if not (objects := marked.get(clip.source)):
            return None
        return {
            id: name
            for name, id in objects.ids.items()
            if any(_is_of_camera(mark.clip, clip.camera, cameras) for mark in objects.marks[name])
        }

    def examined(clip: Clip) -> MaskedClip:
        if not (layer := next((name for name in ("seg", "fg_mask") if name in clip.layers), None)):
            return MaskedClip(clip, None, [])
        names = names_in(clip)
        frames = _written(dataset, clip, layer, folder / "masks" / f"{clip.id}.mkv")
        tracked = frames if names else (np.minimum(frame, 1) for frame in frames)
        return MaskedClip(clip, layer, doubts_about(tracked, names or {1: f"the {FOREGROUND}"}))

    found = list(console.with_progress("Looking at masks", prefetch_map(examined, clips, cores()), len(clips)))
    page = write_page(folder, dataset, found, marked.get(""))
    if doubtful := [f"{each.clip.id} ({each.doubts[0].text})" for each in found if each.doubts]:
        console.warn(
            f"The masks of {len(doubtful)} of {console.counted(len(found), 'clip')} are doubtful: {listed(doubtful)}."
        )
    if any(each.layer for each in found):
        console.say(f"Wrote the ids to {folder / 'masks'}\nReport: {page}")
    else:
        console.say(
            f"The data has no masks yet. Mark its objects on this page, and name that file as data.objects: {page}"
        )


def _is_of_camera(clip_id: str, camera: str | None, cameras: dict[str, str | None]) -> bool:
    """Returns whether a marked clip is of that camera. One that is not among the chosen `cameras` goes by its id."""
    return cameras[clip_id] == camera if clip_id in cameras else camera is None or clip_id.endswith(camera)


def _written(dataset: PlateDataset, clip: Clip, layer: str, path: Path) -> Iterator[np.ndarray]:
    """Yields the clip's ids, and writes them to a lossless video on the way."""
    with video_writer(path, clip.fps, clip.times) as add:
        for frame in dataset.read(clip, frozenset({layer}), range(clip.frames)):
            add(ids := ids_in(frame, layer))
            yield ids
