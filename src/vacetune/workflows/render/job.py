"""Runs a render: finds the attempts that are left to make, divides them among the ranks, and says what was accepted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from vacetune.console import counted, progress, say, warn, with_progress
from vacetune.distributed.launcher import ranks_on_host
from vacetune.distributed.sharing import WorkQueue
from vacetune.errors import UserError
from vacetune.notices import listed
from vacetune.rendering.chain import Renderer
from vacetune.rendering.checking import check_stored
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Video
from vacetune.rendering.page import write_page
from vacetune.rendering.pasting import paste_video
from vacetune.rendering.pipeline import WINDOWS_AHEAD, Pipeline
from vacetune.rendering.review import Outcome, Review, attempts_by_video, summary_of
from vacetune.threads import cores, prefetch_map
from vacetune.verification.verdicts import Verification, limits_with
from vacetune.wan.model.memory import tokens_of
from vacetune.workflows.common.denoisers import Denoisers
from vacetune.workflows.common.inference import renderer_of
from vacetune.workflows.common.pretrained import Pretrained
from vacetune.workflows.render.plan import RenderPlan
from vacetune.workflows.render.resuming import rows_to_keep

# A job warns at once when this fraction of at least this many attempts has failed.
_NEARLY_ALL, _ENOUGH_ATTEMPTS = 0.8, 3


@dataclass
class RenderJob:
    """One rank's part in one invocation of a render, in a folder that the job has locked."""

    plan: RenderPlan
    pretrained: Pretrained | None  # None if no look needs a model
    _failures: list[list[str]] = field(default_factory=list)  # the failed checks of each attempt that this rank made
    _has_warned: bool = False

    @property
    def folder(self) -> RenderFolder:
        return self.plan.folder

    @cached_property
    def limits(self) -> dict[str, float]:
        return limits_with(self.plan.config.render.limits)

    @cached_property
    def review(self) -> Review:
        """The job's rules, with a person's lists as they are at its start. Every rank must first ask at once."""
        return self.plan.ranks.run_on_first(self._read_review)

    def run(self) -> None:
        """Makes the attempts that the folder lacks, in rounds, until each video has passed or has none left.

        Every rank must call it.
        """
        ranks, videos = self.plan.ranks, self.plan.videos
        _ = self.review  # a mistyped line is refused before anything is changed
        self._judge_stored(ranks.run_on_first(lambda: rows_to_keep(self.plan)))
        left = self._next_attempts()
        if len(left) < len(videos):
            say(f"{len(videos) - len(left)} of {counted(len(videos), 'video')} are already done.")
        if pasted := [video for video in left if video.look.background]:
            self._paste(pasted)
        left, renderer, made = [video for video in left if not video.look.background], None, set[object]()
        while left:
            if repeated := made & (now := {(video.key, video.attempt) for video in left}):
                raise UserError(
                    f"{self.folder.manifest_file} lacks {counted(len(repeated), 'row')} just written to it."
                )
            self._announce(left, is_first_round=renderer is None)
            self._generate(renderer := renderer or self._renderer(left), left)
            left, made = self._next_attempts(), made | now

    def finish(self, **for_the_page: Any) -> list[ManifestRow]:
        """Puts the accepted renders into the output, writes the page and returns the manifest's rows.

        One rank calls it, once all have returned from `run`. Raises a UserError if rejection has left no render.
        """
        plan, review, rows = self.plan, self._read_review(), self.folder.rows()  # the lists may have grown meanwhile
        rows, set_aside = plan.destination.finish(
            [look.name for look in plan.looks], rows, self._outcomes(review, rows)
        )
        self.folder.remove_unfinished()
        self.folder.rewrite(rows, set_aside)
        footage, outcomes = {each.whole.id: each for each in plan.footage}, self._outcomes(review, rows)
        page = write_page(self.folder, review.outcomes(rows), review, footage, self.limits, **for_the_page)
        for look in plan.looks:
            own = [each for each in outcomes if each.look == look.name]
            (warn if any(each.failed_checks for each in own) else say)(summary_of(look.name, own))
        videos = sum(len(each.rows) for each in review.outcomes(rows) if each.is_accepted)
        say(f"{self.folder.path} holds {counted(videos, 'video')}, which manifest.jsonl lists.\nReport: {page}")
        if review.mode == "reject" and not any(each.is_accepted for each in outcomes):
            raise UserError(
                f"No render was accepted. Look at them in {page}. To accept some, list them in "
                f"{self.folder.accepted_file}, or change render.limits, and give the same command again."
            )
        return rows

    def _read_review(self) -> Review:
        plan = self.plan
        known = {(video.look.name, video.episode) for video in plan.videos}
        known |= {(row.look, row.episode_name) for row in self.folder.rows()}
        return Review.read(self.folder, plan.order.verify_mode(plan.config), plan.config.render.retries, known)

    def _outcomes(self, review: Review, rows: Sequence[ManifestRow]) -> list[Outcome]:
        """Returns those of the job's own videos."""
        keys = {video.key for video in self.plan.videos}
        return review.outcomes(row for row in rows if (row.clip, row.look) in keys)

    def _attempts(self, rows: Sequence[ManifestRow]) -> dict[tuple[str, str], list[list[ManifestRow]]]:
        """Returns the attempts at each of the job's videos that have a row for every camera."""
        found = defaultdict(list, attempts_by_video(rows))
        return {x.key: [own for own in found[x.key] if len(own) == len(x.footage.outputs)] for x in self.plan.videos}

    def _next_attempts(self) -> list[Video]:
        """Returns each video that needs another attempt, with its number. Every rank must call it."""

        def numbers() -> list[int | None]:
            attempts = self._attempts(self.folder.rows())
            return [self.review.next_attempt((x.look.name, x.episode), attempts[x.key]) for x in self.plan.videos]

        pairs = zip(self.plan.videos, self.plan.ranks.run_on_first(numbers), strict=True)
        return [video._replace(attempt=number) for video, number in pairs if number is not None]

    def _judge_stored(self, rows: Sequence[ManifestRow]) -> None:
        """Verifies the videos that were made without a check, and judges all stored scores by today's limits."""
        if self.review.mode == "skip":
            return
        attempts, ranks = self._attempts(rows), self.plan.ranks
        generated = (video for video in self.plan.videos if not video.look.background)
        unverified = [(video, own) for video in generated for own in attempts[video.key] if own[0].scores is None]

        def verified(video: Video, own: list[ManifestRow]) -> list[ManifestRow]:
            ordered = [next(row for row in own if row.camera == each.clip.camera) for each in video.footage.outputs]
            verdicts = check_stored(video, list(map(self.plan.destination.frames_of, ordered)), self.limits)
            return [row.judged(verdict) for row, verdict in zip(ordered, verdicts, strict=True)]

        def verify_own() -> None:
            for video, own in with_progress("Verifying", mine := ranks.shard(unverified), len(mine)):
                for row in verified(video, own):
                    self.folder.append(row)

        def judge() -> None:
            stored = self.folder.rows()
            self.folder.rewrite(
                [x if x.scores is None else x.judged(Verification.of(x.scores, self.limits)) for x in stored]
            )

        ranks.run_on_all(verify_own)
        ranks.run_on_first(judge)

    def _paste(self, videos: Sequence[Video]) -> None:
        plan, own = self.plan, self.plan.ranks.shard(videos)
        say(f"Pasting {counted(len(videos), 'video')}, with no model")
        paste = partial(paste_video, sampling=plan.config.sampling, destination=plan.destination, folder=self.folder)
        workers = max(1, cores() // ranks_on_host())
        plan.ranks.run_on_all(lambda: list(with_progress("Pasting", prefetch_map(paste, own, workers), len(own))))

    def _announce(self, videos: Sequence[Video], is_first_round: bool) -> None:
        work, ranks = f"{counted(len(videos), 'video')}", counted(self.plan.ranks.world_size, "rank")
        sizes = listed(sorted({str(video.footage.size) for video in videos}))
        first = f"Rendering {work}: {counted(_windows(videos), 'window')} at {sizes}, on {ranks}"
        say(first if is_first_round else f"Trying {work} again, with new noise")

    def _generate(self, renderer: Renderer, videos: Sequence[Video]) -> None:
        ranks, review = self.plan.ranks, self.review
        queue = WorkQueue.of([len(video.footage.spans) for video in videos], ranks, WINDOWS_AHEAD)
        repeated = {id for id, count in Counter(video.footage.whole.id for video in videos).items() if count > 1}
        scratch, limits = self.folder.scratch_dir / f"rank-{ranks.rank}", None if review.mode == "skip" else self.limits
        pipeline = Pipeline(
            renderer,
            self.folder,
            self.plan.destination,
            scratch,
            repeated,
            ranks.sequence_group,
            review,
            limits,
            self._note,
        )
        passes = _windows([videos[number] for number in queue.own]) * renderer.sampling.passes
        with progress("Rendering", passes, announce=True) as advance:
            ranks.run_in_groups(lambda: pipeline.run((videos[number] for number in queue), advance))

    def _note(self, rows: Sequence[ManifestRow]) -> None:
        """Takes the rows of an attempt that has ended, and warns once if nearly all so far have failed."""
        self._failures.append(list(dict.fromkeys(name for row in rows for name in row.failed_checks)))
        failed, attempts = sum(map(bool, self._failures)), len(self._failures)
        if attempts >= _ENOUGH_ATTEMPTS and failed >= _NEARLY_ALL * attempts and not self._has_warned:
            ((cause, _),) = Counter(name for names in self._failures for name in names).most_common(1)
            self._has_warned = True
            warn(
                f"Nearly all renders fail: {failed} of the first {attempts}, mostly by the check `{cause}`. "
                "The rest will probably fail too. Stop the job, and look at the model's videos with `vacetune preview`."
            )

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


def _windows(videos: Sequence[Video]) -> int:
    return sum(len(video.footage.spans) for video in videos)
