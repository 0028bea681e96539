"""Starting a training run: the quick checks, which come before anything heavy is imported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vacetune.config.schema import RunConfig
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.runs.folder import RunFolder
from vacetune.runs.record import RunRecord, RunResult
from vacetune.wan.folder import ModelFolder
from vacetune.workflows.hardware import join_ranks, require_one_job
from vacetune.workflows.inputs import open_inputs


def train(
    config: RunConfig,
    run_dir: Path,
    *,
    choices: Mapping[str, str] | None = None,
    sweep: str | None = None,
    replayed: RunRecord | None = None,
) -> RunResult:
    """Finetune into `run_dir`, or continue the run that is there. Every rank calls it.

    `choices` gives the option of each config group, and is recorded so that later overrides can use those options'
    keys. `sweep` names the run's group in W&B. `replayed` is the record of a run whose automatic choices are repeated.
    """
    folder = RunFolder(run_dir.absolute())
    if config.sampling.loras and config.validation.every and config.validation.samples:
        raise UserError("sampling.loras can't be added to a model under training. Give it to `render` or `sample`.")
    ModelFolder.on_disk(config.model)
    config.data.require_control(config.control)
    ranks = join_ranks(config)
    require_one_job(config, ranks, folder.path)
    with _locked(folder, ranks):
        stored = ranks.run_on_first(lambda: folder.read_record() if folder.has_record else None)
        inputs = open_inputs(config, ranks, stored or replayed)
        inputs.announce(validates=config.validation.every > 0)

        from vacetune.workflows.finetune import Finetune

        return Finetune(inputs, ranks, folder, choices or {}, sweep).run(stored, replayed)


@contextmanager
def _locked(folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    """Keeps other jobs out of the folder. The lock ends with the process, so a killed job leaves none behind."""
    lock = FileLock(folder.lock_file, timeout=0)

    def acquire() -> None:
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"{folder.path} is in use by another live job. Stop that one, or set another hydra.run.dir."
            ) from None

    ranks.run_on_first(acquire)
    try:
        yield
    finally:
        lock.release()
