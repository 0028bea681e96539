"""A Slurm cluster of one node on loopback, and two hosts as network namespaces. Both need root."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.processes import SECONDS, free_port

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def shell(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, **options).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.3)


def slurm_settings(home):
    host = socket.gethostname().partition(".")[0]
    return {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": "root",
        # A requeued job waits until its last credential has expired.
        "AuthInfo": f"socket={home}/munge.sock,cred_expire=10",
        "StateSaveLocation": home / "state",
        "SlurmdSpoolDir": home / "spool",
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=2,batch_sched_delay=0",
        "KillWait": 120,
        "ReturnToService": 2,
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000",
        "PartitionName": f"main Nodes={host} Default=YES",
    }


@contextmanager
def slurm():
    """Meanwhile Slurm's commands talk to this cluster alone."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        for folder in ("state", "spool"):
            (home / folder).mkdir()
        (home / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in slurm_settings(home).items()))
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")

        def start(*words):
            daemon = stack.enter_context(subprocess.Popen(words))
            stack.callback(daemon.terminate)

        shell("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        wait_until((home / "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: shell("sinfo", "--noheader", "--format=%t") == "idle")
        stack.callback(shell, "scancel", "--me")
        yield


def job_field(job, name):
    return shell("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


@contextmanager
def two_hosts():
    """Yields the words that run a command on each. The link between them is called `wire` on both."""
    names = [f"vacetune-{secrets.token_hex(3)}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            shell("ip", "netns", "add", name)
            stack.callback(shell, "ip", "netns", "delete", name)
        shell("ip", "link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            shell("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                shell("ip", "-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
