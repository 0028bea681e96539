"""Opening a run's data, which every command does in the same way."""

from dataclasses import dataclass
from functools import cached_property

from vacetune.config.schema import RunConfig
from vacetune.console import counted, say, warn
from vacetune.data.dataset import PlateDataset
from vacetune.data.identity import DIGEST_VERSION, digest_under
from vacetune.data.plan import Plan
from vacetune.data.recipe import Recipe
from vacetune.data.scan import ScanResult, scan, usable_clips
from vacetune.data.split import Split
from vacetune.data.types import Clip
from vacetune.distributed.ranks import Ranks
from vacetune.evaluation.cases import ValidationCase, validation_cases
from vacetune.runs import record
from vacetune.storage.files import digest
from vacetune.storage.memo import Memo
from vacetune.threads import cores, prefetch_map


@dataclass(frozen=True)
class Inputs:
    """A run's checked clips and their split, with the config that was settled on them."""

    config: RunConfig
    clips: list[Clip]
    skipped: dict[str, list[str]]  # the faults of each entry that was left out
    dataset: PlateDataset
    split: Split

    @classmethod
    def of(cls, config: RunConfig, clips: list[Clip], skipped: dict[str, list[str]]) -> "Inputs":
        """`config` must be settled."""
        sections = config.data, config.control, config.frames, config.size, config.letterbox, config.augment
        split = Split.of(clips, config.data.val_fraction)
        return cls(config, clips, skipped, PlateDataset(*sections, config.cache.seed), split)

    @cached_property
    def plan(self) -> Plan:
        config = self.config
        assert config.trainer.batch_size is not None
        return Plan(self.dataset, self.split.training, config.seed, config.trainer.batch_size, config.cache.variants)

    @cached_property
    def validation_cases(self) -> list[ValidationCase]:
        validation, split = self.config.validation, self.split
        clips = split.scored(validation.clips and max(validation.clips, validation.samples)) if validation.every else []
        return validation_cases(self.dataset, clips, split.held_out + split.training if validation.control_gain else [])

    def recipes_after(self, step: int) -> list[Recipe]:
        """Each recipe that the remaining steps and validation will ask for."""
        trained = self.plan.recipes(range(step + 1, self.config.trainer.steps + 1))
        return trained + [recipe for case in self.validation_cases for recipe in case.recipes]

    def summary(self, earlier: record.RunRecord | None = None) -> record.DataSummary:
        """What a record keeps of the data, with digests that can be compared with those of `earlier`."""
        version = earlier.data.digest_version if earlier else DIGEST_VERSION
        workers = 0 if version == DIGEST_VERSION else cores()
        contents = prefetch_map(
            lambda clip: digest_under(version, clip, Memo(self.config.cache.dir)), self.clips, workers
        )
        clips = {clip.id: digest([content, clip.caption]) for clip, content in zip(self.clips, contents, strict=True)}
        masked = [clip for clip in self.clips if "vace_mask" in clip.layers]
        return record.DataSummary(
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
        """Say what will be trained on, and warn of what makes it or its scores less than they seem."""
        shape = f"{self.dataset.frames.count} frames of {' or '.join(self._sizes())}"
        split = f"{counted(len(self.split.training), 'clip')} to train on and {len(self.split.held_out)} held out"
        say(f"Data: {split}; {shape}; control={self.dataset.control.name}")
        if validates and not self.split.held_out:
            cause = "There is only one episode" if self.dataset.source.val_fraction else "data.val_fraction is 0"
            warn(f"{cause}, so nothing is held out: validation is scoring training clips.")
        if uncaptioned := sum(not clip.caption for clip in self.clips):
            warn(f"The caption is empty for {counted(uncaptioned, 'clip')}. `vacetune check` lists them.")


def scan_dataset(config: RunConfig, ranks: Ranks, needs_target: bool = True, refresh: bool = False) -> list[ScanResult]:
    """A result for each entry of the source, in order. The ranks share the work; `refresh` ignores earlier scans."""
    config.data.require_control(config.control)
    entries = ranks.run_on_first(config.data.entries)
    layers = config.control.layers | ({"target"} if needs_target else set())
    shards = ranks.run_on_all(lambda: scan(config.data, ranks.shard(entries), layers, Memo(config.cache.dir, refresh)))
    return [shards[place % ranks.world_size][place // ranks.world_size] for place in range(len(entries))]


def open_inputs(
    config: RunConfig, ranks: Ranks, earlier: record.RunRecord | None = None, needs_target: bool = True
) -> Inputs:
    """Scan the data, and settle the config on it. `earlier` is the record of the run, if it already exists."""
    if earlier is None:
        config.global_batch_size(ranks.world_size)  # refused now, and not after a long scan
    clips, skipped = usable_clips(config.data, scan_dataset(config, ranks, needs_target))
    return Inputs.of(config.settled(clips, ranks.world_size, earlier.config if earlier else None), clips, skipped)
