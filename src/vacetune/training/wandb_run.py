"""Logging to Weights & Biases. Nothing that goes wrong here stops training."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from vacetune.console import say, warn
from vacetune.training.settings import Wandb

# The charts' x axis. W&B's own step can't serve, because it drops whatever is logged for a step that it has passed.
STEP_AXIS = "trainer/step"


class WandbRun:
    """One run in W&B: online if the user is logged in, and otherwise offline."""

    def __init__(self, settings: Wandb, folder: Path, id: str, config: Mapping[str, Any]) -> None:
        self._run: Any = None
        self._first_step = 0
        self._warned: set[str] = set()
        with self._guarded("could not start"):
            import wandb

            quiet = wandb.Settings(silent=True, console="off", disable_git=True, finish_timeout=120)
            options: dict[str, Any] = settings.model_dump(exclude={"mode"}) | {
                "id": id,
                "dir": folder,
                "config": dict(config),
                "settings": quiet,
            }
            mode = self._mode(settings)
            if mode == "online":
                with self._guarded("could not go online, and logs offline"):
                    self._run = wandb.init(**options, mode="online", resume="allow", allow_val_change=True)
                    self._first_step = self._run.step
                    say(f"W&B: {self._run.url}")
            if self._run is None and mode != "disabled":
                self._run = wandb.init(**options, mode="offline", resume="allow")
                stored = shlex.quote(str(Path(self._run.dir).parent))
                say(f"W&B is offline. To upload: wandb login && wandb sync {stored}")
            if self._run is not None:
                self._run.define_metric("*", step_metric=STEP_AXIS)

    def catch_up(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Sends the metric rows that a killed run had written to disk but not yet to the server."""
        if self._run is not None and not self._run.offline:
            for row in rows:
                if row["step"] >= self._first_step:
                    self.log(row["step"], {name: value for name, value in row.items() if name != "step"})

    def log(
        self,
        step: int,
        values: Mapping[str, Any],
        videos: Sequence[Path] = (),
        images: Sequence[tuple[np.ndarray, str]] = (),
    ) -> None:
        """Logs a step's values, MP4 videos and images. `images` are H x W x 3 uint8, each with its caption."""
        if self._run is None:
            return
        with self._guarded("failed to log"):
            import wandb

            media: dict[str, Any] = {f"samples/{path.stem}": wandb.Video(str(path), format="mp4") for path in videos}
            if images:
                # W&B wants one size, and a sample with a mask has one more row.
                size = np.max([pixels.shape for pixels, _ in images], axis=0)
                padded = ((np.pad(x, [(0, more) for more in size - x.shape]), caption) for x, caption in images)
                media["plates"] = [wandb.Image(pixels, caption=caption) for pixels, caption in padded]
            # W&B's own step follows ours wherever it can. A row that it has passed takes its next step.
            own_step = step if step >= self._first_step else None
            self._run.log({**values, **media, STEP_AXIS: step}, step=own_step)
            self._first_step += own_step is None

    def finish(self, failed: bool) -> None:
        if self._run is not None:
            with self._guarded("failed to finish"):
                self._run.finish(exit_code=int(failed))

    @staticmethod
    def _mode(settings: Wandb) -> str:
        """Returns the mode to start in, from the settings, `WANDB_MODE` and whether the user is logged in."""
        import wandb

        mode = os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        if mode in ("offline", "dryrun", "disabled"):
            return mode
        with suppress(Exception):
            if wandb.login(prompt=False, verify=False):
                return "online"
        if mode == "online":
            warn("W&B can't go online, because you are not logged in.")
        return "offline"

    @contextmanager
    def _guarded(self, failure: str) -> Iterator[None]:
        """Turns any exception in the block into a warning, which is printed once for each `failure` text."""
        try:
            yield
        except Exception as error:
            if failure not in self._warned:
                self._warned.add(failure)
                warn(f"W&B {failure}: {error}. Training goes on, and metrics.jsonl has every number.")
