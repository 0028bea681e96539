"""`vacetune train`: the quick checks, before anything heavy is imported."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vacetune.config.schema import Job, Run
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.runs.folder import locate
from vacetune.runs.record import Record, differences
from vacetune.wan.folder import ModelFolder
from vacetune.workflows.hardware import join_ranks
from vacetune.workflows.inputs import open_inputs


def run(job: Job, replayed: Record | None = None) -> float | None:
    """Returns the last held-out loss, which is what a sweeper minimises."""
    if resume := job.arguments.resume:
        own = locate(resume)[0]
        if not own.resolve() == resume.resolve() == job.folder.resolve():
            raise UserError(f"A run continues in its own folder, from its newest checkpoint. Give just resume={own}.")
    ModelFolder.on_disk(job.run.model)
    job.run.data.require_control(job.run.control)
    ranks = join_ranks(job.run)
    require_one_config(job.run, ranks)
    ranks.require_shared(job.folder, "hydra.run.dir")
    ranks.require_shared(job.run.cache.dir, "cache.dir")
    with _sole_use(job.folder, ranks):
        stored = ranks.first(lambda: Record.read(job.folder) if (job.folder / "run.json").exists() else None)
        settings = _settled(job.run, stored or replayed, ranks)
        inputs = open_inputs(settings, ranks)
        inputs.announce(validates=settings.validation.every > 0)

        from vacetune.workflows.finetune import Finetune

        return Finetune(job, settings.replace(frames=inputs.dataset.frames), ranks, inputs).run(stored, replayed)


def require_one_config(run: Run, ranks: Ranks) -> None:
    first, *others = ranks.gather(run.as_config())
    for rank, config in enumerate(others, 1):
        if lines := [
            f"  {line}" for key, line in differences(first, config) if not re.fullmatch(r"model\.\w*path", key)
        ]:
            advice = "Start every rank with the same command. A random sweeper needs a seed."
            raise UserError("\n".join([f"The config differs between rank 0 and rank {rank}:", *lines, advice]))


@contextmanager
def _sole_use(folder: Path, ranks: Ranks) -> Iterator[None]:
    """The operating system drops the lock with the process, so a killed job leaves none behind."""
    lock = FileLock(folder / ".lock", timeout=0)

    def acquire() -> None:
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"{folder} is in use by another live job. Stop that one, or set another hydra.run.dir."
            ) from None

    ranks.first(acquire)
    try:
        yield
    finally:
        lock.release()


def _settled(run: Run, earlier: Record | None, ranks: Ranks) -> Run:
    """Write out what was left to us. A run that exists keeps what was chosen for it, on any number of ranks."""
    if earlier is None:
        return run.with_batch_for(ranks.count).replace(optim=run.optim.pinned_to(run.trainer.steps))
    trainer = run.trainer.replace(batch_size=run.trainer.batch_size or earlier.config["trainer"]["batch_size"])
    unset = {
        key: earlier.config["optim"][key] for key in ("warmup_steps", "decay_steps") if getattr(run.optim, key) is None
    }
    return run.replace(trainer=trainer, optim=run.optim.replace(**unset))
