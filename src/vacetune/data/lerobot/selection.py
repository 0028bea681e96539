"""Which of a dataset's episodes and features go into a new one, and where their files lie there."""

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
    """An episode's place in `episodes` is its number in the new dataset."""

    source: Metadata
    episodes: list[Episode]
    rendered: list[str]  # the cameras whose frames are replaced
    copied: list[str]  # the other video features
    dropped: list[str]  # those of which the source has no file
    late_frames: list[int]  # for each episode, the frames by which its timestamps start late

    @classmethod
    def of(cls, source: Metadata, clips: Sequence[Clip], may_skip: bool, most: int | None) -> "Selection":
        """The episodes of these checked clips that can be written complete. Any other is refused, unless `may_skip`."""
        cameras = defaultdict(set)
        for clip in (each for whole in clips for each in whole.tiles or [whole]):
            cameras[clip.episode].add(clip.camera)
        features, usable = source.info.features, [each for each in source.episodes if each.name in cameras]
        rendered = [name for name in features if any(name in own for own in cameras.values())]
        others = [name for name, feature in features.items() if feature.dtype == "video" and name not in rendered]
        copied = [name for name in others if any(source.picture_file(each, name).exists() for each in usable)]
        rows, faults = cache(rows_by_episode), {}
        whole: list[Episode] = []
        for episode in usable:
            needed = [source.data_file(episode), *(source.picture_file(episode, name) for name in copied)]
            lacks = [f"a usable {name}" for name in rendered if name not in cameras[episode.name]]
            if lacks := lacks + [str(path) for path in needed if not path.exists()]:
                faults[episode.name] = f"{episode.name} can't go into a new dataset, because it lacks {listed(lacks)}."
            elif most is None or len(whole) < most:
                whole.append(episode)
        if faults and not (may_skip and whole):
            advice = ["Complete the source, or go on without them with data.on_error=skip."] * bool(whole)
            raise UserError("\n".join([*faults.values(), *advice]))
        if faults:
            notice(f"These episodes lack a camera or their rows, and are left out: {listed(faults, 10)}.")
        if dropped := [name for name in others if name not in copied]:
            notice(f"The source has no video at all of {listed(dropped)}, so the new dataset has no such feature.")
        starts = [rows(source.data_file(each))[each.episode_index].first_timestamp for each in whole]
        return cls(source, whole, rendered, copied, dropped, [max(0, round(x * source.info.fps)) for x in starts])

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
        return self._numbers[episode_name]

    def holds(self, clip: Clip) -> bool:
        return clip.episode in self._numbers

    @property
    def is_whole(self) -> bool:
        """Whether it is all of the source, under the same numbers."""
        return [each.episode_index for each in self.source.episodes] == list(range(len(self.episodes)))

    def is_images(self, feature: str) -> bool:
        return self.source.info.features[feature].dtype == "image"

    def file_numbers(self, number: int, prefix: str) -> tuple[int, int]:
        """In version 3 each rendered episode has a video of its own, and other files keep the source's numbers."""
        if self.source.is_v3 and prefix.removeprefix("videos/") not in self.rendered:
            return self.source.file_numbers(self.episodes[number], prefix)
        return divmod(number, self.source.info.chunks_size)

    def data_path(self, number: int) -> str:
        return self.layout.filled("data_path", number, *self.file_numbers(number, "data"))

    def picture_path(self, number: int, feature: str) -> str:
        if self.is_images(feature):
            return self.data_path(number)
        return self.layout.filled("video_path", number, *self.file_numbers(number, f"videos/{feature}"), feature)
