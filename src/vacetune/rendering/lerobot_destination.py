"""Writes a render as a LeRobot dataset for each look."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.console import say
from vacetune.data.lerobot.selection import Selection
from vacetune.data.lerobot.statistics import histogram_of
from vacetune.data.lerobot.writing import write_dataset
from vacetune.data.media.video import all_frames
from vacetune.data.media.video_writer import H264, PNG, Encoding, video_writer
from vacetune.rendering.destination import Writer, has_size
from vacetune.rendering.folder import ManifestRow
from vacetune.rendering.footage import Output
from vacetune.storage.files import digest, flush
from vacetune.storage.memo import Memo

# Every second frame is a key frame, as in lerobot's own videos, because a policy's loader seeks to single frames.
_FOR_SEEKING = Encoding(H264.encoder, {**H264.options, "g": "2", "bf": "0"})


@dataclass(frozen=True)
class LeRobotDatasets:
    """A destination that writes a LeRobot dataset for each look.

    A dataset is built in `.unfinished/<look>`, with its videos at their final relative paths, and is moved to `<look>`
    only when it is complete. A camera that the dataset stores as images is first written as lossless videos in
    `.unfinished/.images-<look>`, whose frames `finish` embeds in the data files.
    """

    root: Path
    selection: Selection

    def identity(self) -> dict[str, Any]:
        selection = self.selection
        episodes = f"{len(selection.episodes)} ({digest([each.episode_index for each in selection.episodes])[:12]})"
        return {"format": "lerobot", "episodes": episodes, "cameras": selection.rendered}

    def within(self, root: Path) -> "LeRobotDatasets":
        return LeRobotDatasets(root, self.selection)

    def intact(self, rows: Sequence[ManifestRow]) -> list[ManifestRow]:
        """Returns the rows whose videos still exist and are complete.

        A finished dataset that has lost a video is first moved back into `.unfinished`, to be completed again.
        """
        for look in {row.look for row in rows}:
            own = [row for row in rows if row.look == look]
            is_complete = len(own) == len(self.selection.episodes) * len(self.selection.rendered)
            if (self.root / look).exists() and not (is_complete and all(map(self._is_in_its_dataset, own))):
                self._unfinished(look).parent.mkdir(exist_ok=True)
                (self.root / look).rename(self._unfinished(look))
        return [
            row
            for row in rows
            if (self.root / row.look).exists()
            or has_size(self._file(row.look, row.episode_index or 0, row.camera or ""), row.bytes)
        ]

    def writer(self, look: str, output: Output) -> Writer:
        number, clip = self.selection.number_of(output.clip.episode), output.clip
        # lerobot finds a row's frame by its timestamp, so frames start as late as the rows do.
        late = self.selection.late_frames[number]
        times = [(late + place) / clip.fps for place in range(clip.frames)] if late else None
        encoding = PNG if self.selection.is_images(str(clip.camera)) else _FOR_SEEKING
        return video_writer(self._file(look, number, str(clip.camera)), clip.fps, times, True, encoding)

    def described(self, look: str, output: Output) -> dict[str, Any]:
        number, camera = self.selection.number_of(output.clip.episode), str(output.clip.camera)
        return {
            "path": f"{look}/{self.selection.picture_path(number, camera)}",
            "bytes": self._file(look, number, camera).stat().st_size,
            "episode_index": number,
            "source_episode_index": self.selection.episodes[number].episode_index,
        }

    def measure(self, look: str, output: Output) -> None:
        self._histogram(look, self.selection.number_of(output.clip.episode), str(output.clip.camera))

    def finish(self, look: str) -> None:
        """Writes the rest of the look's dataset, moves it to its final path and removes its temporary files."""
        if not (self.root / look).exists():
            write_dataset(
                self.selection, self._unfinished(look), partial(self._file, look), partial(self._histogram, look)
            )
            self._unfinished(look).rename(self.root / look)
            flush(self.root)
        shutil.rmtree(self._unfinished(f".images-{look}"), ignore_errors=True)
        with suppress(OSError):  # other looks may be in it
            self._unfinished(look).parent.rmdir()
        say(f"Dataset: {self.root / look}")

    def _histogram(self, look: str, number: int, camera: str) -> np.ndarray:
        """Returns a rendered video's 3 x 256 pixel counts, which are cached on the disk for `finish`."""
        video = self._file(look, number, camera)
        memo = Memo(self._unfinished(f".images-{look}"))
        return np.array(memo.recall("histogram", [video], lambda: histogram_of(all_frames(video)).tolist()))

    def _unfinished(self, name: str) -> Path:
        return self.root / ".unfinished" / name

    def _file(self, look: str, number: int, camera: str) -> Path:
        """Returns where an episode's video of one camera is while its dataset is unfinished."""
        if self.selection.is_images(camera):
            return self._unfinished(f".images-{look}") / f"{number}-{self.selection.rendered.index(camera)}.mkv"
        return self._unfinished(look) / self.selection.picture_path(number, camera)

    def _is_in_its_dataset(self, row: ManifestRow) -> bool:
        """Returns whether a finished dataset has the row's file. A video must also have the recorded size."""
        path = self.root / row.path
        return path.exists() if self.selection.is_images(row.camera or "") else has_size(path, row.bytes)
