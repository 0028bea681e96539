"""The source that reads a LeRobot dataset in place, with no conversion."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import cv2

from vacetune.data.geometry import assumed_lens, inverse_depth_bytes, normals_from_depth
from vacetune.data.grid import camera_name
from vacetune.data.lerobot.features import chosen_cameras, depth_by_camera
from vacetune.data.lerobot.metadata import Metadata, episode_name
from vacetune.data.lerobot.streams import inspect_stream, read_colours, read_depths, stream_specs
from vacetune.data.lerobot.tables import EpisodeRows, rows_by_episode
from vacetune.data.shared_files import once
from vacetune.data.sources.base import CaptionedSource, side_by_side
from vacetune.data.types import DEPTH_LAYERS, Clip, Entry, Layers
from vacetune.errors import UserError
from vacetune.notices import notice
from vacetune.settings import FolderOrHubName, Mark, Names
from vacetune.storage.hub import local_copy


class LeRobot(CaptionedSource):
    """A source that reads a LeRobot dataset. Each camera of each episode is one clip."""

    layers = frozenset({"target", "depth", "normal"})
    looks_like = "episodes"

    root: FolderOrHubName
    cameras: Annotated[Names, Mark.NOT_IN_PIXELS, Mark.NOT_IN_SCAN]
    depth_features: Annotated[Names, Mark.NOT_IN_PIXELS, Mark.NOT_IN_SCAN]

    def metadata(self) -> Metadata:
        """Returns the dataset's metadata. If `root` is a Hub name that is not on the disk, it is downloaded first."""
        return Metadata.read(local_copy(self.root, "data.root", "dataset"))

    def find(self) -> list[Entry]:
        metadata = self.metadata()
        cameras = chosen_cameras(metadata.info.features, self.cameras)
        depths = depth_by_camera(metadata.info.features, cameras, self.depth_features)
        specs = {name: stream_specs(metadata, name, name not in cameras) for name in (*cameras, *depths.values())}
        indices_of_tasks = {text: index for index, text in metadata.tasks.items()}
        entries = []
        for place, episode in enumerate(metadata.episodes):
            if not episode.length:
                notice("has no frames, and is left out.", episode.name)
                continue
            tasks = [[indices_of_tasks.get(text), text] for text in episode.tasks if isinstance(text, str)]
            about = {"fps": metadata.info.fps, "tasks": tasks}
            for camera in cameras:
                features = {"target": camera} | ({"depth": depths[camera]} if camera in depths else {})
                files = {layer: metadata.picture_file(episode, name) for layer, name in features.items()}
                details = about | {layer: specs[name][place] for layer, name in features.items()}
                files["rows"] = metadata.data_file(episode)
                entries.append(Entry(f"{episode.name}/{camera_name(camera)}", episode.name, files, details, camera))
        return entries

    def records_depth(self, entry: Entry) -> bool:
        return "depth" in entry.files

    def episode_named(self, typed: str) -> str:
        return episode_name(int(typed)) if typed.isdecimal() else typed

    def inspect(self, entry: Entry, layers: frozenset[str]) -> list[Clip]:
        files = {layer: entry.files[layer] for layer in ["target", *["depth"] * bool(layers & DEPTH_LAYERS)]}
        found = {layer: inspect_stream(path, entry.details[layer], layer == "depth") for layer, path in files.items()}
        (_, size, _), (_, depth_size, _) = found["target"], found.get("depth", found["target"])
        if abs(size.width * depth_size.height / (size.height * depth_size.width) - 1) > 0.01:
            raise UserError(
                f"{files['depth']} is {depth_size}, and its camera is {size}. Align the depth to the camera."
            )
        clip = Clip(
            id=entry.id,
            episode=entry.episode,
            files=files,
            layers=frozenset({"target"}) | layers & DEPTH_LAYERS,
            frames=entry.details["target"]["length"],
            size=size,
            fps=entry.details["fps"],
            caption=self._caption(entry.details["tasks"], _checked_rows(entry)),
            details={layer: location for layer, (location, _, _) in found.items()},
            seek_hints={layer: list(map(list, points)) for layer, (_, _, points) in found.items()},
        )
        return [clip]

    def read(self, clip: Clip, layers: frozenset[str], indices: Sequence[int]) -> Iterator[Layers]:
        readers = {"target": read_colours} if "target" in layers else {}
        readers |= {"depth": read_depths} if layers & DEPTH_LAYERS else {}
        streams = {
            name: read(clip.files[name], clip.details[name], indices, clip.seek_hints[name])
            for name, read in readers.items()
        }
        for frame in side_by_side(streams, len(indices)):
            if "depth" in frame:
                metres = cv2.resize(frame["depth"], clip.size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
                frame["depth"] = inverse_depth_bytes(metres, *clip.details["depth"]["depth_range"])
                if "normal" in layers:
                    frame["normal"] = normals_from_depth(metres, assumed_lens(*clip.size))
            yield {layer: frame[layer] for layer in layers}

    def _caption(self, tasks: list[list[Any]], rows: EpisodeRows | None) -> str:
        """Returns an episode's caption: the text of its task, or `data.caption` if that has no words.

        `tasks` holds [task index, text] pairs. The task that the rows name is preferred, because an episode's other
        tasks may be labels such as `valid`.
        """
        own = [text for index, text in tasks if rows and index == rows.task_index] or [text for _, text in tasks]
        if caption := next((text.strip() for text in own if any(map(str.isalpha, text))), None):
            return caption
        if self.caption is None:
            notice("has a task with no words, so its caption is empty. Set data.caption.")
        return (self.caption or "").strip()


def _checked_rows(entry: Entry) -> EpisodeRows | None:
    """Returns the episode's rows, checked against its length, or None if it has no data file.

    Training needs no rows, but rows that disagree with the metadata put the episode's frames in doubt.
    """
    path: Path = entry.files["rows"]
    index, length = entry.details["target"]["episode"], entry.details["target"]["length"]
    if not path.exists():
        notice("has no data file. It can be trained on, but not written to a new dataset.")
        return None
    found = once("rows", path, partial(rows_by_episode, path)).get(index)
    if found is None or len(found.rows) != length:
        count = len(found.rows) if found else 0
        raise UserError(
            f"{path} has {count} rows of episode {index}, and the metadata gives it {length}. Download it again."
        )
    if abs(found.first_timestamp) * entry.details["fps"] > 0.5:
        notice(f"has timestamps that start at {found.first_timestamp:.3g} s. Row i is still taken to be its frame i.")
    return found
