"""The checks that a render makes before it loads a model."""

from collections.abc import Sequence

from vacetune.config.schema import RunConfig
from vacetune.console import say
from vacetune.data.sources.base import Source
from vacetune.errors import UserError
from vacetune.notices import listed, notice
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage
from vacetune.rendering.looks import DEFAULT_LOOK, Look
from vacetune.runs.conditions import differences
from vacetune.runs.record import RunRecord
from vacetune.workflows.common.conditions import shown_conditions, trained_conditions
from vacetune.workflows.common.inference import require_references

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
    references = (each.shape_in(look).references for each in footage for look in looks)
    shown = shown_conditions(
        footage, references, any(look.first_frame for look in looks), any(look.keep for look in looks)
    )
    for line in differences(trained_conditions(record), shown):
        notice(line)
