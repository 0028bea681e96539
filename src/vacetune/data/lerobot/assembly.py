"""Puts a LeRobot dataset together from staged videos and the source's files. It needs no model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from vacetune.console import with_progress
from vacetune.data.lerobot.histograms import Histograms
from vacetune.data.lerobot.layout import Layout, NewEpisode, StagedVideo
from vacetune.data.lerobot.matching import StreamSpec, stream_specs
from vacetune.data.lerobot.meta_writing import Written, write_meta
from vacetune.data.lerobot.metadata import Episode
from vacetune.data.lerobot.row_videos import RowFrames, VideoFormat, can_write, rewrite
from vacetune.data.lerobot.row_writing import write_rows
from vacetune.data.lerobot.selection import Selection
from vacetune.data.lerobot.streams import places_in
from vacetune.data.media.video import open_video
from vacetune.data.types import Size
from vacetune.notices import listed, notice
from vacetune.storage.files import flush
from vacetune.storage.links import Copies, link_or_copy
from vacetune.storage.memo import Memo, stamp


class CameraFormat(NamedTuple):
    """The format in which a camera's new videos are written, and the one that the source's have."""

    written: VideoFormat
    of_source: VideoFormat


def camera_formats(selection: Selection, in_h264: bool = False) -> dict[str, CameraFormat]:
    """Returns the formats of each rendered camera that is stored as video.

    New videos take the source's, so that lerobot can merge the two. They are H.264 with `in_h264`, or where FFmpeg
    can't write the source's.
    """
    source, first, formats = selection.source, next(iter(selection.episodes.values())), {}
    for camera in (name for name in selection.rendered if not selection.is_images(name)):
        own = VideoFormat.of(source.picture_file(first, camera), source.info.fps)
        size = selection.clips[first.name, camera].size
        if not (in_h264 or can_write(own, size)):
            notice(
                f"is {own.codec} {own.pixel_format} at {size}, which can't be written here. Its new videos are H.264, "
                "so lerobot won't merge them with the source's.",
                camera,
            )
        is_kept = not in_h264 and can_write(own, size)
        formats[camera] = CameraFormat(own if is_kept else own.as_h264(size), own)
    return formats


class _Video(NamedTuple):
    """A file that is to be linked into the dataset, and the seconds of one episode within it."""

    path: Path
    span: tuple[float, float]


@dataclass(frozen=True)
class Assembler:
    """Writes datasets of the selected episodes. The same episodes and source always give the same files."""

    selection: Selection
    formats: Mapping[str, CameraFormat]
    copies: Copies
    memo: Memo

    def write(self, episodes: Sequence[NewEpisode], folder: Path) -> Layout:
        """Writes a dataset of these episodes into an empty folder, flushes it, and returns where each one went."""
        layout, selection, spans, linked = Layout(self.selection, episodes), self.selection, {}, set()
        features = [*self.formats, *selection.copied]
        for number, episode in with_progress("Assembling", enumerate(layout.episodes), len(episodes)):
            for name in features:
                video = self._video_of(episode, name)
                # Each look links a shared file under a name of its own, so no two episodes have the same frames.
                path, spans[number, name] = layout.place(number, name, (episode.look, video.path)), video.span
                if path not in linked:
                    link_or_copy(video.path, folder / path)
                    linked.add(path)
        self._link_other_files(layout, folder)
        descriptions = {name: _description(each) for name, each in self.formats.items()}
        write_meta(
            layout, folder, Written(write_rows(layout, folder), Histograms(layout, self.memo).of, spans, descriptions)
        )
        for each in folder.glob("**/"):
            flush(each)
        return layout

    def _video_of(self, episode: NewEpisode, feature: str) -> _Video:
        if feature in episode.videos:
            return self._rendered(episode.source, feature, episode.videos[feature])
        return self._original(episode.source, feature)

    def _rendered(self, episode: Episode, camera: str, video: StagedVideo) -> _Video:
        """Returns a staged video, or a new encoding of it if the rows' times or the format have changed since."""
        wanted, seconds, found = (
            self.formats[camera].written,
            self.selection.seconds_of(episode),
            RowFrames.of(video.path),
        )
        path = video.path
        if not found.suit(wanted, seconds):
            write = partial(rewrite, path, found.places, (), wanted, seconds, False)
            path = self.copies.made([video.digest, str(wanted), seconds.tolist()], write)
        return _Video(path, (0.0, _end_of(seconds, wanted)))

    def _original(self, episode: Episode, feature: str) -> _Video:
        """Returns a copy of the source's file with the episode's frames.

        They are encoded again only if lerobot couldn't find them by their rows' times, or if the camera's new videos
        have another format.
        """
        source, index = self.selection.source, episode.episode_index
        path, location = source.picture_file(episode, feature), self.selection.locations[index, feature]
        formats = self.formats.get(feature)
        if location.get("in_order") or (formats and formats.written != formats.of_source):
            wanted = formats.written if formats else VideoFormat.of(path, source.info.fps)
            if formats or can_write(wanted, _size_of(path)):
                seconds, clip = self.selection.seconds_of(episode), self.selection.clips.get((episode.name, feature))
                seek_points = clip.seek_hints["target"] if clip else ()
                write = partial(rewrite, path, places_in(location), seek_points, wanted, seconds, not formats)
                made = self.copies.made([stamp([path]), location, str(wanted), seconds.tolist()], write)
                return _Video(made, (0.0, _end_of(seconds, wanted)))
        spec = self._specs[feature][index]
        start, end = spec.get("seconds") or (spec["first"] / source.info.fps, None)
        if end is None:
            end = start + float(self.selection.seconds_of(episode)[-1]) + 1 / source.info.fps
        return _Video(self.copies.of(path), (float(start), float(end)))

    @cached_property
    def _specs(self) -> dict[str, dict[int, StreamSpec]]:
        """What the source's metadata says of each video feature, by episode index."""
        source, names = self.selection.source, [*self.formats, *self.selection.copied]
        return {name: {spec["episode"]: spec for spec in stream_specs(source, name, False)} for name in names}

    def _link_other_files(self, layout: Layout, folder: Path) -> None:
        """Adds the files that hold no rows or frames. An episode's own files follow it to its new number."""
        source, files = self.selection.source, self.selection.other_files
        paths = {name: name for name in (*files.common, *(files.numbered if layout.keeps_numbers else ()))}
        for number, episode in enumerate(layout.episodes):
            own = files.by_episode.get(episode.source.episode_index, ())
            paths |= {file.path_for(number, source.info.chunks_size): file.path for file in own}
        for new, old in paths.items():
            self.copies.copy_or_link(source.root / old, folder / new)
        if files.numbered and not layout.keeps_numbers:
            notice(
                f"These files count the source's episodes or rows, which have new numbers, so they are left out: "
                f"{listed(files.numbered, 10)}. Make them again for the new dataset."
            )


def _end_of(seconds: Any, video_format: VideoFormat) -> float:
    """Returns the time at which the frame of the last of the rows' `seconds` ends."""
    rate = float(video_format.rate)
    frames = seconds[-1] * rate
    return float((round(frames) if abs(frames - round(frames)) < 0.01 else frames) + 1) / rate


def _size_of(video: Path) -> Size:
    with open_video(video) as (_, stream):
        return Size(stream.height, stream.width)


def _description(formats: CameraFormat) -> dict[str, Any]:
    """Returns what a rendered camera's `info` must say.

    Its codec stays as the source states it wherever the videos have the source's, which lerobot's merge compares.
    """
    own = formats.written
    codec = {"video.codec": own.codec, "video.pix_fmt": own.pixel_format} if own != formats.of_source else {}
    return own.description() | codec | {"has_audio": False}
