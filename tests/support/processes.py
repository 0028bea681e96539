"""Real processes: started by a real launcher, or forked from one that has already paid for the imports."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from tests.support import driver
from tests.support.cli import Outcome

SECONDS = 300
TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--master-addr=127.0.0.1"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _environment(extra):
    return os.environ | {name: str(value) for name, value in extra.items()}


def rank_environments(ranks, extra):
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    places = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] if ranks > 1 else [{}]
    return [_environment(extra | place) for place in places]


def execute(*words, launcher=(), ok=True, **environment):
    command = list(map(str, [sys.executable, *launcher, driver.__file__, *words]))
    done = subprocess.run(
        command,
        env=_environment(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS,
    )
    assert (done.returncode == 0) == ok, done.stdout
    return Outcome(done.returncode, done.stdout)


def _rank(main, words, environment, folder, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.update(environment)
    os.chdir(folder)
    main(words)


def launch(*words, ranks=1, ok=True, main=driver.main, frozen=(), **environment):
    """No launcher kills the other ranks when one dies, as across machines. They have to end by themselves,
    but for the `frozen` ones.
    """
    context = multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the fork server imports before it is told our path
    context.set_forkserver_preload([__name__, "tests.support.warm"])
    with tempfile.NamedTemporaryFile("r") as log:
        arguments = [
            (main, list(map(str, words)), each, Path.cwd(), log.name) for each in rank_environments(ranks, environment)
        ]
        processes = [context.Process(target=_rank, args=each) for each in arguments]
        for process in processes:
            process.start()
        try:
            awake = [process for rank, process in enumerate(processes) if rank not in frozen]
            assert all(wait([process.sentinel], SECONDS) for process in awake), f"A rank hangs.\n{log.read()}"
        finally:
            for process in processes:
                process.join(1)
                process.kill()
        text = log.read()
    assert [process.exitcode == 0 for process in processes] == [ok] * ranks, text
    return Outcome(processes[0].exitcode, text)
