"""Renders videos as a pipeline, so that the device doesn't wait for the host.

    reader thread  ->  this thread, on the device  ->  writer thread
    decode, draw       encode, denoise, decode         frame steps, scores, encode, manifest

The reader is at most two windows ahead of the device, and the writer one behind it, also from one video to the next.
"""

import shutil
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from vacetune.cache.store import TensorStore
from vacetune.data.types import Plates
from vacetune.rendering.chain import Appearance, Renderer
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.frame_steps import DecodedWindow
from vacetune.rendering.previews import lacks_previews, with_previews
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
    writes: bool  # false for all ranks of a sequence group but the first, as they make the same frames

    def run(self, videos: Iterable[Video], on_pass: Callable[[str], None]) -> None:
        """Renders the videos, which the reader's thread takes one by one. Any thread's error is raised here.

        After an error or a stop, each video whose windows were all generated is finished, and any other is removed.
        `on_pass` is called after each pass of the denoiser, with a note that names the clip and the look.
        """
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            writing = _Writing(self.destination, self.folder, stack.enter_context(WorkBehind()))
            writer = stack.enter_context(WorkBehind(writing.discard_unfinished))
            read = stack.enter_context(closing(read_ahead(self._read(videos), WINDOWS_AHEAD)))

            def after_pass(note: str) -> None:
                writer.raise_if_failed()
                on_pass(note)

            for first, window, passes in self._generated(read, after_pass):
                if self.writes:
                    writer.submit(partial(writing.add, first.video, first.appearance, window, passes))

    def _read(self, videos: Iterable[Video]) -> Generator[_ReadWindow, None, None]:
        """Yields every window of every video in order. It runs on the reader's thread."""
        spool = Spool(self.scratch / "plates")
        for video in videos:
            footage = video.footage
            appearance = footage.appearance(video.look, self.renderer.sampling)
            with closing(self._plates(footage, spool)) as plain:
                windows = video.kept.given_to(plain, footage.spans, footage.size) if video.kept else plain
                for plates in islice(windows, len(footage.spans) - 1):
                    yield _ReadWindow(video, appearance, plates)
                (last,) = windows  # read to the end, where changed files are noticed, before the video can be finished
            yield _ReadWindow(video, appearance, last)

    def _plates(self, footage: Footage, spool: Spool) -> Generator[Plates, None, None]:
        """Yields a clip's plates, from the spool if it has them. Otherwise it decodes, spools and previews them."""
        if spool.clip_id == footage.whole.id:
            yield from spool.replayed(footage)
            return
        windows = footage.plates()
        if footage.whole.id in self.repeated and spool.has_room_for(footage):
            windows = spool.recorded(footage, windows)
        if self.writes and lacks_previews(self.folder, footage):
            windows = with_previews(self.folder, footage, windows)
        yield from windows

    def _generated(
        self, read: Iterator[_ReadWindow], on_pass: Callable[[str], None]
    ) -> Iterator[tuple[_ReadWindow, DecodedWindow, int]]:
        """Yields, for each window: its video's first `_ReadWindow`, the window decoded, and the passes so far."""
        store, stored_clip, passes = TensorStore(self.scratch / "controls"), None, 0

        def count(video: Video, _: str) -> None:
            nonlocal passes
            passes += 1
            on_pass(" in ".join(video.key))

        for first in read:
            footage, passes = first.video.footage, 0
            if footage.whole.id != stored_clip:
                shutil.rmtree(store.folder, ignore_errors=True)
                stored_clip = footage.whole.id
            plates = (each.plates for each in chain([first], islice(read, len(footage.spans) - 1)))
            controls = store if stored_clip in self.repeated else None
            for window in self.renderer.decoded(plates, first.appearance, controls, partial(count, first.video)):
                yield first, window, passes


class _Writing:
    """The state of the writer's thread, which has one video open at a time."""

    def __init__(self, destination: Destination, folder: RenderFolder, measurer: WorkBehind) -> None:
        self._destination, self._folder, self._measurer = destination, folder, measurer
        self._sink: VideoSink | None = None

    def add(self, video: Video, appearance: Appearance, window: DecodedWindow, passes: int) -> None:
        """Writes a window, first opening its video if it is a new one. A finished video is queued for measuring."""
        if self._sink is None or self._sink.video is not video:
            self._sink = VideoSink(video, appearance, self._destination, self._folder)
        self._sink.add(window, passes)
        if self._sink.is_finished:
            # Measuring may decode the entire video, so on this thread it would hold up the next window.
            self._measurer.submit(partial(self._measure, self._sink.rows))

    def _measure(self, rows: Iterable[ManifestRow]) -> None:
        for row in rows:
            self._destination.measure(row)

    def discard_unfinished(self) -> None:
        if self._sink:
            self._sink.discard()
