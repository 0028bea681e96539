"""What a stored run learned, for the commands that use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vacetune.config.schema import Job, Run, build_run
from vacetune.console import command, say, warn
from vacetune.data.control import Given
from vacetune.data.recipe import Recipe
from vacetune.data.sources.pairs import Pairs
from vacetune.data.types import Clip
from vacetune.errors import UserError
from vacetune.runs.folder import jobs_in, locate
from vacetune.runs.record import Record, differences
from vacetune.storage.tensors import tensors_digest
from vacetune.training import checkpoint_io
from vacetune.training.checkpoint_policy import saved_in, step_of
from vacetune.training.model_setup import attention_job
from vacetune.wan.adapter_file import Learned
from vacetune.wan.attention import Kernels
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.kernel_choice import choose_kernels
from vacetune.wan.loading import denoiser_files, empty_denoiser, load_for_inference
from vacetune.wan.memory import tokens_of
from vacetune.wan.settings import Model
from vacetune.workflows.inputs import Inputs
from vacetune.workflows.pretrained import BaseModel

_NAMES_DATA = {"data", "data.root", "data.metadata", "data.labels_dir"}


@dataclass(frozen=True)
class Trained:
    folder: Path
    record: Record
    learned: Learned
    step: int

    @classmethod
    def at(cls, path: Path) -> "Trained":
        """From a run folder, its `best` folder, or a checkpoint."""
        folder, record = locate(path)
        if path.name == "best" and path.parent == folder:
            path = next(iter(saved_in(path)[-1:]), path / "step-000000")
        if path.parent.parent == folder and path.parent.name in ("checkpoints", "best"):
            if not path.is_dir():
                others = ", ".join(each.name for each in saved_in(path.parent))
                raise UserError(f"{path} does not exist. The run has: {others or 'none'}.")
            return cls(
                folder,
                record,
                Learned.from_training(checkpoint_io.read_weights(path), build_run(record.config).adapter),
                step_of(path),
            )
        if record.result is None:
            newest = "".join(f", or use run={each}" for each in saved_in(folder / "checkpoints")[-1:])
            raise UserError(
                f"The run in {folder} has not finished. Finish it with `{command('train', resume=folder)}`{newest}."
            )
        learned = Learned.read(folder / "adapter.safetensors")
        if tensors_digest(learned.tensors) != record.result.adapter_digest:
            raise UserError(
                f"{learned.origin} is not what the run wrote. "
                f"Delete it, and `{command('train', resume=folder)}` writes it again."
            )
        return cls(folder, record, learned, record.result.step)

    @property
    def expert(self) -> str | None:
        return self.record.config["model"].get("expert")


def trained_experts(job: Job) -> dict[str | None, Trained]:
    """The run that `run` names first, and then the run of its other expert, if there is one."""
    path = job.arguments.run
    assert path is not None
    lead = Trained.at(path)
    other = job.arguments.partner or (jobs_in(path)[1] if lead.folder.parent == path else None)
    if other is None:
        return {lead.expert: lead}
    partner = Trained.at(other)
    if {lead.expert, partner.expert} != {"high", "low"}:
        raise UserError("partner= is for a model with two experts: one run with model.expert=high, and one with low.")
    _require_same(lead.record.config, partner.record.config, "The two experts were trained differently", "boundary")
    return {lead.expert: lead, partner.expert: partner}


def inference_settings(job: Job, lead: Trained) -> Run:
    """The job's settings, held to the preprocessing that the run was trained with."""
    run, stored = job.run, lead.record.config
    if "data.max_seg_id" not in job.typed:
        run = run.replace(data=run.data.replace(max_seg_id=stored["data"]["max_seg_id"]))
    if "data.reference_frame" not in job.typed:
        run = run.replace(data=run.data.replace(reference_frame=stored["data"]["reference_frame"]))
    if "seed" in job.typed and "sampling.seed" not in job.typed:
        run = run.replace(sampling=run.sampling.replace(seed=run.seed))
    if "control" not in job.typed and not run.data.can_supply(run.control) and run.data.can_supply(Given):
        say(f"Each vace_video is used as it is, so it must already be the {run.control.name} control of `plates`.")
        run = run.replace(control=Given())
    if isinstance(run.data, Pairs) and lead.record.data.greys_masked and "data.grey_masked" not in job.typed:
        run = run.replace(data=run.data.replace(grey_masked=True))
    config = run.as_config() | ({"control": stored["control"]} if isinstance(run.control, Given) else {})
    _require_same(stored, config, "The adapter would be shown other inputs than it was trained on", "expert")
    return run


def _require_same(stored: dict[str, Any], other: dict[str, Any], problem: str, model_key: str) -> None:
    def fixed(config: dict[str, Any]) -> dict[str, Any]:
        model = {f"model.{key}": config["model"].get(key) for key in ("name", model_key)}
        sections = {key: config[key] for key in ("control", "size", "letterbox")}
        return sections | model | {"data.max_seg_id": config["data"]["max_seg_id"]}

    if lines := [f"  {line}" for _, line in differences(fixed(stored), fixed(other))]:
        raise UserError("\n".join([f"{problem}:", *lines, "These settings must stay as they were in training."]))


def chosen_clips(job: Job, lead: Trained, inputs: Inputs) -> tuple[list[Clip], str]:
    """All of new data, or else the clips that the run held out; and a word for them."""
    held_out, known = set(lead.record.data.held_out), lead.record.data.clips
    if job.typed & _NAMES_DATA and (found := inputs.summary(lead.record).clips) != known:
        trained = {digest for id, digest in known.items() if id not in held_out}
        if seen := sum(digest in trained for digest in found.values()):
            warn(f"The run was trained on {seen} of these {len(found)} clips.")
        return inputs.clips[: job.arguments.clips], "given"
    if not held_out:
        warn("The run held nothing out, so these are training clips.")
        return inputs.clips[: job.arguments.clips], "training"
    if not (clips := [clip for clip in inputs.clips if clip.id in held_out]):
        raise UserError(f"None of the run's held-out clips is under {job.run.data.root}. Set data.root to use others.")
    return clips[: job.arguments.clips], "held-out"


def require_base(digests: dict[str, str], lead: Trained) -> None:
    if changed := [name for name, digest in digests.items() if digest != lead.record.weights[name]]:
        warn(f"The base model's {' and '.join(changed)} files differ from those that the run was trained on.")


def inference_kernels(base: BaseModel, recipes: Sequence[Recipe]) -> Kernels:
    """Collective."""
    denoiser, trainer = empty_denoiser(denoiser_files(base.folder, base.run.model)), base.run.trainer
    job = attention_job(denoiser, base.storage, trainer, max(tokens_of(recipe.shape) for recipe in recipes))
    return choose_kernels(job, trainer.attention, base.ranks, trains=False)


def denoisers(base: BaseModel, experts: dict[str | None, Trained], kernels: Kernels) -> Callable[[Model], Denoiser]:
    """Loads an expert with what it learned. One that has no run here is the base model's."""

    def load(model: Model) -> Denoiser:
        trained = experts.get(getattr(model, "expert", None))
        files = denoiser_files(base.folder, model)
        denoiser = load_for_inference(
            files, base.storage, trained.learned if trained else None, base.run.sampling.strength
        )
        denoiser.folds_text = base.run.trainer.folds_text(base.ranks.device.type)
        denoiser.use_kernels(kernels)
        return denoiser

    return load
