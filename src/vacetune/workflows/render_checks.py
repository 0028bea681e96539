"""What a render refuses, and warns of, before it loads a model."""

from collections.abc import Sequence
from typing import Any

from vacetune.config.schema import RunConfig
from vacetune.data.sources.base import Source
from vacetune.errors import UserError
from vacetune.notices import listed, notice
from vacetune.rendering.destination import Destination
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import DEFAULT_LOOK, Look
from vacetune.runs.changes import differences
from vacetune.runs.record import RunRecord
from vacetune.storage.memo import Memo
from vacetune.storage.tensors import tensors_digest
from vacetune.workflows.inference import Inference, require_references

_SAME_RATE = 0.05


def require_a_place(folder: RenderFolder, source: Source) -> None:
    if any(folder.path.resolve().is_relative_to(each.root.resolve()) for each in source.members.values()):
        raise UserError(f"out={folder.path} lies within the data, which is never written to. Choose another folder.")
    folder.require_ours()


def require_suitable(config: RunConfig, record: RunRecord, footage: Sequence[Footage], looks: Sequence[Look]) -> None:
    """Whether the looks can be made of this footage, and whether the run was trained for the job."""
    clips, members = [each.whole.first for each in footage], config.data.members
    for look in looks:
        if look.first_frame == "source" and (blind := [clip.id for clip in clips if "target" not in clip.layers]):
            raise UserError(
                f"The look {look.name} has `first_frame: source`, but {listed(blind)} has no target video. "
                "Give it an image in place of `source`."
            )
        if "source" in look.references:
            require_references(config, clips)
            bare = [clip.id for clip in clips if not (clip.references or members[clip.source].reference_frame)]
            if bare and look != DEFAULT_LOOK:
                notice(
                    f"The look {look.name} has `reference: source`, but {listed(bare)} has no reference, and gets "
                    "none. data.reference_frame=first would take one from the video."
                )
    _warn_of_other_rates(config, record, footage)
    chained = any(len(each.spans) > 1 for each in footage) and config.render.overlap
    if task := record.config.get("task"):
        _warn_of_untrained_continuation(task, config.render.overlap if chained else 0, looks)


def _warn_of_other_rates(config: RunConfig, record: RunRecord, footage: Sequence[Footage]) -> None:
    for clip in (each.whole.first for each in footage if each.whole.frames > 1):
        trained = record.data.rates or [config.frames.rate(clip)]
        if all(abs(clip.fps / rate - 1) > _SAME_RATE for rate in trained):
            rates = listed(f"{rate:.4g}" for rate in trained)
            notice(
                f"is rendered at its own rate of {clip.fps:.4g} fps, and the run was trained at {rates} fps. "
                "The model sees motion at another speed than it learned.",
                clip.id,
            )


def _warn_of_untrained_continuation(task: dict[str, Any], overlap: int, looks: Sequence[Look]) -> None:
    if not task["weights"].get("continuation"):
        if overlap or any(look.first_frame for look in looks):
            notice(
                "The run was not trained to continue from given frames, so seams may show. Train with task=episodes."
            )
    elif overlap and overlap not in task["given_frames"]:
        counts = " or ".join(map(str, task["given_frames"]))
        notice(f"render.overlap is {overlap}, and the run was trained to continue from {counts} frames.")


def claim_folder(folder: RenderFolder, inference: Inference, looks: Sequence[Look], destination: Destination) -> None:
    """Note in the folder what its videos are made with. One that was made with anything else is refused."""
    settings, own_looks = _settings(inference) | destination.identity(), {look.name: look.digest() for look in looks}
    stored = folder.read_settings() or {**settings, "looks": {}}
    earlier_looks = stored.pop("looks")
    lines = [line for _, line in differences(stored, settings)]
    lines += [
        f"the look {name}: its prompt, seed or images differ"
        for name, digest in own_looks.items()
        if earlier_looks.get(name, digest) != digest
    ]
    if lines:
        advice = "Undo that to go on with it, or choose another `out`. A changed look can also take a new name."
        raise UserError(
            "\n".join([f"{folder.path} was rendered with other settings:", *(f"  {x}" for x in lines), advice])
        )
    folder.write_settings({**settings, "looks": earlier_looks | own_looks})


def _settings(inference: Inference) -> dict[str, Any]:
    """All that decides a video, but for its footage and its look. It holds no path."""
    config, experts = inference.inputs.config, inference.experts
    tree, memo = config.as_tree(), Memo(config.cache.dir)
    loras = [
        [memo.file_digest(expert.own_path(lora.path))[:16], lora.strength]
        for lora in config.sampling.loras
        for expert in config.model.experts
    ]
    adapters = map(experts.weights_for, config.model.experts)
    return {key: tree[key] for key in ("control", "size", "letterbox", "render")} | {
        "adapter": [weights and tensors_digest(weights.tensors)[:16] for weights in adapters],
        "weights": {part: digest[:16] for part, digest in inference.pretrained.digests.items()},
        "plugins": config.plugins(),
        "model": {key: tree["model"].get(key) for key in ("dtype", "wan_precision", "boundary")},
        "memory": {"fp8": config.memory.fp8},
        "data": {key: tree["data"][key] for key in ("max_seg_id", "reference_frame", "grid")},
        "frames": {"count": config.frames.count},
        "sampling": tree["sampling"] | {"loras": loras},
    }
