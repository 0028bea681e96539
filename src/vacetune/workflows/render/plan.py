"""Works out and checks the videos that a render is to make, before any model is opened."""

from dataclasses import dataclass
from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.console import warn
from vacetune.data.lerobot.selection import Selection
from vacetune.data.sources.lerobot import LeRobot
from vacetune.data.whole_clips import WholeClip, whole_clips
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.notices import gathering, grouped
from vacetune.rendering.destination import Destination, VideoFiles
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.lerobot_destination import LeRobotDatasets
from vacetune.rendering.looks import DEFAULT_LOOK, Look, read_looks
from vacetune.workflows.common.inference import open_for_inference
from vacetune.workflows.common.inputs import Inputs
from vacetune.workflows.common.trained_run import TrainedExperts
from vacetune.workflows.render.checks import require_a_place, require_suitable


@dataclass(frozen=True)
class RenderOrder:
    """The options of a render that are not in the config: its output folder, looks, limit and format."""

    out: Path
    looks_file: Path | None = None
    limit: int | None = None  # the most clips, or the most episodes of a LeRobot dataset
    names_data: bool = True  # the config's data was chosen for this job
    as_lerobot: bool = False  # write LeRobot datasets, and not plain videos


@dataclass(frozen=True)
class RenderPlan:
    """The videos of a job, and where they go. `render` carries it out, and `preflight` estimates its cost."""

    inputs: Inputs
    ranks: Ranks
    experts: TrainedExperts | None  # None for the model as it was published
    looks: list[Look]
    footage: list[Footage]
    folder: RenderFolder
    destination: Destination

    @classmethod
    def of(cls, config: RunConfig, experts: TrainedExperts | None, order: RenderOrder) -> "RenderPlan":
        """Reads the looks, scans the data, checks the job and returns its plan. Every rank must call it."""
        folder, looks = RenderFolder(order.out), read_looks(order.looks_file) if order.looks_file else [DEFAULT_LOOK]
        if order.as_lerobot and not isinstance(config.data, LeRobot):
            raise UserError("format=lerobot copies the actions of one LeRobot dataset. Add data=lerobot data.root=DIR.")
        require_a_place(folder, config.data)
        ranks, inputs = open_for_inference(config, experts, order.names_data, needs_target=False)
        with gathering() as notices:
            destination, clips = ranks.run_on_first(lambda: _destination_and_clips(inputs, order))
            footage = [Footage(inputs.dataset, whole, config.render) for whole in clips]
            require_suitable(inputs.config, experts.primary.record if experts else None, footage, looks)
        for line in grouped(notices):
            warn(line)
        return cls(inputs, ranks, experts, looks, footage, folder, destination)

    @property
    def config(self) -> RunConfig:
        return self.inputs.config

    @property
    def videos(self) -> list[Video]:
        """Every clip in every look. A clip's looks are adjacent, so that they reuse its plates and control latents."""
        return [Video(each, look) for each in self.footage for look in self.looks]


def _destination_and_clips(inputs: Inputs, order: RenderOrder) -> tuple[Destination, list[WholeClip]]:
    """Returns the destination for the order's format, and the full-length clips to render, up to its limit."""
    source = inputs.config.data
    if not (order.as_lerobot and isinstance(source, LeRobot)):
        return VideoFiles(order.out), whole_clips(inputs.clips)[: order.limit]
    selection = Selection.of(source.metadata(), inputs.clips, source.on_error == "skip", order.limit)
    return LeRobotDatasets(order.out, selection), whole_clips(list(filter(selection.holds, inputs.clips)))
