"""torch's real CUDA build over a runtime that computes nothing.

Device checks, kernel choice, the allocators, streams, NCCL's order of calls and Triton's compiler are real. Values and
times are not, so nothing that passes here has run on a GPU.
"""

import ctypes
import hashlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[3]
# MiB of memory, streaming multiprocessors, compute capability.
CARDS = {
    "H100": (81000, 132, 90),
    "A100": (81000, 108, 80),
    "A100-40": (40300, 108, 80),
    "L40S": (45400, 142, 89),
    "4090": (24200, 128, 89),
    "3090": (24200, 82, 86),
    "4080": (16000, 76, 89),
    "T4": (15000, 40, 75),
    "V100": (32000, 80, 70),
}
_SOURCE = Path(__file__).with_name("runtime.cpp")
_STUBBED = re.compile(r"__cuda|cuda|cu[A-Z]|cublas|nccl|cudnn(Set|Destroy|ConvolutionForward)")
_REAL = re.compile(r"cuFile|LtGetVersion|ncclGet(Version|ErrorString|LastError)")
_FOR_TRITON = {
    "cuInit", "cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetLimit", "cuCtxSetCurrent", "cuDriverGetVersion",
    "cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuGetErrorString", "cuLaunchKernelEx", "cuModuleUnload",
    "cuOccupancyMaxActiveClusters", "cuPointerGetAttributes", "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled",
}  # fmt: skip


@dataclass
class Outcome:
    results: list  # what the function returned on each rank
    text: str

    @property
    def result(self):
        return self.results[0]


def run(function, *arguments, card="H100", ranks=1, status=0, **environment):
    """Call a module's function in a new process on each rank. Arguments and results are JSON values."""
    from tests.support.processes import rank_environments

    described = dict(zip(("NULL_MIB", "NULL_SMS", "NULL_CC"), CARDS[card], strict=True)) | {"NULL_GPUS": ranks}
    with tempfile.TemporaryDirectory() as scratch:
        job = {
            "function": f"{function.__module__}:{function.__name__}",
            "arguments": arguments,
            "environments": rank_environments(ranks, described | environment),
            "folder": Path.cwd(),
            "scratch": scratch,
        }
        print(json.dumps(job, default=str), file=_server().stdin, flush=True)
        statuses, text = json.loads(_server().stdout.readline()), Path(scratch, "log").read_text()
        assert statuses == [status] * ranks, text
        return Outcome([json.loads(path.read_text()) for path in sorted(Path(scratch).glob("*.json"))], text)


def vacetune(*words, **options):
    from tests.support.driver import command

    outcome = run(command, words, **options)
    assert "Traceback" not in outcome.text
    return outcome


def counters():
    """What the runtime has seen so far, from within `run`. Sizes are in bytes."""
    read = ctypes.CDLL(None).null_stat
    read.restype = ctypes.c_size_t
    return {name: read(index) for index, name in enumerate(["held", "pinned", "up", "down", "syncs", "launches"])}


def wave_fills(trace, card):
    """For each launch that NULL_TRACE printed, the share of its waves that it fills, at one block a multiprocessor."""
    size = CARDS[card][1]
    blocks = [math.prod(map(int, grid)) for grid in re.findall(r"LAUNCH grid=(\d+),(\d+),(\d+)", trace)]
    return [count / (math.ceil(count / size) * size) for count in blocks]


@cache
def _server():
    folder = _built()
    environment = os.environ | {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # No kernel ever runs here, so optimising them would only take time.
        "DISABLE_PTXAS_OPT": "1",
        "TRITON_DISABLE_LINE_INFO": "1",
    }
    command = [sys.executable, "-m", "tests.support.null_gpu.server"]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _built():
    """The folder of a `libcuda` in which every call that `runtime.cpp` leaves out succeeds."""
    site = Path(find_spec("torch").origin).parents[1]
    version = hashlib.sha256(_SOURCE.read_bytes() + str(site).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"vacetune-null-gpu-{version}"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            libraries = [
                site / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
            ]
            listed = subprocess.check_output(["nm", "-D", "--undefined-only", "-j", *libraries], text=True).split()
            names = {name.split("@")[0] for name in listed if _STUBBED.match(name) and not _REAL.search(name)}
            stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names | _FOR_TRITON)
            (folder / "stubs.c").write_text("".join(stubs))
            subprocess.run(["gcc", "-fPIC", "-c", "stubs.c"], cwd=folder, check=True)
            headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
            link = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-ldl"]
            compiler = ["g++", "-std=c++17", "-O1", "-fPIC", "-w", *headers]
            subprocess.run([*compiler, _SOURCE, "stubs.o", *link], cwd=folder, check=True)
            (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder
