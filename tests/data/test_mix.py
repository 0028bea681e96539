import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import QUICK, assert_same_run, column, inputs, record, rows, run_in, train, vacetune
from tests.support.episodes import manifest
from tests.support.lerobot import LEROBOT, TOP, dataset
from tests.support.media import BUNDLES, bundle, window
from tests.support.processes import launch
from vacetune.training.loader import Loader

MIX = ["data=mix", "data.root=home/mix.yaml"]
BOTH = "sim: {data: bundles, root: sim, weight: 3, val_fraction: 0.3}\n"
BOTH += "real: {data: lerobot, root: real, val_episodes: [1]}"


def mix(text=BOTH, **options):
    if not Path("home").exists():
        for number in range(3):
            bundle(window(f"ep{number}", root="home/sim"), seed=10 * number, **options)
        dataset(lengths=[7] * 12, root="home/real")
    Path("home/mix.yaml").write_text(text)


def samples(opened, steps):
    return [sample.recipe for step in range(1, steps + 1) for sample in opened.plan.samples_of(step)]


@pytest.mark.parametrize("options", [{}, {"plate": None}], ids=["two buckets", "one bucket"])
def test_a_weight_is_a_share_of_the_samples_whatever_the_size_of_the_source(options):
    mix(**options)
    opened = inputs(*MIX, "trainer.batch_size=4")
    drawn = samples(opened, 100)
    assert sum(recipe.clip.id.startswith("sim/") for recipe in drawn) == pytest.approx(300, abs=8)
    counts = Counter(recipe.clip.id for recipe in drawn if recipe.clip.source == "real")
    assert len(counts) == 11 and max(counts.values()) - min(counts.values()) <= 5
    assert [clip.source for clip in opened.split.held_out] == ["sim", "real"]
    assert opened.split.held_out[1].id == f"real/episode_000001/{TOP}"
    assert opened.split.held_out[0].id == f"sim/{inputs('data=bundles', 'data.root=home/sim').split.held_out[0].id}"


def test_each_clip_of_a_mix_meets_all_noise_levels():
    mix(plate=None)
    opened, levels = inputs(*MIX, "trainer.batch_size=4"), {}
    loader = Loader(opened.plan, None, opened.config.trainer, opened.config.objective, range(1000), None)
    for step in range(1, 400):
        for slot, sample in enumerate(opened.plan.samples_of(step)):
            levels.setdefault(sample.recipe.clip.id, set()).add(loader.timestep_index(step, slot) // 200)
    assert all(len(each) == 5 for each in levels.values())


@pytest.mark.long
def test_a_mix_logs_each_source_and_resumes_bit_for_bit_from_another_place():
    mix()
    words = [*QUICK, *MIX, "trainer.steps=6", "trainer.batch_size=4", "checkpoint.every=2", "validation.clips=1"]
    whole = train("whole", *words).folder
    assert "AdaptiveEdges" in record(whole)["config"]["control"]["_target_"]
    counts = np.array([column(whole, f"train/source/{name}") for name in ("sim", "real")])
    assert counts.sum(axis=0).tolist() == [4] * 6 and counts[0].sum() > counts[1].sum() > 0
    last = rows(whole, "val/loss")[-1]
    assert last["val/source/sim/loss"] != last["val/source/real/loss"]
    assert last["val/loss"] == pytest.approx((last["val/source/sim/loss"] + last["val/source/real/loss"]) / 2)
    assert "source/real/loss" in (whole / "report.html").read_text()
    launch(*words, "hydra.run.dir=killed", ok=False, AT="step 4", DO="SIGKILL")
    mix(BOTH.replace("weight: 3", "weight: 2"))
    assert "data.sources.sim.weight: 3.0 -> 2.0" in vacetune("train", "resume=killed", status=1).text
    mix()
    shutil.move("home", "moved")
    vacetune("train", "resume=killed", "data.root=moved/mix.yaml")
    assert_same_run(whole, "killed")
    vacetune("render", "run=killed", "out=out", "clips=4", "sampling.steps=1")
    assert [row["clip"] for row in manifest()] == [f"real/episode_000000/{TOP}", "sim/ep0", "sim/ep1", "sim/ep2"]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("- sim", [], "must name each source"),
        ("sim: {data: bundle, root: sim}", [], "source sim: `data` is bundle. Use one of: bundles"),
        ("sim: {data: bundles}", [], "root is not set"),
        ("sim: {data: bundles, root: sim, wieght: 2}", [], "wieght is not a setting"),
        ("sim: {data: bundles, root: sim, weight: -1}", [], "0 or more"),
        ("sim: {data: bundles, root: sim, weight: 0}", [], "Every weight"),
        ("sim: {data: bundles, root: sim, max_seg_id: 9}", [], "type data.max_seg_id=9"),
        (BOTH.replace("val_fraction: 0.3", "val_episodes: '*'"), [], "sim has no clip left"),
        ("a/b: {data: bundles, root: sim}", [], "use only letters"),
        ("sim: {data: bundles, root: gone}", [], "gone does not exist"),
        (BOTH, ["control=seg"], "real in .*mix.yaml: control=seg can't be made"),
        (BOTH, ["control=depth"], f"there is none for real {TOP}"),
        (BOTH, ["data.root=home"], "is not a file"),
    ],
)
def test_a_faulty_mix_is_refused_with_its_source_and_cause(text, words, cause):
    mix(text)
    assert re.search(cause, train("run", *QUICK, *MIX, *words, status=1).text)


@pytest.mark.long
def test_episodes_are_held_out_by_name_or_pattern():
    for name in ("007", "take_1", "take_2", "other"):
        bundle(window(name))
    assert [x.episode for x in inputs(*BUNDLES, "data.val_episodes=[007,take_*]").split.held_out] == [
        "007",
        "take_1",
        "take_2",
    ]
    assert "matches no usable episode" in run_in("a", "check", *BUNDLES, "data.val_episodes=[tak]", status=1).text
    assert "leaves nothing" in run_in("a", "check", *BUNDLES, "data.val_episodes=*", status=1).text
    mix()
    assert {x.episode for x in inputs(*MIX, "data.val_episodes=[sim/ep0,*11]").split.held_out} == {
        "sim/ep0",
        "real/episode_000011",
    }


def test_long_clips_are_drawn_and_covered_by_their_length_when_asked():
    dataset(lengths=(10, 90))
    words = [*LEROBOT, "data.val_fraction=0", "cache.variants=1"]
    for by_length, share, covered in (("false", 0.5, 5), ("true", 0.9, 90)):
        drawn = samples(inputs(*words, f"data.by_length={by_length}"), 25)
        long = [recipe for recipe in drawn if recipe.clip.frames == 90]
        assert len(long) / len(drawn) == pytest.approx(share, abs=0.01)
        assert len({index for recipe in long for index in recipe.indices}) == covered
    assert "span 100% of the frames" in run_in("check", "check", *words, "data.by_length=true").text


def test_a_member_of_a_mix_draws_its_clips_by_length_when_asked():
    dataset(lengths=(10, 90), root="home/real")
    for by_length, expected in (("false", 0.5), ("true", 0.9)):
        mix(f"real: {{data: lerobot, root: real, val_fraction: 0, by_length: {by_length}}}")
        drawn = samples(inputs(*MIX), 25)
        assert np.mean([recipe.clip.frames == 90 for recipe in drawn]) == pytest.approx(expected, abs=0.02)


@pytest.mark.long
def test_real_sources_train_together(real):
    Path("mix.yaml").write_text(
        f"sim: {{data: bundles, root: {real}/bundles, weight: 3}}\n"
        f"real: {{data: lerobot, root: {real}/lerobot/g1_v21, on_error: skip}}"
    )
    run = train("run", *QUICK, "data=mix", "data.root=mix.yaml", "validation.clips=1", "validation.control_gain=false")
    assert len(column(run.folder, "val/source/real/loss")) == len(column(run.folder, "val/source/sim/loss")) == 2
