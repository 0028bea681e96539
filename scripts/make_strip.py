"""Draws `docs/long-render.png`: a demo episode that the miniature was not trained on, rendered whole in two looks."""

import sys
from pathlib import Path

import cv2
import numpy as np

import vacetune
from vacetune.data.control import Composite
from vacetune.data.demo.episode import SIZE, Episode
from vacetune.data.media.stills import write_still

FRAMES, SHOWN, OTHER_ROOMS = 401, 8, (3, 6)


def labelled(video: np.ndarray, label: str) -> np.ndarray:
    row = np.hstack([np.pad(frame, ((1, 1), (1, 1), (0, 0))) for frame in video[:: (FRAMES - 1) // (SHOWN - 1)]])
    row = cv2.copyMakeBorder(row, 18, 0, 0, 0, cv2.BORDER_CONSTANT, value=(0, 0, 0))
    return cv2.putText(row, label, (4, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (255, 255, 255), 1, cv2.LINE_AA)


if __name__ == "__main__":
    model, episode = vacetune.load(sys.argv[1]), Episode(1, 1)  # a run of `vacetune train task=restyle`
    video = episode.video(FRAMES)
    layers = {name: video[name] for name in Composite.channels}
    frames = (dict(zip(layers, each, strict=True)) for each in zip(*layers.values(), strict=True))
    control = np.stack([Composite(renormalize=False).draw(frame, SIZE, 8) for frame in frames])
    rows = [labelled(video["target"], f"source, {FRAMES} frames"), labelled(control, "control")]
    keep = np.isin(video["seg"], [1, *episode.ids])  # the arm and the balls
    for number, room in enumerate(OTHER_ROOMS, 1):
        rendered = model.generate(
            layers | {"rgb": video["target"]}, episode.caption, Episode(1, room).plate(), keep=keep
        )
        rows.append(labelled(rendered, f"look {number}, with the arm and the balls kept"))
    write_still(Path(__file__).parents[1] / "docs/long-render.png", np.vstack(rows))
