from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import QUICK, assert_same_run, column, inputs, rows, run_in, train, vacetune
from tests.support.media import BUNDLES, bundle, decode, encode, noise, window
from vacetune.data.tasks import TASK_NAMES

LONG = [*BUNDLES, "augment=none", "frames.count=9", "task.degrade_probability=0"]


def variants(*words, count=300):
    opened = inputs(*words)
    return opened.dataset, [opened.dataset.training_recipe(opened.clips[0], variant) for variant in range(count)]


@pytest.mark.long
def test_tasks_are_drawn_by_weight_and_leave_the_other_choices_alone():
    bundle(window(), frames=21)
    _, plain = variants(*BUNDLES, "frames.count=9", count=2000)
    _, mixed = variants(*BUNDLES, "frames.count=9", "task=mixed", count=2000)
    assert {recipe.task.name for recipe in plain} == {"control"}
    assert [(one.indices, one.view, one.effects) for one in plain] == [(x.indices, x.view, x.effects) for x in mixed]
    counts = Counter(recipe.task.name for recipe in mixed)
    shares = [counts[name] / len(mixed) for name in TASK_NAMES]
    assert shares == pytest.approx([0.3, 0.4, 0.075, 0.075, 0.075, 0.075], abs=0.03)


def test_a_continuation_is_given_the_first_frames_of_its_own_window():
    layers = bundle(window(), frames=21)
    dataset, recipes = variants(*LONG, "task=episodes", "control=depth", count=40)
    continued = [recipe for recipe in recipes if recipe.task.name == "continuation"]
    assert {recipe.task.given_frames for recipe in continued} == {1, 5}
    assert len({recipe.indices[0] for recipe in continued}) > 5
    for recipe in continued:
        plates, given, frames = dataset[recipe], recipe.task.given_frames, list(recipe.indices)
        assert np.array_equal(plates.control[:given], layers["target"][frames[:given]])
        assert np.array_equal(plates.control[given:, ..., 0], layers["depth"][frames[given:]])
        assert not plates.vace_mask[:given].any() and plates.vace_mask[given:].all()


@pytest.mark.parametrize("name", ["first_last", "inpainting", "outpainting"])
def test_a_task_gives_the_target_just_where_its_mask_keeps_it(name):
    bundle(window(), frames=21)
    dataset, recipes = variants(*LONG, "task=mixed")
    plates = dataset[next(recipe for recipe in recipes if recipe.task.name == name)]
    kept = plates.vace_mask == 0
    assert np.array_equal(plates.control[kept], plates.target[kept]) and (plates.control[~kept] == 127).all()
    if name == "first_last":
        assert kept.all(axis=(1, 2)).tolist() == kept.any(axis=(1, 2)).tolist() == [True, *[False] * 7, True]
    else:
        assert 0.1 < kept.mean() < 0.95 and (kept[:, 0].mean() > 0.3) == (name == "inpainting")


def test_a_task_that_would_leave_nothing_to_follow_or_to_generate_is_not_drawn():
    bundle(window(), frames=5, plate=None)
    _, recipes = variants(*BUNDLES, "task=mixed")
    assert "reference" not in {recipe.task.name for recipe in recipes}
    assert max(recipe.task.given_frames for recipe in recipes) == 1
    assert {each.task.name for each in variants(*BUNDLES, "task=episodes", "frames.count=1")[1]} == {"control"}


def test_degraded_frames_differ_from_the_target_and_have_keys_of_their_own():
    bundle(window(), frames=9)
    words = [*LONG, "task=episodes", "task.weights.control=0", "task.given_frames=[1]"]
    dataset, recipes = variants(*words, "task.degrade_probability=1", count=5)
    clean_dataset, (clean,) = variants(*words, count=1)
    assert len({*map(dataset.key, recipes), clean_dataset.key(clean)}) == 6
    spoiled, plain = dataset[recipes[0]], clean_dataset[clean]
    assert np.array_equal(spoiled.target, plain.target) and np.array_equal(spoiled.control[1:], plain.control[1:])
    assert not np.array_equal(spoiled.control[0], plain.control[0])


def test_a_plain_video_gets_tasks_too():
    encode("data/a.mkv", noise(9, 64, 96, 3))
    dataset, recipes = variants("data=pairs", "data.root=data", "data.caption=A.", "control=edges", "task=episodes")
    plates = dataset[next(recipe for recipe in recipes if recipe.task.given_frames and not recipe.task.degradation)]
    assert np.array_equal(plates.control[0], plates.target[0])


@pytest.mark.long
def test_validation_scores_each_task_and_a_resume_is_exact(demo):
    words = [*demo, "task=mixed", "validation.samples=0", "validation.levels=1", "optim.decay_steps=6"]
    words += ["validation.control_gain=false"]
    whole = train("whole", *words, "trainer.steps=4").folder
    train("parts", *words, "trainer.steps=2")
    vacetune("train", "resume=parts", "trainer.steps=4")
    assert_same_run(whole, "parts")
    last = rows(whole, "val/loss")[-1]
    assert len({last[f"val/task/{name}/loss"] for name in TASK_NAMES}) == 6
    assert column(whole, "val/task/control/loss") == column(whole, "val/loss")


def test_a_run_of_plain_control_logs_no_tasks(demo):
    assert not any("task" in name for row in rows(train("run", *demo, *QUICK).folder) for name in row)


def test_plates_and_check_show_the_tasks(demo):
    run_in("out", "plates", *demo, "task=episodes", "task.weights.control=0")
    named = {path.parent: path.read_text() for path in Path("out/plates").rglob("task.txt")}
    assert Counter(named.values()) == {"continuation": 4, "control": 2}
    for folder in (folder for folder, name in named.items() if name == "continuation"):
        assert decode(folder / "vace_mask.mkv").mean(axis=(1, 2, 3)).tolist() == [0, 255, 255, 255, 255]
    text = run_in("check", "check", *demo, "task=mixed", "trainer.steps=100", "cache.variants=40").text
    page = Path("check/report.html").read_text()
    assert all(name in text and f"<h3>{name}: " in page for name in TASK_NAMES)
