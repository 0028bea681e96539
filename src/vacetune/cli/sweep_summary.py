"""The table that closes a sweep."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from vacetune import console
from vacetune.cli.submitit_job import FAILURE_FILE, is_launcher
from vacetune.distributed import launcher


class SweepSummary(Callback):
    """A Hydra callback that lists the failed jobs after a sweep, and ranks training runs by held-out loss."""

    def on_multirun_end(self, config: DictConfig, **others: Any) -> None:
        if launcher.rank():
            return
        sweep_dir = Path(config.hydra.sweep.dir)
        # Only jobs that ran in other processes leave these.
        failures = sorted(sweep_dir.glob(f"*/{FAILURE_FILE}")) if is_launcher(config.hydra.launcher) else []
        for path in failures:
            console.say(f"\nThe job in {path.parent} failed.\n{path.read_text().rstrip()}", "red")
        if os.environ["VACETUNE_LAUNCH"].endswith("train"):
            files = sweep_dir.glob("*/.hydra/overrides.yaml")
            _summarise({path.parents[1]: [str(override) for override in OmegaConf.load(path)] for path in files})
        if failures:
            sys.exit(1)


def _summarise(jobs: Mapping[Path, Sequence[str]]) -> None:
    """Prints a sweep's runs, best first, and exits with 1 if one failed. `jobs` gives each folder's overrides."""
    from vacetune.evaluation.score_sets import LOSS_SET
    from vacetune.runs.folder import RunFolder

    runs = map(RunFolder, jobs)
    results = {run.path: run.read_record().result if run.has_record else None for run in runs}
    losses = {folder: result.val_loss if result else None for folder, result in results.items()}
    common = set.intersection(*map(set, jobs.values())) if len(jobs) > 1 else set()
    scored = {folder: [row for row in RunFolder(folder).metrics.rows() if "val/loss" in row] for folder in jobs}
    rows = []
    for folder in sorted(jobs, key=lambda folder: (losses[folder] or math.inf, str(folder))):
        missing = "failed" if not results[folder] else "not finite" if scored[folder] else "not scored"
        loss = f"{losses[folder]:.5f}" if losses[folder] else missing
        rows.append((loss, " ".join(override for override in jobs[folder] if override not in common), folder))
    console.say("\nThe sweep, best first:", "bold")
    console.table(["held-out loss", "settings", "folder"], rows)
    if len({scored[folder][-1].get(LOSS_SET) for folder in jobs if losses[folder] and scored[folder]}) > 1:
        console.warn(
            "These runs were scored on different clips, frames or noise levels, so their losses can't be compared. "
            "`vacetune compare runs=[A,B]` scores runs on the same ones."
        )
    if not all(results.values()):
        sys.exit(1)
