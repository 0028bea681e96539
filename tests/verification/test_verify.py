"""`vacetune.verify` passes a render in any look, and names each kind of fault."""

import cv2
import numpy as np
import pytest

import vacetune
from benchmarks.verify import scenes
from tests.support import spoiling
from tests.support.media import encode


def scene(frames=40, speed=1.0, pan=0.0, size=(96, 128)):
    """A striped disc swings before a mottled wall. Returns the frames and the disc's mask."""
    wall = cv2.resize(np.random.default_rng(0).integers(60, 200, (12, 48, 3), np.uint8), (3 * size[1], size[0]))
    rows, columns = np.indices(size)
    video, masks = [], []
    for time in np.arange(frames) * speed:
        x, y = 64 + 36 * np.sin(time / 7), 62 + 12 * np.cos(time / 4.3)
        opacity = (15 - np.hypot(columns - x, rows - y)).clip(0, 1)[..., None]
        disc = 128 + 110 * np.sin(np.hypot(columns - x + 5, rows - y) / 2)[..., None] * (1, 0.8, -0.6)
        behind = cv2.warpAffine(wall, np.float32([[1, 0, -pan * time], [0, 1, 0]]), size[::-1])
        video.append((disc * opacity + behind * (1 - opacity)).round().astype(np.uint8))
        masks.append(opacity[..., 0] > 0)
    return np.stack(video), np.stack(masks)


@pytest.mark.parametrize(
    "options",
    [{}, {"speed": 0.1}, {"speed": 4}, {"pan": 1.5}, {"frames": 7}, {"frames": 101, "speed": 0.5}],
    ids=["usual", "slow", "a low rate", "a moving camera", "short", "several segments"],
)
def test_a_new_look_passes_however_it_moves(options):
    source, mask = scene(**options)
    for look in (spoiling.recoloured(source), 255 - source[:, ::2, ::2]):
        found = vacetune.verify(source, look, mask)
        assert (found.verdict, found.passed, found.failed_checks) == ("passed", True, [])


@pytest.mark.parametrize("pan", [0, 1])
@pytest.mark.long
def test_each_fault_is_named(pan):
    source, mask = scene(pan=pan)
    faults = spoiling.faults_of(spoiling.recoloured(source), mask) | {"unchanged": source, "length": 255 - source[:-1]}
    if pan:
        del faults["added"]  # only where the source is calm can a motion be called the render's own
    for name, video in faults.items():
        found = vacetune.verify(source, video, mask)
        assert not found.passed and name.split()[0] in found.failed_checks, (name, found)


def test_a_fault_in_the_last_frames_of_a_long_video_counts():
    source, _ = scene(110)
    look = spoiling.recoloured(source)
    look[97:] = look[96]
    assert vacetune.verify(source, look).failed_checks == ["frozen"]


@pytest.mark.parametrize("options", [{"speed": 0}, {"frames": 1}, {"frames": 3}])
def test_too_little_to_go_on_is_unchecked_and_accepted(options):
    source, mask = scene(**options)
    grain = np.random.default_rng(0).integers(3, size=source.shape, dtype=np.uint8)
    found = vacetune.verify(source + grain, spoiling.recoloured(source) // 2 + grain[::-1], mask)
    assert (found.verdict, found.passed) == ("unchecked", True)


def test_what_lies_around_kept_pixels_is_judged_too():
    def pasted(source, mask, behind):
        return vacetune.verify(source, np.where(mask[..., None], source, behind), mask).failed_checks

    source, mask = scene()
    room = np.broadcast_to(spoiling.blotches(source)[0], source.shape)
    second_arm = np.where(np.roll(mask, -40, axis=1)[..., None], np.roll(source, -40, axis=1), room)
    assert [pasted(source, mask, each) for each in (room, second_arm)] == [[], ["added"]]
    assert "noise" in pasted(source, mask, spoiling.blotches(source))
    assert "frozen" in pasted(*scene(pan=1.5), room)


def test_files_give_what_arrays_do_and_a_limit_can_be_changed():
    source, mask = scene(24)
    late = spoiling.shifted_in_time(spoiling.recoloured(source), 3)
    paths = [encode(f"{number}.mkv", each) for number, each in enumerate((source, late, mask * np.uint8(255)))]
    found = vacetune.verify(*paths)
    assert found == vacetune.verify(source, late, mask) and "late" in found.failed_checks
    assert "late" not in vacetune.verify(source, late, limits={"late": found.scores["late"] + 0.01}).failed_checks
    for arguments, cause in [((source / 255, late), "float64"), ((source, late, mask[:5]), "fewer frames")]:
        with pytest.raises(vacetune.UserError, match=cause):
            vacetune.verify(*arguments)


@pytest.mark.long
def test_every_real_render_passes_and_fails_when_it_is_frozen(real):
    for name, source, renders, mask in scenes(real):
        assert [vacetune.verify(source, each, mask).failed_checks for each in renders] == [[]] * len(renders), name
        assert "frozen" in vacetune.verify(source[:60], spoiling.frozen_halfway(renders[0][:60])).failed_checks, name
        if name == "humanoid":
            return
    raise AssertionError("The real data lacks a scene.")
