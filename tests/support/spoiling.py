"""Ways to give a video another look, and ways to spoil it. Videos are T x H x W x 3 uint8, and masks T x H x W bool."""

import cv2
import numpy as np


def recoloured(video):
    return (video[..., ::-1] * np.float32([0.6, 1.1, 0.8]) + (70, 0, 25)).clip(0, 255).astype(np.uint8)


def shifted_in_time(video, frames):
    return video[(np.arange(len(video)) - frames).clip(0, len(video) - 1)]


def frozen_halfway(video):
    return video[np.arange(len(video)).clip(max=len(video) // 2)]


def flickering(video):
    gains = np.random.default_rng(0).uniform(0.85, 1.15, (len(video), 1, 1, 1)).astype(np.float32)
    return (video * gains).clip(0, 255).astype(np.uint8)


def blotches(like, seed=0):
    """Coloured noise, as a model makes of footage that it can't follow."""
    coarse = np.random.default_rng(seed).integers(40, 216, (len(like), 12, 16, 3), np.uint8)
    return np.stack([cv2.resize(frame, like.shape[2:0:-1], interpolation=cv2.INTER_CUBIC) for frame in coarse])


def with_an_intruder(video):
    """A chequered square crosses the top of the picture and comes back."""
    video, side = video.copy(), video.shape[2] // 9
    board = (np.indices((side, side)) // (side // 3 + 1)).sum(axis=0)[..., None] % 2 * np.uint8(190) + 30
    for at, frame in enumerate(video):
        left = round(abs(at % 120 - 60) * video.shape[2] / 90)
        frame[2 : 2 + side, left : left + side] = board
    return video


def erased(video, mask):
    grown = (cv2.dilate(each.view(np.uint8), np.ones((7, 7), np.uint8)) for each in mask)
    return np.stack(
        [np.where(hole[..., None], np.median(x, axis=(0, 1)), x) for x, hole in zip(video, grown, strict=True)]
    ).astype("u1")


def moved(video, mask):
    by = video.shape[2] // 18
    return np.where(np.roll(mask, by, axis=2)[..., None], np.roll(video, by, axis=2), erased(video, mask))


def faults_of(look, mask=None):
    """Returns each spoiled version of a right render, by the check that should name it."""
    faults = {
        "late": shifted_in_time(look, 3),
        "early": shifted_in_time(look, -3),
        "frozen": frozen_halfway(look),
        "other_motion": look[::-1],
        "flicker": flickering(look),
        "added": with_an_intruder(look),
        "noise": blotches(look),
    }
    return faults | ({} if mask is None else {"object": erased(look, mask), "object moved": moved(look, mask)})
