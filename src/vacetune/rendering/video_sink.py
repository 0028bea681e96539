"""The last stage of the pipeline, which writes one video's files, its scores and its rows in the manifest."""

from contextlib import ExitStack

from vacetune.rendering.chain import Appearance
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.frame_steps import DecodedWindow
from vacetune.rendering.scores import Continuity
from vacetune.rendering.windows import resized


class VideoSink:
    """A writer that takes the windows of one video in order. Its files and manifest rows appear after the last."""

    def __init__(self, video: Video, appearance: Appearance, destination: Destination, folder: RenderFolder) -> None:
        self._files = ExitStack()
        self.video, self._appearance, self._destination, self._folder = video, appearance, destination, folder
        outputs = video.footage.outputs
        self._scores = [Continuity() for _ in outputs]
        self._writers = [self._files.enter_context(destination.writer(video.look.name, each)) for each in outputs]
        self._windows_left = len(video.footage.spans)
        self.rows: list[ManifestRow] = []  # one for each file, once the video is finished

    @property
    def is_finished(self) -> bool:
        return not self._windows_left

    def add(self, window: DecodedWindow, passes: int) -> None:
        """Finishes, scores and writes a window's frames. `passes` counts the denoiser's for this video so far."""
        frames = window.finished().frames
        for output, scores, write in zip(self.video.footage.outputs, self._scores, self._writers, strict=True):
            scores.add(own := frames[:, *output.region])
            for frame in own:
                write(resized(frame, output.clip.size))
        self._windows_left -= 1
        if self.is_finished:
            self._files.close()
            self._record(passes)

    def discard(self) -> None:
        """Removes what has been written of the video, unless it is finished."""
        self._files.__exit__(GeneratorExit, GeneratorExit(), None)

    def _record(self, passes: int) -> None:
        """Appends a manifest row for each of the video's files."""
        footage, look = self.video
        for output, scores in zip(footage.outputs, self._scores, strict=True):
            row = ManifestRow(
                clip=footage.whole.id,
                look=look.name,
                frames=footage.whole.frames,
                prompt=self._appearance.prompt,
                seed=int(self._appearance.noise_key[0]),
                passes=passes,
                source_digest=footage.whole.digest,
                seam=scores.seam,
                motion=scores.motion,
                drift=scores.drift,
                camera=output.clip.camera,
                **self._destination.described(look.name, output),
            )
            self._folder.append(row)
            self.rows.append(row)
