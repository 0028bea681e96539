import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.cli import assert_same_run, column, record, rows, run_in, train, vacetune
from tests.support.media import encode, noise
from tests.support.processes import launch
from vacetune.training import checkpoint_io, loop, model_setup


@pytest.fixture
def stop_at(monkeypatch):
    def arrange(step, number=signal.SIGTERM):
        real, pending = loop.train_step, [step]

        def train_step(state, *rest):
            if state.step + 1 in pending:
                pending.clear()
                os.kill(os.getpid(), number)
            return real(state, *rest)

        monkeypatch.setattr(loop, "train_step", train_step)

    return arrange


@pytest.fixture
def unfinished(demo, stop_at):
    stop_at(5)
    return train("run", *demo, status=143).folder


def test_resume_after_kills_matches_unbroken_run(demo, finished):
    for place, saved in [
        ("step 2", []),
        ("save 4", ["step-000002"]),
        ("validation 6", ["step-000002", "step-000004", "step-000006"]),
    ]:
        killed = launch(*demo, "hydra.run.dir=run", AT=place, DO="SIGKILL", ok=False)
        assert killed.status == -9 and not Path("run/adapter.safetensors").exists()
        assert sorted(path.name for path in Path("run").glob("checkpoints/*")) == saved
        assert ("starts again from step 0" in killed.text) == (place == "save 4")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "val/lo')
    assert "Continuing from step 6" in vacetune("train", "resume=run").text
    assert_same_run("run", finished)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_at_the_end_of_the_step(demo, finished, stop_at, number):
    stop_at(3, number)
    assert "vacetune train resume=" in train("run", *demo, status=128 + number).text
    assert Path("run/checkpoints/step-000003").is_dir() and not Path("run/adapter.safetensors").exists()
    assert_same_run(train("run", *demo).folder, finished)


@pytest.mark.long
@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_and_says_so(unfinished, finished, name):
    path = unfinished / "checkpoints/step-000005" / name
    path.write_bytes(
        path.read_bytes().replace(b'"step": 5', b'"step": 4') if "json" in name else path.read_bytes()[:-4] + b"ruin"
    )
    text = vacetune("train", "resume=run").text
    assert "step-000005 is damaged" in text and "Continuing from step 4" in text
    assert_same_run(unfinished, finished)


@pytest.mark.long
def test_a_run_never_quietly_starts_over(unfinished, demo):
    before = (unfinished / "metrics.jsonl").read_bytes()
    for path in unfinished.glob("checkpoints/*/optimizer.safetensors"):
        path.unlink()
    for _ in range(2):
        assert "No whole checkpoint is left" in train("run", *demo, status=1).text
    (unfinished / "run.json").rename("run.json")
    assert "no run.json" in train("run", *demo, status=1).text
    Path("run.json").rename(unfinished / "run.json")
    shutil.rmtree(unfinished / "checkpoints")
    assert "are gone" in train("run", *demo, status=1).text
    assert (unfinished / "metrics.jsonl").read_bytes() == before


@pytest.mark.long
def test_changed_settings_and_data_are_refused_with_the_differences(unfinished, demo, finished):
    before = (unfinished / "run.json").read_bytes()
    text = train("run", *demo, "optim.lr=0.5", "letterbox=vace", "trainer.steps=5", "trainer.workers=1", status=1).text
    assert (
        all(part in text for part in ("optim.lr: 0.02 -> 0.5", "letterbox:", "trainer.steps: 6 -> 5"))
        and "workers" not in text
    )

    moved = Path(shutil.copytree(record("run")["config"]["data"]["root"], "moved"))
    shutil.copytree(moved, "changed")
    encode("changed/episode_001/vace/window_000/control_depth.mkv", noise(7, 80, 120))
    Path("changed/episode_002/vace/window_001/caption.txt").write_text("Other words.")
    assert (
        "2 changed (episode_001/vace/window_000, episode_002"
        in vacetune("train", "resume=run", "data.root=changed", status=1).text
    )
    assert (unfinished / "run.json").read_bytes() == before

    vacetune("train", "resume=run", "data.root=moved", "cache.dir=elsewhere", "trainer.workers=1")
    assert_same_run(unfinished, finished)


@pytest.mark.long
def test_a_finished_run_can_be_extended_and_still_replays(demo, finished):
    shutil.copytree(finished, "run")
    assert "already finished" in train("run", *demo).text
    train("run", *demo, "trainer.steps=8")
    assert rows("run")[: len(rows(finished))] == rows(finished) and column("run", "train/lr")[-1] == pytest.approx(
        0.002
    )
    assert record("run")["starts"][1]["changes"] == ["trainer.steps: 6 -> 8"]
    assert Path("run/adapter-step-000006.safetensors").read_bytes() == (finished / "adapter.safetensors").read_bytes()
    assert "Identical" in run_in("again", "replay", "run=run").text


@pytest.mark.long
def test_a_replay_that_differs_gives_the_step_and_the_cause(demo):
    shutil.copytree(record(train("first", *demo, "trainer.steps=1").folder)["config"]["data"]["root"], "data")
    train("run", *demo, "data.root=data", "trainer.batch_size=1", "trainer.steps=4", "validation.every=0")
    episode = next(
        name
        for name in ("episode_000", "episode_001")
        if f"{name}/vace/window_000" not in record("run")["data"]["held_out"]
    )
    encode(f"data/{episode}/vace/window_000/control_depth.mkv", noise(7, 80, 120))
    Path("run/run.json").write_text(
        Path("run/run.json").read_text().replace('"diffsynth": "2.1.12"', '"diffsynth": "2.0"')
    )
    text = run_in("again", "replay", "run=run", status=1).text
    first = next(
        n
        for n, pair in enumerate(zip(column("run", "train/loss"), column("again", "train/loss"), strict=True), 1)
        if len(set(pair)) > 1
    )
    assert (
        f"first step that differs is {first}" in text
        and f"1 changed ({episode}" in text
        and "diffsynth: 2.0 -> 2.1.12" in text
    )


@pytest.mark.long
def test_a_full_disk_loses_nothing(demo, finished, monkeypatch):
    real, calls = checkpoint_io.save_tensors, iter(range(99))

    def save_tensors(path, tensors):
        real(path, tensors)
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    words = [*demo, "checkpoint.keep=1", "checkpoint.best_by=null"]
    monkeypatch.setattr(checkpoint_io, "save_tensors", save_tensors)
    assert "No space left" in train("run", *words, status=1).text
    assert [checkpoint_io.verified(path)["step"] for path in Path("run/checkpoints").iterdir()] == [2]
    assert_same_run(train("run", *words).folder, finished)


def test_two_live_jobs_cannot_share_a_folder(demo):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "another live job" in train("run", *demo, status=1).text


@pytest.mark.long
def test_a_resume_repeats_the_memory_choice(demo, stop_at, monkeypatch):
    stop_at(1)
    with monkeypatch.context() as patch:
        patch.setattr(model_setup, "device_budget", lambda *_: 1)
        assert "5 of 5 blocks in full" in train("run", *demo, status=143).text
    assert "5 of 5 blocks in full" in train("run", *demo).text
