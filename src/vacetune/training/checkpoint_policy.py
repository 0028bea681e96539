"""The checkpoints of a run: when to save, which to keep, and which to continue from."""

import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vacetune.console import warn
from vacetune.errors import UserError
from vacetune.storage.files import read_json
from vacetune.training import checkpoint_io
from vacetune.training.settings import Checkpointing
from vacetune.training.state import State


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=step_of)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


@dataclass(frozen=True)
class Checkpoints:
    run: Path
    settings: Checkpointing
    last_step: int

    def path(self, step: int, shelf: str = "checkpoints") -> Path:
        return self.run / shelf / f"step-{step:06}"

    def is_due(self, step: int) -> bool:
        return step == self.last_step or (self.settings.every > 0 and step % self.settings.every == 0)

    def save(self, state: State) -> None:
        self._save(state, "checkpoints", self.settings.keep, {})

    def save_if_best(self, state: State, scores: Mapping[str, float]) -> None:
        metric = self.settings.best_by or ""
        if (
            state.step
            and metric in scores
            and state.ranks.first(lambda: self._beats_the_best(scores[metric], state.step))
        ):
            self._save(state, "best", 1, {"metric": metric, "score": scores[metric]})

    def newest_whole_step(self) -> int:
        """0 if none was ever saved. Damaged ones are set aside, but only when there is a whole one to go on from."""
        faults: dict[Path, str] = {}
        for path in reversed(saved_in(self.run / "checkpoints")):
            try:
                checkpoint_io.verified(path)
            except checkpoint_io.Damaged as error:
                faults[path] = str(error)
                continue
            for damaged, fault in faults.items():
                aside = damaged.rename(self.run / f"damaged-{damaged.name}-{uuid.uuid4().hex[:6]}")
                warn(f"{fault} It is now {aside}, and the run falls back to {path.name}.")
            return step_of(path)
        if faults:
            advice = "No whole checkpoint is left. Restore one from a backup, or start again in a new folder."
            raise UserError("\n".join([*faults.values(), advice]))
        return 0

    def _beats_the_best(self, score: float, step: int) -> bool:
        for path in saved_in(self.run / "best")[-1:]:
            with suppress(UserError, KeyError):
                best = read_json(path / checkpoint_io.MANIFEST)
                if best["metric"] == self.settings.best_by and not self.settings.is_better(score, best["score"]):
                    return False
        if self.path(step, "best").exists():
            self._remove(self.path(step, "best"))
        return True

    def _save(self, state: State, shelf: str, keep: int, notes: Mapping[str, object]) -> None:
        new = self.path(state.step, shelf)
        checkpoint_io.save(state, new, self.run, notes)

        def prune() -> None:
            others = [path for path in saved_in(self.run / shelf) if path != new]
            for path in others[: max(0, len(others) + 1 - keep)]:
                self._remove(path)

        state.ranks.first(prune)

    def _remove(self, path: Path) -> None:
        """Renamed first, so that a kill can't leave half a checkpoint among the whole ones."""
        shutil.rmtree(self.run / ".removing", ignore_errors=True)
        shutil.rmtree(path.rename(self.run / ".removing"))
