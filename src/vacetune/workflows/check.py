"""`vacetune check`, which decodes every clip of a dataset to list its faults and show what the model will see."""

import base64
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2

from vacetune import console
from vacetune.cache.size import entry_bytes
from vacetune.config.schema import RunConfig
from vacetune.console import counted
from vacetune.data.audit import control_warnings, dataset_warnings, pixel_warnings, setting_warnings
from vacetune.data.dataset import PlateDataset
from vacetune.data.lerobot.selection import Selection
from vacetune.data.media.panels import contact_sheet
from vacetune.data.plan import by_bucket
from vacetune.data.recipe import Recipe
from vacetune.data.sources.lerobot import LeRobot
from vacetune.data.types import Clip
from vacetune.distributed.ranks import Ranks
from vacetune.errors import UserError
from vacetune.notices import Notice, grouped, listed
from vacetune.pages import write_report
from vacetune.storage.memo import Memo
from vacetune.threads import cores, prefetch_map
from vacetune.wan.encoders.tokens import token_counter
from vacetune.wan.settings import TEXT_TOKENS
from vacetune.workflows.common.inputs import Inputs
from vacetune.workflows.common.scanning import scan_dataset

MAX_SHEETS = 100


class ClipUse(NamedTuple):
    """A summary of how training will use one clip."""

    id: str
    held_out: bool
    frames: int
    cropped: float  # the fraction of each frame's area that the crop leaves out, before augmentation
    covered: float  # the fraction of its frames that any step, or validation, ever uses


@dataclass
class Review:
    """The warnings, statistics and contact sheets that `check` gathers from the clips that have no fault."""

    notices: list[Notice] = field(default_factory=list)
    uses: list[ClipUse] = field(default_factory=list)
    buckets: list[tuple[object, int, int]] = field(default_factory=list)  # shape, training clips, held-out clips
    sheets: list[dict[str, str]] = field(default_factory=list)
    tasks: Counter[str] = field(default_factory=Counter)  # how many of the training variants have each
    task_sheets: list[dict[str, str]] = field(default_factory=list)
    cache_bytes: int = 0


def check(config: RunConfig, output_dir: Path) -> list[str]:
    """Prints the findings, writes `report.html` into `output_dir`, and returns the faults. It loads no model."""
    scan = scan_dataset(config.source_under(None), config, Ranks(), refresh=True, with_faults=True)
    clips = [clip for result in scan.results for clip in result.clips]
    faults = list(dict.fromkeys(fault for result in scan.results for fault in result.faults))
    faults += [fault for fault in _faults_of_copies(config, clips) if fault not in faults]
    config = config.replace(control=scan.control)
    review = _review(Inputs.of(config.settled(clips, 1), clips, {}), scan.notices) if clips else Review(scan.notices)

    for line in grouped(review.notices):
        console.warn(line)
    for fault in faults:
        console.say(f"Fault: {fault}", "red")
    if clips:
        console.table(["bucket", "training clips", "held-out clips"], review.buckets)
        console.say("\n".join(_described(review.uses)))
    if review.tasks:
        fractions = (f"{name} {count / review.tasks.total():.0%}" for name, count in review.tasks.most_common())
        console.say(f"Tasks of the training variants: {', '.join(fractions)}")
    size = f"{review.cache_bytes / 1e9:.1f} GB" if review.cache_bytes > 1e9 else f"{review.cache_bytes / 1e6:.1f} MB"
    summary = (
        f"{counted(len(clips), 'good clip')}, {counted(len(faults), 'fault')}, "
        f"{counted(len(set(review.notices)), 'warning')}. "
        f"With model={config.model.name}, the cache will take about {size}."
    )
    report = write_report(
        output_dir,
        "check.html",
        title="vacetune check",
        summary=summary,
        faults=faults,
        warnings=grouped(review.notices, named=MAX_SHEETS),
        buckets=review.buckets,
        uses=review.uses,
        sheets=review.sheets,
        task_sheets=review.task_sheets,
    )
    console.say(f"{summary}\nContact sheets: {report}")
    return faults


def _faults_of_copies(config: RunConfig, clips: list[Clip]) -> list[str]:
    """Returns the faults of what `render format=lerobot` would copy from a LeRobot dataset, beside its cameras."""
    if not (isinstance(config.data, LeRobot) and clips):
        return []
    source = config.data.for_rendering().metadata()
    # The scan has already told of an episode that lacks its rows or a camera.
    counts = Counter(clip.episode for clip in clips)
    has_rows = {each.name for each in source.episodes if source.data_file(each).exists()}
    most = max(counts.values())
    complete = [clip for clip in clips if counts[clip.episode] == most and clip.episode in has_rows]
    try:
        selection = Selection.of(source, complete, Memo(config.cache.dir, refresh=True))
    except UserError as error:
        return [str(error)]
    return list(dict.fromkeys(fault for each in selection.faults.values() for fault in each))


def _review(inputs: Inputs, scanned: list[Notice]) -> Review:
    """Reads every frame, and returns the warnings, buckets, cache size and contact sheets."""
    config, dataset, clips, plan = inputs.config, inputs.dataset, inputs.clips, inputs.plan
    review, tokens, pixels = Review(list(scanned)), token_counter(config.model), {}

    def look_at(clip: Clip) -> tuple[list[str], str]:
        warnings, digest = pixel_warnings(dataset, clip)
        return [*warnings, *control_warnings(dataset[dataset.plain_recipe(clip)])], digest

    findings = console.with_progress("Looking at frames", prefetch_map(look_at, clips, min(cores(), 8)), len(clips))
    for clip, (warnings, pixels[clip.id]) in zip(clips, findings, strict=True):
        review.notices += [
            Notice(clip.id, text) for text in (*setting_warnings(dataset, clip, tokens, TEXT_TOKENS), *warnings)
        ]
    review.notices += [Notice("", text) for text in dataset_warnings(dataset, inputs.split, pixels, plan.batch_size)]

    held_out = Counter({shape: len(each) for shape, each in by_bucket(dataset, inputs.split.held_out).items()})
    review.buckets = [
        (shape, len(plan.buckets.get(shape, ())), held_out[shape]) for shape in sorted({*plan.buckets, *held_out})
    ]
    recipes = inputs.recipes_after(0)
    review.uses = _uses(inputs, recipes)
    if config.task.names != ["control"]:
        _review_tasks(inputs, review)
    value_bytes = 4 if config.model.dtype == "float32" else 2
    review.cache_bytes = sum(entry_bytes(recipe, value_bytes) for recipe in recipes) * config.cache.enabled

    warned = {each.subject for each in review.notices}
    shown = sorted(clips, key=lambda clip: clip.id not in warned)[:MAX_SHEETS]
    sheets = prefetch_map(lambda clip: _sheet(dataset, dataset.plain_recipe(clip)), shown, 2)
    review.sheets = list(console.with_progress("Drawing sheets", sheets, len(shown)))
    return review


def _review_tasks(inputs: Inputs, review: Review) -> None:
    """Adds each task's count and an example's contact sheet to `review`, or a warning if it is never drawn."""
    trained = inputs.plan.recipes(range(1, inputs.config.trainer.steps + 1))
    review.tasks = Counter(recipe.task.name for recipe in trained)
    for name in inputs.config.task.names:
        if example := next((recipe for recipe in trained if recipe.task.name == name), None):
            review.task_sheets.append(_sheet(inputs.dataset, example) | {"task": name})
        else:
            text = f"No variant has the task `{name}`, so it is not trained. Raise its weight or cache.variants."
            review.notices.append(Notice("", text))


def _uses(inputs: Inputs, recipes: list[Recipe]) -> list[ClipUse]:
    """Returns how each clip is cropped, and how much of it the `recipes` cover."""
    seen: dict[str, set[int]] = defaultdict(set)
    for recipe in recipes:
        # A window covers the frames that its stride or a lower rate steps over, too.
        seen[recipe.clip.id].update(range(recipe.indices[0], recipe.indices[-1] + 1))
    held_out, uses = {clip.id for clip in inputs.split.held_out}, []
    for clip in inputs.clips:
        view = inputs.dataset.plain_recipe(clip, inputs.dataset.size.for_training(clip.size)).view
        cropped = 1 - math.prod(view.size) / math.prod(view.scaled)
        uses.append(ClipUse(clip.id, clip.id in held_out, clip.frames, cropped, len(seen[clip.id]) / clip.frames))
    return uses


def _described(uses: list[ClipUse]) -> Iterator[str]:
    """Yields the lines that summarise what is held out, cropped and covered."""
    yield f"Held out: {listed([use.id for use in uses if use.held_out], 10) or 'nothing'}"
    most = max(uses, key=lambda use: use.cropped)
    mean = sum(use.cropped for use in uses) / len(uses)
    advice = " size=buckets crops less." * (most.cropped > 0.25)
    yield f"Cropped: {mean:.0%} of a frame on average, and at most {most.cropped:.0%} ({most.id}).{advice}"
    trained = [use for use in uses if not use.held_out]
    least = min(trained, key=lambda use: use.covered)
    overall = sum(use.covered * use.frames for use in trained) / sum(use.frames for use in trained)
    advice = " data.by_length=true, more cache.variants or more trainer.steps cover more." * (least.covered < 0.5)
    yield (
        f"Covered: training's windows span {overall:.0%} of the frames, "
        f"and at least {least.covered:.0%} of each clip ({least.id}).{advice}"
    )


def _sheet(dataset: PlateDataset, recipe: Recipe) -> dict[str, str]:
    """Returns a recipe's contact sheet as a base64 JPEG, with its clip's id and caption."""
    clip, sheet = recipe.clip, contact_sheet(dataset[recipe], dataset.control.channels)
    jpeg = cv2.imencode(".jpg", sheet[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])[1]
    return {"id": clip.id, "caption": clip.caption, "jpeg": base64.b64encode(jpeg.tobytes()).decode()}
