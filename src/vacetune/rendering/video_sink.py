"""The last stage of the pipeline: one video's files, its scores and its rows in the manifest."""

from contextlib import ExitStack

from vacetune.rendering.chain import Appearance
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.frame_steps import DecodedWindow
from vacetune.rendering.scores import Continuity
from vacetune.rendering.windows import resized


class VideoSink(ExitStack):
    """Takes the windows of one video in order. If its block ends before the last of them, it leaves no file."""

    def __init__(self, video: Video, appearance: Appearance, destination: Destination, folder: RenderFolder) -> None:
        super().__init__()
        self._video, self._appearance, self._destination, self._folder = video, appearance, destination, folder
        outputs = video.footage.outputs
        self._scores = [Continuity() for _ in outputs]
        self._writers = [self.enter_context(destination.writer(video.look.name, each)) for each in outputs]
        self._windows_left = len(video.footage.spans)

    def add(self, window: DecodedWindow, passes: int) -> None:
        """Finish and write a window's frames. `passes` are those of the denoiser for this video so far."""
        frames = window.finished().frames
        for output, scores, write in zip(self._video.footage.outputs, self._scores, self._writers, strict=True):
            scores.add(own := frames[:, *output.region])
            for frame in own:
                write(resized(frame, output.clip.size))
        self._windows_left -= 1
        if not self._windows_left:
            self.close()
            self._record(passes)

    def _record(self, passes: int) -> None:
        footage, look = self._video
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
