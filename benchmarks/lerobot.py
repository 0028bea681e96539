"""Starting on a LeRobot dataset whose episodes share one video: how the time grows, and what a restart decodes."""

import tempfile
import time
from pathlib import Path
from unittest import mock

import av

from tests.support.lerobot import dataset
from vacetune import console
from vacetune.config import load_config
from vacetune.distributed.ranks import Ranks
from vacetune.workflows.common.inputs import open_inputs


def start(folder: Path) -> tuple[str, int]:
    """The seconds until the plan of a run is made, and how often a video was opened."""
    config = load_config("data=lerobot", f"data.root={folder}/robot", f"cache.dir={folder}/cache")
    with mock.patch.object(av, "open", wraps=av.open) as opened:
        started = time.perf_counter()
        assert open_inputs(config, Ranks()).plan.buckets
        return f"{time.perf_counter() - started:.1f}", opened.call_count


if __name__ == "__main__":
    rows = []
    for episodes in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            dataset(lengths=[5] * episodes, root=f"{folder}/robot")
            rows.append((episodes, *start(Path(folder)), *start(Path(folder))))
    console.table(["episodes", "first start, s", "videos opened", "second start, s", "videos opened"], rows)
