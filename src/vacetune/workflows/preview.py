"""`vacetune preview`, which renders one window of a few episodes in every look, and foretells the whole job's cost."""

import gc
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from vacetune.config.schema import RunConfig
from vacetune.console import counted, say
from vacetune.data.media.stills import write_still
from vacetune.errors import UserError
from vacetune.preflight.report import Report
from vacetune.rendering.destination import VideoFiles
from vacetune.rendering.folder import RenderFolder
from vacetune.rendering.footage import Footage, Video
from vacetune.rendering.sheet import sheet_of
from vacetune.rendering.windows import frames_of
from vacetune.workflows.common.trained_run import TrainedExperts
from vacetune.workflows.preflight import reporting
from vacetune.workflows.preflight_render import foretell
from vacetune.workflows.render import carry_out
from vacetune.workflows.render.keeping import videos_of
from vacetune.workflows.render.plan import RenderOrder, RenderPlan

EPISODES = 3
_MARKER = ".vacetune-preview"


def preview(config: RunConfig, experts: TrainedExperts | None, order: RenderOrder, output_dir: Path) -> None:
    """Writes `preview.png`, `report.html` and their videos into `output_dir`. Every rank must call it.

    `order` is that of the whole job, whose `out` is only where its disk space is looked for.
    """
    whole = RenderPlan.of(config, experts, order, with_masks=False)
    sample, folder = _sample_of(whole, output_dir), RenderFolder(output_dir)
    whole.ranks.run_on_first(lambda: _clear(folder))
    with reporting(config) as report:
        foretell(whole, report, output_dir)
    gc.collect()  # the model of random weights must leave the device before the real one comes

    def for_the_page() -> dict[str, Any]:
        write_still(output_dir / "preview.png", sheet_of(sample.videos, folder.rows(), sample.destination.frames_of))
        return {"title": "vacetune preview", "sheet": "preview.png", "notes": _cost_of(whole, report)}

    carry_out(sample, output_dir, for_the_page)
    say("\n".join([*_cost_of(whole, report), f"Sheet: {output_dir / 'preview.png'}"]))


def _clear(folder: RenderFolder) -> None:
    """Removes an earlier preview's videos, whose looks may have changed since. A folder of anything else is refused."""
    if (folder.path / _MARKER).exists():
        record = folder.read_record()
        for name in (*(record.looks if record else ()), folder.previews_dir.name):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        for path in (folder.settings_file, folder.manifest_file):
            path.unlink(missing_ok=True)
    elif folder.settings_file.exists() or (folder.path / "report.html").exists():
        raise UserError(
            f"{folder.path} holds a run or a render, which would be written over. Set another hydra.run.dir."
        )
    folder.path.mkdir(parents=True, exist_ok=True)
    (folder.path / _MARKER).touch()


def _sample_of(whole: RenderPlan, output_dir: Path) -> RenderPlan:
    """Returns the plan for the busiest window of a few episodes that are spread over the job's, as plain videos."""
    config, names = whole.config, list(dict.fromkeys(each.whole.first.episode for each in whole.footage))
    chosen = {names[place] for place in np.linspace(0, len(names) - 1, EPISODES).round().astype(int)}
    footage = [each for each in whole.footage if each.whole.first.episode in chosen]
    spans = whole.ranks.run_on_first(lambda: _busiest_spans(footage))
    cut = {x.whole.id: replace(x, whole=x.whole.cut(span)) for x, span in zip(footage, spans, strict=True)}
    span_of = {each.whole.id: span for each, span in zip(footage, spans, strict=True)}

    def shortened(video: Video) -> Video:
        kept = video.kept and replace(video.kept, whole=video.kept.whole.cut(span_of[video.key[0]]))
        return video._replace(footage=cut[video.key[0]], kept=kept)

    verify = "skip" if config.render.verify == "skip" else "warn"
    return replace(
        whole,
        order=RenderOrder(output_dir),
        inputs=replace(whole.inputs, config=config.replace(render=config.render.replace(verify=verify))),
        footage=list(cut.values()),
        videos=list(map(shortened, videos_of(footage, whole.looks, config, whole.ranks))),
        folder=RenderFolder(output_dir),
        destination=VideoFiles(output_dir),
    )


def _busiest_spans(footage: list[Footage]) -> list[range]:
    """Returns, for each clip, the window in which its episode moves most. Cameras that are in step get the same."""
    motion: dict[tuple[str, int], np.ndarray] = {}
    for each in footage:
        frames = (frame.get("target", frame["control"]) for frame in frames_of(each.dataset, each.whole, each.size))
        changes = np.array([0, *((cv2.absdiff(*pair) > 12).mean() for pair in pairwise(frames))])
        key = each.whole.first.episode, each.whole.frames
        motion[key] = motion.get(key, 0) + changes
    spans = []
    for each in footage:
        length = len(each.spans[0])
        start = int(np.convolve(motion[each.whole.first.episode, each.whole.frames], np.ones(length), "valid").argmax())
        spans.append(range(start, start + length))
    return spans


def _cost_of(whole: RenderPlan, report: Report) -> list[str]:
    if report.hours is None or report.gpu_hours is None:
        return [f"The whole job's cost can't be foretold: {' '.join(report.failures)}"]
    work = f"{counted(len(whole.videos), 'video')} and {counted(report.windows or 0, 'window')}"
    cost = f"{report.hours:.3g} hours ({report.gpu_hours:.3g} GPU-hours) and {report.disk_gb:.3g} GB of disk"
    return [f"The whole job has {work}. Without retries it will take about {cost}.", *report.failures]
