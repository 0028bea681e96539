"""A stop signal is obeyed within one pass or clip, wherever it falls, and the job then ends as an unbroken one."""

import os
import re
import shlex
import signal
import threading
import time
from pathlib import Path

import pytest

from tests.support import driver
from tests.support.cli import assert_same_run, vacetune
from tests.support.episodes import videos
from tests.support.processes import launch
from vacetune import cli
from vacetune.distributed import stop
from vacetune.errors import Stopped
from vacetune.workflows.common import inputs


def trail(rank=0):
    """The clips that a rank began to encode, and its passes."""
    return re.findall(rf"^{rank} ((?:clip|pass|micro-batch) \d+)$", Path("trail").read_text(), re.MULTILINE)


def resume_command(text):
    (line,) = (line for line in text.splitlines() if "To resume: " in line)
    program, *words = shlex.split(line.partition("To resume: ")[2])
    assert program == "vacetune"
    return words


def test_a_second_interrupt_stops_at_once_during_the_save_too():
    with pytest.raises(KeyboardInterrupt), stop.deferred_stops():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(Stopped):
            stop.raise_if_stopped()
        signal.raise_signal(signal.SIGINT)
    assert not stop.pending()


@pytest.mark.parametrize(("before", "pending"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_hangup_asks_to_save_unless_it_is_ignored(before, pending, monkeypatch):
    monkeypatch.setattr(stop, "_received", [])
    own = signal.signal(signal.SIGHUP, before)
    try:
        with stop.deferred_stops():
            signal.raise_signal(signal.SIGHUP)
            assert stop.pending() == pending
    finally:
        signal.signal(signal.SIGHUP, own)


@pytest.mark.long
def test_a_run_stopped_in_its_fill_its_losses_and_its_samples_ends_as_an_unbroken_one(demo, finished):
    words = [*demo, "cache.dir=cache", "hydra.run.dir=run"]
    # The first validation has 12 passes for its losses, and then 2 for its sample. Passes count from each start.
    for place, last, saved in [("clip 3", "clip 3", 0), ("pass 13", "pass 13", 0), ("validation 2", "pass 15", 2)]:
        text = launch(*words, AT=place, DO="SIGUSR1", TRAIL="trail", ok=False).text
        assert trail()[-1] == last and f"Stopped by a signal{f', after saving step {saved}' * bool(saved)}." in text
        words = resume_command(text)[1:]
    assert words[0].startswith("resume=")
    vacetune("train", *words)
    assert_same_run("run", finished)


@pytest.mark.long
def test_a_step_of_many_passes_is_given_up_and_the_one_before_is_saved(demo):
    words = [*demo, "trainer.micro_batch_size=2", "trainer.steps=3", "validation.every=0"]
    stopped = launch(*words, "hydra.run.dir=run", AT="micro-batch 4", DO="SIGTERM", TRAIL="trail", ok=False)
    assert stopped.status == 143 and "after saving step 1" in stopped.text and trail()[-1] == "micro-batch 4"
    vacetune("train", "resume=run")
    vacetune("train", *words, "hydra.run.dir=unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.long
def test_a_render_stops_within_a_pass_and_goes_on_to_the_same_videos(continuing):
    words = [f"run={continuing}", "clips=2"]
    stopped = launch(*words, "out=out", main=driver.render, AT="pass 9", DO="SIGUSR1", TRAIL="trail", ok=False)
    assert stopped.status == 138 and trail()[-1] == "pass 9" and not list(Path("out").rglob(".*.mp4"))
    assert "1 of 2 videos are already done" in vacetune(*resume_command(stopped.text)).text
    vacetune("render", *words, "out=unbroken")
    assert videos("out") == videos("unbroken")


def signalled_while_idle(words):
    """Rank 0 gets the signal while it waits in a collective, where Python's handlers can't run."""
    if os.environ["RANK"] == "0":
        threading.Thread(target=signal_when_waiting, daemon=True).start()
    driver.render(words)


def signal_when_waiting():
    while not Path("waiting").exists():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.long
def test_a_signal_to_a_rank_that_has_no_work_reaches_the_one_that_has(continuing):
    words = [f"run={continuing}", "out=out", "clips=1"]
    # A single video goes to the last rank.
    stopped = launch(
        *words,
        ranks=2,
        main=signalled_while_idle,
        AT="pass 2",
        ON_RANK=1,
        DO="wait for a stop",
        TRAIL="trail",
        ok=False,
    )
    assert stopped.status == 138 and stopped.text.count("Stopped by a signal") == 1
    assert trail(1)[-1] == "pass 2" and not trail(0)


def stopped_in_the_scan(words):
    inputs.scan_dataset = lambda *_, **__: os.kill(os.getpid(), signal.SIGUSR1) or time.sleep(60)
    cli.main(["train", *words])


def test_with_nothing_to_save_a_signal_ends_the_job_at_once(demo):
    stopped = launch(*demo, "hydra.run.dir=run", main=stopped_in_the_scan, ok=False)
    assert stopped.status == 138 and resume_command(stopped.text)[-1] == f"hydra.run.dir={Path.cwd()}/run"
