"""A rank that dies or falls silent ends the others, each with one line. One that is only slow doesn't."""

import pytest

from tests.support import driver
from tests.support.processes import launch
from vacetune.distributed import slurm, watch

BRIEF = "trainer.timeout_minutes=0.05"


def with_a_quick_watch(words):
    watch._LEAST_PATIENCE, watch.SECONDS_BETWEEN_BEATS = 0, 0.2
    driver.main(words)


def last_lines(text):
    assert "Traceback" not in text
    return sorted(line for line in text.splitlines() if line.startswith("Error"))


@pytest.mark.long
@pytest.mark.parametrize(("place", "dead"), [("micro-batch 3", 0), ("pass 1", 2)])
def test_a_dead_rank_ends_the_others_with_the_resume_command(demo, finished, place, dead):
    text = launch(*demo, "hydra.run.dir=run", ranks=3, AT=place, ON_RANK=dead, DO="SIGKILL", ok=False).text
    lines = last_lines(text)
    assert [line.split()[2] for line in lines] == [str(rank) for rank in range(3) if rank != dead]
    assert all("To resume: vacetune train resume=" in line for line in lines)


@pytest.mark.long
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_rank_that_falls_silent_in_the_cache_fill_ends_the_other(demo, frozen):
    words = [*demo, BRIEF, "cache.dir=cache", "hydra.run.dir=run"]
    silent = {"AT": "clip 1", "ON_RANK": frozen, "DO": "SIGSTOP", "frozen": [frozen]}
    (line,) = last_lines(launch(*words, ranks=2, main=with_a_quick_watch, ok=False, **silent).text)
    assert f"rank {frozen} has not answered for 3 seconds" in line and "cache.dir=cache" in line


@pytest.mark.long
def test_a_rank_that_is_busy_for_longer_than_the_timeout_is_not_lost(demo):
    words = [*demo, BRIEF, "cache.dir=cache", "trainer.steps=1", "validation.every=0"]
    launch(*words, ranks=2, main=with_a_quick_watch, AT="clip 1", ON_RANK=1, DO="dawdle", SECONDS=7)


STEP = {
    "SLURM_JOB_ID": "71",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[03,07-09],spare",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}


def test_a_task_of_srun_gets_its_rank_and_the_first_nodes_name():
    found = slurm.variables_of_step(STEP)
    assert found.pop("MASTER_PORT") != slurm.variables_of_step(STEP | {"SLURM_JOB_ID": "72"})["MASTER_PORT"]
    assert found == {
        "RANK": "9",
        "WORLD_SIZE": "11",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "3",
        "MASTER_ADDR": "rack1-gpu03",
    }


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, STEP | {"SLURM_STEP_NUM_TASKS": "1"}, STEP | {"SLURM_PTY_PORT": "9"}],
    ids=["a batch script", "one task", "an interactive shell"],
)
def test_a_lone_process_under_slurm_waits_for_no_other(variables):
    assert slurm.variables_of_step(variables) == {}
