"""Reading speed and memory: one bundle against a plain OpenCV loop, a window of a long video, and start-up."""

import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from vacetune import console
from vacetune.config import load_config
from vacetune.data.bundling.writer import write_window
from vacetune.data.demo.episode import Episode
from vacetune.data.demo.raycast import Camera
from vacetune.data.media import frame_sequence
from vacetune.data.media.video_writer import write_video
from vacetune.data.types import Size
from vacetune.distributed.ranks import Ranks
from vacetune.workflows.common.inputs import open_inputs

FULL_SIZE = ["model=vace_1_3b", "augment=none"]


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def measured(work: Callable[[], object]) -> tuple[float, float, float]:
    """Median seconds on the clock and on the CPUs, and the process's peak megabytes."""
    times = []
    for _ in range(5):
        started = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return *map(statistics.median, zip(*times, strict=True)), int(peak.split()[1]) / 1000


def ours(*words: str) -> tuple[float, float, float]:
    inputs = open_inputs(load_config(*words), Ranks())
    recipe = inputs.dataset.plain_recipe(inputs.clips[0])
    return measured(lambda: inputs.dataset[recipe])


def plain_opencv(folder: Path) -> tuple[float, float, float]:
    def read_all(name: str) -> np.ndarray:
        capture, frames = cv2.VideoCapture(str(folder / name)), []
        while (frame := capture.read()[1]) is not None:
            frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        return np.stack(frames)

    def plates() -> object:
        depth, ids = read_all("control_depth.mkv")[..., 0], read_all("control_seg.mkv")[..., 0]
        normals = read_all("control_normal.mp4").astype(np.float32) / 255 * 2 - 1
        green, blue = np.round(ids.astype(np.float32) * (255 / 8)), np.round((normals[..., 2] * 0.5 + 0.5) * 255)
        control = np.stack([depth.astype(np.float32), green, blue], axis=-1).astype(np.uint8)
        return (
            read_all("target.mp4"),
            control,
            read_all("fg_mask.mkv")[..., 0] > 127,
            cv2.imread(str(folder / "ref_plate.png")),
        )

    return measured(plates)


def one_bundle(root: Path) -> None:
    episode, folder = Episode(0, 0), root / "one" / "episode" / "vace" / "window_0"
    episode.camera = Camera(episode.camera.eye, np.array([0, 0.1, 0.35]), Size(480, 832))
    write_window(folder, range(81), episode.video(81), episode.plate(), episode.caption, 16)
    words = [*FULL_SIZE, "data=bundles", f"data.root={root / 'one'}", f"cache.dir={root / 'cache'}"]
    plain, own = in_new_process(plain_opencv, folder), in_new_process(ours, *words)
    rows = [
        (name, f"{wall:.2f}", f"{cpu:.2f}", f"{peak:.0f}")
        for name, (wall, cpu, peak) in (("OpenCV loop", plain), ("vacetune", own))
    ]
    console.table(["81x480x832 bundle", "seconds", "CPU seconds", "peak MB"], rows)
    console.say(f"{plain[0] / own[0]:.1f}x on the clock, {plain[1] / own[1]:.1f}x in CPU time\n")


def long_video(root: Path) -> None:
    image, rows = cv2.resize(Episode(0, 0).frame(0)["target"], (320, 192)), []
    for seconds in (10, 600):
        write_video(root / f"{seconds}" / "a.mp4", (np.roll(image, shift, 1) for shift in range(16 * seconds)), 16)
        words = ["data=pairs", f"data.root={root / str(seconds)}", "control=edges", "data.caption=A", "frames=last_n"]
        wall, _, peak = in_new_process(ours, *FULL_SIZE, *words, f"cache.dir={root / 'cache'}")
        rows.append((f"{seconds} s", f"{wall:.2f}", f"{peak:.0f}"))
    console.table(["last 81 frames of", "seconds", "peak MB"], rows)


def start_up(root: Path) -> None:
    episode, rows, decoded, inspect = Episode(0, 0), [], [], frame_sequence.inspect_video
    layers = {name: np.ascontiguousarray(video[:, ::5, ::5]) for name, video in episode.video(5).items()}
    write_window(root / "small", range(5), layers, episode.plate(), episode.caption, 16)
    frame_sequence.inspect_video = lambda *arguments: decoded.append(1) or inspect(*arguments)
    for clips in (1000, 10_000):
        for number in range(clips):
            shutil.copytree(
                root / "small",
                root / f"many{clips}" / f"episode{number // 10}" / "vace" / f"window_{number}",
                copy_function=os.link,
            )
        run, row = (
            load_config("data=bundles", f"data.root={root / f'many{clips}'}", f"cache.dir={root / 'cache'}"),
            [clips],
        )
        for _ in ("first", "second"):
            decoded.clear()
            started = time.perf_counter()
            inputs = open_inputs(run, Ranks())
            json.dumps(inputs.summary().model_dump())
            inputs.plan.samples_of(1)
            row += [f"{time.perf_counter() - started:.1f}", len(decoded)]
        rows.append(row)
    console.table(["clips", "first start, s", "videos decoded", "second start, s", "videos decoded"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (one_bundle, long_video, start_up):
            part(Path(scratch))
