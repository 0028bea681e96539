"""Opening a run's data, which every command does in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass

from vacetune.config.schema import Run
from vacetune.console import counted, say, warn
from vacetune.data.dataset import PlateDataset
from vacetune.data.identity import DIGEST_VERSION, digest_under
from vacetune.data.plan import Plan
from vacetune.data.scan import Finding, scan, usable_clips
from vacetune.data.split import Split
from vacetune.data.types import Clip
from vacetune.distributed.ranks import Ranks
from vacetune.evaluation.cases import Probe, probes_for
from vacetune.runs import record
from vacetune.storage.files import digest
from vacetune.storage.memo import Memo
from vacetune.threads import ahead, cores


@dataclass(frozen=True)
class Inputs:
    dataset: PlateDataset
    clips: list[Clip]
    split: Split
    skipped: dict[str, list[str]]
    memo: Memo

    @classmethod
    def of(cls, run: Run, clips: list[Clip], skipped: dict[str, list[str]]) -> "Inputs":
        frames = run.frames.replace(count=run.frames.count or run.frames.filled_count(clips, run.model.max_frames))
        dataset = PlateDataset(run.data, run.control, frames, run.size, run.letterbox, run.augment, run.cache.seed)
        return cls(dataset, clips, Split.of(clips, run.data.val_fraction), skipped, Memo(run.cache.dir))

    def plan(self, run: Run) -> Plan:
        batch_size = run.trainer.batch_size or run.model.default_batch_size
        return Plan(self.dataset, self.split.training, run.seed, batch_size, run.cache.variants)

    def probes(self, run: Run) -> list[Probe]:
        """What validation scores."""
        validation, split = run.validation, self.split
        clips = split.scored(validation.clips and max(validation.clips, validation.samples)) if validation.every else []
        return probes_for(self.dataset, clips, split.held_out + split.training if validation.control_gain else [])

    def summary(self, earlier: record.Record | None = None) -> record.Data:
        """What a record keeps of the data, with digests that can be compared with those of `earlier`."""
        version = earlier.data.digest_version if earlier else DIGEST_VERSION
        workers = 0 if version == DIGEST_VERSION else cores()
        contents = ahead(lambda clip: digest_under(version, clip, self.memo), self.clips, workers)
        clips = {clip.id: digest([content, clip.caption]) for clip, content in zip(self.clips, contents, strict=True)}
        masked = [clip for clip in self.clips if "vace_mask" in clip.layers]
        return record.Data(
            digest=digest([(clip.id, clip.episode, clips[clip.id]) for clip in self.clips]),
            digest_version=version,
            clips=clips,
            held_out=[clip.id for clip in self.split.held_out],
            skipped=self.skipped,
            greys_masked=bool(masked) and all("kept" in clip.layers for clip in masked),
            sizes=self._sizes(),
        )

    def _sizes(self) -> list[str]:
        return sorted({str(self.dataset.size.for_training(clip.size)) for clip in self.split.training})

    def announce(self, validates: bool) -> None:
        shape = f"{self.dataset.frames.count} frames of {' or '.join(self._sizes())}"
        split = f"{counted(len(self.split.training), 'clip')} to train on and {len(self.split.held_out)} held out"
        say(f"Data: {split}; {shape}; control={self.dataset.control.name}")
        if validates and not self.split.held_out:
            cause = "There is only one episode" if self.dataset.source.val_fraction else "data.val_fraction is 0"
            warn(f"{cause}, so nothing is held out: validation is scoring training clips.")
        if uncaptioned := sum(not clip.caption for clip in self.clips):
            warn(f"The caption is empty for {counted(uncaptioned, 'clip')}. `vacetune check` lists them.")


def findings_of(run: Run, ranks: Ranks, needs_target: bool = True, refresh: bool = False) -> Sequence[Finding]:
    """The ranks share the decoding."""
    run.data.require_control(run.control)
    entries = ranks.first(run.data.entries)
    layers = run.control.layers | ({"target"} if needs_target else set())
    shares = ranks.each(lambda: scan(run.data, ranks.share(entries), layers, Memo(run.cache.dir, refresh)))
    return [shares[place % ranks.count][place // ranks.count] for place in range(len(entries))]


def open_inputs(run: Run, ranks: Ranks, needs_target: bool = True) -> Inputs:
    return Inputs.of(run, *usable_clips(run.data, findings_of(run, ranks, needs_target)))
