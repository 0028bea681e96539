"""Does jobs with lerobot itself, in one process because its import is slow. The argument is a JSON list of them."""

import json
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def read(root, decoder):
    """Reads every row, and saves the actions, the tasks and the top left corner of each frame beside the dataset."""
    dataset = LeRobotDataset("local/rendered", root=root, video_backend=decoder)
    rows = (dataset[index] for index in range(len(dataset)))
    columns = {name: [] for name in ("action", "task", *dataset.meta.camera_keys)}
    for row in rows:
        columns["action"].append(row["action"].numpy())
        columns["task"].append(row["task"])
        for name in dataset.meta.camera_keys:
            columns[name].append((255 * row[name][:, :64, :96]).round().byte().permute(1, 2, 0).numpy())
    np.savez(f"{Path(root).name}-{decoder}.npz", **columns)


def merge(first, second, out):
    from lerobot.datasets.aggregate import aggregate_datasets

    aggregate_datasets(["local/a", "local/b"], "local/both", [Path(first), Path(second)], Path(out))


def train(root, *options):
    from lerobot.scripts import lerobot_train

    sys.argv = ["lerobot-train", "--dataset.repo_id=local/merged", f"--dataset.root={root}", *options]
    lerobot_train.main()


for name, *arguments in json.loads(sys.argv[1]):
    {"read": read, "merge": merge, "train": train}[name](*arguments)
