defaults:
  - vace_1_3b
  - _self_

name: vace_14b
repo: Wan-AI/Wan2.1-VACE-14B
width: 5120

preset:
  steps: 1000
  host_gb: 52  # offloaded inputs take up to 39 GB at 720p
  streamed_gb: 37
