"""Real Slurm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cluster, driver
from tests.support.cli import ROOT, assert_same_run, record
from tests.support.cluster import job_field, shell, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("slurm")]
SUBMITIT = ["-m", "experiment=slurm", "hydra.sweep.dir=sweep", "hydra.launcher.tasks_per_node=2"]
SUBMITIT += ["hydra.launcher.cpus_per_task=1", "hydra.launcher.gpus_per_node=null"]


@pytest.fixture(scope="module")
def slurm():
    with cluster.slurm():
        yield


def submit(*words, options=(), **environment):
    """By the shipped script, whose `vacetune` is the driver."""
    Path("bin").mkdir()
    Path("bin/vacetune").write_text(f'#!/bin/sh\nshift\nexec {sys.executable} {driver.__file__} "$@"\n')
    Path("bin/vacetune").chmod(0o755)
    environment = os.environ | environment | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}"}
    script = ROOT / "conf/slurm/requeue.sbatch"
    return shell("sbatch", "--parsable", "--ntasks=2", *options, script, "train", *words, env=environment)


def final_state(job):
    wait_until(lambda: job_field(job, "State") in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED"))
    return job_field(job, "State")


def start_driver(*words):
    command = [sys.executable, ROOT / "train.py", *SUBMITIT, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def outcome_of(driver):
    text = driver.communicate(timeout=600)[0]
    assert "Traceback" not in text
    return driver.returncode, text


def submitted_jobs():
    return sorted(path.parent.name for path in Path("sweep/.submitit").glob("*/*_submitted.pkl"))


def test_a_time_limit_in_a_validation_ends_in_a_requeue_and_the_bits_of_an_unbroken_run(demo, on_two_ranks):
    job = submit(*demo, options=["--time=60"], AT="validation 4", DO="wait for a stop")
    wait_until(Path("waiting").exists)
    # The limit is now within the script's five minutes, so it is Slurm that sends the signal.
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    wait_until(lambda: job_field(job, "RestartCnt") == "1")
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert final_state(job) == "COMPLETED", Path(f"slurm-{job}.out").read_text()
    (folder,) = Path("outputs").iterdir()
    assert [(each["from_step"], each["hardware"]["ranks"]) for each in record(folder)["starts"]] == [(0, 2), (4, 2)]
    assert Path(f"slurm-{job}.out").read_text().count("Stopped by a signal, after saving step 4") == 1
    assert_same_run(folder, on_two_ranks)


def test_a_job_of_the_script_that_fails_is_failed_and_is_not_requeued(demo):
    job = submit("data=bundles", "data.root=missing")
    assert final_state(job) == "FAILED" and job_field(job, "RestartCnt") == "0"
    assert Path(f"slurm-{job}.out").read_text().count("Error") == 1


@pytest.mark.parametrize(
    "words", [["scontrol", "requeue"], ["scancel", "--signal=USR2"]], ids=["preempted", "out of time"]
)
def test_a_submitit_job_ends_as_soon_as_it_has_saved_and_goes_on_later(demo, words):
    long = [*demo, "trainer.steps=150", "validation.every=0", "checkpoint.every=0", "trainer.batch_size=2"]
    driver, metrics = start_driver(*long), Path("sweep/0/metrics.jsonl")
    wait_until(lambda: metrics.exists() and metrics.stat().st_size)
    (job,) = submitted_jobs()
    shell(*words, job)
    status, text = outcome_of(driver)
    assert status == 0 and final_state(job) == "COMPLETED", text
    # Slurm would have given it two minutes, in which it would have finished.
    first, second = record("sweep/0")["starts"]
    assert first["from_step"] == 0 < second["from_step"] < 150 and second["hardware"]["ranks"] == 2


def test_a_failed_job_is_failed_in_slurm_and_the_driver_gives_its_cause_and_log(demo):
    status, text = outcome_of(start_driver(*demo, "trainer.steps=1", "data.max_seg_id=1,8"))
    assert status == 1 and [final_state(job) for job in submitted_jobs()] == ["FAILED", "COMPLETED"]
    cause, _, rest = text.partition("sweep/0 failed.")[2].partition("\nLog: ")
    assert "max_seg_id" in cause and "max_seg_id" in Path(rest.splitlines()[0]).read_text()
    assert Path("sweep/1/adapter.safetensors").exists() and "best first" in text


def test_the_driver_notices_a_killed_job_on_a_cluster_with_no_accounting(demo):
    driver = start_driver(*demo, "trainer.steps=10000", "validation.every=0")
    wait_until(Path("sweep/0/run.json").exists)
    shell("scancel", "--signal=KILL", *submitted_jobs())
    status, text = outcome_of(driver)
    assert status == 1 and "ended without a result" in text and "_log.err" in text


@pytest.mark.parametrize(
    ("word", "cause"), [("hydra.launcher.partition=none", "Invalid partition"), ("model=vace_14b", "Memory")]
)
def test_a_refused_submission_is_a_message(word, cause):
    status, text = outcome_of(start_driver(word))
    assert status == 1 and "Slurm refused the job" in text and cause in text
