"""Runs a render: finds the videos that are left to do, and divides them among the ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from vacetune.console import counted, progress, say, with_progress
from vacetune.distributed.launcher import ranks_on_host
from vacetune.distributed.sharing import WorkQueue
from vacetune.notices import listed
from vacetune.rendering.chain import Renderer
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.page import write_page
from vacetune.rendering.pasting import paste_video
from vacetune.rendering.pipeline import WINDOWS_AHEAD, Pipeline
from vacetune.threads import cores, prefetch_map
from vacetune.wan.model.memory import tokens_of
from vacetune.workflows.common.denoisers import Denoisers
from vacetune.workflows.common.inference import renderer_of
from vacetune.workflows.common.pretrained import Pretrained
from vacetune.workflows.render.plan import RenderPlan
from vacetune.workflows.render.resuming import rows_to_keep


@dataclass(frozen=True)
class RenderJob:
    """One rank's part in one invocation of a render, in a folder that the job has locked."""

    plan: RenderPlan
    pretrained: Pretrained | None  # None if no look needs a model

    @property
    def folder(self) -> RenderFolder:
        return self.plan.folder

    def run(self) -> None:
        """Renders the videos that the folder lacks. Every rank must call it."""
        ranks, videos = self.plan.ranks, self.plan.videos
        finished = ranks.run_on_first(lambda: self._finished(videos))
        left = [video for video in videos if video.key not in finished]
        if len(left) < len(videos):
            say(f"{len(videos) - len(left)} of {counted(len(videos), 'video')} are already done.")
        if pasted := [video for video in left if video.look.background]:
            self._paste(pasted)
        if generated := [video for video in left if not video.look.background]:
            self._generate(generated)

    def _paste(self, videos: Sequence[Video]) -> None:
        plan, own = self.plan, self.plan.ranks.shard(videos)
        say(f"Pasting {counted(len(videos), 'video')}, with no model")
        paste = partial(paste_video, sampling=plan.config.sampling, destination=plan.destination, folder=self.folder)
        workers = max(1, cores() // ranks_on_host())
        plan.ranks.run_on_all(lambda: list(with_progress("Pasting", prefetch_map(paste, own, workers), len(own))))

    def _generate(self, left: Sequence[Video]) -> None:
        ranks, sampling = self.plan.ranks, self.plan.config.sampling
        sizes = listed(sorted({str(video.footage.size) for video in left}))
        say(
            f"Rendering {counted(len(left), 'video')}: {counted(_windows(left), 'window')} at {sizes}, "
            f"on {counted(ranks.world_size, 'rank')}"
        )
        renderer = self._renderer(left)
        queue = WorkQueue.of([len(video.footage.spans) for video in left], ranks, WINDOWS_AHEAD)
        repeated = {id for id, count in Counter(video.footage.whole.id for video in left).items() if count > 1}
        scratch, writes = self.folder.scratch_dir / f"rank-{ranks.rank}", ranks.sequence_group.is_main
        pipeline = Pipeline(renderer, self.folder, self.plan.destination, scratch, repeated, writes)
        passes = _windows([left[number] for number in queue.own]) * sampling.passes
        with progress("Rendering", passes, announce=True) as advance:
            ranks.run_in_groups(lambda: pipeline.run((left[number] for number in queue), advance))

    def finish(self) -> list[ManifestRow]:
        """Completes the datasets, writes the page and returns the manifest's rows.

        One rank calls it, once all have returned from `run`.
        """
        rows, set_aside = self.plan.destination.finish([look.name for look in self.plan.looks], self.folder.rows())
        self.folder.remove_unfinished()
        self.folder.rewrite(rows, set_aside)
        page = write_page(self.folder, rows, {each.whole.id: each for each in self.plan.footage})
        say(f"{self.folder.path} holds {counted(len(rows), 'video')}, which manifest.jsonl lists.\nReport: {page}")
        return rows

    def _renderer(self, videos: Sequence[Video]) -> Renderer:
        """Returns a renderer laid out for those videos, and encodes their prompts. Every rank must call it."""
        config, pretrained = self.plan.config, self.pretrained
        assert pretrained
        tokens = max(tokens_of(video.footage.shape_in(video.look)) for video in videos)
        denoisers = Denoisers.fitted(
            config, self.plan.experts, pretrained.folder, pretrained.vae, self.plan.ranks, tokens
        )
        prompts = {video.look.prompt_for(video.footage.whole.first.caption, config.sampling.prompt) for video in videos}
        pretrained.fill_cache([], [*prompts, config.sampling.negative_prompt])
        return renderer_of(denoisers, pretrained.vae, pretrained.encodings.caption)

    def _finished(self, videos: Sequence[Video]) -> set[tuple[str, str]]:
        """Returns the keys of the videos that need not be made again."""
        written = {row.key for row in rows_to_keep(self.plan)}
        return {
            video.key
            for video in videos
            if all((*video.key, output.clip.camera or "") in written for output in video.footage.outputs)
        }


def _windows(videos: Sequence[Video]) -> int:
    return sum(len(video.footage.spans) for video in videos)
