"""Validation during training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vacetune.evaluation.cases import Probe
from vacetune.evaluation.metrics import Scores, means
from vacetune.evaluation.scorer import Scorer
from vacetune.evaluation.settings import Validation
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.settings import Model


@dataclass(frozen=True)
class Validator:
    settings: Validation
    scorer: Scorer
    probes: Sequence[Probe]
    denoiser_of: Callable[[Model], Denoiser]
    folder: Path
    last_step: int

    def is_due(self, step: int) -> bool:
        return self.settings.is_due(step, self.last_step)

    def run(self, step: int) -> tuple[Scores, list[Path]]:
        """The row to log, and the videos that were written."""
        thorough, videos = self.settings.is_thorough(step, self.last_step), self.folder / "samples" / f"step-{step:06}"
        scores = means(self.scorer.losses(self.denoiser_of(self.scorer.model), self.probes, thorough).values())
        if thorough and (shown := [probe.recipe for probe in self.probes[: self.settings.samples]]):
            scores |= means(self.scorer.samples(self.denoiser_of, shown, videos).values())
        return {f"val/{name}": value for name, value in scores.items()}, sorted(videos.glob("[0-9]*.mp4"))
