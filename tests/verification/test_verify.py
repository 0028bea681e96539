"""`vacetune.verify` passes a render in any look, and names each kind of fault."""

import cv2
import numpy as np
import pytest

import vacetune
from benchmarks.verify import scenes
from tests.support import spoiling
from tests.support.media import encode
from vacetune.verification.verdicts import Verification, limits_with


def scene(frames=40, speed=1.0, pan=0.0, size=(96, 128), radius=15):
    """A striped disc swings before a mottled wall. Returns the frames and the disc's mask."""
    wall = cv2.resize(np.random.default_rng(0).integers(60, 200, (12, 48, 3), np.uint8), (3 * size[1], size[0]))
    rows, columns = np.indices(size)
    video, masks = [], []
    for time in np.arange(frames) * speed:
        x, y = 64 + 36 * np.sin(time / 7), 62 + 12 * np.cos(time / 4.3)
        opacity = (radius - np.hypot(columns - x, rows - y)).clip(0, 1)[..., None]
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


def test_a_change_of_light_with_no_edges_is_no_motion_to_follow():
    levels = np.random.default_rng(0).integers(40, 160, (24, 1, 1, 1), np.uint8)
    source = np.broadcast_to(levels, (24, 48, 64, 3))
    assert vacetune.verify(source, (source - 40) * 2).verdict == "unchecked"


def test_the_soft_beam_of_a_new_light_is_not_something_added():
    source, mask = scene()
    time, rows, columns = np.indices(mask.shape)
    beam = 110 * np.exp(-((columns - 3 * time) ** 2 + (rows - 15) ** 2) / 300)
    assert vacetune.verify(source, (source // 2 + beam[..., None]).astype(np.uint8), mask).failed_checks == []


@pytest.mark.parametrize("radius", [15, 6])
def test_a_wholly_new_room_must_only_move_with_the_camera(radius):
    source, mask = scene(pan=1.5, radius=radius)
    room = np.random.default_rng(1).integers(0, 256, (32, 128, 3), np.uint8).repeat(3, axis=0).repeat(3, axis=1)
    panned = np.stack([cv2.warpAffine(room, np.float32([[1, 0, -1.5 * at], [0, 1, 0]]), (128, 96)) for at in range(40)])
    right, wrong = (vacetune.verify(source, np.where(mask[..., None], source, x), mask) for x in (panned, panned[::-1]))
    assert right.verdict == "passed" and "noise" in wrong.failed_checks


def test_a_plain_table_under_a_moving_camera_may_get_a_pattern_but_no_intruder():
    def filmed(table):
        table = table.copy()
        for x, y in np.random.default_rng(0).integers((100, 60), (320, 240), (10, 2)).tolist():
            cv2.circle(table, (x, y), 9, (200, 30, 30), -1)
        views = (np.float32([[z, 0, 128 - 200 * z], [0, z, 96 - 150 * z]]) for z in 1 + np.arange(40) / 100)
        return np.stack([cv2.warpAffine(table, view, (256, 192)) for view in views])

    source = filmed(np.full((300, 400, 3), 170, np.uint8))
    look = filmed(cv2.resize(np.random.default_rng(1).integers(60, 200, (50, 66, 3), np.uint8), (400, 300)))
    assert vacetune.verify(source, look).verdict == "passed"
    for at, frame in enumerate(look):  # it comes inwards, as the view spreads outwards
        frame[120:148, 20 + 2 * at :][:, :28] = np.indices((28, 28, 3))[:2].sum(axis=0) // 5 % 2 * 200
    assert vacetune.verify(source, look).failed_checks == ["added"]


def test_two_frames_off_is_a_fault_and_one_is_not():
    source, _ = scene(speed=0.3)
    looks = (spoiling.shifted_in_time(spoiling.recoloured(source), frames) for frames in (-2, -1, 1, 2))
    assert [vacetune.verify(source, each).failed_checks for each in looks] == [["early"], [], [], ["late"]]


def test_a_failure_that_another_explains_hides_no_third():
    found = Verification.of({"frozen": 1, "early": 1, "other_motion": 1}, limits_with(None))
    assert found.failed_checks == ["frozen", "other_motion"]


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


@pytest.mark.long
def test_real_slow_motion_is_timed_wherever_it_is_cut(real):
    _, source, renders, _ = next(each for each in scenes(real) if each[0] == "fridge")
    for start in range(0, 73, 12):
        part, render = slice(start, start + 48), renders[start // 12 % 2]
        looks = (spoiling.shifted_in_time(render[part], frames) for frames in (-3, 0, 3))
        assert [vacetune.verify(source[part], x).failed_checks for x in looks] == [["early"], [], ["late"]], start


@pytest.mark.long
def test_a_real_robot_that_is_painted_flat_counts_as_erased(real):
    _, source, renders, mask = next(each for each in scenes(real) if each[0] == "handover")
    assert (
        "object"
        in vacetune.verify(source[36:84], spoiling.erased(renders[1][36:84], mask[36:84]), mask[36:84]).failed_checks
    )
