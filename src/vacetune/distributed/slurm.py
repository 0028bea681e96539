"""Giving the tasks of one Slurm step the variables that torch's own launcher would."""

import os
import re
import zlib
from collections.abc import Mapping

# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 30000)


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def adopt_tasks() -> None:
    """Make the tasks that srun or submitit started the ranks of one job, unless a launcher within them has its own."""
    if "RANK" in os.environ:
        return
    if found := variables_of_step(os.environ):
        os.environ |= found | {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
    elif "SUBMITIT_EXECUTOR" in os.environ:  # its local executor has no Slurm
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)


def variables_of_step(slurm: Mapping[str, str]) -> dict[str, str]:
    """Returns torch's launcher variables, such as RANK and MASTER_ADDR, for the Slurm environment `slurm`.

    The result is empty for a single task, for a batch script itself, and for the shell of `srun --pty`.
    """
    if int(slurm.get("SLURM_STEP_NUM_TASKS", "1")) == 1 or "SLURM_PTY_PORT" in slurm:
        return {}
    # As in 4(x2),3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm["SLURM_STEP_TASKS_PER_NODE"])
    tasks_by_node = [count for count, repeats in runs for _ in range(int(repeats or 1))]
    # As in rack[1-2]-gpu[03,07-09],spare.
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", slurm["SLURM_STEP_NODELIST"]).split(",")[0]
    step = [slurm.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")]
    return {
        "RANK": slurm["SLURM_PROCID"],
        "WORLD_SIZE": slurm["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": slurm["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks_by_node[int(slurm["SLURM_NODEID"])],
        "MASTER_ADDR": first_node if len(tasks_by_node) > 1 else "127.0.0.1",
        "MASTER_PORT": str(_PORTS[zlib.crc32(repr(step).encode()) % len(_PORTS)]),
    }
