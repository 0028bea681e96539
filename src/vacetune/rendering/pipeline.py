"""Renders videos as a pipeline, so that the device doesn't wait for the host.

    reader thread  ->  this thread, on the device  ->  writer thread
    decode, draw       encode, denoise, decode         frame steps, checks, encode, manifest

The reader is at most two windows ahead of the device, and the writer one behind it, also from one video to the next.
"""

import shutil
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from vacetune.cache.store import TensorStore
from vacetune.data.types import Plates
from vacetune.distributed.ranks import Ranks
from vacetune.rendering.chain import Appearance, Renderer
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.frame_steps import DecodedWindow
from vacetune.rendering.previews import lacks_previews, with_previews
from vacetune.rendering.review import Review
from vacetune.rendering.spool import Spool
from vacetune.rendering.video_sink import VideoSink
from vacetune.threads import WorkBehind, read_ahead

WINDOWS_AHEAD = 2


class _ReadWindow(NamedTuple):
    """What the reader hands to the device for each window."""

    video: Video
    appearance: Appearance
    plates: Plates


@dataclass(frozen=True)
class Pipeline:
    """The reader, device and writer stages through which one rank renders its videos."""

    renderer: Renderer
    folder: RenderFolder
    destination: Destination
    scratch: Path  # this rank's own; it is removed at the end
    repeated: Container[str]  # the ids of the clips that have more than one look to be rendered
    group: Ranks  # its sequence group, whose ranks make the same frames; only the first writes them
    review: Review
    limits: Mapping[str, float] | None  # of the checks; None makes none
    on_rows: Callable[[Sequence[ManifestRow]], None] = lambda rows: None  # gets each attempt's, on the writer's thread

    def run(self, videos: Iterable[Video], on_pass: Callable[[str], None]) -> None:
        """Renders the videos, which the reader's thread takes one by one. Any thread's error is raised here.

        After an error or a stop, each video whose windows were all generated is finished, and any other is removed.
        `on_pass` is called after each pass of the denoiser, with a note that names the clip and the look.
        """
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            writing, given_up = _Writing(self, stack.enter_context(WorkBehind())), set[tuple[str, str]]()
            writer = stack.enter_context(WorkBehind(writing.discard_unfinished))
            read = stack.enter_context(closing(read_ahead(self._read(videos, given_up), WINDOWS_AHEAD)))

            def after_pass(note: str) -> None:
                writer.raise_if_failed()
                on_pass(note)

            for first, window, passes, is_last in self._generated(read, after_pass, given_up):
                video = first.video
                # Asked once the window before is written, so that the answer doesn't depend on the threads' speed.
                writer.wait()
                has_failed = writing.has_failed(video)
                if self.group.is_main:
                    writer.submit(partial(writing.add, video, first.appearance, window, passes))
                may_stop = self.review.may_stop((video.look.name, video.episode), video.attempt) and not is_last
                if may_stop and self.group.run_on_first(partial(bool, has_failed)):
                    given_up.add(video.key)
                    if self.group.is_main:
                        writer.submit(partial(writing.stop, passes))

    def _read(
        self, videos: Iterable[Video], given_up: Container[tuple[str, str]]
    ) -> Generator[_ReadWindow, None, None]:
        """Yields the windows of every video in order, until it is `given_up`. It runs on the reader's thread."""
        spool = Spool(self.scratch / "plates")
        for video in videos:
            footage, appearance = video.footage, video.appearance(self.renderer.sampling)
            with closing(self._plates(footage, spool)) as plain:
                windows = video.kept.given_to(plain, footage.spans, footage.size) if video.kept else plain
                for plates in islice(windows, len(footage.spans) - 1):
                    yield _ReadWindow(video, appearance, plates)
                    if video.key in given_up:
                        break
                else:
                    # Read to the end, where changed files are noticed, before the video can be finished.
                    (last,) = windows
                    yield _ReadWindow(video, appearance, last)

    def _plates(self, footage: Footage, spool: Spool) -> Generator[Plates, None, None]:
        """Yields a clip's plates, from the spool if it has them. Otherwise it decodes, spools and previews them."""
        if spool.clip_id == footage.whole.id:
            yield from spool.replayed(footage)
            return
        windows = footage.plates()
        if footage.whole.id in self.repeated and spool.has_room_for(footage):
            windows = spool.recorded(footage, windows)
        if self.group.is_main and lacks_previews(self.folder, footage):
            windows = with_previews(self.folder, footage, windows)
        yield from windows

    def _generated(
        self, read: Iterator[_ReadWindow], on_pass: Callable[[str], None], given_up: Container[tuple[str, str]]
    ) -> Iterator[tuple[_ReadWindow, DecodedWindow, int, bool]]:
        """Yields each window decoded, with its video's first `_ReadWindow`, its passes, and if it is the last."""
        store, stored_clip, passes = TensorStore(self.scratch / "controls"), None, 0

        def count(video: Video, _: str) -> None:
            nonlocal passes
            passes += 1
            on_pass(" in ".join(video.key))

        for key, own in groupby(read, lambda each: each.video.key):
            first = next(rest := iter(own))
            footage, passes = first.video.footage, 0
            if footage.whole.id != stored_clip:
                shutil.rmtree(store.folder, ignore_errors=True)
                stored_clip = footage.whole.id
            plates = (each.plates for each in chain([first], islice(rest, len(footage.spans) - 1)))
            controls = store if stored_clip in self.repeated else None
            windows = self.renderer.decoded(plates, first.appearance, controls, partial(count, first.video))
            for number, window in enumerate(windows, 1):
                yield first, window, passes, number == len(footage.spans)
                if key in given_up:
                    break


class _Writing:
    """The state of the writer's thread, which has one video open at a time."""

    def __init__(self, pipeline: Pipeline, measurer: WorkBehind) -> None:
        self._pipeline, self._measurer = pipeline, measurer
        self._sink: VideoSink | None = None

    def add(self, video: Video, appearance: Appearance, window: DecodedWindow, passes: int) -> None:
        """Writes a window, first opening its video if it is a new one. A finished video is queued for measuring."""
        pipeline = self._pipeline
        if self._sink is None or self._sink.video is not video:
            self._sink = VideoSink(video, appearance, pipeline.destination, pipeline.folder, pipeline.limits)
        self._sink.add(window, passes)
        if self._sink.is_finished:
            pipeline.on_rows(self._sink.rows)
            # Measuring may decode the entire video, so on this thread it would hold up the next window.
            self._measurer.submit(partial(self._measure, self._sink.rows))

    def has_failed(self, video: Video) -> bool:
        """Returns whether the video is the open one, and has failed a check."""
        return bool(self._sink and self._sink.video is video and self._sink.check and self._sink.check.has_failed)

    def stop(self, passes: int) -> None:
        assert self._sink
        self._sink.stop(passes)
        self._pipeline.on_rows(self._sink.rows)

    def _measure(self, rows: Iterable[ManifestRow]) -> None:
        for row in rows:
            self._pipeline.destination.measure(row)

    def discard_unfinished(self) -> None:
        if self._sink:
            self._sink.discard()
