"""A finetune from its record to its adapter."""

import gc
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from vacetune import console
from vacetune.config.schema import Job, Run
from vacetune.data.media.panels import contact_sheet
from vacetune.data.plan import Plan
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.evaluation.validator import Validator
from vacetune.runs import environment
from vacetune.runs.metrics_file import MetricsFile
from vacetune.runs.record import Record, Start, differences, require_continuable
from vacetune.storage.tensors import tensors_digest
from vacetune.training import checkpoint_io, loop
from vacetune.training.checkpoint_policy import Checkpoints, saved_in
from vacetune.training.loader import Loader
from vacetune.training.model_setup import choose_layout, load_state
from vacetune.training.settings import Wandb
from vacetune.training.tracker import Tracker
from vacetune.training.wandb_run import WandbRun
from vacetune.wan.adapter_file import Learned
from vacetune.wan.loading import denoiser_files
from vacetune.wan.objective import levels_of
from vacetune.workflows.cache import fill_for_training
from vacetune.workflows.inputs import Inputs
from vacetune.workflows.memory_plan import announce_layout, denoiser_provider, keep_tiles
from vacetune.workflows.pretrained import BaseModel, advice_on_memory
from vacetune.workflows.results import describe, write_results

PLATES_FOR_WANDB = 8


@dataclass(frozen=True)
class Finetune:
    job: Job
    settings: Run
    ranks: Ranks
    inputs: Inputs

    def run(self, stored: Record | None, replayed: Record | None) -> float | None:
        folder, settings = self.job.folder, self.settings
        base = BaseModel.open(settings, self.ranks, self.inputs.dataset, folder)
        start = Learned.read(settings.adapter.init) if settings.adapter.init else None
        if start:
            start.require_fit(denoiser_files(base.folder, settings.model).shapes)
            _warn_of_another_control(start, settings)
        record = self._new_record(base, start, stored or replayed)
        changes = require_continuable(folder, stored, record) if stored else []
        if (
            stored
            and stored.result
            and stored.result.step == settings.trainer.steps
            and (folder / "adapter.safetensors").exists()
        ):
            console.say("This run has already finished. Raise trainer.steps to train it further.")
            describe(folder, stored)
            return stored.result.val_loss

        checkpoints = Checkpoints(folder, settings.checkpoint, settings.trainer.steps)
        step = self.ranks.first(lambda: self._starting_step(checkpoints, stored, changes))
        if stored:
            record = stored.model_copy(update={"config": record.config, "choices": record.choices, "result": None})
        if replayed:
            record.memory, record.attention = replayed.memory, replayed.attention
            record.vae_encode_room = replayed.vae_encode_room
        record.starts.append(self._start(step, changes))
        try:
            with advice_on_memory(), self._wandb(record) as wandb:
                self._train(base, record, checkpoints, start, wandb)
        finally:
            # The next job of a sweep needs the device to itself.
            gc.collect()
            base.vae.release()
        record = self.ranks.first(lambda: write_results(folder, settings, record))
        describe(folder, record)
        return record.result.val_loss if record.result else None

    def _train(
        self, base: BaseModel, record: Record, checkpoints: Checkpoints, start: Learned | None, wandb: WandbRun | None
    ) -> None:
        folder, settings, ranks, step = self.job.folder, self.settings, self.ranks, record.starts[-1].from_step
        plan, probes = self.inputs.plan(settings), self.inputs.probes(settings)
        weights = denoiser_files(base.folder, settings.model)
        layout = choose_layout(settings, weights, plan.buckets, ranks, record)
        record.memory, record.attention = layout.memory_choice, layout.attention_choice
        layout.make_room_for(base.vae, encodes_at_each_step=not settings.cache.enabled)
        record.vae_encode_room = keep_tiles(base.vae, record.vae_encode_room, plan.buckets)
        announce_layout(settings, layout, base.vae, plan.buckets, ranks)
        fill_for_training(base, plan, probes, after_step=step)
        state = load_state(settings, weights, layout, ranks, start)
        if step:
            checkpoint_io.restore(state, checkpoints.path(step), step)
        ranks.first(lambda: self._reopen(record))
        tracker = Tracker(folder, ranks, wandb, step)
        if wandb and not step:
            self._log_first_plates(wandb, plan)
        loader = Loader(plan, base.encodings, settings.trainer, settings.objective, levels_of(settings.model), ranks)
        validator = Validator(
            settings.validation,
            base.scorer,
            probes,
            denoiser_provider(base, state, layout),
            folder,
            settings.trainer.steps,
        )
        loop.train(state, loader, validator, checkpoints, tracker)

    def _new_record(self, base: BaseModel, start: Learned | None, earlier: Record | None) -> Record:
        return Record(
            id=secrets.token_hex(6),
            config=self.settings.as_config(),
            choices=dict(self.job.choices),
            code=environment.code(),
            packages=environment.packages(),
            hardware=environment.hardware(self.ranks),
            data=self.ranks.first(lambda: self.inputs.summary(earlier)),
            plugins=self.settings.plugins(),
            weights=base.digests | ({"initial adapter": tensors_digest(start.tensors)} if start else {}),
        )

    def _start(self, step: int, changes: list[str]) -> Start:
        return Start(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            from_step=step,
            to_step=self.settings.trainer.steps,
            changes=changes,
            code=environment.code(),
            packages=environment.packages(),
            hardware=environment.hardware(self.ranks),
        )

    def _starting_step(self, checkpoints: Checkpoints, stored: Record | None, changes: list[str]) -> int:
        folder = self.job.folder
        if stored is None:
            if saved_in(folder / "checkpoints") or (folder / "adapter.safetensors").exists():
                raise UserError(
                    f"{folder} holds a run's results but no run.json. Restore that, or set another hydra.run.dir."
                )
            return 0
        step = checkpoints.newest_whole_step()
        reached = max((row["step"] for row in MetricsFile(folder).rows()), default=0)
        if step:
            console.say("\n".join([f"Continuing from step {step}", *(f"  {change}" for change in changes)]))
        elif stored.result or stored.starts[-1].from_step or 0 < stored.config["checkpoint"]["every"] < reached:
            raise UserError(f"The checkpoints of {folder} are gone. Restore them, or start again in a new folder.")
        else:
            console.warn(f"The run in {folder} ended before its first checkpoint, so it starts again from step 0.")
        return step

    def _reopen(self, record: Record) -> None:
        """An adapter in the folder means a finished run, so that of a run which is being extended steps aside."""
        folder = self.job.folder
        if (folder / "adapter.safetensors").exists():
            (folder / "adapter.safetensors").rename(folder / f"adapter-step-{record.starts[-2].to_step:06}.safetensors")
        record.write(folder)

    @contextmanager
    def _wandb(self, record: Record) -> Iterator[WandbRun | None]:
        logger, job = self.settings.logger, self.job
        if not (isinstance(logger, Wandb) and self.ranks.is_first):
            yield None
            return
        name = f"{job.sweep}/{job.folder.name}" if job.sweep else job.folder.name
        wandb = WandbRun(
            logger.replace(name=logger.name or name, group=logger.group or job.sweep),
            job.folder,
            record.id,
            record.config,
        )
        failed = True
        try:
            yield wandb
            failed = False
        finally:
            wandb.finish(failed)

    def _log_first_plates(self, wandb: WandbRun, plan: Plan) -> None:
        dataset, draws = self.inputs.dataset, plan.draws(1)[:PLATES_FOR_WANDB]
        sheets = [
            (contact_sheet(dataset[draw.recipe], dataset.control.channels), draw.recipe.caption) for draw in draws
        ]
        wandb.log(0, {}, images=sheets)


def _warn_of_another_control(start: Learned, settings: Run) -> None:
    if "control" in start.preprocessing:
        before = {"control": start.preprocessing["control"], "data.max_seg_id": start.preprocessing["max_seg_id"]}
        now = {"control": settings.as_config()["control"], "data.max_seg_id": settings.data.max_seg_id}
        if changes := [line for _, line in differences(before, now)]:
            console.warn(f"{start.origin} was trained on other controls than this run's ({'; '.join(changes)}).")
