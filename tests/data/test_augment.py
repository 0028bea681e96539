import contextlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.support.cli import inputs
from tests.support.media import BUNDLES, bundle, flat, noise, window
from vacetune.config import load_config
from vacetune.data import augment
from vacetune.data.buckets import Fixed
from vacetune.data.control import Boxes
from vacetune.data.fit import View
from vacetune.data.frames import RandomN
from vacetune.data.types import Size


@pytest.fixture(scope="module")
def moving_square(tmp_path_factory):
    """Every stream shows the same square, which moves with each frame."""
    square = np.zeros((14, 90, 150), np.uint8)
    for frame in range(14):
        square[frame, 28 + frame : 50 + frame, 45 + 3 * frame : 70 + 3 * frame] = 255
    colour = np.repeat(square[..., None], 3, -1)
    with contextlib.chdir(tmp_path_factory.mktemp("square")):
        bundle(window(), 14, target=colour, depth=square, seg=square // 85, normal=colour, mask=square)
        on = ["flip.enabled=true", "shuffle_ids.enabled=true", "crop.max_zoom=1.5", "channel_dropout.enabled=false"]
        return inputs(*BUNDLES, *(f"augment.{each}" for each in on))


@hypothesis_settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 10**6),
    st.sampled_from([48, 64, 112]),
    st.sampled_from([64, 96, 176]),
    st.sampled_from([1, 5, 17]),
    st.integers(1, 3),
)
def test_all_streams_stay_aligned_under_any_recipe(moving_square, variant, height, width, count, stride):
    dataset = replace(
        moving_square.dataset,
        size=Fixed(height=height, width=width),
        frames=RandomN(count=count, stride=stride, fps=None),
    )
    plates = dataset[dataset.training_recipe(moving_square.clips[0], variant)]
    truth = plates.fg_mask > 0
    assert truth.shape == (count, height, width)
    assert np.array_equal(plates.control[..., 1] > 0, truth)
    for smooth in (plates.target[..., 0], plates.control[..., 0], plates.control[..., 2]):
        # A corner pixel may be under half covered. A shift by one pixel would move a whole edge.
        assert truth[smooth > 200].all() and not truth[smooth < 40].any()


@hypothesis_settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6))
def test_boxes_follow_the_pixels_through_crop_and_flip(seed):
    mask = np.zeros((100, 200), np.uint8)
    mask[40:65, 80:110] = 255
    crop, flip, size = augment.ZoomedCrop(max_zoom=1.3), augment.Flip(probability=1), Size(64, 96)
    view = crop.on_view(crop.draw(np.random.default_rng(seed)), View.covering(Size(100, 200), size, size))
    layers = {"fg_mask": mask, "boxes": np.array([[0.4, 0.4, 0.55, 0.65]])}
    frame = {name: flip.on_frame({}, name, view.apply(name, pixels)) for name, pixels in layers.items()}
    drawn, true = np.argwhere(Boxes().draw(frame, size, 8)[..., 0] == 0), np.argwhere(frame["fg_mask"])
    assert np.abs([drawn.min(0) - true.min(0), drawn.max(0) - true.max(0)]).max() <= 1


def with_and_without(*words, **layers):
    bundle(window(), **layers)
    opened = inputs(*BUNDLES, "augment=none", *words)
    dataset, clip = opened.dataset, opened.clips[0]
    return dataset[dataset.training_recipe(clip, 0)], dataset[dataset.plain_recipe(clip)]


def test_flip_mirrors_the_reference_the_normals_and_the_caption():
    words = "control=normal", "augment.flip.enabled=true", "augment.flip.probability=1"
    flipped, plain = with_and_without(*words, caption="Left arm, bright leftover, rightmost cup, RIGHT-hand.")
    assert np.array_equal(flipped.target, plain.target[:, :, ::-1])
    assert np.array_equal(flipped.references[0], plain.references[0][:, ::-1])
    assert np.array_equal(flipped.control, np.abs((255, 0, 0) - plain.control[:, :, ::-1]))
    assert flipped.caption == "Right arm, bright leftover, leftmost cup, LEFT-hand."


def test_colour_jitter_is_shared_by_target_and_reference_and_spares_the_fill():
    layers = {"target": flat((200, 90, 40)), "plate": flat((200, 90, 40), 1, (64, 32))[0]}
    jittered, plain = with_and_without("augment.colour.enabled=true", "augment.colour.brightness=0.4", **layers)
    assert jittered.target[0, 0, 0].tolist() == jittered.references[0][32, 48].tolist() != [200, 90, 40]
    assert (jittered.references[0][:, :32] == 255).all()
    assert np.array_equal(jittered.control, plain.control)


def test_depth_noise_keeps_the_order_and_the_other_channels():
    noisy, plain = with_and_without("augment.depth.enabled=true", "augment.depth.scale=0.3")
    assert (np.diff(noisy.control[..., 0].ravel()[plain.control[..., 0].ravel().argsort()].astype(int)) >= 0).all()
    assert [np.array_equal(noisy.control[..., c], plain.control[..., c]) for c in range(3)] == [False, True, True]


def test_shuffled_ids_keep_background_and_robot():
    shuffled, plain = with_and_without("augment.shuffle_ids.enabled=true")
    pairs = set(zip(plain.control[..., 1].ravel().tolist(), shuffled.control[..., 1].ravel().tolist(), strict=True))
    assert len(pairs) == 9 and {(0, 0), (32, 32)} < pairs
    assert {old for old, _ in pairs} == {new for _, new in pairs} and any(old != new for old, new in pairs)


def test_channel_dropout_blanks_exactly_one_channel():
    dropped, plain = with_and_without("augment.channel_dropout.enabled=true", "augment.channel_dropout.probability=1")
    (blank,) = [c for c in range(3) if not dropped.control[..., c].any()]
    assert np.array_equal(np.delete(dropped.control, blank, -1), np.delete(plain.control, blank, -1))


def test_a_placed_reference_is_smaller_and_whole():
    words = [f"augment.reference_placement.{each}" for each in ("enabled=true", "probability=1", "min_scale=0.3")]
    placed, _ = with_and_without(*words, plate=noise(64, 96, 3, below=100))
    height, width = np.ptp(np.argwhere(placed.references[0][..., 0] < 255), axis=0) + 1
    assert height < 64 and width / height == pytest.approx(1.5, abs=0.06)


def test_defaults_leave_meaning_alone_and_none_is_none():
    assert [name for name, each in load_config().augment.items() if not each.enabled] == ["flip", "shuffle_ids"]
    assert not any(each.enabled for each in load_config("augment=none").augment.values())


def test_validation_never_augments(moving_square):
    recipe = moving_square.dataset.plain_recipe(moving_square.clips[0])
    assert (recipe.effects, recipe.indices[0], recipe.view) == ((), 0, View(Size(64, 107), Size(64, 96), 0, 5))
