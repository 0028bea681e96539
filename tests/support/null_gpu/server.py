"""Pays for the imports once, and then forks the ranks of each job that it reads from its input."""

import faulthandler
import json
import multiprocessing
import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import torch

SECONDS = 900


def import_without_starting_cuda():
    """A process that has asked for the number of GPUs can't use them after a fork."""
    real, answers = torch.cuda.is_available, [False]
    torch.cuda.is_available = lambda: answers[0] if answers else real()
    import_module("tests.support.warm")
    import_module("torch._inductor.compile_fx")
    torch._inductor.config.triton.autotune_pointwise = False  # it would compile each kernel several times, to time them
    answers.clear()
    torch.cuda.is_available = real


def work(job, rank):
    log = os.open(Path(job["scratch"], "log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable(2)
    os.environ.update(job["environments"][rank])
    os.chdir(job["folder"])
    result = pkgutil.resolve_name(job["function"])(*job["arguments"])
    Path(job["scratch"], f"{rank}.json").write_text(json.dumps(result))


def serve():
    for job in map(json.loads, sys.stdin):
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=work, args=(job, rank)) for rank in range(len(job["environments"]))]
        for process in processes:
            process.start()
        for process in processes:
            process.join(SECONDS)
            process.kill()
        print(json.dumps([process.exitcode for process in processes]), flush=True)


if __name__ == "__main__":
    import_without_starting_cuda()
    serve()
