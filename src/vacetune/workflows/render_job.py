"""One start of a render: finding what is left to do, and sharing it among the ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vacetune.console import counted, progress, say
from vacetune.distributed.ranks import Ranks
from vacetune.distributed.sharing import WorkQueue
from vacetune.errors import UserError
from vacetune.notices import listed
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.looks import Look
from vacetune.rendering.page import write_page
from vacetune.rendering.pipeline import Pipeline
from vacetune.workflows.inference import Inference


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
        queue = WorkQueue.of([len(video.footage.spans) for video in left], self.ranks)
        repeated = {id for id, count in Counter(video.footage.whole.id for video in left).items() if count > 1}
        scratch, writes = self.folder.scratch_dir / f"rank-{self.ranks.rank}", self.ranks.sequence_group.is_main
        pipeline = Pipeline(
            self.inference.renderer(denoisers), self.folder, self.destination, scratch, repeated, writes
        )
        passes = _windows([left[number] for number in queue.own]) * sampling.passes
        with progress("Rendering", passes, announce=True) as advance:
            self.ranks.run_in_groups(lambda: pipeline.run((left[number] for number in queue), advance))

    def finish(self, footage: Sequence[Footage], looks: Sequence[Look]) -> list[ManifestRow]:
        """On one rank, once all have ended `run`."""
        for look in looks:
            self.destination.finish(look.name)
        self.folder.remove_unfinished()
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


def _windows(videos: Sequence[Video]) -> int:
    return sum(len(video.footage.spans) for video in videos)
