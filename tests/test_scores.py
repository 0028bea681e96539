"""Scores are compared only where they mean the same."""

import json
import math
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import mini
from tests.support.cli import QUICK, adapter, column, record, run_in, train, vacetune
from vacetune.evaluation.report import first_and_last
from vacetune.evaluation.scorer import Scorer

SCORED = (*QUICK, "validation.every=1")


@pytest.mark.long
def test_the_loss_is_of_the_videos_frames_alone():
    train("run", *SCORED, "validation.clips=1")
    names = ("val/loss", "val/loss_foreground", "val/loss_background")
    for loss, *regions in zip(*(column("run", name) for name in names), strict=True):
        assert min(regions) <= loss <= max(regions)
    # A mean of the two regions alone gives the foreground the same share at every step.
    shares = [(a - c) / (b - c) for a, b, c in zip(*(column("run", name) for name in names), strict=True)]
    assert shares == pytest.approx([shares[0]] * len(shares), rel=1e-3)


def test_only_rows_of_the_last_set_are_compared():
    old = [{"step": 0, "val/loss": 9.0}, {"step": 1, "val/loss": 8.0, "val/set": 1}]
    new = [{"step": 2, "val/loss": 2.0, "val/set": 2}, {"step": 3, "val/loss": 1.0, "val/set": 2}]
    assert first_and_last(old + new) == {"loss": (2.0, 1.0)}


@pytest.mark.long
def test_other_clips_at_a_resume_start_the_best_anew_and_keep_the_earlier():
    train("run", *SCORED, "trainer.steps=2", "validation.levels=2")
    (earlier,) = Path("run/best").iterdir()
    said = vacetune("train", "resume=run", "trainer.steps=3", "validation.levels=3").text
    assert "Scores before step 3" in said and "best/ starts anew" in said
    assert [path.name for path in Path("run/best").iterdir()] == ["step-000003"]
    run_in("export", "export", f"run=run/earlier-best/{earlier.name}", "format=diffsynth", "out=out.safetensors")


@pytest.mark.long
def test_nan_is_never_best(monkeypatch):
    monkeypatch.setattr(Scorer, "_losses", lambda *_: {"loss": math.nan})
    assert "not finite" in train("run", *SCORED).text
    assert not list(Path("run").glob("best/*"))


@pytest.mark.long
def test_compare_ranks_runs_on_the_same_clips():
    train("idle", *SCORED, "optim.lr=0")
    train("trained", *SCORED, "optim.lr=1e-3")
    run_in("out", "compare", "runs=[idle,trained]")
    best, worst = json.loads(Path("out/comparison.json").read_text())["runs"]
    own = {name: column(name, "val/loss")[-1] for name in ("idle", "trained")}
    assert [Path(each["run"]).name for each in (best, worst)] == sorted(own, key=own.get) and best["loss"] < worst[
        "loss"
    ]
    assert best["clips"].keys() == worst["clips"].keys() and best["trained_on"] == 0
    if interval := worst["above_best"]:
        assert sum(interval) / 2 == pytest.approx(worst["loss"] - best["loss"])
    assert f"{best['loss']:.5f}" in Path("out/report.html").read_text()


@pytest.mark.long
def test_compare_warns_of_a_run_that_trained_on_the_clips_and_refuses_another_size():
    train("all", *QUICK, "data.val_fraction=0", "control=depth")
    train("some", *QUICK)
    assert "all was trained on" in run_in("out", "compare", "runs=[all,some]").text
    train("narrow", *QUICK, "size.width=64")
    assert "differ in size" in run_in("other", "compare", "runs=[some,narrow]", status=1).text


@pytest.mark.long
def test_a_sweep_warns_only_if_its_runs_were_scored_differently():
    def sweep(name, swept):
        return vacetune("train", "-m", *SCORED, "validation.clips=1", swept, f"hydra.sweep.dir={name}").text

    assert "can't be compared" not in " ".join(sweep("controls", "control=depth,seg").split())
    assert "can't be compared" in " ".join(sweep("sizes", "size.width=64,96").split())


def test_a_sweep_of_another_command_fails_if_its_jobs_do():
    assert "2 of the sweep's 2" in vacetune("plates", "-m", "data=bundles", "data.root=a,b", status=1).text


@pytest.mark.long
def test_a_best_checkpoint_starts_a_run_and_an_earlier_adapter_is_exported():
    train("run", *SCORED, "checkpoint.best_by=val/loss")
    (best,) = Path("run/best").iterdir()
    train("next", *SCORED, "adapter.init=run/best", "optim.lr=0")
    assert column("next", "val/loss")[0] == pytest.approx(column("run", "val/loss")[int(best.name[5:])], rel=1e-5)
    before = adapter("run")
    vacetune("train", "resume=run", "trainer.steps=3")
    run_in("export", "export", "run=run/adapter-step-000002.safetensors", "format=diffsynth", "out=out.safetensors")
    exported = {f"diffusion_model.{key}": tensor for key, tensor in load_file("out.safetensors").items()}
    assert mini.relative_error(exported, before) == 0


@pytest.mark.long
def test_a_reference_that_would_come_from_a_missing_target_is_refused():
    train("run", *QUICK, "data.reference_frame=first")
    window = next(Path(record("run")["config"]["data"]["root"]).rglob("sample.json")).parent
    shutil.copytree(window, "new", ignore=shutil.ignore_patterns("target*", "ref_plate*"))
    words = ("sample", "run=run", "data=bundles", "data.root=new", "sampling.steps=1")
    assert "data.reference_frame=null" in run_in("refused", *words, status=1).text
    run_in("without", *words, "data.reference_frame=null")
