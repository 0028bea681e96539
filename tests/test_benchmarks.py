import subprocess
import sys

import pytest

from tests.support.cli import ROOT

REHEARSAL = """
import sys
sys.modules |= dict.fromkeys(["av", "wandb", "cv2", "hydra"])
import torch
from benchmarks import contenders, gpu_check
import tests.wan.test_parity
models, shape = gpu_check.Models("mini", torch.device("cpu")), gpu_check.parse_shape("5x32x32")
for contender in (contenders.stock(models, shape, False), contenders.stock(models, shape, True),
                  contenders.stock_fill(models, shape), contenders.our_fill(models, shape)):
    contender.step()
assert all(check(models, shape) for check in (gpu_check.kernels, gpu_check.offload, gpu_check.vae))
sys.argv[1:] = ["--rehearse", "resume"]
sys.exit(gpu_check.main())
"""


@pytest.mark.long
def test_the_gpu_check_needs_no_video_decoder_and_no_wandb():
    done = subprocess.run([sys.executable, "-c", REHEARSAL], cwd=ROOT, capture_output=True, text=True)
    assert "resume: passed" in done.stdout, done.stderr
