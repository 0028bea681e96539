import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil
import pytest
import submitit
from omegaconf import OmegaConf

from tests.support.cli import ROOT, assert_same_run, record, train, vacetune
from vacetune.errors import UserError
from vacetune.training import model_setup


@pytest.mark.long
def test_optuna_searches_the_ready_space_by_held_out_loss(demo):
    words = [word for word in demo if "adapter" not in word] + ["trainer.steps=2", "validation.samples=0"]
    vacetune("train", "-m", *words, "experiment=optuna", "hydra.sweeper.n_trials=2", "hydra.sweep.dir=sweep")
    jobs = [record(f"sweep/{job}") for job in range(2)]
    assert jobs[0]["config"]["optim"]["lr"] != jobs[1]["config"]["optim"]["lr"]
    assert OmegaConf.load("sweep/optimization_results.yaml").best_value == pytest.approx(
        min(job["result"]["val_loss"] for job in jobs)
    )


@pytest.mark.long
def test_a_preempted_submitit_job_is_requeued_and_continues(demo):
    words = [*demo, "trainer.steps=60", "validation.every=0", "checkpoint.every=0", "trainer.batch_size=2"]
    command = [
        sys.executable,
        ROOT / "train.py",
        "-m",
        *words,
        "hydra/launcher=submitit_local",
        "hydra.sweep.dir=sweep",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as sweep:
        metrics = Path("sweep/0/metrics.jsonl")
        while sweep.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.02)
        # The local executor names a job by the process that stands in for Slurm.
        (job,) = (path.name for path in Path("sweep/.submitit").iterdir() if path.name.isdigit())
        (task,) = psutil.Process(int(job)).children()
        task.send_signal(signal.SIGUSR2)
        text, _ = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, text
    first, second = record("sweep/0")["starts"]
    assert first["from_step"] == 0 < second["from_step"] < 60
    assert_same_run("sweep/0", train("unbroken", *words).folder)


@pytest.mark.long
def test_a_job_of_a_sweep_starts_with_the_one_before_freed(demo, monkeypatch):
    real, models, alive = model_setup.load_for_training, [], []

    def load(*arguments):
        alive.extend(model() for model in models)
        models.append(weakref.ref(model := real(*arguments)))
        return model

    monkeypatch.setattr(model_setup, "load_for_training", load)
    vacetune("train", "-m", *demo, "validation.samples=0", "optim.lr=1e30,0,1", "trainer.steps=2", status=1)
    assert alive == [None] * 3


@pytest.mark.parametrize(
    ("words", "gb"),
    [
        ("model=vace_1_3b", 24),
        ("model=vace_14b hydra.launcher.tasks_per_node=8", 8 * 52),
        ("model=vace_1_3b,vace_fun_a14b", 89),
        ("model=vace_14b memory.stream_blocks=false,true", 89),
        ("model=vace_14b hydra.launcher.mem_gb=30", 30),
    ],
)
def test_a_slurm_job_asks_for_the_memory_of_its_sweeps_largest_model(words, gb, monkeypatch):
    asked = []

    def refuse(executor, *_):
        asked.append(executor._executor.parameters["mem"])
        raise UserError("That is all that is needed.")

    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", lambda self: 2)
    monkeypatch.setattr(submitit.AutoExecutor, "map_array", refuse)
    vacetune("train", "-m", "experiment=slurm", *words.split(), status=1)
    assert asked == [f"{gb}GB"]
