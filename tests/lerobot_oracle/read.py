"""Reads every row of a dataset with lerobot, and saves the actions and the top left corner of each frame."""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

dataset = LeRobotDataset("local/rendered", root=sys.argv[1], video_backend="pyav")
columns = {name: [] for name in ("action", *dataset.meta.camera_keys)}
for index in range(len(dataset)):
    row = dataset[index]
    for name, values in columns.items():
        value = row[name] if name == "action" else (255 * row[name][:, :64, :96]).round().byte().permute(1, 2, 0)
        values.append(value.numpy())
np.savez(sys.argv[2], **columns)
