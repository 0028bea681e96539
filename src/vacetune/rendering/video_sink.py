"""The last stage of the pipeline, which writes one video's files, its scores and its rows in the manifest."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing

import numpy as np

from vacetune.rendering.chain import Appearance
from vacetune.rendering.checking import VideoCheck
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.frame_steps import DecodedWindow
from vacetune.rendering.scores import Continuity
from vacetune.rendering.windows import resized


class VideoSink:
    """A writer that takes the windows of one video in order. Its files and manifest rows appear after the last."""

    def __init__(
        self,
        video: Video,
        appearance: Appearance,
        destination: Destination,
        folder: RenderFolder,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """With the `limits` of the checks, the video is verified on the way."""
        self.check = VideoCheck(video, limits) if limits else None
        self._files = ExitStack()
        self.video, self._appearance, self._destination, self._folder = video, appearance, destination, folder
        outputs = video.footage.outputs
        self._scores = [Continuity() for _ in outputs]
        self._writers = [self._files.enter_context(destination.writer(video, each)) for each in outputs]
        kept = [video.kept.frames(camera) for camera in range(len(outputs))] if video.kept else []
        self._kept = [self._files.enter_context(closing(each)) for each in kept]
        self._frames_left = video.footage.whole.frames
        self.rows: list[ManifestRow] = []  # one for each file, once the video is finished

    @property
    def is_finished(self) -> bool:
        return bool(self.rows)

    def add(self, window: DecodedWindow, passes: int) -> None:
        """Finishes, scores and writes a window's frames. `passes` counts the denoiser's for this video so far."""
        frames = window.finished().frames
        for camera, output in enumerate(self.video.footage.outputs):
            self._scores[camera].add(own := frames[:, *output.region])
            if self.check:
                self.check.add(camera, own, window.plates)
            self._write(camera, (resized(frame, output.clip.size) for frame in own))
        self._count(len(frames), passes)

    def add_backgrounds(self, images: list[np.ndarray], frames: int) -> None:
        """Writes that many frames in which each camera has its image, at its own size, behind what is kept."""
        for camera, image in enumerate(images):
            self._scores[camera].add(image[None, ::8, ::8])
            self._write(camera, [image] * frames)
        self._count(frames, 0)

    def stop(self, passes: int) -> None:
        """Ends a video that has failed, with the frames that it has so far."""
        self._files.close()
        self._record(passes)

    def discard(self) -> None:
        """Removes what has been written of the video, unless it is finished."""
        self._files.__exit__(GeneratorExit, GeneratorExit(), None)

    def _write(self, camera: int, frames: Iterable[np.ndarray]) -> None:
        for frame in frames:
            self._writers[camera](next(self._kept[camera]).pasted_over(frame) if self._kept else frame)

    def _count(self, frames: int, passes: int) -> None:
        self._frames_left -= frames
        if not self._frames_left:
            for kept in self._kept:
                next(kept, None)  # at its end, a change of the source's files is noticed
            self._files.close()
            self._record(passes)

    def _record(self, passes: int) -> None:
        """Appends a manifest row for each of the video's files."""
        footage, look = self.video.footage, self.video.look
        for camera, (output, scores) in enumerate(zip(footage.outputs, self._scores, strict=True)):
            row = ManifestRow(
                clip=footage.whole.id,
                look=look.name,
                frames=footage.whole.frames - self._frames_left,
                prompt=self._appearance.prompt,
                seed=int(self._appearance.noise_key[0]),
                passes=passes,
                source_digest=self.video.source_digest,
                seam=scores.seam,
                motion=scores.motion,
                drift=scores.drift,
                camera=output.clip.camera,
                episode=self.video.episode,
                choices=dict(look.chosen),
                attempt=self.video.attempt,
                stopped=self._frames_left > 0,
                **self._destination.described(self.video, output),
            )
            if self.check:
                verifier = self.check.verifiers[camera]
                row = row.judged(verifier.so_far() if row.stopped else verifier.finish())
            self._folder.append(row)
            self.rows.append(row)
