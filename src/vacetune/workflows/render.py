"""Rendering every frame of every clip in each look, as a batch job that can be killed and started again."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from vacetune.cache.store import TensorStore
from vacetune.config.schema import RunConfig
from vacetune.console import counted, progress, say, warn
from vacetune.data.whole_clips import whole_clips
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.notices import gathering, grouped, listed
from vacetune.rendering.chain import Renderer
from vacetune.rendering.destination import VideoFiles
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import DEFAULT_LOOK, Look, read_looks
from vacetune.rendering.page import write_page
from vacetune.rendering.scores import Continuity
from vacetune.workflows.inference import Inference, open_for_inference
from vacetune.workflows.locking import locked
from vacetune.workflows.pretrained import explain_out_of_memory
from vacetune.workflows.render_checks import claim_folder, require_a_place, require_suitable
from vacetune.workflows.trained_run import TrainedExperts


class Video(NamedTuple):
    """One clip in one look."""

    footage: Footage
    look: Look

    @property
    def key(self) -> tuple[str, str]:
        return self.footage.whole.id, self.look.name


def render(
    config: RunConfig,
    experts: TrainedExperts,
    out: Path,
    output_dir: Path,
    looks_file: Path | None = None,
    limit: int | None = None,
    names_data: bool = True,
) -> list[ManifestRow]:
    """Render what `out` lacks, and return its manifest. Every rank calls it. `limit` is the most clips to take."""
    folder, looks = RenderFolder(out), read_looks(looks_file) if looks_file else [DEFAULT_LOOK]
    require_a_place(folder, config.data)
    ranks, inputs = open_for_inference(config, experts, names_data, needs_target=False)
    with gathering() as notices:
        footage = [Footage(inputs.dataset, whole, config.render) for whole in whole_clips(inputs.clips)[:limit]]
        require_suitable(inputs.config, experts.primary.record, footage, looks)
    for line in grouped(notices):
        warn(line)
    ranks.require_shared(out, "out")
    with locked(folder.lock_file, "out", ranks), explain_out_of_memory():
        inference = Inference.of(inputs, ranks, experts, output_dir, inputs.clips, "given")
        ranks.run_on_first(lambda: claim_folder(folder, inference, looks))
        job = _Job(inference, folder, VideoFiles(out))
        job.run([Video(each, look) for each in footage for look in looks])
        return ranks.run_on_first(lambda: job.finish(footage))


@dataclass(frozen=True)
class _Job:
    """One start of a render, on one rank, in a folder that it has locked."""

    inference: Inference
    folder: RenderFolder
    destination: VideoFiles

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
            self.ranks.run_on_all(lambda: self._render_all(self.inference.renderer(denoisers), own, advance))

    def finish(self, footage: Sequence[Footage]) -> list[ManifestRow]:
        self.folder.rewrite(rows := self.folder.rows())
        page = write_page(self.folder, rows, {each.whole.id: each for each in footage})
        say(f"{self.folder.path} holds {counted(len(rows), 'video')}, which manifest.jsonl lists.\nReport: {page}")
        return rows

    def _finished(self, videos: Sequence[Video]) -> set[tuple[str, str]]:
        """Drops the rows whose videos are gone or cut short. Refuses videos that were made from other footage."""
        self.folder.remove_unfinished()
        rows = [row for row in self.folder.rows() if self.destination.size_of([row.path]) == row.bytes]
        sources = {video.footage.whole.id: video.footage.whole.digest for video in videos}
        if changed := sorted({row.clip for row in rows if sources.get(row.clip) not in (None, row.source_digest)}):
            raise UserError(
                f"{self.folder.path} holds videos that were made from other footage or captions: {listed(changed)}. "
                "Delete those videos to have them made again, or choose another `out`."
            )
        self.folder.rewrite(rows)
        return {(row.clip, row.look) for row in rows}

    def _render_all(self, renderer: Renderer, videos: Sequence[Video], advance: Callable[[str], None]) -> None:
        for _, group in groupby(videos, lambda video: video.footage.whole.id):
            looks = list(group)
            with tempfile.TemporaryDirectory(prefix="vacetune-") as scratch:
                controls = TensorStore(Path(scratch)) if len(looks) > 1 else None
                for video in looks:
                    self.folder.append(self._render(renderer, video, controls, advance))

    def _render(
        self, renderer: Renderer, video: Video, controls: TensorStore | None, advance: Callable[[str], None]
    ) -> ManifestRow:
        (footage, look), scores = video, Continuity()
        whole, appearance = footage.whole, footage.appearance(look, renderer.sampling)
        windows = renderer.windows(footage.plates(), appearance, controls, lambda _: advance(" in ".join(video.key)))
        with self.destination.writer(look.name, whole) as add:
            for window in windows:
                scores.add(window.frames)
                for frame in window.frames:
                    add(frame)
        paths = self.destination.paths(look.name, whole)
        return ManifestRow(
            clip=whole.id,
            look=look.name,
            path=paths[0],
            frames=whole.frames,
            prompt=appearance.prompt,
            seed=int(appearance.noise_key[0]),
            source_digest=whole.digest,
            bytes=self.destination.size_of(paths) or 0,
            seam=scores.seam,
            motion=scores.motion,
            drift=scores.drift,
        )


def _windows(videos: Sequence[Video]) -> int:
    return sum(len(video.footage.spans) for video in videos)


def _share(videos: Sequence[Video], ranks: Ranks) -> list[Video]:
    """A stretch of the videos with about its share of the windows, so that a clip's looks mostly stay together."""
    costs = [len(video.footage.spans) for video in videos]
    middles, total = (end - cost / 2 for end, cost in zip(accumulate(costs), costs, strict=True)), sum(costs)
    return [
        video for video, at in zip(videos, middles, strict=True) if int(at / total * ranks.world_size) == ranks.rank
    ]
