"""One start of a render: finding what is left to do, sharing it among the ranks, and writing each video."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from vacetune.cache.store import TensorStore
from vacetune.console import counted, progress, say
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.notices import listed
from vacetune.rendering.chain import Renderer
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import Look
from vacetune.rendering.page import write_page
from vacetune.rendering.scores import Continuity
from vacetune.rendering.windows import resized
from vacetune.workflows.inference import Inference


class Video(NamedTuple):
    """One clip in one look. A grid is generated as one video, and written as several."""

    footage: Footage
    look: Look

    @property
    def key(self) -> tuple[str, str]:
        return self.footage.whole.id, self.look.name


@dataclass(frozen=True)
class RenderJob:
    """One start of a render, on one rank, in a folder that it has locked."""

    inference: Inference
    folder: RenderFolder
    destination: Destination

    @property
    def ranks(self) -> Ranks:
        return self.inference.pretrained.ranks

    def run(self, videos: Sequence[Video]) -> None:
        finished = self.ranks.run_on_first(lambda: self._finished(videos))
        left, sampling = [video for video in videos if video.key not in finished], self.inference.inputs.config.sampling
        if len(left) < len(videos):
            say(f"{len(videos) - len(left)} of {counted(len(videos), 'video')} are already done.")
        if not left:
            return
        sizes = listed(sorted({str(video.footage.size) for video in left}))
        say(
            f"Rendering {counted(len(left), 'video')}: {counted(_windows(left), 'window')} at {sizes}, "
            f"on {counted(self.ranks.world_size, 'rank')}"
        )
        denoisers = self.inference.denoisers({video.footage.shape_in(video.look) for video in left})
        prompts = {video.look.prompt_for(video.footage.whole.first.caption, sampling.prompt) for video in left}
        self.inference.pretrained.fill_cache([], [*prompts, sampling.negative_prompt])
        own = _share(left, self.ranks)
        with progress("Rendering", _windows(own) * sampling.passes, announce=True) as advance:
            self.ranks.run_in_groups(lambda: self._render_all(self.inference.renderer(denoisers), own, advance))

    def finish(self, footage: Sequence[Footage], looks: Sequence[Look]) -> list[ManifestRow]:
        """On one rank, once all have ended `run`."""
        for look in looks:
            self.destination.finish(look.name)
        self.folder.rewrite(rows := self.folder.rows())
        page = write_page(self.folder, rows, {each.whole.id: each for each in footage})
        say(f"{self.folder.path} holds {counted(len(rows), 'video')}, which manifest.jsonl lists.\nReport: {page}")
        return rows

    def _finished(self, videos: Sequence[Video]) -> set[tuple[str, str]]:
        """Drops the rows whose videos are gone or cut short. Refuses videos that were made from other footage."""
        self.folder.remove_unfinished()
        rows = self.destination.intact(self.folder.rows())
        sources = {video.footage.whole.id: video.footage.whole.digest for video in videos}
        if changed := sorted({row.clip for row in rows if sources.get(row.clip) not in (None, row.source_digest)}):
            raise UserError(
                f"{self.folder.path} holds videos that were made from other footage or captions: {listed(changed)}. "
                "Delete those videos to have them made again, or choose another `out`."
            )
        self.folder.rewrite(rows)
        written = Counter((row.clip, row.look) for row in rows)
        return {video.key for video in videos if written[video.key] == len(video.footage.outputs)}

    def _render_all(self, renderer: Renderer, videos: Sequence[Video], advance: Callable[[str], None]) -> None:
        for _, group in groupby(videos, lambda video: video.footage.whole.id):
            looks = list(group)
            with tempfile.TemporaryDirectory(prefix="vacetune-") as scratch:
                controls = TensorStore(Path(scratch)) if len(looks) > 1 else None
                for video in looks:
                    self._render(renderer, video, controls, advance)

    def _render(
        self, renderer: Renderer, video: Video, controls: TensorStore | None, advance: Callable[[str], None]
    ) -> None:
        footage, look = video
        whole, appearance = footage.whole, footage.appearance(look, renderer.sampling)
        windows = renderer.windows(footage.plates(), appearance, controls, lambda _: advance(" in ".join(video.key)))
        if not self.ranks.sequence_group.is_main:
            for _ in windows:  # the group's first rank writes the same frames
                pass
            return
        scores = [Continuity() for _ in footage.outputs]
        with ExitStack() as stack:
            writers = [stack.enter_context(self.destination.writer(look.name, each)) for each in footage.outputs]
            for window in windows:
                for output, own_scores, add in zip(footage.outputs, scores, writers, strict=True):
                    own_scores.add(frames := window.frames[:, *output.region])
                    for frame in frames:
                        add(resized(frame, output.clip.size))
        for output, own_scores in zip(footage.outputs, scores, strict=True):
            row = ManifestRow(
                clip=whole.id,
                look=look.name,
                frames=whole.frames,
                prompt=appearance.prompt,
                seed=int(appearance.noise_key[0]),
                passes=len(footage.spans) * renderer.sampling.passes,
                source_digest=whole.digest,
                seam=own_scores.seam,
                motion=own_scores.motion,
                drift=own_scores.drift,
                camera=output.clip.camera,
                **self.destination.described(look.name, output),
            )
            self.folder.append(row)


def _windows(videos: Sequence[Video]) -> int:
    return sum(len(video.footage.spans) for video in videos)


def _share(videos: Sequence[Video], ranks: Ranks) -> list[Video]:
    """A stretch of the videos with about its share of the windows, so that a clip's looks mostly stay together."""
    costs = [len(video.footage.spans) for video in videos]
    middles, total = (end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)), sum(costs)
    return [
        video for video, at in zip(videos, middles, strict=True) if int(at / total * ranks.replicas) == ranks.replica
    ]
