"""A run says whether it helped, and `compare` knows footage by its frames."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.cli import QUICK, run_in, train, vacetune
from tests.support.lerobot import LEROBOT, TOP, WRIST, dataset
from vacetune.evaluation.assessment import assess

CONFIG = {"optim": {"lr": 0.5}, "checkpoint": {"best_by": "val/loss"}}


def rows(losses, control=(1, 1), reference=(0.2, 0.2)):
    found = [{"step": 10 * number, "val/loss": loss} for number, loss in enumerate(losses)]
    for row, gains in zip((found[0], found[-1]), zip(control, reference, strict=True), strict=True):
        row |= dict(zip(("val/control_gain", "val/control_gain_reference"), gains, strict=True))
    return found


@pytest.mark.parametrize(
    ("scores", "summary", "causes"),
    [
        (rows([1, 0.5, 0.51]), "It helped: the loss on held-out clips fell by 49%", []),
        (rows([1, 1.005]), "barely changed", []),
        (rows([1, 1.1, 1.2]), "It did not help: the loss on held-out clips rose by 20%", ["optim.lr=0.5 is probably"]),
        (rows([1, 1.9]) + [{"train/loss": 1 / n} for n in range(1, 40)], "did not help", ["too few.*more episodes"]),
        (rows([1, None]), "no longer finite", ["optim.lr"]),
        (rows([1, 0.4, 0.6]), "It helped", ["best at step 10.*best/.*fewer trainer.steps"]),
        (rows([1, 0.5], control=(0, 0.001)), "It helped", ["ignores its control.*vacetune check"]),
        (rows([1, 0.5], reference=(0.2, 0.001)), "It helped", ["ignores its reference.*task=restyle"]),
        (rows([1]), "Nothing shows", []),
    ],
)
def test_each_way_to_fail_has_its_cause_and_setting(scores, summary, causes):
    found = assess(scores, CONFIG, "held-out", references_differ=True)
    assert summary in found.summary
    assert all(re.search(cause, line) for cause, line in zip(causes, found.warnings, strict=True))


def test_a_reference_is_not_called_ignored_where_all_clips_have_the_same():
    assert not assess(rows([1, 0.5], reference=(0, 0)), CONFIG, "held-out", references_differ=False).warnings


def test_a_ruined_run_says_so_in_place_of_advice_to_export_and_in_its_report(demo):
    outcome = train("run", *demo, "optim.lr=5", "validation.samples=0", "validation.every=6")
    for text in (outcome.text, Path("run/report.html").read_text()):
        assert "It did not help" in text and "optim.lr=5 is probably too high" in text
    assert "vacetune export" not in outcome.text


def test_an_extended_run_is_told_of_its_learning_rate(finished):
    shutil.copytree(finished, "run")
    text = vacetune("train", "resume=run", "trainer.steps=7", "validation.every=0").text
    assert "schedule ends at step 6, as optim.decay_steps" in text and "optim.final_lr_fraction=0.1" in text


@pytest.mark.long
def test_a_run_that_trained_on_the_judged_frames_is_named_as_a_grid_and_under_another_caption():
    shutil.copytree(dataset(cameras=(TOP, WRIST)), "copy")
    words = [*QUICK, *LEROBOT, "validation.every=0", "control=gray"]
    train("judge", *words, "data.val_episodes=[1]")
    train("grid", *words, "data.val_episodes=[0]", "data.grid=true")
    train(
        "captioned", *words, "data.val_fraction=0", "data.root=copy", "data.caption=Other.", "data.force_caption=true"
    )
    text = run_in("out", "compare", "runs=[judge,grid,captioned]").text
    found = {
        Path(run["run"]).name: run["trained_on"] for run in json.loads(Path("out/comparison.json").read_text())["runs"]
    }
    assert found == {"judge": 0, "grid": 2, "captioned": 2} and text.count("was trained on 2 of these 2 clips") == 2
    shutil.rmtree("copy")
    assert "may have seen more of these clips" in run_in("out", "compare", "runs=[judge,captioned]").text


def test_compare_takes_the_finished_runs_of_a_sweeps_folder(finished):
    for name in ("0", "1", "2"):
        shutil.copytree(finished, f"sweep/{name}")
    record = json.loads(Path("sweep/1/run.json").read_text())
    Path("sweep/1/run.json").write_text(json.dumps(record | {"result": None}))
    assert "have not finished, and are left out: 1" in run_in("out", "compare", "runs=sweep").text
    assert [Path(run["run"]).name for run in json.loads(Path("out/comparison.json").read_text())["runs"]] == ["0", "2"]
