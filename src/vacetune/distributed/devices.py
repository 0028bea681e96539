"""Which device a process computes on, and in what precision. torch is imported on first use."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from vacetune.errors import UserError

if TYPE_CHECKING:
    import torch

DeviceChoice = Literal["auto", "cpu", "cuda"]
_OR_THE_CPU = "To run on the CPU all the same, add trainer.device=cpu."
# NCCL, cuBLAS and compiled kernels allocate outside torch's cache, which would otherwise grow to fill the GPU.
BYTES_FOR_LIBRARIES = 2**30


def device_type(choice: DeviceChoice) -> Literal["cpu", "cuda"]:
    """Returns the type of device that a value of `trainer.device` stands for on this machine.

    It refuses a GPU that torch can't use, because torch itself would only warn and take the CPU.
    """
    if choice == "cpu" or (choice == "auto" and os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"):
        return "cpu"
    import torch

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")
        if torch.cuda.is_available():
            return "cuda"
    if cause := _why_the_gpu_is_unusable():
        raise UserError(f"{cause}\n{_OR_THE_CPU}")
    if choice == "cuda":
        raise UserError("trainer.device=cuda, but no GPU is visible. Check nvidia-smi, or use trainer.device=auto.")
    return "cpu"


def _why_the_gpu_is_unusable() -> str | None:
    """Returns a message on why torch can't use the GPU, or None if there is none or the user has hidden it."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*"))
    if torch.version.cuda is None:
        return "This machine has a GPU, but torch was built without CUDA. Install a CUDA build." if has_gpu else None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if old := re.search(r"too old \(found version (\d+)\)", str(error)):
            supported = f"{int(old[1]) // 1000}.{int(old[1]) % 1000 // 10}"
            needed = " (580 or later)" if torch.version.cuda.startswith("13") else ""
            return (
                f"The NVIDIA driver is too old: it supports CUDA {supported}, and torch needs {torch.version.cuda}.\n"
                f"Update the driver{needed}, or install torch and torchvision built for CUDA {supported} or earlier."
            )
        if has_gpu and "No CUDA GPUs" not in str(error):
            return f"CUDA can't start: {str(error).splitlines()[0]}\nCheck the driver with nvidia-smi."
    return None


def prepare_gpu(index: int) -> None:
    """Refuse a GPU that this torch has no kernels for, and keep some of its memory out of torch's cache."""
    import torch

    gpu = torch.cuda.get_device_properties(index)
    built_for = [int(match[0]) for name in torch.cuda.get_arch_list() if (match := re.search(r"\d+", name))]
    if built_for and 10 * gpu.major + gpu.minor < min(built_for):
        raise UserError(
            f"This torch has no kernels for the {gpu.name} (compute capability {gpu.major}.{gpu.minor}). "
            f"Install one built for an earlier CUDA than {torch.version.cuda}.\n{_OR_THE_CPU}"
        )
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        # Attention's backward pass needs one block of several GB. Once small tensors have split it, it fits nowhere.
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:1024")
    free, total = torch.cuda.mem_get_info(index)
    usable = free + torch.cuda.memory_reserved(index) - BYTES_FOR_LIBRARIES
    torch.cuda.set_per_process_memory_fraction(max(0.0, usable / total), index)


def has_bf16(device: "torch.device") -> bool:
    """Returns whether the hardware has bf16 instructions. Emulated bf16 is many times slower than fp32."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN also says yes for any AVX-512 processor, on which it emulates bf16.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def device_name(device: "torch.device") -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def determinism(deterministic: bool) -> Iterator[None]:
    """Applies `set_determinism` within the block, and restores the caller's own setting afterwards."""
    import torch

    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    set_determinism(deterministic)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def set_determinism(deterministic: bool) -> None:
    """Restricts torch to kernels that give the same bits each time, or lifts that restriction."""
    import torch

    # cuBLAS reads this when it starts, which is before any of our work on the GPU.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
