"""The table that closes a sweep."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vacetune import console
from vacetune.runs.record import Record


def summarise(jobs: Mapping[Path, Sequence[str]]) -> None:
    """`jobs` gives each job's overrides. Exits with 1 if one of them failed."""
    results = {folder: Record.read(folder).result if (folder / "run.json").exists() else None for folder in jobs}
    losses = {folder: result.val_loss if result else None for folder, result in results.items()}
    common = set.intersection(*map(set, jobs.values())) if len(jobs) > 1 else set()
    rows = []
    for folder in sorted(jobs, key=lambda folder: (losses[folder] or math.inf, str(folder))):
        loss = f"{losses[folder]:.5f}" if losses[folder] else "not scored" if results[folder] else "failed"
        rows.append((loss, " ".join(override for override in jobs[folder] if override not in common), folder))
    console.say("\nThe sweep, best first:", "bold")
    console.table(["held-out loss", "settings", "folder"], rows)
    if not all(results.values()):
        sys.exit(1)
