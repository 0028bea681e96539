"""Decoding a whole dataset, to list its faults and show what the model will see."""

import base64
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import cv2

from vacetune import console
from vacetune.cache.size import entry_bytes
from vacetune.config.schema import RunConfig
from vacetune.console import counted
from vacetune.data.audit import dataset_warnings, pixel_warnings, setting_warnings
from vacetune.data.dataset import PlateDataset
from vacetune.data.media.panels import contact_sheet
from vacetune.data.plan import by_bucket
from vacetune.data.types import Clip
from vacetune.distributed.ranks import Ranks
from vacetune.pages import write_report
from vacetune.threads import cores, prefetch_map
from vacetune.wan.settings import TEXT_TOKENS
from vacetune.wan.tokens import token_counter
from vacetune.workflows.inputs import Inputs, scan_dataset

MAX_SHEETS = 100
NAMED_CLIPS = 3


@dataclass
class Review:
    """What `check` finds in the clips that have no fault."""

    warnings: list[tuple[str, str]] = field(default_factory=list)  # clip id, or nothing, and the warning
    buckets: list[tuple[object, int, int]] = field(default_factory=list)
    sheets: list[dict[str, str]] = field(default_factory=list)
    cache_bytes: int = 0


def check(config: RunConfig, output_dir: Path) -> list[str]:
    """Print the findings, write `report.html` into `output_dir`, and return the faults. It needs no model."""
    scan_results = scan_dataset(config, Ranks(), refresh=True)
    clips = [clip for result in scan_results for clip in result.clips]
    faults = [fault for result in scan_results for fault in result.faults]
    review = _review(Inputs.of(config.settled(clips, 1), clips, {})) if clips else Review()

    alike = defaultdict(list)
    for id, warning in review.warnings:
        alike[warning].append(id)
    for warning, ids in alike.items():
        more = f" and {len(ids) - NAMED_CLIPS} more" if len(ids) > NAMED_CLIPS else ""
        console.warn(f"{'each of ' * (len(ids) > 1)}{', '.join(ids[:NAMED_CLIPS])}{more} {warning}".strip())
    for fault in faults:
        console.say(f"Fault: {fault}", "red")
    if clips:
        console.table(["bucket", "training clips", "held-out clips"], review.buckets)
    size = f"{review.cache_bytes / 1e9:.1f} GB" if review.cache_bytes > 1e9 else f"{review.cache_bytes / 1e6:.1f} MB"
    summary = (
        f"{counted(len(clips), 'good clip')}, {counted(len(faults), 'fault')}, "
        f"{counted(len(review.warnings), 'warning')}. "
        f"With model={config.model.name}, the cache will take about {size}."
    )
    warnings = [f"{id} {warning}" for id, warning in review.warnings]
    page = {
        "summary": summary,
        "faults": faults,
        "warnings": warnings,
        "buckets": review.buckets,
        "sheets": review.sheets,
    }
    report = write_report(output_dir, "check.html", title="vacetune check", clip_count=len(clips), **page)
    console.say(f"{summary}\nContact sheets: {report}")
    return faults


def _review(inputs: Inputs) -> Review:
    """Look at every frame, and work out the warnings, buckets, cache size and contact sheets."""
    config = inputs.config
    dataset, clips, review, tokens, pixels = inputs.dataset, inputs.clips, Review(), token_counter(config.model), {}
    looks = console.with_progress(
        "Looking at frames", prefetch_map(lambda clip: pixel_warnings(dataset, clip), clips, cores()), len(clips)
    )
    for clip, (warnings, pixels[clip.id]) in zip(clips, looks, strict=True):
        review.warnings += [
            (clip.id, warning) for warning in (*setting_warnings(dataset, clip, tokens, TEXT_TOKENS), *warnings)
        ]
    plan = inputs.plan
    review.warnings += [("", warning) for warning in dataset_warnings(dataset, inputs.split, pixels, plan.batch_size)]

    held_out = Counter({shape: len(each) for shape, each in by_bucket(dataset, inputs.split.held_out).items()})
    review.buckets = [
        (shape, len(plan.buckets.get(shape, ())), held_out[shape]) for shape in sorted({*plan.buckets, *held_out})
    ]
    recipes = inputs.recipes_after(0)
    value_bytes = 4 if config.model.dtype == "float32" else 2
    review.cache_bytes = sum(entry_bytes(recipe, value_bytes) for recipe in recipes)

    warned = {id for id, _ in review.warnings}
    shown = sorted(clips, key=lambda clip: clip.id not in warned)[:MAX_SHEETS]
    review.sheets = list(
        console.with_progress("Drawing sheets", prefetch_map(lambda clip: _sheet(dataset, clip), shown, 2), len(shown))
    )
    return review


def _sheet(dataset: PlateDataset, clip: Clip) -> dict[str, str]:
    sheet = contact_sheet(dataset[dataset.plain_recipe(clip)], dataset.control.channels)
    jpeg = cv2.imencode(".jpg", sheet[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])[1]
    return {"id": clip.id, "caption": clip.caption, "jpeg": base64.b64encode(jpeg.tobytes()).decode()}
