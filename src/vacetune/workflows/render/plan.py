"""Works out and checks the videos that a render is to make, before any model is opened."""

from dataclasses import dataclass
from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.console import warn
from vacetune.data.control import Gray
from vacetune.data.lerobot.assembly import camera_formats
from vacetune.data.lerobot.features import chosen_cameras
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
from vacetune.rendering.review import Mode
from vacetune.runs.record import RunRecord
from vacetune.storage.memo import Memo
from vacetune.verification.verdicts import limits_with
from vacetune.workflows.common.hardware import join_ranks
from vacetune.workflows.common.inference import keeping_the_control, require_usable
from vacetune.workflows.common.inputs import Inputs, open_footage
from vacetune.workflows.common.trained_run import TrainedExperts
from vacetune.workflows.render.checks import require_a_place, require_suitable
from vacetune.workflows.render.keeping import videos_of, videos_without_masks, with_keep_settled


@dataclass(frozen=True)
class RenderOrder:
    """The options of a render that are not in the config: its output folder, looks, episodes and format."""

    out: Path
    looks_file: Path | None = None
    limit: int | None = None  # the most clips, or the most episodes of a LeRobot dataset
    names_data: bool = True  # the config's data was chosen for this job
    as_lerobot: bool = False  # write LeRobot datasets, and not plain videos
    episodes: tuple[str, ...] | None = None  # names or patterns of those to render; None is all
    merges: bool = False  # write one LeRobot dataset for all looks
    with_originals: bool = True  # a merged dataset also holds the source's own episodes

    def verify_mode(self, config: RunConfig) -> Mode:
        return config.render.verify or ("reject" if self.merges else "warn")


@dataclass(frozen=True)
class RenderPlan:
    """The videos of a job, and where they go. `render` carries it out, and `preflight` estimates its cost."""

    order: RenderOrder
    inputs: Inputs
    ranks: Ranks
    experts: TrainedExperts | None  # None for the model as it was published
    looks: list[Look]
    footage: list[Footage]
    videos: list[Video]  # every clip in every look
    folder: RenderFolder
    destination: Destination

    @classmethod
    def of(
        cls, config: RunConfig, experts: TrainedExperts | None, order: RenderOrder, with_masks: bool = True
    ) -> "RenderPlan":
        """Reads the looks, scans the data, checks the job and returns its plan. Every rank must call it.

        Without `with_masks`, no object is tracked, and the plan is good only for its cost.
        """
        limits_with(config.render.limits)
        folder, looks = RenderFolder(order.out), read_looks(order.looks_file) if order.looks_file else [DEFAULT_LOOK]
        if order.as_lerobot and not isinstance(config.data, LeRobot):
            raise UserError("format=lerobot copies the actions of one LeRobot dataset. Add data=lerobot data.root=DIR.")
        require_a_place(folder, config.data)
        looks = with_keep_settled(looks, config)
        generated = [look for look in looks if not look.background]
        earlier = require_usable(config, experts, order.names_data)
        if not (generated or config.data.objects):
            config = config.replace(trainer=config.trainer.replace(device="cpu"))  # no model runs at all
        ranks = join_ranks(config)
        stored = ranks.run_on_first(folder.read_record)
        if not generated:
            config = config.replace(control=Gray())  # which any footage has
        if stored and stored.config and not config.frames.count:
            # It would otherwise follow from the chosen clips, and so change as the job grows.
            config = config.replace(frames=config.frames.replace(count=stored.config["frames"]["count"]))
        if experts:
            config = _with_trained_order(config, experts.primary.record)
        with keeping_the_control(experts):
            inputs = open_footage(config, ranks, earlier, order.episodes)
        in_h264 = bool(stored and stored.began_in_h264 and not order.merges)
        with gathering() as notices:
            destination, clips = ranks.run_on_first(lambda: _destination_and_clips(inputs, order, in_h264))
            footage = [Footage(inputs.dataset, whole, config.render) for whole in clips]
            if generated:
                require_suitable(inputs.config, experts.primary.record if experts else None, footage, generated)
        for line in grouped(notices):
            warn(line)
        videos = (
            videos_of(footage, looks, inputs.config, ranks)
            if with_masks
            else videos_without_masks(footage, looks, config.sampling.seed)
        )
        return cls(order, inputs, ranks, experts, looks, footage, videos, folder, destination)

    @property
    def config(self) -> RunConfig:
        return self.inputs.config

    @property
    def needs_a_model(self) -> bool:
        return any(not look.background for look in self.looks)


def _with_trained_order(config: RunConfig, record: RunRecord) -> RunConfig:
    """Returns the config with a grid's cameras in their trained order, if none were named and the data has those."""
    source, views = config.data, record.data.conditions.views if record.data.conditions else []
    if not (isinstance(source, LeRobot) and source.grid and source.cameras is None and len(views) == 1):
        return config
    with gathering():
        cameras = chosen_cameras(source.metadata().info.features, None)
    return config.replace(data=source.replace(cameras=tuple(views[0]))) if set(cameras) == set(views[0]) else config


def _destination_and_clips(inputs: Inputs, order: RenderOrder, in_h264: bool) -> tuple[Destination, list[WholeClip]]:
    """Returns the destination for the order's format, and the full-length clips to render, up to its limit.

    `in_h264` is as for `camera_formats`.
    """
    source = inputs.config.data
    if not (order.as_lerobot and isinstance(source, LeRobot)):
        return VideoFiles(order.out, order.verify_mode(inputs.config) == "reject"), whole_clips(inputs.clips)[
            : order.limit
        ]
    selection = Selection.of(source.metadata(), inputs.clips, Memo(inputs.config.cache.dir), order.limit)
    selection.require_complete(may_skip=source.on_error == "skip")
    formats = camera_formats(selection, in_h264)
    destination = LeRobotDatasets(RenderFolder(order.out), selection, formats, order.merges, order.with_originals)
    return destination, whole_clips([clip for clip in inputs.clips if clip.episode in selection.episodes])
