"""Selects the episodes and features of a dataset that go into a new one, and gives their paths there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from vacetune.data.lerobot.metadata import Episode, Metadata
from vacetune.data.lerobot.tables import rows_by_episode
from vacetune.data.types import Clip
from vacetune.errors import UserError
from vacetune.notices import listed, notice

# lerobot knows no other names in the templates of version 3.
_V3_TEMPLATES = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


@dataclass(frozen=True)
class Selection:
    """The episodes and features of a source dataset that are written to a new dataset.

    An episode's position in `episodes` is its index in the new dataset, which the methods call its `number`.
    """

    source: Metadata
    episodes: list[Episode]
    rendered: list[str]  # the cameras whose frames are replaced
    copied: list[str]  # the other video features
    dropped: list[str]  # the video features of which the source has no file
    late_frames: list[int]  # for each episode, the frames by which its timestamps start late

    @classmethod
    def of(cls, source: Metadata, clips: Sequence[Clip], may_skip: bool, most: int | None) -> "Selection":
        """Selects the episodes of `clips` that have all their cameras and files.

        Args:
            source: The metadata of the dataset that the clips come from.
            clips: Checked clips, each of one camera or a grid of cameras.
            may_skip: Whether an incomplete episode is left out with a notice. Otherwise it raises a UserError.
            most: The largest number of episodes to select, or None for all.
        """
        cameras = defaultdict(set)
        for clip in (each for grid in clips for each in grid.tiles or [grid]):
            cameras[clip.episode].add(clip.camera)
        features, usable = source.info.features, [each for each in source.episodes if each.name in cameras]
        rendered = [name for name in features if any(name in own for own in cameras.values())]
        others = [name for name, feature in features.items() if feature.dtype == "video" and name not in rendered]
        copied = [name for name in others if any(source.picture_file(each, name).exists() for each in usable)]
        rows, faults = cache(rows_by_episode), {}
        complete: list[Episode] = []
        for episode in usable:
            needed = [source.data_file(episode), *(source.picture_file(episode, name) for name in copied)]
            lacks = [f"a usable {name}" for name in rendered if name not in cameras[episode.name]]
            if lacks := lacks + [str(path) for path in needed if not path.exists()]:
                faults[episode.name] = f"{episode.name} can't go into a new dataset, because it lacks {listed(lacks)}."
            elif most is None or len(complete) < most:
                complete.append(episode)
        if faults and not (may_skip and complete):
            advice = ["Complete the source, or go on without them with data.on_error=skip."] * bool(complete)
            raise UserError("\n".join([*faults.values(), *advice]))
        if faults:
            notice(f"These episodes lack a camera or their rows, and are left out: {listed(faults, 10)}.")
        if dropped := [name for name in others if name not in copied]:
            notice(f"The source has no video at all of {listed(dropped)}, so the new dataset has no such feature.")
        starts = [rows(source.data_file(each))[each.episode_index].first_timestamp for each in complete]
        return cls(source, complete, rendered, copied, dropped, [max(0, round(x * source.info.fps)) for x in starts])

    @cached_property
    def layout(self) -> Metadata:
        """The source's metadata with the new dataset's path templates."""
        source = self.source
        templates = {key: value for key, value in _V3_TEMPLATES.items() if source.is_v3 and getattr(source.info, key)}
        return replace(source, info=source.info.model_copy(update=templates))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {episode.name: number for number, episode in enumerate(self.episodes)}

    def number_of(self, episode_name: str) -> int:
        """Returns the index in the new dataset of the source episode with that name."""
        return self._numbers[episode_name]

    def holds(self, clip: Clip) -> bool:
        """Returns whether the clip's episode is selected."""
        return clip.episode in self._numbers

    @property
    def is_whole(self) -> bool:
        """Whether every episode of the source is selected and keeps its index."""
        return [each.episode_index for each in self.source.episodes] == list(range(len(self.episodes)))

    def is_images(self, feature: str) -> bool:
        """Returns whether the feature's frames are images within the data files, rather than videos."""
        return self.source.info.features[feature].dtype == "image"

    def file_numbers(self, number: int, prefix: str) -> tuple[int, int]:
        """Returns the chunk index and file index in the new dataset. `prefix` is `data` or `videos/<feature>`.

        In version 3 each rendered episode has a video of its own, and other files keep the source's numbers.
        """
        if self.source.is_v3 and prefix.removeprefix("videos/") not in self.rendered:
            return self.source.file_numbers(self.episodes[number], prefix)
        return divmod(number, self.source.info.chunks_size)

    def data_path(self, number: int) -> str:
        """Returns the path of an episode's data file, relative to the new dataset's root."""
        return self.layout.filled("data_path", number, *self.file_numbers(number, "data"))

    def picture_path(self, number: int, feature: str) -> str:
        """Returns the path of the file with an episode's frames of `feature`, relative to the new dataset's root."""
        if self.is_images(feature):
            return self.data_path(number)
        return self.layout.filled("video_path", number, *self.file_numbers(number, f"videos/{feature}"), feature)
