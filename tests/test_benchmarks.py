import re
import subprocess
import sys

import pytest

from benchmarks import render_idle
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


@pytest.mark.long
def test_the_idle_benchmark_runs_this_code_and_the_release(monkeypatch, capsys):
    if subprocess.run(["git", "cat-file", "-e", "78813c0"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")
    monkeypatch.setattr(render_idle, "CASES", {"tiny": ("videos", 1, 1, render_idle.DISTILLED)})
    render_idle.compare("78813c0", frames=5)
    idle = re.search(r"tiny: idle for (\S+)%, now (\S+)%, and (\S+)% when verifying", capsys.readouterr().out)
    assert all(0 < float(percent) < 100 for percent in idle.groups())  # 100 if no wait took the model's place
