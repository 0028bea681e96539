"""Two network stacks, with no interface named and no launcher to end a rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import driver
from tests.support.cli import assert_same_run
from tests.support.cluster import ADDRESSES, shell, two_hosts
from tests.support.processes import SECONDS

pytestmark = pytest.mark.cluster
TIMEOUT = "trainer.timeout_minutes=0.25"


def on_both(hosts, *words, **environment):
    """Each rank's exit status and output."""
    group = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_PORT": "29500"}
    # As on Debian, where the first host's name stands for 127.0.1.1 on that host itself.
    masters, ranks = ["127.0.1.1", ADDRESSES[0]], []
    for rank, (host, master) in enumerate(zip(hosts, masters, strict=True)):
        own = os.environ | environment | group | {"RANK": str(rank), "MASTER_ADDR": master}
        own.pop("GLOO_SOCKET_IFNAME", None)
        with Path(f"{rank}.log").open("w") as log:
            ranks.append(
                subprocess.Popen([*host, sys.executable, driver.__file__, *words], env=own, stdout=log, stderr=log)
            )
    try:
        return [(each.wait(SECONDS), Path(f"{rank}.log").read_text()) for rank, each in enumerate(ranks)]
    finally:
        for each in ranks:
            each.kill()


def test_links_cut_in_the_fill_a_step_and_a_validation_end_both_hosts_and_cost_no_bit(demo, on_two_ranks):
    words = [*demo, TIMEOUT, "cache.dir=cache", "hydra.run.dir=run"]
    with two_hosts() as hosts:
        for place in ("clip 2", "micro-batch 3", "validation 4"):
            for status, text in on_both(hosts, *words, AT=place, ON_RANK="1", DO="cut the link"):
                assert status == 1 and "Traceback" not in text and text.count("Error") == 1, text
                assert "has not answered for 15 seconds. To resume: vacetune train" in text.splitlines()[-1]
            shell(*hosts[1], "ip", "link", "set", "wire", "up")
        (status, text), (other_status, _) = on_both(hosts, "resume=run")
    assert status == other_status == 0 and "Continuing from step 4" in text, text
    assert_same_run("run", on_two_ranks)


def test_a_host_that_never_comes_is_a_message(demo):
    with two_hosts() as hosts:
        shell(*hosts[1], "ip", "link", "set", "wire", "down")
        for status, text in on_both(hosts, *demo, TIMEOUT):
            assert status == 1 and len(text.splitlines()) <= 2 and "The ranks did not meet" in text, text
