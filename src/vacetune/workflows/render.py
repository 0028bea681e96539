"""Rendering every frame of every clip in each look, as a batch job that can be killed and started again."""

from dataclasses import dataclass
from pathlib import Path

from vacetune.config.schema import RunConfig
from vacetune.console import warn
from vacetune.data.lerobot.selection import Selection
from vacetune.data.sources.lerobot import LeRobot
from vacetune.data.whole_clips import WholeClip, whole_clips
from vacetune.distributed.stop import deferred_stops
from vacetune.errors import UserError
from vacetune.notices import gathering, grouped
from vacetune.rendering.destination import Destination, VideoFiles
from vacetune.rendering.folder import ManifestRow, RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.lerobot_destination import LeRobotDatasets
from vacetune.rendering.looks import DEFAULT_LOOK, read_looks
from vacetune.workflows.inference import Inference, open_for_inference
from vacetune.workflows.inputs import Inputs
from vacetune.workflows.locking import locked
from vacetune.workflows.pretrained import explain_out_of_memory
from vacetune.workflows.render_checks import require_a_place, require_suitable
from vacetune.workflows.render_job import RenderJob
from vacetune.workflows.render_record import record_settings
from vacetune.workflows.trained_run import TrainedExperts


@dataclass(frozen=True)
class RenderOrder:
    """What to render, and where to."""

    out: Path
    looks_file: Path | None = None
    limit: int | None = None  # the most clips, or the most episodes of a LeRobot dataset
    names_data: bool = True  # the config's data was chosen for this job
    as_lerobot: bool = False


def render(config: RunConfig, experts: TrainedExperts, order: RenderOrder, output_dir: Path) -> list[ManifestRow]:
    """Render what the order's folder lacks, and return its manifest. Every rank calls it."""
    folder, looks = RenderFolder(order.out), read_looks(order.looks_file) if order.looks_file else [DEFAULT_LOOK]
    if order.as_lerobot and not isinstance(config.data, LeRobot):
        raise UserError("format=lerobot copies the actions of one LeRobot dataset. Add data=lerobot data.root=DIR.")
    require_a_place(folder, config.data)
    ranks, inputs = open_for_inference(config, experts, order.names_data, needs_target=False)
    with gathering() as notices:
        destination, clips = ranks.run_on_first(lambda: _destination_and_clips(inputs, order))
        footage = [Footage(inputs.dataset, whole, config.render) for whole in clips]
        require_suitable(inputs.config, experts.primary.record, footage, looks)
    for line in grouped(notices):
        warn(line)
    ranks.require_shared(order.out, "out")
    with locked(folder.lock_file, "out", ranks), explain_out_of_memory():
        inference = Inference.of(inputs, ranks, experts, output_dir, inputs.clips, "given")
        ranks.run_on_first(lambda: record_settings(folder, inference, looks, destination))
        job = RenderJob(inference, folder, destination)
        with deferred_stops():
            job.run([Video(each, look) for each in footage for look in looks])
        return ranks.run_on_first(lambda: job.finish(footage, looks))


def _destination_and_clips(inputs: Inputs, order: RenderOrder) -> tuple[Destination, list[WholeClip]]:
    source = inputs.config.data
    if not (order.as_lerobot and isinstance(source, LeRobot)):
        return VideoFiles(order.out), whole_clips(inputs.clips)[: order.limit]
    selection = Selection.of(source.metadata(), inputs.clips, source.on_error == "skip", order.limit)
    return LeRobotDatasets(order.out, selection), whole_clips(list(filter(selection.holds, inputs.clips)))
