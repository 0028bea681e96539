"""`train.py` with a hand on the process: it notes each step's inputs, and dies, fails or signals when told to."""

import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from vacetune import cli
from vacetune.distributed.launcher import rank
from vacetune.evaluation.validator import Validator
from vacetune.rendering import chain
from vacetune.storage.tensors import tensors_digest
from vacetune.training import checkpoint_io, loop


def reached(place, step):
    if os.environ.get("AT") == f"{place} {step}" and int(os.environ.get("ON_RANK", 0)) == rank():
        if os.environ["DO"] == "raise":
            raise RuntimeError("a fault on one rank")
        if os.environ["DO"] == "disk full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.kill(os.getpid(), getattr(signal, os.environ["DO"]))


def inputs_of(batches):
    """A digest for each sample that counts."""
    digests = []
    for batch in batches:
        for index in batch.loss_scales.nonzero().flatten():
            parts = {
                name: getattr(batch, name)[index]
                for name in ("clean", "noise", "context", "weights", "timestep_indices")
            }
            digests.append(tensors_digest(parts | {"text": batch.text[index][batch.text[index].any(dim=1)]}))
    return digests


def command(words):
    """Any command, untouched. Each rank gets its own number in place of RANK, in the words and in its NCCL log."""
    if "NULL_NCCL_LOG" in os.environ:
        os.environ["NULL_NCCL_LOG"] = os.environ["NULL_NCCL_LOG"].replace("RANK", str(rank()))
    cli.main([word.replace("RANK", str(rank())) for word in words])


def render(words):
    """`vacetune render`, which can be reached at each window that this process generates."""
    real_generate, windows = chain.generate, count(1)

    def generate(*arguments):
        reached("window", next(windows))
        return real_generate(*arguments)

    chain.generate = generate
    command(["render", *words])


def main(words):
    real_step, real_save, real_validation = loop.train_step, checkpoint_io.save_tensors, Validator.run
    current = {}

    def train_step(state, batches, clip_ids):
        current["step"] = state.step + 1
        reached("step", state.step + 1)
        if "NOTES" in os.environ:
            batches = list(batches)
            sharded = sum(type(weight).__name__ == "DTensor" for weight in state.denoiser.parameters())
            with (Path(os.environ["NOTES"]) / f"rank-{rank()}.jsonl").open("a") as file:
                print(json.dumps({"step": state.step + 1, "inputs": inputs_of(batches), "sharded": sharded}), file=file)
        return real_step(state, batches, clip_ids)

    def save_tensors(path, tensors):
        real_save(path, tensors)
        reached("save", current["step"])

    def validate(self, step):
        reached("validation", step)
        return real_validation(self, step)

    loop.train_step, checkpoint_io.save_tensors, Validator.run = train_step, save_tensors, validate
    cli.main(["train", *(word.replace("RANK", str(rank())) for word in words)])


if __name__ == "__main__":
    main(sys.argv[1:])
