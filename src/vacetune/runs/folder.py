"""Finding the run that a path names."""

from pathlib import Path

from vacetune.errors import UserError
from vacetune.runs.record import Record


def jobs_in(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/run.json"))


def locate(path: Path) -> tuple[Path, Record]:
    """The folder and record of a run, given it, a file or checkpoint in it, or a sweep over a model's two experts."""
    if path.name in ("adapter.safetensors", "run.json", "best") and (path.parent / "run.json").exists():
        path = path.parent
    elif path.parent.name in ("checkpoints", "best") and (path.parents[1] / "run.json").exists():
        path = path.parents[1]
    elif not (path / "run.json").exists() and (jobs := jobs_in(path)):
        if len(jobs) != 2 or {Record.read(job).config["model"].get("expert") for job in jobs} != {"high", "low"}:
            raise UserError(
                f"{path} holds several runs: {', '.join(job.name for job in jobs[:10])}. Name one of them.\n"
                f"To continue a sweep, give its command again with hydra.sweep.dir={path}."
            )
        path = jobs[0]
    return path, Record.read(path)
