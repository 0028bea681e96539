"""What sampling and evaluating a stored run share: its clips, its base model and its denoisers."""

from dataclasses import dataclass
from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.console import say, warn
from vacetune.data.control import Given
from vacetune.data.types import Clip
from vacetune.errors import UserError
from vacetune.runs.changes import differences_at
from vacetune.runs.record import RunRecord
from vacetune.settings import Mark
from vacetune.training.model_setup import attention_job
from vacetune.wan.attention import Kernels
from vacetune.wan.denoiser import Denoiser
from vacetune.wan.kernel_choice import choose_kernels
from vacetune.wan.loading import denoiser_files, empty_denoiser, load_for_inference
from vacetune.wan.memory import tokens_of
from vacetune.wan.settings import ModelConfig
from vacetune.wan.stacked_loras import StackedWeights
from vacetune.workflows.hardware import join_ranks
from vacetune.workflows.inputs import Inputs, open_inputs
from vacetune.workflows.pretrained import Pretrained
from vacetune.workflows.trained_run import TrainedExperts, refuse_changes


@dataclass(frozen=True)
class ClipChoice:
    """Which clips to use. By default they are those that the run held out."""

    new_data: bool = False  # the config's data was chosen for this job: use all of it, unless it is the run's own
    limit: int | None = None
    ids: tuple[str, ...] = ()  # exactly these clips, whatever the run held out
    all_clips: bool = False  # those that the run trained on too


@dataclass(frozen=True)
class Inference:
    """A stored run, ready to be shown some clips."""

    inputs: Inputs
    pretrained: Pretrained
    experts: TrainedExperts
    clips: list[Clip]
    clip_kind: str  # "held-out", "training" or "given"
    kernels: Kernels

    @classmethod
    def open(
        cls, config: RunConfig, experts: TrainedExperts, output_dir: Path, choice: ClipChoice, needs_target: bool
    ) -> "Inference":
        """Collective. Refuses a config that would show the adapter other inputs than it was trained on."""
        record = experts.primary.record
        _require_trained_preprocessing(config, record)
        ranks = join_ranks(config)
        inputs = open_inputs(config, ranks, record, needs_target)
        clips, kind = _named_clips(inputs, choice.ids) if choice.ids else _chosen_clips(inputs, record, choice)
        clips = clips[: choice.limit]
        _require_references(config, clips)
        pretrained = Pretrained.open(inputs, ranks, output_dir)
        experts.primary.warn_of_other_base_files(pretrained.digests)
        tokens = max(tokens_of(inputs.dataset.plain_recipe(clip).shape) for clip in clips)
        denoiser = empty_denoiser(denoiser_files(pretrained.folder, config.model))
        job = attention_job(denoiser, pretrained.storage, config.trainer, tokens)
        kernels = choose_kernels(job, config.trainer.attention, ranks, trains=False)
        return cls(inputs, pretrained, experts, clips, kind, kernels)

    def denoiser(self, expert: ModelConfig, with_adapter: bool = True, with_loras: bool = True) -> Denoiser:
        """Loads an expert. One that no run trained is the base model's."""
        config, storage = self.inputs.config, self.pretrained.storage
        weights = self.experts.weights_for(expert) if with_adapter else None
        files = StackedWeights(
            denoiser_files(self.pretrained.folder, expert), config.sampling.loras * with_loras, expert
        )
        denoiser = load_for_inference(files, storage, weights, config.sampling.strength)
        denoiser.folds_text = config.trainer.folds_text(storage.device.type)
        denoiser.use_kernels(self.kernels)
        return denoiser


def _require_trained_preprocessing(config: RunConfig, record: RunRecord) -> None:
    keys = [*config.marked_keys(Mark.FIXED_BY_TRAINING), "model.expert"]
    if isinstance(config.control, Given):
        keys.remove("control")  # a finished control video may stand for any kind
    changes = differences_at(keys, record.config, config.as_tree())
    refuse_changes("The adapter would be shown other inputs than it was trained on", changes)


def _require_references(config: RunConfig, clips: list[Clip]) -> None:
    lacking = [clip.id for clip in clips if not clip.references and "target" not in clip.layers]
    if config.data.reference_frame and lacking:
        raise UserError(
            f"The run takes its reference from the target video, and {lacking[0]} has neither a target nor a "
            "reference. Give each clip a reference image, or do without one by adding data.reference_frame=null."
        )


def _named_clips(inputs: Inputs, ids: tuple[str, ...]) -> tuple[list[Clip], str]:
    by_id = {clip.id: clip for clip in inputs.clips}
    if missing := [id for id in ids if id not in by_id]:
        raise UserError(f"{inputs.config.data.root} has no clip {missing[0]}, as this run reads it.")
    return [by_id[id] for id in ids], "given"


def _chosen_clips(inputs: Inputs, record: RunRecord, choice: ClipChoice) -> tuple[list[Clip], str]:
    """All of new data, or else the clips that the run held out; and the word for them."""
    held_out, known = set(record.data.held_out), record.data.clips
    found = inputs.summary(record).clips if choice.new_data or choice.all_clips else known
    if choice.all_clips or found != known:
        trained = {digest for id, digest in known.items() if id not in held_out}
        if seen := sum(digest in trained for digest in found.values()):
            warn(f"The run was trained on {seen} of these {len(found)} clips.")
        return inputs.clips, "given"
    if not held_out:
        warn("The run held nothing out, so these are training clips.")
        return inputs.clips, "training"
    if not (clips := [clip for clip in inputs.clips if clip.id in held_out]):
        root = inputs.config.data.root
        raise UserError(f"None of the run's held-out clips is under {root}. Set data.root to use others.")
    if choice.new_data:
        say(
            f"This is the run's own data, so only the {len(clips)} held-out of its {len(inputs.clips)} clips are used. "
            "all_clips=true takes them all."
        )
    return clips, "held-out"
