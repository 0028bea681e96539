"""How many right renders `vacetune.verify` passes and how many faults it catches, on real footage, and its speed."""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

import vacetune
from tests.support.spoiling import faults_of, recoloured
from vacetune import console
from vacetune.data.media.video import all_frames

WIDTH, FRAMES = 320, 48


def read(path: Path, like: np.ndarray | None = None) -> np.ndarray:
    def small(frame: np.ndarray) -> np.ndarray:
        size = (WIDTH, round(WIDTH * frame.shape[0] / frame.shape[1])) if like is None else like.shape[2:0:-1]
        return cv2.resize(frame, size, interpolation=cv2.INTER_AREA)

    return np.stack(list(map(small, all_frames(path))))


def scenes(real: Path) -> Iterator[tuple[str, np.ndarray, list[np.ndarray], np.ndarray | None]]:
    """Yields each scene's name, source, right renders and mask. One with no real render is recoloured."""
    for folder in sorted((real / "renders").iterdir()):
        path = folder / "source.mp4" if (folder / "source.mp4").exists() else real / f"footage/{folder.name}.mp4"
        source, mask = read(path), real / f"footage/{folder.name}_mask.mp4"
        renders = [read(each, source)[: len(source)] for each in sorted(folder.glob("*.mp4")) if each != path]
        name = folder.name + ", recoloured" * (not renders)
        yield name, source, renders or [recoloured(source)], read(mask)[..., 0] > 127 if mask.exists() else None
    for path in (real / "footage/dog.mp4", real / "footage/bottle_av1.mp4"):
        yield f"{path.stem}, recoloured", (source := read(path)), [recoloured(source)], None


def measure(real: Path) -> None:
    cv2.setNumThreads(1)
    rows, seconds, frames = [], 0.0, 0
    for name, source, renders, mask in scenes(real):
        verdicts, caught = Counter[str](), defaultdict[str, list[bool]](list)
        part = slice(start := max(0, (len(source) - FRAMES) // 2), start + FRAMES)
        for render in renders:
            started = time.process_time()
            verdicts[vacetune.verify(source, render, mask).verdict] += 1
            seconds, frames = seconds + time.process_time() - started, frames + len(source)
            own_mask = None if mask is None else mask[part]
            for fault, video in faults_of(render[part], own_mask).items():
                caught[fault].append(not vacetune.verify(source[part], video, own_mask).passed)
        every, missed = [each for own in caught.values() for each in own], [x for x in caught if not all(caught[x])]
        rows.append(
            (name, f"{verdicts['passed']} of {len(renders)}", f"{sum(every)} of {len(every)}", ", ".join(missed))
        )
    console.table(["scene", "right renders passed", "faults caught", "missed"], rows)
    console.say(f"{1000 * seconds / frames:.1f} CPU-ms a frame")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a folder with `footage/` and `renders/`, as for VACETUNE_REAL_DATA")
    measure(parser.parse_args().real)
