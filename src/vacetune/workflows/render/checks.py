"""The checks that a render makes before it loads a model."""

from collections.abc import Sequence
from typing import Any

from vacetune.config.schema import RunConfig
from vacetune.console import say
from vacetune.data.sources.base import Source
from vacetune.errors import UserError
from vacetune.notices import listed, notice
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import DEFAULT_LOOK, Look
from vacetune.runs.record import RunRecord
from vacetune.workflows.common.inference import require_references

_SAME_RATE = 0.05
_UNKNOWN_TO_VACE = ("composite", "seg", "normal", "blur")


def require_a_place(folder: RenderFolder, source: Source) -> None:
    """Raises a UserError if the output folder lies within the data, or holds files that are not a render's."""
    if any(folder.path.resolve().is_relative_to(each.root.resolve()) for each in source.members.values()):
        raise UserError(f"out={folder.path} lies within the data, which is never written to. Choose another folder.")
    folder.require_ours()


def require_suitable(
    config: RunConfig, record: RunRecord | None, footage: Sequence[Footage], looks: Sequence[Look]
) -> None:
    """Checks that the looks can be made from this footage, and gives notices where the run wasn't trained for it.

    Raises a UserError if a look needs an image that a clip lacks. `record` is None if there is no run.
    """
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
    if record is None:
        say(f"There is no run=, so {config.model.name} renders as it is, with no adapter.")
        if config.model.repo and config.control.name in _UNKNOWN_TO_VACE:
            notice(f"The published model was not trained on control={config.control.name}. It knows depth and gray.")
        return
    _warn_of_other_rates(config, record, footage)
    chained = any(len(each.spans) > 1 for each in footage) and config.render.overlap
    if task := record.config.get("task"):
        _warn_of_untrained_continuation(task, config.render.overlap if chained else 0, looks)


def _warn_of_other_rates(config: RunConfig, record: RunRecord, footage: Sequence[Footage]) -> None:
    """Gives a notice for each clip whose frame rate is more than 5% from every rate that the run trained at."""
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
    """Gives a notice if the render continues from given frames in a way that the run's `task` didn't train."""
    if not task["weights"].get("continuation"):
        if overlap or any(look.first_frame for look in looks):
            notice(
                "The run was not trained to continue from given frames, so seams may show. Train with task=episodes."
            )
    elif overlap and overlap not in task["given_frames"]:
        counts = " or ".join(map(str, task["given_frames"]))
        notice(f"render.overlap is {overlap}, and the run was trained to continue from {counts} frames.")
