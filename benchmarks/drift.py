"""Seams and drift of the miniature over ten windows, with each remedy, on demo episodes that have no plate."""

import argparse
import os
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from vacetune import console
from vacetune.config import load_config
from vacetune.data.bundling.writer import write_window
from vacetune.data.demo.episode import FPS, Episode
from vacetune.evaluation.long_clips import FROM_THE_TRUE_START, chain_scores, long_footage
from vacetune.evaluation.metrics import Scores, means
from vacetune.workflows.common.inference import ClipChoice, Inference
from vacetune.workflows.common.trained_run import open_experts
from vacetune.workflows.train import train

TRAINING_EPISODES, SCORED_EPISODES, FRAMES = 48, 8, 41
TRAININGS = {"clean": ["task.degrade_probability=0"], "degraded": ["task.degrade_probability=0.8"]}
RENDERINGS = {
    "independent windows": ["render.overlap=0"],
    "chained": ["render.anchor=false"],
    "chained, colours matched": ["render.anchor=false", "render.match_colour=true"],
    "chained, anchored": [],
    "chained, both": ["render.match_colour=true"],
}


def write_episodes(root: Path, seed: int, count: int, frames: int) -> None:
    for number in range(count):
        episode, folder = Episode(seed, number), root / f"episode_{number:03}" / "vace" / "window_000"
        write_window(folder, range(frames), episode.video(frames), None, episode.caption, FPS)


def scores_of(run: Path, root: Path, words: list[str]) -> Scores:
    config = load_config(f"run={run}", f"data.root={root}", *words, for_inference=True)
    inference = Inference.open(config, open_experts(run), run, ClipChoice(new_data=True), needs_target=True)
    inference.pretrained.fill_cache([], ["", *(clip.caption for clip in inference.clips)])
    renderer = inference.renderer(inference.denoisers())
    footage = long_footage(inference.inputs.dataset, inference.clips, config.render, SCORED_EPISODES)
    look = FROM_THE_TRUE_START if config.render.overlap else replace(FROM_THE_TRUE_START, first_frame=None)
    return means(chain_scores(renderer, each, look) for each in footage)


def measure(folder: Path, seeds: int) -> None:
    if not (folder / "scored").exists():
        write_episodes(folder / "training", 0, TRAINING_EPISODES, 11)
        write_episodes(folder / "scored", 1, SCORED_EPISODES, FRAMES)
    words = ["data=bundles", f"data.root={folder}/training", f"cache.dir={folder}/cache", "task=episodes"]
    words += ["logger=none", "validation.every=0"]
    found = defaultdict(list)
    jobs = [(name, seed) for name in TRAININGS for seed in range(seeds)]
    for name, seed in console.with_progress("Training and rendering", jobs, len(jobs)):
        run = folder / f"{name}-{seed}"
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            train(load_config(*words, *TRAININGS[name], f"seed={seed}", f"cache.seed={seed}"), run)
            for rendering, overrides in RENDERINGS.items():
                found[name, rendering].append(scores_of(run, folder / "scored", [*overrides, f"seed={seed}"]))
    columns = ["seam", "psnr_first_window", "psnr_last_window", "drift"]
    rows = [[*key, *(_spread([each[name] for each in scores]) for name in columns)] for key, scores in found.items()]
    console.table(["given frames", "rendering", *columns], rows)


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the data and the runs, for another go")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.folder or Path(scratch), options.seeds)
