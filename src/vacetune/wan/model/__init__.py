"""The denoiser: its blocks, attention kernels, offloading, sequence parallelism and memory estimate."""
