"""Runs lerobot, in its own environment."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.cli import ROOT

SMALL_ACT = [
    *("--policy.type=act", "--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"),
    *("--policy.pretrained_backbone_weights=null", "--policy.dim_model=32", "--policy.dim_feedforward=32"),
    *("--policy.chunk_size=3", "--policy.n_action_steps=3", "--steps=3", "--batch_size=4", "--num_workers=0"),
    *("--log_freq=1", "--output_dir=policy"),
]


def lerobot(version, *jobs):
    home = Path(os.environ.get("VACETUNE_LEROBOT", ROOT / ".env-lerobot"))
    environment = os.environ | {"PYTHONPATH": str(home / version), "HF_HOME": str(Path("hf").absolute())}
    command = [home / "bin/python", ROOT / "tests/lerobot_oracle/use.py", json.dumps(jobs)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
