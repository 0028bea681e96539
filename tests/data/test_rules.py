"""The values in expected.json, and geometry worked by hand."""

import cv2
import numpy as np
import pytest
import torch

from tests.support.media import EXPECTED, noise
from vacetune.config import load_config
from vacetune.data import buckets, frames, letterbox
from vacetune.data.control import Boxes, seg_levels
from vacetune.data.fit import View
from vacetune.data.types import Clip, Size

POLICIES = {"first_n": frames.FirstN, "last_n": frames.LastN, "uniform": frames.Uniform}


def clip(total, fps=16.0, times=None):
    return Clip("clip", "episode", {}, frozenset(), total, Size(64, 96), fps, "", times=times)


@pytest.mark.parametrize("case", EXPECTED["frame_indices"], ids=str)
def test_frame_indices(case):
    policy = POLICIES[case["strategy"]](count=case["count"], stride=case["stride"], fps=None)
    assert policy.choose(clip(case["total"]), None) == (tuple(case["indices"]), len(set(case["indices"])))


def test_random_n_starts_anywhere_that_fits_and_first_in_validation():
    policy = frames.RandomN(count=5, stride=2, fps=None)
    drawn = {policy.choose(clip(12), np.random.default_rng(seed))[0] for seed in range(60)}
    assert drawn == {tuple(range(start, start + 9, 2)) for start in range(4)}
    assert policy.choose(clip(12), None)[0] == (0, 2, 4, 6, 8)


@pytest.mark.parametrize(
    ("lengths", "stride", "count"),
    [
        ([33] * 4, 1, 33),
        ([16, 80, 80], 1, 77),
        ([200], 1, 81),
        ([5, 5, 81], 1, 5),
        ([33, 81], 1, 33),
        ([33], 2, 17),
        ([3], 1, 1),
    ],
)
def test_the_count_is_the_largest_that_most_clips_fill(lengths, stride, count):
    assert frames.RandomN(count=None, stride=stride, fps=None).filled_count(list(map(clip, lengths)), 81) == count


def test_resampling_takes_the_nearest_frame_in_time():
    policy = frames.FirstN(count=5, stride=1, fps=16)
    assert policy.choose(clip(60, fps=48), None)[0] == (0, 3, 6, 9, 12)
    assert policy.choose(clip(60, fps=30), None)[0] == (0, 2, 4, 6, 7)
    assert policy.choose(clip(5, fps=16), None) == ((0, 1, 2, 3, 4), 5)
    assert policy.choose(clip(6, 20, (0, 0.01, 0.02, 0.07, 0.2, 0.25)), None)[0] == (0, 3, 3, 4, 5)


@pytest.mark.parametrize("case", EXPECTED["letterbox"], ids=str)
def test_white_letterbox(case):
    image, (x, y, width, height) = noise(*case["image_wh"][::-1], 3), case["placed_xywh"]
    expected = np.full((*case["canvas_wh"][::-1], 3), 255, np.uint8)
    expected[y : y + height, x : x + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    assert np.array_equal(letterbox.White(fill=255).apply(image, None, Size(*case["canvas_wh"][::-1])), expected)


def bilinear(image, size):
    return (
        torch.nn.functional.interpolate(torch.tensor(image).permute(2, 0, 1)[None].float(), size, mode="bilinear")[0]
        .permute(1, 2, 0)
        .numpy()
    )


def test_vace_letterbox_truncates_and_does_not_antialias():
    image = noise(512, 687, 3)
    canvas = letterbox.Vace(fill=255).apply(image, None, Size(64, 96))  # 85.9 wide becomes 85
    assert np.abs(canvas[:, 5:90] - bilinear(image, (64, 85))).max() <= 1
    assert (canvas[:, :5] == 255).all() and (canvas[:, 90:] == 255).all()


def test_crop_letterbox_covers_the_canvas():
    image = noise(100, 300, 3)
    assert (
        np.abs(letterbox.Crop(fill=255).apply(image, None, Size(64, 96)) - bilinear(image[:, 75:225], (64, 96))).max()
        <= 1
    )


@pytest.mark.parametrize("case", EXPECTED["seg_to_green"], ids=str)
def test_seg_to_green(case):
    assert seg_levels(case["max_seg_id"])[: case["max_seg_id"] + 1].tolist() == case["green"]


@pytest.mark.parametrize("case", EXPECTED["closest_aspect"], ids=str)
def test_closest_aspect(case):
    assert buckets.closest_aspect(Size(*case["wh"][::-1]), buckets.TRAIN_SIZES[720]) == case["aspect"]


@pytest.mark.parametrize("table", ["train_sizes", "validation_crops", "sizes_from_long_side"])
def test_size_tables(table):
    for case in EXPECTED[table]:
        policy = buckets.Buckets(
            tier=case.get("tier"), long_side=case.get("long_side"), validation_crops=table == "validation_crops"
        )
        for aspect, (width, height) in case["sizes_wh"].items():
            source = Size(*(100 * int(side) for side in aspect.split(":")[::-1]))
            assert policy.for_validation(source) == (height // 16 * 16, width // 16 * 16)


def test_buckets_default_to_the_models_own_sizes():
    assert load_config("size=buckets", "model=vace_1_3b").size.for_training(Size(1080, 1920)) == (480, 832)
    assert load_config("size=buckets", "size.tier=1080").size.for_training(Size(500, 500)) == (1440, 1072)


def test_cover_and_centre_crop():
    assert View.covering(Size(220, 400), Size(64, 96), Size(64, 96)) == View(Size(64, 116), Size(64, 96), 0, 10)
    assert View.covering(Size(960, 1280), Size(480, 640), Size(464, 624)) == View(Size(480, 640), Size(464, 624), 8, 8)


def test_boxes_are_two_pixel_outlines():
    expected = np.full((16, 32, 3), 255, np.uint8)
    expected[4:12, 8:24], expected[6:10, 10:22] = 0, 255
    boxes = np.array([[0.25, 0.25, 0.75, 0.75], [1.2, 0, 1.5, 1]])
    assert np.array_equal(Boxes().draw({"boxes": boxes}, Size(16, 32), 8), expected)
